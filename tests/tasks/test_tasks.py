import json
import sys
import threading

import pytest

from tests.core.test_runs import ODD_NAMES
from tests.support.world import wait_until


@pytest.mark.parametrize("deferrable", [False, True])
def test_odd_names_arrive_unrendered_and_stay_out_of_xcom(world, run_world, deferrable):
    keys = [world.add(name=name)[0] for name in ODD_NAMES]
    run = run_world(run_batch={"deferrable": deferrable})
    assert run.ok, run.log
    assert world.handled() == dict.fromkeys(keys, 1)
    assert ".mp4" not in json.dumps([task.xcoms for task in run.tasks])
    first = run.task("run_batch", 0)
    assert first.label == "{{ ds }}.mp4 + 4 more (10 bytes)"
    execution = next(each for each in world.cloud_run.executions if "ds }}" in each.env["BATCHMAP_FILES"])
    assert execution.short_name in first.links["Execution"]
    assert execution.short_name in first.links["Logs"]


def test_conf_beats_variables_and_max_map_length_caps_the_run(world, run_world, airflow):
    world.add(5)
    airflow.set_variable("clips__FILES_PER_JOB", "4")
    airflow.set_variable("MAX_JOBS_LIMIT", "2000")
    run = run_world(conf={"FILES_PER_JOB": 1}, env={"AIRFLOW__CORE__MAX_MAP_LENGTH": "2"})
    assert run.ok, run.log
    assert "capped at 2 by Airflow's [core] max_map_length" in run.xcom("report")["text"]
    assert world.counts() == {"done": 2, "pending": 3}


def test_a_bad_variable_is_one_message_and_loses_nothing(world, run_world, airflow):
    world.add(2)
    airflow.set_variable("FILES_PER_JOB", "-5")
    run = run_world()
    assert (run.state, run.state_of("create_batches")) == ("failed", "failed")
    assert "The Variable FILES_PER_JOB is '-5'. Set it to" in run.xcom("report", key="summary")["text"]
    assert world.counts() == {"pending": 2}


@pytest.mark.parametrize("script", ["ok", "fail"])
def test_a_failed_run_stays_red_when_a_failure_task_is_wired_last(world, run_world, script):
    world.add(1, script)
    run = run_world(shape="group")
    expected = ("success", "skipped") if script == "ok" else ("failed", "success")
    assert (run.state, run.state_of("end_failure")) == expected


def test_a_tolerated_failure_is_green(world, run_world):
    world.add(2)
    world.add(1, "fail")
    run = run_world({"tolerate": 1})
    assert (run.state, run.states("run_batch")) == ("success", ["failed"])


def test_a_task_retry_carries_only_what_failed(world, run_world):
    good = world.add(2)
    (bad,) = world.add(1, "fail")
    run = run_world(run_batch={"retries": 2})
    assert (run.state, run.task("run_batch", 0).try_number) == ("failed", 3)
    assert world.handled() == dict.fromkeys(good, 1) | {bad: 3}


def test_polls_that_fail_until_airflow_retries_launch_once(world, run_world):
    world.add(2)
    world.cloud_run.fail("get_execution", status=403, times=2)
    run = run_world(run_batch={"retries": 1})
    assert (run.state, run.task("run_batch", 0).try_number) == ("success", 2)
    assert len(world.cloud_run.executions) == 1


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_cancelled_execution_fails_the_task_and_is_not_relaunched(world, run_world, deferrable):
    world.add(1)
    world.add(2, "hang")

    def cancel():
        wait_until(lambda: len(world.handled()) == 3 and list(world.staging.glob("*/0.done")))
        world.cloud_run.cancel(world.cloud_run.executions[0])

    threading.Thread(target=cancel).start()
    run = run_world(runner={"task_per_file": True}, run_batch={"retries": 2, "deferrable": deferrable})
    (execution,) = world.cloud_run.executions
    assert (run.state, run.states("run_batch")) == ("failed", ["failed"])
    assert f"Execution {execution.short_name}: cancelled" in run.log
    assert world.counts() == {"done": 1, "pending": 2}


