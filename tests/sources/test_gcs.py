import time

import pytest

from batchmap import ConfigError, Files
from batchmap.clouds.gcp import GoogleAccess
from batchmap.host import Host
from batchmap.sources.listing import _page
from batchmap.sources.patterns import Pattern
from batchmap.storage.gcs import GcsStorage
from tests.sources.test_files import listing


def test_short_and_empty_pages_and_passing_errors_lose_nothing(gcs):
    uris = [f"gs://b/{number:03}" for number in range(50)]
    gcs.put_many((uri, 1) for uri in uris)
    gcs.page_size, gcs.short_pages = 7, True
    gcs.fail("list", status=503)
    gcs.fail("list", drop=True)
    assert sorted(file.key for file in listing(Files("gs://b"))) == uris


def test_placeholders_are_skipped_and_dots_are_ordinary_names(gcs):
    for name in ("folder.mp4/", "a/../b.mp4", "./c.mp4", "d//e.mp4"):
        gcs.put(f"gs://b/{name}")
    found = [file.key.removeprefix("gs://b/") for file in listing(Files("gs://b/**/*.mp4"))]
    assert found == ["./c.mp4", "a/../b.mp4", "d//e.mp4"]


def test_a_metadata_edit_changes_nothing(gcs):
    gcs.put("gs://b/a")
    before = listing(Files("gs://b"))
    gcs.edit_metadata("gs://b/a")
    assert listing(Files("gs://b")) == before


@pytest.mark.parametrize(
    ("pattern", "advice"), [("gs://b/vidoes/*", "check that prefix"), ("gs://b//videos/*", "slash")]
)
def test_a_mistyped_prefix_shows_what_the_bucket_holds(gcs, pattern, advice):
    gcs.put("gs://b/videos/a.mp4")
    hint = Files(pattern).explain_no_match(Host())
    assert "gs://b/videos/a.mp4" in hint
    assert advice in hint


def test_an_object_in_a_zonal_bucket_waits_until_it_is_finalized(gcs):
    gcs.page_size = 2
    gcs.put_many((f"gs://b/{name}.mp4", 1) for name in "abcx")
    for name in ("d.mp4", "e.mp4", "f.txt"):
        gcs.append(f"gs://b/{name}", "half")
    gcs.append("gs://b/e.mp4", " and half")
    time.sleep(0.01)
    closed_at = time.time()
    gcs.finalize("gs://b/e.mp4")
    source = Files("gs://b/*.mp4")
    assert sum(page.unready for page in source.pages(Host(), {})) == 1
    found = sorted(listing(source))
    assert [file.key for file in found] == [f"gs://b/{name}.mp4" for name in "abcex"]
    assert found[3].size == 13
    assert found[3].modified.timestamp() > closed_at - 0.002


@pytest.mark.parametrize("field", ["generation", "size", "timeCreated"])
def test_an_entry_that_cannot_be_parsed_is_named_and_the_rest_is_listed(field):
    sound = {"name": "a", "generation": "1", "size": "2", "timeCreated": "2026-01-01T00:00:00Z"}
    lacking = {name: value for name, value in sound.items() if name != field} | {"name": "b"}
    if field == "size":  # An emulator leaves out a size of 0.
        lacking["size"] = "large"
    entries = [sound, lacking, sound | {"name": "c", "timeCreated": "soon"}]
    page = _page(GcsStorage(GoogleAccess()), Pattern.parse("gs://b/"), entries)
    assert [page.describe(key).key for key in page.versions] == ["gs://b/a"]
    assert [sentence.split(": ")[0] for sentence in page.unlisted] == [
        f"Cannot list gs://b/{n}" for n in "bc"
    ]


def test_a_hint_never_raises(gcs):
    gcs.put("gs://b/a")
    gcs.deny("b")
    assert Files("gs://b/in/*").explain_no_match(Host()) is None


def test_a_denied_listing_names_the_role(gcs):
    gcs.create_bucket("b")
    gcs.deny("b")
    with pytest.raises(ConfigError, match=r"Grant roles/storage\.objectViewer"):
        listing(Files("gs://b"))


def test_an_entry_without_a_size_is_an_empty_file():
    entry = {"name": "a", "generation": "1", "timeCreated": "2026-01-01T00:00:00Z"}
    assert _page(GcsStorage(GoogleAccess()), Pattern.parse("gs://b/"), [entry]).describe("gs://b/a").size == 0
