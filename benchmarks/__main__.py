"""Measure batchmap beside its peers, in one run. Prints a Markdown table."""

import logging
import os
import platform
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

import click

BENCHMARKS = {
    "discovery": "benchmarks.discovery:without_latency",
    "latency": "benchmarks.discovery:with_latency",
    "companions": "benchmarks.companions:measure",
    "events": "benchmarks.events:measure",
    "local": "benchmarks.local_files:measure",
    "scale": "benchmarks.scale:discovery",
    "history": "benchmarks.scale:claim",
    "results": "benchmarks.results:measure",
    "fairness": "benchmarks.fairness:measure",
    "packing": "benchmarks.packing:measure",
    "parsing": "benchmarks.parsing:measure",
    "worker": "benchmarks.worker:one_at_a_time",
    "jobs": "benchmarks.worker:side_by_side",
    "memory": "benchmarks.worker:memory",
    "streams": "benchmarks.streams:measure",
    "download-gcs": "benchmarks.transfers:download_gcs",
    "download-s3": "benchmarks.transfers:download_s3",
    "upload-gcs": "benchmarks.transfers:upload_gcs",
    "upload-s3": "benchmarks.transfers:upload_s3",
    "small-files": "benchmarks.small_files:all_new",
    "small-files-new": "benchmarks.small_files:few_new",
    "sftp": "benchmarks.sftp:measure",
    "tidying": "benchmarks.tidying:measure",
    "run": "benchmarks.run_command:measure",
    "interfaces": "benchmarks.interfaces:measure",
    "wake": "benchmarks.wake:measure",
    "heavy-files": "benchmarks.heavy_files:measure",
    "end-to-end": "benchmarks.end_to_end:measure",
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
def main(names: tuple[str, ...]) -> None:
    os.environ.update(
        NO_GCE_CHECK="true",
        AWS_EC2_METADATA_DISABLED="true",
        RUNTIME__DLTHUB_TELEMETRY="false",
        # dlt would look every setting up in Airflow, which is installed here.
        PROVIDERS__ENABLE_AIRFLOW_SECRETS="false",
        AIRFLOW_HOME=click.get_current_context().with_resource(TemporaryDirectory()),
        # Otherwise gcsfs asks Google, over gRPC, what kind of bucket it is.
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )
    logging.disable(logging.WARNING)
    click.echo(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    click.echo("| Work | batchmap | Beside | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for name in names or BENCHMARKS:
        for row in resolve_name(BENCHMARKS[name])():
            click.echo(row)


if __name__ == "__main__":
    main()
