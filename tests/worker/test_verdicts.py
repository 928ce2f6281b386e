"""A handler's verdicts and batch=, as far as the receipts."""

import asyncio
import errno
import pickle
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from batchmap import ConfigError, InTask
from batchmap.model import Fate, Item
from batchmap.protocol.staging import Manifest, Staging
from batchmap.storage.local import LocalStorage
from batchmap.worker import Reject, RetryLater, Skip
from batchmap.worker.addresses import Output
from batchmap.worker.crew import Terminated
from batchmap.worker.work import work_through

VALUES = [Item(key, "-", 0) for key in "abcde"]
VERDICTS = {"a": RetryLater("2m"), "b": Reject("not a video"), "c": Skip("silent")}
EXPECTED = [
    (Fate.LATER, "The handler put it off for 2m.", 120),
    (Fate.REJECTED, "not a video", None),
    (Fate.SKIPPED, "silent", None),
    *[(Fate.DONE, None, None)] * 2,
]


@pytest.fixture
def staging(tmp_path):
    return Staging(LocalStorage(), str(tmp_path / "token"))


def work(staging, handler, items=VALUES, **options):
    work_through(staging, Manifest("clips", items), handler, **options)
    results = staging.read_receipts(len(items)).results
    return [results[index] for index in range(len(items))]


def fates(*arguments, **options):
    return [each.fate for each in work(*arguments, **options)]


def judge(item):
    if item.key in VERDICTS:
        raise VERDICTS[item.key]


async def in_a_task_group(item):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.to_thread(judge, item))


@pytest.mark.parametrize(
    ("handler", "batch"),
    [
        (judge, False),
        (in_a_task_group, False),
        (lambda items: judge(*items), 1),
        (lambda items: [VERDICTS.get(item.key) for item in items], True),
        (lambda items: {item.key: VERDICTS.get(item.key) for item in items}, 2),
    ],
)
def test_each_verdict_reaches_its_files_receipt(staging, handler, batch):
    assert [(v.fate, v.error, v.delay) for v in work(staging, handler, batch=batch)] == EXPECTED


@pytest.mark.parametrize("options", [{}, {"task_per_file": True}])
def test_the_platforms_retry_leaves_every_verdict_alone(staging, options):
    manifest, calls = Manifest("clips", VALUES, **options), []
    for task in 2 * list(range(5 if manifest.task_per_file else 1)):
        work_through(staging, manifest, lambda item: calls.append(item.key) or judge(item), task_index=task)
    results = staging.read_receipts(5).results
    assert [(results[n].fate, results[n].error, results[n].delay) for n in range(5)] == EXPECTED
    assert calls == list("abcde")


@pytest.mark.parametrize(
    ("receipt", "fate", "error", "delay"),
    [
        ('{"verdict": "later", "delay": 90, "error": "429"}', Fate.LATER, "429", 90),
        ('{"verdict": "later", "delay": "2m"}', Fate.LATER, "no reason", 120),
        ('{"verdict": "later"}', Fate.LATER, "no reason", None),
        ('{"verdict": "later", "delay": 1e99}', Fate.FAILED, "delay is 1e+99", None),
        ('{"verdict": "later", "delay": {}}', Fate.FAILED, "not a duration", None),
        ('{"verdict": "rejected", "error": "bad"}', Fate.REJECTED, "bad", None),
        ('{"verdict": "skipped", "error": "silent"}', Fate.SKIPPED, "silent", None),
        ('{"verdict": "done"}', Fate.FAILED, "verdict", None),
    ],
)
def test_another_programs_receipt_can_give_a_verdict(staging, receipt, fate, error, delay):
    staging.storage.write(f"{staging.folder}/0.failed", receipt.encode())
    verdict = staging.read_receipts(1).results[0]
    assert (verdict.fate, error in verdict.error, verdict.delay) == (fate, True, delay)


def test_a_verdict_beside_an_error_is_an_error(staging):
    assert fates(staging, lambda item: ExceptionGroup("", [Skip(), KeyError()]), VALUES[:1]) == [Fate.FAILED]


