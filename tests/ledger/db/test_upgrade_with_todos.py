"""Upgrading a ledger that release 0.2.0 left with files to tidy.

In the dumps, `waiting` and `bare` each have a deletion due after an hour, and `bare` has only an exit code for it.
`paired` has moved a file and left its companion, `scans` has a deleted name that is back, and the task of `live`
died between its two files.
"""

import os
from datetime import UTC, datetime, timedelta

import pytest

from batchmap import Files, InTask, Ledger, Pipeline
from batchmap.ledger.work import launches
from batchmap.model import RetryPolicy
from tests.support.ageing import age
from tests.support.dumps import load_dump

WEEK = timedelta(days=7, minutes=1)
FILES = {
    "waiting/a": "a",
    "bare/a": "a",
    "paired/a.json": "j",
    "scans/scan.pdf": "second",
    "live/a": "a",
    "live/b": "b",
}


@pytest.fixture
def upgraded(tmp_path, ledger_url):
    for name, text in FILES.items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))
    load_dump("0002-at-work", ledger_url, ROOT=tmp_path)
    age(ledger_url, 4 * WEEK)

    def pipeline(name, glob="*", handler=lambda item: None, output=None, **options):
        source = Files(f"{tmp_path}/{name}/{glob}", **options)
        return Pipeline(name, source=source, runner=InTask(handler, output=output), ledger=ledger_url)

    return pipeline


def test_a_deletion_that_was_waiting_gets_its_week_and_needs_a_receipt(upgraded, ledger_url, tmp_path):
    for left in (["bare", "waiting"], ["bare"]):
        assert [upgraded(name, delete_after="7d").run().claimed for name in ("waiting", "bare")] == [0, 0]
        assert [name for name in ("bare", "waiting") if (tmp_path / name / "a").exists()] == left
        age(ledger_url, WEEK)


def test_a_spent_companion_stays_spent(upgraded, tmp_path):
    pipeline = upgraded("paired", "*.mp4", ready_when="{stem}.json")
    (tmp_path / "paired/a.mp4").write_text("again")
    assert "written anew" in str(pipeline.run())
    (tmp_path / "paired/a.json").write_text("its own")
    assert pipeline.run().done == 1


def test_a_deleted_name_that_is_back_is_another_upload(upgraded):
    pipeline = upgraded("scans")
    steps = pipeline.steps()
    (batch,) = pipeline.claim("next")
    execution = steps.ledger.write(launches.begin_launch, "scans", batch.id, {}, RetryPolicy(1, WEEK))
    assert [item.scope for item in steps.ledger.read(launches.items_of, execution)] == ["upload 2"]


@pytest.mark.parametrize("name, file", [("bare", "a"), ("scans", "scan.pdf")])
def test_an_import_leaves_the_new_version_of_a_file_done_before(name, file, upgraded, ledger_url, tmp_path):
    (path := tmp_path / name / file).write_text("a new version")
    upgraded(name).discover()
    with Ledger(ledger_url) as ledger:
        ledger.prune(name, datetime.now(UTC))
        assert ledger.import_done(name, [str(path)], actor="ann").left_queued == 1


def test_the_live_execution_is_settled_and_its_files_are_moved(upgraded, tmp_path):
    handled = []
    pipeline = upgraded("live", handler=lambda item: handled.append(item.name), move_to=tmp_path / "old")
    pipeline.retry_delay = timedelta(0)
    pipeline.run()
    age(pipeline.ledger, WEEK)
    assert pipeline.run().ok and handled == ["b"]
    assert sorted(each.name for each in (tmp_path / "old").iterdir()) == ["a", "b"]
