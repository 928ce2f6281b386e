"""Crediting each result to one run, and moving it on to a later one until the tasks after `finished` have had it.

Those tasks are the run's *consumers*. A run that has some *owes* them a hand-off, from its claim until the host
says that they succeeded. If it ends before they got the results, those are *stranded*, and a later run takes them.
A result is credited by way of the execution that made it.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple

from sqlalchemy import case, exists, false, func, literal, or_, select, true, union_all
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, CompoundSelect

from batchmap.chunks import chunks
from batchmap.host import Consumers, HandOff
from batchmap.ledger.db.database import NotFound, Row, count_rows, rows_where, update_where, values_where
from batchmap.ledger.db.dialects import among, inline
from batchmap.ledger.db.rows import as_run, find_run, id_of, known_pipeline, lock_pipeline, record_run
from batchmap.ledger.db.schema import UNCREDITED, Utc, batches, events, executions, items, pipelines, runs
from batchmap.ledger.db.seeking import latest_of_each_dag, latest_runs_of
from batchmap.model import PATIENCE, Fate, Run
from batchmap.records.rows import Finished

# How many runs from before the ledger recorded hand-offs are checked. Each costs a request to the host.
_OLD_RUNS = 200
_BYTES_A_READ = 4 << 20
_LAUNCHES = executions.join(batches).join(runs)
_LATER = events.alias()
# The concatenations keep the planner on the index by item.
_IS_DONE = events.c.kind + inline("") == inline(Fate.DONE)
_IS_SUPERSEDED = exists().where(
    _LATER.c.item_id == events.c.item_id,
    _LATER.c.id > events.c.id,
    _LATER.c.kind + inline("") == inline(Fate.DONE),
)
_FINISHED = (items.c.key, events.c.version, events.c.result, events.c.output, items.c.scope, events.c.release)
_RESULTS = events.join(items, items.c.id == events.c.item_id)
_LENGTH = func.coalesce(func.length(events.c.result), 0).label("length")


class Debt(NamedTuple):
    """A run that owes a hand-off."""

    pipeline: str
    row: int
    run: Run
    consumers: Consumers
    standing: str
    collected_at: datetime | None


def debts(conn: Connection, name: str | None) -> list[Debt]:
    """The DAG runs that owe a hand-off. With no name, those of every pipeline."""
    owing = (
        select(runs, pipelines.c.name.label("pipeline"))
        .join(pipelines)
        .where(
            runs.c.hand_off.is_not(None), runs.c.dag_id != "", pipelines.c.name == name if name else true()
        )
    )
    return [
        Debt(row.pipeline, row.id, as_run(row), row.consumers, row.hand_off, row.collected_at)
        for row in conn.execute(owing)
    ]


def record_hand_off(conn: Connection, debt: Debt, standing: HandOff) -> None:
    """Store what the host says of a debt."""
    pipeline = lock_pipeline(conn, debt.pipeline)
    row = conn.execute(select(runs).where(runs.c.id == debt.row)).first()
    if row is None or not row.hand_off or row.collected_at != debt.collected_at:
        return  # It has moved on since the host was asked.
    if standing is HandOff.RECEIVED and not row.collected_at:  # Someone marked its tasks as successful.
        standing = HandOff.STRANDED
    if standing is HandOff.FAILED_OR_STOPPED:
        # Results get one more chance in a later run. If this was that chance, they stay here.
        inherited = (
            executions.c.credited_to == row.id,
            batches.c.run_id != row.id,
            executions.c.batch_id == batches.c.id,
        )
        standing = HandOff.FAILED if count_rows(conn, executions, *inherited) else HandOff.STRANDED
    has_ended_empty = standing is not HandOff.OWED and not results_by_run(conn, [row.id])
    if standing is HandOff.RECEIVED or has_ended_empty:
        _close(conn, pipeline, [row.id])
    else:
        update_where(conn, runs, runs.c.id == row.id, hand_off=standing)


def owe(conn: Connection, name: str, run: Run, consumers: Consumers) -> None:
    record_run(conn, lock_pipeline(conn, name), run, hand_off=HandOff.OWED, consumers=consumers)


def owe_to_the_dag(conn: Connection, pipeline: Row, run: Run) -> None:
    """What a run outside Airflow finishes is for the consumers of the pipeline's DAG too."""
    latest = latest_of_each_dag(runs.c.id, pipelines.c.id == pipeline.id, runs.c.claimed_at.is_not(None))
    last = max((row or 0 for _, dag_id, row in conn.execute(latest) if dag_id), default=0)
    query = select(runs.c.consumers).where(runs.c.id == last, runs.c.claimed_at > pipeline.now - PATIENCE)
    if last and (consumers := conn.scalar(query)):
        record_run(conn, pipeline, run, hand_off=HandOff.STRANDED, consumers=consumers)


