"""The jobs and executions that the fake Cloud Run holds."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from batchmap.testing.containers import ContainerSpec, Outcome, TaskGroup

CONTAINER_NAME = "main"


@dataclass(frozen=True)
class Template:
    """What a job runs. An execution has its own copy, with the overrides applied."""

    image: str
    command: list[str]
    args: list[str]
    env: dict[str, str]
    task_count: int
    parallelism: int
    max_retries: int
    timeout: float
    sidecars: tuple[str, ...] = ()  # only their names: they do not run
    gpu: bool = False
    secrets: tuple[str, ...] = ()  # the names in `env`, and the paths, that Secret Manager fills


@dataclass
class Job:
    project: str
    region: str
    short_name: str
    template: Template
    generation: int = 1
    uid: str = field(default_factory=lambda: str(uuid.uuid4()))
    created_at: float = field(default_factory=time.time)
    updated_at: float = field(default_factory=time.time)
    executions: list[Execution] = field(default_factory=list)  # oldest first, deleted ones included

    @property
    def location(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    @property
    def name(self) -> str:
        return f"{self.location}/jobs/{self.short_name}"

    @property
    def etag(self) -> str:
        return f'"{self.uid}/{self.generation}"'


class Execution:
    """One run of a job, as tests see it. `env` is the job's environment merged with the overrides."""

    def __init__(
        self,
        job: Job,
        short_name: str,
        template: Template,
        *,
        base_env: dict[str, str],
        list_delay: float,
        start_delay: float,
        never_start: bool,
        grace_period: float,
        lock: threading.RLock,
        on_end: Callable[[Execution], None],
    ) -> None:
        self.job = job
        self.short_name = short_name
        self.name = f"{job.name}/executions/{short_name}"
        self.uid = str(uuid.uuid4())
        self.operation_name = f"{job.location}/operations/{uuid.uuid4()}"
        self.template = template
        self.env = template.env
        self.args = template.args
        self.task_count = template.task_count
        self.timeout = template.timeout
        self.created_at = time.time()
        self.listable_at = time.monotonic() + list_delay
        self.deleted = False
        self.counts_failures_as_cancelled = False  # as some of the service's replies do
        self._base_env = base_env
        spec = ContainerSpec(
            argv=[*template.command, *template.args],
            env=self._container_env,
            task_count=template.task_count,
            parallelism=template.parallelism,
            max_retries=template.max_retries,
            timeout=template.timeout,
            grace_period=grace_period,
            start_delay=start_delay,
            never_start=never_start,
        )
        self.group = TaskGroup(spec, lock, lambda: on_end(self))

    @property
    def ended(self) -> bool:
        return self.group.ended_at is not None

    @property
    def succeeded(self) -> bool:
        return self.count(Outcome.SUCCEEDED) == self.task_count

    @property
    def cancelled(self) -> bool:
        """Whether it was told to stop before it ended. Its containers may still be shutting down."""
        return self.group.cancel_requested

    @property
    def container_starts(self) -> int:
        return sum(task.container_starts for task in self.group.tasks)

    @property
    def output(self) -> str:
        return self.group.output

    def count(self, *outcomes: Outcome) -> int:
        """How many tasks ended in one of these ways."""
        return sum(task.outcome in outcomes for task in self.group.tasks)

    def __repr__(self) -> str:
        outcomes = ", ".join(task.outcome.name if task.outcome else "LIVE" for task in self.group.tasks)
        return f"<Execution {self.short_name}: {outcomes}>"

    def _container_env(self, index: int, attempt: int) -> dict[str, str]:
        return {
            **self._base_env,
            **self.env,
            "CLOUD_RUN_JOB": self.job.short_name,
            "CLOUD_RUN_EXECUTION": self.short_name,
            "CLOUD_RUN_TASK_INDEX": str(index),
            "CLOUD_RUN_TASK_COUNT": str(self.task_count),
            "CLOUD_RUN_TASK_ATTEMPT": str(attempt),
        }
