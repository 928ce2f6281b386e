import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

from batchmap import Ledger
from batchmap.testing import AirflowHome, FakeAws, FakeCloudRun, FakeGcs, FakePubSub
from deployment import Postgres
from tests.support.world import World

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No client may probe a metadata server, and nothing of the developer's own set-up may leak in.
for name in list(os.environ):
    if name.startswith(("AWS_", "BATCHMAP_", "COMPOSER_", "STORAGE_EMULATOR_")) and not name.startswith(
        "BATCHMAP_TEST_"
    ):
        del os.environ[name]
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
# A shell starts a background job with SIGINT ignored, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests start hundreds of Python processes, and each would compile Airflow or the clients anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"  # noqa: PTH120


def pytest_collection_modifyitems(items):
    for item in items:
        if "airflow" in item.fixturenames:
            item.add_marker("airflow")
    # The files that take longest start first, so that no core is idle at the end.
    heavy = {item.path for item in items if {"long", "packaging"} & set(item.keywords)}
    heavy |= {item.path for item in items if {"cluster", "server"} & set(item.fixturenames)}
    items.sort(key=lambda item: item.path not in heavy)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that the tests have imported.


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(
    params=["sqlite", pytest.param("postgresql", marks=[pytest.mark.service, pytest.mark.postgresql])]
)
def ledger_url(request, tmp_path):
    """Each database supplies only its URL; the tests are the same."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def ledger(ledger_url):
    with Ledger(ledger_url) as opened:
        yield opened


def _serving(fake, monkeypatch):
    with fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def gcs(monkeypatch):
    yield from _serving(FakeGcs(), monkeypatch)


@pytest.fixture
def pubsub(monkeypatch):
    """Every pull is answered at once. Set `time_scale` for the service's times."""
    yield from _serving(FakePubSub(time_scale=0), monkeypatch)


@pytest.fixture
def aws(monkeypatch):
    yield from _serving(FakeAws(), monkeypatch)


@pytest.fixture
def cloud_run():
    with FakeCloudRun(grace_period=1) as fake:
        yield fake


@pytest.fixture
def world(tmp_path, cloud_run):
    return World(tmp_path, cloud_run)


@pytest.fixture(scope="session")
def airflow_home():
    with AirflowHome() as home:
        yield home


@pytest.fixture
def airflow(airflow_home):
    airflow_home.reset()
    return airflow_home
