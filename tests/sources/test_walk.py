"""Local trees with links, unreadable folders and entries that no ledger could hold."""

import json
import os
import re
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchmap import Files
from batchmap.host import Host
from batchmap.sources.patterns import Pattern
from tests.sources.test_files import listing
from tests.support.unprivileged import run_python

LIST = """
import json, sys
from batchmap import ConfigError, Files
from batchmap.host import Host
for pattern, exclude in json.loads(sys.argv[1]):
    source = Files(pattern, exclude=exclude)
    source.explain_no_match(Host())
    try:
        pages = list(source.pages(Host(), {}))
        keys = [key for page in pages for key in page.versions]
        print(json.dumps([keys, [sentence for page in pages for sentence in page.unlisted]]))
    except ConfigError as error:
        print(json.dumps(str(error)))
"""
FOLDERS = ["in", "in/a", "in/b", "in/a/b", "in/a/b/c", "out", "out/a", "out/a/c"]
LEVELS = [
    "a",
    "b",
    "c",
    "l",
    "*",
    "**",
    "***",
    "?",
    "[!a]",
    "{a,l}",
    "{b,a/b}",
    "**c",
    "a**",
    "[a/b]",
    "\\a",
    "",
]


def tree(root, *names, **links):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for name, target in links.items():
        link(root / "in" / name, root / target)


def link(path, target, made=None):
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(target)
    if made:
        os.utime(path, (made, made), follow_symlinks=False)


def names(root, glob="", **options):
    return sorted(
        file.key.removeprefix(f"{root}/in/") for file in listing(Files(f"{root}/in/{glob}", **options))
    )


def unlisted(source):
    return [sentence for page in source.pages(Host(), {}) for sentence in page.unlisted]


def test_the_real_path_wins_unless_only_the_link_is_selected(tmp_path):
    tree(tmp_path, "in/v2/a.mp4", "in/v2/b.mov", current="in/v2")
    assert names(tmp_path) == ["v2/a.mp4", "v2/b.mov"]
    assert (
        names(tmp_path, "**/current/*") == names(tmp_path, exclude="v2") == ["current/a.mp4", "current/b.mov"]
    )
    assert names(tmp_path, exclude="v2/*.mov") == ["current/b.mov", "v2/a.mp4"]


def test_a_link_that_is_added_later_changes_no_key(tmp_path):
    tree(tmp_path, "disk/day/a", "disk/day/hour/b", "disk/c")
    link(tmp_path / "in/z", tmp_path / "disk/day", made=1_700_000_000)
    assert names(tmp_path) == ["z/a", "z/hour/b"]
    tree(tmp_path, a="disk/day", b="disk/day/hour", c="disk")
    assert names(tmp_path) == ["c/c", "z/a", "z/hour/b"]


def test_a_link_to_a_file_counts_only_if_no_path_to_that_file_is_selected(tmp_path):
    tree(tmp_path, "disk/day/a.csv", "in/b.csv")
    tree(tmp_path, disk="disk", first="disk/day/a.csv", second="in/b.csv")
    assert names(tmp_path) == ["b.csv", "disk/day/a.csv"]
    assert names(tmp_path, exclude="*.csv") == ["first", "second"]
    tree(tmp_path, up=".")  # The path up/in/b.csv goes round in a circle, so no listing gives it.
    assert names(tmp_path, exclude="/b.csv") == ["disk/day/a.csv", "second"]


def test_links_to_files_do_not_wait_in_memory_for_the_end_of_the_walk(tmp_path):
    far = "/".join(["x" * 250] * 12)
    tree(tmp_path, far, "in/z")
    for number in range(800):
        link(tmp_path / "in" / str(number % 30) / f"{number}\n\udcff", tmp_path / far)
    assert len(names(tmp_path)) == 801
    pages = Files(tmp_path / "in").pages(Host(), {})
    tracemalloc.start()
    try:
        next(pages)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 800 * len(far) / 4


def test_folders_that_all_link_to_each_other_are_walked_once(tmp_path):
    for one in range(20):
        tree(tmp_path, f"out/{one}/file")
        for other in range(20):
            link(tmp_path / f"out/{one}/to-{other}", f"../{other}")
    tree(tmp_path, start="out/0")
    assert len(names(tmp_path)) == 20
    assert names(tmp_path, "**/*.mp4") == []


