"""`delete_after=` never deletes an input whose output is no longer there."""

import shlex
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

from batchmap import Files, InTask, Ledger, Pipeline
from batchmap.cli import main
from tests.support.ageing import age

pytestmark = pytest.mark.long

WEEK = timedelta(days=7, minutes=1)


def copy(item):
    (item.out / "part" if item.out.is_dir() else item.out).write_bytes(item.path.read_bytes())


@pytest.fixture
def inbox(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in "ab":
        (folder / name).write_text(name)
    return folder


def stage(url, folder, output, name="clips", **options):
    source = Files(f"{folder}/**", **options or {"delete_after": "7d"})
    return Pipeline(name, source=source, runner=InTask(copy, output=output), ledger=url)


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def findings(ledger):
    return [each.title for each in ledger.status("clips").health if each.code == "untidy"]


@pytest.mark.parametrize("kind", ["file", "folder", "emptied folder"])
def test_the_input_stays_until_its_output_is_made_again(kind, inbox, tmp_path, ledger_url, ledger):
    clips = stage(ledger_url, inbox, f"{tmp_path}/out/{{name}}" + "/" * (kind != "file"))
    assert clips.run().done == 2
    output = tmp_path / "out/a"
    {"file": Path.unlink, "folder": shutil.rmtree, "emptied folder": lambda at: (at / "part").unlink()}[kind](
        output
    )
    age(ledger_url, WEEK)
    for _ in range(2):
        clips.run()
        assert names(inbox) == ["a"]
    (told,) = findings(ledger)
    assert f"its output {output}" in told

    remedy = shlex.split(told.split("`")[1])[1:]
    assert CliRunner().invoke(main, [*remedy, "--yes", "--ledger", ledger_url]).exit_code == 0
    assert clips.run().done == 1
    assert (names(inbox), findings(ledger)) == (["a"], [])
    age(ledger_url, WEEK)
    clips.run()
    assert names(inbox) == []


def test_deleting_the_input_by_hand_ends_the_finding(inbox, tmp_path, ledger_url, ledger):
    clips = stage(ledger_url, inbox, f"{tmp_path}/out/{{name}}")
    clips.run()
    (tmp_path / "out/a").unlink()
    age(ledger_url, WEEK)
    clips.run()
    assert findings(ledger)
    (inbox / "a").unlink()
    clips.run()
    assert not findings(ledger)


@pytest.mark.parametrize("ending", ["", "/"], ids=["file", "folder"])
def test_an_output_that_a_later_pipeline_has_tidied_is_not_missing(ending, inbox, tmp_path, ledger_url):
    clips = stage(ledger_url, inbox, f"{tmp_path}/out/{{name}}{ending}")
    clips.run()
    later = stage(
        ledger_url, tmp_path / "out", f"{tmp_path}/last/{{relpath}}", "later", move_to=tmp_path / "old"
    )
    assert later.run().done == 2
    assert names(tmp_path / "old") == ["a", "b"]
    age(ledger_url, WEEK)
    clips.run()
    assert names(inbox) == []


def test_the_output_of_another_pipeline_counts_too(inbox, tmp_path, ledger_url, ledger):
    clips = stage(ledger_url, inbox, f"{tmp_path}/out/{{name}}")
    stage(ledger_url, inbox, f"{tmp_path}/stills/{{name}}", "stills", min_age=0).run()
    clips.run()
    (tmp_path / "stills/b").unlink()
    age(ledger_url, WEEK)
    clips.run()
    assert names(inbox) == ["b"]
    assert "batchmap requeue stills " in findings(ledger)[0]


def test_an_output_that_cannot_be_checked_keeps_its_input(inbox, tmp_path, gcs):
    gcs.create_bucket("out")
    clips = stage(url := f"sqlite:///{tmp_path}/ledger.db", inbox, "gs://out/{name}")
    assert clips.run().done == 2
    age(url, WEEK)
    gcs.deny("out")
    clips.run()
    with Ledger(url) as ledger:
        assert "cannot be checked" in findings(ledger)[0]
    assert names(inbox) == ["a", "b"]
    gcs.allow("out")
    clips.run()
    assert names(inbox) == []
