"""The conformance suite of file sources. Each place supplies only a way to put and delete files."""

from itertools import filterfalse
from pathlib import Path

import pytest

from batchmap import ConfigError, Files, Route
from batchmap.errors import NotThere
from batchmap.host import Host
from batchmap.ledger.queries.selecting import KeyGlob
from batchmap.model import Item
from batchmap.sources.patterns import Pattern, as_globs, escape

TREE = [
    "a.mp4",
    "b.mov",
    ".hidden.mp4",
    "day/c.mp4",
    "day/deep/d.mp4",
    "day-2/e.mp4",
    "tmp/f.mp4",
    "day/tmp/g.mp4",
]


class Folder:
    def __init__(self, root):
        self.root = f"{root}/in/"
        Path(self.root).mkdir()

    def put(self, name, data=b"x"):
        (path := Path(self.root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def delete(self, name):
        Path(self.root, name).unlink()


class Bucket:
    def __init__(self, fake, scheme):
        self.fake = fake
        self.root = f"{scheme}://bucket/in/"
        fake.create_bucket("bucket")

    def put(self, name, data=b"x"):
        self.fake.put(self.root + name, data)

    def delete(self, name):
        self.fake.delete(self.root + name)


@pytest.fixture(params=["local", "gs", "s3"])
def place(request, tmp_path):
    if request.param == "local":
        return Folder(tmp_path)
    return Bucket(request.getfixturevalue({"gs": "gcs", "s3": "aws"}[request.param]), request.param)


def listing(source):
    return [page.describe(key) for page in source.pages(Host(), {}) for key in page.versions]


def names(place, glob, **options):
    return sorted(file.key.removeprefix(place.root) for file in listing(Files(place.root + glob, **options)))


def test_globs(place):
    for name in TREE:
        place.put(name)
    videos = sorted(name for name in TREE if name.endswith(".mp4"))
    assert names(place, "*.mp4") == [".hidden.mp4", "a.mp4"]
    assert names(place, "**/*.mp4") == names(place, "**.mp4") == videos
    assert names(place, "*/*.mp4") == ["day-2/e.mp4", "day/c.mp4", "tmp/f.mp4"]
    assert names(place, "{day,tmp}/{,deep}/*.mp4") == ["day/c.mp4", "day/deep/d.mp4", "tmp/f.mp4"]
    assert names(place, "day/{,deep}/*.mp4") == ["day/c.mp4", "day/deep/d.mp4"]
    assert names(place, "?.{mp4,mov}") == names(place, "[ab].*") == ["a.mp4", "b.mov"]
    assert names(place, "day*/[ce].mp4") == ["day-2/e.mp4", "day/c.mp4"]
    assert names(place, "day") == names(place, "day/") == ["day/c.mp4", "day/deep/d.mp4", "day/tmp/g.mp4"]
    assert names(place, "a.mp4") == ["a.mp4"]
    assert names(place, "") == sorted(TREE)


def test_exclusions(place):
    for name in TREE:
        place.put(name)
    for exclude, left_out in [
        ("tmp", {"tmp/f.mp4", "day/tmp/g.mp4"}),
        ("tmp/**", {"tmp/f.mp4"}),
        ("./tmp", {"tmp/f.mp4"}),
        ("", set()),
        ([" ", "", "*.mov"], {"b.mov"}),
        ([".*", "*.mov"], {".hidden.mp4", "b.mov"}),
        (f"{place.root}day/deep/", {"day/deep/d.mp4"}),
    ]:
        assert set(TREE) - set(names(place, "**", exclude=exclude)) == left_out
    assert names(place, "day", exclude=["tmp/*", "d*p", "da*"]) == ["day/c.mp4"]


def test_exclude_takes_paths_literally_and_nothing_as_nothing():
    assert as_globs(None) == as_globs([None, "\t"]) == []
    pattern = Pattern.parse(escape("/my [files]/") + "**", as_globs([Path("/my [files]/a*"), Path("[b]")]))
    assert list(filter(pattern.matches, ["a*/1", "ab/1", "x/[b]/1", "b/1"])) == ["ab/1", "b/1"]
    with pytest.raises(ConfigError, match="exclude= holds 5"):
        as_globs(5)


def test_a_whole_path_is_excluded_from_a_top_level_folder():
    pattern = Pattern.parse("/data", ["/data/lost+found", "/tmp"])
    assert list(filter(pattern.matches, ["data/lost+found/a", "data/tmp/a", "data/a"])) == ["data/a"]


@pytest.mark.parametrize("glob", ["{a," * 500 + "b" + "}" * 500, "{a" * 5000], ids=["closed", "open"])
def test_braces_that_nest_too_deep_are_refused_in_every_glob(tmp_path, glob):
    for use in (
        lambda: listing(Files(f"{tmp_path}/{glob}")),
        lambda: listing(Files(tmp_path, exclude=glob)),
        lambda: Pattern.parse(f"gs://b/{glob}").prefixes,
        lambda: Route(match=glob).condition.takes("a", 1),
        lambda: KeyGlob(glob),
    ):
        with pytest.raises(ConfigError, match="nest more than 20 deep"):
            use()


def test_markers_and_scraps_are_never_listed(place):
    real = ["$folder$", "_SUCCESS", "_temporary/a.mp4", "a.mp4", "a.tmp", "gcloud/tmp/a.mp4"]
    scraps = [
        "day_$folder$",
        "gcloud/tmp/parallel_composite_uploads/see_gcloud_storage_cp_help_for_details/1_ab_0",
        "123/gsutil/tmp/parallel_composite_uploads/for_details_see/gsutil_help_cp/ab_0",
        ".gcsfuse_tmp/0123456789abcdef",
        "b.mp4_.gstmp",
        "day/_temporary/0/task_1/part-0.mp4",
        "b.mp4._COPYING_",
    ]
    for name in scraps:
        place.put(name)
    assert Files(place.root).explain_no_match(Host()) is None
    for name in real:
        place.put(name)
    assert names(place, "") == names(place, "**", exclude="x") == real
    assert names(place, "**/*.mp4") == [name for name in real if name.endswith(".mp4")]


def test_odd_names_are_listed_unchanged(place):
    odd = [
        "{{ ds }}.mp4",
        "a,b c.mp4",
        "$(HOME).mp4",
        "[1].mp4",
        "動画.mp4",
        "#?%41+.mp4",
        "a\\b.mp4",
        "*/x.mp4",
    ]
    for name in odd:
        place.put(name)
    assert names(place, "**/*.mp4") == sorted(odd)
    assert [names(place, escape(name)) for name in odd] == [[name] for name in odd]


def test_an_overwrite_changes_the_version_and_the_old_one_is_missing(place):
    source = Files(place.root)
    for name in "abc":
        place.put(name)
    before = listing(source)
    assert listing(source) == before
    place.put("a", b"longer")
    place.delete("b")
    after = listing(source)
    assert (after[0].size, after[0].version != before[0].version, after[1]) == (6, True, before[2])
    items = [Item(file.key, file.version, file.size) for file in before]
    assert list(filterfalse(source.finder(Host()), items)) == items[:2]


@pytest.mark.parametrize(
    ("glob", "options", "advice"),
    [
        ("**/*.MP4", {}, "letter case"),
        ("*.mp4", {}, "**/ crosses them"),
        ("**/*.mp4", {"exclude": "day"}, "exclude="),
        ("**/*.avi", {}, "Check the pattern"),
    ],
)
def test_no_match_shows_what_is_there(place, glob, options, advice):
    source = Files(place.root + glob, **options)
    assert source.explain_no_match(Host()) is None
    place.put("day/a.mp4")
    assert listing(source) == []
    assert f"{place.root}day/a.mp4" in source.explain_no_match(Host())
    assert advice in source.explain_no_match(Host())


def test_a_missing_bucket_or_folder_fails(place):
    typo = place.root.replace("bucket", "bukcet") if "://" in place.root else place.root + "typo/"
    with pytest.raises(NotThere, match=r"does not exist. Correct the pattern in Files\(\)"):
        listing(Files(typo + "**/*.mp4"))
