from datetime import timedelta

import pytest
from sqlalchemy import select

from batchmap import InTask, Items, Ledger, Pipeline, Results
from batchmap.errors import ConfigError
from batchmap.ledger import NotFound
from batchmap.ledger.db.rows import IS_CURRENT
from batchmap.ledger.db.schema import items, todos
from batchmap.ledger.work import launches
from batchmap.model import Fate, Handle
from batchmap.selection import Selection
from tests.support.books import keys, listed, numbered

ALL, V1 = Selection(), Selection(release="v1")
ONE = {"files_per_job": 1, "max_jobs_limit": 1}


def releases(books, selection=ALL):
    return {item.key[-1]: item.release for item in books.ledger.export("clips", selection)}


def rows(books):
    """All but what only remembers a requeue or a skip."""
    columns = [column for column in items.c if column.name not in ("found_at", "before_requeue")]
    return books.ledger.read(lambda conn: conn.execute(select(*columns).order_by(items.c.id)).all())


def requeue(books, selection=ALL, **options):
    return books.ledger.requeue("clips", selection, actor="ann", **options)


def undo(books, selection=ALL, **options):
    return requeue(books, selection, undo=True, **options)


def test_a_file_has_the_release_of_its_latest_attempt_even_while_it_waits(books):
    books.see(numbered(4))
    books.work(books.claim("first", files_per_job=2, max_jobs_limit=1), release="v1")
    books.work(books.claim(**ONE), release="v2")
    books.work(books.claim(**ONE))
    assert books.see(numbered(4)) == 0
    assert (
        books.ledger.status("clips").facts()["Done by release"] == "2 by v1, 1 by v2, 1 with none on record"
    )
    assert [each.release for each in books.ledger.results("clips", run="first")] == ["v1", "v1"]

    assert requeue(books, V1).changed == {"done": 2}
    assert books.ledger.status("clips").releases == {"v2": 1}
    books.work(books.claim(**ONE), Fate.FAILED, release="v2")
    assert releases(books) == {"0": "v2", "1": "v1", "2": "v2", "3": None}
    assert releases(books, V1) == {"1": "v1"}
    told = [line for line in books.ledger.why("clips", "00000").lines() if "Release" in line]
    assert told == ["Release: v2", "    Release: v1", "    Release: v2"]


@pytest.mark.parametrize(("given", "recorded"), [(None, "jobs/embed:7"), ("v1", "v1")])
def test_the_image_is_the_release_unless_one_was_given(books, given, recorded):
    books.see(numbered(1))
    execution = books.intend(books.claim()[0], release=given)
    books.ledger.write(launches.store_handle, execution, Handle("job", image="jobs/embed:7"))
    books.settle(execution)
    assert releases(books) == {"0": recorded}


def test_a_release_may_be_typed_in_short_if_only_one_fits(books):
    made = [
        "r.example/a/embed:v1",
        "r.example/a/embed:v11",
        f"a/embed@sha256:{'0123abcd' * 8}",
        "x:old",
        "y:old",
    ]
    books.see(numbered(5))
    with pytest.raises(NotFound, match="None is on record"):
        releases(books, V1)
    for release in made:
        books.work(books.claim(**ONE), release=release)
    for typed, meant in {"V1": 0, "'embed:v11'": 1, "0123abc": 2, "sha256:0123abcd": 2, "x:old": 3}.items():
        assert releases(books, Selection(release=typed)) == {str(meant): made[meant]}
    assert "1 by embed@sha256:0123abcd0123," in books.ledger.status("clips").facts()["Done by release"]
    assert releases(books, Selection(release="embed@sha256:0123abcd0123")) == {"2": made[2]}
    with pytest.raises(ConfigError, match=r"Several releases fit 'old': [xy]:old, [xy]:old\."):
        requeue(books, Selection(release="old"))
    for typed in ("1", "v", ".*", "123abcd0"):
        with pytest.raises(NotFound, match=r"It has: .*r\.example/a/embed:v11"):
            requeue(books, Selection(release=typed))
    with pytest.raises(ConfigError, match="empty"):
        Selection(release="")