@pytest.mark.parametrize(
    ("delay", "seconds"),
    [
        *((each, 120) for each in ("2m", "120", " 120 ", 120, 120.0, timedelta(minutes=2))),
        (None, None),
        ("0", 0),
        ("Wed, 21 Oct 2015 07:28:00 GMT", 0),
    ],
)
def test_the_delays_that_are_understood(delay, seconds):
    assert pickle.loads(pickle.dumps(RetryLater(delay))).seconds == seconds


def test_a_headers_date_is_counted_from_now():
    date = format_datetime(datetime.now(UTC) + timedelta(hours=2), usegmt=True)
    assert RetryLater(date).seconds == pytest.approx(7200, abs=600)


@pytest.mark.parametrize(
    "delay", ["soon", "", -1, float("nan"), float("inf"), True, [], "36d", 1_800_000_000]
)
def test_a_bad_delay_is_an_error_that_names_it(staging, delay):
    (verdict,) = work(staging, lambda item: RetryLater(delay), VALUES[:1])
    assert (verdict.fate, f"RetryLater's delay is {delay!r}" in verdict.error) == (Fate.FAILED, True)


@pytest.mark.parametrize(("key", "fate"), [("b", Fate.REJECTED), ("c", Fate.SKIPPED)])
@pytest.mark.parametrize("options", [{"batch": True}, {"batch": 3, "jobs": 2}])
def test_raised_for_several_it_falls_on_its_own_file_only(staging, tmp_path, key, fate, options):
    def handle(items):
        for item in items:
            with item.out.open("a") as out:
                out.write(item.key)
            if item.key == key:
                judge(item)

    found = fates(staging, handle, output=Output(tmp_path / "out/{name}"), **options)
    assert found == [fate if item.key == key else Fate.DONE for item in VALUES]
    published = {path.name: path.read_text() for path in (tmp_path / "out").glob("?")}
    assert published == {each: each for each in "abcde" if each != key}


def test_retry_later_puts_off_its_whole_call_and_no_other(staging):
    calls = []

    def handle(items):
        calls.append("".join(item.key for item in items))
        judge(items[0])

    assert fates(staging, handle, batch=3) == [Fate.LATER] * 3 + [Fate.DONE] * 2
    assert calls == ["abc", "de"]


def test_a_file_that_could_not_be_read_is_not_rejected(staging, gcs):
    item = Item("gs://b/a", gcs.put("gs://b/a", "a"), 1)
    gcs.delete(item.key)

    def handle(item):
        try:
            return item.path
        except BaseException:
            raise Reject("unreadable") from None

    assert fates(staging, handle, [item]) == [Fate.GONE]


def test_a_full_disk_rejects_nothing(staging):
    calls = []

    def handle(items):
        calls.append(len(items))
        try:
            if len(items) > 1:
                raise OSError(errno.ENOSPC, "full")
        except OSError as error:
            raise Reject("cannot decode") from error

    assert fates(staging, handle, VALUES[:4], batch=True) == [Fate.DONE] * 4
    assert calls == [4, 2, 2, 1, 1, 1, 1]


def test_groups_run_side_by_side_on_one_event_loop(staging):
    together, threads = asyncio.Barrier(3), set()

    async def handle(items):
        await asyncio.wait_for(together.wait(), 30)
        threads.add(threading.get_ident())
        return [len(items)] * len(items)

    assert [each.result for each in work(staging, handle, batch=2, jobs=8)] == list("22221")
    assert len(threads) == 1


def test_a_try_that_is_cut_short_repeats_only_the_call_in_progress_and_that_last(staging):
    calls = []

    def handle(items):
        calls.append("".join(item.key for item in items))
        if calls == ["ab", "cd"]:
            raise Terminated

    with pytest.raises(Terminated):
        work(staging, handle, batch=2)
    receipts = staging.read_receipts(5)
    assert (set(receipts.results), receipts.side_by_side) == ({0, 1}, {2, 3})
    assert fates(staging, handle, batch=2) == [Fate.DONE] * 5
    assert calls == ["ab", "cd", "e", "cd"]


@pytest.mark.parametrize("batch", [0, -1, 1.5, "many", "", None])
def test_a_wrong_batch_is_refused(batch):
    with pytest.raises(ConfigError, match="whole number from 1"):
        InTask(print, batch=batch)


def test_digits_are_a_number_as_for_jobs():
    assert InTask(print, batch="32", jobs="2").batch == 32
