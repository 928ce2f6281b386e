"""What a run would launch, found with the real steps and without changing anything."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import filterfalse
from tempfile import TemporaryDirectory
from typing import Any

from batchmap.core.binding import Settings
from batchmap.core.discovery import Discoverer
from batchmap.core.steps import Steps
from batchmap.errors import BatchmapError, NoLedger, Unavailable
from batchmap.host import Host
from batchmap.ledger import NotFound, RolledBack
from batchmap.ledger.queries import todos
from batchmap.ledger.work import claims, listings
from batchmap.ledger.work.listings import count_items
from batchmap.model import Batch, Discovery, Page, Period, Run


@dataclass
class Plan:
    found: Discovery
    batches: list[Batch]
    routes: dict[str, str]
    waiting: int
    has_ledger: bool
    # What would still wait for companions.
    unready: str | None
    # Files that are already done, and due to be moved or deleted.
    to_tidy: int = 0


def ledger_to_try(pipeline: Settings, host: Host, cleanup: ExitStack) -> tuple[RolledBack, bool]:
    """The pipeline's ledger and True or, where there is none yet, an empty one."""
    try:
        url, setting = host.ledger_url(pipeline.ledger)
        ledger = cleanup.enter_context(RolledBack(url, setting=setting, create=False))
        _ = ledger.id
    except (NoLedger, NotFound):
        empty = f"sqlite:///{cleanup.enter_context(TemporaryDirectory())}/empty.db"
        return cleanup.enter_context(RolledBack(empty)), False
    return ledger, True


def plan_run(
    pipeline: Settings, host: Host, run: Run, *, named: bool = False, beside: Collection[Settings] = ()
) -> Plan:
    with ExitStack() as cleanup:
        ledger, has_ledger = ledger_to_try(pipeline, host, cleanup)
        steps = Steps(pipeline, host, ledger)
        # `undone` holds the pipeline's lock, so whatever may be slow is done outside it.
        _ = steps.definition
        with ledger.undone():
            discoverer = steps.begin_discovery(run)
            earlier = discoverer.periods_due()
        fetched = _Fetched(discoverer, earlier)
        steps.claim_limits()
        source, to_tidy = steps.definition.source, 0
        with suppress(NotFound):
            to_tidy = ledger.read(todos.due_count, pipeline.name, source) if source.tidies else 0
        with ledger.undone():
            found = steps.discover(run, fetched=fetched, beside=beside)
            batches = steps.claim(run, named=named)
            routes = ledger.read(claims.routes_of, pipeline.name, run)
            status = ledger.status(pipeline.name)
            unready = next((each.text() for each in status.health if each.code == "companions"), None)
            return Plan(found, batches, routes, status.backlog_files, has_ledger, unready, to_tidy)


class _Fetched:
    """A discovery's listings, made beforehand. Only the files that the ledger lacks are kept."""

    def __init__(self, discoverer: Discoverer, earlier: list[Period]) -> None:
        listing, source, host = discoverer.listing, discoverer.source, discoverer.host

        def news(page: Page) -> Page:
            files = {
                key: page.describe(key)
                for key in discoverer.ledger.read(listings.unconfirmed, listing, page.versions)
            }
            return page._replace(
                versions={key: page.versions[key] for key in files},
                describe=files.__getitem__,
                known=count_items(listing, page.versions) - count_items(listing, files),
            )

        own = list(map(news, source.pages(host, listing.hints, listing.period)))
        matched = any(
            page.known or count_items(listing, list(filterfalse(discoverer.is_own, page.versions)))
            for page in own
        )
        self._hint = None if matched else source.explain_no_match(host)
        self._pages: dict[str | None, list[Page] | BatchmapError] = {listing.period.pattern: own}
        for period in earlier:
            try:
                self._pages[period.pattern] = list(map(news, source.pages(host, {}, period)))
            except BatchmapError as error:
                self._pages[period.pattern] = error
                if isinstance(error, Unavailable):  # Discovery stops there too.
                    break

    def pages(self, host: Host, hints: dict[str, Any], period: Period) -> Iterator[Page]:
        if isinstance(found := self._pages.get(period.pattern, []), BatchmapError):
            raise found
        return iter(found)

    def explain_no_match(self, host: Host) -> str | None:
        return self._hint
