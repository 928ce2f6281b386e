from datetime import timedelta

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from batchmap import ConfigError, Ledger
from batchmap.ledger import NotFound
from batchmap.ledger.db import rows
from batchmap.ledger.queries import status
from batchmap.ledger.queries.selecting import KeyGlob
from batchmap.model import Fate, State
from batchmap.selection import Selection
from tests.support.books import Books, listed, numbered

KEYS = [
    "gs://b/a.mp4",
    "gs://b/A.MP4",
    "gs://b/x/a.mp4",
    "gs://b/x/y/b.mov",
    "gs://b/100%_done.mp4",
    "gs://b/100x1done.mp4",
    "gs://b/take [2].mp4",
    "gs://b/back\\slash.mp4",
    "gs://b/x//日本語.mp4",
    "/srv/x/.hidden",
    "plain",
]


def found(ledger, **filters):
    return sorted(item.key.removeprefix("gs://b/") for item in ledger.export("clips", Selection(**filters)))


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("a.mp4", ["a.mp4", "x/a.mp4"]),
        ("gs://b/a*", ["a.mp4"]),
        ("gs://b/**/a.mp4", ["a.mp4", "x/a.mp4"]),
        ("gs://b/x/*.mov", []),
        ("gs://b/x/y/", ["x/y/b.mov"]),
        ("y", ["x/y/b.mov"]),
        ("*.{mov,MP4}", ["A.MP4", "x/y/b.mov"]),
        ("[!a].*", ["A.MP4", "x/y/b.mov"]),
        ("100%_*", ["100%_done.mp4"]),
        ("take [2].mp4", ["take [2].mp4"]),
        ("back\\slash.mp4", ["back\\slash.mp4"]),
        ("日?語.*", ["x//日本語.mp4"]),
        ("/srv/*/*", ["/srv/x/.hidden"]),
        ("srv/x/*", ["/srv/x/.hidden"]),
        ("pl*", ["plain"]),
        ("g*", []),
        ("b", []),
    ],
)
def test_globs(books, glob, expected):
    books.see([listed(key) for key in KEYS])
    assert found(books.ledger, match=glob) == expected


def test_the_databases_sieve_never_drops_a_match(books):
    keys = [key for key in KEYS if "x//" not in key]
    books.see([listed(key) for key in keys])
    pieces = [
        "*",
        "**",
        "?",
        "/",
        "a",
        "x",
        ".mp4",
        "[a-z]",
        "[!x]",
        "[[:alpha:]]",
        "[",
        "]",
        "{a,x}",
        "\\",
        "%",
    ]

    @settings(max_examples=200, suppress_health_check=list(HealthCheck))
    @given(
        st.sampled_from(["", "gs://b/", "/srv/"]), st.lists(st.sampled_from(pieces), min_size=1, max_size=5)
    )
    def check(start, rest):
        glob = start + "".join(rest)
        assume("//" not in glob.removeprefix("gs://") and "\\/" not in glob)
        expected = sorted(key.removeprefix("gs://b/") for key in keys if KeyGlob(glob).matches(key))
        assert found(books.ledger, match=glob) == expected

    check()


def test_text_filters_are_literal_and_ignore_case(books):
    books.see([listed(key) for key in KEYS])
    books.work(books.claim(files_per_job=1, max_jobs_limit=1), Fate.FAILED)
    assert found(books.ledger, contains="%_") == ["100%_done.mp4"]
    assert found(books.ledger, contains="K\\S") == ["back\\slash.mp4"]
    assert found(books.ledger, error="BOO") == ["a.mp4"]
    assert found(books.ledger, error="b_o") == found(books.ledger, error="%") == []


def test_filters_combine(books):
    books.see(numbered(6))
    books.work(books.claim("monday", files_per_job=2, max_jobs_limit=1))
    books.work(books.claim("tuesday", files_per_job=2, max_jobs_limit=1), Fate.FAILED, max_attempts=1)
    Books(books.ledger, "other").see(numbered(6))
    ledger, later = books.ledger, books.ledger.read(status.now) + timedelta(hours=1)
    assert found(ledger, states=(State.DONE, State.FAILED)) == ["00000", "00001", "00002", "00003"]
    assert found(ledger, run="tuesday", match="*3") == ["00003"]
    assert found(ledger, keys=("gs://b/00001", "gs://b/00005"), states=(State.PENDING,)) == ["00005"]
    assert found(ledger, keys=()) == found(ledger, since=later) == []
    assert len(found(ledger, until=later)) == 6
    with pytest.raises(NotFound, match="latest runs are 'tuesday', 'monday'"):
        found(ledger, run="friday")


def test_pages_neither_repeat_nor_drop_an_item_while_files_arrive(books):
    books.see(numbered(30))
    seen, after = [], None
    for number in range(5):
        page = books.ledger.items("clips", Selection(match="*[02468]"), limit=3, after=after)
        seen += [item.key for item in page.items]
        after = page.next
        books.see(numbered(2, 100 + 2 * number))
    assert after is None
    assert seen == [file.key for file in numbered(30)[::2]][::-1]


def test_a_large_pipeline_is_read_whole(books):
    books.see(numbered(50_001), start_from="all")
    Books(books.ledger, "other").see(numbered(2))
    books.work(books.claim(files_per_job=1, max_jobs_limit=1))
    assert len(set(found(books.ledger, states=(State.PENDING,)))) == 50_000
    assert books.ledger.skip("clips", Selection(), actor="ann", dry_run=True).matched == 50_001


def test_a_key_is_found_in_every_scope(books):
    for day in ("monday", "tuesday"):
        books.see([listed("tokyo")], books.begin(scope=day))
    assert found(books.ledger, keys=("tokyo",)) == ["tokyo", "tokyo"]
    assert [each.item.scope for each in books.ledger.why("clips", "tokyo").chapters] == ["tuesday", "monday"]


def test_an_unknown_pipeline_lists_the_known_ones(books):
    books.see([])
    for ask in (books.ledger.status, books.ledger.export, books.ledger.resume):
        with pytest.raises(NotFound, match=r"no pipeline 'clip'\. It has: clips\."):
            ask("clip")
    assert books.ledger.read(rows.pipeline_names) == ["clips"]


def test_inspecting_creates_no_ledger(ledger_url, tmp_path):
    for _ in range(2):
        with (
            Ledger(ledger_url, create=False) as ledger,
            pytest.raises(NotFound, match="There is no ledger at"),
        ):
            ledger.read(rows.pipeline_names)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"states": "broken"}, "not a state"),
        ({"since": "2026-01-31", "until": "2026-01-31"}, "give the next as until"),
        ({"since": "01/02/2026"}, "year first"),
        ({"since": "9000000d"}, "neither an age nor a time"),
        ({"until": "0001-01-01T00:00+09:00"}, "neither an age nor a time"),
        ({"match": "a" * 3000}, "Shorten it"),
        ({"error": "a\x00"}, "not text"),
        ({"keys": ["caf\ud800"]}, "not text"),
    ],
)
def test_bad_filters(typed, message):
    with pytest.raises(ConfigError, match=message):
        Selection.parse(**typed)
