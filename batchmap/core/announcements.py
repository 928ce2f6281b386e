"""Discovery with events=. A message is not trusted: it only has its name rechecked."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from batchmap.clouds.pubsub import MOST_A_PULL, Message, Subscription, Unanswered
from batchmap.core.discovery import Discoverer
from batchmap.errors import BatchmapError
from batchmap.ledger.work import listings, rechecks, recording
from batchmap.ledger.work.listings import Listing
from batchmap.ledger.work.periods import periods_that_may_hold
from batchmap.ledger.work.rechecks import Relist
from batchmap.model import Discovery, Period
from batchmap.policy.waking import Cause
from batchmap.sources.files import Files
from batchmap.sources.patterns import Pattern
from batchmap.sources.pubsub import version_in
from batchmap.storage import parse
from batchmap.text import count

log = logging.getLogger(__name__)

# After so long, a listing finds the rest sooner.
_SECONDS_A_RUN = 30.0
# More names than this may take longer than the shortest acknowledgement deadline, 10 s.
_QUICK_TO_READ = 250
_HOLD_SECONDS = 60
# In a woken run: how long it waits for messages that it does not expect, and the reply that suggests a backlog.
_BRIEFLY, _MANY = 5.0, 10


class Announcements:
    """Rechecks the names that were announced or are due, and lists everything when that is due."""

    def __init__(self, discoverer: Discoverer, source: Files) -> None:
        self._discoverer, self._source, self._host = discoverer, source, discoverer.host
        self._ledger, self._listing = discoverer.ledger, discoverer.listing
        self._read_names = source.looker(self._host)
        self._found = Discovery()
        self._problem: str | None = None
        # Why the names did not all get through, so that a listing must find the rest.
        self._cut_short: Relist | None = None
        self._subscription = cast(Subscription, source.subscription(self._host))

    def run(self) -> Discovery:
        found, stop_at = self._found, time.monotonic() + _SECONDS_A_RUN
        self._discoverer.periods_due()  # A message can be assigned only to a period that is recorded.
        if any(time.monotonic() > stop_at for _ in self._steps()):
            self._cut_short = Relist.FLOOD
        listing = self._ledger.write(rechecks.begin_recheck, self._listing)
        why = self._ledger.write(rechecks.decide_relist, listing, self._problem) or self._cut_short
        log.info("%s, %s new. %s", count(found.messages, "message"), found.new, found.dropped_note)
        if self._problem:
            log.warning("%s", self._problem)
        if why is None:
            found.too_young = self._ledger.read(rechecks.count_scheduled, listing)
            self._ledger.write(listings.finish_listing, listing, found, whole=False)
            return found
        log.info("Listing everything, because %s.", why)
        listed = replace(self._discoverer, listing=listing).run(self._discoverer.source, announced=found)
        self._ledger.write(rechecks.finish_relist, listing, why)
        # A dated pattern's listing leaves out old periods, whose late files only a message reveals.
        if self._cut_short is Relist.FLOOD and not (listing.period.pattern or listed.unlisted):
            # The run began `_SECONDS_A_RUN` before the listing, which allows for clocks that differ.
            with suppress(BatchmapError):  # At worst later runs pull them.
                self._subscription.discard_before(self._listing.started_at)
        return listed

    def _steps(self) -> Iterator[None]:
        """Does the rechecks, and yields after each lot so that the caller may stop."""
        while keys := self._ledger.read(rechecks.names_due, self._listing, MOST_A_PULL):
            self._recheck(keys)
            yield
        yield from map(self._take, self._replies())

    def _replies(self) -> Iterator[list[Message]]:
        """To hear that none is left takes 20 s. A woken run launches instead, since its waker listens on."""
        cause = self._listing.run and Cause.of_run(self._listing.run.id)
        try:
            if cause in (None, Cause.UPLOAD, Cause.MESSAGES):
                for messages in self._subscription.drain():
                    yield messages
                    if cause and self._found.new:
                        break
                else:
                    return
                if len(messages) < _MANY:
                    return
            with suppress(Unanswered):
                for messages in self._subscription.drain(_BRIEFLY):
                    yield messages
                    if self._found.new and len(messages) < _MANY:
                        return
        except Unanswered:
            self._cut_short = Relist.SILENCE
        except BatchmapError as error:
            self._problem = str(error)

    def _take(self, messages: Sequence[Message]) -> None:
        keys = [self._source.key_in(message.attributes) for message in messages]
        announced = {
            (key, version_in(each.attributes)) for key, each in zip(keys, messages, strict=True) if key
        }
        known = self._ledger.read(rechecks.recorded_versions, self._listing, {key for key, _ in announced})
        names = {key for key, _ in announced - known.items()}
        if len(names) > _QUICK_TO_READ:
            with suppress(BatchmapError):  # At worst they come again.
                self._subscription.hold(messages, _HOLD_SECONDS)
        wanted = self._recheck(names).union(known)
        own = parse(str(self._listing.definition.source.shape))
        self._found.messages += len(messages)
        self._found.dropped.update(
            "malformed"
            if not key
            else "outside the pattern"
            if key.startswith(f"{own.scheme}{own.bucket}/")
            else "for another bucket"
            for key in keys
            if key not in wanted
        )
        try:
            self._subscription.acknowledge(messages)
        except BatchmapError as error:
            self._problem = str(error)

    def _recheck(self, keys: Collection[str]) -> set[str]:
        """Commit what these names hold now. Returns those that the source wants."""
        listing, wanted = self._ledger.write(rechecks.begin_recheck, self._listing), set()
        failures: list[str] = []
        for period, pattern, its in self._by_period(listing, keys):
            page = self._read_names(pattern, its)
            if not page.unlisted:
                self._ledger.write(recording.record_absence, listing, set(its).difference(page.versions))
            self._found.add(
                self._discoverer.compare(replace(listing, period=period), [page._replace(unlisted=())])
            )
            failures += page.unlisted
            wanted.update(its)
        self._ledger.write(rechecks.finish_recheck, listing, keys, bool(failures))
        self._problem = failures[0] if failures else self._problem
        return wanted

    def _by_period(
        self, listing: Listing, keys: Collection[str]
    ) -> Iterator[tuple[Period, Pattern, list[str]]]:
        """A name in a period that no run has had is left out. That period's first run lists it."""
        source, left, periods = listing.definition.source, set(keys), [listing.period]
        if listing.period.pattern and left:
            # A companion lies beside its file, but its name may start otherwise.
            beside = set(filter(source.companions.is_companion, left))
            periods = self._ledger.read(periods_that_may_hold, listing, left, beside)
        for period in periods:
            if not left:
                break
            pattern = source.parsed(period.pattern)
            if its := sorted(filter(pattern.takes, left)):
                left.difference_update(its)
                yield period, pattern, its