def uncollected_before_debts(conn: Connection, name: str, run: Run) -> list[Run]:
    """The DAG's latest runs whose results were never collected, and whose files are all still there.

    They are from before the ledger recorded hand-offs, so there are none once any run of the DAG has owed one.
    """
    own = latest_runs_of(id_of(name), dag_id=run.dag_id)
    # Behind a CASE, PostgreSQL cannot take it to be rare, and so stops at the first that it finds.
    if conn.execute(own.where(case((runs.c.consumers.is_(None), false()), else_=true())).limit(1)).first():
        return []
    did_work = exists().where(batches.c.run_id == runs.c.id, batches.c.done > 0)
    rows = conn.execute(own.where(runs.c.collected_at.is_(None), did_work).limit(_OLD_RUNS)).all()
    made = results_by_run(conn, [row.id for row in rows], items.c.tidied_at)
    return [Run(row.name, row.dag_id) for row in rows if not any(each.tidied_at for each in made[row.id])]


def collect(
    conn: Connection,
    name: str,
    run: Run,
    consumers: Consumers | None = None,
    most: int | None = None,
    once: bool = False,
) -> None:
    """From now on the run's results do not grow, unless it is collected again, which `once` rules out.

    What could overtake an older result is left for a later run. So is what the results of other runs would add
    beyond `most`, which is as many as the consumers can be given.
    """
    pipeline = lock_pipeline(conn, name)
    if once and (row := find_run(conn, pipeline.id, run)) and row.collected_at:
        return
    owed = {"hand_off": HandOff.OWED, "consumers": consumers} if consumers else {}
    run_row = record_run(conn, pipeline, run, collected_at=None, **owed)
    credit_late_results(conn, pipeline, run_row)
    update_where(conn, runs, runs.c.id == run_row, collected_at=pipeline.now)
    if consumers:
        credit(conn, _overtaking(conn, pipeline, run_row), UNCREDITED)
    if most is not None:
        credit(conn, _in_excess(conn, run_row, most), UNCREDITED)


def credit_late_results(conn: Connection, pipeline: Row, run_row: int) -> None:
    """Give the run what ended after its own run was collected, and what an ended run left stranded."""
    heir = conn.execute(select(runs).where(runs.c.id == run_row)).one()
    if heir.collected_at:  # Its claim was cleared, and its consumers may not have been.
        return
    ended = runs.c.pipeline_id == pipeline.id, runs.c.hand_off.is_not(None), runs.c.hand_off != HandOff.OWED
    # A consumer that failed is not given the same again, unless the DAG no longer has any.
    if taken := [
        row.id
        for row in rows_where(conn, runs, *ended, runs.c.id != run_row)
        if _may_take(heir, row) and (row.hand_off == HandOff.STRANDED or not heir.consumers)
    ]:
        credit(conn, launches_of(conn, taken), run_row)
        _close(conn, pipeline, taken)
    credit(conn, [row.token for row in _late(conn, pipeline.id) if _may_take(heir, row)], run_row)


def handed_on(conn: Connection, name: str, run: Run) -> dict[int, Finished]:
    """The run's results, by item id."""
    return finished_in(conn, [_row_to_read(conn, name, run)])


def lengths_handed_on(conn: Connection, name: str, run: Run) -> dict[int, int]:
    """The length of each of the run's results as JSON, by item id."""
    rows = latest_results(conn, launches_of(conn, [_row_of(conn, name, run)]), items.c.id, _LENGTH)
    return {row.id: row.length for row in rows}


def one_handed_on(conn: Connection, name: str, run: Run, item: int | tuple[str, str]) -> Finished | None:
    """The result of one item, by its id or its scope and key. None if that is not among the run's."""
    its = (
        [items.c.id == item] if isinstance(item, int) else [items.c.scope == item[0], items.c.key == item[1]]
    )
    credited = events.c.token.in_(_credited(conn, [_row_of(conn, name, run)], executions.c.token))
    row = conn.execute(
        select(*_FINISHED)
        .select_from(_RESULTS)
        .where(items.c.pipeline_id == id_of(name), *its, credited)
        .where(_IS_DONE, ~_IS_SUPERSEDED)
    ).first()
    if row is None:  # Only then, since each mapped task would go through the whole list.
        _row_to_read(conn, name, run)
    return row and _as_finished(row)


