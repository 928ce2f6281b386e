"""Doctor's checks of a Cloud Run job."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

from google.api_core.exceptions import Forbidden, NotFound
from google.cloud import run_v2

from batchmap.clouds import commands
from batchmap.clouds.gcp import REQUEST_TIMEOUT, explained
from batchmap.model import short_name
from batchmap.records.checks import Check, Result
from batchmap.runners.google import GoogleRunner
from batchmap.text.times import show_duration

_ROLES = {
    "roles/run.jobsExecutorWithOverrides": (
        "run.jobs.run",
        "run.jobs.runWithOverrides",
        "run.executions.cancel",
    ),
    "roles/run.viewer": ("run.jobs.get", "run.executions.get", "run.executions.list", "run.tasks.list"),
}
_DEFAULT_TIMEOUT = timedelta(minutes=10)
_LONGEST_WITH_GPU = timedelta(hours=1)
# Twice the longest start-up that users have recorded.
_SHORTEST_SAFE_TIMEOUT = timedelta(minutes=5)


@dataclass
class JobChecks:
    """That the job exists, what we may do with it, and how its own settings fit."""

    runner: GoogleRunner
    name: str
    container: str

    def all(self) -> list[Check]:
        name, execution = self.name, None
        with explained(
            f"check {name}", missing="it has just been deleted.", role="roles/run.viewer on the job"
        ):
            jobs = self.runner.client(run_v2.JobsClient)
            try:
                execution = jobs.get_job(name=name, timeout=REQUEST_TIMEOUT).template
            except NotFound:
                text = f"There is no Cloud Run job {name}. Correct job=, region= and project=, or create it."
                create = self._gcloud("create", "--image=IMAGE", "--max-retries=0", "--task-timeout=1h")
                return [Check("job", Result.FAILED, text, create)]
            except Forbidden as error:
                if "SERVICE_DISABLED" in f"{error.reason} {error.details}":
                    enable = f"gcloud services enable run.googleapis.com --project={shlex.quote(self.runner.project)}"
                    return [Check("job", Result.FAILED, f"The Cloud Run API is off. {error.message}", enable)]
            try:
                permissions = self._permissions(jobs)
            except Forbidden as error:  # This request needs no role, so the region or project is wrong.
                text = (
                    f"Cloud Run refuses every request for {self.runner.location}, as it does for a region that "
                    f"does not exist. Check the spelling of region= and project=. Google said: {error.message}"
                )
                return [Check("job", Result.FAILED, text, "gcloud run regions list")]
        if execution is None:
            return [
                Check("job", Result.UNCHECKED, f"{name} may not be read, or does not exist."),
                *permissions,
            ]
        return [
            Check("job", Result.OK, f"{name} exists."),
            *permissions,
            *self._container(execution.template),
            self._retries(execution.template),
            *self._parallelism(execution.parallelism),
            self._timeout(execution.template),
        ]

    def _permissions(self, jobs: run_v2.JobsClient) -> list[Check]:
        request = {
            "resource": self.name,
            "permissions": [each for role in _ROLES.values() for each in role],
        }
        held = jobs.test_iam_permissions(request, timeout=REQUEST_TIMEOUT).permissions
        return [
            Check(
                "permissions",
                Result.FAILED,
                f"Missing on the job {short_name(self.name)!r}: {', '.join(lacking)}.",
                self._gcloud("add-iam-policy-binding", *commands.binding(self.runner.google.account(), role)),
            )
            for role, permissions in _ROLES.items()
            if (lacking := [each for each in permissions if each not in held])
        ] or [Check("permissions", Result.OK, "The job may be run, watched and cancelled.")]

    def _container(self, template: run_v2.TaskTemplate) -> Iterator[Check]:
        names, wanted = [container.name for container in template.containers], self.container
        choices = " or ".join(map(repr, names))
        remedy = (
            f"Set container= to the one that does the work: {choices}."
            if any(names)
            else "Remove container=."
        )
        if wanted and wanted not in names:
            yield Check("container", Result.FAILED, f"The job has no container named {wanted!r}. {remedy}")
        elif not wanted and len(names) > 1:
            cause = "The job has several containers, so Cloud Run refuses a launch that names none."
            yield Check("container", Result.FAILED, f"{cause} {remedy}")

    def _retries(self, template: run_v2.TaskTemplate) -> Check:
        if not template.max_retries:
            return Check("retries", Result.OK, "The job leaves retries to batchmap.")
        text = (
            f"Cloud Run tries a failed batch {template.max_retries + 1} times within each of batchmap's attempts, "
            "and a container that writes no receipts repeats its finished files each time."
        )
        return Check("retries", Result.WARNING, text, self._gcloud("update", "--max-retries=0"))

    def _parallelism(self, parallelism: int) -> Iterator[Check]:
        if parallelism > 1:
            tasks = "one task for each file" if self.runner.task_per_file else "one task"
            text = (
                f"The job's parallelism is {parallelism}, but a launch asks for {tasks}. Cloud Run may refuse "
                "a launch with fewer tasks than the parallelism. MAX_RUNNING_JOBS limits how much runs at once."
            )
            yield Check("parallelism", Result.WARNING, text, self._gcloud("update", "--parallelism=0"))

    def _timeout(self, template: run_v2.TaskTemplate) -> Check:
        own = cast(timedelta | None, template.timeout) or _DEFAULT_TIMEOUT
        shown = show_duration(own.total_seconds())
        if timeout := self.runner.timeout:
            setting = f"timeout= ({show_duration(timeout.total_seconds())})"
            if doubt := _doubt_about(timeout, template):
                return Check("timeout", Result.WARNING, f"{setting} {doubt}")
            return Check("timeout", Result.OK, f"{setting} replaces the job's own {shown}.")
        if own > _DEFAULT_TIMEOUT:
            return Check("timeout", Result.OK, f"The job's own {shown} applies to each batch.")
        text = f"The runner has no timeout=, so Cloud Run kills a whole batch after the job's own {shown}."
        return Check("timeout", Result.WARNING, text, self._gcloud("update", "--task-timeout=1h"))

    def _gcloud(self, verb: str, *flags: str) -> str:
        location = (f"--region={self.runner.region}", f"--project={self.runner.project}")
        return shlex.join(["gcloud", "run", "jobs", verb, short_name(self.name), *location, *flags])


def _doubt_about(timeout: timedelta, template: run_v2.TaskTemplate) -> str | None:
    has_gpu = any(each.resources.limits.get("nvidia.com/gpu", "0") != "0" for each in template.containers)
    if has_gpu and timeout > _LONGEST_WITH_GPU:
        return "is over Cloud Run's limit of 1 hour for a job with a GPU. Shorten it, and lower FILES_PER_JOB to fit."
    if timeout < _SHORTEST_SAFE_TIMEOUT:
        return "counts from the launch, and Cloud Run can take minutes to start a container. Give at least 5 minutes."
    return None
