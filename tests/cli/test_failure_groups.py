"""Real errors, replayed by a command, from the run to the groups and back to their files."""

import re
from itertools import cycle

import pytest

from tests.real_errors import corpus

REPLAY = ["sh", "-c", 'cat "$0" >&2; exit 1', "{path}"]


@pytest.fixture
def groups_after(batchmap, tmp_path):
    def run(said):
        """`said` has what the command prints for each file's name."""
        (tmp_path / "in").mkdir(exist_ok=True)
        for name, text in said.items():
            (tmp_path / "in" / name).write_text(text)
        batchmap("run", "clips", "in/*", "--files-per-job=50", "--start-from=all", "--", *REPLAY, code=1)
        return batchmap("failures", "clips", "--json")

    return run


def recorded(program, sizes):
    said, real = {}, corpus()[program]["failures"]
    for number, (kind, size) in enumerate(sizes.items()):
        failures = cycle(each for each in real if each[0] == kind)
        for index, (_, key, error) in zip(range(size), failures, strict=False):
            name = f"{number}-{index}.dat"
            said[name] = re.sub(r"^\S+ exited with code \d+: ", "", error).replace(key, f"in/{name}")
    return said


def names_in(batchmap, group):
    listed = batchmap("ls", "clips", "--group", group["id"], "--json")
    return sorted(each["key"].rpartition("/")[2] for each in listed)


@pytest.mark.parametrize(
    ("program", "causes", "shared"),
    [
        (
            "convert",
            {"empty": "improper image header", "no size": "zero image size", "too wide": "exceeds limit"},
            "no images defined",
        ),
        (
            "pydantic",
            {"no amount": "Field required", "text": "valid integer", "negative": "greater than 0"},
            "validation error",
        ),
    ],
)
def test_three_causes_make_three_groups_each_named_by_its_cause(
    batchmap, groups_after, program, causes, shared
):
    said = recorded(program, dict(zip(causes, (20, 12, 8), strict=True)))
    groups = groups_after(said)
    assert [group["files"] for group in groups] == [20, 12, 8]
    for number, (group, cause) in enumerate(zip(groups, causes.values(), strict=True)):
        assert cause in group["gist"]
        assert shared not in group["gist"]
        assert names_in(batchmap, group) == sorted(name for name in said if name.startswith(f"{number}-"))


def test_a_file_that_is_named_like_a_word_of_its_error_stays_in_the_group(groups_after):
    names = ["map.mp4", "matches.mp4", *(f"clip-{number}.mp4" for number in range(10))]
    (group,) = groups_after(dict(zip(names, recorded("ffmpeg", {"no video": 12}).values(), strict=True)))
    assert group["files"] == 12
    assert group["gist"].startswith("sh exited with code 1: Stream map '0:v' matches no streams.")


def test_a_group_of_many_texts_selects_all_of_them_and_no_other(batchmap, groups_after):
    names = ["alice", "bob", "carol", "dave", "erin", "frank"]
    said = {f"{at}.csv": f"found no customer {name}" for at, name in enumerate(names)}
    many, other = groups_after(said | {"x.csv": "found no header at all"})
    assert names_in(batchmap, many) == list(said)
    assert many["id"] in batchmap("why", "clips", "3.csv")
    assert "Skipped 6 files" in batchmap("skip", "clips", "--group", many["id"], "--yes")
    assert batchmap("failures", "clips", "--json") == [other]
    assert names_in(batchmap, many) == []


@pytest.mark.long
def test_an_id_never_comes_to_select_files_that_were_shown_apart(batchmap, groups_after):
    def quoting(*values):
        return {f"{value}-{at}.csv": f"cannot read '{value}'" for at, value in enumerate(values)}

    common, rest = groups_after(quoting(*["blank"] * 5, "a", "b", "c", "d", "e"))[:2]
    shown = {group["id"]: names_in(batchmap, group) for group in (common, rest)}
    assert [len(names) for names in shown.values()] == [5, 5]
    late = quoting(*(first + second for first in "uvwxyz" for second in "abcdefgh"))
    (whole,) = groups_after(late)
    assert whole["files"] == 58
    for group in (common, rest):
        assert set(names_in(batchmap, group)) <= {*shown[group["id"]], *late}


@pytest.mark.long
def test_groups_that_differ_where_no_summary_reaches_do_not_read_alike(groups_after):
    groups = groups_after({f"{why}.csv": f"{'so ' * 150}{why}{' on' * 150}" for why in ("wide", "tall")})
    assert [group["gist"].endswith(f"({group['id']})") for group in groups] == [True, True]
