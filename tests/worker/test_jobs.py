"""Files side by side, receipts in groups, and the release before."""

import asyncio
import json
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from batchmap import Files, InTask, Pipeline
from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.model import UNVERSIONED, Ending, Fate, Item, Outcome, result_version
from batchmap.policy.verdicts import judge
from batchmap.protocol.staging import Manifest, Staging
from batchmap.storage import storage_for
from batchmap.storage.local import LocalStorage
from batchmap.worker.addresses import Output
from batchmap.worker.item import WorkItem
from batchmap.worker.work import work_through
from tests.support.world import wait_until
from tests.worker.test_worker import Container

# The file "poison" kills the process, once three files are in progress or it is alone.
CRASHING = """
import os, time
from batchmap import worker
def handle(item):
    open(f"began-{item.name}", "w").close()
    if item.name == "poison":
        while not (os.path.exists("began-a") and os.path.exists("began-b")):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    while item.name in "ab" and not os.path.exists("again"):
        time.sleep(0.01)
worker.run(handle, jobs=3)
"""


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path)


@pytest.fixture
def staging(tmp_path):
    return Staging(LocalStorage(), str(tmp_path / "token"))


def values(count, **options):
    return Manifest("clips", [Item(str(number), UNVERSIONED, 0) for number in range(count)], **options)


def after_a_crash(container):
    count = len(container.items)
    verdicts = judge(count, Ending(Outcome.FAILED), container.staging.read_receipts(count), False)
    return [verdict.fate for verdict in verdicts]


@pytest.mark.parametrize("has_output", [False, True])
@pytest.mark.parametrize("jobs", [1, 4])
def test_no_more_files_than_jobs_are_ever_without_their_receipt(staging, tmp_path, jobs, has_output):
    output = tmp_path / "out/{name}" if has_output else None
    together, begun, at_risk = threading.Barrier(jobs, timeout=30), set(), []

    def handle(item):
        begun.add(int(item.key))
        so_far, receipts = set(begun), staging.read_receipts(12)
        assert int(item.key) in receipts.in_progress | receipts.side_by_side
        at_risk.append(len(so_far - set(receipts.results)))
        if has_output:
            assert all(Path(each.output).read_text() == str(n) for n, each in receipts.results.items())
            item.out.write_text(item.key)
        together.wait()
        return [item.key, threading.current_thread() is threading.main_thread()]

    assert work_through(staging, values(12), handle, jobs=jobs, output=output and Output(output)) == 0
    assert max(at_risk) == jobs
    results = staging.read_receipts(12).results
    assert [json.loads(results[n].result) for n in range(12)] == [[str(n), jobs == 1] for n in range(12)]


def test_async_calls_share_one_loop_and_fail_alone(staging):
    together = asyncio.Barrier(3)

    async def handle(item):
        await asyncio.wait_for(together.wait(), 30)
        return sys.exit(3) if item.key == "4" else 6 // int(item.key)

    assert work_through(staging, values(6), handle, jobs=3) == 2
    results = staging.read_receipts(6).results
    assert [results[n].result for n in range(6)] == [None, "6", "3", "2", None, "1"]
    assert ("ZeroDivisionError" in results[0].error, results[4].error) == (True, "The handler exited with 3")


def test_a_crash_makes_suspects_and_the_platforms_retry_finds_the_culprit(container):
    container.give("fine", "a", "b", "poison", "later")
    container.start([sys.executable, "-c", CRASHING]).communicate()
    assert after_a_crash(container) == ["done", "suspect", "suspect", "suspect", "untouched"]
    (container.root / "again").touch()
    container.start([sys.executable, "-c", CRASHING]).communicate()
    assert after_a_crash(container) == ["done", "done", "done", "crashed", "done"]


def test_later_runs_find_the_culprit_and_the_others_use_no_attempt(world):
    script = 'if [ "$(cat "$0")" = crash ]; then sleep 0.2; kill -9 $PPID; fi; sleep 0.4'
    world.deploy(command=["batchmap", "exec", "--jobs", "12", "sh", "-c", script, "{path}"])
    world.add(11)
    (poison,) = world.add(1, "crash")
    pipeline = world.pipeline(files_per_job=12, max_attempts=1)
    failures = [
        failure.key for _ in range(5) for failure in pipeline.run().failures if failure.state == "failed"
    ]
    assert (world.counts(), failures) == ({"done": 11, "failed": 1}, [poison])


def test_sigterm_stops_every_program_and_keeps_what_was_finished(container):
    container.give("quick", "a", "b", "c", "never")
    polite = """[ $0 = quick ] && exit; trap 'touch stopped-$0; exit 0' TERM; touch ready-$0
        for _ in $(seq 600); do sleep 0.05; done"""
    process = container.start(["batchmap", "exec", "--jobs", "3", "sh", "-c", polite, "{name}"])
    wait_until(lambda: len(list(container.root.glob("ready-*"))) == 3)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert (process.returncode, len(list(container.root.glob("stopped-*")))) == (143, 3)
    assert container.fates() == [Fate.DONE, None, None, None, None]


