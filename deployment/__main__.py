"""`python -m deployment start|stop`: keep a deployment and the Google Cloud fakes up in the background."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import click
import psutil

from batchmap import ConfigError, PubSub
from batchmap.testing import FakeCloudRun, FakeGcs, FakePubSub
from deployment.cluster import Deployment
from deployment.service import is_alive
from deployment.waiting import wait_until

REPOSITORY = Path(__file__).resolve().parent.parent
STATE = REPOSITORY / ".deployment"
KEEPER_FILE = STATE / "keeper.json"
KEEPER_LOG = STATE / "keeper.log"
_UPLOAD = "/upload/storage/v1/b/BUCKET/o?uploadType=media&name=NAME"


def pairs(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    if not all(each.find("=") > 0 for each in given):
        raise click.BadParameter(f"expected {option.metavar}")
    return dict(each.split("=", 1) for each in given)


def subscriptions_in(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    try:
        named = pairs(context, option, given).items()
        return {PubSub(name).subscription: bucket_name(bucket) for name, bucket in named}
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


def jobs_in(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, list[str]]:
    try:
        jobs = {name: shlex.split(command) for name, command in pairs(context, option, given).items()}
    except ValueError as error:
        raise click.BadParameter(f"cannot read the command: {error}") from None
    if not all(jobs.values()):
        raise click.BadParameter(f"expected {option.metavar}")
    return jobs


def bucket_name(given: str) -> str:
    if not (found := re.fullmatch("(?:gs://)?([a-z0-9][a-z0-9._-]*)/?", given)):
        raise click.BadParameter(f"{given!r} is not a bucket's name")
    return found[1]


@click.group()
def main() -> None:
    """A real Airflow on this machine, with fakes in place of Google Cloud."""


@main.command()
@click.option(
    "--dags",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=REPOSITORY / "dags",
    help="The DAGs folder. By default, the repository's.",
)
@click.option("--env", multiple=True, metavar="NAME=VALUE", callback=pairs, help="For every Airflow process.")
@click.option("--bucket", "buckets", multiple=True, metavar="NAME", type=bucket_name, help="Create a bucket.")
@click.option(
    "--subscription",
    "subscriptions",
    multiple=True,
    metavar="FULL_NAME=BUCKET",
    callback=subscriptions_in,
    help="Create a subscription to a bucket's notifications, and that bucket.",
)
@click.option(
    "--job",
    "jobs",
    multiple=True,
    metavar="[REGION/]NAME=COMMAND",
    callback=jobs_in,
    help="Create a Cloud Run job that runs a command on this machine, by default in us-central1.",
)
@click.option("--port", type=click.IntRange(1, 65535), help="Airflow's port. By default, a free one.")
@click.option("--flower", is_flag=True, help="Also start Flower, Celery's dashboard.")
def start(dags: Path, env: dict[str, str], **options: Any) -> None:
    """Start everything, with empty databases, and print where it is."""
    if find_keeper():
        raise click.ClickException("It is already running. Stop it with: python -m deployment stop")
    shutil.rmtree(STATE, ignore_errors=True)
    STATE.mkdir(mode=0o700)
    summaries, report = multiprocessing.Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        keep_running(report, env, dags_folder=dags, **options)
    report.close()
    KEEPER_FILE.write_text(json.dumps({"pid": pid, "started": psutil.Process(pid).create_time()}))
    try:
        click.echo(summaries.recv())
    except EOFError:
        raise click.ClickException(f"It did not start:\n{KEEPER_LOG.read_text()}") from None
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGTERM)
        raise


@main.command()
def stop() -> None:
    """Stop everything and drop the databases. The logs stay until the next start."""
    keeper = find_keeper()
    if keeper is None:
        click.echo("It is not running.")
        return
    keeper.terminate()
    wait_until(lambda: not is_alive(keeper), 60, lambda: f"process {keeper.pid} still runs: see {KEEPER_LOG}")
    click.echo("Stopped.")


def find_keeper() -> psutil.Process | None:
    """The background process that owns the services, unless its id has passed to another."""
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        record = json.loads(KEEPER_FILE.read_text())
        process = psutil.Process(record["pid"])
        # The reported start time moves a little when the clock is adjusted.
        if abs(process.create_time() - record["started"]) < 2 and is_alive(process):
            return process
    return None


def keep_running(report: Connection, env: dict[str, str], **options: Any) -> NoReturn:
    """Leave the terminal, and hold the services until SIGTERM."""
    os.setsid()
    with KEEPER_LOG.open("w") as log, Path(os.devnull).open() as nothing:
        for descriptor, file in enumerate([nothing, log, log]):
            os.dup2(file.fileno(), descriptor)
    signal.signal(signal.SIGTERM, exit_once)
    with everything(env, **options) as summary:
        (STATE / "summary.txt").write_text(summary + "\n")
        report.send(summary)
        while True:
            signal.pause()


def exit_once(*_: object) -> NoReturn:
    # A second `stop` must not interrupt the clean-up.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


@contextlib.contextmanager
def everything(
    env: dict[str, str],
    buckets: Sequence[str],
    subscriptions: dict[str, str],
    jobs: dict[str, list[str]],
    **options: Any,
) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        gcs, pubsub = stack.enter_context(FakeGcs()), stack.enter_context(FakePubSub())
        cloud_run = stack.enter_context(FakeCloudRun(env=gcs.env))
        for bucket in buckets:
            gcs.create_bucket(bucket)
        for name, bucket in subscriptions.items():
            pubsub.create_subscription(name, topic := name.replace("/subscriptions/", "/topics/"))
            gcs.notify(f"gs://{bucket}/", pubsub, topic)
        for place, command in jobs.items():
            region, _, name = place.rpartition("/")
            cloud_run.add_job(name, command, region=region or "us-central1", max_retries=0)
        env = gcs.env | pubsub.env | cloud_run.env | env
        airflow = stack.enter_context(Deployment(env=env, path=STATE / "airflow", **options))
        rows = {
            "Airflow": airflow.url,
            **{f"  login {name}": password for name, password in airflow.logins.items()},
            "Flower (as admin)": airflow.flower_url,
            "Ledger": airflow.ledger_url,
            "Fake Cloud Storage": gcs.endpoint,
            "  upload a file": f"curl --data-binary @FILE '{gcs.endpoint}{_UPLOAD}'",
            "Fake Pub/Sub": pubsub.endpoint,
            "Fake Cloud Run": cloud_run.endpoint,
            "DAGs": airflow.dags_folder,
            "Logs": airflow.log_file("scheduler").parent,
        }
        yield "\n".join(f"{name:<20}{value}" for name, value in rows.items() if value)


if __name__ == "__main__":
    main()
