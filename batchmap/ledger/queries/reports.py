"""What a run or a batch achieved."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import Row, batch_number, count_rows, rows_where
from batchmap.ledger.db.dialects import among, clock
from batchmap.ledger.db.rows import UNFINISHED, find_run, id_of, known_pipeline, load_items
from batchmap.ledger.db.schema import STEPS, batches, executions, items, pipelines
from batchmap.ledger.queries.health import findings, step_failure
from batchmap.ledger.queries.selecting import find_runs
from batchmap.ledger.queries.survey import Survey
from batchmap.ledger.queries.todos import tidying_of
from batchmap.ledger.work.claims import batches_of_run
from batchmap.ledger.work.results import finished_in, refuse_if_pruned
from batchmap.model import BLAMEWORTHY, Doubt, Outcome, Reason, Run, State, short_name
from batchmap.records.rows import Finished
from batchmap.report import FAILURES_SHOWN, Report, Tally, Unfinished
from batchmap.text import count, printable

_PROBLEMS_SHOWN = 5


def counts(conn: Connection, name: str) -> dict[str, int]:
    own = items.c.pipeline_id == id_of(name)
    found = conn.execute(select(items.c.state, func.count()).where(own).group_by(items.c.state))
    return {state.value: 0 for state in State} | {state: number for state, number in found}  # noqa: C416


def tally(conn: Connection, batch_id: str) -> Tally:
    tally = Tally()
    _fill(conn, tally, rows_where(conn, batches, batches.c.id == batch_number(conn, batch_id)))
    return tally


def report(conn: Connection, name: str, run: Run) -> Report:
    report = Report(pipeline=name, run_id=run.id)
    pipeline = conn.execute(select(pipelines, clock(conn)).where(pipelines.c.name == name)).first()
    if pipeline is None or (row := find_run(conn, pipeline.id, run)) is None:
        report.problems.append("The ledger has no record of this run. See the log of its first task.")
        return report
    for step, columns in STEPS.items():
        proof, note = (getattr(row, column) for column in columns)
        if not proof:
            report.problems.append(step_failure(row, step))
            break
        report.notes += [note] if note else []
    else:
        report.complete = True
    own = batches_of_run(conn, row.id)
    _fill(conn, report, own)
    del report.failures[FAILURES_SHOWN:]  # Each batch's task has named them all.
    remarks = select(executions.c.error).where(
        among(conn, executions.c.batch_id, [batch.id for batch in own]),
        executions.c.outcome == Outcome.SUCCEEDED,
        executions.c.error.is_not(None),
    )
    report.notes += map(printable, conn.scalars(remarks.limit(1)))
    claimed = among(conn, items.c.id, [id_ for batch in own for id_ in batch.members])
    if empty := count_rows(conn, items, claimed, items.c.doubt == Doubt.EMPTY, items.c.state == State.DONE):
        report.notes.append(f"Done with an empty output: {count(empty, 'file')}.")
    if (tidying := tidying_of(conn, pipeline, row.moved, row.deleted)) and (
        words := tidying.words("by this run")
    ):
        report.notes.append(f"{words}.")
    report.new = row.new_items
    report.batch_sizes = [size for batch in own if (size := len(batch.members) - batch.dropped)]
    survey = Survey(conn, pipeline)
    report.waiting = survey.backlogs[pipeline.id].files
    for finding in findings(survey, for_report=True)[pipeline.id]:
        report.blocked |= finding.blocks
        is_told = any(finding.text() in note for note in report.notes)
        if not is_told and not (finding.code == "stalled" and report.problems):
            (report.problems if finding.blocks else report.notes).append(finding.text())
    return report


def results(conn: Connection, name: str, run_id: str, dag_id: str | None) -> list[Finished]:
    run_rows = find_runs(conn, known_pipeline(conn, name), run_id, dag_id)
    refuse_if_pruned(conn, run_id, run_rows)
    return list(finished_in(conn, run_rows).values())


def _fill(conn: Connection, tally: Tally, own: Sequence[Row]) -> None:
    """Count what became of the items of these batches."""
    left_by = {item: batch for batch in own for item in batch.unfinished}
    tally.claimed = sum(len(batch.members) - batch.dropped for batch in own)
    tally.done = sum(batch.done for batch in own)
    tally.skipped = sum(batch.skipped for batch in own)
    tally.put_off = sum(batch.put_off for batch in own)
    tally.gone = tally.claimed - tally.done - tally.skipped - tally.put_off - len(left_by)
    troubled, blamed = set(), set()
    # What a later run has finished or put off, or a person has skipped, no longer counts against this one.
    for row in load_items(
        conn, list(left_by), items.c.key, items.c.state, items.c.error, items.c.reason, items.c.retry_at
    ):
        tally.done += row.state == State.DONE
        tally.gone += row.state == State.GONE
        if row.reason == Reason.LATER and row.retry_at > left_by[row.id].claimed_at:
            tally.put_off += 1
        elif row.state in UNFINISHED or row.reason == Reason.OUTSIDE:
            troubled.add(left_by[row.id].id)
            blamed |= {left_by[row.id].id} if row.error and row.reason != Reason.OUTAGE else set()
            tally.unfinished += 1
            tally.retryable += (
                row.state in (State.PENDING, State.RUNNING) and left_by[row.id].state != "cancelled"
            )
            tally.failures.append(Unfinished(row.key, State(row.state), row.error))
    if troubled:
        launches = select(executions).where(among(conn, executions.c.batch_id, troubled))
        latest = {row.batch_id: row for row in conn.execute(launches.order_by(executions.c.number))}
        ran = {batch for batch, launch in latest.items() if launch.outcome in BLAMEWORTHY}
        # The files are at fault only if their job did some work. Their errors may be from an earlier job.
        at_work = {batch.id for batch in own if batch.blamed is not None}
        tally.job_at_fault = not troubled <= ran & blamed & at_work
        tally.problems += list(dict.fromkeys(map(_describe, latest.values())))[:_PROBLEMS_SHOWN]


def _describe(launch: Row) -> str:
    if launch.outcome == Outcome.REFUSED:
        return printable(launch.error)
    name = short_name(launch.handle or launch.token)
    how = launch.outcome or ("being cancelled" if launch.cancel_reason else "still running")
    why = f" ({launch.cancel_reason})" if launch.cancel_reason else ""
    return printable(" ".join(filter(None, [f"Execution {name}: {how}{why}.", launch.error, launch.log_url])))