def test_clearing_follows_the_batch_and_repeats_nothing_finished(world, run_world, airflow):
    (good,), (bad,) = world.add(1), world.add(1, "fail")
    run = run_world({"files_per_job": 1})
    assert run.states("run_batch") == ["success", "failed"]
    run = airflow.clear(run, [("run_batch", 0), ("run_batch", 1)])
    assert world.handled() == {good: 1, bad: 2}
    (new,) = world.add(name="0-sorts-first.mp4")
    run = airflow.clear(run)
    assert run.states("run_batch") == ["success", "failed", "success"]
    assert world.handled() == {good: 1, bad: 3, new: 1}


def test_scheduled_and_dateless_runs_each_do_the_new_file(world, run_world):
    keys = world.add()
    assert run_world(schedule="@hourly").ok
    keys += world.add()
    assert run_world(logical_date=None).ok
    assert world.handled() == dict.fromkeys(keys, 1)


def test_nothing_matched_reads_differently_from_nothing_new(world, run_world):
    world.add(name="a.mp4")
    text = run_world(source={"pattern": f"{world.folder}/*.MP4"}).xcom("report")["text"]
    assert "Nothing matched" in text
    assert "a.mp4" in text


def test_the_dags_default_args_choose_whether_a_cloud_job_is_waited_for_in_the_triggerer(world, airflow):
    (dag_file := world.root / "dag.py").write_text("""
from airflow.providers.common.compat.sdk import DAG, task
from batchmap import CloudRun, Files, Local, Pipeline, tasks

def waits(runner, default, **given):
    clips = Pipeline("clips", source=Files("gs://in/*.mp4"), runner=runner)
    with DAG("other", schedule=None, default_args={"deferrable": default}, auto_register=False):
        return tasks.run_batch(clips, **given).expand(batch=["a"]).operator.partial_kwargs["deferrable"]

job = CloudRun(job="transcode", region="us-central1", staging="gs://work/batchmap")
found = [waits(job, True), waits(job, False), waits(job, True, deferrable=False), waits(Local(["true"]), True)]
with DAG("defaults", schedule=None):
    @task
    def show():
        print("deferred:", found)

    show()
""")
    assert "deferred: [True, False, False, False]" in airflow.run(dag_file).log


def test_a_skipped_batch_makes_the_run_red_and_its_files_come_back(world, airflow):
    world.add(2)
    (dag_file := world.root / "dag.py").write_text(f"""
from airflow.providers.common.compat.sdk import DAG, AirflowSkipException
from batchmap import Files, Local, Pipeline, tasks

def skip_the_first(context):
    if context["ti"].map_index == 0:
        raise AirflowSkipException

runner = Local(["true"], staging="{world.staging}")
clips = Pipeline("clips", source=Files("{world.folder}"), runner=runner, ledger="{world.ledger_url}", files_per_job=1)
with DAG("skipping", schedule=None):
    batches = tasks.create_batches(clips)(tasks.discover(clips)())
    tasks.report(clips)(tasks.run_batch(clips, pre_execute=skip_the_first).expand(batch=batches))
""")
    run = airflow.run(dag_file)
    assert (run.state, run.states("run_batch")) == ("failed", ["skipped", "success"])
    assert world.counts() == {"done": 1, "pending": 1}


@pytest.mark.long
def test_fifty_thousand_long_names_keep_xcom_and_launches_small(world, run_world, gcs):
    world.deploy(command=[sys.executable, "-c", "from batchmap import worker; worker.run(lambda item: None)"])
    gcs.put_many((f"gs://in/{number:0500}", 1) for number in range(50_000))
    limits = {"files_per_job": 1000, "max_jobs_limit": 2}
    run = run_world(limits, runner={"receipts": True}, source={"pattern": "gs://in"}, env=gcs.env)
    assert run.xcom("report")["done"] == 2000, run.log
    assert len(json.dumps([task.xcoms for task in run.tasks])) < 3000
    assert max(len(json.dumps(execution.env)) for execution in world.cloud_run.executions) < 1000
