"""What `EMR` is built on: the requests to the service, a run's own cluster, and creating a thing only once."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

from batchmap.clouds.aws import AwsAccess, explained, ignoring
from batchmap.errors import ConfigError, Throttled, Unavailable
from batchmap.runners.base import Runner
from batchmap.text.times import Duration, parse_duration

log = logging.getLogger(__name__)

DEFAULT_IDLE_TIMEOUT = "1h"
_STEPS_AT_ONCE = 10
_IDLE_SECONDS = range(60, 604_801)
_REQUEST, _RESULT = ".claim", ".result"
_LIVE_CLUSTER = ("STARTING", "BOOTSTRAPPING", "RUNNING", "WAITING")
LONGEST_NAME = 256
STEP_JAR = "command-runner.jar"
# EMR takes a cluster for idle while its steps run outside YARN, unless this file keeps being touched.
# The shell leaves a loop that does so while the step lives, and replaces itself with the step's command.
KEEP_BUSY = (
    "sh",
    "-c",
    "d=/emr/metricscollector; (while [ -d $d ] && kill -0 $$; do touch $d/isbusy || sudo -n touch $d/isbusy; "
    'sleep 20; done &) </dev/null >/dev/null 2>&1; exec "$@"',
    "batchmap",
)
# EMR's answer for an id that it does not know.
_UNKNOWN = "InvalidRequestException"

Status = Mapping[str, Any]


class Request(NamedTuple):
    token: str
    sent_at: float
    note: Any


def unique_name(label: str, *identity: object) -> str:
    """A name that is safe in EMR and in a path. The hash tells apart labels that read the same."""
    digest = hashlib.sha256(json.dumps([label, *identity]).encode()).hexdigest()[:12]
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "-", label).lstrip(".")
    return f"{readable[: LONGEST_NAME // 2]}-{digest}"


def is_live(cluster: Status | None) -> bool:
    return cluster is not None and cluster["State"] in _LIVE_CLUSTER


def cluster_request(cluster: Mapping[str, Any], idle_timeout: Duration | None) -> dict[str, Any]:
    """RunJobFlow's arguments, for a cluster that waits for steps and cannot be left running for ever."""
    if missing := [key for key in ("Name", "Instances") if key not in cluster]:
        raise ConfigError(f"cluster= has no {missing[0]!r}. Give the arguments of boto3's run_job_flow().")
    if cluster.get("Steps"):
        raise ConfigError("cluster= has 'Steps', which nothing would watch. Give each to tasks.emr_step().")
    if cluster["Instances"].get("TerminationProtected"):
        raise ConfigError("cluster= sets 'TerminationProtected', so it could not be terminated. Remove that.")
    if "AutoTerminationPolicy" in cluster and idle_timeout != DEFAULT_IDLE_TIMEOUT:
        raise ConfigError(
            "idle_timeout= has no effect when cluster= has 'AutoTerminationPolicy'. Remove one."
        )
    defaults: dict[str, Any] = {"StepConcurrencyLevel": _STEPS_AT_ONCE}
    if idle_timeout is not None:
        seconds = round(parse_duration(idle_timeout, "idle_timeout=").total_seconds())
        if seconds not in _IDLE_SECONDS:
            raise ConfigError(f"idle_timeout= is {idle_timeout!r}. EMR allows from one minute to seven days.")
        defaults["AutoTerminationPolicy"] = {"IdleTimeout": seconds}
    return {**defaults, **cluster, "Instances": {**cluster["Instances"], "KeepJobFlowAliveWhenNoSteps": True}}


class RunCluster:
    """The cluster that belongs to one run: created when a step first needs it, and again if it has gone."""

    def __init__(self, runner: Runner, api: EmrApi, name: str) -> None:
        self._api = api
        self._name = name
        self.requests = CreateOnce(
            runner,
            f"{runner.staging}/emr/clusters/{name}",
            find=lambda _: next(iter(api.live_clusters(name)), None),
            discard=api.terminate,
        )

    def ensure(self, request: Mapping[str, Any]) -> str:
        """The id of the run's live cluster. However many callers there are, one creates it."""

        def create(token: str) -> str:
            cluster = self._api.create_cluster({**request, "Name": self._name})
            log.info("Created the EMR cluster %s (%s).", self._name, cluster)
            return cluster

        try:
            return self.requests.ensure(create, lambda cluster, _: is_live(self._api.cluster_status(cluster)))
        except Unavailable as error:
            raise Throttled(str(error)) from None  # No step was sent, so the launch is not in doubt.

    def terminate(self) -> None:
        """Find it both in staging and by its name, so that this works if either S3 or ListClusters fails."""
        try:
            if cluster := self.requests.latest():
                self._terminate(cluster)
        finally:
            self._terminate(*self._api.live_clusters(self._name))

    def _terminate(self, *clusters: str) -> None:
        for cluster in clusters:
            self._api.terminate(cluster)
            log.info("Terminated the EMR cluster %s (%s).", self._name, cluster)


