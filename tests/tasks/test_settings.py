import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long


def test_there_is_no_default_ledger(run_world):
    run = run_world({"ledger": None})
    assert not run.ok
    assert "Create the Airflow connection batchmap_ledger" in run.log


def test_sqlite_is_refused_on_composer(world, run_world):
    run = run_world(env={"COMPOSER_ENVIRONMENT": "production"})
    assert "unsafe on Composer" in run.log
    assert not (world.root / "ledger.db").exists()


def test_the_connection_beats_the_environment(world, run_world, airflow):
    world.add()
    airflow.set_connection("batchmap_ledger", {"conn_type": "sqlite", "host": f"{world.root}/ledger.db"})
    assert run_world({"ledger": None}, env={"BATCHMAP_LEDGER": "sqlite:////no/such/ledger.db"}).ok
    assert world.counts() == {"done": 1}


def test_an_unreachable_ledger_leaks_no_password(run_world):
    run = run_world({"ledger": None}, env={"BATCHMAP_LEDGER": "postgresql://me:hunter2@127.0.0.1:1/db"})
    assert not run.ok
    assert "Check BATCHMAP_LEDGER" in run.log
    assert "hunter2" not in run.log


PARSE = """
import socket, sys
from airflow.secrets import BaseSecretsBackend

class Counting(BaseSecretsBackend):
    def get_variable(self, key, *args, **kwargs):
        sys.exit(f"looked up {key}")
    get_conn_value = get_variable

socket.socket.connect = lambda self, address: sys.exit(f"connected to {address}")
from airflow.providers.common.compat.sdk import DAG, task
before = set(sys.modules)
import runpy
runpy.run_path(sys.argv[1])
print(*set(sys.modules) - before)
"""


def test_parsing_looks_nothing_up_and_loads_no_client(tmp_path):
    (tmp_path / "counting.py").write_text(PARSE.partition("socket.socket")[0])
    env = {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__SECRETS__BACKEND": "counting.Counting",
        "PYTHONPATH": str(tmp_path),
    }
    dag_file = Path(__file__).parents[2] / "dags/videos_cloud_run.py"
    result = subprocess.run([sys.executable, "-c", PARSE, dag_file], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    loaded = result.stdout.split()
    assert "batchmap.tasks" in loaded
    only_for_runs = ("ledger", "core", "worker", "records", "report", "protocol.staging", "tasks.emr")
    costly = ("google.cloud.", "alembic", *(f"batchmap.{name}" for name in only_for_runs))
    assert [name for name in loaded if name.startswith(costly)] == []


CREDENTIALS = """
from airflow.providers.common.compat.sdk import DAG, task
from batchmap.tasks.host import AirflowHost

with DAG("credentials", schedule=None):
    @task
    def describe():
        found = {}
        for name, (conn_id, chain) in {CASES}.items():
            try:
                credentials, project = AirflowHost().google_credentials(conn_id, chain)
                found[name] = [credentials.service_account_email, project]
            except Exception as error:
                found[name] = str(error)
        return found
    describe()
"""


@pytest.fixture
def key_file(tmp_path):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

    def write(name):
        account = {
            "type": "service_account",
            "project_id": f"{name}-project",
            "client_email": f"{name}@{name}-project.iam.gserviceaccount.com",
            "private_key": key.decode(),
            "token_uri": "http://127.0.0.1:1/token",
        }
        (path := tmp_path / f"{name}.json").write_text(json.dumps(account))
        return str(path)

    return write


def test_credentials_come_from_the_connection_or_the_default_chain(airflow, tmp_path, key_file):
    target = "target@target-project.iam.gserviceaccount.com"
    cases = {
        "chain": (None, []),
        "chain, impersonating": (None, [target]),
        "connection": ("gcp", []),
        "connection, impersonating": ("gcp", [target]),
        "typo": ("gpc", []),
    }
    (dag_file := tmp_path / "dag.py").write_text(CREDENTIALS.replace("{CASES}", repr(cases)))
    airflow.set_connection(
        "gcp", {"conn_type": "google_cloud_platform", "extra": {"key_path": key_file("conn")}}
    )
    found = airflow.run(dag_file, env={"GOOGLE_APPLICATION_CREDENTIALS": key_file("default")}).xcom(
        "describe"
    )
    assert found["chain"] == ["default@default-project.iam.gserviceaccount.com", "default-project"]
    assert found["connection"] == ["conn@conn-project.iam.gserviceaccount.com", "conn-project"]
    assert found["chain, impersonating"][0] == found["connection, impersonating"][0] == target
    assert "correct gcp_conn_id=" in found["typo"]


def test_a_label_that_airflow_cannot_store_is_only_a_warning(tmp_path):
    # With no supervisor and no tables, neither Airflow line can take the label.
    script = (
        "import types; from batchmap.model import TaskRef; from batchmap.tasks import compat; "
        "compat.show_label(types.SimpleNamespace(), TaskRef('dag', 'run', 'task', 0), 'a.mp4')"
    )
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Could not label the task" in result.stdout + result.stderr
