"""`doctor` and `import` where they meet Airflow: the command, and the admin DAG."""

import json
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

from batchmap.testing.airflow import isolated_environment

pytestmark = pytest.mark.long

TESTS = Path(__file__).parents[1]


@pytest.fixture
def dags(tmp_path):
    (folder := tmp_path / "dags").mkdir()
    for source in (TESTS.parent / "dags/admin.py", TESTS / "tasks/dags/world.py"):
        shutil.copy(source, folder)
    return folder


@pytest.fixture
def env(world):
    """For tests/tasks/dags/world.py, with tasks that defer."""
    options = {
        "source": {"pattern": str(world.folder)},
        "runner": {"staging": str(world.staging), "endpoint": world.cloud_run.endpoint},
        "pipeline": {},
        "run_batch": {"deferrable": True},
        "shape": "tasks",
        "schedule": None,
    }
    return {"OPTIONS": json.dumps(options)}


@pytest.mark.service
def test_the_command_reads_airflows_settings(airflow, dags, env):
    airflow.set_variable("MAX_ATTEMPTS", "lots")
    env = isolated_environment(airflow.path) | env | {"AIRFLOW__CORE__MAX_MAP_LENGTH": "2"}
    done = subprocess.run(["batchmap", "doctor", dags / "world.py", "--json"], env=env, capture_output=True)
    assert done.returncode == 1, done.stderr
    failed = {
        each["subject"]: each["command"] for each in json.loads(done.stdout) if each["result"] == "FAILED"
    }
    assert list(failed) == ["ledger", "variables", "max_map_length", "triggerer"]
    assert failed["ledger"].startswith("airflow connections add batchmap_ledger")
    assert failed["triggerer"] == "airflow triggerer"


def test_the_admin_dag_is_red_until_the_set_up_is_right(airflow, world, dags, env):
    def doctor(dag_file="world.py"):
        return airflow.run(dags / "admin.py", conf={"action": "doctor", "dag_file": dag_file}, env=env)

    airflow.set_variable("FILES_PER_JOB", "five")
    run = doctor()
    assert not run.ok
    assert "No ledger is set" in run.log
    assert "$ airflow variables set FILES_PER_JOB 5" in run.log
    assert ("no triggerer is running" in run.log) == version("apache-airflow").startswith("2.")

    airflow.delete_variable("FILES_PER_JOB")
    env["BATCHMAP_LEDGER"] = world.ledger_url
    env["OPTIONS"] = env["OPTIONS"].replace('"deferrable": true', "")
    run = doctor()
    assert run.ok, run.log
    assert {"subject": "permissions", "result": "ok"}.items() <= run.xcom("admin")[6].items()
    assert not (world.root / "ledger.db").exists()
    assert not world.cloud_run.executions

    (world.root / "elsewhere.py").write_text("raise SystemExit('It ran.')")
    assert "put the name of a file under" in doctor("../elsewhere.py").log


def test_the_admin_dag_imports_a_list_from_a_bucket(airflow, world, gcs, dags):
    old, new = world.add(2), world.add()
    gcs.put("gs://lists/done.txt", "\n".join(old))

    def run(**form):
        form = {"action": "import", "pipeline": "clips", "list_uri": "gs://lists/done.txt"} | form
        return airflow.run(dags / "admin.py", conf=form, env=gcs.env | {"BATCHMAP_LEDGER": world.ledger_url})

    preview = run()
    assert "Would mark 2 files" in preview.log, preview.log
    assert not (world.root / "ledger.db").exists()
    assert run(apply=True).xcom("admin")["added"] == 2
    assert world.pipeline().run().ok
    assert list(world.handled()) == new


def test_a_pattern_reads_variables_and_connections_as_in_a_run(tmp_path):
    (folder := tmp_path / "in/a/b/c/airflow").mkdir(parents=True)
    (folder / "1.txt").touch()
    (tmp_path / "dag.py").write_text(
        """
from batchmap import Files, Local, Pipeline, tasks
from batchmap.tasks.compat import DAG

parts = ["var.value.root", "var.value.get('unset', 'a')", "var.json.names.b", "conn.drop.host", "task.owner"]
source = Files("".join("{{ %s }}/" % part for part in parts) + "*.txt")
with DAG("notes", schedule=None):
    tasks.process(Pipeline("notes", source=source, runner=Local(["cat", "{path}"])))
"""
    )
    env = isolated_environment(tmp_path) | {
        "AIRFLOW_VAR_ROOT": str(tmp_path / "in"),
        "AIRFLOW_VAR_NAMES": '{"b": "b"}',
        "AIRFLOW_CONN_DROP": "fs://c",
    }
    done = subprocess.run(["batchmap", "plan", tmp_path / "dag.py"], env=env, capture_output=True, text=True)
    assert str(folder / "1.txt") in done.stdout, done.stdout + done.stderr


@pytest.mark.service
@pytest.mark.parametrize("command", ["doctor", "plan"])
def test_without_airflows_database_it_is_short_and_says_what_it_could_not_read(command, tmp_path, dags, env):
    env = isolated_environment(tmp_path) | env | {"AIRFLOW_VAR_FILES_PER_JOB": "7"}
    done = subprocess.run(["batchmap", command, dags / "world.py"], env=env, capture_output=True, text=True)
    assert len((done.stdout + done.stderr).splitlines()) < 25, done.stderr
    assert "the Variables and connections in it were not read" in done.stdout
    if command == "doctor":
        unchecked = re.findall(r"(?m)^  unchecked (\w+)", done.stdout)
        assert {"ledger", "variables", "triggerer"} <= set(unchecked)
        assert "FILES_PER_JOB=7" in done.stdout
