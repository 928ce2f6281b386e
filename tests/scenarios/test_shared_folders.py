"""A file stays until everyone who is known to need it has had it."""

from datetime import timedelta
from pathlib import Path

import pytest

from batchmap import Files, InTask, Items, Pipeline
from batchmap.host import HandOff, Host
from batchmap.ledger.work import results
from batchmap.model import Run
from tests.support.ageing import age
from tests.support.days import OnDay
from tests.support.places import Folders, size_of

pytestmark = pytest.mark.long

DAY, WEEK = timedelta(days=1), timedelta(days=7, minutes=1)


@pytest.fixture
def place(tmp_path):
    return Folders(tmp_path / "in", tmp_path / "old")


def fill(place, *names):
    for name in names:
        place.put(f"{place.inbox}/{name}", name.encode())


def reading(url, source, handler=size_of):
    return Pipeline("reader", source=source, runner=InTask(handler), ledger=url)


def test_a_file_that_one_pipeline_moves_and_another_deletes_ends_in_the_archive(place, ledger_url):
    fill(place, "a.mp4")
    mover = place.pipeline(ledger_url, "mover", move_to=place.archive)
    deleter = place.pipeline(ledger_url, "deleter", delete_after="7d")
    deleter.discover()
    assert mover.run().done == deleter.run().done == 1
    age(ledger_url, 2 * WEEK)
    assert deleter.run().ok and mover.run().ok and deleter.run().ok
    assert (place.contents(place.inbox), place.contents(place.archive)) == ({}, {"a.mp4": b"a.mp4"})


def test_the_week_counts_from_the_last_reader(place, ledger_url):
    fill(place, "a.mp4")
    deleter, reader = place.pipeline(ledger_url, delete_after="7d"), place.pipeline(ledger_url, "reader")
    reader.discover()
    deleter.run()
    age(ledger_url, 2 * WEEK)
    assert reader.run().done == 1 and deleter.run().ok
    assert place.contents(place.inbox)
    age(ledger_url, WEEK)
    deleter.run()
    assert not place.contents(place.inbox)


@pytest.mark.parametrize("video_comes", ["with it", "later"])
def test_a_companion_stays_until_its_file_is_done(video_comes, place, ledger_url):
    videos = place.pipeline(ledger_url, "videos", "*.mp4", ready_when="{stem}.json")
    notes = place.pipeline(ledger_url, "notes", "**/*.json", move_to=place.archive)
    videos.run()
    fill(place, "a.json", "elsewhere/b.json", *["a.mp4"] * (video_comes == "with it"))
    assert notes.run().done == 2
    if video_comes == "later":
        assert videos.run().ok and notes.run().ok
        fill(place, "a.mp4")
    assert list(place.contents(place.archive)) == ["elsewhere/b.json"]
    assert videos.run().done == 1
    notes.run()
    assert list(place.contents(place.inbox)) == ["a.mp4"]


def test_a_paused_reader_keeps_its_files_and_is_named(place, ledger_url, ledger):
    mover, reader = place.pipeline(ledger_url, move_to=place.archive), place.pipeline(ledger_url, "reader")
    fill(place, "listed.mp4")
    reader.discover()
    ledger.pause("reader", actor="me")
    fill(place, "unlisted.mp4")
    assert "reader" not in str(mover.run())
    age(ledger_url, timedelta(hours=25))
    report = mover.run()
    assert place.contents(place.archive) == {}
    assert report.ok and "2 finished files. The pipeline reader has yet to do" in str(report)
    age(ledger_url, 35 * DAY)
    mover.run()
    assert list(place.contents(place.inbox)) == ["listed.mp4"]


class WithCustomer(Host):
    def __init__(self, customer):
        super().__init__()
        self.customer = customer

    def calendar(self):
        return self

    def shape(self, template, tick=None):
        return template.replace("{{ params.customer }}", self.customer)

    render = shape


