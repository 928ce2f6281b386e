"""Running each batch as one execution of a Cloud Run job."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, cast

from batchmap.clouds.gcp import REQUEST_TIMEOUT, explained
from batchmap.errors import ConfigError, Denied, NotThere, Throttled, Unavailable
from batchmap.limits import parse_limit
from batchmap.model import Ending, Handle, Outcome
from batchmap.protocol import TOKEN_VARIABLE
from batchmap.runners.base import CLOCK_SKEW
from batchmap.runners.google import GoogleRunner
from batchmap.runners.invocation import Launch
from batchmap.text.times import Duration

if TYPE_CHECKING:
    from google.cloud import run_v2

    from batchmap.records.checks import Check

_CONSOLE = "https://console.cloud.google.com/run/jobs/executions/details"
_LONGEST_TIMEOUT = timedelta(hours=168)
_RESERVED_NAME = re.compile(r"PORT|CLOUD_RUN_(JOB|EXECUTION|TASK_(INDEX|COUNT|ATTEMPT))|X_GOOGLE_.*")
_PAGE_SIZE = 100
# Seconds. The read before a launch uses up part of its `launch_grace`.
_JOB_READ_TIMEOUT = 15.0
# The usual quota is 180 for each project and region; the rest is left for other callers.
_LAUNCHES_PER_MINUTE = 150


class CloudRun(GoogleRunner):
    """Run each batch as one execution of an existing Cloud Run job.

    Args:
        job: The job's short name.
        region: The job's region.
        staging: A `gs://` folder for manifests and receipts, which Airflow and the job can both write.
        project: By default, the project of the credentials.
        container: The name of the container that does the work. A job with sidecars needs it.
        env: Added to the container's environment. Pass a secret's name, not its value.
            `{keys}` becomes the batch's keys, joined by commas.
        args: Replaces the container's arguments. An argument `{keys...}` becomes one for each key.
        timeout: The longest an execution may live, counted from its launch, so with its start-up. By
            default only the job's own timeout applies.
        task_per_file: Run one task for each file, side by side, within the execution.
        receipts: Whether the job writes receipts, as batchmap's worker does. If it does, an exit code
            alone proves nothing. By default this is learned from the first receipt.
        poll_interval: The shortest time between polls, which grows with the execution's age. By default it is
            10 s with many live executions, and less with few.
        launch_grace: How long to look for a launch whose reply was lost before launching again.
        launches_per_minute: Launch only while the ledger's pipelines have together launched fewer in this
            project and region in the last minute. Keep it below your quota of job runs.
        gcp_conn_id: An Airflow connection. By default `google_cloud_default` if it exists, and
            otherwise Google's default credentials.
        impersonation_chain: A service account to act as, or a chain of them.
        endpoint: Another address for the API. An `http://` one gets no credentials, and `staging`
            may then be a local folder.
    """

    most_arguments = 1000
    endpoint_variable = "BATCHMAP_CLOUD_RUN_ENDPOINT"

    def __init__(
        self,
        job: str,
        *,
        region: str,
        staging: str | os.PathLike[str],
        project: str | None = None,
        container: str | None = None,
        env: Mapping[str, object] | None = None,
        args: Sequence[object] | None = None,
        timeout: Duration | None = None,
        task_per_file: bool = False,
        receipts: bool | None = None,
        poll_interval: Duration | None = None,
        launch_grace: Duration = 120,
        launches_per_minute: int | str = _LAUNCHES_PER_MINUTE,
        gcp_conn_id: str | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
        endpoint: str | None = None,
    ) -> None:
        super().__init__(
            region=region,
            staging=staging,
            project=project,
            env=env,
            args=args,
            timeout=timeout,
            task_per_file=task_per_file,
            receipts=receipts,
            poll_interval=10 if poll_interval is None else poll_interval,
            launch_grace=launch_grace,
            gcp_conn_id=gcp_conn_id,
            impersonation_chain=impersonation_chain,
            endpoint=endpoint,
        )
        self.few_executions = 25 if poll_interval is None else 0
        self.job = job.strip()
        self.container = (container or "").strip()
        self.launches_per_minute = parse_limit(
            "launches_per_minute", launches_per_minute, "launches_per_minute="
        )
        if not re.fullmatch(r"[\w-]+", self.job):
            raise ConfigError(f"job= is {job!r}. Give the job's short name, with region= and project= apart.")
        if reserved := next(filter(_RESERVED_NAME.fullmatch, self.env), None):
            raise ConfigError(f"env= sets {reserved}, which Cloud Run reserves. Choose another name.")
        if self.timeout and self.timeout > _LONGEST_TIMEOUT:
            raise ConfigError("timeout= is over Cloud Run's limit of 168 hours. Shorten it.")

    def __repr__(self) -> str:
        return f"CloudRun(job={self.job!r}, region={self.region!r})"

    @property
    def job_name(self) -> str:
        return f"{self.location}/jobs/{self.job}"

    @property
    def quota_scope(self) -> str:
        return f"run/{self.location}"

    def checks(self) -> Iterator[Check]:
        from batchmap.runners.cloud_run_checks import JobChecks

        yield from JobChecks(self, self.job_name, self.container).all()

    def launch(self, launch: Launch) -> Handle:
        from google.cloud.run_v2 import JobsClient

        from batchmap.text.masking import MASK_VARIABLE

        variables = self.environment(launch)
        if self.receipts is not False and (secrets := self._attached_secrets()):
            variables[MASK_VARIABLE] = "\n".join(secrets)
        env = [{"name": name, "value": value} for name, value in variables.items()]
        args = self.command_for(launch)
        container = {"name": self.container, "env": env, "args": args, "clear_args": self.args == []}
        overrides = {
            "container_overrides": [container],
            # Always set: a job defined with several tasks would run the whole batch in each.
            "task_count": len(launch.items) if self.task_per_file else 1,
            "timeout": self._time_limit,
        }
        with self._explained("run", "roles/run.jobsExecutorWithOverrides"):
            request = {"name": self.job_name, "overrides": overrides}
            operation = self.client(JobsClient).run_job(request, retry=None, timeout=REQUEST_TIMEOUT)
        return self._handle(operation.metadata.name, operation.metadata.log_uri)

    def _attached_secrets(self) -> list[str]:
        """The variables and files that Secret Manager fills. Inside the container they look like any other."""
        from google.cloud.run_v2 import JobsClient

        try:
            with self._explained("read", "roles/run.viewer"):
                job = self.client(JobsClient).get_job(name=self.job_name, timeout=_JOB_READ_TIMEOUT)
        except (Denied, NotThere):
            return []  # The launch says more, or succeeds under a role that may not read the job.
        except Unavailable as error:  # Nothing was launched, so there is nothing to look for.
            raise Throttled(*error.args) from None
        task = job.template.template
        names = [
            variable.name for each in task.containers for variable in each.env if "value_source" in variable
        ]
        secrets = {volume.name: volume.secret for volume in task.volumes if "secret" in volume}
        for mount in (mount for each in task.containers for mount in each.volume_mounts):
            if secret := secrets.get(mount.name):
                files = [item.path for item in secret.items] or [secret.secret.rpartition("/")[2]]
                names += [f"{mount.mount_path}/{file}" for file in files]
        return names

    def _rewritten_in(self, key: str) -> str | None:
        """Cloud Run's docs have said both that `$(NAME)` is expanded and that it is not, so no escape is safe."""
        return next((text for text in ("$(", "$$") if text in key), None)

    def find(self, token: str, sent_at: datetime) -> Handle | None:
        with self._explained("list the executions of", "roles/run.viewer"):
            request = {"parent": self.job_name, "page_size": _PAGE_SIZE}
            for execution in self._executions.list_executions(request, timeout=REQUEST_TIMEOUT):
                if cast(datetime, execution.create_time) < sent_at - CLOCK_SKEW:  # Newest come first.
                    break
                env = (variable for container in execution.template.containers for variable in container.env)
                if any(variable.name == TOKEN_VARIABLE and variable.value == token for variable in env):
                    return self._handle(execution.name, execution.log_uri)
        return None

    def handle_of(self, owner: str) -> Handle:
        return self._handle(f"{self.job_name}/executions/{owner.rpartition('/')[2]}", None)

    def poll(self, handle: Handle) -> Ending | None:
        from google.api_core.exceptions import NotFound

        if (execution := self._execution(handle)) is not None:
            if not _is_over(execution):
                return None
            with self._explained("read an execution of", "roles/run.viewer"), suppress(NotFound):
                return replace(self._ending(execution), at=cast(datetime | None, execution.completion_time))
        return Ending(Outcome.UNKNOWN, "Cloud Run no longer knows the execution. It may have been deleted.")

    def has_ended(self, handle: Handle) -> bool:
        execution = self._execution(handle)
        return execution is None or _is_over(execution)

    def cancel(self, handle: Handle) -> bool:
        from google.api_core.exceptions import BadRequest, NotFound

        with self._explained("cancel", "roles/run.jobsExecutorWithOverrides"), suppress(BadRequest, NotFound):
            self._executions.cancel_execution(name=handle.name, timeout=REQUEST_TIMEOUT)
            return True
        # One that has ended gets a 400, but so may one that is queued for capacity and will still run.
        execution = self._execution(handle)
        return (
            execution is None or _is_over(execution) or _has_started(execution) or execution.running_count > 0
        )

    def _execution(self, handle: Handle) -> run_v2.Execution | None:
        from google.api_core.exceptions import NotFound

        with self._explained("read an execution of", "roles/run.viewer"), suppress(NotFound):
            execution = self._executions.get_execution(name=handle.name, timeout=REQUEST_TIMEOUT)
            # At first it has only the image's tag, which may move.
            if "@" in (image := _image_of(execution)) or _is_over(execution):
                self.images_seen[handle.name] = image
            return execution
        return None

    def _ending(self, execution: run_v2.Execution) -> Ending:
        from google.cloud.run_v2 import Condition, TasksClient

        completed = _condition(execution, "Completed")
        # A cancelled execution can finish without an error, so the count must agree.
        all_succeeded = 0 < execution.task_count == execution.succeeded_count
        if completed.state == Condition.State.CONDITION_SUCCEEDED and all_succeeded:
            return Ending(Outcome.SUCCEEDED)
        if _was_cancelled(execution):
            return Ending(Outcome.CANCELLED, "The execution was cancelled.", started=_has_started(execution))
        request = {"parent": execution.name, "page_size": _PAGE_SIZE}
        tasks = list(self.client(TasksClient).list_tasks(request, timeout=REQUEST_TIMEOUT))
        ran = [task for task in tasks if task.start_time or task.last_attempt_result.exit_code]
        if not ran:
            return Ending(Outcome.NEVER_STARTED, f"The container never started. {completed.message}".strip())
        # A killed task has no exit code, which reads as 0, so only the status tells.
        failed = {task.index: _task_error(task) for task in ran if task.last_attempt_result.status.code}
        return Ending(Outcome.FAILED, next(iter(failed.values()), completed.message or None), failed)

    def _handle(self, name: str, log_uri: str | None) -> Handle:
        page = f"{_CONSOLE}/{self.region}/{name.rpartition('/')[2]}"
        return Handle(
            name, f"{page}/tasks?project={self.project}", log_uri or f"{page}/logs?project={self.project}"
        )

    def _explained(self, verb: str, role: str) -> AbstractContextManager[None]:
        return explained(
            f"{verb} the Cloud Run job {self.job!r}",
            missing=f"there is no {self.job_name}. Correct job=, region= and project=, or create the job.",
            role=f"{role} on the job",
            hints={
                403: f"A misspelt region= gets the same answer, so check {self.region!r} too.",
                429: "If the quota is that of job runs, set launches_per_minute= below it."
                if verb == "run"
                else "",
            },
        )

    def _arguments(self) -> dict[str, Any]:
        return {"job": self.job, **super()._arguments()}

    @property
    def _executions(self) -> run_v2.ExecutionsClient:
        from google.cloud.run_v2 import ExecutionsClient

        return self.client(ExecutionsClient)


