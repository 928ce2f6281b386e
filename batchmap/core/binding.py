"""A pipeline as it stands today, joined to its host, its ledger and the pipelines before it."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Protocol

from batchmap.errors import BatchmapError, ConfigError, Unavailable
from batchmap.host import Host
from batchmap.ledger import Ledger, NotFound
from batchmap.ledger.db.rows import pipeline_names
from batchmap.ledger.work import following
from batchmap.ledger.work.staging import LedgerStaging
from batchmap.model import ANY_VERSION, DEFAULT_ROUTE, Item
from batchmap.policy.definition import Condition, Definition
from batchmap.policy.tolerance import Tolerance
from batchmap.runners.base import Runner
from batchmap.sources.base import Source
from batchmap.sources.results import Results, Stage
from batchmap.storage import parse
from batchmap.text.masking import masked
from batchmap.text.times import Moment
from batchmap.worker.placeholders import uses

log = logging.getLogger(__name__)
_CHECKS_AT_ONCE = 32
# Only what batchmap writes there: the source itself may lie under `staging`.
_IN_STAGING = "/(?:[0-9a-f]{24}|doctor-[0-9a-f]{16}|emr/(?:clusters|steps))/"
_SQLITE_ENDINGS = r"(?:-wal|-shm|-journal|-[0-9a-f]{24}\.lock)?\Z"


class Settings(Protocol):
    """What a run reads of a `Pipeline`."""

    name: str
    source: Source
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

    @property
    def runners(self) -> dict[str, Runner]: ...

    @property
    def conditions(self) -> dict[str, Condition]: ...


class BoundPipeline:
    def __init__(self, pipeline: Settings, host: Host, ledger: Ledger | None = None) -> None:
        self.pipeline = pipeline
        self.host = host
        if ledger is None:
            url, setting = host.ledger_url(pipeline.ledger)
            ledger = Ledger(url, setting=setting)
        self.ledger = ledger
        self.runners = {
            route: runner.on(host).beside(LedgerStaging(ledger)) for route, runner in pipeline.runners.items()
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
        source, fair_by = self.pipeline.source.spec(self.host), self.pipeline.fair_by
        first = self.ledger.read(following.first_source, source) if source.results_of and fair_by else None
        return Definition(source, self.pipeline.conditions, self.pipeline.start_from, fair_by, first)

    @cached_property
    def _finder(self) -> Callable[[Item], bool | None]:
        return self.pipeline.source.finder(self.host)

    @cached_property
    def secrets(self) -> frozenset[str]:
        return frozenset().union(*(each.known_secrets() for each in self.runners.values()))


def check_chain(bound: BoundPipeline, source: Results, beside: Collection[Stage]) -> None:
    """Refuse a source that could never give the work that was meant. `beside` has the DAG's pipelines."""
    ledger, stages = bound.ledger, {each.name: each for each in beside}
    _refuse_a_cycle(ledger, bound.pipeline.name, source, stages)
    if stage := source.pipeline or stages.get(source.name):
        if not _shares_ledger(bound, stage):
            raise ConfigError(
                f"{source!r} reads this pipeline's own ledger, and {stage.name} has another. "
                "Give both pipelines the same ledger=."
            )
    elif ledger.read(following.source_of, source.name) is None:
        others = ", ".join(each for each in ledger.read(pipeline_names) if each != bound.pipeline.name)
        raise ConfigError(
            f"{source!r} names no pipeline that has run with this ledger{others and f', which has: {others}'}. "
            "Check the name and ledger=. If it has yet to run, run it first, or pass the Pipeline itself."
        )
    words = [word for runner in bound.runners.values() for word in runner.words]
    reads = next((name for name in ("path", "url") if any(uses(word, name) for word in words)), None)
    if reads and ledger.read(following.makes_no_outputs, source.name):
        raise ConfigError(
            f"With {source!r}, {{{reads}}} is the output of {source.name}, which has published none. "
            f"Give {source.name} an output and requeue its files, or use {{key}} for the name of its input."
        )


def _refuse_a_cycle(ledger: Ledger, own: str, source: Results, stages: dict[str, Stage]) -> None:
    """What the DAG file says of a pipeline counts before what the ledger remembers."""
    chain, stage = [own], source.pipeline
    name: str | None = source.name
    while name and name not in chain:
        chain.append(name)
        if stage := stage or stages.get(name):
            its = stage.source
            name, stage = (its.name, its.pipeline) if isinstance(its, Results) else (None, None)
        else:
            stored = ledger.read(following.source_of, name)
            name = stored.results_of if stored else None
    if name == own:
        raise ConfigError(
            f"The pipeline {own} would take its own results ({' <- '.join([*chain, own])}). "
            "Give Results() the pipeline that comes before it."
        )


def _shares_ledger(bound: BoundPipeline, stage: Stage) -> bool:
    if stage.ledger == bound.pipeline.ledger:
        return True
    url, setting = bound.host.ledger_url(stage.ledger)
    if url == bound.host.ledger_url(bound.pipeline.ledger)[0]:
        return True
    with suppress(NotFound), Ledger(url, setting=setting, create=False) as other:  # It may be spelt two ways.
        return other.id == bound.ledger.id
    return False


def own_file_test(stagings: Iterable[str], ledger: Path | None) -> Callable[[str], bool]:
    """Tells batchmap's staging files and the ledger's own file, which a wide pattern must not turn into work."""
    paths = [re.escape(_real(each)) + _IN_STAGING for each in stagings]
    endings = [_IN_STAGING]
    if ledger:
        real = _real(str(ledger))
        paths.append(re.escape(real) + _SQLITE_ENDINGS)
        endings += [re.escape(name) + _SQLITE_ENDINGS for name in (ledger.name, Path(real).name)]
    is_own = re.compile("|".join(paths)).match
    may_be = re.compile("|".join(endings)).search
    # A local file has many spellings, and finding the real one costs I/O, so its name is tested first.
    return lambda key: bool(may_be(key) and is_own(_real(key)))


def _real(address: str) -> str:
    return address if parse(address).scheme else os.path.realpath(address)
