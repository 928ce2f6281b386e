"""The health check: what holds a pipeline back. The report, `status`, `doctor` and the page all show it.

Each finding has one function, which asks about all the pipelines of a survey at once, and words each answer.
One that blocks makes runs red.
"""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from sqlalchemy import and_, case, exists, func, or_, select
from sqlalchemy.engine import Connection

from batchmap.host import HandOff
from batchmap.ledger.db.database import Row
from batchmap.ledger.db.dialects import among, inline
from batchmap.ledger.db.rows import (
    BEFORE_ANY_LANE,
    MAY_BE_TIDIED,
    for_reason,
    in_doubt,
    in_state,
    known_pipeline,
    uses_events,
)
from batchmap.ledger.db.schema import (
    STEPS,
    companions,
    executions,
    items,
    lanes,
    periods,
    pipelines,
    routes,
    runs,
    sources,
    todos,
)
from batchmap.ledger.db.seeking import latest_of_each_dag
from batchmap.ledger.queries.selecting import HAS_FAILED_BEFORE
from batchmap.ledger.queries.survey import Survey, counted, limits_of, own_time
from batchmap.ledger.work.claims import LIVE
from batchmap.ledger.work.companions import awaiting
from batchmap.ledger.work.lanes import IS_NEW
from batchmap.ledger.work.launches import live_in
from batchmap.ledger.work.rechecks import Trouble
from batchmap.ledger.work.results import results_by_run
from batchmap.limits import Limits
from batchmap.model import DEFAULT_ROUTE, Doubt, Priority, Reason, State, short_name
from batchmap.policy.attempts import REWRITTEN
from batchmap.policy.needs import NO_TROUBLE, Hold, Need
from batchmap.records.checks import NO_JOBS, Check, Result
from batchmap.records.status import FEWEST_RUNS
from batchmap.sources.spec import SourceSpec
from batchmap.text import count
from batchmap.text.times import show_duration

# Each with its pipeline's row.
Findings = Iterator[tuple[Row, Check]]
# For each DAG, the key and the wording of the source that it last used.
SourcesByDag = dict[str, tuple[str, str]]

_SHOWN = 5
_RUNS_NAMED = 3
_MANY_LISTINGS = 50_000
_DAYS_KEPT = 90
_TIME_TO_START = timedelta(days=1)
_IS_TROUBLED = or_(routes.c.broken_since.is_not(None), routes.c.stall != "")
_LONGEST_DISCOVERY = timedelta(hours=2)
_TIME_TO_STOP = timedelta(hours=1)
_LONG_PUT_OFF = timedelta(days=1)
# A DAG that has not run for this long is taken to be retired.
_STILL_IN_USE = timedelta(days=7)
_HAND_OFFS = {
    HandOff.FAILED: (
        "consumer-failed",
        "A task after tasks.finished failed in {runs}. No later run hands on the results of {files}, and tidying "
        "leaves the files. Clear that task, or mark it as successful.",
    ),
    HandOff.STRANDED: (
        "not-handed-on",
        "The tasks after tasks.finished have not had all of {runs}. The DAG's next run hands on the "
        "results of {files}.",
    ),
}


def findings(survey: Survey, *, for_report: bool = False) -> dict[int, list[Check]]:
    """By pipeline id. Those that block come first.

    A run's report leaves out the findings about other runs and their failures, and tells only of its own.
    """
    by_dag = _sources_by_dag(survey)
    found = [
        *_held(survey),
        *(() if for_report else (*_failed_step(survey), *_no_runs(survey))),
        *_last_listing(survey),
        *_unlisted_periods(survey),
        *_events(survey),
        *_broken_or_stalled(survey),
        *_stuck(survey),
        *_companions(survey),
        *_blocked(survey),
        *_put_off(survey),
        *_rewritten(survey),
        *_untidy(survey),
        *_kept(survey),
        *(() if for_report else _failed_or_retrying(survey)),
        *(clash for each in survey.pipelines for clash in _clash(each, by_dag[each.id])),
        *_outside(survey, by_dag),
        *_overdue(survey),
        *_behind(survey),
        *_hand_offs(survey),
        *_unpruned(survey),
    ]
    by_pipeline = defaultdict(list)
    for pipeline, check in sorted(found, key=lambda each: not each[1].blocks):
        by_pipeline[pipeline.id].append(check)
    return by_pipeline


