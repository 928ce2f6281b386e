"""Each result reaches the tasks after `finished`, no old one follows a newer, and their files wait for them."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from batchmap import Files, InTask, Ledger, Pipeline

pytestmark = pytest.mark.long

DAG = Path(__file__).with_name("dags") / "consumers.py"


class Stage:
    def __init__(self, airflow, root):
        self.airflow, self.root = airflow, root
        self.url = f"sqlite:///{root}/ledger.db"
        (root / "in").mkdir()
        (root / "table").touch()

    def write(self, **texts):
        for name, text in texts.items():
            (self.root / "in" / name).write_text(text)

    def run(self, shape="", **options):
        env = {"ROOT": str(self.root), "BATCHMAP_LEDGER": self.url, "SHAPE": shape}
        return self.airflow.run(DAG, env=env, **options)

    def loaded(self):
        """Since the last call."""
        table = self.root / "table"
        rows = sorted(tuple(json.loads(line)) for line in table.read_text().splitlines())
        table.write_text("")
        return rows

    def files(self, folder):
        return sorted(path.name for path in (self.root / folder).glob("*"))

    def findings(self, name="clips"):
        with Ledger(self.url) as ledger:
            return " ".join(each.text() for each in ledger.status(name).health)


@pytest.fixture
def stage(airflow, tmp_path):
    return Stage(airflow, tmp_path)


def test_results_that_a_run_never_loaded_go_to_the_next_run_and_are_announced(stage):
    stage.write(a="one", b="one")
    assert stage.run("announce gate stopped").state_of("load") == "upstream_failed"
    second = stage.run("announce gate")
    assert (second.ok, stage.loaded()) == (True, [("a", "one"), ("b", "one")])
    assert second.state_of("clips.announce") == "success"
    third = stage.run("announce gate")
    assert (third.state_of("clips.announce"), stage.loaded(), stage.findings()) == ("skipped", [], "")


def test_a_task_that_also_takes_another_pipelines_list_is_a_consumer(stage):
    stage.write(a="one")
    assert stage.run("joined gate stopped").state_of("join") == "upstream_failed"
    assert stage.run("joined gate").xcom("join") == ["a"]


def test_the_results_of_a_deleted_run_go_to_the_next(stage):
    stage.write(a="one")
    date = datetime(2026, 2, 3, tzinfo=UTC)
    assert not stage.run("broken", logical_date=date).ok
    assert stage.run(logical_date=date).ok  # This replaces the first.
    assert stage.loaded() == [("a", "one")]


def test_clearing_a_red_runs_batch_does_not_load_old_results_over_new_ones(stage):
    stage.write(bad="fail", **{f"f{number}": "old" for number in range(24)})
    red = stage.run()
    assert (red.ok, len(stage.loaded())) == (False, 24)
    stage.write(bad="new", **{f"f{number}": "new!" for number in range(24)})
    assert stage.run().ok
    assert [result for _, result in stage.loaded()] == ["new"] * 25
    failed = [
        (each.task_id, each.map_index) for each in red.instances("clips.run_batch") if each.state == "failed"
    ]
    assert stage.airflow.clear(red, failed).state_of("load") == "success"
    assert stage.loaded() == []


@pytest.mark.parametrize(
    ("shape", "task"),
    [("", "load"), ("mapped", "load_one"), ("mapped large", "load_one"), ("grouped", "group.load_one")],
)
def test_a_consumer_that_is_cleared_alone_gets_only_what_is_still_the_latest(stage, shape, task):
    stage.write(a="old", b="old", c="old")
    first = stage.run(f"{shape} broken")
    stage.write(a="new!")
    assert stage.run(shape).ok
    assert stage.loaded() == [("a", "new")]
    cleared = stage.airflow.clear(first, task, env={"SHAPE": shape})
    assert (cleared.ok, stage.loaded()) == (True, [("b", "old"), ("c", "old")])
    if shape:
        assert [each.xcoms.get("return_value") for each in cleared.instances(task)] == [None, "b", "c"]
        assert cleared.states(task) == ["skipped", "success", "success"]


def test_what_a_clear_finishes_without_its_consumer_goes_to_the_next_run(stage):
    stage.write(a="one", b="one")
    red = stage.run("announce down")
    assert stage.loaded() == [("a", "one")]
    tasks = ["clips.run_batch", "clips.announce", "clips.report", "finished"]
    stage.airflow.clear(red, tasks, downstream=False, env={"SHAPE": "announce"})
    assert stage.run("announce").ok
    assert stage.loaded() == [("b", "one")]


@pytest.mark.parametrize(
    ("shape", "cleared"),
    [("mapped", "finished"), ("always", "finished"), ("", "clips.create_batches")],
)
def test_a_clear_without_the_consumer_takes_over_no_other_runs_results(stage, shape, cleared):
    empty = stage.run(shape)
    stage.write(a="one")
    runner = InTask(lambda item: item.path.read_text())
    assert Pipeline("clips", source=Files(stage.root / "in"), runner=runner, ledger=stage.url).run().ok
    stage.airflow.clear(empty, cleared, downstream=False, env={"SHAPE": shape})
    assert stage.run(shape).ok
    assert stage.loaded() == [("a", "one")]


@pytest.mark.parametrize("owner", ["clips", "second"])
def test_files_stay_until_a_failed_consumer_has_been_cleared(stage, owner):
    shape = f"tidies {owner}"
    assert stage.run(shape).ok  # The ledger now knows every pipeline.
    stage.write(a="one")
    first = stage.run(f"{shape} broken")
    assert first.state_of("load") == "failed"
    assert stage.run(shape).ok
    findings = stage.findings(owner)
    cleared = stage.airflow.clear(first, "load", env={"SHAPE": shape})
    assert cleared.ok, cleared.log
    assert stage.loaded() == [("a", "one")]
    assert first.run_id in findings
    assert stage.run(shape).ok
    assert (stage.files("in"), stage.files("old"), stage.findings(owner)) == ([], ["a"], "")


def test_a_later_pipeline_of_the_dag_gets_the_files_that_the_first_tidies(stage):
    stage.write(a="one", b="one", c="one")
    assert stage.run("tidies second plain").ok
    with Ledger(stage.url) as ledger:
        assert ledger.counts("second")["done"] == 3
    assert stage.run("tidies second plain").ok
    assert (stage.files("in"), stage.files("old")) == ([], ["a", "b", "c"])


def test_branches_and_notifications_in_a_red_run_do_not_have_its_results_loaded_again(stage):
    stage.write(a="one", bad="fail")
    red = stage.run("branches")
    states = [red.state_of(task) for task in ("other", "after_never", "on_failure", "on_success")]
    assert (red.ok, states) == (False, ["skipped"] * 3 + ["upstream_failed"])
    assert stage.loaded() == [("a", "one")]
    stage.run("branches")
    assert stage.loaded() == []


def test_a_dag_that_gains_a_consumer_does_not_hand_on_its_history(stage):
    stage.write(a="one")
    assert stage.run("plain").ok
    stage.write(b="one")
    assert stage.run().ok
    assert stage.loaded() == [("b", "one")]


def test_announcing_does_not_put_tidying_off(stage):
    stage.write(a="one")
    assert stage.run("plain announce tidies").ok
    assert stage.files("old") == ["a"]


def test_a_run_from_before_debts_were_recorded_is_handed_on(stage):
    stage.write(a="one")
    assert stage.run("unreached stopped").state_of("finished") == "upstream_failed"
    with closing(sqlite3.connect(stage.root / "ledger.db")) as ledger, ledger:
        ledger.execute("UPDATE batchmap_runs SET hand_off = NULL, consumers = NULL")
    assert stage.run().ok
    assert stage.loaded() == [("a", "one")]
