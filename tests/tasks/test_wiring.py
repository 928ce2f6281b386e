"""DAGs that are wired in ways that the manual does not show."""

import textwrap

import pytest

from batchmap.testing.airflow import DagImportError

pytestmark = pytest.mark.long

DAG = """
from airflow.providers.common.compat.sdk import DAG, BaseOperator, task
from batchmap import Files, InTask, Pipeline, tasks

def pipeline(function=lambda item: None, **options):
    return Pipeline("clips", source=Files(%r), runner=InTask(function, **options))

@task
def echo(key):
    return key

class Copying(BaseOperator):
    template_fields = ("keys", "tag")

    def __init__(self, keys, tag, **arguments):
        super().__init__(**arguments)
        self.keys, self.tag = list(keys), tag

    def execute(self, context):
        return [*self.keys, self.tag]

clips = pipeline()
with DAG("wiring", schedule=None, default_args=%r):
"""


@pytest.fixture
def run(airflow, world):
    def run(body, **default_args):
        text = DAG % (str(world.folder), default_args) + textwrap.indent(textwrap.dedent(body), "    ")
        (path := world.root / "wiring.py").write_text(text)
        return airflow.run(path, env={"BATCHMAP_LEDGER": world.ledger_url})

    return run


@pytest.mark.parametrize(
    "handler", ["lambda item: echo(item.key)", "lambda items: [echo(each.key) for each in items], batch=True"]
)
def test_a_handler_that_only_builds_a_task_has_not_done_its_file(run, world, handler):
    world.add()
    result = run(f"tasks.process(pipeline({handler}))")
    assert (result.ok, world.counts()) == (False, {"pending": 1})
    assert "Remove @task" in result.xcom("clips.report", "summary")["text"]


def test_an_operator_that_copies_what_finished_gave_it_does_not_render_that(run, world):
    keys = world.add(name="{{ ds }}.mp4")
    result = run("""
        keys = tasks.finished(clips)(tasks.process(clips)).map(lambda each: [each.key])
        Copying.partial(task_id="copy").expand(keys=keys, tag=["{{ dag.dag_id }}"])
    """)
    assert result.xcom("copy", map_index=0) == [*keys, "wiring"], result.log


def test_expand_kwargs_is_refused_and_the_mended_task_gets_the_results(run, world):
    (key,) = world.add(name="{{ ds }}.mp4")
    first = run("""
        done = tasks.finished(clips)(tasks.process(clips))
        echo.expand_kwargs(done.map(lambda each: {"key": each.key}))
    """)
    assert (first.ok, "Use expand()" in first.log) == (False, True)
    second = run("echo.expand(key=tasks.finished(clips)(tasks.process(clips)).map(lambda each: each.key))")
    assert second.xcom("echo", map_index=0) == key


def test_two_pipelines_of_one_name_cannot_share_a_dag(run):
    with pytest.raises(DagImportError, match="two pipelines named 'clips'"):
        run("tasks.process(clips), tasks.process(pipeline(), group_id='again')")


def test_run_batch_without_expand_says_what_to_write(run, world):
    world.add()
    result = run("tasks.run_batch(clips)(tasks.create_batches(clips)(tasks.discover(clips)()))")
    assert (result.ok, "run_batch takes one batch" in result.log) == (False, True)


def test_default_args_cannot_switch_off_the_values_that_the_tasks_pass_on(run, world):
    world.add()
    assert run("echo(tasks.finished(clips)(tasks.process(clips)))", do_xcom_push=False).ok
    assert world.counts() == {"done": 1}
