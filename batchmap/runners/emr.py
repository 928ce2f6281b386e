"""Running each batch as one step on an EMR cluster."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from batchmap.clouds import commands
from batchmap.clouds.aws import AwsAccess, endpoint_for
from batchmap.errors import BatchmapError, ConfigError
from batchmap.model import Ending, Handle, Outcome
from batchmap.protocol import FILES_VARIABLE, MANIFEST_VARIABLE, TOKEN_VARIABLE
from batchmap.protocol.staging import MANIFEST
from batchmap.records.checks import Check, Result
from batchmap.runners.base import CLOCK_SKEW, Runner, checked_staging
from batchmap.runners.emr_cluster import (
    DEFAULT_IDLE_TIMEOUT,
    KEEP_BUSY,
    LONGEST_NAME,
    STEP_JAR,
    EmrApi,
    RunCluster,
    Status,
    cluster_request,
    is_live,
    unique_name,
)
from batchmap.runners.invocation import (
    ITEM_PLACEHOLDER,
    JOINED,
    SPREAD,
    KeysUse,
    Launch,
    checked_arguments,
)
from batchmap.storage import S3, storage_for
from batchmap.storage.place import Storage
from batchmap.text import count
from batchmap.text.braces import has_template
from batchmap.text.times import Duration

# For all the strings of one step together.
_MOST_CHARACTERS = 10_240 - len(STEP_JAR)
_LONGEST_TOKEN = 64
_STOPPED = {"CANCELLED": Outcome.CANCELLED, "INTERRUPTED": Outcome.PREEMPTED}
_LIVE_STEP = ("PENDING", "RUNNING", "CANCEL_PENDING")


class EMR(Runner):
    """Run each batch as one step on an EMR cluster.

    Args:
        command: What each batch's step runs, such as `["spark-submit", "s3://code/job.py"]`.
            Leave it out if this runner is only for `tasks.emr_step`.
        cluster: The id of a cluster that you manage, or the arguments of boto3's `run_job_flow`.
            With those, each run gets its own cluster, created when its first step is due.
        region: The cluster's region.
        staging: An `s3://` folder for manifests and receipts, which Airflow and the step can both write.
        args: Added to the command. An argument `{keys...}` becomes one for each key.
            Here and in `env`, `{keys}` becomes the batch's keys, joined by commas.
        env: Added to each step's environment. EMR shows it in the console, so pass no secret.
        timeout: The longest a step may live, including its wait for the cluster.
        receipts: As for `CloudRun`.
        idle_timeout: EMR ends a run's cluster after this long without work, even if Airflow has died.
        poll_interval: The shortest time between polls. It grows with the step's age.
        launch_grace: How long to look for a step or cluster whose reply was lost before asking again.
        aws_conn_id: An Airflow connection. By default `aws_default` if it exists, and otherwise
            boto3's default credentials.
        endpoint: Another address for both EMR and S3. An `http://` one gets no credentials, and
            `staging` may then be a local folder.
    """

    # AddJobFlowSteps and DescribeStep each allow 30 calls a minute for an account and region.
    launches_per_minute = 25
    longest_poll_interval = 300

    takes_keys = True

    def __init__(
        self,
        command: Sequence[object] = (),
        *,
        cluster: str | Mapping[str, Any],
        region: str,
        staging: str | os.PathLike[str],
        args: Sequence[object] = (),
        env: Mapping[str, object] | None = None,
        timeout: Duration | None = None,
        receipts: bool | None = None,
        idle_timeout: Duration | None = DEFAULT_IDLE_TIMEOUT,
        poll_interval: Duration = 30,
        launch_grace: Duration = 120,
        aws_conn_id: str | None = None,
        endpoint: str | None = None,
    ) -> None:
        self.command = checked_arguments(command, "EMR's command") + checked_arguments(args, "args=")
        self.cluster_id = None if isinstance(cluster, Mapping) else _checked_id(cluster)
        if self.cluster_id and idle_timeout != DEFAULT_IDLE_TIMEOUT:
            raise ConfigError("idle_timeout= has no effect on a cluster that you manage. Remove it.")
        self._request = cluster_request(cluster, idle_timeout) if isinstance(cluster, Mapping) else {}
        self._stored_name: str | None = None
        self.region = region.strip().lower()
        self.aws_conn_id = aws_conn_id
        self.endpoint = endpoint
        super().__init__(
            staging=checked_staging(staging, S3, endpoint_for("emr", endpoint)),
            env=env,
            timeout=timeout,
            poll_interval=poll_interval,
            launch_grace=launch_grace,
            receipts=receipts,
        )

    def __repr__(self) -> str:
        return f"EMR(cluster={self.cluster_id or self._request['Name']!r}, region={self.region!r})"

    @property
    def cluster_name(self) -> str:
        """The name of the run's own cluster."""
        parts = [self._request["Name"], *((run.dag_id, run.id) if (run := self.host.run) else ())]
        # Two deployments in one account have the same DAG and run ids, but not the same staging folder.
        return self._stored_name or unique_name("-".join(filter(None, parts)), parts, self.staging)

    @property
    def quota_scope(self) -> str:
        return f"emr/{self.region}"

    @cached_property
    def storage(self) -> Storage:
        return storage_for(self.staging, aws=self._aws)

    @property
    def words(self) -> list[str]:
        return self.command

    def room_for_keys(self) -> int | None:
        if not self.command:
            return None
        token = "0" * _LONGEST_TOKEN
        own = {
            MANIFEST_VARIABLE: f"{self.staging}/{token}/{MANIFEST}",
            TOKEN_VARIABLE: token,
            FILES_VARIABLE: "[]",
        }
        arguments = _step_arguments(self.command, self.env | own)
        room = _MOST_CHARACTERS - _length(arguments)
        if any(map(has_template, self._settings)):
            room //= 2  # The rest is for what the templates become.
        holders = (f"{FILES_VARIABLE}=", ITEM_PLACEHOLDER, JOINED, SPREAD)
        return max(room // sum(word.count(each) for word in arguments for each in holders), 0)

    def _rewritten_in(self, key: str) -> str | None:
        """YARN rewrites doubled braces in a Spark driver's arguments. In its environment they are escaped."""
        if self.command[0].endswith("spark-submit") and KeysUse(self.keys_use.words, ()):
            return next((text for text in ("{{", "}}") if text in key), None)
        return None

    def launch(self, launch: Launch) -> Handle:
        if not self.command:
            raise ConfigError("EMR has no command. Give one such as ['spark-submit', 's3://code/job.py'].")
        command, env = self.command_for(launch), self.environment(launch)
        if _length(_step_arguments(command, env)) > _MOST_CHARACTERS:
            launch.allow_leaving_out_files()
            env.pop(FILES_VARIABLE, None)
        return self.submit(f"batchmap: {count(len(launch.items), 'file')}", launch.token, command, env)

    def submit(self, label: str, token: str, command: Sequence[str], env: Mapping[str, str]) -> Handle:
        """Add one step, which `find` knows by the token in its name."""
        arguments = _step_arguments(command, env)
        if _length(arguments) > _MOST_CHARACTERS:
            raise ConfigError(
                f"The step's command and env= take {_length(arguments):,} characters, and EMR allows "
                f"{_MOST_CHARACTERS:,}. Put long values in a file on S3."
            )
        cluster = self.cluster_id or self._own_cluster.ensure(self._request)
        name = f"{label[: LONGEST_NAME - len(token) - 1]} {token}"
        return self.handle_named(f"{cluster}/{self._api.add_step(cluster, name, arguments)}")

    def find(self, token: str, sent_at: datetime | None) -> Handle | None:
        for cluster in [self.cluster_id] if self.cluster_id else self._own_cluster.requests.recorded():
            if step := self._api.find_step(cluster, token, sent_at - CLOCK_SKEW if sent_at else None):
                return self.handle_named(f"{cluster}/{step}")
        return None

    def handle_of(self, owner: str) -> Handle:
        """A step cannot learn its own id, so its `owner` file has the token. That is the handle until it is found."""
        return self.find(owner, None) or Handle(owner)

    def handle_named(self, name: str) -> Handle:
        console = f"https://{self.region}.console.aws.amazon.com/emr/home?region={self.region}"
        return Handle(name, f"{console}#/clusterDetails/{name.partition('/')[0]}")

    def poll(self, handle: Handle) -> Ending | None:
        ids = self._ids(handle)
        if not ids or (step := self._api.step_status(*ids)) is None:
            return Ending(Outcome.UNKNOWN, "EMR no longer knows the step.")
        if step["State"] in _LIVE_STEP:
            return None
        is_done = step["State"] == "COMPLETED"
        ending = Ending(Outcome.SUCCEEDED) if is_done else _failure(step, self._api.cluster_status(ids[0]))
        return ending and replace(ending, at=step.get("Timeline", {}).get("EndDateTime"))

    def cancel(self, handle: Handle) -> bool:
        if ids := self._ids(handle):
            self._api.cancel_step(*ids)
        return True

    def checks(self) -> Iterator[Check]:
        if not self.cluster_id:
            self._api.live_clusters(self.cluster_name)
            try:
                self.storage.names(f"{self.staging}/emr")  # A run's own clusters are noted there.
            except BatchmapError:  # Staging has a check of its own.
                yield Check("job", Result.UNCHECKED, f"{self!r} cannot be checked until staging works.")
                return
        elif (status := self._api.cluster_status(self.cluster_id)) is None:
            raise ConfigError(
                f"There is no EMR cluster {self.cluster_id} in {self.region}. Correct cluster= or region=."
            )
        elif not is_live(status):
            raise ConfigError(
                f"The EMR cluster {self.cluster_id} is {status['State']}. Give cluster= a live one."
            )
        yield from super().checks()

    def grant_command(self) -> str:
        actions = ("ListClusters", "ListSteps", "DescribeCluster", "DescribeStep")
        return commands.allow_in_aws("batchmap-emr", [f"elasticmapreduce:{each}" for each in actions], ["*"])

    def end_run(self) -> None:
        if not self.cluster_id:
            self._own_cluster.terminate()

    def _ids(self, handle: Handle) -> tuple[str, str] | None:
        found = handle if "/" in handle.name else self.handle_of(handle.name)
        cluster, _, step = found.name.partition("/")
        return (cluster, step) if step else None

    def _arguments(self) -> dict[str, Any]:
        cluster = {"cluster": self.cluster_id} if self.cluster_id else {"cluster_name": self.cluster_name}
        return {**cluster, "region": self.region, "aws_conn_id": self.aws_conn_id, "endpoint": self.endpoint}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> EMR:
        name = arguments.pop("cluster_name", None)
        runner = cls(**{"cluster": {"Name": name, "Instances": {}}, **arguments})
        runner._stored_name = name
        return runner

    @cached_property
    def _aws(self) -> AwsAccess:
        return AwsAccess(self.host, self.aws_conn_id, self.endpoint, self.region)

    @cached_property
    def _api(self) -> EmrApi:
        return EmrApi(self._aws)

    @cached_property
    def _own_cluster(self) -> RunCluster:
        return RunCluster(self, self._api, self.cluster_name)


def _checked_id(cluster: object) -> str:
    found = re.fullmatch(r"(?:arn:.*:cluster/)?j-(\w+)", str(cluster).strip(), re.IGNORECASE)
    if not found:
        raise ConfigError(
            "cluster= must be an id such as 'j-2AXXXXXXGAPLF', or a dict of boto3's run_job_flow() arguments."
        )
    return f"j-{found[1].upper()}"


def _step_arguments(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """A step has no environment, so `env` sets one. No shell reads the values or the command."""
    program, *rest = command
    if re.match(r"[^=]*/.*=", program):
        raise ConfigError(f"The step's program {program!r} has = in its path, and would not run. Rename it.")
    pairs = [f"{name}={value}" for name, value in env.items()]
    if program.rpartition("/")[2] == "spark-submit":
        # In cluster mode the driver starts on another node, and inherits nothing.
        for_driver = [f"{name}={_for_yarn(value)}" for name, value in env.items()]
        rest[:0] = [word for pair in for_driver for word in ("--conf", f"spark.yarn.appMasterEnv.{pair}")]
    return [*KEEP_BUSY, *(["env", *pairs] if pairs else []), program, *rest]


def _for_yarn(value: str) -> str:
    """YARN writes a value between double quotes in a bash script, after turning {{ into $ and dropping }}."""
    escaped = re.sub(r'[\\"$`]', r"\\\g<0>", value)
    return re.sub(r"([{}])(?=\1)", r'\1""', escaped)


def _length(arguments: Sequence[str]) -> int:
    return sum(map(len, arguments))


def _failure(step: Status, cluster: Status | None) -> Ending | None:
    started = "StartDateTime" in step.get("Timeline", {})
    if cluster and not is_live(cluster):
        reason = cluster.get("StateChangeReason", {})
        said = f"The cluster was terminated. {reason.get('Message') or ''}".strip()
        on_purpose = reason.get("Code") == "USER_REQUEST" and "auto-termination" not in said
        if step["State"] != "FAILED" or reason.get("Code") == "INSTANCE_FAILURE":
            if started and cluster["State"] == "TERMINATING":
                return None  # The step's processes last as long as the machines do.
            lost = Outcome.PREEMPTED if started else Outcome.NEVER_STARTED
            return Ending(Outcome.CANCELLED if on_purpose else lost, said, started=started)
    if outcome := _STOPPED.get(step["State"]):
        return Ending(outcome, f"The step was {step['State'].lower()}.", started=started)
    details = step.get("FailureDetails", {})
    log_file = details.get("LogFile") and f"Its log is at {details['LogFile']}"
    parts = ["The step failed.", details.get("Reason"), details.get("Message"), log_file]
    return Ending(Outcome.FAILED, " ".join(filter(None, parts)))
