"""When a pattern becomes dated, each waiting file gets the interval of its own folder."""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from batchmap import Ledger
from tests.scenarios.daily import Daily, march
from tests.scenarios.jobs import add_to
from tests.support.ageing import age_runs

pytestmark = pytest.mark.long

BY_DAY = "{{ ds }}/*"
NOTE_THE_MANIFEST = """
import json, os
items = json.load(open(os.environ["BATCHMAP_MANIFEST"]))["items"]
with open(os.environ["RECORD"], "a") as record:
    print(json.dumps([[item["key"], item["interval"]["start"][:10]] for item in items]), file=record)
"""


@pytest.fixture
def dag(world, airflow):
    world.deploy(command=[sys.executable, "-c", NOTE_THE_MANIFEST])
    return Daily(airflow, world, "**", max_jobs_limit=0)


def add_on(world, *days):
    for day in days:
        add_to(world, f"{march(day):%Y-%m-%d}", 2)


def batches(world):
    """Each as the folder of each file, with the day of the interval that it was given."""
    lines = map(json.loads, world.record.read_text().splitlines())
    return sorted([(Path(key).parent.name, day) for key, day in batch] for batch in lines)


def one_for_each(*days):
    return [[(f"{march(day):%Y-%m-%d}",) * 2] * 2 for day in days]


def test_each_waiting_file_gets_its_own_interval(world, dag):
    add_on(world, -40, 1, 2, 3)
    assert dag.run(march(3)).ok
    dag.edit(BY_DAY, files_per_job=10)
    assert dag.run(march(3)).ok
    assert batches(world) == one_for_each(-40, 1, 2, 3)


def test_a_later_days_files_wait_for_their_own_run(world, dag):
    add_on(world, 2, 3)
    assert dag.run(march(1)).ok
    dag.edit(BY_DAY)
    assert dag.run(march(2)).ok
    dag.edit(BY_DAY, fair_by="folder")
    assert dag.run(march(2)).ok
    assert batches(world) == one_for_each(2)
    assert dag.run(march(3)).ok
    assert batches(world) == one_for_each(2, 3)


def test_the_days_of_pruned_runs_are_listed(world, dag):
    add_on(world, 1)
    assert dag.run(march(1)).ok and dag.run(march(5)).ok
    with Ledger(world.ledger_url) as ledger:
        age_runs(ledger, timedelta(days=100))
        assert ledger.prune("clips", datetime.now(UTC)).runs == 1
    add_on(world, 2)
    dag.edit(BY_DAY)
    assert dag.run(march(6)).ok
    assert batches(world) == one_for_each(1, 2)


def test_the_days_between_the_two_patterns_are_listed(world, dag):
    assert dag.run(march(1)).ok
    add_on(world, 1, 2, 3)
    dag.edit(BY_DAY)
    assert dag.run(march(3)).ok
    assert batches(world) == one_for_each(1, 2, 3)
