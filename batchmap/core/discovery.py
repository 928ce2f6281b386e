"""Streaming a source's listing into the ledger."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Protocol

from batchmap.chunks import chunks
from batchmap.errors import BatchmapError, NotThere, Unavailable
from batchmap.host import Host
from batchmap.ledger import Ledger
from batchmap.ledger.db.database import Row
from batchmap.ledger.work import following, lanes, listings, periods, recording
from batchmap.ledger.work.listings import (
    Listing,
    Roll,
    count_items,
    keep_only,
    roll_of_companions,
    roll_of_items,
)
from batchmap.ledger.work.periods import PeriodHistory, Strays
from batchmap.model import LONGEST_KEY, Discovery, Interval, Listed, Page, Period, Tick
from batchmap.sources.base import Source
from batchmap.text import count, storable

log = logging.getLogger(__name__)
# Few enough that the pipeline's lock is soon free again, and enough to spread a commit's cost.
_ROWS_A_WRITE = 2500
# A run that is cut short lists no more than these again.
_PERIODS_A_WRITE = 50
_UNLISTED_SHOWN = 5
# Between two manual runs, the periods that were left out are listed only if they are few.
_MOST_MISSED_BY_HAND = 7
# A pattern cannot be read backwards, so a file's date is searched for this many intervals away, nearest first.
_REACHES = (10, 100, 1000, 10_000)
_FURTHEST = timedelta(days=3650)


class Listable(Protocol):
    """The slow part of a `Source`."""

    def pages(self, host: Host, hints: dict[str, Any], period: Period) -> Iterator[Page]: ...

    def explain_no_match(self, host: Host) -> str | None: ...


@dataclass
class Discoverer:
    """Records whatever the ledger has not seen."""

    ledger: Ledger
    listing: Listing
    source: Source
    host: Host
    # Tells batchmap's own files, which are never work.
    is_own: Callable[[str], object]

    def __post_init__(self) -> None:
        """Finish sorting the backlog, in short turns at the pipeline's lock. A claim would do it in a single one."""
        while self.listing.has_unsorted and self.ledger.write(
            lanes.sort_more, self.listing.pipeline, self.listing.definition
        ):
            pass

    def run(self, files: Listable, announced: Discovery | None = None) -> Discovery:
        """List everything. The result includes what this run's messages have already `announced`."""
        listing, own, earlier = self.listing, self.listing.period, self.periods_due()
        found = self.compare(listing, self._pages(listing, files, listing.hints))
        if not (found.matched or found.unlisted or found.too_young or listing.may_be_empty):
            found.hint = files.explain_no_match(self.host)
        if own.pattern:
            self.ledger.write(periods.record_periods_listed, listing, {own.pattern: found})
        for some in chunks(earlier, _PERIODS_A_WRITE):
            ended: dict[str, Discovery | str] = {}
            is_up = all(self._list_period(files, period, found, ended) for period in some)
            self.ledger.write(periods.record_periods_listed, listing, ended)
            if not is_up:
                break
        if announced:
            found.new += announced.new
            found.skipped += announced.skipped
            found.messages, found.dropped = announced.messages, announced.dropped
        self.ledger.write(listings.finish_listing, listing, found)
        _log(self.source, found)
        return found

    def periods_due(self) -> list[Period]:
        """Record a dated pattern's periods, and return those to list besides the run's own."""
        if not (own := self.listing.period).pattern:
            return []
        earlier = EarlierPeriods(
            self.source, self.host, own, self.ledger.read(periods.period_history, self.listing)
        )
        if missed := earlier.unrecorded():
            missed = self.ledger.write(periods.add_periods, self.listing, missed)
        self.ledger.write(periods.record_periods, self.listing, [*missed, own], earlier.strays)
        return self.ledger.read(periods.periods_due, self.listing)

    def _pages(self, listing: Listing, files: Listable, hints: dict[str, Any]) -> Iterator[Page]:
        pages = files.pages(self.host, hints, listing.period)
        # Only the source's own pages are complete. A plan's leave out what the ledger knows.
        if listing.definition.source.ready_when and files is self.source:
            return _with_roll_call(self.ledger, listing, pages)
        if listing.period.scope and files is self.source:
            return _with_roll_call_of_values(self.ledger, listing, pages)
        return pages

    def compare(self, listing: Listing, pages: Iterable[Page]) -> Discovery:
        """Record what the pages have that the ledger lacks."""
        found = Discovery()
        unrecorded: list[Listed] = []
        young: list[Listed] = []

        def record() -> None:
            for some in chunks(unrecorded, _ROWS_A_WRITE):
                new, skipped = self.ledger.write(recording.record, listing, some)
                found.new += new
                found.skipped += skipped
            unrecorded.clear()

        for page in pages:
            found.matched += count_items(listing, page.versions) + page.known
            found.too_young += page.unready
            _note_unlisted(found, page.unlisted)
            for key in self.ledger.read(listings.unconfirmed, listing, page.versions):
                if self.is_own(key):
                    found.matched -= count_items(listing, [key])
                elif len(key) * 4 > LONGEST_KEY and len(key.encode()) > LONGEST_KEY:
                    _note_unlisted(found, [_too_long(key)])
                elif self._is_too_young(file := page.describe(key)):
                    young.append(file)
                else:
                    unrecorded.append(file)
            if len(unrecorded) >= _ROWS_A_WRITE:
                record()
        record()
        if young:
            found.too_young += len(young)
            self.ledger.write(recording.withdraw, listing, young)
        return found

    def _list_period(
        self, files: Listable, period: Period, total: Discovery, ended: dict[str, Discovery | str]
    ) -> bool:
        """List another period, and note how that `ended`. False if the service is down, so the rest would fail."""
        listing, found = replace(self.listing, period=period), Discovery()
        try:
            found = self.compare(listing, self._pages(listing, files, {}))
        except NotThere as error:  # Such as a bucket for each month, which has been retired.
            log.info("%s", error)
        except BatchmapError as error:
            log.warning("%s", error)
            ended[str(period.pattern)] = str(error)
            return not isinstance(error, Unavailable)
        ended[str(period.pattern)] = found
        total.add(found)
        _note_unlisted(total, found.unlisted)
        return True

    def _is_too_young(self, file: Listed) -> bool:
        listing, min_age = self.listing, self.listing.definition.source.min_age
        if not min_age or (listing.cutoff and file.modified < listing.cutoff):  # That one is to be skipped.
            return False
        # A file dated far in the future would otherwise wait until then.
        return abs(listing.started_at - file.modified).total_seconds() < min_age


