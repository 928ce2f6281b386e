"""On Cloud Run a download takes memory, and the disk never says that it is full."""

import subprocess
import sys
from pathlib import Path

import pytest

from batchmap import Files
from batchmap.host import Host
from batchmap.model import Fate, Item
from batchmap.worker.downloads import is_in_memory
from tests.worker.test_worker import Container

MB = 1_000_000
# The limit is only stated, in a mount that nothing but the container sees. Its files are counted instead.
LIMITED = 'mount -t tmpfs tmpfs /sys/fs/cgroup && echo "$0" > /sys/fs/cgroup/memory.max && exec "$@"'
JOB = """
import sys, threading
from batchmap import worker

def one(item):
    scratch = item.path.parents[1]
    for thread in threading.enumerate():
        if "download" in thread.name:
            thread.join()
    print(sum(each.stat().st_size for each in scratch.glob("*/*")))

def several(items):
    return [one(item) for item in items]

match sys.argv[1]:
    case "batch":
        worker.run(several, batch=True)
    case "in turn":
        worker.run(one)
"""


@pytest.fixture
def run_in(tmp_path, gcs, monkeypatch):
    """Returns each file's verdict, and the most bytes that the downloads took."""
    limited = ["unshare", "--map-root-user", "--mount", "sh", "-c", LIMITED]
    if sys.platform != "linux" or subprocess.run([*limited, "0", "true"], capture_output=True).returncode:
        pytest.skip("A memory limit cannot be stated here")
    monkeypatch.setenv("TMPDIR", "/sys/fs/cgroup")

    def run(memory, sizes, how):
        container, keys = Container(tmp_path), [f"gs://in/{number}" for number in range(len(sizes))]
        for key, size in zip(keys, sizes, strict=True):
            if size < memory:
                gcs.put(key, bytes(size))
            else:
                gcs.put_many([(key, size)])
        (page,) = Files("gs://in/*").pages(Host(), {})
        container.give_items(
            [Item(key, page.versions[key], size) for key, size in zip(keys, sizes, strict=True)]
        )
        out, _ = container.start([*limited, str(memory), sys.executable, "-c", JOB, how]).communicate()
        return container.results(), max(map(int, out.split()), default=0)

    return run


@pytest.mark.parametrize("how", ["in turn", "batch"])
def test_a_file_larger_than_memory_fails_before_its_download_and_the_rest_go_on(gcs, run_in, how):
    (first, huge, last), most = run_in(200 * MB, [10, 201 * MB, 10], how)
    assert (first.fate, huge.fate, last.fate) == (Fate.DONE, Fate.FAILED, Fate.DONE)
    assert "{url}" in huge.error
    assert most <= 20
    assert gcs.bytes_sent < MB


@pytest.mark.long
def test_what_the_process_itself_takes_counts(gcs, run_in):
    (large, small), _ = run_in(100 * MB, [60 * MB, 10], "in turn")
    assert (large.fate, small.fate) == (Fate.FAILED, Fate.DONE)
    assert gcs.bytes_sent < MB


@pytest.mark.long
def test_files_that_fit_only_apart_are_never_held_together(run_in):
    verdicts, most = run_in(200 * MB, [50 * MB] * 4, "batch")
    assert {each.fate for each in verdicts} == {Fate.DONE}
    assert most <= 100 * MB


@pytest.mark.long
def test_nothing_is_fetched_ahead_beside_a_file_that_takes_half_of_the_room(run_in):
    verdicts, most = run_in(200 * MB, [63 * MB, 20 * MB], "in turn")
    assert {each.fate for each in verdicts} == {Fate.DONE}
    assert most == 63 * MB


def test_small_files_are_still_fetched_ahead(run_in):
    assert run_in(200 * MB, [10, 20], "in turn")[1] == 30


@pytest.mark.skipif(sys.platform != "linux", reason="Cloud Run is Linux")
@pytest.mark.parametrize(("on_root", "expected"), [(True, True), (False, False)])
def test_on_cloud_run_all_but_a_volume_is_memory(monkeypatch, on_root, expected):
    monkeypatch.setenv("CLOUD_RUN_EXECUTION", "one")
    assert is_in_memory(Path("/" if on_root else "/proc")) is expected


@pytest.mark.long
def test_a_file_over_the_budget_comes_ahead_only_within_what_the_largest_takes_anyway(run_in, monkeypatch):
    monkeypatch.setenv("BATCHMAP_PREFETCH", "100")
    assert run_in(200 * MB, [50, 300, 250], "in turn")[1] == 350
