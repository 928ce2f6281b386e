import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy
import pytest

from batchmap import Files, InTask, Pipeline
from batchmap.errors import ConfigError
from batchmap.model import Fate, Item
from batchmap.protocol.receipts import LARGEST_RESULT
from batchmap.protocol.staging import Manifest, Staging
from batchmap.storage import storage_for
from batchmap.storage.local import LocalStorage
from batchmap.worker.addresses import Output
from batchmap.worker.crew import Terminated
from batchmap.worker.work import work_through

VALUES = [Item(key, "-", 0) for key in "abc"]


@pytest.fixture
def staging(tmp_path):
    return Staging(LocalStorage(), str(tmp_path / "token"))


def work(staging, handler, items=VALUES[:1], **options):
    work_through(staging, Manifest("clips", items), handler, **options)
    results = staging.read_receipts(len(items)).results
    return [results.get(index) for index in range(len(items))]


@pytest.mark.parametrize(
    "value",
    [{"rows": 3, "名": ["\\u0000", None]}, 0, False, "", [], "x" * (LARGEST_RESULT - 2)],
    ids=lambda value: str(value)[:9],
)
def test_a_return_value_is_the_result(staging, value):
    (verdict,) = work(staging, lambda item: value)
    assert (json.loads(verdict.result), verdict.error) == (value, None)


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: "x" * (LARGEST_RESULT - 1), "larger than 65,536 bytes"),
        (lambda: {"pixels": numpy.broadcast_to(0, 100_000)}, "belongs in an output"),
        (lambda: {"ran": subprocess.CompletedProcess([], 0)}, "holds a CompletedProcess"),
        (lambda: ["\\\0"], "NUL"),
        (lambda: "\udcff", "not JSON"),
        (lambda: {1: "a", "1": "b"}, "two keys"),
        (circular, "not JSON"),
    ],
)
def test_a_result_that_cannot_be_kept_fails_the_file(staging, make, said):
    (verdict,) = work(staging, lambda item: make())
    assert (verdict.fate, verdict.result) == (Fate.REJECTED, None)
    assert said in verdict.error


@pytest.mark.parametrize("reads_groups", [True, False])
def test_a_jobs_own_retry_leaves_a_rejected_file_alone(staging, reads_groups):
    manifest = Manifest("clips", VALUES[:1], task_per_file=not reads_groups)
    assert work_through(staging, manifest, lambda item: "\0") == 1
    work_through(staging, manifest, lambda item: pytest.fail("It ran again."))
    assert staging.read_receipts(1).results[0].fate is Fate.REJECTED


def test_an_older_workers_result_is_checked_too(staging):
    line = json.dumps({"item": 0, "fate": "done", "result": json.dumps("\0")}).encode()
    staging.write_page(f"group-1-ab-0-{len(line)}", line)
    assert staging.read_receipts(1).results[0].fate is Fate.REJECTED


def test_on_a_disk_receipts_share_a_file_and_one_that_was_cut_short_spoils_no_other(staging, tmp_path):
    def handler(item):
        (log,) = tmp_path.glob("token/group-*")
        with log.open("ab") as file:
            file.write(b'{"item":2,"fate":"fai')
        return item.key

    work(staging, handler, VALUES)
    results = staging.read_receipts(3).results
    assert [(each.fate, each.result) for each in results.values()] == [
        (Fate.DONE, f'"{key}"') for key in "abc"
    ]


def test_only_receipts_with_content_are_read_and_never_by_the_worker(gcs):
    gcs.create_bucket("work")
    staging = Staging(storage_for("gs://work"), "gs://work/token")
    for _ in range(2):
        work_through(
            staging,
            Manifest("clips", VALUES, reads_groups=False),
            lambda item: 1 if item.key == "b" else None,
        )
    assert gcs.count("download") == 0
    results = staging.read_receipts(3).results
    assert [results[index].result for index in range(3)] == [None, "1", None]
    assert gcs.count("download") == 1


