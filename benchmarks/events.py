"""Finding 100 new objects from their notifications, beside a full listing of the same bucket.

Pulls take as long as a user recorded on the service, so waiting for Pub/Sub is most of the time.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from batchmap import Files, Local, Pipeline, PubSub
from batchmap.model import Run
from benchmarks.bucket import PATTERN, SUBSCRIPTION, remote_gcs
from benchmarks.timing import Rival, race, row, seconds

NEW, SIZES, ROUNDS = 100, (100_000, 1_000_000), 3


def measure() -> Iterator[str]:
    for known in SIZES:
        yield from _among(known)


def _among(known: int) -> Iterator[str]:
    with remote_gcs() as gcs, TemporaryDirectory() as folder:
        starts, serials = count(known, NEW), count()

        def discover(relist: str, cause: str = "scheduled") -> int:
            source = Files(PATTERN, events=PubSub(SUBSCRIPTION, relist=relist) if relist else None)
            ledger = f"sqlite:///{Path(folder, 'ledger.db')}"
            pipeline = Pipeline("videos", source=source, runner=Local(["true"]), ledger=ledger)
            return pipeline.steps().discover(Run(f"{cause}__{next(serials)}")).new

        def upload() -> None:
            start = next(starts)
            gcs.add("hex", start, start + NEW)
            os.sync()

        gcs.add("hex", 0, known)
        gcs.announce()
        assert discover("1d") == known
        gcs.set_latency(0.08)
        # The listing comes last, because after an edit of the source a run with events lists too.
        for how, arguments in (
            ("from events, in a woken run", ("1d", "upload")),
            ("from events, in a scheduled run", ("1d",)),
            ("by a full listing", ("",)),
        ):
            before, rival = gcs.requests(), Rival(partial(discover, *arguments), NEW, upload)
            took = race({how: rival}, rounds=ROUNDS, warm=False)[how]
            requests = f"{(gcs.requests() - before) // ROUNDS:,} requests to storage"
            yield row(f"Discover {NEW} new among {known:,} {how}, 80 ms a request", seconds(took), requests)