class EarlierPeriods:
    """Works out which periods before the run's own should be recorded."""

    def __init__(self, source: Source, host: Host, own: Period, history: PeriodHistory) -> None:
        assert own.tick
        self._own, self._history, self._date = own, history, own.tick.date
        self._period = partial(source.period, host, None)
        self._between = host.calendar().ticks_between
        start, end = own.interval or (self._date, self._date)
        self._length = end - start or timedelta(hours=1)

    def unrecorded(self) -> list[Period]:
        """The periods from before an edit of the pattern, those that no run has had, and those of strays."""
        history, own, between = self._history, self._own, self._between
        ticks = sorted((each.tick for each in history.inherited if each.tick), key=lambda tick: tick.date)
        # Not by logical dates: a manual run's lies after its interval.
        start = own.interval.start if own.interval else self._date
        if history.latest_start:
            missed = between(history.latest_start, start)
            ticks += missed if history.has_run_on_schedule or len(missed) <= _MOST_MISSED_BY_HAND else []
        elif history.undated_since:
            ticks += between(history.undated_since - self._length, start)
        found = (*self._of_strays(), *map(self._period, ticks))
        return list({each.pattern: each for each in found}.values())

    @cached_property
    def strays(self) -> list[Row]:
        """The unfinished files whose interval does not lead to the folder that they are in."""
        by_interval: dict[Interval, list[Row]] = defaultdict(list)
        for row in self._history.unfinished:
            by_interval[Interval(row.interval_start, row.interval_end)].append(row)
        strays: list[Row] = []
        for interval, rows in by_interval.items():
            its = Strays(rows)
            if interval.start:
                its.take(self._period(Tick(interval.start, interval)))
            strays += its.left.values()
        return strays

    def _of_strays(self) -> Iterator[Period]:
        """The earlier periods that hold strays. A later period is left to its own run."""
        strays, date = Strays(self.strays), self._date
        strays.take(self._own)
        for reach in _REACHES:
            span = min(reach * self._length, _FURTHEST)
            for tick in reversed(self._between(date - span, date + span / 2)) if strays.left else ():
                if strays.left and strays.take(period := self._period(tick)) and tick.date < date:
                    yield period