def test_a_run_with_another_param_does_not_release_the_usual_folder(place, ledger_url):
    reader = reading(ledger_url, Files(f"{place.inbox}/{{{{ params.customer }}}}/*.mp4"))
    mover = place.pipeline(ledger_url, move_to=place.archive)
    fill(place, "usual/listed.mp4")
    fill(place, "other/notes.txt")
    reader.steps(WithCustomer("usual")).discover(None)
    reader.steps(WithCustomer("other")).discover(None)
    fill(place, "usual/unlisted.mp4")
    age(ledger_url, 2 * WEEK)
    assert mover.run().done == 2
    assert place.contents(place.archive) == {}


def test_a_slip_in_the_readers_pattern_gets_a_week(place, ledger_url):
    mover = place.pipeline(ledger_url, move_to=place.archive)
    place.pipeline(ledger_url, "reader").run()
    place.pipeline(ledger_url, "reader", "**/*.mp3").run()
    fill(place, "a.mp4")
    mover.run()
    assert place.contents(place.inbox)
    age(ledger_url, WEEK)
    mover.run()
    assert not place.contents(place.inbox)


class InMarch(OnDay):
    def render(self, template, tick=None):
        return super().render(template.replace("{{", "2026-03-{{"), tick)


def test_a_dated_reader_holds_only_its_own_dates(place, ledger_url):
    host = InMarch(1)
    reading(ledger_url, Files(f"{place.inbox}/{{{{ ds }}}}/*.mp4")).steps(host).run(host.run)
    earlier, later = "2026-02-28/a1.mp4", "2026-03-02/a1.mp4"
    fill(place, earlier, later)
    assert place.pipeline(ledger_url, move_to=place.archive).run().done == 2
    assert (list(place.contents(place.archive)), list(place.contents(place.inbox))) == ([earlier], [later])


@pytest.mark.parametrize("way", ["a link to the folder", "a link to the file", "a list"])
def test_a_reader_is_known_under_another_name_of_the_file(way, place, ledger_url, tmp_path):
    key, alias = f"{place.inbox}/a.mp4", tmp_path / "alias"
    fill(place, "a.mp4")
    if way == "a link to the folder":
        alias.symlink_to(place.inbox)
    else:
        alias.mkdir()
        (alias / "other name.mp4").symlink_to(key)
    source = Items([key], once=True) if way == "a list" else Files(f"{alias}/*.mp4")
    reader = reading(ledger_url, source, lambda item: Path(item.key).read_text())
    mover = place.pipeline(ledger_url, move_to=place.archive)
    reader.discover()
    assert mover.run().done == 1
    assert reader.run().done == 1
    mover.run()
    assert list(place.contents(place.archive)) == ["a.mp4"]


def test_a_folder_that_was_not_mounted_is_tidied_when_it_is_back(place, ledger_url, tmp_path):
    fill(place, "disk/a.mp4")
    pipeline = place.pipeline(ledger_url, delete_after="7d")
    pipeline.run()
    age(ledger_url, WEEK)
    Path(place.inbox, "disk").rename(tmp_path / "away")
    assert pipeline.run().ok
    (tmp_path / "away").rename(f"{place.inbox}/disk")
    assert pipeline.run().done == 0
    assert place.contents(place.inbox) == {}


def test_every_file_of_a_folder_output_stays_until_it_is_handed_on(place, ledger_url, ledger, tmp_path):
    def split(item):
        for name in "xyz":
            (item.out / name).write_text(name)

    fill(place, "a.mp4")
    runner, parts = InTask(split, output=f"{tmp_path}/parts/{{stem}}/"), tmp_path / "parts/a"
    steps = Pipeline("split", source=Files(place.inbox), runner=runner, ledger=ledger_url).steps()
    run, consumers = Run("first", "dag"), {"finished": None, "load": ["finished"]}
    steps.discover(run)
    steps.see_through(steps.claim(run, consumers=consumers))
    steps.collect(run, consumers)
    later = reading(ledger_url, Files(f"{tmp_path}/parts/*/[xyz]", move_to=place.archive))
    assert later.run().done == 3
    assert [(parts / name).exists() for name in "xyz"] == [True] * 3
    (debt,) = ledger.read(results.debts, "split")
    ledger.write(results.record_hand_off, debt, HandOff.RECEIVED)
    later.run()
    assert len(place.contents(place.archive)) == 3
