"""The only copy of an input or an output is never destroyed on the day that batchmap is told to."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from batchmap import Files, InTask, Local, Pipeline, Results
from batchmap.errors import ConfigError
from batchmap.selection import Selection
from tests.support.ageing import age
from tests.support.places import Folders

pytestmark = pytest.mark.long

DAY, WEEK = timedelta(days=1), timedelta(days=7, minutes=1)


@pytest.fixture
def place(tmp_path):
    return Folders(tmp_path / "in", tmp_path / "old")


def copy(item):
    item.out.write_bytes(item.path.read_bytes())


def stage(url, name, pattern, output, handler=copy, **options):
    return Pipeline(name, source=Files(pattern, **options), runner=InTask(handler, output=output), ledger=url)


@pytest.mark.parametrize("wait", [0, "0s", "1h", "6d", "167 hours", timedelta(days=6, hours=23)])
def test_less_than_a_week_is_refused(wait):
    with pytest.raises(ConfigError, match="move_to="):
        Files("gs://b/in/**", delete_after=wait)


@pytest.mark.parametrize(
    "before",
    [
        {},
        {"delete_after": "365d"},
        {"delete_after": "7d", "exclude": "*.mp4"},
        {"move_to": "/dev/null/archive"},
    ],
    ids=["switched on", "shortened", "widened", "after a move that failed"],
)
def test_the_wait_starts_with_the_edit_and_is_told(before, place, ledger_url, ledger):
    for number in range(60):
        place.put(f"{place.inbox}/{number}.mp4", b"video")
    first = place.pipeline(ledger_url, **{"delete_after": "7d"} if "exclude" in before else {})
    first.limits["files_per_job"] = 60
    assert first.run().done == 60
    place.pipeline(ledger_url, **before).run()
    age(ledger_url, 60 * DAY)
    place.pipeline(ledger_url, **before).run()

    pipeline = place.pipeline(ledger_url, delete_after="7d")
    report = pipeline.run()
    assert len(place.contents(place.inbox)) == 60
    due = f"60 files to be deleted, the first after {datetime.now(UTC) + 7 * DAY:%Y-%m}"
    assert due in str(report) and due in ledger.status("clips").facts()["Tidying"]
    age(ledger_url, 6 * DAY)
    pipeline.run()
    assert len(place.contents(place.inbox)) == 60
    age(ledger_url, DAY)
    assert "60 files deleted by this run" in str(pipeline.run())
    assert ledger.status("clips").facts()["Tidying"] == "60 files deleted in the last 24 hours"
    assert place.contents(place.inbox) == {}


@pytest.mark.parametrize("deleter", ["scans", "another pipeline"])
def test_the_output_of_a_deleted_file_is_never_replaced(deleter, place, ledger_url, ledger, tmp_path):
    options = {"delete_after": "7d"} if deleter == "scans" else {}
    scans = stage(ledger_url, "scans", f"{place.inbox}/*", f"{tmp_path}/out/{{stem}}.txt", **options)
    other = place.pipeline(ledger_url, pattern="*", **{} if options else {"delete_after": "7d"})
    scans.limits["max_attempts"] = 1
    place.put(f"{place.inbox}/scan.pdf", b"first")
    for _ in range(2):
        assert scans.run().ok and other.run().ok
        age(ledger_url, WEEK)
    assert place.contents(place.inbox) == {}

    place.put(f"{place.inbox}/scan.pdf", b"second")
    report, output = scans.run(), tmp_path / "out/scan.txt"
    assert output.read_bytes() == b"first"
    assert not report.ok and "{idempotency_key}" in str(report) and "only copy" in str(report)
    output.unlink()
    ledger.requeue("scans", Selection(), actor="me")
    assert scans.run().ok and output.read_bytes() == b"second"
    place.put(f"{place.inbox}/scan.pdf", b"second, corrected")
    assert scans.run().ok and output.read_bytes() == b"second, corrected"


def test_an_input_whose_output_is_empty_stays(place, ledger_url, ledger, tmp_path):
    command = ["sh", "-c", 'tail -n +2 "$0" | cat > "$1"', "{path}", "{out}"]
    runner = Local(command, output=f"{tmp_path}/out/{{stem}}", staging=tmp_path / "staging")
    pipeline = Pipeline(
        "clips", source=Files(place.inbox, delete_after="7d"), runner=runner, ledger=ledger_url
    )
    for name, data in {"a.gz": b"corrupt", "b.gz": b"header\nrows", "c.gz": b""}.items():
        place.put(f"{place.inbox}/{name}", data)
    report = pipeline.run()
    assert report.ok and report.done == 3 and "Done with an empty output: 2 files" in str(report)
    age(ledger_url, 10 * WEEK)
    assert pipeline.run().ok
    assert list(place.contents(place.inbox)) == ["a.gz"]
    assert "empty output" in ledger.why("clips", "a.gz").verdict()


def test_an_exit_code_deletes_nothing_until_the_user_says_that_there_are_no_receipts(world, ledger):
    world.deploy(command=["sh", "-c", "no-such-worker exec | tail"])
    world.add(6)
    source = Files(world.folder, delete_after="7d")
    assert world.pipeline(source=source).run().done == 6
    age(world.ledger_url, 10 * WEEK)
    report = world.pipeline(source=source).run()
    assert len(list(world.folder.iterdir())) == 6
    assert "receipts=False" in str(report) and "receipts=True" in str(report)

    told = world.pipeline(source=source, runner=world.runner(receipts=False))
    assert "receipts=" not in str(told.run())
    assert len(list(world.folder.iterdir())) == 6
    age(world.ledger_url, WEEK)
    told.run()
    assert not list(world.folder.iterdir())


@pytest.mark.parametrize("tidying", ["move_to", "delete_after"])
def test_two_inputs_cannot_share_a_final_output_through_a_tidied_stage(tidying, place, ledger_url, tmp_path):
    first = stage(ledger_url, "first", f"{place.inbox}/*", f"{tmp_path}/mid/{{stem}}.webm")
    options = {tidying: place.archive if tidying == "move_to" else "7d"}
    second = stage(
        ledger_url, "second", f"{tmp_path}/mid/*.webm", f"{tmp_path}/final/{{stem}}.jpg", **options
    )
    place.put(f"{place.inbox}/a.mp4", b"from the mp4")
    for _ in range(2):
        assert first.run().ok and second.run().ok
        age(ledger_url, WEEK)
    assert not (tmp_path / "mid/a.webm").exists()
    place.put(f"{place.inbox}/a.mov", b"from the mov")
    reports = [first.run(), second.run()]
    assert (tmp_path / "final/a.jpg").read_bytes() == b"from the mp4"
    assert any(not each.ok and "already" in str(each) for each in reports)


def probe_then_copy(url, place, out, first="probe", later="copy"):
    """Only the later stage makes an output. It reads the input by its key, and drops any whitespace."""
    source = Files(place.inbox, delete_after="7d")
    probe = Pipeline(first, source=source, runner=InTask(lambda item: {"size": item.size}), ledger=url)
    runner = InTask(
        lambda item: item.out.write_bytes(Path(item.key).read_bytes().strip()), output=f"{out}/{{name}}"
    )
    return probe, Pipeline(later, source=Results(probe), runner=runner, ledger=url)


def test_a_later_stages_output_of_a_deleted_file_is_never_replaced(place, ledger_url, tmp_path):
    probe, later = probe_then_copy(ledger_url, place, tmp_path / "out")
    place.put(f"{place.inbox}/a", b"first")
    assert probe.run().ok and later.run().ok
    age(ledger_url, WEEK)
    assert probe.run().ok and place.contents(place.inbox) == {}
    place.put(f"{place.inbox}/a", b"second")
    assert probe.run().ok and not later.run().ok
    assert (tmp_path / "out/a").read_bytes() == b"first"


@pytest.mark.parametrize(
    "edit", ["first renamed", "first renamed, no import", "both renamed", "folder moved", "stages joined"]
)
def test_nor_is_it_replaced_after_the_chain_was_edited(edit, place, ledger_url, ledger, tmp_path):
    chain = probe_then_copy(ledger_url, place, out := tmp_path / "out")
    place.put(f"{place.inbox}/a", b"first")
    assert all(each.run().ok for each in chain)
    age(ledger_url, WEEK)
    assert chain[0].run().ok and place.contents(place.inbox) == {}

    if edit == "folder moved":
        place = Folders(tmp_path / "new", tmp_path / "older")
    elif edit == "stages joined":
        chain = [stage(ledger_url, "copy", place.inbox, f"{out}/{{name}}")]
    if edit != "stages joined":
        first = "probe" if edit == "folder moved" else "new-probe"
        chain = probe_then_copy(ledger_url, place, out, first, "new-copy" if "both" in edit else "copy")
    if edit in ("first renamed", "both renamed", "folder moved"):
        place.put(f"{place.inbox}/other", b"other")
        assert all(each.run().ok for each in chain)
        for each in chain:
            ledger.import_done(each.name, [f"{place.inbox}/a"], actor="me")
    age(ledger_url, DAY)
    place.put(f"{place.inbox}/a", b"second")
    reports = [each.run() for each in chain]
    assert (out / "a").read_bytes() == b"first" and not reports[-1].ok


def test_a_renamed_first_stage_can_still_redo_a_second_upload(place, ledger_url, ledger, tmp_path):
    chain, key = probe_then_copy(ledger_url, place, out := tmp_path / "out"), f"{place.inbox}/a"
    place.put(key, b"first")
    assert all(each.run().ok for each in chain)
    age(ledger_url, WEEK)
    chain[0].run()
    (out / "a").unlink()
    place.put(key, b"second")
    assert all(each.run().ok for each in chain)
    ledger.import_done("new-probe", [key], actor="me")
    chain = probe_then_copy(ledger_url, place, out, "new-probe")
    assert [each.run().done for each in chain] == [0, 0]
    ledger.requeue("new-probe", Selection(), actor="me")
    assert [each.run().done for each in chain] == [1, 1]


def test_repeating_the_import_of_a_deleted_name_leaves_its_next_upload(place, ledger_url, ledger, tmp_path):
    old, key = place.pipeline(ledger_url, delete_after="7d"), f"{place.inbox}/a.mp4"
    place.put(key, b"first")
    old.run()
    age(ledger_url, WEEK)
    old.run()
    ledger.import_done("new-name", [key], actor="me")
    age(ledger_url, DAY)
    ledger.prune("new-name", datetime.now(UTC))
    place.put(key, b"second")
    assert stage(ledger_url, "new-name", place.inbox, None).discover().new == 1
    assert ledger.import_done("new-name", [key], actor="me").left_queued == 1


def test_a_deletion_asks_as_much_of_a_later_stage_as_of_the_first(place, ledger_url, tmp_path):
    probe, later = probe_then_copy(ledger_url, place, tmp_path / "out")
    for name, data in {"good": b"rows", "emptied": b" ", "lost": b"rows"}.items():
        place.put(f"{place.inbox}/{name}", data)
    assert probe.run().ok
    age(ledger_url, WEEK)
    assert later.run().ok and probe.run().ok
    assert len(place.contents(place.inbox)) == 3
    age(ledger_url, WEEK)
    (tmp_path / "out/lost").unlink()
    assert f"batchmap requeue copy {place.inbox}/lost" in str(probe.run())
    assert set(place.contents(place.inbox)) == {"emptied", "lost"}


def test_the_story_still_tells_when_a_file_with_a_later_stage_is_deleted(place, ledger_url, ledger, tmp_path):
    probe, later = probe_then_copy(ledger_url, place, tmp_path / "out")
    place.put(f"{place.inbox}/a", b"rows")
    assert probe.run().ok and later.run().ok
    assert "will delete it" in ledger.why("probe", "a").verdict()


def test_a_redo_still_goes_through_a_stage_that_moves_its_input(place, ledger_url, tmp_path):
    first = stage(ledger_url, "first", f"{place.inbox}/*", f"{tmp_path}/mid/{{stem}}.webm")
    second = stage(
        ledger_url,
        "second",
        f"{tmp_path}/mid/*.webm",
        f"{tmp_path}/final/{{stem}}.jpg",
        move_to=place.archive,
    )
    for data in (b"first cut", b"the second cut"):
        place.put(f"{place.inbox}/a.mp4", data)
        assert first.run().ok and second.run().ok
        assert (tmp_path / "final/a.jpg").read_bytes() == data


def test_a_pattern_that_is_widened_over_its_old_archive_runs_no_copy(place, ledger_url):
    place.put(f"{place.inbox}/a.mp4", b"video")
    assert place.pipeline(ledger_url, pattern="*.mp4", move_to=f"{place.inbox}/done").run().done == 1
    place.put(f"{place.inbox}/done/by-hand.mp4", b"another")
    assert place.pipeline(ledger_url, pattern="**/*.mp4").run().done == 1


def test_the_story_keeps_the_output_and_result_after_pruning(place, ledger_url, ledger, tmp_path):
    place.put(f"{place.inbox}/a.mp4", b"video")
    output = f"{tmp_path}/out/{{stem}}.txt"
    stage(ledger_url, "clips", place.inbox, output, lambda item: copy(item) or {"frames": 24}).run()
    ledger.prune("clips", datetime.now(UTC) + DAY)
    for _ in range(2):
        story = "\n".join(ledger.why("clips", "a.mp4").lines())
        assert f"Output: {tmp_path}/out/a.txt" in story and '{"frames":24}' in story and "pruned" in story
        ledger.requeue("clips", Selection(), actor="me")


def test_an_imported_name_that_is_delivered_again_with_an_old_time_runs(place, ledger_url, ledger):
    pipeline, key = place.pipeline(ledger_url), f"{place.inbox}/a.mp4"
    pipeline.run()
    ledger.import_done("clips", [key], actor="me")
    age(ledger_url, DAY)
    Path(key).write_bytes(b"another upload")
    os.utime(key, (1e9, 1e9))
    assert pipeline.run().done == 1


def test_cleaning_an_archive_counts_as_deleting_the_input(place, ledger_url, tmp_path):
    def first_line(item):
        item.out.write_bytes(item.path.read_bytes().partition(b"\n")[0])

    scans = stage(
        ledger_url, "scans", place.inbox, f"{tmp_path}/out/{{name}}", first_line, move_to=place.archive
    )
    source = Files(place.archive, delete_after="7d")
    cleaner = Pipeline("cleaner", source=source, runner=InTask(lambda item: None), ledger=ledger_url)
    place.put(f"{place.inbox}/a", b"first")
    place.put(f"{place.inbox}/gave nothing", b"\n")
    for _ in range(2):
        assert scans.run().ok and cleaner.run().ok
        age(ledger_url, WEEK)
    assert list(place.contents(place.archive)) == ["gave nothing"]
    place.put(f"{place.inbox}/a", b"second")
    assert not scans.run().ok and (tmp_path / "out/a").read_bytes() == b"first"


@pytest.mark.parametrize("then", ["renamed", "requeued and skipped"])
def test_the_output_of_a_deleted_file_outlasts_changes_to_its_record(
    then, place, ledger_url, ledger, tmp_path
):
    key, output = f"{place.inbox}/a.mp4", f"{tmp_path}/out/{{name}}"
    scans, deleter = (
        stage(ledger_url, "scans", place.inbox, output),
        place.pipeline(ledger_url, delete_after="7d"),
    )
    place.put(key, b"first")
    assert scans.run().ok and deleter.run().ok
    if then == "requeued and skipped":
        ledger.requeue("scans", Selection(), actor="me")
        ledger.skip("scans", Selection(), actor="me")
    age(ledger_url, WEEK)
    assert deleter.run().ok and not place.contents(place.inbox)
    if then == "renamed":
        ledger.import_done("new-name", [key], actor="me")
        age(ledger_url, DAY)
        scans = stage(ledger_url, "new-name", place.inbox, output)
    place.put(key, b"second")
    assert not scans.run().ok and (tmp_path / "out/a.mp4").read_bytes() == b"first"


def test_a_file_whose_output_was_given_to_another_stays(place, ledger_url, tmp_path):
    pipeline = stage(ledger_url, "clips", place.inbox, f"{tmp_path}/out/{{stem}}", delete_after="7d")
    for name in ("a.mp4", "a.mov"):
        (tmp_path / "out/a").unlink(missing_ok=True)
        place.put(f"{place.inbox}/{name}", name.encode())
        assert pipeline.run().ok
    age(ledger_url, 2 * WEEK)
    assert "replaced by another file's output" in str(pipeline.run())
    assert list(place.contents(place.inbox)) == ["a.mp4"]
