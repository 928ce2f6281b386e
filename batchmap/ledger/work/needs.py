"""Who still needs a finished file. Tidying, its plan and a file's story all ask here."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.ledger.db.database import Row, rows_where
from batchmap.ledger.db.dialects import among
from batchmap.ledger.db.rows import MAY_BE_TIDIED, UNFINISHED, item_columns, load_items, makers_of, with_keys
from batchmap.ledger.db.schema import items, periods, pipelines, sources
from batchmap.ledger.work.companions import borrowed_by, files_beside, was_served
from batchmap.ledger.work.results import unreceived
from batchmap.model import PATIENCE, UNVERSIONED, Doubt, Reason, State, result_version
from batchmap.policy.needs import NO_TROUBLE, Hold, Need
from batchmap.sources.archive import SHORTEST_WAIT, example_keys
from batchmap.sources.spec import SourceSpec
from batchmap.storage import is_local
from batchmap.storage.paths import is_same_file, spellings_below

# How long a file that ran with a borrowed companion is kept for its own to arrive.
_TIME_FOR_A_COMPANION = timedelta(days=1)
_COLUMNS = item_columns(
    "key scope version claimed_version state reason updated_at tidied_at doubt served size output moved_to "
    "result_number"
)


class File(NamedTuple):
    """One finished version, under the key that the tidying pipeline has for it."""

    key: str
    version: str
    done_at: datetime


def who_needs(
    conn: Connection,
    pipeline: Row,
    source: SourceSpec,
    files: Collection[File],
    beside: Mapping[str, SourceSpec],
) -> dict[File, Hold]:
    """For each file that `source` must not move or delete yet, one reason. `beside` adds what DAGs say today."""
    return holds_of(conn, readers_of(conn, pipeline.now, beside) if files else [], pipeline, source, files)


def holds_of(
    conn: Connection, readers: list[Reader], pipeline: Row, source: SourceSpec, files: Collection[File]
) -> dict[File, Hold]:
    """As `who_needs`. Each reader then knows its `outputs`."""
    found = [
        (file, Hold(need, reader.name))
        for reader in readers
        for file, need in reader.needs(files, source, is_tidier=reader.name == pipeline.name)
    ]
    makers = makers_of(conn, [file.key for file in files])
    for reader in readers:
        # An earlier stage may have yet to hand the file on as its output.
        made = reader.makers_of(files, makers)
        found += [(file, Hold(Need.HAND_OFF, reader.name)) for file in reader.unreceived_among(made)]
        if any(other.follows(reader) for other in readers):
            names = reader.names_of(files)
            by_file = (*reader.rows_of(names).items(), *reader.archived_as(names).items())
            inputs = [(file, row) for file, rows in by_file for row in rows]
            found += _awaited_by(readers, reader, inputs + made, source, {reader.name})
    holds: dict[File, Hold] = {}
    for file, hold in found:
        # Nearly every file waits out a later stage's week, which must not hide a more telling reason.
        if file not in holds or (holds[file].need in NO_TROUBLE and hold.need is not Need.WEEK):
            holds[file] = hold
    return holds


def _awaited_by(
    readers: list[Reader], maker: Reader, made: list[tuple[File, Row]], tidier: SourceSpec, seen: set[str]
) -> Iterator[tuple[File, Hold]]:
    """The files that a later stage needs, at any distance. One that has done a result counts as having had the file."""
    made = [(file, row) for file, row in made if row.result_number is not None]
    for follower in (each for each in readers if made and each.follows(maker) and each.name not in seen):
        its, onward = follower.items_like([row for _, row in made]), []
        for file, row in made:
            own = its.get((row.scope, row.key))
            if (
                own
                and own.version == result_version(maker.name, row.result_number)
                and own.state not in UNFINISHED
                and own.reason != Reason.OUTSIDE
            ):
                onward.append((file, own))
            else:
                yield file, Hold(Need.WORK, follower.name)
        done = [(file, own) for file, own in onward if own.state == State.DONE]
        yield from (
            (file, Hold(need, follower.name)) for file, need in follower.needs_after_done(done, tidier)
        )
        yield from _awaited_by(readers, follower, onward, tidier, seen | {follower.name})


def readers_of(conn: Connection, now: datetime, beside: Mapping[str, SourceSpec]) -> list[Reader]:
    """Every pipeline of the ledger in the order of their ids, and then those of `beside` that have not run."""
    used: dict[int, list[Row]] = defaultdict(list)
    for row in rows_where(conn, sources, sources.c.used_at > now - PATIENCE):
        used[row.pipeline_id].append(row)
    rows = {row.name: row for row in conn.execute(select(pipelines).order_by(pipelines.c.id))}
    return [
        Reader(conn, now, name, row, used[row.id] if row else [], beside.get(name))
        for name, row in (rows | {name: rows.get(name) for name in beside}).items()
    ]


class Reader:
    """A pipeline, as one that may read the files. It has no row before its first run."""

    def __init__(
        self, conn: Connection, now: datetime, name: str, row: Row, used: list[Row], today: SourceSpec | None
    ) -> None:
        """`used` has the rows of its recent sources, and `today` is its source in the DAG, if that is known."""
        self._conn, self._now, self._used, self._today = conn, now, used, today
        self.name, self._row, self._id = name, row, row and row.id
        # What it made from each file that it was asked about, and which is to outlast that file, with its item's key.
        self.outputs: dict[File, dict[str, str]] = defaultdict(dict)
        self._latest = SourceSpec.from_json(row and row.source)
        # The sources that it may still list. None are left for a pipeline that is no longer used.
        # A template may be given an earlier value again. An edit of the pattern may be a mistake, which gets a
        # week to be noticed.
        self._specs = [
            spec
            for each in used
            if (spec := SourceSpec.from_json(each.spec)).written == self._latest.written
            or each.used_at > now - SHORTEST_WAIT
        ]
        is_in_use = row and any(at and at > now - PATIENCE for at in (row.listed_at, row.pulled_at))
        self._specs += filter(None, [self._latest if is_in_use else None, today])

    def needs(
        self, files: Collection[File], tidier: SourceSpec, *, is_tidier: bool
    ) -> Iterator[tuple[File, Need]]:
        """Each reason for which this pipeline needs a file that the source `tidier` would move or delete."""
        names = self.names_of(files)
        rows = self.rows_of(names)
        # For each file, the done items that it was the input or a companion of.
        done: dict[File, list[Row]] = {}
        for file in files:
            selecting = [spec for spec in self._specs for key in names[file] if _selects(spec, key, file)]
            dealt_with = [row for row in rows[file] if self._has_dealt_with(row, file)]
            is_to_come = selecting and not dealt_with and not is_tidier and self._may_list(file, selecting)
            if is_to_come or any(row.state in UNFINISHED for row in rows[file]):
                yield file, Need.WORK
            done[file] = _done(dealt_with)
            if tidier.delete_after and not is_tidier and self._will_move(file, done[file]):
                yield file, Need.MOVE
        for file, archived in self.archived_as(names).items():
            done[file] += _done(archived)
        for file, (users, is_awaited) in self._users_of(names).items():
            if is_awaited or any(row.state in UNFINISHED for row in users):
                yield file, Need.COMPANION
            done[file] += _done(users)
        yield from self.needs_after_done([(file, row) for file in done for row in done[file]], tidier)

    def makers_of(self, files: Collection[File], makers: Mapping[str, list[Row]]) -> list[tuple[File, Row]]:
        """This pipeline's items that have one of the files as their output. A folder's item comes once for each."""
        made = [
            (file, each.id) for file in files for each in makers[file.key] if each.pipeline_id == self._id
        ]
        rows = load_items(self._conn, [id_ for _, id_ in made], *_COLUMNS)
        return [(file, row) for (file, _), row in zip(made, rows, strict=True)]

    def unreceived_among(self, done: list[tuple[File, Row]]) -> set[File]:
        """The files whose item's result this pipeline's consumers have yet to receive."""
        owed = unreceived(self._conn, self._id, {row.id for _, row in done}) if done and self._specs else ()
        return {file for file, row in done if row.id in owed}

    def follows(self, other: Reader) -> bool:
        return any(spec.results_of == other.name for spec in self._specs)

    def items_like(self, rows: Collection[Row]) -> dict[tuple[str, str], Row]:
        """This pipeline's items with the keys of another's, by scope and key."""
        found = self._items(with_keys(self._conn, self._id, {row.key for row in rows}))
        return {(row.scope, row.key): row for row in found}

    def names_of(self, files: Collection[File]) -> dict[File, set[str]]:
        """The keys that each file has for this pipeline."""
        names, keys = {file: {file.key} for file in files}, {file.key for file in files}
        for folder in {spec.fixed_folder for spec in (*self._specs, self._latest) if spec.shape}:
            spelt = spellings_below(folder, keys)
            for file in (file for file in files if file.key in spelt):
                names[file].add(spelt[file.key])
        return names

    def rows_of(self, names: Mapping[File, set[str]]) -> dict[File, list[Row]]:
        """This pipeline's items for each file, under any of its names."""
        by_key, by_version = defaultdict(list), defaultdict(list)
        for row in self._items(with_keys(self._conn, self._id, set().union(*names.values()))):
            by_key[row.key].append(row)
        # A link inside its own folder may have any name, but has the size and time of what it leads to.
        versions = {file.version for file in names if is_local(file.key)}
        if versions and self._latest.shape and is_local(self._latest.shape):
            waiting = (items.c.pipeline_id == self._id, items.c.state.in_(UNFINISHED))
            for row in self._items(*waiting, among(self._conn, items.c.version, versions)):
                by_version[row.version].append(row)
        return {
            file: [row for key in keys for row in by_key[key]]
            + [row for row in by_version[file.version] if is_same_file(row.key, file.key)]
            for file, keys in names.items()
        }

    def archived_as(self, names: Mapping[File, set[str]]) -> dict[File, list[Row]]:
        """The items whose files it has moved to where these files are."""
        files = {key: file for file, keys in names.items() for key in keys}
        if archive := self._latest.move_to:
            files |= {spelt: files[key] for key, spelt in spellings_below(f"{archive}/", files).items()}
        moved = (items.c.moved_to.is_not(None), among(self._conn, items.c.moved_to, files))
        found = defaultdict(list)
        for row in self._items(items.c.pipeline_id == self._id, *moved):
            found[files[row.moved_to]].append(row)
        return found

    def _items(self, *where: ColumnElement[bool]) -> Sequence[Row]:
        """A pipeline that has not run has no id, so a condition on that finds nothing."""
        return self._conn.execute(
            select(items.c.id, *_COLUMNS, MAY_BE_TIDIED.label("may_be_tidied")).where(*where)
        ).all()

    def _has_dealt_with(self, row: Row, file: File) -> bool:
        """Whether the item is done or skipped, and this version of the file would not make it run again."""
        if row.state not in (State.DONE, State.SKIPPED) or row.reason == Reason.OUTSIDE:
            return False
        is_same = row.version in (file.version, UNVERSIONED) and not row.tidied_at
        return is_same or not self._latest.reruns_overwrites

    def _will_move(self, file: File, done: list[Row]) -> bool:
        """Whether this pipeline has yet to move the file to its own archive."""
        moving = [spec for spec in self._specs if spec.move_to and (self._today or self._latest).move_to]
        return any(row.may_be_tidied and _selects(spec, row.key, file) for row in done for spec in moving)

    def needs_after_done(
        self, done: list[tuple[File, Row]], tidier: SourceSpec
    ) -> Iterator[tuple[File, Need]]:
        """As `needs`, for the files of which it has these done items."""
        if not (done and self._specs):  # Nobody is left to act for a pipeline that is no longer used.
            return
        owed = unreceived(self._conn, self._id, {row.id for _, row in done})
        makers = makers_of(self._conn, {row.output for _, row in done if row.output and tidier.delete_after})
        listed_at = max(filter(None, (self._row.listed_at, self._row.pulled_at)), default=self._now)
        for file, row in done:
            if row.output and tidier.delete_after:
                self.outputs[file][row.output] = row.key
            if any(
                other.id != row.id and other.updated_at > row.updated_at
                for other in makers.get(row.output, ())
            ):
                yield file, Need.OUTPUT
            if row.id in owed:
                yield file, Need.HAND_OFF
            elif row.updated_at > listed_at - _TIME_FOR_A_COMPANION and borrowed_by(row):
                yield file, Need.OWN_COMPANION
            elif tidier.delete_after and (row.doubt == Doubt.UNPROVEN or (row.doubt and row.size)):
                yield file, Need(row.doubt)  # An empty output of an empty file is no surprise.
            elif tidier.delete_after and row.updated_at > self._now - SHORTEST_WAIT:
                yield file, Need.WEEK

    def _users_of(self, names: Mapping[File, set[str]]) -> dict[File, tuple[list[Row], bool]]:
        """For each file that is a companion: the items that need it, and whether one may be yet to come."""
        found = {}
        for spec in {spec.key: spec for spec in self._specs or [self._latest] if spec.ready_when}.values():
            ready_when, examples = spec.companions, [key.rpartition("/")[2] for key in example_keys(spec)]
            # A file is a companion only in a folder where the source would select a file.
            companions = {
                key: file
                for file, keys in names.items()
                for key in filter(ready_when.is_companion, keys)
                if any(_selects(spec, f"{key.rpartition('/')[0]}/{name}", file) for name in examples)
            }
            starts = {start for key in companions for start in ready_when.starts_of_files(key)}
            ids = files_beside(self._conn, self._id, starts) if self._row else []
            users = defaultdict(list)
            for row in load_items(self._conn, ids, *_COLUMNS):
                for key in ready_when.companions_of(row.key):
                    users[key].append(row)
            for key, file in companions.items():
                has_served = any(was_served(row, key, file.version) for row in users[key])
                found[file] = (
                    users[key],
                    bool(self._specs) and not has_served and self._may_list(file, [spec]),
                )
        return found

    def _may_list(self, file: File, specs: list[SourceSpec]) -> bool:
        """Whether it may still come upon a file that it has no record of."""
        if not (self._row and self._row.listed_at):
            return True
        if all(self._is_before_its_dates(file.key, spec) for spec in specs):
            return False
        is_edited = self._today and self._today.key != self._latest.key
        since = max([file.done_at, *(each.first_listed_at or self._now for each in self._used)])
        return bool(is_edited or self._row.listed_at < since + PATIENCE)

    def _is_before_its_dates(self, key: str, spec: SourceSpec) -> bool:
        """Whether the key's date is before the pipeline's first period. That shows only if the year comes first."""
        if not (spec.is_dated and (first := self._first_period) and key.startswith(spec.fixed_folder)):
            return False
        its, start = (re.sub(r"\D", "", each.removeprefix(spec.fixed_folder)) for each in (key, first.prefix))
        has_year_first = start.startswith((str(first.date.year), str(first.date.year - 1)))
        return has_year_first and its[: len(start)] < start

    @cached_property
    def _first_period(self) -> Row:
        return self._conn.execute(
            select(periods).filter_by(pipeline_id=self._id).order_by(periods.c.date).limit(1)
        ).first()


def _done(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.state == State.DONE]


def _selects(spec: SourceSpec, key: str, file: File) -> bool:
    return spec.shape is not None and spec.selects(key, file.version, "")