@pytest.mark.parametrize(
    ("content", "result", "fails"),
    [
        (b'{\n "result": {"a": 1}, "other": 2}', '{"a":1}', False),
        (b"finished\n", None, False),
        (b"\xff\x00\xfe\x00", None, False),
        (b"[" * 100_000, None, False),
        (b'{"output": 7}', None, False),
        (b'{"result": ', None, True),
        (b'{"result": NaN}', None, False),
        (b'{"result": "\\ud800"}', None, True),
        (b'{"result": "%s"}' % (b"x" * 100_000), None, True),
        (b"x" * 2_000_000, None, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_done_receipt_stands_unless_its_result_cannot_be_kept(staging, content, result, fails):
    staging.storage.write(f"{staging.folder}/0.done", content)
    verdict = staging.read_receipts(1).results[0]
    assert (verdict.fate, verdict.result, verdict.output) == (
        Fate.REJECTED if fails else Fate.DONE,
        result,
        None,
    )
    assert bool(verdict.error) == fails


@pytest.mark.parametrize(
    ("handler", "results"),
    [
        (lambda items: [item.key for item in items], ['"a"', '"b"', '"c"']),
        (lambda items: {"a": None, "b": 2, "c": None}, [None, "2", None]),
        (lambda items: numpy.eye(3, 1, dtype=int), ["[1]", "[0]", "[0]"]),
        (lambda items: None, [None] * 3),
    ],
)
def test_a_batch_handler_gives_each_item_its_result(staging, handler, results):
    verdicts = work(staging, handler, VALUES, batch=True)
    assert [(each.fate, each.result, each.error) for each in verdicts] == [
        (Fate.DONE, result, None) for result in results
    ]


def test_a_batchs_one_result_is_nobodys_and_its_error_blames_no_one_file(staging):
    assert {each.fate for each in work(staging, lambda items: 1 / 0, VALUES, batch=True)} == {Fate.SUSPECT}
    verdict = work(staging, lambda items: {"rows": 3}, VALUES, batch=True)[0]
    assert (verdict.fate, "a list of 3 results" in verdict.error) == (Fate.REJECTED, True)
    work_through(
        staging, Manifest("clips", VALUES), lambda items: pytest.fail("Nothing is left."), batch=True
    )


def test_a_batch_goes_on_without_a_file_that_has_gone(staging, gcs, tmp_path):
    items = [Item(f"gs://b/{name}", gcs.put(f"gs://b/{name}", name), 1) for name in "abc"]
    gcs.delete("gs://b/b")

    def handle(items):
        for item in items:
            with item.out.open("a") as out:
                out.write(item.path.read_text())

    verdicts = work(staging, handle, items, batch=True, output=Output(tmp_path / "out/{name}"))
    assert [each.fate for each in verdicts] == [Fate.DONE, Fate.GONE, Fate.DONE]
    assert [(tmp_path / "out" / name).read_text() for name in "ac"] == ["a", "c"]


def test_a_guard_keeps_a_superseded_try_from_publishing(staging, tmp_path):
    handled = []

    @contextmanager
    def guard():
        if handled:
            raise Terminated
        yield

    with pytest.raises(Terminated):
        work(
            staging,
            lambda item: handled.append(item.out.touch()),
            guard=guard,
            output=Output(tmp_path / "out/{name}"),
        )
    assert (staging.read_receipts(1).results, (tmp_path / "out").exists()) == ({}, False)


@pytest.mark.parametrize("reads_groups", [True, False])
@pytest.mark.parametrize("output", ["out/{name}", "out/{name}/"])
def test_a_receipt_says_that_an_output_is_empty(staging, tmp_path, output, reads_groups):
    def handle(item):
        (item.out / "part" if item.out.is_dir() else item.out).write_text("" if item.key == "a" else "x")

    manifest = Manifest("clips", VALUES[:2], reads_groups=reads_groups)
    work_through(staging, manifest, handle, output=Output(f"{tmp_path}/{output}"))
    results = staging.read_receipts(2).results
    assert [(results[n].fate, results[n].empty) for n in range(2)] == [(Fate.DONE, True), (Fate.DONE, False)]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda items: [item.key for item in items], [(Fate.REJECTED, None)] * 3),
        (lambda items: [None for _ in items], [(Fate.DONE, None)] * 3),
        (lambda items: items.clear(), [(Fate.DONE, None)] * 3),
        (lambda items: {items[0].key: 1}, [(Fate.SUSPECT, None)] * 2 + [(Fate.DONE, "1")]),
    ],
)
def test_a_function_that_reorders_its_list_gives_no_file_anothers_answer(staging, answer, expected):
    verdicts = work(staging, lambda items: items.reverse() or answer(items), VALUES, batch=True)
    assert [(each.fate, each.result) for each in verdicts] == expected