def read_results(ledger: Ledger, listing: Listing) -> Discovery:
    """The discovery of `Results`, which reads on in the ledger and lists nothing."""
    name, found, has_more = str(listing.definition.source.results_of), Discovery(), True
    while has_more:
        some, has_more = ledger.write(following.read_on, listing)
        found.add(some)
    # A first discovery that was cut short has read some already, and they belong to its backlog.
    size = ledger.read(following.count_results, name) if listing.is_first else found.matched
    ledger.write(listings.finish_listing, listing, Discovery(matched=size))
    skipped = f", and {found.skipped:,} skipped by start_from" if found.skipped else ""
    log.info("Results(%r): %s%s.", name, count(found.new, "new result"), skipped)
    return found


def _with_roll_call(ledger: Ledger, listing: Listing, pages: Iterable[Page]) -> Iterator[Page]:
    """Pass on the pages of a listing, and at its end record what they lacked."""
    source, dated = listing.definition.source, listing.period.pattern
    pattern = source.parsed(dated)
    rolls: dict[Roll, Callable[[str], object]] = {
        roll_of_items(listing, pattern): lambda key: pattern.includes(key.removeprefix(pattern.root))
    }
    if not dated:  # A companion's name does not tell its period. The check before the launch covers those.
        rolls[roll_of_companions(listing, pattern)] = bool
    is_whole = True
    for page in pages:
        is_whole &= not page.unlisted
        for roll in rolls if page.versions else ():
            roll.tick(ledger.read(listings.ids_on_roll, roll, page.versions))
        yield page
    for roll, was_asked_for in rolls.items() if is_whole else ():
        after = None
        while rows := ledger.read(listings.rows_on_roll, roll, after):
            if absent := list(filter(was_asked_for, roll.unticked(rows))):
                ledger.write(recording.record_absence, listing, absent)
            after = rows[-1].key


def _with_roll_call_of_values(ledger: Ledger, listing: Listing, pages: Iterable[Page]) -> Iterator[Page]:
    """The latest list for an interval replaces any earlier one, as when its run is cleared."""
    listed: set[str] = set()
    for page in pages:
        listed.update(page.versions)
        yield page
    ledger.write(keep_only, listing, listed)


def _note_unlisted(found: Discovery, sentences: Iterable[str]) -> None:
    for sentence in sentences:
        log.warning("%s", sentence)
        if len(found.unlisted) < _UNLISTED_SHOWN:
            found.unlisted.append(storable(sentence))


def _too_long(key: str) -> str:
    return (
        f"{key[:150]} … {key[-100:]} is left out: its key has {len(key.encode()):,} bytes, and the ledger takes "
        f"{LONGEST_KEY:,}. Rename it, or name it in exclude=."
    )


def _log(source: Source, found: Discovery) -> None:
    if found.hint:
        log.warning("%s", found.hint)
    elif not found.matched:
        log.info("%r has no files yet.", source)
    else:
        held = ((found.skipped, "skipped by start_from"), (found.too_young, "not ready yet"))
        notes = "".join(f", {number:,} {why}" for number, why in held if number)
        log.info("%r: %s, %s new%s.", source, count(found.matched, "file"), f"{found.new:,}", notes)