@pytest.mark.parametrize("jobs", [1, 2])
def test_sigterm_cancels_async_handlers_and_waits_for_their_clean_up(container, jobs):
    container.give("a", "b")
    program = f"""
import asyncio
from batchmap import worker
async def handle(item):
    try:
        open("ready-" + item.name, "w").close()
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        await asyncio.sleep(0.05)
        print("tidied")
worker.run(handle, jobs={jobs})
"""
    process = container.start([sys.executable, "-c", program])
    wait_until(lambda: len(list(container.root.glob("ready-*"))) == jobs)
    process.send_signal(signal.SIGTERM)
    assert (process.communicate()[0].split(), process.returncode) == (["tidied"] * jobs, 143)
    assert container.fates() == [None, None]


def test_outputs_results_and_urls_side_by_side(container):
    container.give(*"abcdef")
    copy = "import sys, urllib.request as u; u.urlretrieve(*sys.argv[1:3]); open(sys.argv[3], 'w').write('7')"
    command = [sys.executable, "-I", "-S", "-c", copy, "{url}", "{out}", "{result}"]
    process = container.start(["batchmap", "exec", "--jobs", "auto", "--output", "out/{name}", *command])
    assert (process.communicate(), process.returncode)[1] == 0
    assert [(Path(each.output).read_text(), each.result) for each in container.results()] == [
        (name, "7") for name in "abcdef"
    ]


@pytest.mark.parametrize(("budget", "overlaps"), [(100, True), (0, False)])
def test_an_upload_goes_on_behind_the_next_file_and_comes_before_its_receipt(staging, gcs, budget, overlaps):
    gcs.create_bucket("out")
    second_has_begun, seen = threading.Event(), []

    def hold_uploads(operation):
        if overlaps and operation == "upload":
            second_has_begun.wait(30)

    gcs.on_request = hold_uploads

    def handle(item):
        receipts = staging.read_receipts(2)
        seen.append((gcs.names("gs://out/"), set(receipts.results), receipts.in_progress))
        if item.key == "1":
            second_has_begun.set()
        item.out.write_text(item.key)

    assert work_through(staging, values(2), handle, output=Output("gs://out/{name}"), prefetch=budget) == 0
    assert seen[1] == (([], set(), {1}) if overlaps else (["gs://out/0"], {0}, {1}))
    assert [gcs.read(staging.read_receipts(2).results[n].output) for n in range(2)] == [b"0", b"1"]


def test_a_receipt_that_cannot_be_written_stops_every_job(gcs):
    gcs.create_bucket("work")
    begun = []

    def handle(item):
        begun.append(item.key)
        gcs.deny("work")

    with pytest.raises(ConfigError, match="Cannot write staging"):
        work_through(Staging(storage_for("gs://work"), "gs://work/token"), values(50), handle, jobs=4)
    assert len(begun) <= 4


def test_settling_and_clearing_take_few_round_trips_even_if_every_file_failed(gcs):
    gcs.create_bucket("work")
    staging = Staging(storage_for("gs://work"), "gs://work/token")
    assert work_through(staging, values(120), lambda item: sys.exit(f"{item.key} " + "x" * 300)) == 120
    results = staging.read_receipts(120).results
    assert all(results[n].error.startswith(f"The handler exited with {n} ") for n in range(120))
    assert gcs.count("upload") == 121
    assert gcs.count("download") < 10
    gcs.on_request = lambda operation: gcs.fail("delete") if operation == "batch" else None
    staging.clear()
    assert (gcs.names("gs://work/"), gcs.count("batch")) == ([], 2)
    assert sum(each.operation == "delete" for each in gcs.requests) == 1 + 121 + 2


