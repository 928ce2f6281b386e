from datetime import UTC, datetime, timedelta

import pytest

from batchmap import ConfigError
from batchmap.model import Fate, Listed
from batchmap.selection import Selection
from tests.support.books import keys, listed, numbered


def import_done(books, files, **options):
    return books.ledger.import_done("clips", [file.key for file in files], actor="ann", **options)


def test_keys_imported_before_any_run_take_the_listed_version_and_an_overwrite_is_new(books):
    files = numbered(5)
    assert import_done(books, files[:3], reason="old DAG").added == 3
    assert books.see(files) == 2
    assert books.see(files) == 0
    assert keys(books.work(books.claim())) == [file.key for file in files[3:]]
    (chapter,) = books.ledger.why("clips", files[0].key).chapters
    assert [(each.kind, each.actor, each.detail) for each in chapter.events] == [
        ("imported", "ann", "old DAG")
    ]
    assert books.see([listed(files[0].key, version="2")]) == 1


def test_the_listed_version_and_size_are_adopted_also_by_a_listing_under_way(books):
    listing, file = books.begin(), listed("gs://b/a", version="77", size=9)
    import_done(books, [file])
    assert books.see([file], listing) == 0
    (item,) = books.ledger.items("clips", Selection()).items
    assert (item.state, item.version, item.size) == ("done", "77", 9)
    assert books.see([listed(file.key, version="78")]) == 1


def test_a_file_written_after_the_import_is_new_though_never_listed_before(books):
    later = Listed("gs://b/a", "77", 1, datetime.now(UTC) + timedelta(minutes=1))
    import_done(books, [later])
    assert books.see([later]) == 1


def test_waiting_and_failed_items_are_marked_and_running_ones_left(books):
    failed, running, done, waiting = files = numbered(4)
    books.see([failed])
    books.work(books.claim(), Fate.FAILED, max_attempts=1)
    books.see([done])
    books.work(books.claim())
    books.see([running])
    books.claim()
    books.see([waiting])
    preview = import_done(books, files, dry_run=True)
    assert books.counts() == {"failed": 1, "running": 1, "done": 1, "pending": 1}
    for result in (preview, import_done(books, files)):
        assert (result.added, result.marked, result.already_done, result.left_running) == (0, 2, 1, 1)
    assert books.counts() == {"running": 1, "done": 3}


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize("was_imported", [True, False])
def test_an_import_does_not_swallow_the_overwrite_of_a_done_file(books, was_imported, is_pruned):
    file = listed("gs://b/a", version="77")
    import_done(books, [file] if was_imported else [])
    books.see([file])
    books.work(books.claim())
    if is_pruned:
        books.ledger.prune("clips", datetime.now(UTC) + timedelta(hours=1))
    books.see([listed(file.key, version="78")])
    assert import_done(books, [file]).left_queued == 1
    assert books.counts() == {"pending": 1}


def test_a_list_that_would_match_nothing_is_refused(books):
    books.see([], pattern="gs://b/videos/*.mp4")
    for names, cause in [(["videos/a.mp4"], "not a whole URI"), (["gs://b/a.mp4"], "outside the pattern")]:
        with pytest.raises(ConfigError, match=cause):
            books.ledger.import_done("clips", names, actor="ann")
    assert books.counts() == {}
    names = ["videos/a.mp4", "/videos/a.mp4", "gs://b/videos/b.mp4", "notes.txt"]
    result = books.ledger.import_done("clips", names, actor="ann", prefix=" gs://b ")
    assert result.sample == ["gs://b/notes.txt", "gs://b/videos/a.mp4", "gs://b/videos/b.mp4"]
    assert "'gs://b/notes.txt': 1 key" in result.notes[0]


def test_values_are_imported_only_where_they_run_once(books):
    books.see([], once=False)
    with pytest.raises(ConfigError, match="once=True"):
        books.ledger.import_done("clips", ["Account"], actor="ann")
    books.see([], once=True)
    books.ledger.import_done("clips", ["Account"], actor="ann")
    assert books.see([Listed("Account", "1", 0, datetime.now(UTC) + timedelta(minutes=1))], once=True) == 0
