"""The platforms that run jobs: how a runner's settings name a job there, and how a job tells where it is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from batchmap.model import LOGIN_PREFIX
from batchmap.protocol import EXECUTION_VARIABLE


class Platform(NamedTuple):
    # The settings of its runner that say which job is started.
    job_settings: tuple[str, ...] = ()
    # Variables that it sets in a container. Any of them means that the container's disk ends with the job.
    markers: tuple[str, ...] = ()
    # The variables that hold the execution's name, and the task's number within the execution.
    execution: str = ""
    task_index: str = ""


# The ledger stores a job's settings in the order in which they first appear here, so add rows at the end.
PLATFORMS = {
    "Cloud Run": Platform(
        job_settings=("project", "region", "job"),
        markers=("CLOUD_RUN_EXECUTION", "K_SERVICE"),
        execution="CLOUD_RUN_EXECUTION",
        task_index="CLOUD_RUN_TASK_INDEX",
    ),
    "Cloud Batch": Platform(
        job_settings=("project", "region", "image"),
        markers=("BATCH_TASK_INDEX",),
        task_index="BATCH_TASK_INDEX",
    ),
    "EMR": Platform(job_settings=("region", "cluster")),
    "Kubernetes": Platform(markers=("KUBERNETES_SERVICE_HOST",)),
    "ECS": Platform(markers=("ECS_CONTAINER_METADATA_URI_V4",)),
    "AWS Batch": Platform(markers=("AWS_BATCH_JOB_ID",)),
    "AWS Lambda": Platform(markers=("AWS_LAMBDA_FUNCTION_NAME",)),
    "Azure Container Apps": Platform(markers=("CONTAINER_APP_JOB_NAME",)),
}
_JOB_SETTINGS = dict.fromkeys(["kind", *(name for each in PLATFORMS.values() for name in each.job_settings)])


def job_name(runner: Mapping[str, object]) -> str:
    """Text that is equal for two runners' stored settings if they start the same job."""
    return " ".join(str(runner[name]) for name in _JOB_SETTINGS if name in runner)


def execution_name() -> str | None:
    """The name of the execution that this process belongs to, as the user or else the platform gives it."""
    return _first_set([EXECUTION_VARIABLE, *(each.execution for each in PLATFORMS.values())])


def task_index() -> int:
    """Which of its execution's tasks this process is."""
    return int(_first_set(each.task_index for each in PLATFORMS.values()) or 0)


def discards_disk() -> bool:
    """Whether this process is on a platform that discards a container's own disk when it ends."""
    return any(name in os.environ for each in PLATFORMS.values() for name in each.markers)


def mount_of(path: Path) -> str:
    """The line of /proc/self/mountinfo for a real path, or nothing where there is no such table."""
    table = Path("/proc/self/mountinfo")
    lines = os.fsdecode(table.read_bytes()).splitlines() if os.access(table, os.R_OK) else []
    mounts = {Path(line.split(" ")[4].replace(r"\040", " ")): line for line in lines}
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), "")


def environment_with(login: Mapping[str, str]) -> dict[str, str]:
    """For a child process: our variables, with that login in place of any that they hold."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(LOGIN_PREFIX)}
    return kept | {LOGIN_PREFIX + name.upper(): value for name, value in login.items() if name.isidentifier()}


def _first_set(variables: Iterable[str]) -> str | None:
    return next((value for name in variables if name and (value := os.environ.get(name))), None)
