"""Settings are rendered as in any operator and always to text. File names never are."""

import json
import os

import pytest

from batchmap.testing import FakeAws

pytestmark = pytest.mark.long

WORDS = ["1.10", "2026_01", '{"a": "b"}', "1,2", "None", "'quoted'", "line\n"]
RECORD = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]), file=open(%r, 'a'))"
HEADER = """
import sys
from airflow.providers.common.compat.sdk import DAG, task
from batchmap import EMR, CloudRun, Files, Items, Pipeline, tasks

dag = DAG(
    "native",
    schedule=None,
    render_template_as_native_obj=True,
    params={"release": "1.10"},
    user_defined_macros={"team": "video"},
    user_defined_filters={"shout": str.upper},
)
"""


@pytest.fixture
def run_dag(airflow, world):
    def run(body, **env):
        (path := world.root / "native.py").write_text(HEADER + body)
        return airflow.run(path, env={"BATCHMAP_LEDGER": world.ledger_url} | env)

    return run


def recorded(world):
    return [json.loads(line) for line in world.record.read_text().splitlines()]


def process(world, source, **settings):
    where = {"region": "us-central1", "staging": str(world.staging), "endpoint": world.cloud_run.endpoint}
    return f"""
runner = CloudRun("work", poll_interval=0.02, launch_grace=0.3, **{where | settings!r})
with dag:
    tasks.process(Pipeline("clips", source={source}, runner=runner, files_per_job=1))
"""


def test_an_emr_steps_words_stay_text(run_dag, world):
    with FakeAws(env={"PATH": os.environ["PATH"]}) as aws:
        aws.create_bucket("work")
        body = f"""
cluster, env = {{"Name": "test", "Instances": {{}}}}, {{"RELEASE": "{{{{ params.release }}}}"}}
spark = EMR(cluster=cluster, region="us-east-1", staging="s3://work/b", poll_interval=0.05, env=env)
start = [sys.executable, "-c", {RECORD % str(world.record)!r}]

@task
def commands():
    return [[*start, "{{{{ ds }}}}.csv"]]

with dag, tasks.emr_cluster(spark):
    first = tasks.emr_step(spark)([*start, *{WORDS!r}, "{{{{ params.release }}}}\\n"])
    mapped = tasks.emr_step(spark, task_id="mapped", map_index_template="{{{{ params.release }}}}")
    last = tasks.emr_step(spark, task_id="last")([*start, "${{#name}}"])
    first >> mapped.expand(command=commands()) >> last
"""
        run = run_dag(body, **aws.env)
    (words, env), *later = recorded(world)
    assert (words, env["RELEASE"]) == ([*WORDS, "1.10\n"], "1.10")
    assert [words for words, _ in later] == [["{{ ds }}.csv"], ["${#name}"]]
    assert run.ok, run.log
    assert run.task("emr.mapped", 0).label == "1.10"


def test_a_runners_settings_are_rendered_and_items_and_their_labels_are_not(run_dag, world, airflow):
    values = ["1.10", "1,2", "{{ run_id }}"]
    airflow.set_variable("codec", "2026_01")
    world.deploy(command=["python", "-c", RECORD % str(world.record)])
    settings = {
        "args": ["{{ params.release }}", "{% raw %}{{.Id}}{% endraw %}", "${#name}", "{item}"],
        "env": {"RUN": "{{ run_id }}", "CODEC": "{{ var.value.codec }}", "TEAM": "{{ team | shout }}\n"},
    }
    run = run_dag(process(world, f"Items({values!r})", **settings))
    assert sorted(words for words, _ in recorded(world)) == sorted(
        ["1.10", "{{.Id}}", "${#name}", value] for value in values
    )
    for _, env in recorded(world):
        assert (env["RUN"], env["CODEC"], env["TEAM"]) == (run.run_id, "2026_01", "VIDEO\n")
    assert [task.label for task in run.instances("clips.run_batch")] == values
    assert run.ok, run.log

    (admin := world.root / "admin.py").write_text(
        "from batchmap import tasks\ndag = tasks.admin_dag(render_template_as_native_obj=True)  # airflow"
    )
    form = {"action": "requeue", "keys": "1.10"}
    preview = airflow.run(admin, conf=form, env={"BATCHMAP_LEDGER": world.ledger_url})
    assert preview.xcom("admin")["sample"] == ["1.10"]


@pytest.mark.parametrize("template", ["{{ var.value.missing }}", "{{.Id}}"])
def test_a_template_that_cannot_be_rendered_launches_nothing_and_loses_nothing(run_dag, world, template):
    world.add()
    run = run_dag(process(world, f"Files({str(world.folder)!r})", env={"VALUE": template}))
    assert not run.ok
    assert "Cannot render a template" in run.log
    assert "{% raw %}" in run.log
    assert (world.cloud_run.count("run"), world.counts()) == (0, {"pending": 1})