def refuse_if_pruned(conn: Connection, run_id: str, run_rows: Sequence[int]) -> None:
    """A run can outlive the events that its results are read from. Settling wrote one for each item."""
    query = _credited(
        conn, run_rows, executions.c.token, executions.c.members, executions.c.ended_at, batches.c.done
    )
    launches = {row.token: row.members for row in conn.execute(query) if row.ended_at and row.done}
    if count_rows(conn, events, *_events_of(conn, launches)) < sum(map(len, launches.values())):
        raise _pruned(run_id)


def finished_in(conn: Connection, run_rows: Sequence[int]) -> dict[int, Finished]:
    """The results that are credited to these runs, by item id. They are read in parts, to hold no second copy."""
    rows = latest_results(conn, launches_of(conn, run_rows), events.c.id, _LENGTH)
    query = select(items.c.id, *_FINISHED).select_from(_RESULTS).order_by(events.c.id)
    longest = max((row.length for row in rows), default=0)
    return {
        row.id: _as_finished(row)
        for some in chunks([row.id for row in rows], _BYTES_A_READ // (longest + 500) + 1)
        for row in conn.execute(query.where(among(conn, events.c.id, some)))
    }


def results_by_run(conn: Connection, run_rows: Sequence[int], *columns: Any) -> dict[int, list[Row]]:
    """The `latest_results` of each of the runs."""
    owner = func.coalesce(executions.c.credited_to, runs.c.id).label("owner")
    query = _credited(conn, run_rows, executions.c.token, executions.c.members, owner)
    launches, found = {row.token: row for row in conn.execute(query)}, defaultdict(list)
    for row in latest_results(conn, {token: its.members for token, its in launches.items()}, *columns):
        found[launches[row.token].owner].append(row)
    return found


def unreceived(conn: Connection, pipeline_id: int, item_ids: Collection[int]) -> set[int]:
    """Those of the done items whose latest result the tasks after `finished` have yet to receive."""
    if not (tokens := owed_launches(conn, pipeline_id)):
        return set()
    own = among(conn, events.c.item_id, item_ids), among(conn, events.c.token, tokens)
    return set(values_where(conn, events.c.item_id, *own, _IS_DONE, ~_IS_SUPERSEDED))


def owed_launches(conn: Connection, pipeline_id: int) -> dict[str, list[int]]:
    """By token, the item ids of each execution whose results have yet to be received."""
    owing = values_where(conn, runs.c.id, runs.c.pipeline_id == pipeline_id, runs.c.hand_off.is_not(None))
    late = {row.token: row.members for row in _late(conn, pipeline_id) if row.consumers is not None}
    return late | launches_of(conn, owing)


def launches_of(conn: Connection, run_rows: Sequence[int]) -> dict[str, list[int]]:
    """By token, the item ids of each execution that is credited to these runs."""
    return dict(map(tuple, conn.execute(_credited(conn, run_rows, executions.c.token, executions.c.members))))


def latest_results(conn: Connection, launches: Mapping[str, list[int]], *columns: Any) -> Sequence[Row]:
    """What the executions finished, in that order, without what has since been finished again."""
    return conn.execute(
        select(events.c.token, *columns)
        .select_from(_RESULTS)
        .where(*_done_by(conn, launches), ~_IS_SUPERSEDED)
        .order_by(events.c.id)
    ).all()


def _late(conn: Connection, pipeline_id: int) -> Sequence[Row]:
    """The executions whose results no run has taken yet, each with its own run."""
    return conn.execute(
        select(executions.c.token, executions.c.members, runs.c.id, runs.c.dag_id, runs.c.consumers)
        .select_from(_LAUNCHES)
        .where(executions.c.credited_to == UNCREDITED, executions.c.pipeline_id == pipeline_id)
    ).all()


def _credited(conn: Connection, run_rows: Sequence[int], *columns: Any) -> CompoundSelect[Any]:
    """Columns of the executions that are credited to these runs."""
    # A run that was reprocessed starts anew.
    is_current = or_(batches.c.id > runs.c.superseded_batch, executions.c.ended_at > runs.c.started_at)
    query = select(*columns).select_from(_LAUNCHES)
    own = query.where(among(conn, batches.c.run_id, run_rows), is_current, executions.c.credited_to.is_(None))
    return union_all(own, query.where(executions.c.credited_to.in_(run_rows)))


def _row_of(conn: Connection, name: str, run: Run) -> int:
    if (row := find_run(conn, known_pipeline(conn, name).id, run)) is None:
        raise _pruned(run.id)
    return int(row.id)


def _row_to_read(conn: Connection, name: str, run: Run) -> int:
    """As `_row_of`. A consumer that is cleared must not succeed on a list that pruning has emptied.

    A run that is cleared as a whole owes its results anew, and hands on those that it still has.
    """
    row = _row_of(conn, name, run)
    if count_rows(conn, runs, runs.c.id == row, runs.c.consumers.is_not(None), runs.c.hand_off.is_(None)):
        refuse_if_pruned(conn, run.id, [row])
    return row


def _pruned(run_id: str) -> NotFound:
    return NotFound(
        f"The list of the run {run_id} was pruned from the ledger. "
        "`batchmap requeue` has files done and handed on again."
    )


def _as_finished(row: Row) -> Finished:
    values = {column.name: getattr(row, column.name) for column in _FINISHED}
    return Finished(values, result=row.result and json.loads(row.result))


def _overtaking(conn: Connection, pipeline: Row, run_row: int) -> set[str]:
    """The run's executions that redid a file whose older result another run's consumer may still be writing."""
    live = (runs.c.pipeline_id == pipeline.id, runs.c.hand_off == HandOff.OWED, runs.c.id != run_row)
    rows = rows_where(conn, runs, *live, runs.c.collected_at.is_not(None))
    loading = [row.id for row in rows if any(each is not None for each in row.consumers.values())]
    if not (loading and (launches := launches_of(conn, loading))):
        return set()
    older = set(values_where(conn, events.c.item_id, *_done_by(conn, launches)))
    own = latest_results(conn, launches_of(conn, [run_row]), events.c.item_id)
    return {row.token for row in own if row.item_id in older}


def _in_excess(conn: Connection, run_row: int, most: int) -> list[str]:
    """The executions to leave for a later run, so that this one hands on at most `most` results."""
    sizes = Counter(each.token for each in latest_results(conn, launches_of(conn, [run_row])))
    own = set(conn.scalars(select(executions.c.token).join(batches).where(batches.c.run_id == run_row)))
    if sum(sizes[token] for token in own) > most:
        return []  # Its own results are too many. The run then fails, which shows the limit.
    # The oldest stay with this run, and the first always does.
    totals = list(zip(sizes, accumulate(sizes.values()), strict=True))[1:]
    return [token for token, total in totals if total > most]


def _done_by(conn: Connection, launches: Mapping[str, list[int]]) -> tuple[ColumnElement[bool], ...]:
    return *_events_of(conn, launches), _IS_DONE


def _events_of(conn: Connection, launches: Mapping[str, list[int]]) -> tuple[ColumnElement[bool], ...]:
    members = {item for ids in launches.values() for item in ids}
    return among(conn, events.c.item_id, members), among(conn, events.c.token, launches)


def _may_take(heir: Row, run: Row) -> bool:
    """Whether `heir` may take over the results of `run`.

    Results that are owed stay with their DAG, or go to one that has the same consumers, as after a rename.
    """
    if not run.consumers:
        return True
    if not heir.consumers:  # Only a later run shows that the DAG has lost them.
        return bool(run.dag_id in ("", heir.dag_id) and heir.id > run.id)
    is_alike = run.dag_id in ("", heir.dag_id) or set(heir.consumers) == set(run.consumers)
    return bool(heir.dag_id and heir.hand_off and is_alike)


def credit(conn: Connection, tokens: Collection[str], run_row: int) -> None:
    if tokens:
        update_where(conn, executions, among(conn, executions.c.token, tokens), credited_to=run_row)


def _close(conn: Connection, pipeline: Row, run_rows: Sequence[int]) -> None:
    """The runs owe nothing, and what their jobs still finish counts for a later run."""
    collected = func.coalesce(runs.c.collected_at, literal(pipeline.now, Utc))
    update_where(conn, runs, among(conn, runs.c.id, run_rows), hand_off=None, collected_at=collected)
