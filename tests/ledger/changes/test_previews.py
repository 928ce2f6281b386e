"""The admin form applies what its own user previewed, and does so once."""

import time
from collections import defaultdict
from datetime import timedelta
from itertools import count

import pytest

from batchmap.admin.form import Form
from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.model import Fate
from batchmap.selection import Selection
from tests.support.books import numbered
from tests.support.round_trips import counted

REQUEUE = {"action": "requeue", "state": "done", "since": "1h"}
FAILED = {"action": "requeue", "state": "failed"}


@pytest.fixture
def form(books):
    runs = count()

    def trigger(run=None, user="ann", **fields):
        try:
            filled = Form(
                defaultdict(lambda: None, fields), books.ledger, Host(), user, run or f"run {next(runs)}"
            )
            return "\n".join(filled.answer().lines)
        except ConfigError as error:
            return f"Refused: {error}"
        finally:
            time.sleep(0.002)  # SQLite's clock counts milliseconds.

    books.see(numbered(15))
    books.work(books.claim(files_per_job=4, max_jobs_limit=1))
    return trigger


def fail(books, files):
    books.work(books.claim(files_per_job=files, max_jobs_limit=1), Fate.FAILED, max_attempts=1)


def test_apply_changes_only_what_its_preview_showed_and_tells_the_rest(books, form):
    assert "Would requeue 4 files" in form(**REQUEUE)
    books.work(books.claim())
    books.ledger.requeue("clips", Selection(keys=("00000",)), actor="bob")
    said = form(**REQUEUE | {"state": " Done"}, reason="added later", apply=True)
    assert "Requeued 3 files" in said
    assert "Left out: 1 file of the preview" in said
    assert "A new preview would show 11 files" in said
    assert books.counts() == {"pending": 4, "done": 11}


@pytest.mark.parametrize("edit", [{"priority": "high"}, {"match": "*"}, {"action": "skip"}, {"user": "bob"}])
def test_apply_is_refused_with_no_preview_of_its_own(books, form, edit):
    fail(books, 2)
    form(**FAILED)
    fail(books, 3)
    assert form(**FAILED | edit, apply=True).startswith("Refused: You have no preview")
    assert books.counts()["failed"] == 5


def test_a_colleagues_preview_of_the_same_filters_is_their_own(books, form):
    fail(books, 2)
    form(**FAILED)
    fail(books, 5)
    assert "Would requeue 7 files" in form(user="bob", **FAILED)
    assert "Requeued 2 files of clips that had failed." in form(**FAILED, apply=True)
    assert "Requeued 5 files" in form(user="bob", **FAILED, apply=True)


def test_nobody_can_apply_without_a_name(books, form):
    assert "fill in Your name" in form(user="", **REQUEUE)
    assert "Refused: Nothing was changed. Airflow does not know" in form(user="", **REQUEUE, apply=True)
    assert books.counts()["done"] == 4


def test_a_preview_that_matched_nothing_applies_to_nothing(books, form):
    assert "No file of clips matches" in form(**FAILED)
    fail(books, 7)
    assert "A new preview would show 7 files" in form(**FAILED, apply=True)
    assert books.counts()["failed"] == 7


def test_a_file_that_an_undo_brings_back_with_its_old_time_was_not_previewed(books, form):
    fail(books, 2)
    one = Selection(keys=("00004",))
    books.ledger.requeue("clips", one, actor="bob")
    assert "Would requeue 1 file" in form(**FAILED)
    books.ledger.requeue("clips", one, actor="bob", undo=True)
    assert "Requeued 1 file" in form(**FAILED, apply=True)
    assert books.ledger.why("clips", "00004").chapters[0].item.state == "failed"


def test_a_second_apply_and_a_cleared_task_say_that_it_was_already_applied(books, form):
    form(**REQUEUE)
    assert "Requeued 4 files" in form("first", **REQUEUE, apply=True)
    books.work(books.claim())
    already = "This was already applied, to 4 files of clips. Nothing more was changed."
    assert form(**REQUEUE, apply=True) == already
    assert "Would requeue 15 files" in form(**REQUEUE)
    assert form("first", **REQUEUE, apply=True) == already
    assert books.counts() == {"done": 15}
    assert "Requeued 15 files" in form(**REQUEUE, apply=True)


def test_a_preview_that_would_change_nothing_does_not_ask_for_apply(form):
    said = form(action="requeue", keys="00014")
    assert ("Already waiting in the queue" in said, "Apply" in said) == (True, False)


def test_a_skip_is_undone_by_its_own_undo_and_not_by_a_requeues(books, form):
    fail(books, 2)
    before = list(books.ledger.export("clips"))
    assert books.ledger.skip("clips", Selection(), actor="bob").changed == {"pending": 9, "failed": 2}
    assert books.ledger.requeue("clips", Selection(), actor="bob", undo=True).total == 0
    undo = {"action": "skip", "all": True, "undo": True}
    assert "Would undo the skip of 11 files of clips (9 pending again, 2 failed again)." in form(**undo)
    form(**undo, apply=True)
    assert list(books.ledger.export("clips")) == before
    assert [group.files for group in books.ledger.failures("clips")] == [2]
    assert sum(len(batch.items) for batch in books.claim()) == 9


def test_prune_previews_and_then_removes(books, form):
    assert "Would remove 0 events" in form(action="prune")
    soon = (books.ledger.status("clips").now + timedelta(hours=1)).isoformat()
    preview = form(action="prune", before=soon)
    assert ("Would remove 4 events" in preview, "Apply turned on" in preview) == (True, True)
    assert "Removed 4 events" in form(action="prune", before=soon, apply=True)
    assert "history before that was pruned" in form(action="why", keys="00000")
    assert "Refused: Prune before" in form(action="prune", before="whenever")


def test_pause_and_resume_say_that_they_do_not_wait_for_apply(form):
    for action in ("pause", "resume"):
        assert f"{action} has no preview and takes effect at once" in form(action=action)


def test_ten_times_the_files_take_no_more_round_trips(books, form):
    def trips(files, start):
        books.see(numbered(files, start))
        with counted() as seen:
            for fields in ({"action": "skip"}, {"action": "requeue", "priority": "high"}):
                form(**fields, all=True)
                said = form(**fields, all=True, apply=True)
        assert f"Requeued {files + start} files" in said
        return seen.trips

    assert trips(20, 15) == trips(200, 35)