def every_path(folder, above=()):
    """By every route that does not go round in a circle."""
    if folder.resolve() not in above:
        for path in folder.iterdir():
            yield from every_path(path, (*above, folder.resolve())) if path.is_dir() else [path]


globs = st.lists(st.sampled_from(LEVELS), max_size=3).map("/".join)


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(FOLDERS), st.sampled_from(FOLDERS), max_size=3),
    globs,
    st.sampled_from(["*", "**", "*.x", "**.y"]),
    st.lists(globs, max_size=2),
)
def test_each_file_that_any_route_selects_is_listed_once(links, folders, last, exclude):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        tree(root, *(f"{folder}/f.{kind}" for folder in FOLDERS for kind in "xy"))
        for folder, target in links.items():
            link(root / folder / "l", root / target)
        glob = re.sub("/+", "/", f"*/{folders}/{last}") if folders else last
        matches = Pattern.parse(f"{root}/in/{glob}", exclude).matches
        selected = [path for path in every_path(root / "in") if matches(str(path.relative_to(root / "in")))]
        found = [root / "in" / name for name in names(root, glob, exclude=exclude)]
        assert set(found) <= set(selected)
        assert sorted(path.resolve() for path in found) == sorted({path.resolve() for path in selected})


def test_what_cannot_be_read_is_named_only_if_it_could_hold_a_match(tmp_path):
    tree(tmp_path, "in/day/a.mp4", "in/lost+found/b.mp4", "in/blind/c.mp4", "in/blind/d.mp4", "in-2/e.mp4")
    tree(tmp_path, hidden="in-2/e.mp4")
    modes = {"in/lost+found": 0, "in/blind": 0o400, "in-2": 0, "": 0o100}
    folder = f"{tmp_path}/in"
    sources = [
        (folder, []),
        (folder, ["lost+found/**", "blind/*", f"{folder}/hidden"]),
        (f"{folder}/{{day,night}}/**", []),
        (f"{folder}/lost+found", []),
        (f"{folder}/lost+found/*.mp4", []),
    ]
    try:
        for name, mode in modes.items():
            (tmp_path / name).chmod(mode)
        whole, excluded, narrow, *roots = map(json.loads, run_python(LIST, json.dumps(sources)).splitlines())
    finally:
        for name in modes:
            (tmp_path / name).chmod(0o700)
    assert whole[0] == [f"{folder}/day/a.mp4"]
    assert sorted(whole[1]) == [
        f"Cannot list {folder}/{name}: Permission denied. Mend that, or leave it out with exclude=."
        for name in ("blind/", "hidden", "lost+found/")
    ]
    assert excluded == narrow == [whole[0], []]
    assert all(f"Permission denied ({folder}/lost+found/)" in error for error in roots)


def test_a_tree_deeper_than_the_stack_is_listed_as_far_as_paths_go(tmp_path):
    tree(tmp_path, "in/z.mp4")
    depth = min(sys.getrecursionlimit() + 100, os.pathconf(tmp_path, "PC_PATH_MAX") // 2 - 200)
    folder = os.open(tmp_path / "in", os.O_RDONLY)
    try:
        for level, name in enumerate(["d"] * depth + ["x" * 200] * 20):
            if level == depth:
                os.close(os.open("deep.mp4", os.O_CREAT, dir_fd=folder))
            os.mkdir(name, dir_fd=folder)
            above, folder = folder, os.open(name, os.O_RDONLY, dir_fd=folder)
            os.close(above)
        assert names(tmp_path) == ["d/" * depth + "deep.mp4", "z.mp4"]
        (sentence,) = unlisted(Files(tmp_path / "in"))
        assert "too long" in sentence
        assert len(sentence) < 500
        assert "Nothing matched" in Files(f"{tmp_path}/in/**/*.mov").explain_no_match(Host())
    finally:
        os.close(folder)
        subprocess.run(["rm", "-rf", tmp_path / "in"], check=True)  # shutil.rmtree recurses.


def test_a_date_that_cannot_be_is_named():
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("It needs a file system that stores any date")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as temporary:
        tree(root := Path(temporary), "in/a", "in/future", "in/past")
        for name, seconds in (("future", 10**12), ("past", -(10**12))):
            os.utime(root / "in" / name, (seconds, seconds))
        assert names(root) == ["a"]
        future, past = unlisted(Files(root / "in"))
        assert "in/future: its modification time" in future
        assert "in/past" in past