def clash_with(conn: Connection, name: str, dag_id: str, source: SourceSpec) -> list[Check]:
    """The finding `clash`, if there would be one after that DAG ran with that source."""
    pipeline = known_pipeline(conn, name)
    by_dag = _sources_by_dag(Survey(conn, pipeline))[pipeline.id]
    return [check for _, check in _clash(pipeline, by_dag | {dag_id: (source.key, str(source))})]


def step_failure(run: Row, step: str) -> str:
    return f"The {step} did not complete. {getattr(run, STEPS[step][1]) or ''}".strip()


def _held(survey: Survey) -> Findings:
    for pipeline in survey.pipelines:
        if since := pipeline.paused_at:
            note = f" {pipeline.pause_note}" if pipeline.pause_note else ""
            yield _finding(
                pipeline, "paused", "Paused", fix=_command("resume", pipeline), since=since, detail=note
            )
        if _allows_no_jobs(pipeline):
            yield _finding(pipeline, "no-jobs", NO_JOBS)


def _failed_step(survey: Survey) -> Findings:
    """Each step is judged by the latest run in which it ended, well or badly."""

    def has_ended(run: Row, step: str) -> bool:
        # A task that is killed records no failure.
        was_killed = step == "discovery" and run.started_at < survey.now - _LONGEST_DISCOVERY
        return was_killed or any(getattr(run, column) is not None for column in STEPS[step])

    for pipeline in survey.pipelines:
        for step, (proof, _) in STEPS.items():
            run = next((each for each in survey.recent_runs[pipeline.id] if has_ended(each, step)), None)
            if run and not getattr(run, proof):
                dag = f" of DAG {run.dag_id}" if run.dag_id else ""
                yield _finding(
                    pipeline,
                    "failed-step",
                    f"{step_failure(run, step)} That was in run {run.name}{dag}.",
                    blocks=True,
                )
                break


def _no_runs(survey: Survey) -> Findings:
    """While a job works, its run may be what the next one waits for."""
    limit = survey.now - _TIME_TO_START
    for pipeline, jobs in survey.values(counted(executions, *live_in(survey.each))):
        last = max((run.started_at for run in survey.recent_runs[pipeline.id]), default=limit)
        if max(pipeline.next_run_at or limit, last) < limit and not (jobs or pipeline.paused_at):
            yield _finding(
                pipeline,
                "no-runs",
                "No run has started",
                since=last,
                detail=", though its schedule had one due. Check that its DAG is not paused, and still loads.",
            )


def _last_listing(survey: Survey) -> Findings:
    for pipeline in survey.pipelines:
        yield from (_finding(pipeline, "unlisted", each, blocks=True) for each in pipeline.unlisted or ())
        if pipeline.no_match and not pipeline.paused_at:
            yield _finding(pipeline, "no-match", pipeline.no_match)


def _unlisted_periods(survey: Survey) -> Findings:
    used = [next((run.source_id for run in its if run.source_id), 0) for its in survey.recent_runs.values()]
    failing = select(periods.c.pipeline_id, periods.c.error, periods.c.was_listed).where(
        among(survey.conn, periods.c.source_id, used), periods.c.error.is_not(None)
    )
    for pipeline, error, was_listed in _first_few(survey.rows(failing.order_by(periods.c.was_listed))):
        yield _finding(
            pipeline,
            "unlisted-period",
            f"An earlier period {'was not listed again' if was_listed else 'has never been listed'}. {error}",
            blocks=not was_listed,
        )


