"""What a crash leaves under a hidden name."""

from pathlib import Path

import pytest

from batchmap.storage.local_moves import LocalMover, _rename_unless_taken
from batchmap.storage.paths import version_of
from batchmap.storage.place import Chore


def contents(folder):
    return {each.name: each.read_text() for each in folder.iterdir() if each.is_file()}


@pytest.fixture
def chore(tmp_path):
    (file := tmp_path / "a.mp4").write_text("first")
    return Chore(1, str(file), version_of(file.stat()), 5, str(tmp_path / "old/a.mp4"), resumed=True)


def hide(chore):
    return Path(chore.key).rename(Path(chore.key).with_name(f".batchmap-moving-{chore.mark}"))


@pytest.mark.parametrize("step", [LocalMover.move, LocalMover.remove_version, LocalMover.abandon])
@pytest.mark.parametrize("later", [[], ["the very last"]])
def test_a_newer_version_that_was_hidden_comes_back(chore, tmp_path, step, later):
    hide(chore).write_text("the second")
    for text in later:
        Path(chore.key).write_text(text)
    assert not step(LocalMover(), chore)
    found = contents(tmp_path)
    assert sorted(found.values()) == ["the second", *later] and found["a.mp4"] == ["the second", *later][-1]
    assert all(name.startswith("a.") and name.endswith(".mp4") for name in found)


def test_an_abandoned_move_puts_the_file_back(chore, tmp_path):
    hide(chore)
    assert LocalMover().abandon(chore) is None
    assert contents(tmp_path) == {"a.mp4": "first"}


def test_a_rename_replaces_nothing(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    assert not _rename_unless_taken(tmp_path / "a", tmp_path / "b")
    assert _rename_unless_taken(tmp_path / "a", tmp_path / "c")
    assert contents(tmp_path) == {"b": "b", "c": "a"}


def test_another_name_fits_a_file_system(chore):
    places = chore._replace(target=f"/old/{'é' * 125}.mp4").places()
    assert [len(next(places).encode()) <= len("/old/") + 255 for _ in range(3)] == [True] * 3
