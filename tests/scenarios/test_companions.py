"""A file waits for the companions that `ready_when=` names, at no cost, and its job can read them."""

import json
import os
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from sqlalchemy import event
from sqlalchemy.engine import Engine

from batchmap import Files, InTask, Ledger, Pipeline
from batchmap.cli import main
from batchmap.core.driver import drive
from batchmap.core.plan import plan_run
from batchmap.host import Host
from batchmap.model import Run
from batchmap.selection import Selection
from tests.sources.test_files import Bucket, Folder, place  # noqa: F401
from tests.support.days import OnDay
from tests.web.pages import CLIPS, Pages

pytestmark = pytest.mark.long

SIDECAR = "{stem}.json"


class Clips:
    """A pipeline whose source can be edited between runs, and what its handler read."""

    def __init__(self, place, ledger_url):  # noqa: F811
        self.place, self.ledger_url, self.ledger = place, ledger_url, Ledger(ledger_url)
        self.read, self.before_work = [], lambda: None
        self.edit()

    def edit(self, glob="**/*.mp4", ready_when=SIDECAR, limits=None, **options):
        source = Files(self.place.root + glob, ready_when=ready_when, **options)
        options = {"ledger": self.ledger_url, "retry_delay": 0, **(limits or {})}
        self.pipeline = Pipeline("clips", source=source, runner=InTask(self.handle), **options)

    def handle(self, item):
        self.before_work()
        assert all(each.parent == item.path.parent for each in item.companions)
        name = item.key.removeprefix(self.place.root)
        self.read.append((name, *(each.read_text() for each in item.companions)))

    def put(self, *names):
        for name in names:
            self.place.put(name, name.encode())

    def run(self, host=None):
        """The files that a green run did, each with the text of its companions."""
        self.read = []
        self.report = self.pipeline.steps(host).run(host.run) if host else self.pipeline.run()
        assert self.report.ok, self.report
        return sorted(self.read)

    def why(self, name):
        return self.ledger.why("clips", self.place.root + name).verdict()

    def counts(self):
        return {state: number for state, number in self.ledger.counts("clips").items() if number}


@pytest.fixture
def clips(tmp_path, ledger_url):
    clips = Clips(Folder(tmp_path), ledger_url)
    with clips.ledger:
        yield clips


@pytest.fixture
def anywhere(place, tmp_path):  # noqa: F811
    clips = Clips(place, f"sqlite:///{tmp_path}/ledger.db")
    with clips.ledger:
        yield clips


def test_a_file_runs_once_all_its_companions_are_there_whichever_comes_first(anywhere):
    clips, odd = anywhere, "d/[x] {name}*.v2"
    clips.edit(ready_when=[SIDECAR, "_SUCCESS"], exclude=["_*", "*.json"])
    clips.put("a.mp4", "b.json", f"{odd}.mp4", f"{odd}.json", "_SUCCESS")
    assert clips.run() == []
    clips.put("b.mp4", "d/_SUCCESS")
    assert clips.run() == [("b.mp4", "b.json", "_SUCCESS"), (f"{odd}.mp4", f"{odd}.json", "d/_SUCCESS")]
    clips.put("a.json")
    assert clips.run() == [("a.mp4", "a.json", "_SUCCESS")]
    assert clips.report.new == 1


@pytest.mark.parametrize("glob", ["part-*", "part-1.csv", "{part-1,zzz}.*"])
def test_companions_are_found_outside_the_patterns_prefix(anywhere, glob):
    anywhere.edit(glob, ["_SUCCESS", "{stem}.ok", ".{name}.crc"])
    anywhere.put("part-1.csv", "_SUCCESS", "part-1.ok", ".part-1.csv.crc")
    assert anywhere.run() == [("part-1.csv", "_SUCCESS", "part-1.ok", ".part-1.csv.crc")]


def test_a_companion_deleted_after_the_claim_puts_its_file_back_to_wait(anywhere):
    clips, run = anywhere, Run("one")
    clips.put("a.mp4", "a.json", "b.mp4", "b.json")
    steps = clips.pipeline.steps(Host(run))
    steps.discover(run)
    (batch,) = steps.claim(run)
    clips.place.delete("a.json")
    clips.place.put("b.json", b"newer")
    drive([steps.driver(batch.id)])
    assert clips.read == [("b.mp4", "newer")]
    assert steps.report(run).ok
    assert "a.json" in clips.why("a.mp4")
    clips.put("a.json")
    assert clips.run() == [("a.mp4", "a.json")]