def test_in_a_task(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.txt").write_text(name)
    together = asyncio.Barrier(2)

    async def load(item):
        await asyncio.wait_for(together.wait(), 30)
        assert item.path.read_text() != "c"

    source, ledger = Files(f"{tmp_path}/*.txt"), f"sqlite:///{tmp_path}/ledger.db"
    report = Pipeline("clips", source=source, runner=InTask(load, jobs=2), ledger=ledger).run()
    assert (report.done, [Path(each.key).name for each in report.failures]) == (3, ["c.txt"])
    with pytest.raises(ConfigError, match="leave jobs= out"):
        InTask(load, jobs=2, batch=True)


@pytest.mark.parametrize("jobs", [0, -1, "many", 1.5, True, 10**6, None])
def test_a_wrong_number_of_jobs_is_refused(jobs):
    with pytest.raises(ConfigError, match="or 'auto'"):
        InTask(print, jobs=jobs)


def test_a_wrong_number_of_jobs_costs_no_attempt(container):
    container.give("a")
    container.start(["batchmap", "exec", "--jobs", "0", "true"]).communicate()
    assert "jobs is '0'" in container.staging.read_receipts(1).startup_error


@pytest.mark.parametrize(("jobs", "started"), [(1, {"0", "1", "2"}), (3, set())])
def test_a_reader_that_knows_no_groups_gets_a_file_for_each_receipt(container, jobs, started):
    """It would blame a crash on every file that has started, so jobs side by side note no start."""
    container.give("a", "bad", "c")
    document = json.loads((path := container.root / "token/manifest.json").read_text())
    known = ("format", "pipeline", "receipts", "task_per_file", "interval", "items")
    path.write_text(json.dumps({name: document[name] for name in known}))
    container.start(["batchmap", "exec", "--jobs", str(jobs), "test", "{name}", "!=", "bad"]).communicate()
    names = {each.name for each in path.parent.iterdir()} - {"manifest.json", "owner"}
    assert names == {"0.done", "1.failed", "2.done"} | {f"{number}.started" for number in started}
    assert re.match("test exited", json.loads((path.parent / "1.failed").read_text())["error"])


def test_a_worker_that_knows_no_groups_is_understood(world):
    program = """
import json, os, pathlib
manifest = pathlib.Path(os.environ["BATCHMAP_MANIFEST"])
(manifest.parent / "owner").write_text(os.environ["CLOUD_RUN_EXECUTION"])
document = json.loads(manifest.read_text())
assert document["format"] == 1
for number, item in enumerate(document["items"]):
    (manifest.parent / f"{number}.started").touch()
    if (stage := pathlib.Path(item["key"]).read_text()) == "crash":
        os._exit(9)
    (manifest.parent / f"{number}.{stage}").touch()
"""
    world.deploy(command=[sys.executable, "-c", program])
    for script in ("done", "failed", "crash", "done"):
        world.add(1, script)
    world.pipeline(max_attempts=1).run()
    assert world.counts() == {"done": 1, "failed": 2, "pending": 1}


def test_a_file_that_waits_for_anothers_upload_is_not_in_progress(staging, gcs):
    gcs.create_bucket("out")
    both_have_returned, free_of_blame = threading.Event(), []

    def hold_the_first_upload(operation):
        if operation == "upload" and not free_of_blame:
            both_have_returned.wait(30)
            free_of_blame.append(wait_until(lambda: not staging.read_receipts(2).in_progress, timeout=10))

    def handle(item):
        item.out.write_text(item.key)
        if item.key == "1":
            both_have_returned.set()

    gcs.on_request = hold_the_first_upload
    assert work_through(staging, values(2), handle, output=Output("gs://out/{name}"), prefetch=10**6) == 0
    assert free_of_blame == [True]


def test_an_upload_whose_precondition_always_fails_uses_no_attempt(staging, gcs):
    gcs.create_bucket("out")
    gcs.fail("upload", status=412, times=100)
    work_through(staging, values(1), lambda item: item.out.touch(), output=Output("gs://out/{name}"))
    assert staging.read_receipts(1).results[0].fate is Fate.BLOCKED


def test_one_items_download_does_not_hold_up_anothers():
    together = threading.Barrier(2, timeout=10)
    items = [WorkItem(Item(key, "1", 1), "clips", lambda: Path(str(together.wait()))) for key in "ab"]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda item: item.path.name, items)) == ["0", "1"]


@pytest.mark.parametrize("batch", [False, True])
def test_a_file_whose_download_the_handler_gave_up_on_is_not_gone(staging, gcs, batch):
    gcs.put("gs://in/a", b"tea")
    (page,) = Files("gs://in/*").pages(Host(), {})
    has_begun, may_end = threading.Event(), threading.Event()

    def hold(operation):
        has_begun.set()
        may_end.wait(30)

    def handle(given):
        pool.submit(lambda: (given[0] if batch else given).path)
        has_begun.wait(30)

    gcs.on_request = hold
    with ThreadPoolExecutor(1) as pool:
        manifest = Manifest("clips", [Item("gs://in/a", page.versions["gs://in/a"], 3)])
        work_through(staging, manifest, handle, batch=batch)
        may_end.set()
    verdict = staging.read_receipts(1).results[0]
    assert (verdict.fate, "did not wait" in verdict.error) == (Fate.FAILED, True)


@pytest.mark.parametrize(
    ("version", "earlier_output", "output"),
    [(UNVERSIONED, None, "gs://out/{name}"), (result_version("first", 1), "gs://out/a", None)],
)
def test_every_login_is_on_the_callers_thread(staging, gcs, version, earlier_output, output):
    """Airflow answers no other."""
    gcs.put("gs://out/a", b"tea")
    threads = set()

    def storages(uri):
        threads.add(threading.current_thread())
        return storage_for(uri)

    def handle(item):
        item.out.touch() if output else item.path.read_text()

    manifest = Manifest("clips", [Item(f"/in/{name}", version, 0, output=earlier_output) for name in "bc"])
    assert (
        work_through(staging, manifest, handle, jobs=2, output=output and Output(output), storages=storages)
        == 0
    )
    assert threads == {threading.current_thread()}
