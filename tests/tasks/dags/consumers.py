"""A pipeline with tasks after `finished` that write down what they get. The environment shapes the DAG."""

import json
import os
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, task, task_group

from batchmap import Files, InTask, Items, Pipeline, tasks

ROOT, SHAPE = Path(os.environ["ROOT"]), os.environ["SHAPE"].split()


def read(item):
    text = item.path.read_text()
    assert text != "fail" and not ("down" in SHAPE and item.path.name == "b")
    return text * 6_000 if "large" in SHAPE else text


def pipeline(name, **source):
    return Pipeline(
        name, source=Files(ROOT / "in", **source), runner=InTask(read), retry_delay=0, files_per_job=9
    )


clips = pipeline("clips", move_to=ROOT / "old" if "tidies" in SHAPE else None)


def write_down(entries):
    assert "broken" not in SHAPE
    with (ROOT / "table").open("a") as table:
        for each in entries:
            assert Path(each.key).read_bytes()
            print(json.dumps([Path(each.key).name, each.result[:3]]), file=table)


@task
def load(done):
    write_down(done)


@task
def load_one(each):
    write_down([each])
    return Path(each.key).name


@task
def listed(done):
    return [each.key for each in done]


@task
def join(keys, others):
    return [Path(key).name for key in keys]


@task_group
def group(each):
    load_one(each)


@task
def gate():
    assert "stopped" not in SHAPE


@task.branch
def choose():
    return "load"


@task.short_circuit
def never():
    return False


with DAG("consumers", schedule=None):
    processed = tasks.process(clips, announce="announce" in SHAPE)
    if "second" in SHAPE:
        clips, first = pipeline("second"), processed
        processed = first >> tasks.process(clips)
    if "plain" not in SHAPE:
        if "unreached" in SHAPE:
            done = tasks.finished(clips, trigger_rule="all_success")(processed >> gate())
        else:
            done = tasks.finished(clips)(processed)
        if "mapped" in SHAPE:
            load_one.expand(each=done)
        elif "grouped" in SHAPE:
            group.expand(each=done)
        elif "joined" in SHAPE:
            other = Pipeline("other", source=Items(["x"]), runner=InTask(lambda item: None))
            loaded = join(listed(done), tasks.finished(other)(tasks.process(other)))
        else:
            loaded = load.override(trigger_rule="none_failed" if "always" in SHAPE else "all_success")(done)
        if "gate" in SHAPE:
            gate() >> loaded
        if "branches" in SHAPE:
            other = load.override(task_id="other")(done)
            done >> choose() >> [loaded, other]
            loaded >> never() >> gate.override(task_id="after_never")()
            loaded >> gate.override(task_id="on_failure", trigger_rule="one_failed")()
            [loaded, processed] >> gate.override(task_id="on_success")()
