"""Running each batch as one Cloud Batch job."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from batchmap.clouds import commands
from batchmap.clouds.gcp import REQUEST_TIMEOUT, explained
from batchmap.errors import ConfigError, missing_extra
from batchmap.model import Ending, Handle, Outcome
from batchmap.protocol import SECRET_VARIABLE
from batchmap.runners.google import GoogleRunner
from batchmap.runners.invocation import OWN_VARIABLES, Launch, checked_arguments
from batchmap.text.times import Duration

if TYPE_CHECKING:
    from google.cloud import batch_v1

_CONSOLE = "https://console.cloud.google.com/batch/jobsDetail/regions"
# A job's id holds 63 characters, of which the token and its hyphen take 25.
_NAME = re.compile(r"[a-z][a-z0-9-]{0,37}")
# Batch's reserved exit codes for a VM that was pre-empted, rebooted or recreated. One that went silent
# (50002) is not among them, because a file that exhausts the memory does that too.
_VM_LOST = (50001, 50003, 50006)
_RAN_TOO_LONG = 50005
_MOST_RETRIES = 10
_MACHINES_WITH_GPUS = re.compile(r"[ag]\d")


class CloudBatch(GoogleRunner):
    """Run each batch as one Cloud Batch job, on VMs that exist only for it.

    Args:
        image: The container image.
        region: Where jobs run.
        staging: A `gs://` folder for manifests and receipts, which Airflow and the job can both write.
        command: Replaces the image's entrypoint.
        args: Replaces the image's arguments. An argument `{keys...}` becomes one for each key.
            Here and in `env`, `{keys}` becomes the batch's keys, joined by commas.
        name: What each job's id starts with.
        machine_type: By default Batch picks one that fits `cpus` and `memory_gb`.
        cpus: For each task. Batch's default is 2.
        memory_gb: For each task. Batch's default is about 2.
        boot_disk_gb: It holds the image and the downloaded files.
        gpu: A type to attach, such as `nvidia-tesla-t4`. A and G machine types bring their own.
        gpu_count: How many of that type each VM gets.
        spot: Use Spot VMs. A pre-emption uses none of a file's attempts.
        preemption_retries: How often Batch itself restarts a task that lost its VM.
        service_account: The VMs' identity. By default, Compute Engine's default account.
        network: A VPC's name or path.
        subnetwork: A subnet's name or path.
        external_ip: Without one, the subnet needs Private Google Access or Cloud NAT.
        secrets: Environment variables that Batch fills, each from a Secret Manager version's path.
        labels: For the job and its VMs.
        task_per_file: Run one task for each file, side by side, within the job.
        timeout: The longest a job may live, including its wait for VMs.

    The other arguments are those of `CloudRun`.
    """

    endpoint_variable = "BATCHMAP_CLOUD_BATCH_ENDPOINT"

    def __init__(
        self,
        image: str,
        *,
        region: str,
        staging: str | os.PathLike[str],
        project: str | None = None,
        command: Sequence[object] | None = None,
        args: Sequence[object] | None = None,
        env: Mapping[str, object] | None = None,
        name: str = "batchmap",
        machine_type: str | None = None,
        cpus: float | None = None,
        memory_gb: float | None = None,
        boot_disk_gb: int | None = None,
        gpu: str | None = None,
        gpu_count: int = 1,
        spot: bool = False,
        preemption_retries: int = 3,
        service_account: str | None = None,
        network: str | None = None,
        subnetwork: str | None = None,
        external_ip: bool = True,
        secrets: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        task_per_file: bool = False,
        receipts: bool | None = None,
        poll_interval: Duration = 20,
        launch_grace: Duration = 120,
        gcp_conn_id: str | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
        endpoint: str | None = None,
    ) -> None:
        self.image = image.strip()
        self.command = checked_arguments(command or (), "command=")
        self.name = name.strip().lower().replace("_", "-")
        self.preemption_retries = preemption_retries
        self.service_account = service_account
        self.network, self.subnetwork, self.external_ip = network, subnetwork, external_ip
        self.secrets, self.labels = dict(secrets or {}), dict(labels or {})
        # In a request, zero or None leaves Batch's default.
        self._resources = {
            "cpu_milli": _size(cpus, "cpus=", 1000),
            "memory_mib": _size(memory_gb, "memory_gb=", 1024),
        }
        machine, gpu = (machine_type or "").strip().lower(), (gpu or "").strip().lower()
        gpus = {"type_": gpu, "count": _size(gpu_count, "gpu_count=")}
        self._instance = {
            "policy": {
                "machine_type": machine,
                "provisioning_model": "SPOT" if spot else "STANDARD",
                "accelerators": [gpus] if gpu else [],
                "boot_disk": None
                if boot_disk_gb is None
                else {"size_gb": _size(boot_disk_gb, "boot_disk_gb=")},
            },
            "install_gpu_drivers": bool(gpu or _MACHINES_WITH_GPUS.match(machine)),
        }
        super().__init__(
            region=region,
            staging=staging,
            project=project,
            env=env,
            args=args,
            timeout=timeout,
            task_per_file=task_per_file,
            receipts=receipts,
            poll_interval=poll_interval,
            launch_grace=launch_grace,
            gcp_conn_id=gcp_conn_id,
            impersonation_chain=impersonation_chain,
            endpoint=endpoint,
        )
        self._check()

    def __repr__(self) -> str:
        return f"CloudBatch(image={self.image!r}, region={self.region!r})"

    @property
    def words(self) -> list[str]:
        return [*self.command, *super().words]

    def grant_command(self) -> str:
        return commands.grant_in_project(self.project, self.google.account(), "roles/batch.jobsEditor")

    def launch(self, launch: Launch) -> Handle:
        job = {
            "task_groups": [
                {
                    "task_spec": self._task(launch),
                    "task_count": len(launch.items) if self.task_per_file else 1,
                }
            ],
            "allocation_policy": self._allocation(),
            "labels": self.labels,
            "logs_policy": {"destination": "CLOUD_LOGGING"},
        }
        request = {"parent": self.location, "job_id": f"{self.name}-{launch.token}", "job": job}
        with self._explained("create", "roles/batch.jobsEditor and roles/iam.serviceAccountUser"):
            self._batch.create_job(request, retry=None, timeout=REQUEST_TIMEOUT)
        return self.handle_of(launch.token)

    def find(self, token: str, sent_at: datetime) -> Handle | None:
        handle = self.handle_of(token)
        return None if self._job(handle) is None else handle

    def handle_of(self, owner: str) -> Handle:
        page = f"{_CONSOLE}/{self.region}/jobs/{self.name}-{owner}"
        return Handle(
            f"{self.location}/jobs/{self.name}-{owner}",
            f"{page}/details?project={self.project}",
            f"{page}/logs?project={self.project}",
            self.image,  # Batch reports an image as it was given, and never its digest.
        )

    def poll(self, handle: Handle) -> Ending | None:
        if (job := self._job(handle)) is None:
            return Ending(Outcome.UNKNOWN, "Cloud Batch no longer knows the job. It may have been deleted.")
        at = next((cast(datetime, each.event_time) for each in reversed(job.status.status_events)), None)
        match job.status.state.name:
            case "SUCCEEDED":
                return Ending(Outcome.SUCCEEDED, at=at)
            case "CANCELLED":
                started = _any_ran(self._tasks(job))
                return Ending(Outcome.CANCELLED, "The job was cancelled.", started=started, at=at)
            case "FAILED":
                return replace(self._failure(job), at=at)
        return None

    def has_ended(self, handle: Handle) -> bool:
        job = self._job(handle)
        return job is None or job.status.state.name in ("SUCCEEDED", "CANCELLED", "FAILED")

    def cancel(self, handle: Handle) -> bool:
        from google.api_core.exceptions import BadRequest, NotFound

        with self._explained("cancel", "roles/batch.jobsEditor"), suppress(BadRequest, NotFound):
            self._batch.cancel_job(name=handle.name, timeout=REQUEST_TIMEOUT)
        return True  # Batch cancels queued jobs too.

    def _check(self) -> None:
        if not self.image:
            raise ConfigError("image= is empty. Give one such as 'us-docker.pkg.dev/project/jobs/render:1'.")
        if not _NAME.fullmatch(self.name):
            raise ConfigError(
                f"name= is {self.name!r}. Use up to 38 letters, digits and hyphens, a letter first."
            )
        if self.preemption_retries not in range(_MOST_RETRIES + 1):
            raise ConfigError(f"preemption_retries= is {self.preemption_retries!r}. Batch allows 0 to 10.")
        if not self.external_ip and not (self.network and self.subnetwork):
            raise ConfigError("external_ip=False needs both network= and subnetwork=.")
        for variable, path in self.secrets.items():
            if variable in OWN_VARIABLES:
                raise ConfigError(
                    f"secrets= sets {variable}, which batchmap sets itself. Choose another name."
                )
            if not re.fullmatch(r"projects/[^/]+/secrets/[^/]+/versions/[^/]+", path):
                raise ConfigError(
                    f"secrets= must give {variable} a path such as 'projects/P/secrets/NAME/versions/latest'."
                )

    def _task(self, launch: Launch) -> dict[str, Any]:
        words = self.command_for(launch)
        entrypoint = words.pop(0) if self.command else ""
        # The worker tells a secret by its variable's name, so each comes a second time under one that it masks.
        to_mask = {SECRET_VARIABLE + name: path for name, path in self.secrets.items()}
        return {
            "runnables": [
                {"container": {"image_uri": self.image, "entrypoint": entrypoint, "commands": words}}
            ],
            "environment": {
                "variables": self.environment(launch),
                "secret_variables": self.secrets | to_mask,
            },
            "compute_resource": self._resources,
            "max_run_duration": self._time_limit,
            # With this policy, no other failure is retried: the ledger counts those attempts.
            "max_retry_count": self.preemption_retries,
            "lifecycle_policies": [{"action": "RETRY_TASK", "action_condition": {"exit_codes": _VM_LOST}}],
        }

    def _allocation(self) -> dict[str, Any]:
        interface = {
            "network": self._path("global/networks", self.network),
            "subnetwork": self._path(f"regions/{self.region}/subnetworks", self.subnetwork),
            "no_external_ip_address": not self.external_ip,
        }
        return {
            "instances": [self._instance],
            "labels": self.labels,
            "service_account": {"email": self.service_account.strip()} if self.service_account else None,
            "network": {"network_interfaces": [interface]} if self.network or self.subnetwork else None,
        }

    def _path(self, collection: str, name: str | None) -> str:
        name = (name or "").strip()
        return f"projects/{self.project}/{collection}/{name}" if name and "/" not in name else name

    def _job(self, handle: Handle) -> batch_v1.Job | None:
        from google.api_core.exceptions import NotFound

        with self._explained("read", "roles/batch.jobsViewer"), suppress(NotFound):
            return self._batch.get_job(name=handle.name, retry=None, timeout=REQUEST_TIMEOUT)
        return None

    def _tasks(self, job: batch_v1.Job) -> list[batch_v1.Task]:
        with self._explained("list the tasks of", "roles/batch.jobsViewer"):
            return list(self._batch.list_tasks(parent=job.task_groups[0].name, timeout=REQUEST_TIMEOUT))

    def _failure(self, job: batch_v1.Job) -> Ending:
        tasks = self._tasks(job)
        # Only a task's own events have exit codes. Those of its earlier tries come first.
        exits = {
            int(task.name.rpartition("/")[2]): event
            for task in tasks
            if task.status.state.name == "FAILED"
            for event in task.status.status_events
            if event.task_execution.exit_code
        }
        by_code = {event.task_execution.exit_code: event.description for event in exits.values()}
        if lost := [description for code, description in by_code.items() if code in _VM_LOST]:
            return Ending(Outcome.PREEMPTED, f"The job lost its VM. {lost[0]}")
        errors = {index: event.description for index, event in exits.items()}
        said = next(iter(errors.values()), None) or " ".join(
            event.description for event in job.status.status_events[-2:]
        )
        if not exits and not _any_ran(tasks):
            return Ending(Outcome.NEVER_STARTED, f"The container never started. {said}".strip())
        return Ending(Outcome.TIMED_OUT if _RAN_TOO_LONG in by_code else Outcome.FAILED, said or None, errors)

    def _explained(self, verb: str, role: str) -> AbstractContextManager[None]:
        return explained(
            f"{verb} a Cloud Batch job",
            missing=f"there is no {self.location}. Correct region= and project=.",
            role=role,
        )

    def _arguments(self) -> dict[str, Any]:
        return {"image": self.image, "name": self.name, **super()._arguments()}

    @property
    def _batch(self) -> batch_v1.BatchServiceClient:
        try:
            from google.cloud.batch_v1 import BatchServiceClient
        except ImportError:
            raise missing_extra("batch", "CloudBatch") from None
        return self.client(BatchServiceClient)


def _any_ran(tasks: Sequence[batch_v1.Task]) -> bool:
    return any(event.task_state.name == "RUNNING" for task in tasks for event in task.status.status_events)


def _size(size: float | str | None, setting: str, units: int = 1) -> int:
    if size is None:
        return 0
    with suppress(TypeError, ValueError):
        if 0 < float(size) < 1e6:
            return round(float(size) * units)
    raise ConfigError(f"{setting} is {size!r}. Give a number above zero, without a unit.")
