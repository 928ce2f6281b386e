"""Runs tests/live on what a project's Terraform made, or on one bucket, and prints a summary that is safe to share."""

import json
import os
import platform
import secrets
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib.metadata import version
from pathlib import Path

import click
import pytest
from google.cloud import run_v2

from batchmap import CloudRun
from batchmap.clouds.gcp import REQUEST_TIMEOUT, explained
from batchmap.errors import BatchmapError
from batchmap.host import Host

HERE = Path(__file__).parent
PACKAGES = ("batchmap", "google-cloud-run", "google-cloud-storage")
# The image that Terraform gives the job.
SAMPLE = "us-docker.pkg.dev/cloudrun/container/"


class Summary:
    """Holds no message, since any might name a project, an account or a file."""

    def __init__(self):
        self.outcomes, self.figures = {}, {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        self.figures.update(report.user_properties)
        if report.failed:
            kind = call.excinfo.typename if call.excinfo else "no error"
            self.outcomes[item.name] = f"failed in {report.when} ({kind})"
        elif report.skipped or report.when == "call":
            self.outcomes[item.name] = report.outcome
        return report

    def lines(self, where, exit_code):
        counts = Counter(outcome.split()[0] for outcome in self.outcomes.values())
        yield f"tests/live on {where}: {', '.join(f'{n} {word}' for word, n in counts.items()) or 'nothing ran'}"
        yield f"pytest: {pytest.ExitCode(exit_code).name}"
        yield ", ".join([f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in PACKAGES)])
        yield from (f"{name}: {figure}" for name, figure in self.figures.items())
        yield from (f"{name}: {outcome}" for name, outcome in self.outcomes.items() if outcome != "passed")


@contextmanager
def copy_of_the_job(runner):
    """With the job's image and account, and the tests' program in place of the worker."""
    jobs, name = runner.client(run_v2.JobsClient), f"batchmap-test-{secrets.token_hex(4)}"
    how = {"missing": "apply the Terraform first.", "role": "roles/run.developer"}
    with explained(f"copy {runner.job_name}", **how):
        task = jobs.get_job(name=runner.job_name, timeout=REQUEST_TIMEOUT).template.template
        container = task.containers[0]
        if container.image.startswith(SAMPLE):
            raise click.ClickException("The job does not have your image yet. Run deploy.sh first.")
        container.command, container.args = ["python", "-c", (HERE.parent / "runners/job.py").read_text()], []
        task.max_retries = 0
        job = run_v2.Job(template=run_v2.ExecutionTemplate(template=task))
        creation = jobs.create_job(parent=runner.location, job=job, job_id=name, timeout=REQUEST_TIMEOUT)
    try:
        with explained(f"create the job {name}", **how):
            creation.result(timeout=600)
        yield name
    finally:
        with explained(f"delete the job {name}", **how):
            jobs.delete_job(name=f"{runner.location}/jobs/{name}", timeout=REQUEST_TIMEOUT)


@contextmanager
def in_project(folder, storage):
    """Yields where the tests run, and their variables."""
    path = folder / "terraform/terraform.tfvars.json"
    if not path.is_file() or "YOUR-" in path.read_text():
        raise click.ClickException(f"{path} must exist and hold your own names. See docs/composer.md.")
    names, run = json.loads(path.read_text()), os.environ.get(CloudRun.endpoint_variable, "")
    if bool(storage) != bool(run):
        raise click.ClickException(
            f"Set both STORAGE_EMULATOR_HOST and {CloudRun.endpoint_variable}, or neither."
        )
    where, bucket = {key: names[key] for key in ("project", "region")}, names["staging_bucket"]
    with copy_of_the_job(CloudRun(names["job"], staging=f"gs://{bucket}/x", **where).on(Host())) as job:
        yield (
            "the fakes" if run else "Google Cloud",
            where | {"job": job, "bucket": bucket, "run_endpoint": run},
        )


def in_bucket(bucket, storage):
    where = f"{'another endpoint' if storage else 'Cloud Storage'}, with fakes of Cloud Run and Pub/Sub"
    return nullcontext((where, {"bucket": bucket}))


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("target")
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
def main(target, pytest_arguments):
    """Test on the job and the staging bucket of the project that `batchmap init` wrote into the folder TARGET.

    If TARGET is gs://BUCKET, test only that storage, which STORAGE_EMULATOR_HOST may put at any endpoint.
    """
    storage, summary = os.environ.get("STORAGE_EMULATOR_HOST", ""), Summary()
    place = in_bucket(target, storage) if target.startswith("gs://") else in_project(Path(target), storage)
    try:
        with place as (where, values):
            values["storage_endpoint"] = storage
            os.environ.update({f"BATCHMAP_TEST_{key.upper()}": value for key, value in values.items()})
            with redirect_stdout(sys.stderr):
                code = pytest.main([str(HERE), "-n", "0", "-m", "service", *pytest_arguments], [summary])
            click.echo(
                "\nFor a bug report, paste what follows. What is above may name your resources.\n", err=True
            )
            click.echo("\n".join(summary.lines(where, code)))
    except BatchmapError as error:
        raise click.ClickException(str(error)) from None
    sys.exit(code)


if __name__ == "__main__":
    main()
