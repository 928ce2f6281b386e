"""Uploads go through a job into a table, while a release is shipped and rolled back and runs are disturbed.

It prints how long a new upload takes to start during the redo. Run it with `-s` to see that.
"""

import os
import subprocess
import sys
import time
from contextlib import closing
from urllib.parse import quote

import psycopg2
import pytest

from batchmap import Ledger
from batchmap.testing import FakeCloudRun, FakeGcs, FakePubSub
from deployment import Deployment, Worker
from deployment.waiting import wait_until
from tests.deployment.conftest import SETTINGS
from tests.deployment.scene import PATIENCE, query

pytestmark = [pytest.mark.service, pytest.mark.slow, pytest.mark.timeout(1200)]

SUBSCRIPTION, TOPIC = "projects/test-project/subscriptions/in", "projects/test-project/topics/in"
STAGES = ("embed", "load")
OLD = [f"old-{number:02}" for number in range(12)]

# Both stages note when they reach a file, and wait there while the test holds it.
GATE = """
import os, time
from pathlib import Path

def gate(stage, model, key):
    name, gates = f"{stage} {model} {Path(key).stem}", Path(os.environ["GATES"])
    (gates / f"reached {name}").write_text(os.environ.get("CLOUD_RUN_EXECUTION", ""))
    while (gates / f"hold {name}").exists():
        time.sleep(0.2)
"""
JOB = f"""{GATE}
from batchmap import worker

def embed(item):
    gate("embed", os.environ["MODEL"], item.key)
    return {{"model": os.environ["MODEL"], "text": item.path.read_text()}}

worker.run(embed)
"""
DAG_FILE = f"""{GATE}
from airflow.providers.common.compat.sdk import DAG, Variable

from batchmap import CloudRun, Files, InTask, Pipeline, PubSub, Results, tasks

def upsert(items):
    import psycopg2

    for item in items:
        gate("load", item.result["model"], item.key)
    with psycopg2.connect(Variable.get("warehouse")) as connection, connection.cursor() as cursor:
        cursor.executemany(
            "insert into vectors values (%(key)s, %(model)s, %(text)s) "
            "on conflict (key) do update set model = excluded.model, text = excluded.text",
            [item.result | {{"key": item.key}} for item in items],
        )

embed = Pipeline(
    "embed",
    source=Files("gs://uploads/*.txt", events=PubSub({SUBSCRIPTION!r})),
    runner=CloudRun("embed", region="us-central1", staging="gs://work/staging", poll_interval=1),
    max_jobs_limit=3,
    retry_delay=0,
)
load = Pipeline("load", source=Results(embed), runner=InTask(upsert, batch=True), max_jobs_limit=2, retry_delay=0)

for pipeline in (embed, load):
    with DAG(pipeline.name, schedule=None, default_args={{"retries": 2, "retry_delay": 0}}):
        tasks.process(pipeline)
        tasks.waker(pipeline)
"""


class Team:
    """What the people who own the two pipelines can see and do."""

    def __init__(self, airflow, gcs, cloud_run, gates, warehouse):
        self.airflow, self.gcs, self.cloud_run = airflow, gcs, cloud_run
        self.gates, self.warehouse = gates, warehouse
        self.began = time.time()

    def say(self, text):
        print(f"{time.time() - self.began:4.0f} s, load {os.getloadavg()[0]:4.1f}: {text}", flush=True)

    def until(self, condition):
        def complaint():
            runs = [(name, run["dag_run_id"], run["state"]) for name in STAGES for run in self.runs(name)]
            return f"{runs}\n{self.table()}\n{self.rows('embed')}\n{self.rows('load')}"

        return wait_until(condition, PATIENCE, complaint)

    def ship(self, model):
        self.cloud_run.add_job("embed", [sys.executable, "-c", JOB], env={"MODEL": model}, max_retries=0)

    def upload(self, name):
        self.gcs.put(f"gs://uploads/{name}.txt", name)

    def batchmap(self, *words):
        self.say(f"batchmap {' '.join(words)}")
        env = os.environ | {"BATCHMAP_LEDGER": self.airflow.ledger_url}
        subprocess.run([sys.executable, "-m", "batchmap", *words, "--yes"], env=env, check=True)

    def hold(self, stage, model, names):
        for name in names:
            (self.gates / f"hold {stage} {model} {name}").touch()

    def let_go(self, stage, model, names=OLD):
        for name in names:
            (self.gates / f"hold {stage} {model} {name}").unlink(missing_ok=True)

    def reached(self, stage, model):
        return sorted(path.name.split()[-1] for path in self.gates.glob(f"reached {stage} {model} *"))

    def execution_of(self, model, name):
        note = self.gates / f"reached embed {model} {name}"
        short_name = self.until(lambda: note.exists() and note.read_text())
        return next(each for each in self.cloud_run.executions if each.short_name == short_name)

    def runs(self, name, states=("queued", "running")):
        return [run for run in self.airflow.runs(name) if run["state"] in states]

    def mark_failed(self, name):
        run_id = self.until(lambda: self.runs(name, ["running"]))[0]["dag_run_id"]
        self.airflow.request("PATCH", f"/dags/{name}/dagRuns/{quote(run_id)}", json={"state": "failed"})
        self.say(f"marked {run_id} of {name} failed")
        return run_id

    def rows(self, name):
        with Ledger(self.airflow.ledger_url) as ledger:
            return {row.key.rpartition("/")[2].removesuffix(".txt"): row for row in ledger.export(name)}

    def table(self):
        rows = query(self.warehouse, "select * from vectors")
        return {row.key: {"model": row.model, "text": row.text} for row in rows}

    def models(self):
        return {row["text"]: row["model"] for row in self.table().values()}

    def time_an_upload(self, name):
        uploaded = time.time()
        self.upload(name)
        launched = self.execution_of("v2", name).created_at
        self.until(lambda: name in self.models())
        embedded = self.rows("embed")[name].updated_at.timestamp()
        loading = (self.gates / f"reached load v2 {name}").stat().st_mtime
        self.say(
            f"{name} started after {launched - uploaded:.1f} s in embed, {loading - embedded:.1f} s in load"
        )


