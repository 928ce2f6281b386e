"""Runs that the scheduler or a person ends before their results are loaded."""

from typing import NamedTuple
from urllib.parse import quote

import pytest

from batchmap import Ledger
from deployment import Worker
from tests.deployment.scene import PATIENCE, query, side_by_side

pytestmark = [pytest.mark.service, pytest.mark.slow, pytest.mark.timeout(900)]

DAG_FILE = """
import datetime
import time
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, task

from batchmap import Files, InTask, Pipeline, tasks

pipeline = Pipeline({name!r}, source=Files({folder!r}), runner=InTask(lambda item: 1), files_per_job=10)


@task(retries=1, retry_delay=datetime.timedelta(hours=1))
def gate(dag_run=None):
    assert dag_run.conf.get("stall") != "gate"


@task(max_active_tis_per_dagrun=1)
def load(done, dag_run=None):
    if dag_run.conf.get("stall") == "load":
        Path({loading!r}).touch()
        time.sleep(900)
    with Path({table!r}).open("a") as table:
        for each in done if isinstance(done, list) else [done]:
            print(each.key, file=table)


with DAG({name!r}, schedule=None, dagrun_timeout=datetime.timedelta(hours=1)):
    done = tasks.finished(pipeline)(tasks.process(pipeline) >> gate())
    load.expand(done=done) if {mapped} else load(done)
"""


@pytest.fixture(scope="module")
def cluster_options():
    return {"workers": {"worker": Worker(concurrency=4)}}


class Played(NamedTuple):
    run_id: str
    keys: list[str]
    loaded: list[str]
    findings: list[str]


def time_out(scene, run):
    """The run is made older than its timeout, which the scheduler then notices."""
    query(
        scene.airflow.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"],
        f"update dag_run set start_date = start_date - interval '2 hours' where dag_id = '{run[0]}' returning id",
    )


def mark_failed(scene, run):
    scene.airflow.request("PATCH", f"/dags/{run[0]}/dagRuns/{quote(run[1])}", json={"state": "failed"})


def play(scene, files, stall, stop):
    """A run that is stopped at the task `stall`, and the run after it."""
    keys, table = scene.add(files), scene.root / "table"
    table.touch()
    loading = scene.root / "loading"
    options = {"table": str(table), "loading": str(loading), "mapped": stall == "load"}
    draft = scene.root / "dag.py"
    draft.write_text(DAG_FILE.format(name=scene.name, folder=str(scene.folder), **options))
    draft.rename(scene.airflow.dags_folder / f"{scene.name}.py")
    run = scene.trigger({"stall": stall})
    if stall == "load":
        # "running" is too early: a starting task of Airflow 2 saves its copy of the run, which would undo the stop.
        scene.until(loading.exists)
    else:
        scene.airflow.wait_for_task(*run, stall, "up_for_retry", timeout=PATIENCE)
    stop(scene, run)
    assert (scene.result(run), scene.counts(), table.read_text()) == ("failed", {"done": files}, "")
    assert scene.result(scene.trigger()) == "success"
    with Ledger(scene.ledger_url) as ledger:
        findings = [each.text() for each in ledger.status(scene.name).health]
    return Played(run[1], keys, sorted(table.read_text().splitlines()), findings)


CASES = {
    "timed_out": (play, 10, "gate", time_out),
    "marked_failed": (play, 10, "gate", mark_failed),
    "timed_out_while_loading": (play, 2, "load", time_out),
    "marked_failed_while_loading": (play, 2, "load", mark_failed),
}


@pytest.fixture(scope="module")
def played(new_scene):
    return side_by_side(new_scene, CASES)


@pytest.mark.parametrize("case", ["timed_out", "marked_failed", "timed_out_while_loading"])
def test_the_next_run_hands_on_what_a_stopped_run_finished(played, case):
    result = played[case].result()
    assert (result.loaded, result.findings) == (result.keys, [])


def test_a_run_that_is_marked_failed_while_it_loads_is_named_by_the_health_check(played):
    """Airflow then fails every instance of the task, as if it had failed by itself."""
    result = played["marked_failed_while_loading"].result()
    (finding,) = result.findings
    assert result.run_id in finding and "2 files" in finding