@pytest.mark.parametrize(
    ("value", "fate"),
    [
        *((value, Fate.REJECTED) for value in (False, 2, "abc")),
        (subprocess.CompletedProcess([], 0), Fate.DONE),
        (subprocess.CompletedProcess([], 1), Fate.SUSPECT),
    ],
)
def test_one_value_does_not_finish_a_batch(staging, value, fate):
    assert {each.fate for each in work(staging, lambda items: value, VALUES, batch=True)} == {fate}


@pytest.mark.parametrize("error", [ValueError("bad"), asyncio.CancelledError()])
def test_an_exception_in_a_files_position_is_that_files_alone(staging, error):
    async def one(item):
        if item.key == "b":
            raise error

    async def gather(items):
        return await asyncio.gather(*map(one, items), return_exceptions=True)

    verdicts = work(staging, gather, VALUES, batch=True)
    assert [each.fate for each in verdicts] == [Fate.DONE, Fate.FAILED, Fate.DONE]
    assert type(error).__name__ in verdicts[1].error


@pytest.mark.parametrize(
    ("handler", "said"),
    [
        (lambda item: subprocess.run(["false"]), "exited with code 1"),
        (lambda item: zip("a", "b", strict=True), "may not have run"),
        (lambda item: ThreadPoolExecutor().map(str, "a"), "may not have run"),
    ],
)
def test_returned_work_that_failed_or_is_not_over_fails_the_file(staging, handler, said):
    (verdict,) = work(staging, handler)
    assert (verdict.fate, said in verdict.error) == (Fate.FAILED, True)


def test_a_process_that_is_still_running_fails_the_file(staging):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        (verdict,) = work(staging, lambda item: process)
    assert (verdict.fate, "still running" in verdict.error) == (Fate.FAILED, True)


def test_a_namespace_is_an_object_and_a_missing_time_is_null(staging):
    import pandas

    (verdict,) = work(staging, lambda item: [SimpleNamespace(rows=3, at=pandas.NaT), pandas.NaT])
    assert json.loads(verdict.result) == [{"rows": 3, "at": None}, None]


@pytest.mark.parametrize(
    ("output", "said"),
    [("out//{name}", "doubled slash"), ("gs://b/{stem}//x", "doubled slash"), (" ", "blank")],
)
def test_an_output_with_the_gap_of_an_unset_variable_is_refused(output, said):
    with pytest.raises(ConfigError, match=said):
        Output(output)


def test_a_clash_of_outputs_suggests_what_the_address_lacks_and_warns_of_an_only_copy(tmp_path):
    (source := tmp_path / "in").mkdir()
    runner = InTask(lambda item: (item.out / "f").write_text("x"), output=f"{tmp_path}/out/{{relpath}}/")
    pipeline = Pipeline(
        "p", source=Files(f"{source}/**/*"), runner=runner, ledger=f"sqlite:///{tmp_path}/l.db"
    )
    (source / "a").write_text("1")
    assert pipeline.run().done == 1
    (source / "a").unlink()
    (source / "a").mkdir()
    (source / "a/f").write_text("2")
    (failure,) = pipeline.run().failures
    assert "only copy" in failure.error
    assert "{relpath}" not in failure.error
