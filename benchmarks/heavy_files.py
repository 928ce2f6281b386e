"""Large files with outputs, on a real deployment at default settings. It needs Linux and 16 GB of memory."""

from __future__ import annotations

import base64
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import google_crc32c
from google.cloud.storage import Client

from batchmap.testing import FakeGcs
from batchmap.testing.gcs.bucket import Checksums
from benchmarks.bucket import BUCKET, NAMES
from benchmarks.end_to_end import LATENCY, PEER, START_DELAY, both_sides, typical_sizes
from benchmarks.timing import faster

FILES, PER_JOB, MEAN_SIZE = 20, 5, 200_000_000
MEMORY, BANDWIDTH, SECONDS_A_BYTE = 2 << 30, 40_000_000, 0.025 / 1_000_000

# As on Cloud Run, the disk is memory, and the cgroup states the limit. Only the container sees this mount.
_CONTAINER = f"""
mount -t tmpfs -o size={MEMORY} tmpfs /sys/fs/cgroup && echo {MEMORY} > /sys/fs/cgroup/memory.max &&
TMPDIR=/sys/fs/cgroup exec "$@"
"""
# The work is a sleep, because all the containers share this machine.
_WORK = f"""
import os, time

def work(name, path, out):
    size, started = os.path.getsize(path), time.monotonic()
    with open(out, "wb") as file:
        os.posix_fallocate(file.fileno(), 0, size // 2)
    time.sleep(max(started + size * {SECONDS_A_BYTE} - time.monotonic(), 0))
    os.write(1, f"worked {{name}} {{size}}\\n".encode())
"""
_BATCHMAP_JOB = """
from batchmap import worker

worker.run(lambda item: work(item.key, item.path, item.out), output="gs://work/ours/{relpath}")
"""
_BY_HAND_JOB = """
import json, tempfile
from google.cloud.storage import Client

client = Client.create_anonymous_client()
for name in json.loads(os.environ["FILES"]):
    marker = client.bucket("work").blob(f"done/{name}")
    if not marker.exists():
        with tempfile.TemporaryDirectory() as folder:
            client.bucket("uploads").blob(name).download_to_filename(f"{folder}/in")
            work(name, f"{folder}/in", f"{folder}/out")
            client.bucket("work").blob(f"by-hand/{name}").upload_from_filename(f"{folder}/out")
        marker.upload_from_string(b"")
"""
COMMANDS = [
    ["unshare", "--map-root-user", "--mount", "sh", "-c", _CONTAINER, "sh", sys.executable, "-c", _WORK + job]
    for job in (_BATCHMAP_JOB, _BY_HAND_JOB)
]


def measure() -> Iterator[str]:
    sizes = typical_sizes(FILES, PER_JOB, MEAN_SIZE)
    with bucket_of(sizes):
        ours, theirs = both_sides(sizes, PER_JOB, COMMANDS)
        for side in ("ours/", "by-hand/"):
            outputs = Client.create_anonymous_client().list_blobs("work", prefix=side)
            assert [each.size for each in outputs] == [size // 2 for size in sizes]
    what = f"{FILES} files of {MEAN_SIZE / 1e6:.0f} MB on average in {len(ours.lives)} jobs"
    seconds = {"batchmap": sum(ours.lives), PEER: sum(theirs.lives)}
    yield faster(f"{what}, container-seconds", seconds, PEER, 2)
    times = {"batchmap": ours.end - START_DELAY, PEER: theirs.end - START_DELAY}
    yield faster("until all are done, less the start delay", times, PEER, 2)
    yield from ours.beside(theirs)


@contextmanager
def bucket_of(sizes: list[int]) -> Iterator[None]:
    """In a process of its own. It sets STORAGE_EMULATOR_HOST."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=[theirs, sizes], daemon=True)
    server.start()
    try:
        os.environ.update(ours.recv())
        yield
    finally:
        server.kill()


def _serve(pipe: Connection, sizes: list[int]) -> None:
    Checksums.of = _without_md5
    with FakeGcs() as fake:
        fake.create_bucket("work")
        for number, size in enumerate(sizes):
            fake.put(f"gs://{BUCKET}/{NAMES['dated'](number)}", bytes(size))
        fake.latency, fake.bandwidth = LATENCY, BANDWIDTH
        pipe.send(fake.env)
        pipe.recv()


def _without_md5(data: bytes) -> Checksums:
    """Both sides check only the CRC32C. The fake's MD5s would take the cores from the containers."""
    crc32c = google_crc32c.value(data).to_bytes(4)
    return Checksums(base64.b64encode(crc32c).decode(), base64.b64encode(crc32c * 4).decode())
