"""Mapped tasks that return how many results the ledger gave them."""

import os
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, task, task_group
from sqlalchemy import event
from sqlalchemy.engine import Engine

from batchmap import Files, InTask, Pipeline, tasks

clips = Pipeline(
    "clips", source=Files(Path(os.environ["ROOT"], "in")), runner=InTask(lambda item: item.path.read_text())
)
read = []


@event.listens_for(Engine, "before_cursor_execute")
def watch(conn, cursor, statement, *_):
    if statement.startswith("SELECT") and "batchmap_events.output" in statement:
        cursor.row_factory = lambda _, row: read.append(1) or row


@task
def before():
    read.clear()


@task
def one(each):
    rows = len(read)
    read.clear()
    return [Path(each.key).name, rows]


@task
def among_all(each, every):
    read.clear()
    return [every.index(each), type(every).__name__]


@task_group
def grouped(each):
    one(each)


with DAG("own_results", schedule=None):
    done = tasks.finished(clips)(tasks.process(clips))
    first = one.expand(each=done)
    done >> before() >> first >> grouped.expand(each=done) >> among_all.partial(every=done).expand(each=done)