@dataclass
class CreateOnce:
    """Lets one of many callers create a cluster or a step, although EMR has no idempotency token.

    Requests are numbered files in a staging folder. Whoever creates `N.claim` may send request N, and
    `N.result`, also written only once, holds the new thing's id, or nothing if there is none.
    """

    runner: Runner
    folder: str
    find: Callable[[Request], str | None]
    # Removes a thing whose reply came after its request had been given up for lost.
    discard: Callable[[str], object]

    def ensure(
        self, create: Callable[[str], str], still_serves: Callable[[str, Request], bool], note: Any = None
    ) -> str:
        """The latest thing if it still serves, and otherwise a new one. `create` gets a fresh token."""
        while True:
            number = self._count()
            if number and (found := self._result(number)) and still_serves(found, self._request(number)):
                return found
            request = Request(secrets.token_hex(12), time.time(), note)
            self._write_once(number + 1, _REQUEST, json.dumps(request))
            if self._request(number + 1).token == request.token:
                return self._send(number + 1, partial(create, request.token))

    def latest(self) -> str | None:
        """What the last request created. If that is in doubt, this waits until it is not."""
        number = self._count()
        return (number and self._result(number)) or None

    def recorded(self) -> list[str]:
        """All that is known to have been created, newest first."""
        return [found for number in range(self._count(), 0, -1) if (found := self._read(number, _RESULT))]

    def _send(self, number: int, create: Callable[[], str]) -> str:
        try:
            created = create()
        except (ConfigError, Throttled):
            self._write_once(number, _RESULT, "")
            raise
        except Unavailable as error:
            log.warning("%s It may have worked anyway, so we look before asking again.", error)
            if found := self._result(number):
                return found
            raise
        if self._write_once(number, _RESULT, created) != created:
            self.discard(created)
            raise Unavailable(
                f"The reply for {created} came after launch_grace= had passed, so it was stopped."
            )
        return created

    def _result(self, number: int) -> str:
        # Counted from now, so that no two machines' clocks are compared.
        give_up_at = time.monotonic() + self.runner.launch_grace.total_seconds()
        while (result := self._read(number, _RESULT)) is None:
            overdue = time.monotonic() >= give_up_at
            if (found := self.find(self._request(number))) or overdue:
                return self._write_once(number, _RESULT, found or "")
            time.sleep(min(self.runner.poll_delay(0), max(give_up_at - time.monotonic(), 0)))
        return result

    def _count(self) -> int:
        names = self.runner.storage.names(self.folder)
        return max((int(name.removesuffix(_REQUEST)) for name in names if name.endswith(_REQUEST)), default=0)

    def _request(self, number: int) -> Request:
        if (text := self._read(number, _REQUEST)) is None:
            raise Unavailable(f"A file in {self.folder} was deleted while in use. Leave that folder alone.")
        return Request(*json.loads(text))

    def _read(self, number: int, suffix: str) -> str | None:
        data = self.runner.storage.read(f"{self.folder}/{number}{suffix}")
        return None if data is None else data.decode()

    def _write_once(self, number: int, suffix: str, text: str) -> str:
        """Returns what the file holds, which is someone else's text if they came first."""
        self.runner.storage.write(f"{self.folder}/{number}{suffix}", text.encode(), create_only=True)
        return self._read(number, suffix) or ""


@dataclass
class EmrApi:
    """The requests that batchmap makes of EMR."""

    aws: AwsAccess

    def create_cluster(self, request: Mapping[str, Any]) -> str:
        with _explained("create an EMR cluster", "RunJobFlow and iam:PassRole"):
            return str(self._single_shot.run_job_flow(**request)["JobFlowId"])

    def live_clusters(self, name: str) -> list[str]:
        with _explained("list EMR clusters", "ListClusters"):
            pages = self._client.get_paginator("list_clusters").paginate(ClusterStates=_LIVE_CLUSTER)
            return [cluster["Id"] for cluster in pages.search("Clusters") if cluster["Name"] == name]

    def cluster_status(self, cluster: str) -> Status | None:
        with _explained(f"read the EMR cluster {cluster}", "DescribeCluster"), ignoring(_UNKNOWN):
            return dict(self._client.describe_cluster(ClusterId=cluster)["Cluster"]["Status"])
        return None

    def terminate(self, cluster: str) -> None:
        with _explained(f"terminate the EMR cluster {cluster}", "TerminateJobFlows"):
            self._client.terminate_job_flows(JobFlowIds=[cluster])

    def add_step(self, cluster: str, name: str, arguments: Sequence[str]) -> str:
        # A cluster that runs steps side by side allows no other action on failure.
        step = {
            "Name": name,
            "ActionOnFailure": "CONTINUE",
            "HadoopJarStep": {"Jar": STEP_JAR, "Args": arguments},
        }
        with _explained(f"add a step to the EMR cluster {cluster}", "AddJobFlowSteps"):
            return str(self._single_shot.add_job_flow_steps(JobFlowId=cluster, Steps=[step])["StepIds"][0])

    def find_step(self, cluster: str, token: str, since: datetime | None) -> str | None:
        with _explained(f"list the steps of the EMR cluster {cluster}", "ListSteps"), ignoring(_UNKNOWN):
            for step in self._client.get_paginator("list_steps").paginate(ClusterId=cluster).search("Steps"):
                if since and step["Status"]["Timeline"]["CreationDateTime"] < since:  # Newest come first.
                    break
                if step["Name"].endswith(token):
                    return str(step["Id"])
        return None

    def step_status(self, cluster: str, step: str) -> Status | None:
        with _explained(f"read the EMR step {step}", "DescribeStep"), ignoring(_UNKNOWN):
            return dict(self._client.describe_step(ClusterId=cluster, StepId=step)["Step"]["Status"])
        return None

    def cancel_step(self, cluster: str, step: str) -> None:
        with _explained(f"cancel the EMR step {step}", "CancelSteps"), ignoring(_UNKNOWN):
            self._client.cancel_steps(ClusterId=cluster, StepIds=[step])

    @cached_property
    def _client(self) -> Any:
        return self.aws.client("emr")

    @cached_property
    def _single_shot(self) -> Any:
        """EMR takes no client token, so a repeated request would make a second cluster or step."""
        return self.aws.client("emr", retry=False)


def _explained(action: str, permission: str) -> AbstractContextManager[None]:
    return explained(
        action,
        missing="EMR is not at that address. Correct endpoint=.",
        permission=f"elasticmapreduce:{permission}",
    )
