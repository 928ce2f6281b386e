"""A function for each page.

A change is a preview, and then exactly what that showed. The preview's form carries a random ticket. No other site
can read or guess one, so it also guards against cross-site requests.
"""

from __future__ import annotations

import secrets
from dataclasses import replace

from werkzeug import Response
from werkzeug.exceptions import BadRequest, Forbidden, NotFound, RequestEntityTooLarge
from werkzeug.utils import redirect

from batchmap.admin.changes import submit
from batchmap.errors import ConfigError
from batchmap.ledger.changes.requeueing import Request, outcome
from batchmap.ledger.queries import history, selecting, status
from batchmap.model import Priority, TaskRef
from batchmap.records.changes import Action
from batchmap.records.rows import ItemRecord
from batchmap.selection import Selection, check_text
from batchmap.web import charts
from batchmap.web.page_request import PageRequest

FILES_A_PAGE = 50
JOBS_A_PAGE = 200
MOST_FAILURES = 50
MOST_RUNS = 100
_LATEST_RUNS = 5
_LARGEST_FORM = 100_000


def overview(page: PageRequest) -> Response:
    return page.render("overview", statuses=page.ledger.read(status.overview, page.readable()))


def dag_run(page: PageRequest) -> Response:
    """Where Airflow's links lead: on to the files of a task's batch, or else of its run."""
    dag_id, run_id, task_id, index = (
        page.request.args.get(each, "") for each in ("dag", "run", "task", "index")
    )
    if "\0" in dag_id + run_id + task_id:
        raise BadRequest("The address holds a NUL, which no id of a DAG, a run or a task does.")
    # For a task that is not mapped, Airflow 3 leaves its placeholder.
    task = TaskRef(dag_id, run_id, task_id, int(index) if index.isdecimal() and len(index) < 10 else -1)
    readable = page.readable()
    work = {
        name: batch for name, batch in page.ledger.read(history.work_of, task).items() if name in readable
    }
    addresses = {
        name: page.url("files", {"run": run_id, "dag": dag_id, "batch": batch}, name=name)
        for name, batch in work.items()
        if batch or not any(work.values())
    }
    if len(addresses) == 1:
        return redirect(addresses.popitem()[1])
    return page.render("dag_run", addresses=addresses, dag_id=dag_id, run_id=run_id)


def pipeline(page: PageRequest, name: str) -> Response:
    if (span := charts.SPANS.get(page.request.args.get("span", charts.DEFAULT_SPAN))) is None:
        raise BadRequest(f"The span must be one of {', '.join(charts.SPANS)}.")
    series = page.ledger.read(history.series, name, step=span.step, points=span.points)
    return page.render(
        "pipeline",
        name,
        status=page.ledger.status(name),
        spans=charts.SPANS,
        span=span,
        plot=charts.plot(series, span, page.visitor.zone),
        runs=page.ledger.read(history.latest_runs, name, limit=_LATEST_RUNS),
    )


def files(page: PageRequest, name: str) -> Response:
    try:
        selection = page.selection()
        found = page.ledger.read(
            selecting.window, name, selection, limit=FILES_A_PAGE, after=_number(page, "after")
        )
    except ConfigError as error:  # The form comes back as it was typed.
        return page.render("files", name, code=400, problem=str(error))
    return page.render("files", name, problem=None, selection=selection, page=found)


def story(page: PageRequest, name: str) -> Response:
    def actions(item: ItemRecord) -> list[str]:
        row = Selection(keys=(item.key,), scopes=(item.scope,))
        return page.ledger.read(selecting.window, name, row, limit=1, after=None).actions

    return page.render(
        "story", name, story=page.ledger.why(name, page.request.args.get("key", "")), actions=actions
    )


def failures(page: PageRequest, name: str) -> Response:
    return page.render(
        "failures", name, groups=page.ledger.failures(name, limit=MOST_FAILURES), most=MOST_FAILURES
    )


def runs(page: PageRequest, name: str) -> Response:
    return page.render(
        "runs", name, runs=page.ledger.read(history.latest_runs, name, limit=MOST_RUNS), most=MOST_RUNS
    )


def timeline(page: PageRequest, name: str) -> Response:
    run_id, dag_id = page.request.args.get("id", "").strip(), page.request.args.get("dag")
    check_text(run_id + (dag_id or ""), "The run's id")
    run = page.ledger.read(history.one_run, name, run_id, dag_id)
    executions = page.ledger.read(history.timeline, name, run_id, run.dag_id)
    chart = charts.timeline(executions, page.ledger.read(status.now)) if executions else None
    first = _number(page, "from") or 0
    return page.render("timeline", name, run=run, chart=chart, first=first, last=first + JOBS_A_PAGE)


def _number(page: PageRequest, argument: str) -> int | None:
    text = page.request.args.get(argument)
    if text and not (text.isdecimal() and len(text) <= 18):
        raise BadRequest(f"{argument}= must be a number. Go to the first page and follow its links.")
    return int(text) if text else None


def preview(page: PageRequest, name: str, action: Action) -> Response:
    """Or its result, at an address that Back and Reload can ask for again."""
    typed = page.request.args
    if ticket := typed.get("applied"):
        if not (change := page.ledger.read(outcome, name, _asked(page, action, ticket))):
            raise NotFound("This result is no longer kept. Each file's story tells what was done to it.")
        return page.render("change", name, change=replace(change, repeated="again" in typed))
    asked = _asked(page, action, ticket := secrets.token_hex(16))
    if asked.selection.is_everything and not typed.get("all"):
        return page.render("everything", name, action=action)
    return page.render(
        "change",
        name,
        change=submit(page.ledger, name, asked, True),
        selection=asked.selection,
        ticket=ticket,
    )


def confirm(page: PageRequest, name: str, action: Action) -> Response:
    request = page.request
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise Forbidden("This request came from another site, so nothing was changed.")
    if not 0 < (request.content_length or 0) <= _LARGEST_FORM:
        raise RequestEntityTooLarge(
            "The form is empty or too large, so nothing was changed. Shorten the reason."
        )
    if not (reason := request.form.get("reason", "").strip()):
        raise BadRequest("The reason is empty, so nothing was changed. Go back and give one.")
    check_text(reason, "The reason")
    ticket = request.form.get("ticket", "")
    change = submit(page.ledger, name, _asked(page, action, ticket, reason), False)
    result = request.args.to_dict(flat=False) | {"applied": ticket, "again": int(change.repeated)}
    return redirect(page.url("preview", result, name=name, action=action), 303)


def _asked(page: PageRequest, action: Action, ticket: str, reason: str | None = None) -> Request:
    priority, user = Priority.parse(page.request.args.get("priority")), page.visitor.name
    return Request(action, page.selection(), priority, user, reason, [user, ticket])