def test_a_release_whose_files_were_all_redone_selects_nothing(books):
    books.see(numbered(1))
    books.work(books.claim(), release="v1")
    requeue(books, V1)
    books.work(books.claim(), release="jobs/embed:v1")
    assert requeue(books, V1).matched == 0


def test_undo_restores_every_state_after_two_requeues_and_a_failed_redo(books):
    books.see(numbered(5))
    done, failed, retrying = books.claim(files_per_job=1, max_jobs_limit=3)
    books.work([done], release="v1")
    books.work([failed], Fate.FAILED, max_attempts=1, release="v1")
    books.work([retrying], Fate.FAILED, retry_delay=timedelta(hours=1), release="v1")
    books.ledger.skip("clips", Selection(keys=("00003",)), actor="bob")
    before = rows(books)

    requeue(books, priority="low")
    books.work(books.claim(), Fate.FAILED, release="v2")
    requeue(books, priority="high")
    preview = undo(books, dry_run=True)
    assert books.counts() == {"pending": 5}
    change = undo(books, reason="v2 is worse")
    assert preview.changed == change.changed == {"pending": 2, "done": 1, "failed": 1, "skipped": 1}
    assert rows(books) == before
    last = books.ledger.why("clips", "00000").chapters[0].events[-1]
    assert (last.words, last.detail) == ("Its requeue was undone by ann.", "v2 is worse")
    assert undo(books).total == 0


def test_undo_leaves_what_was_redone_runs_or_has_a_new_version(books):
    books.see(numbered(4))
    books.work(books.claim("first"), release="v1")
    requeue(books)
    books.work(books.claim(**ONE), release="v2")
    books.launch(books.claim(**ONE)[0], release="v2")
    books.see([listed("gs://b/00002", version="2")])
    assert undo(books, dry_run=True).remarks == (change := undo(books)).remarks
    assert change.lines() == [
        "Undid the requeue of 1 file of clips (1 done again).",
        "  gs://b/00003",
        "Left alone: 1 running file.",
        "Left in the queue: 1 file not requeued, or with a new version since.",
        "Nothing to undo: 1 done.",
    ]
    assert keys(books.claim("later")) == ["gs://b/00002"]
    assert books.ledger.results("clips", run="later") == []


def test_a_repeated_undo_leaves_a_later_requeue_alone(books):
    books.see(numbered(1))
    books.work(books.claim())
    requeue(books, request_id="form")
    first = undo(books, request_id="form")
    assert books.counts() == {"done": 1}
    requeue(books)
    assert undo(books, request_id="form") == first
    assert books.counts() == {"pending": 1}
    with pytest.raises(ConfigError, match="Leave the priority out"):
        undo(books, priority="normal")


@pytest.mark.parametrize("was_dropped", [False, True])
def test_undo_makes_a_file_due_for_tidying_again_only_if_a_job_finished_it(books, was_dropped):
    books.ledger.import_done("clips", ["gs://b/00001"], actor="ann")
    books.see(numbered(2), pattern="gs://b/*", move_to="gs://archive/")
    books.work(books.claim())
    requeue(books)
    books.work(books.claim(), Fate.UNTOUCHED)
    if was_dropped:
        books.ledger.write(lambda conn: conn.execute(todos.delete()))
    assert undo(books).changed == {"done": 2}
    due = books.ledger.read(lambda conn: conn.scalars(select(items.c.key).where(IS_CURRENT)).all())
    assert due == ["gs://b/00000"]


def test_a_later_stage_gets_a_requeued_result_once_whenever_it_reads(tmp_path):
    ledger_url, loaded = f"sqlite:///{tmp_path}/ledger.db", []
    first = Pipeline(
        "clips", source=Items(["a"], once=True), runner=InTask(lambda item: 1), ledger=ledger_url
    )
    load = Pipeline("load", source=Results(first), runner=InTask(loaded.append), ledger=ledger_url)
    assert first.run().ok
    with Ledger(ledger_url) as ledger:
        for _ in range(2):
            ledger.requeue("clips", ALL, actor="ann")
            assert load.run().ok
            assert ledger.requeue("clips", ALL, actor="ann", undo=True).changed == {"done": 1}
            assert load.run().ok
    assert [item.key for item in loaded] == ["a"]
