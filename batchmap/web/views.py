"""The pages that only read."""

from __future__ import annotations

from werkzeug import Response
from werkzeug.exceptions import BadRequest
from werkzeug.utils import redirect

from batchmap.errors import ConfigError
from batchmap.ledger.queries import history, selecting, status
from batchmap.model import TaskRef
from batchmap.records.rows import ItemRecord
from batchmap.selection import Selection, check_text
from batchmap.web import charts
from batchmap.web.page_request import PageRequest

FILES_A_PAGE = 50
JOBS_A_PAGE = 200
MOST_FAILURES = 50
MOST_RUNS = 100
_PREVIEWED = 5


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
    chosen = page.request.args.get("span", charts.DEFAULT_SPAN)
    if (span := charts.SPANS.get(chosen)) is None:
        raise BadRequest(f"The span must be one of {', '.join(charts.SPANS)}.")
    series = page.ledger.read(history.series, name, step=span.step, points=span.points)
    return page.render(
        "pipeline",
        name,
        status=page.ledger.status(name),
        spans=charts.SPANS,
        span=span,
        plot=charts.plot(series, span, page.visitor.zone),
        runs=page.ledger.read(history.latest_runs, name, limit=_PREVIEWED),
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

    told = page.ledger.why(name, page.request.args.get("key", ""))
    return page.render("story", name, story=told, actions=actions)


def failures(page: PageRequest, name: str) -> Response:
    groups = page.ledger.failures(name, limit=MOST_FAILURES)
    return page.render("failures", name, groups=groups, most=MOST_FAILURES)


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