def test_a_companion_deleted_under_the_job_costs_no_attempt(clips):
    clips.put("a.mp4", "a.json")
    clips.before_work = lambda: clips.place.delete("a.json")
    assert clips.run() == []
    clips.before_work = lambda: None
    assert clips.run() == []
    assert "a.json" in clips.why("a.mp4")
    clips.put("a.json")
    assert clips.run() == [("a.mp4", "a.json")]
    assert clips.ledger.items("clips").items[0].attempts == 0


def test_waiting_is_told_everywhere_and_is_no_backlog(clips):
    clips.edit(ready_when=[SIDECAR, "{stem}.srt"], limits={"files_per_job": 1, "max_jobs_limit": 1})
    clips.put("a.mp4", "a.JSON", "b.mp4", "b.json")
    for _ in range(4):
        assert clips.run() == []
    root, status = clips.place.root, clips.ledger.status("clips")
    told = f"Waiting for companions: 2 files. {root}a.mp4 waits for a.json. The state unready selects them."
    assert status.warnings() == clips.report.notes == [told]
    assert plan_run(clips.pipeline, Host(), Run("plan")).unready == told
    assert (status.counts["pending"], status.awaiting_companions, status.backlog_files) == (2, 2, 0)
    assert status.oldest_waiting_seconds is None
    assert f"for {root}a.json and {root}a.srt, which" in clips.why("a.mp4")
    assert f"{root}a.JSON is there, but differs in letter case" in clips.why("a.mp4")
    assert f"for {root}b.srt, which" in clips.why("b.mp4")
    assert "named like a companion" in clips.ledger.why("clips", "b.json").verdict()
    pages = Pages.local(clips.ledger_url)
    assert told in pages.get(CLIPS).text
    assert f"for {root}b.srt" in pages.get(f"{CLIPS}/file", key="b.mp4").text
    assert "Waits for b.srt." in pages.get(f"{CLIPS}/files").text
    assert (
        "Waits for b.srt." in CliRunner().invoke(main, ["ls", "clips", "--ledger", clips.ledger_url]).output
    )

    clips.put("c.mp4", "c.json", "c.srt", "b.srt")
    assert sum(len(batch.items) for batch in plan_run(clips.pipeline, Host(), Run("plan")).batches) == 1
    clips.pipeline.steps().discover(None)
    assert "number 2 in the queue" in clips.why("c.mp4")


def test_companions_that_the_pattern_matches_are_not_items(clips):
    clips.edit("**/*", [SIDECAR, "_SUCCESS"])
    clips.put("_SUCCESS", "a.json", "lonely.json")
    assert clips.run() == []
    assert clips.report.notes == []
    clips.put("a.mp4", "b.JSON", "b.json")
    assert [name for name, *_ in clips.run()] == ["a.mp4", "b.JSON"]
    assert clips.counts() == {"done": 2}


def test_a_listing_notices_what_was_deleted(clips):
    clips.put("orphan.mp4", "a.mp4", "a.json", "b.mp4", "b.json")
    clips.pipeline.steps().discover(None)
    clips.place.delete("orphan.mp4")
    clips.place.delete("a.json")
    clips.pipeline.steps().discover(None)
    assert clips.counts() == {"pending": 2, "gone": 1}
    assert clips.ledger.status("clips").backlog_files == 1
    clips.put("orphan.mp4", "orphan.json")
    assert [name for name, _ in clips.run()] == ["b.mp4", "orphan.mp4"]


def test_deleting_many_companions_costs_no_statement_for_each(clips):
    clips.put(*(f"{number} é.{ending}" for number in range(100) for ending in ("mp4", "json")))
    clips.pipeline.steps().discover(None)
    for number in range(1, 100):
        clips.place.delete(f"{number} é.json")
    statements = []

    def note(conn, cursor, statement, *_):
        statements.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        clips.pipeline.steps().discover(None)
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    status = clips.ledger.status("clips")
    assert (status.awaiting_companions, status.backlog_files) == (99, 1)
    assert len(statements) < 99


def test_a_companion_must_be_as_old_as_min_age_too(clips):
    clips.edit(min_age="1h")
    clips.put("a.mp4", "a.json")
    for name, done in (("a.mp4", []), ("a.json", [("a.mp4", "a.json")])):
        os.utime(clips.place.root + name, (time.time() - 7200,) * 2)
        assert clips.run() == done


