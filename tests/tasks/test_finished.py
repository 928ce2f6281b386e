import json
import sys
from pathlib import Path

import pytest

DAG = Path(__file__).with_name("dags") / "handing_on.py"
HANDLER = """
from batchmap import worker
def handle(item):
    script = item.path.read_text()
    assert script != "fail"
    return {"__type": "x", "__var": 2**100} if script == "odd" else {"text": script}
worker.run(handle)
"""


@pytest.fixture
def run(airflow, world):
    world.deploy(command=[sys.executable, "-c", HANDLER])
    env = {"ROOT": str(world.root), "BATCHMAP_LEDGER": world.ledger_url, **world.cloud_run.env}
    return lambda **more: airflow.run(DAG, env=env | more)


def loaded(world):
    return json.loads((world.root / "loaded").read_text())


def test_a_red_run_hands_on_what_it_finished_as_text(run, world):
    (good,) = world.add(script="{{ ds }}", name="{{ ds }}.mp4")
    world.add(script="fail")
    first = run(EXPAND="1")
    assert (first.ok, loaded(world)) == (False, [[good, {"text": "{{ ds }}"}, None]])
    assert first.xcom("load_one", map_index=0) == "{{ ds }}.mp4"
    run()
    assert loaded(world) == []


def test_a_result_that_xcom_would_take_for_a_class_arrives_as_it_is(run, world):
    (key,) = world.add(script="odd")
    assert run().ok
    assert loaded(world) == [[key, {"__type": "x", "__var": 2**100}, None]]


@pytest.mark.parametrize("expand", [pytest.param("1", marks=pytest.mark.service), ""])
def test_a_large_run_stays_out_of_xcom(run, world, expand):
    keys = world.add(15, script="x" * 4000)
    result = run(EXPAND=expand)
    assert result.ok, result.log
    assert loaded(world) == [[key, {"text": "x" * 4000}, None] for key in keys]
    assert len(json.dumps(result.xcom("finished"))) < 100
    assert not expand or [each.xcoms["return_value"] for each in result.instances("load_one")] == [
        Path(key).name for key in keys
    ]


@pytest.mark.long
@pytest.mark.parametrize("size", [1, 30_000])
def test_each_mapped_task_reads_only_its_own_result(airflow, world, size):
    names = [Path(key).name for key in world.add(2, script="x" * size)]
    env = {"ROOT": str(world.root), "BATCHMAP_LEDGER": world.ledger_url}
    result = airflow.run(DAG.with_name("own_results.py"), env=env)
    assert result.ok, result.log

    def returned(task):
        return [each.xcoms["return_value"] for each in result.instances(task)]

    assert returned("one") == returned("grouped.one") == [[name, 1] for name in names]
    assert returned("among_all") == [[0, "list"], [1, "list"]]
