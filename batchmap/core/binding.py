"""A pipeline as it stands today, joined to its host and its ledger."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Protocol

from batchmap.errors import BatchmapError, Unavailable
from batchmap.host import Host
from batchmap.ledger import Ledger
from batchmap.ledger.work.following import first_source
from batchmap.ledger.work.staging import LedgerStaging
from batchmap.model import ANY_VERSION, DEFAULT_ROUTE, Item
from batchmap.policy.definition import Definition
from batchmap.policy.tolerance import Tolerance
from batchmap.routes import Route
from batchmap.runners.base import Runner
from batchmap.sources.base import Source
from batchmap.storage import parse
from batchmap.text.masking import masked
from batchmap.text.times import Moment

log = logging.getLogger(__name__)
_CHECKS_AT_ONCE = 32
# Only what batchmap writes there: the source itself may lie under `staging`.
_IN_STAGING = "/(?:[0-9a-f]{24}|doctor-[0-9a-f]{16}|emr/(?:clusters|steps))/"
_SQLITE_ENDINGS = r"(?:-wal|-shm|-journal|-[0-9a-f]{24}\.lock)?\Z"


class Settings(Protocol):
    """What a run reads of a `Pipeline`."""

    name: str
    source: Source
    runner: Runner
    routes: dict[str, Route]
    ledger: str | None
    limits: dict[str, int | str | None]
    start_from: Moment | None
    tolerance: Tolerance
    retry_delay: timedelta
    lease: timedelta
    target_duration: timedelta
    fair_by: str | None
    max_wait: timedelta | None
    release: str | None
    woken_runs: int


class BoundPipeline:
    def __init__(self, pipeline: Settings, host: Host, ledger: Ledger | None = None) -> None:
        self.pipeline = pipeline
        self.host = host
        if ledger is None:
            url, setting = host.ledger_url(pipeline.ledger)
            ledger = Ledger(url, setting=setting)
        self.ledger = ledger
        by_route = {name: route.runner or pipeline.runner for name, route in pipeline.routes.items()}
        self.runners = {
            name: runner.on(host).beside(LedgerStaging(ledger))
            for name, runner in {DEFAULT_ROUTE: pipeline.runner, **by_route}.items()
        }
        self.runner = self.runners[DEFAULT_ROUTE]

    def selects(self, item: Item) -> bool:
        return self.definition.source.selects(item.key, item.version, item.scope)

    def presence(self, items: Sequence[Item]) -> dict[Item, bool | None]:
        """Whether the source has each. None for a value, and left out where it cannot tell."""
        found: dict[Item, bool | None] = {}
        is_down = threading.Event()

        def ask(item: Item) -> None:
            try:
                if not is_down.is_set():
                    found[item] = self._finder(item)
            except BatchmapError as error:
                log.warning("%s", error)
                if isinstance(error, Unavailable):  # The rest would each wait as long.
                    is_down.set()

        # The first on this thread, which is the one that may ask the host for credentials.
        for item in items[:1]:
            ask(item)
        with ThreadPoolExecutor(_CHECKS_AT_ONCE) as pool:
            list(pool.map(ask, items[1:]))
        return found

    def lacking_companions(self, items: Iterable[Item]) -> dict[Item, set[str]]:
        """Those with companions that give a direct not-found, and the keys of those."""
        needs = {item: self.definition.source.companions.companions_of(item.key) for item in items}
        presence = self.presence([Item(key, ANY_VERSION, 0) for key in set().union(*needs.values())])
        missing = {each.key for each, is_there in presence.items() if is_there is False}
        return {item: lacks for item, its in needs.items() if (lacks := missing.intersection(its))}

    def login(self) -> Mapping[str, str]:
        shape = self.definition.source.shape
        return self.pipeline.source.storage(self.host, shape).login if shape else {}

    def masked(self, text: str) -> str:
        return self.host.masked(masked(text, self.secrets))

    @cached_property
    def definition(self) -> Definition:
        routes = {name: route.condition for name, route in self.pipeline.routes.items()}
        source, fair_by = self.pipeline.source.spec(self.host), self.pipeline.fair_by
        first = self.ledger.read(first_source, source) if source.results_of and fair_by else None
        return Definition(source, routes, self.pipeline.start_from, fair_by, first)

    @cached_property
    def _finder(self) -> Callable[[Item], bool | None]:
        return self.pipeline.source.finder(self.host)

    @cached_property
    def secrets(self) -> frozenset[str]:
        return frozenset().union(*(each.known_secrets() for each in self.runners.values()))

    @cached_property
    def is_own_file(self) -> Callable[[str], object]:
        """A wide pattern must not turn the staging files or the ledger itself into work."""
        return OwnFiles([runner.staging for runner in self.runners.values()], self.ledger.file)


class OwnFiles:
    """Tells whether a key is one of batchmap's staging files, or the ledger's own file."""

    def __init__(self, stagings: Sequence[str], ledger: Path | None) -> None:
        paths = [re.escape(_real(each)) + _IN_STAGING for each in stagings]
        endings = [_IN_STAGING]
        if ledger:
            real = _real(str(ledger))
            paths.append(re.escape(real) + _SQLITE_ENDINGS)
            endings += [re.escape(name) + _SQLITE_ENDINGS for name in (ledger.name, Path(real).name)]
        self._is_own = re.compile("|".join(paths)).match
        self._may_be = re.compile("|".join(endings)).search

    def __call__(self, key: str) -> bool:
        """A local file has many spellings, and finding the real one costs I/O, so its name is tested first."""
        return bool(self._may_be(key) and self._is_own(_real(key)))


def _real(address: str) -> str:
    return address if parse(address).scheme else os.path.realpath(address)