def _image_of(execution: run_v2.Execution) -> str:
    """Of the container that was given the work. A runner rebuilt from the ledger does not know its name."""
    containers = execution.template.containers
    return next((each.image for each in containers if TOKEN_VARIABLE in {v.name for v in each.env}), "")


def _condition(execution: run_v2.Execution, kind: str) -> run_v2.Condition:
    from google.cloud.run_v2 import Condition

    return next((each for each in execution.conditions if each.type_ == kind), Condition())


def _has_started(execution: run_v2.Execution) -> bool:
    """The start time does not tell, since it is set even while the execution waits for capacity."""
    from google.cloud.run_v2 import Condition

    return _condition(execution, "Started").state == Condition.State.CONDITION_SUCCEEDED


def _was_cancelled(execution: run_v2.Execution) -> bool:
    from google.cloud.run_v2 import Condition

    reason, reasons = _condition(execution, "Completed").execution_reason, Condition.ExecutionReason
    if reason in (reasons.CANCELLED, reasons.DELETED):
        return True
    # An execution that failed can count cancelled tasks too.
    failed = execution.failed_count > 0 or reason == reasons.NON_ZERO_EXIT_CODE
    return execution.cancelled_count > 0 and not failed


def _is_over(execution: run_v2.Execution) -> bool:
    from google.cloud.run_v2 import Condition

    completed = _condition(execution, "Completed")
    terminal = completed.state in (Condition.State.CONDITION_SUCCEEDED, Condition.State.CONDITION_FAILED)
    cancelling = completed.execution_reason == Condition.ExecutionReason.CANCELLING
    return terminal and not execution.running_count and not cancelling


def _task_error(task: run_v2.Task) -> str:
    result = task.last_attempt_result
    how = f"exited with code {result.exit_code}" if result.exit_code else "was stopped"
    return f"The container {how}. {result.status.message}".strip()