@pytest.fixture
def team(tmp_path):
    (dags := tmp_path / "dags").mkdir()
    (gates := tmp_path / "gates").mkdir()
    (dags / "vectors.py").write_text(DAG_FILE)
    with (
        FakeGcs() as gcs,
        FakePubSub(time_scale=0.1) as pubsub,
        FakeCloudRun(env=gcs.env | {"GATES": str(gates)}, grace_period=1) as cloud_run,
    ):
        gcs.create_bucket("work")
        pubsub.create_subscription(SUBSCRIPTION, TOPIC)
        gcs.notify("gs://uploads/", pubsub, TOPIC)
        env = gcs.env | pubsub.env | cloud_run.env | SETTINGS | {"GATES": str(gates)}
        with Deployment(dags, env, {"worker": Worker(concurrency=5)}, path=tmp_path / "home") as airflow:
            warehouse = airflow.postgres.create_database("warehouse")
            airflow.set_variable("warehouse", warehouse)
            with (
                closing(psycopg2.connect(warehouse)) as connection,
                connection,
                connection.cursor() as cursor,
            ):
                cursor.execute("create table vectors (key text primary key, model text, text text)")
            yield Team(airflow, gcs, cloud_run, gates, warehouse)


def test_the_table_ends_equal_to_the_ledger_after_a_release_is_rolled_back_halfway(team):
    airflow = team.airflow
    airflow.set_variable("FILES_PER_JOB", len(OLD))
    team.ship("v1")
    team.hold("embed", "v1", OLD[6:7])
    for name in OLD:
        team.upload(name)
    for name in STAGES:
        airflow.wait_for_dag(name, PATIENCE)
        airflow.unpause(name)
    team.cloud_run.kill(team.execution_of("v1", OLD[6]))
    team.let_go("embed", "v1")
    team.until(lambda: team.models() == dict.fromkeys(OLD, "v1"))
    team.say("v1 is loaded")
    (v1,) = {row.release for row in team.rows("embed").values()}

    # The redo gets through two jobs. Then it holds every slot that it may, in both stages.
    airflow.set_variable("FILES_PER_JOB", 2)
    team.ship("v2")
    team.hold("embed", "v2", OLD[4:])
    team.hold("load", "v2", OLD)
    team.batchmap("requeue", "embed", "--release", v1, "--priority", "low")
    team.until(lambda: len(team.reached("embed", "v2")) == 6 and team.reached("load", "v2"))
    redoing = [run["dag_run_id"] for name in STAGES for run in team.runs(name)]
    team.time_an_upload("new-1")
    assert (len(team.cloud_run.live), len(team.reached("load", "v2"))) == (2, 2)
    v2 = team.rows("embed")["new-1"].release

    # A task that was only queued for the lost worker would keep its run open for ten minutes.
    team.until(lambda: all(run["dag_run_id"] in redoing for name in STAGES for run in team.runs(name)))
    airflow.kill("worker")
    team.say("killed the worker, with a load at work")
    airflow.start("worker")
    failed = team.mark_failed("embed")
    team.time_an_upload("new-2")

    team.ship("v1")
    team.batchmap("requeue", "embed", "--release", v1, "--undo")
    untouched = [name for name, row in team.rows("embed").items() if (row.state, row.release) == ("done", v1)]
    assert len(untouched) >= 2
    team.let_go("embed", "v2")
    airflow.clear("embed", failed)
    team.until(lambda: all(row.state == "done" for row in team.rows("embed").values()))
    airflow.set_variable("FILES_PER_JOB", len(OLD))
    team.batchmap("requeue", "embed", "--release", v2)
    # What it was loading is v2's, and must not land on top of what follows.
    failed = team.mark_failed("load")
    team.upload("new-3")
    team.let_go("load", "v2")
    airflow.clear("load", failed)

    def is_quiet():
        states = {row.state for name in STAGES for row in team.rows(name).values()}
        return states == {"done"} and not team.runs("embed") + team.runs("load")

    expected = dict.fromkeys([*OLD, "new-1", "new-2", "new-3"], "v1")
    team.until(lambda: team.models() == expected and is_quiet())
    team.say("rolled back")
    rows = team.rows("embed")
    assert team.table() == {row.key: row.result for row in rows.values()}
    assert {rows[name].release for name in untouched} == {v1}
    assert v2 not in {row.release for row in rows.values()}
    assert team.cloud_run.peak_live <= 3
