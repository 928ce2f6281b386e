"""A fake of the Cloud Run Admin API v2 (REST) whose jobs really run, as local processes."""

from __future__ import annotations

import os
import re
import string
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random

from batchmap.testing.cloud_run import resources
from batchmap.testing.cloud_run.model import Execution, Job, Template
from batchmap.testing.cloud_run.overrides import apply_overrides, limit_violation, parse_run_request
from batchmap.testing.google_errors import status_body
from batchmap.testing.http import ApiError, FakeService, Json, Request, Response, Route

_QUOTA_WINDOW_SECONDS = 60
_REGION = re.compile(
    r"(africa|asia|australia|europe|me|(north|south)america|us)-(central|(north|south)?(east|west)|north|south)\d+"
)


class FakeCloudRun(FakeService):
    """Cloud Run jobs on a loopback port. Every container also gets the variables in `env`.

    Operations, for `fail()`, `count()` and `on_request`: run, create_job, get_job, delete_job, get_execution,
    list_executions, list_tasks, cancel, get_operation and test_permissions.

    The settings are attributes too. An execution keeps the delays that applied when it was created.
    """

    def __init__(
        self,
        *,
        port: int = 0,
        env: Mapping[str, str] | None = None,
        list_delay: float = 0.0,
        start_delay: float = 0.0,
        never_start: bool = False,
        refuse_queued_cancel: bool = False,
        grace_period: float = 10.0,
        keep_completed: int = 1000,
        page_size: int = 100,
        runs_per_minute: int | None = None,
        reads_per_minute: int | None = None,
    ) -> None:
        super().__init__(port=port)
        self.container_env = dict(env or {})
        self.list_delay = list_delay  # seconds before a new execution shows in lists
        self.start_delay = start_delay  # seconds before its containers start
        self.never_start = never_start  # fail it with no task started, as when the image cannot be pulled
        self.refuse_queued_cancel = refuse_queued_cancel  # answer 400 during start_delay, and run later
        self.grace_period = grace_period  # seconds from SIGTERM to SIGKILL
        self.keep_completed = keep_completed  # for each job; older executions become 404
        self.page_size = page_size
        self.runs_per_minute = runs_per_minute  # the service's default quota is 180
        self.reads_per_minute = reads_per_minute  # and this one is 3,000
        self.peak_live = 0
        self._jobs: dict[str, Job] = {}
        self._executions: dict[str, Execution] = {}
        self._live: list[Execution] = []
        self._operations: dict[str, Execution] = {}
        self._denied: set[str] = set()
        self._quota_use: defaultdict[tuple[str, str], deque[float]] = defaultdict(deque)
        self._execution_ended = threading.Condition(self._lock)
        self._random = Random()  # the global generator belongs to the test, which may have seeded it

    @property
    def env(self) -> dict[str, str]:
        return {"BATCHMAP_CLOUD_RUN_ENDPOINT": self.endpoint, "NO_GCE_CHECK": "true"}

    @property
    def executions(self) -> list[Execution]:
        """Every execution there has been, oldest first, deleted ones included."""
        with self._lock:
            return list(self._executions.values())

    @property
    def live(self) -> list[Execution]:
        with self._lock:
            return list(self._live)

    def add_job(
        self,
        name: str,
        command: Sequence[str | os.PathLike[str]],
        *,
        project: str = "test-project",
        region: str = "us-central1",
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        max_retries: int = 3,
        timeout: float = 600,
        parallelism: int = 0,
        task_count: int = 1,
        sidecars: Sequence[str] = (),
        gpu: bool = False,
        secrets: Mapping[str, str] | None = None,
    ) -> str:
        """Deploy a job, or a new image of it for later executions, and return its full name.

        The container that runs `command` is named "main". It gets `secrets` as variables whose values the API hides.
        As with gcloud's `--set-secrets`, a name that is an absolute path gives a file, which is written there.
        """
        if isinstance(command, str) or not command:
            raise ValueError(f"command must be a list such as ['python', 'worker.py'], not {command!r}.")
        hidden = dict(secrets or {})
        for path in [name for name in hidden if name.startswith("/")]:
            Path(path).write_text(hidden.pop(path), "utf-8")
        template = Template(
            image=f"registry.example/{project}/{name}:{uuid.uuid4().hex[:12]}",
            command=[os.fspath(word) for word in command],
            args=list(args),
            env={**(env or {}), **hidden},
            task_count=task_count,
            parallelism=parallelism,
            max_retries=max_retries,
            timeout=timeout,
            sidecars=tuple(sidecars),
            gpu=gpu,
            secrets=tuple(secrets or ()),
        )
        if violation := limit_violation(template):
            raise ValueError(f"Cloud Run would refuse job {name!r}: {violation}")
        new_job = Job(project, region, name, template)
        with self._lock:
            job = self._jobs.setdefault(new_job.name, new_job)
            if job is not new_job:
                job.template = template
                job.generation += 1
                job.updated_at = time.time()
        return job.name

    def kill(self, execution: Execution | str) -> int:
        """SIGKILL the containers running now, and return how many. The job's retries apply."""
        return self._find(execution).group.kill()

    def cancel(self, execution: Execution | str) -> None:
        """Cancel an execution as a person would in the console. Does nothing once it has ended."""
        self._find(execution).group.cancel()

    def delete(self, execution: Execution | str) -> None:
        """Stop an execution, and answer 404 for it from now on."""
        with self._lock:
            found = self._find(execution)
            found.deleted = True
            found.group.cancel()

    def deny(self, *permissions: str) -> None:
        """Answer 403 to calls that need one of these IAM permissions, such as "run.executions.get"."""
        self._denied.update(permissions)

    def allow(self, *permissions: str) -> None:
        self._denied.difference_update(permissions)

    def wait_idle(self, timeout: float = 60.0) -> None:
        """Wait until every execution has ended, or raise TimeoutError."""
        with self._execution_ended:
            if not self._execution_ended.wait_for(lambda: not self._live, timeout):
                raise TimeoutError(f"Still running after {timeout} s: {self._live}")

    def close(self) -> None:
        super().close()
        with self._lock:
            for execution in self._live:
                execution.group.cancel()
                execution.group.kill()
        self.wait_idle()

    def _find(self, execution: Execution | str) -> Execution:
        if isinstance(execution, Execution):
            return execution
        for candidate in self.executions:
            if execution in (candidate.name, candidate.short_name):
                return candidate
        raise KeyError(f"No execution is named {execution!r}.")

    def _launch(self, job: Job, template: Template) -> Execution:
        execution = Execution(
            job,
            self._unused_short_name(job),
            template,
            base_env=dict(self.container_env),
            list_delay=self.list_delay,
            start_delay=self.start_delay,
            never_start=self.never_start,
            grace_period=self.grace_period,
            lock=self._lock,
            on_end=self._retire,
        )
        job.executions.append(execution)
        self._executions[execution.name] = self._operations[execution.operation_name] = execution
        self._live.append(execution)
        self.peak_live = max(self.peak_live, len(self._live))
        execution.group.start()
        return execution

    def _unused_short_name(self, job: Job) -> str:
        while True:
            suffix = "".join(self._random.choices(string.ascii_lowercase + string.digits, k=5))
            if f"{job.name}/executions/{job.short_name}-{suffix}" not in self._executions:
                return f"{job.short_name}-{suffix}"

    def _retire(self, execution: Execution) -> None:
        self._live.remove(execution)
        completed = [each for each in reversed(execution.job.executions) if each.ended and not each.deleted]
        for expired in completed[self.keep_completed :]:
            expired.deleted = True
        self._execution_ended.notify_all()

    def _routes(self) -> list[Route]:
        location = "projects/[^/]+/locations/[^/]+"
        job = f"{location}/jobs/[^/:]+"
        execution = f"{job}/executions/[^/:]+"
        routes = [
            Route("get_execution", "GET", f"/v2/({execution})", self._get_execution),
            Route("run", "POST", f"/v2/({job}):run", self._run),
            Route("get_job", "GET", f"/v2/({job})", self._get_job),
            Route("create_job", "POST", f"/v2/({location})/jobs", self._create_job),
            Route("delete_job", "DELETE", f"/v2/({job})", self._delete_job),
            Route("list_executions", "GET", f"/v2/({job})/executions", self._list_executions),
            Route("list_tasks", "GET", f"/v2/({execution})/tasks", self._list_tasks),
            Route("cancel", "POST", f"/v2/({execution}):cancel", self._cancel),
            Route("get_operation", "GET", f"/v2/({location}/operations/[^/:]+)", self._get_operation),
            Route("test_permissions", "POST", f"/v2/({job}):testIamPermissions", self._test_permissions),
        ]
        return [route._replace(handler=partial(_in_a_real_region, route.handler)) for route in routes]

    def _error_body(self, error: ApiError) -> Json:
        return status_body(error)

    def _holds(self, permission: str, name: str) -> bool:
        return permission not in self._denied and self._may(permission, name)

    def _require(self, permission: str, name: str) -> None:
        if not self._holds(permission, name):
            raise ApiError(
                403, f"Permission '{permission}' denied on resource '{name}' (or resource may not exist)."
            )

    def _spend_quota(self, metric: str, limit: int | None, name: str) -> None:
        if limit is None:
            return
        now = time.monotonic()
        used = self._quota_use[metric, _location_of(name)]
        while used and used[0] <= now - _QUOTA_WINDOW_SECONDS:
            used.popleft()
        if len(used) >= limit:
            raise ApiError(
                429,
                f"Quota exceeded for quota metric '{metric}' and limit '{metric} per minute per region' "
                "of service 'run.googleapis.com'.",
            )
        used.append(now)

    def _admit_read(self, permission: str, name: str) -> None:
        self._require(permission, name)
        self._spend_quota("Read requests", self.reads_per_minute, name)

    def _existing_job(self, name: str) -> Job:
        if name not in self._jobs:
            raise _not_found("JOB", name)
        return self._jobs[name]

    def _existing_execution(self, name: str) -> Execution:
        execution = self._executions.get(name)
        if execution is None or execution.deleted:
            raise _not_found("EXECUTION", name)
        return execution

    def _page_size(self, request: Request) -> int:
        return min(request.integer("pageSize") or self.page_size, self.page_size)

    def _run(self, request: Request, name: str) -> Response:
        run = parse_run_request(request.json())
        self._require("run.jobs.run", name)
        if run.HasField("overrides"):
            self._require("run.jobs.runWithOverrides", name)
        self._spend_quota("Job run requests", self.runs_per_minute, name)
        job = self._existing_job(name)
        if run.etag not in ("", job.etag):
            raise ApiError(409, f"Conflict for resource '{job.short_name}': the etag is out of date.")
        template = apply_overrides(job.template, run.overrides)
        if run.validate_only:
            return _reply(request, {"name": f"{job.location}/operations/{uuid.uuid4()}"})
        execution = self._launch(job, template)
        return _reply(request, resources.operation_resource(execution.operation_name, execution))

    def _create_job(self, request: Request, parent: str) -> Response:
        """The first container's command runs on this machine, whatever its image."""
        self._require("run.jobs.create", parent)
        _, project, _, region = parent.split("/")
        short_name = request.query.get("jobId", "")
        if f"{parent}/jobs/{short_name}" in self._jobs:
            raise ApiError(409, f"Resource '{short_name}' already exists.", "ALREADY_EXISTS")
        task = request.json().get("template", {}).get("template", {})
        container: Json = next(iter(task.get("containers", [])), {})
        if not (short_name and container.get("image") and container.get("command")):
            raise ApiError(400, "A job needs an id and an image, and on this fake also a command.")
        name = self.add_job(
            short_name,
            container["command"],
            project=project,
            region=region,
            args=container.get("args", ()),
            env={each["name"]: each.get("value", "") for each in container.get("env", ())},
            max_retries=task.get("maxRetries", 3),
            timeout=float(task.get("timeout", "600s").removesuffix("s")),
        )
        return _reply(request, resources.finished_job_operation(self._jobs[name]))

    def _delete_job(self, request: Request, name: str) -> Response:
        self._require("run.jobs.delete", name)
        job = self._existing_job(name)
        for execution in job.executions:
            self.delete(execution)
        del self._jobs[name]
        return _reply(request, resources.finished_job_operation(job))

    def _get_job(self, request: Request, name: str) -> Response:
        self._admit_read("run.jobs.get", name)
        return _reply(request, resources.job_resource(self._existing_job(name)))

    def _get_execution(self, request: Request, name: str) -> Response:
        self._admit_read("run.executions.get", name)
        return _reply(request, resources.execution_resource(self._existing_execution(name)))

    def _list_executions(self, request: Request, parent: str) -> Response:
        self._admit_read("run.executions.list", parent)
        if parent.endswith("/jobs/-"):
            history = [each for each in self.executions if each.job.location == _location_of(parent)]
        else:
            history = self._existing_job(parent).executions
        # The token is a position in the history, which only grows, so new executions cannot shift a page.
        now = time.monotonic()
        newest_first = reversed(list(enumerate(history[: request.integer("pageToken")])))
        visible = [(at, each) for at, each in newest_first if not each.deleted and each.listable_at <= now]
        page = visible[: self._page_size(request)]
        reply = {
            "executions": [resources.execution_resource(execution) for _, execution in page],
            "nextPageToken": str(page[-1][0]) if len(visible) > len(page) else None,
        }
        return _reply(request, reply)

    def _list_tasks(self, request: Request, parent: str) -> Response:
        self._admit_read("run.tasks.list", parent)
        execution = self._existing_execution(parent)
        start = request.integer("pageToken") or 0
        stop = start + self._page_size(request)
        reply = {
            "tasks": [resources.task_resource(execution, task) for task in execution.group.tasks[start:stop]],
            "nextPageToken": str(stop) if stop < execution.task_count else None,
        }
        return _reply(request, reply)

    def _cancel(self, request: Request, name: str) -> Response:
        self._require("run.executions.cancel", name)
        execution = self._existing_execution(name)
        if execution.ended or (self.refuse_queued_cancel and not execution.container_starts):
            message = f"Execution '{execution.short_name}' cannot be cancelled because it is not running."
            raise ApiError(400, message, "FAILED_PRECONDITION")
        if not request.json().get("validateOnly"):
            execution.group.cancel()
        operation_name = f"{execution.job.location}/operations/{uuid.uuid4()}"
        self._operations[operation_name] = execution
        return _reply(request, resources.operation_resource(operation_name, execution))

    def _get_operation(self, request: Request, name: str) -> Response:
        self._admit_read("run.operations.get", name)
        if name not in self._operations:
            raise _not_found("OPERATION", name)
        return _reply(request, resources.operation_resource(name, self._operations[name]))

    def _test_permissions(self, request: Request, name: str) -> Response:
        # IAM's contract for a missing resource is an empty set of permissions, not a 404.
        asked = request.json().get("permissions", []) if name in self._jobs else []
        return _reply(request, {"permissions": [each for each in asked if self._holds(each, name)]})


def _in_a_real_region(handler: Callable[..., Response], request: Request, name: str) -> Response:
    if not _REGION.fullmatch(region := name.split("/")[3]):
        raise ApiError(403, f"Permission denied on 'locations/{region}' (or it may not exist).")
    return handler(request, name)


def _reply(request: Request, resource: Json) -> Response:
    numeric_enums = "enum-encoding=int" in request.query.get("$alt", "")
    return Response.json(resources.to_wire(resource, numeric_enums=numeric_enums))


def _location_of(name: str) -> str:
    return "/".join(name.split("/")[:4])


def _not_found(kind: str, name: str) -> ApiError:
    _, project, _, region, *_, short_name = name.split("/")
    place = f"in region '{region}' in project '{project}'"
    return ApiError(404, f"Resource '{short_name}' of kind '{kind}' {place} does not exist.")