def _events(survey: Survey) -> Findings:
    """No trouble with events= blocks, because a listing still finds the files."""
    for pipeline in filter(uses_events, survey.pipelines):
        trouble = Trouble(**pipeline.events_trouble or {})
        titles = {
            "no-events": trouble.problem and f"Runs list everything in spite of events=. {trouble.problem}",
            "shared-subscription": trouble.shared_with
            and f"The pipeline {trouble.shared_with} pulls from the same subscription, and a message reaches only "
            "one of the two, so runs list everything. Give each its own subscription to the topic.",
            "missed-events": trouble.missed
            and f"The last listing by relist= found {count(trouble.missed, 'file')} that no message had announced. "
            "Check the bucket's notification with `batchmap doctor`, and that nothing else pulls from the "
            "subscription.",
        }
        yield from (_finding(pipeline, code, title) for code, title in titles.items() if title)


def _broken_or_stalled(survey: Survey) -> Findings:
    own, route = items.c.pipeline_id == routes.c.pipeline_id, routes.c
    its_route = select(lanes.c.route).where(lanes.c.id == items.c.lane_id).scalar_subquery()
    has_work = exists().where(
        own, *_in_a_lane(*Priority), func.coalesce(its_route, DEFAULT_ROUTE) == route.name
    )
    in_outage = (own, items.c.reason == inline(Reason.OUTAGE))
    waits = items.c.state.in_([State.PENDING, State.RUNNING])
    query = select(route.pipeline_id, route.name, route.broken_since, route.stall, has_work).add_columns(
        *(counted(items, *in_outage, each).scalar_subquery() for each in (waits, ~waits))
    )
    for pipeline, name, since, stall, has_waiting, waiting, failed in survey.rows(
        query.where(_IS_TROUBLED).order_by(route.name)
    ):
        job = f"The job of the route {name}" if name else "The job"
        if since:
            meanwhile = f" {count(failed, 'file')} failed meanwhile, and will run again after that success."
            yield _finding(
                pipeline,
                "broken",
                f"{job} has looked broken",
                blocks=has_waiting and waiting,
                since=since,
                detail=": ten files in a row failed. Each run sends one batch until a file succeeds."
                + (meanwhile if failed else ""),
            )
        if stall and has_waiting:
            yield _finding(pipeline, "stalled", f"{job} did nothing at its last launch. {stall}")


def _stuck(survey: Survey) -> Findings:
    launch = executions.c
    ignores_cancel = and_(launch.cancel_reason.is_not(None), launch.deadline < survey.now - _TIME_TO_STOP)
    query = select(launch.pipeline_id, launch.handle, launch.token, launch.members, launch.problem).where(
        *LIVE, or_(launch.problem_at <= survey.now, ignores_cancel)
    )
    for pipeline, handle, token, members, problem in _first_few(
        survey.rows(query.order_by(launch.created_at))
    ):
        name = short_name(handle or token)
        fix = _command("cancel", pipeline, "--execution", name, "--give-up")
        yield _finding(
            pipeline,
            "stuck",
            f"Execution {name} holds {count(len(members), 'file')} and cannot be settled. "
            f"{problem or 'It was cancelled, and has not stopped.'} "
            f"If the job is gone for good, free its files with: {fix}",
            blocks=True,
            fix=fix,
        )


def _companions(survey: Survey) -> Findings:
    """The example is the file that has waited longest."""
    if not any(each.unready for each in survey.backlogs.values()):
        return
    # A spent companion is there, but belongs to an earlier upload of the name.
    is_spent = exists().where(
        companions.c.pipeline_id == items.c.pipeline_id, companions.c.key == items.c.awaits
    )
    first = (
        select(items.c.id).where(*awaiting(survey.each.id)).order_by(items.c.queued_at, items.c.key).limit(1)
    )
    query = select(items.c.pipeline_id, items.c.key, items.c.awaits, is_spent).where(
        among(survey.conn, items.c.id, [id_ for _, id_ in survey.values(first) if id_])
    )
    for id_, key, awaits, spent in survey.conn.execute(query):
        if awaits:  # It may have got its companion just now.
            yield _finding(
                survey.by_id[id_],
                "companions",
                f"Waiting for companions: {count(survey.backlogs[id_].unready, 'file')}. {key} waits for "
                f"{awaits.rpartition('/')[2]}{' to be written anew' if spent else ''}."
                f"{survey.sources[id_].companions.hint(awaits)} The state unready selects them.",
            )