def test_ready_when_may_be_added_changed_and_removed(clips):
    clips.edit(ready_when=None)
    clips.put("old.mp4")
    assert clips.run() == [("old.mp4",)]
    clips.put("a.mp4", "a.json", "b.mp4", "b.xml", "c.mp4")
    clips.pipeline.steps().discover(None)
    clips.edit()
    assert clips.run() == [("a.mp4", "a.json")]
    clips.edit(ready_when="{stem}.xml")
    assert clips.run() == [("b.mp4", "b.xml")]
    assert "c.xml" in clips.why("c.mp4")
    clips.edit(ready_when=None)
    assert clips.run() == [("c.mp4",)]
    assert clips.report.notes == []


def test_ready_when_added_after_the_claim_holds_the_launch(clips):
    run = Run("one")
    clips.edit(ready_when=None)
    clips.put("a.mp4")
    clips.pipeline.steps().discover(run)
    (batch,) = clips.pipeline.steps().claim(run)
    clips.edit()
    drive([clips.pipeline.steps().driver(batch.id)])
    assert clips.read == []
    clips.put("a.json")
    assert clips.run() == [("a.mp4", "a.json")]


def test_an_overwritten_file_runs_again_if_its_companion_is_there(clips):
    clips.put("a.mp4", "a.json", "b.mp4", "b.json")
    clips.run()
    clips.place.put("a.json", b"newer")
    assert clips.run() == []
    clips.place.delete("b.json")
    for name in ("a.mp4", "b.mp4"):
        clips.place.put(name, b"another take")
    assert clips.run() == [("a.mp4", "newer")]
    clips.put("b.json")
    assert clips.run() == [("b.mp4", "b.json")]


def test_a_skipped_file_stays_skipped_and_a_requeued_one_waits(clips):
    clips.put("a.mp4", "b.mp4")
    clips.run()
    assert clips.ledger.skip("clips", Selection(), actor="ann").changed == {"pending": 2}
    clips.put("a.json")
    assert clips.run() == clips.report.notes == []
    clips.ledger.requeue("clips", Selection(), actor="ann")
    assert "b.json" in clips.why("b.mp4")
    assert clips.run() == [("a.mp4", "a.json")]


def test_an_earlier_day_is_listed_in_every_run_while_its_file_waits(clips):
    clips.edit("{{ ds }}/*.mp4", "_SUCCESS")
    clips.put("01/a.mp4", "02/b.mp4")
    for day in (1, 2, 20):
        assert clips.run(OnDay(day)) == []
    clips.put("01/_SUCCESS")
    clips.place.delete("02/b.mp4")
    assert clips.run(OnDay(21)) == [("01/a.mp4", "01/_SUCCESS")]
    assert clips.counts() == {"done": 1, "gone": 1}


def test_waiting_files_cost_no_requests_across_pages_and_ranges(gcs, tmp_path):
    clips = Clips(Bucket(gcs, "gs"), f"sqlite:///{tmp_path}/ledger.db")
    # The first name shifts the pairs, so that pages end between a companion and its file.
    names = ["0.txt", *(f"{n:04}.{kind}" for n in range(1500) for kind in ("json", "mp4"))]
    gcs.put_many((clips.place.root + name, 1) for name in [*names, *(f"w{n}.mp4" for n in range(500))])
    for _ in range(2):
        clips.pipeline.steps().discover(None)
        with clips.ledger:
            status = clips.ledger.status("clips")
        assert (status.backlog_files, status.awaiting_companions) == (1500, 500)
    assert {request.operation for request in gcs.requests} == {"list"}


def test_the_command_line_drains_what_is_ready_and_stops(tmp_path):
    folder = Folder(tmp_path)
    for name in ("a.mp4", "a.json", "b.mp4"):
        folder.put(name, name.encode())
    options = ["--ready-when", SIDECAR, "--drain", "--json", "--ledger", f"sqlite:///{tmp_path}/ledger.db"]
    command = ["cp", "{companion}", f"{tmp_path}/{{name}}.copy"]
    result = CliRunner().invoke(main, ["run", "clips", f"{folder.root}*", *options, "--", *command])
    assert result.exit_code == 0, result.output
    (run,) = json.loads(result.stdout)["runs"]
    assert "b.mp4 waits for b.json" in run["text"]
    assert Path(tmp_path, "a.mp4.copy").read_text() == "a.json"


def test_a_bare_ending_is_a_whole_name_and_a_wait_for_one_says_so(clips):
    clips.edit(ready_when=".done")
    clips.put("a.mp4", "a.done", "sub/b.mp4", "sub/.done")
    assert clips.run() == [("sub/b.mp4", "sub/.done")]
    for told in (str(clips.report), clips.why("a.mp4")):
        assert "write '{stem}.done' or '{name}.done'" in told
