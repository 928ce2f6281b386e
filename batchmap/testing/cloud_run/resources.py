"""The JSON resources of the Cloud Run Admin API v2.

They are plain dicts because the fake must send fields, such as termSignal, that older clients' types lack.
"""

from __future__ import annotations

import hashlib
import uuid
from dataclasses import replace
from enum import Enum
from pathlib import PurePosixPath
from typing import Any

from google.cloud.run_v2 import Condition
from google.rpc import code_pb2  # type: ignore[import-untyped, unused-ignore]

from batchmap.testing.cloud_run.model import CONTAINER_NAME, Execution, Job, Template
from batchmap.testing.containers import Attempt, Outcome, Task
from batchmap.testing.http import Json, rfc3339

_EXECUTION_TYPE = "type.googleapis.com/google.cloud.run.v2.Execution"
_FAILURES = (Outcome.FAILED, Outcome.TIMED_OUT, Outcome.NOT_STARTED)
_SENT_EVEN_IF_ZERO = {"maxRetries", "value"}  # members of a oneof
_STATUSES: dict[Outcome, Json] = {
    Outcome.SUCCEEDED: {},
    Outcome.FAILED: {"code": code_pb2.ABORTED, "message": "The container exited with an error."},
    Outcome.TIMED_OUT: {"code": code_pb2.DEADLINE_EXCEEDED, "message": "The configured timeout was reached."},
    Outcome.CANCELLED: {"code": code_pb2.CANCELLED, "message": "Cancelled by user."},
    Outcome.NOT_STARTED: {"code": code_pb2.INTERNAL, "message": "The container could not be started."},
}


def to_wire(value: Any, *, numeric_enums: bool) -> Any:
    """Apply proto3's JSON rules: leave out zero values, and give enums by name or by number."""
    if isinstance(value, Enum):
        return value.value if numeric_enums else value.name
    if isinstance(value, list):
        return [to_wire(item, numeric_enums=numeric_enums) for item in value]
    if isinstance(value, dict):
        return {
            key: to_wire(item, numeric_enums=numeric_enums)
            for key, item in value.items()
            if item or item == {} or key in _SENT_EVEN_IF_ZERO
        }
    return value


def job_resource(job: Job) -> Json:
    latest = job.executions[-1] if job.executions else None
    return {
        "name": job.name,
        "uid": job.uid,
        "generation": str(job.generation),
        "observedGeneration": str(job.generation),
        "createTime": _time(job.created_at),
        "updateTime": _time(job.updated_at),
        "template": {
            "taskCount": job.template.task_count,
            "parallelism": job.template.parallelism,
            "template": _task_template(job.template),
        },
        "terminalCondition": {"type": "Ready", "state": Condition.State.CONDITION_SUCCEEDED},
        "executionCount": len(job.executions),
        "latestCreatedExecution": latest
        and {
            "name": latest.short_name,
            "createTime": _time(latest.created_at),
            "completionTime": _time(latest.group.ended_at),
        },
        "etag": job.etag,
    }


def execution_resource(execution: Execution) -> Json:
    tasks = execution.group.tasks
    started_at = min((task.started_at for task in tasks if task.started_at), default=None)
    failed = 0 if execution.group.spec.never_start else execution.count(*_FAILURES)
    miscounted = failed if execution.counts_failures_as_cancelled else 0
    return {
        "name": execution.name,
        "uid": execution.uid,
        "generation": "1",
        "observedGeneration": "1",
        "createTime": _time(execution.created_at),
        "startTime": _time(execution.created_at),  # It does not mean that a container has started.
        "completionTime": _time(execution.group.ended_at),
        "updateTime": _time(execution.group.ended_at or started_at or execution.created_at),
        "job": execution.job.short_name,
        "parallelism": execution.template.parallelism or execution.task_count,
        "taskCount": execution.task_count,
        "template": _task_template(_resolved(execution.template) if started_at else execution.template),
        "reconciling": not execution.ended,
        "conditions": [_started_condition(execution), _completed_condition(execution)],
        "runningCount": sum(bool(task.started_at and not task.outcome) for task in tasks),
        "succeededCount": execution.count(Outcome.SUCCEEDED),
        "failedCount": failed - miscounted,
        "cancelledCount": execution.count(Outcome.CANCELLED) + miscounted,
        "retriedCount": sum(task.retried > 0 for task in tasks),
        "logUri": _log_uri(execution),
    }


def task_resource(execution: Execution, task: Task) -> Json:
    if task.outcome is None:
        state = (
            Condition.State.CONDITION_RECONCILING if task.started_at else Condition.State.CONDITION_PENDING
        )
        completed: Json = {"state": state}
    elif task.outcome is Outcome.SUCCEEDED:
        completed = {"state": Condition.State.CONDITION_SUCCEEDED}
    else:
        completed = {"state": Condition.State.CONDITION_FAILED, "message": _STATUSES[task.outcome]["message"]}
    return {
        "name": f"{execution.name}/tasks/{_task_name(execution, task)}",
        "generation": "1",
        "createTime": _time(execution.created_at),
        "startTime": _time(task.started_at),
        "completionTime": _time(task.ended_at),
        "job": execution.job.short_name,
        "execution": execution.short_name,
        **_task_template(execution.template),
        "reconciling": task.outcome is None,
        "conditions": [{"type": "Completed", **completed}],
        "index": task.index,
        "retried": task.retried,
        "lastAttemptResult": _attempt_result(task.attempts[-1]) if task.attempts else None,
        "logUri": _log_uri(execution),
    }