def _blocked(survey: Survey) -> Findings:
    # One refused download may have been chance.
    for pipeline, files, error in survey.samples(
        items.c.error, *for_reason(survey.each, Reason.BLOCKED), items.c.failures > 1
    ):
        yield _finding(
            pipeline,
            "blocked",
            f"The job keeps failing to read or write {count(files, 'file')}. {error or ''}",
            blocks=True,
        )


def _put_off(survey: Survey) -> Findings:
    where = (*for_reason(survey.each, Reason.LATER), items.c.put_off_at <= survey.now - _LONG_PUT_OFF)
    for pipeline, files, key in survey.samples(items.c.key, *where):
        yield _finding(
            pipeline,
            "put-off",
            f"Put off by the job for over a day: {count(files, 'file')}. To see one's history: "
            f"{_command('why', pipeline, key)}",
        )


def _rewritten(survey: Survey) -> Findings:
    for pipeline, files, key in survey.samples(items.c.key, *for_reason(survey.each, Reason.REWRITTEN)):
        yield _finding(
            pipeline, "rewritten", f"Stopped: {count(files, 'file')}, such as {key}. {REWRITTEN}", blocks=True
        )


def _untidy(survey: Survey) -> Findings:
    failing = (
        todos.c.pipeline_id == survey.each.id,
        todos.c.tried_at.is_not(None),
        todos.c.error.is_not(None),
    )
    worst = select(todos.c.error).where(*failing).order_by(todos.c.needs_person.is_(True).desc()).limit(1)
    for pipeline, files, for_a_person, error in survey.values(
        counted(todos, *failing), counted(todos, *failing, todos.c.needs_person), worst
    ):
        if files:
            yield _finding(
                pipeline,
                "untidy",
                f"{count(files, 'finished file')} could not be moved or deleted. Later runs try again. {error}",
                blocks=for_a_person,
            )


def _kept(survey: Survey) -> Findings:
    """Finished files that stay for a reason that needs a person, or has lasted a day beyond their time."""
    limits = {
        id_: survey.now - timedelta(days=1, seconds=source.delete_after or 0)
        for id_, source in survey.sources.items()
        if source.tidies
    }
    if not limits:
        return
    alike = (todos.c.pipeline_id, todos.c.held_for, todos.c.held_by)
    query = select(*alike, func.count()).where(
        todos.c.tried_at.is_(None),
        todos.c.since < max(limits.values()),
        todos.c.since < own_time(limits, todos.c.pipeline_id),
        todos.c.held_for.not_in(NO_TROUBLE),
    )
    kept = {
        (pipeline.id, Hold(Need(need), name)): files
        for pipeline, need, name, files in survey.rows(query.group_by(*alike))
    }
    for pipeline, files in survey.values(
        counted(items, *in_doubt(survey.each, Doubt.UNPROVEN), MAY_BE_TIDIED)
    ):
        if files and survey.sources[pipeline.id].delete_after:
            kept[pipeline.id, Hold(Need.UNPROVEN, pipeline.name)] = files
    for (id_, hold), files in kept.items():
        yield _finding(
            survey.by_id[id_], "kept", f"Left in place: {count(files, 'finished file')}. {hold.words(files)}"
        )


def _failed_or_retrying(survey: Survey) -> Findings:
    for pipeline, retrying in survey.values(
        counted(items, items.c.pipeline_id == survey.each.id, HAS_FAILED_BEFORE)
    ):
        see = f" The errors are under failures ({_command('failures', pipeline)})."
        if failed := survey.counts[pipeline.id][State.FAILED]:
            yield _finding(
                pipeline,
                "failed",
                f"Failed for good: {count(failed, 'file')}, which will not run unless requeued.",
                detail=see,
            )
        if retrying:
            yield _finding(
                pipeline, "retrying", f"Failed and to be retried: {count(retrying, 'file')}.", detail=see
            )


def _clash(pipeline: Row, by_dag: SourcesByDag) -> Findings:
    if len(set(by_dag.values())) > 1:
        users = "; ".join(f"DAG {dag} on {source}" for dag, (_, source) in sorted(by_dag.items()))
        yield _finding(
            pipeline,
            "clash",
            f"The pipeline name {pipeline.name!r} is used with different sources: {users}. Each takes only its own "
            "files, but they share limits and health. Give each its own name or ledger.",
        )


