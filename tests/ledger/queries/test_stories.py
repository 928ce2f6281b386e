import re
from datetime import timedelta

import pytest
from sqlalchemy import event

from batchmap import Ledger
from batchmap.ledger.db.schema import events
from batchmap.ledger.queries import stories
from batchmap.ledger.work import launches
from batchmap.model import Fate, Handle
from batchmap.selection import Selection
from batchmap.text.times import parse_zone
from tests.support.books import EPOCH, Books, listed, numbered


def test_a_whole_story(books):
    ledger = books.ledger
    books.see([listed("gs://b/a.mp4")])
    execution = books.intend(books.claim("monday")[0], max_attempts=1)
    ledger.write(
        launches.store_handle,
        execution,
        Handle("jobs/work/executions/work-1", log_url="https://logs.example/1"),
    )
    assert "Running: run monday" in ledger.why("clips", "a.mp4").verdict()
    assert "    Log: https://logs.example/1" in ledger.why("clips", "a.mp4").lines()
    books.settle(execution, Fate.FAILED)
    assert "after 1 attempt" in ledger.why("clips", "a.mp4").verdict()
    ledger.requeue("clips", Selection(), actor="ann", reason="fixed\x1b[2J")
    books.work(books.claim())
    books.see([listed("gs://b/a.mp4", "2")])

    story = ledger.why("clips", " gs://b/a.mp4 ")
    assert [(each.kind, each.version) for each in story.chapters[0].events] == [
        ("found", "1"),
        ("failed", "1"),
        ("requeued", "1"),
        ("done", "1"),
        ("overwritten", "2"),
    ]
    words = "\n".join(story.lines(parse_zone("Asia/Tokyo")))
    for told in (
        "> boom",
        "Run monday, execution work-1 (failed)",
        "Requeued by ann",
        "fixed\\x1b[2J",
        "JST",
    ):
        assert told in words


def test_the_place_in_the_queue_leaves_out_retries(books):
    books.see(numbered(9))
    books.work(books.claim(files_per_job=2, max_jobs_limit=1), Fate.FAILED, retry_delay=timedelta(hours=1))
    assert "number 7 in the queue. About 4 runs to go." in books.ledger.why("clips", "00008").verdict()
    assert "number 1 in the queue. The next run" in books.ledger.why("clips", "00002").verdict()
    assert "1 attempt used. A run may take it from" in books.ledger.why("clips", "00000").verdict()


@pytest.mark.parametrize(
    ("key", "told"),
    [
        ("gs://b/out/a.mp4", "not under gs://b/in/"),
        ("gs://b/in/a.MP4", "only in letter case"),
        ("gs://b/in/x/a.mp4", "in a subfolder"),
        ("a.txt", "does not match the pattern gs://b/in/*.mp4."),
        ("gs://b/in/tmp-1.mp4", "exclude= leaves it out (tmp-*)"),
        ("gs://b/in/new.mp4", "younger than min_age= (5m)"),
        ("gs://b/in/old.mp4", "before the start_from= cut-off of 2026-01-02 00:00:00 UTC"),
    ],
)
def test_why_a_file_was_never_picked_up(books, key, told):
    source = {"pattern": "gs://b/in/*.mp4", "exclude": ["*.part", "tmp-*"], "min_age": 300}
    books.see([listed("gs://b/in/old.mp4")], start_from=EPOCH + timedelta(days=1), **source)
    assert told in books.ledger.why("clips", key).verdict()


@pytest.mark.parametrize("source", [{}, {"pattern": "gs://b/{{ ds }}/*.mp4"}])
def test_a_source_with_no_fixed_pattern_blames_none(books, source):
    books.see([], **source)
    assert books.ledger.why("clips", "gs://b/2026-01-01/a.mp4").absence == "not listed"


def test_an_ambiguous_name_lists_the_candidates(books):
    books.see([listed("gs://b/x/a.mp4"), listed("gs://b/y/a.mp4"), listed("gs://b/data.mp4")])
    story = books.ledger.why("clips", "a.mp4")
    assert (story.chapters, story.candidates) == ([], ["gs://b/x/a.mp4", "gs://b/y/a.mp4"])


def test_many_intervals_of_one_key_hide_no_other_key(books):
    for day, key in enumerate(["a/report"] * 12 + ["b/report"] + ["c/report"] * 12):
        books.see([listed(key)], books.begin(scope=f"day-{day:02}"))
    assert books.ledger.why("clips", "report").candidates == ["a/report", "b/report", "c/report"]


def test_a_file_that_its_job_put_off_or_skipped_has_not_failed(books):
    books.see(numbered(3))
    books.work(books.claim(), [Fate.LATER, Fate.SKIPPED, Fate.FAILED], retry_delay=timedelta(hours=1))
    retrying = books.ledger.export("clips", Selection(states=("retrying",)))
    assert [item.key for item in retrying] == ["gs://b/00002"]
    assert books.ledger.status("clips").facts()["Backlog"].endswith("(1 waiting to retry, 1 put off)")
    later, skipped = (books.ledger.why("clips", key) for key in ("00000", "00001"))
    assert later.verdict().startswith("Waiting: put off by its job until ")
    assert later.chapters[0].events[-1].words == "Put off by its job, so no attempt was used."
    assert skipped.chapters[0].events[-1].words == "Skipped by its job."


@pytest.mark.service
def test_a_file_that_is_claimed_while_its_story_is_read_still_has_one(postgres):
    with Ledger(url := postgres.create_database()) as ledger, Ledger(url) as other:
        Books(ledger).see(numbered(1))

        def why_during_a_claim(conn):
            @event.listens_for(conn, "before_cursor_execute")
            def claim(conn, cursor, statement, *_):
                if events.name in statement and not other.counts("clips")["running"]:
                    Books(other).claim()

            return stories.why(conn, "clips", "00000")

        assert re.fullmatch(r"Waiting since [^,]*\.", ledger.read(why_during_a_claim).verdict())