def operation_resource(name: str, execution: Execution) -> Json:
    resource = {"@type": _EXECUTION_TYPE, **execution_resource(execution)}
    if not execution.ended:  # The reply to a launch comes before the image's tag is resolved.
        resource["template"] = _task_template(execution.template)
    operation = {"name": name, "metadata": resource, "done": execution.ended}
    if execution.succeeded or (execution.ended and execution.cancelled):
        operation["response"] = resource
    elif execution.ended:
        operation["error"] = {"code": code_pb2.ABORTED, "message": _completed_condition(execution)["message"]}
    return operation


def _resolved(template: Template) -> Template:
    """When the service resolves the tag is not documented, so here it is as late as can be."""
    digest = hashlib.sha256(template.image.encode()).hexdigest()
    return replace(template, image=f"{template.image.rpartition(':')[0]}@sha256:{digest}")


def finished_job_operation(job: Job) -> Json:
    resource = {"@type": "type.googleapis.com/google.cloud.run.v2.Job", **job_resource(job)}
    name = f"{job.location}/operations/{uuid.uuid4()}"
    return {"name": name, "metadata": resource, "done": True, "response": resource}


def _task_template(template: Template) -> Json:
    files = {f"secret-{n}": PurePosixPath(name) for n, name in enumerate(template.secrets) if name[0] == "/"}
    volumes = [
        {"name": name, "secret": {"secret": name, "items": [{"path": path.name, "version": "latest"}]}}
        for name, path in files.items()
    ]
    container = {
        "name": CONTAINER_NAME,
        "volumeMounts": [{"name": name, "mountPath": str(path.parent)} for name, path in files.items()],
        "image": template.image,
        "command": template.command,
        "args": template.args,
        "env": [
            {"name": name, "valueSource": {"secretKeyRef": {"secret": name.lower(), "version": "latest"}}}
            if name in template.secrets
            else {"name": name, "value": value}
            for name, value in template.env.items()
        ],
        "resources": {"limits": {"cpu": "1000m", "memory": "512Mi", "nvidia.com/gpu": template.gpu and "1"}},
    }
    timeout = f"{template.timeout:.3f}".removesuffix(".000")
    containers = [container, *({"name": name, "image": name} for name in template.sidecars)]
    return {
        "containers": containers,
        "volumes": volumes,
        "maxRetries": template.max_retries,
        "timeout": f"{timeout}s",
    }


def _started_condition(execution: Execution) -> Json:
    if execution.container_starts:
        return {"type": "Started", "state": Condition.State.CONDITION_SUCCEEDED}
    state = Condition.State.CONDITION_FAILED if execution.ended else Condition.State.CONDITION_PENDING
    return {"type": "Started", "state": state}


def _completed_condition(execution: Execution) -> Json:
    if not execution.ended:
        running = execution.container_starts or execution.cancelled
        return {
            "type": "Completed",
            "state": Condition.State.CONDITION_RECONCILING if running else Condition.State.CONDITION_PENDING,
            "message": "Waiting for execution to complete.",
            "executionReason": Condition.ExecutionReason.CANCELLING if execution.cancelled else None,
        }
    ended = {"type": "Completed", "lastTransitionTime": _time(execution.group.ended_at)}
    if execution.succeeded:
        message = "Execution completed successfully."
        return {**ended, "state": Condition.State.CONDITION_SUCCEEDED, "message": message}
    return {**ended, "state": Condition.State.CONDITION_FAILED, **_failure(execution)}


def _failure(execution: Execution) -> Json:
    if execution.cancelled:
        return {"message": "Cancelled by user.", "executionReason": Condition.ExecutionReason.CANCELLED}
    if execution.group.spec.never_start:
        message = f"Image '{execution.template.image}' not found."
        return {"message": message, "reason": Condition.CommonReason.CONTAINER_MISSING}
    task = next(task for task in execution.group.tasks if task.outcome in _FAILURES)
    attempt = task.attempts[-1]
    detail = _STATUSES[attempt.outcome]["message"]
    return {
        "message": f"Task {_task_name(execution, task)} failed with message: {detail}",
        "executionReason": Condition.ExecutionReason.NON_ZERO_EXIT_CODE if attempt.exit_code else None,
    }


def _attempt_result(attempt: Attempt) -> Json:
    status = _STATUSES[attempt.outcome]
    return {"status": status, "exitCode": attempt.exit_code, "termSignal": attempt.term_signal}


def _task_name(execution: Execution, task: Task) -> str:
    return f"{execution.short_name}-task{task.index}"


def _log_uri(execution: Execution) -> str:
    return f"https://logs.example/{execution.job.project}/{execution.short_name}"


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else rfc3339(seconds)
