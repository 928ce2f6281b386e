"""A whole run of many small files beside a hand-written loop, and the worker's memory."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from google.cloud.storage import Blob
from requests.adapters import HTTPAdapter

from batchmap import CloudRun, Files, Pipeline
from batchmap.clouds.gcp import GoogleAccess
from batchmap.model import UNVERSIONED, Item
from batchmap.protocol.staging import Manifest, Staging
from batchmap.storage.local import LocalStorage
from batchmap.testing import FakeCloudRun
from benchmarks.bucket import BUCKET, PATTERN, remote_gcs
from benchmarks.timing import Rival, faster, race, row

SIZE = 10_000
_MOST_REQUESTS = 1.5
_JOB = """
import sys, zlib
from batchmap import worker
worker.run(lambda item: zlib.crc32(item.path.read_bytes()), jobs=int(sys.argv[1]))
"""
# Prints megabytes: at the first item, at the last, and at the peak.
_MEASURED_JOB = """
import json, pathlib, psutil
from batchmap import worker
def memory():
    peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return [int(peak) * 1024 / 1e6, psutil.Process().memory_info().rss / 1e6]
first, last = [], []
def handle(item):
    if not first or item.key.endswith("last"):
        (last if first else first).append(memory())
    return {"name": item.name}
worker.run(handle, jobs=16)
print(json.dumps([first[0][1], last[-1][1], memory()[0]]))
"""


def one_at_a_time() -> Iterator[str]:
    yield from _beside_the_loop(files=200, latency=0.05, jobs=1, rounds=1)


def side_by_side() -> Iterator[str]:
    yield from _beside_the_loop(files=1_500, latency=0.1, jobs=16, rounds=5)


def _loopback() -> dict[str, str]:
    """A container inherits none of our settings."""
    return {"STORAGE_EMULATOR_HOST": os.environ["STORAGE_EMULATOR_HOST"], "NO_GCE_CHECK": "true"}


def _beside_the_loop(files: int, latency: float, jobs: int, rounds: int) -> Iterator[str]:
    """batchmap's time has discovery, the container's start, polling, settling and clean-up."""
    peer = "the hand-written loop" + (f" on {jobs} threads" if jobs > 1 else "")
    requests: list[int] = []
    with remote_gcs() as gcs, TemporaryDirectory() as folder, FakeCloudRun(env=_loopback()) as cloud_run:
        gcs.add("dated", 0, files, SIZE, real=True)
        cloud_run.add_job("work", [sys.executable, "-c", _JOB, str(jobs)])
        place = {"region": "us-central1", "project": "test-project", "staging": "gs://work/staging"}
        runner = CloudRun("work", **place, endpoint=cloud_run.endpoint, receipts=True)

        def run(name: str, pattern: str) -> int:
            ledger = f"sqlite:///{folder}/ledger.db"
            pipeline = Pipeline(
                name,
                source=Files(pattern),
                runner=runner,
                ledger=ledger,
                files_per_job=files,
                max_jobs_limit=1,
            )
            return pipeline.run().done

        def with_batchmap() -> int:
            before = gcs.requests()
            done = run(f"round{len(requests)}", PATTERN)
            requests.append(gcs.requests() - before)
            return done

        client = GoogleAccess().storage_client()
        client._http.mount("http://", HTTPAdapter(pool_maxsize=jobs))
        blobs, markers = list(client.list_blobs(BUCKET)), client.bucket("work")

        def one_file(blob: Blob) -> bool:
            marker = markers.blob(f"done/{len(requests)}/{blob.name}")
            if is_new := not marker.exists():
                marker.upload_from_string(str(zlib.crc32(blob.download_as_bytes())))
            return is_new

        def by_hand() -> int:
            with ThreadPoolExecutor(jobs) as pool:
                return sum(pool.map(one_file, blobs))

        # Neither side pays for its imports, and the ledger has its tables.
        assert run("warm-up", f"gs://{BUCKET}/{blobs[0].name}") == 1
        gcs.set_latency(latency)
        rivals = {"batchmap": Rival(with_batchmap, files), peer: Rival(by_hand, files)}
        times = race(rivals, rounds, warm=False)
    work = f"{files:,} files of 10 KB, {latency * 1000:g} ms a request, jobs={jobs}"
    yield faster(work, times, peer, 2)
    each = max(requests) / files
    goal = (f"at most {_MOST_REQUESTS}", each <= _MOST_REQUESTS) if jobs > 1 else ()
    yield row("The same: storage requests a file", f"{each:.2f}", f"{peer}: 3", "", *goal)


def memory() -> Iterator[str]:
    """Linux only. The items are values, so that 100,000 of them need no downloads."""
    for count in (1_000, 100_000):
        with TemporaryDirectory() as folder:
            staging = Staging(LocalStorage(), str(Path(folder, "token")))
            keys = [*(f"videos/2026/01/01/{number:07}.mp4" for number in range(count - 1)), "last"]
            staging.write_manifest(Manifest("bench", [Item(key, UNVERSIONED, 0) for key in keys]))
            job = subprocess.run(
                [sys.executable, "-c", _MEASURED_JOB],
                env=os.environ | {"BATCHMAP_MANIFEST": staging.manifest_uri},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                check=True,
            )
            assert len(staging.read_receipts(count).results) == count
        first, last, peak = json.loads(job.stdout)
        beside = f"at the first item, with the manifest: {first:.0f} MB; at the last: {last:.0f} MB"
        yield row(f"The worker's memory, {count:,} items, jobs=16", f"{peak:.0f} MB at the peak", beside)
