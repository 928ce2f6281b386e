"""A companion serves the upload that it came with."""

import os
from datetime import timedelta

import pytest

from batchmap.core.driver import drive
from batchmap.host import own_run
from tests.support.ageing import age
from tests.support.places import Folders

pytestmark = pytest.mark.long

DAY, WEEK = timedelta(days=1, minutes=1), timedelta(days=7, minutes=1)


class Uploads(Folders):
    def __init__(self, root, url):
        super().__init__(root / "in", root / "old")
        self.url, self.read, self.meanwhile = url, [], []

    def upload(self, **contents):
        for ending, text in contents.items():
            self.put(f"{self.inbox}/a.{ending}", text.encode())

    def run(self, name="clips", **options):
        return self.pipeline(self.url, name, "*.mp4", self._handle, ready_when="{stem}.json", **options).run()

    def _handle(self, item):
        self.read.append((item.path.read_text(), item.companions[0].read_text()))
        while self.meanwhile:
            self.meanwhile.pop()()


@pytest.fixture
def place(tmp_path, ledger_url):
    return Uploads(tmp_path, ledger_url)


def test_a_file_that_is_overwritten_before_its_move_runs_again(place):
    place.upload(mp4="one", json="notes")
    pipeline = place.pipeline(
        place.url, "clips", "*.mp4", place._handle, ready_when="{stem}.json", move_to=place.archive
    )
    steps, run = pipeline.steps(), own_run()
    steps.discover(run)
    drive([steps.driver(batch.id) for batch in steps.claim(run)])
    place.upload(mp4="the second")
    steps.tidy(run)
    assert pipeline.run().done == 1
    assert place.read == [("one", "notes"), ("the second", "notes")]
    age(place.url, DAY)
    pipeline.run()
    assert place.contents(place.archive) == {"a.mp4": b"the second"}


@pytest.mark.parametrize("tidies", [False, True])
def test_a_file_that_came_before_its_companion_runs_again_with_it(tidies, place):
    place.upload(mp4="one", json="for one")
    place.run()
    options = {"move_to": place.archive} if tidies else {}
    place.upload(mp4="the second")
    place.run(**options)
    place.upload(json="for the second")
    assert place.run(**options).done == 1
    assert place.read[-1] == ("the second", "for the second")
    place.upload(json="for a third, ahead of it")
    assert place.run(**options).done == 0


def test_a_companion_that_arrives_while_the_job_runs_is_not_missed(place):
    place.upload(mp4="one", json="for one")
    place.run()
    place.upload(mp4="the second")
    place.meanwhile = [lambda: place.run(), lambda: place.upload(json="for the second")]
    place.run()
    place.run()
    assert place.read[1:] == [("the second", "for one"), ("the second", "for the second")]


def test_only_the_version_that_was_used_is_spent(place):
    place.upload(mp4="one", json="for one")
    place.run(delete_after="7d")
    place.upload(json="for the second")
    age(place.url, WEEK)
    assert place.run(delete_after="7d").done == 0
    assert list(place.contents(place.inbox)) == ["a.json"]
    place.upload(mp4="the second")
    assert place.run(delete_after="7d").done == 1


def test_a_companion_is_spent_for_every_pipeline_that_used_it(place):
    place.upload(mp4="one", json="for one")
    place.run("other")
    place.run(move_to=place.archive)
    place.upload(mp4="the second")
    assert place.run("other").done == 0
    place.upload(json="for the second")
    assert place.run("other").done == 1


@pytest.mark.parametrize("earlier", ["imported", "still waiting", "done with no companion", "corrected"])
def test_a_companion_that_no_job_was_given_goes_with_the_upload_nearer_in_time(earlier, place, ledger):
    def long_ago(**contents):
        place.upload(**contents)
        for ending, text in contents.items():
            os.utime(f"{place.inbox}/a.{ending}", (1e9 + len(text),) * 2)

    long_ago(mp4="one", json="for one")
    if earlier == "done with no companion":
        place.pipeline(place.url, "clips", "*.mp4").run()
    elif earlier == "corrected":
        place.run()
        long_ago(json="for one, corrected")
    else:
        place.pipeline(place.url, "clips", "*.mp4", ready_when="{stem}.json").discover()
    if earlier == "imported":
        ledger.import_done("clips", [f"{place.inbox}/a.mp4"], actor="me")
    place.upload(mp4="the second")
    place.run()
    place.upload(json="for the second")
    place.run()
    assert place.read[-1] == ("the second", "for the second")