def _outside(survey: Survey, by_dag: dict[int, SourcesByDag]) -> Findings:
    stored = (
        select(sources.c.spec).where(sources.c.pipeline_id == survey.each.id).order_by(sources.c.id.desc())
    )
    for pipeline, files, *specs in survey.values(
        counted(items, *for_reason(survey.each, Reason.OUTSIDE)), stored.limit(1), stored.limit(1).offset(1)
    ):
        if not files:
            continue
        source = str(survey.sources[pipeline.id])
        title = (
            f"Outside the pattern {source}: {count(files, 'file')}, which will not run unless it "
            "changes back, or a run reaches their date."
        )
        earlier = [text for spec in specs if spec and (text := str(SourceSpec.from_json(spec))) != source]
        if earlier and not any(_clash(pipeline, by_dag[pipeline.id])):
            title += (
                f" The source was {earlier[0]} before. If something else still uses this pipeline's name "
                "for that, give each its own name."
            )
        yield _finding(pipeline, "outside", title)


def _overdue(survey: Survey) -> Findings:
    """It blocks during a pause too, because max_wait= is also meant to catch a forgotten pause."""
    waits = {each.id: each.max_wait_seconds for each in survey.pipelines if each.max_wait_seconds is not None}
    if not waits:
        return
    limit = own_time({id_: survey.now - timedelta(seconds=wait) for id_, wait in waits.items()})
    # A wait starts when the item last became pending or got its companions, or when its back-off ended.
    # A job can put a file off without end, so only the first time starts a wait.
    is_put_off = items.c.reason == Reason.LATER
    since = case((is_put_off, items.c.put_off_at), else_=func.coalesce(items.c.retry_at, items.c.updated_at))
    where = (
        *in_state(survey.each, State.PENDING),
        items.c.queued_at < limit,
        items.c.priority != Priority.LOW,
        or_(is_put_off, items.c.updated_at < limit),
        since < limit,
    )
    if not (
        late := {pipeline.id: files for pipeline, files in survey.values(counted(items, *where)) if files}
    ):
        return
    longest = (
        select(each).where(*where).order_by(since, items.c.id).limit(1) for each in (since, items.c.key)
    )
    for pipeline, first, key in survey.values(*longest):
        if key and (files := late.get(pipeline.id)):
            yield _finding(
                pipeline,
                "overdue",
                f"Waiting longer than max_wait= ({show_duration(waits[pipeline.id])}): {count(files, 'file')}. "
                f"The longest wait is {show_duration((survey.now - first).total_seconds())}. "
                f"To see what holds that file: {_command('why', pipeline, key)}",
                blocks=True,
            )


def _behind(survey: Survey) -> Findings:
    """It counts the claims since the oldest untried file was queued. Low-priority files are meant to wait."""
    untried = (items.c.pipeline_id == survey.each.id, *_in_a_lane(Priority.HIGH, Priority.NORMAL), IS_NEW)
    # Without GROUP BY, the planner would look for the minimum in an index that lacks the other columns.
    oldest = select(func.min(items.c.queued_at)).where(*untried).group_by(items.c.pipeline_id)
    since = runs.c.claimed_at >= oldest.correlate(pipelines).scalar_subquery()
    for pipeline, passed, troubled in survey.values(
        counted(runs, runs.c.pipeline_id == survey.each.id, since),
        counted(routes, routes.c.pipeline_id == survey.each.id, _IS_TROUBLED),
    ):
        if shortfall := survey.shortfall(pipeline):
            yield _finding(pipeline, "behind", str(shortfall))
        elif passed >= FEWEST_RUNS:
            is_held = pipeline.paused_at or _allows_no_jobs(pipeline) or troubled
            remedy = "" if is_held else " To catch up sooner, raise MAX_JOBS_LIMIT or FILES_PER_JOB."
            yield _finding(
                pipeline,
                "behind",
                f"Falling behind: the backlog is {count(survey.backlogs[pipeline.id].files, 'file')}, and the "
                f"oldest has waited through {count(passed, 'run')}.{remedy}",
            )


def _hand_offs(survey: Survey) -> Findings:
    """Results that have not reached the tasks after `finished`."""
    unsettled = select(runs.c.id, runs.c.pipeline_id, runs.c.hand_off, runs.c.name, runs.c.dag_id).where(
        survey.has(runs.c.pipeline_id), runs.c.hand_off.is_not(None), runs.c.hand_off != HandOff.OWED
    )
    rows = sorted(survey.conn.execute(unsettled))
    results = results_by_run(survey.conn, [row.id for row in rows]) if rows else {}
    for pipeline in survey.pipelines:
        for standing, (code, text) in _HAND_OFFS.items():
            own = [row for row in rows if (row.pipeline_id, row.hand_off) == (pipeline.id, standing)]
            if files := sum(len(results[row.id]) for row in own):
                names = ", ".join(
                    f"the run {row.name} of {row.dag_id or 'the command line or Python'}"
                    for row in own[:_RUNS_NAMED]
                )
                names += f" and {len(own) - _RUNS_NAMED:,} more" if len(own) > _RUNS_NAMED else ""
                yield _finding(pipeline, code, text.format(runs=names, files=count(files, "file")))


def _unpruned(survey: Survey) -> Findings:
    """A run with events= makes several listings, so their number alone would ask before pruning removes anything."""
    old = (runs.c.pipeline_id == survey.each.id, runs.c.claimed_at < survey.now - timedelta(days=_DAYS_KEPT))
    busy = [each.id for each in survey.pipelines if each.listings - each.pruned_listings > _MANY_LISTINGS]
    for pipeline, run in survey.values(select(runs.c.id).where(*old).limit(1)) if busy else ():
        if run and pipeline.id in busy:
            fix = _command("prune", pipeline, "--before", f"{_DAYS_KEPT}d")
            yield _finding(
                pipeline,
                "unpruned",
                f"Old runs have piled up in the ledger. To remove them, use the admin DAG's action prune, or: {fix}",
                fix=fix,
            )


def _sources_by_dag(survey: Survey) -> dict[int, SourcesByDag]:
    """By pipeline id, for the DAGs that are still in use."""
    conn, found = survey.conn, defaultdict[int, SourcesByDag](dict)
    latest = latest_of_each_dag(runs.c.id, survey.has(pipelines.c.id), runs.c.source_id.is_not(None))
    ids = [run for _, dag_id, run in conn.execute(latest) if dag_id and run]
    query = select(runs.c.pipeline_id, runs.c.dag_id, sources.c.key, sources.c.spec).join(
        sources, sources.c.id == runs.c.source_id
    )
    lately = runs.c.started_at > survey.now - _STILL_IN_USE
    for id_, dag_id, key, spec in conn.execute(query.where(among(conn, runs.c.id, ids), lately)):
        found[id_][dag_id] = (key, str(SourceSpec.from_json(spec)))
    return found


def _in_a_lane(*priorities: Priority) -> tuple[Any, ...]:
    """Pending items that lack no companion, as the index of the lanes has them."""
    return (
        items.c.state == inline(State.PENDING),
        items.c.priority.in_(priorities),
        items.c.lane_id > BEFORE_ANY_LANE,
    )


def _first_few(rows: list[Any]) -> Iterator[Any]:
    """Of rows that start with a pipeline, the first few of each."""
    by_pipeline = groupby(sorted(rows, key=lambda row: row[0].id), itemgetter(0))
    return (row for _, its in by_pipeline for row in islice(its, _SHOWN))


def _allows_no_jobs(pipeline: Row) -> bool:
    return (limits_of(pipeline) or Limits()).max_jobs_limit == 0


def _finding(pipeline: Row, code: str, title: str, *, blocks: bool = False, **more: Any) -> tuple[Row, Check]:
    return pipeline, Check(code, Result.FAILED if blocks else Result.WARNING, title, **more)


def _command(verb: str, pipeline: Row, *options: str) -> str:
    return shlex.join(["batchmap", verb, pipeline.name, *options])
