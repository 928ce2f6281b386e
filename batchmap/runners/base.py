"""What a pipeline needs of a runner. A runner never touches the ledger."""

from __future__ import annotations

import copy
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

from batchmap.clouds.gcp import GoogleAccess, is_emulator
from batchmap.errors import BatchmapError, ConfigError
from batchmap.host import Host
from batchmap.model import Ending, Handle
from batchmap.protocol import SECRET_VARIABLE
from batchmap.runners.invocation import Invocation, Launch
from batchmap.storage import Service, parse, refuse_mistyped_scheme, storage_for
from batchmap.text.braces import has_template
from batchmap.text.times import Duration, parse_duration

# What only a run needs is imported where it is used, since every parse of a DAG file builds a runner.
if TYPE_CHECKING:
    from batchmap.protocol.staging import LedgerStorage, Staging
    from batchmap.records.checks import Check
    from batchmap.storage.place import StagingStorage, Storage

_SECONDS_FOR_EACH_POSITION = 0.4
# So many executions, which is what most runs have, are polled each second.
_CLOSELY_WATCHED = 10
_UNUSED_TOKEN = "0" * 24
# How far the ledger's clock may run ahead of a service's.
CLOCK_SKEW = timedelta(minutes=5)
# What the ledger stores for our own runners, so that their modules can move.
_KINDS = {
    "cloud_run": "batchmap.runners.cloud_run:CloudRun",
    "cloud_batch": "batchmap.runners.cloud_batch:CloudBatch",
    "emr": "batchmap.runners.emr:EMR",
    "in_operator": "batchmap.runners.in_operator:InOperator",
    "in_task": "batchmap.runners.in_task:InTask",
    "local": "batchmap.runners.local:Local",
}


class Runner(Invocation, ABC):
    """Starts, finds, polls and cancels executions.

    A method raises `ConfigError` or `Throttled` when the service refused, so that nothing happened,
    and `Unavailable` when it cannot tell.
    """

    # Whether another machine, such as the triggerer, can poll.
    remote: ClassVar[bool] = True
    # Whether the job ends when its Airflow task does, so that a failed task leaves nothing to cancel.
    ends_with_its_task: ClassVar[bool] = False
    # Why only the user's own tasks can run its batches, if that is so.
    needs_its_operator: ClassVar[str | None] = None
    # Whether the batch's own task does the work, by calling `work`.
    in_task: ClassVar[bool] = False
    longest_poll_interval: ClassVar[float] = 60
    launches_per_minute: int | None = None
    # With no more live executions than this in its `quota_scope`, the read quota has room for frequent polls.
    few_executions = 0
    # Whether the job writes receipts. None leaves that to be learned.
    receipts: bool | None = None

    def __init__(
        self,
        *,
        staging: str,
        env: Mapping[str, object] | None,
        timeout: Duration | None,
        poll_interval: Duration,
        launch_grace: Duration,
        task_per_file: bool = False,
        receipts: bool | None = None,
    ) -> None:
        if not isinstance(receipts, bool | None):
            raise ConfigError(
                f"receipts= is {receipts!r}. Give True or False, or leave it out to be learned."
            )
        if receipts is not None:
            self.receipts = receipts
        elif self._runs_for_each_file:
            self.receipts = True
        self.staging = staging.rstrip("/")
        super().__init__(env)
        self.timeout = None if timeout is None else parse_duration(timeout, "timeout=")
        self.poll_interval = parse_duration(poll_interval, "poll_interval=")
        self.launch_grace = parse_duration(launch_grace, "launch_grace=")
        self.task_per_file = task_per_file
        if timedelta(0) in (self.timeout, self.poll_interval):
            raise ConfigError("timeout= and poll_interval= must be longer than zero.")
        self.keys_use.check(task_per_file=task_per_file, runs_for_each_file=self._runs_for_each_file)

    @abstractmethod
    def launch(self, launch: Launch) -> Handle:
        """Send exactly one request. Never retry it: a lost reply may hide a running job."""

    @abstractmethod
    def find(self, token: str, sent_at: datetime) -> Handle | None:
        """Look for a launch whose reply was lost. None does not prove that there is none."""

    @abstractmethod
    def handle_of(self, owner: str) -> Handle:
        """The execution that wrote this name in its `owner` file."""

    @abstractmethod
    def poll(self, handle: Handle) -> Ending | None:
        """None while it lives. An execution that the service does not know is `Outcome.UNKNOWN`."""

    @abstractmethod
    def cancel(self, handle: Handle) -> bool:
        """Ask it to stop. Harmless if it has already ended.

        False means that the service refused, although the execution has neither started nor ended.
        """

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that find, poll and cancel need. Never env, args or a command."""

    def known_secrets(self) -> frozenset[str]:
        """The secrets that a launch would give its job. A runner that was rebuilt from the ledger knows none."""
        from batchmap.text.masking import hidden_in, secrets_in

        found = secrets_in(self.environment_values())
        for setting in self._settings:
            with suppress(BatchmapError):
                text = self.rendered(setting)
                found |= secrets_in({"": text})
                found |= hidden_in(text, self.host.masked(text)) if has_template(setting) else set()
        return found

    def environment(self, launch: Launch) -> dict[str, str]:
        """Adds a variable for each secret that a template put into the settings, so that the worker masks it."""
        from batchmap.text.masking import secrets_in

        env = super().environment(launch)
        if self.receipts is False or not any(map(has_template, self._settings)):
            return env
        unnamed = sorted(self.known_secrets() - secrets_in(env))
        return env | {f"{SECRET_VARIABLE}{number}": secret for number, secret in enumerate(unnamed, 1)}

    def work(self, handle: Handle, deadline: float | None, storages: Callable[[str], Storage]) -> bool:
        """Do the execution's work here and now, until a Unix time. False if that is someone else's to do."""
        return False

    def beside(self, ledger: LedgerStorage) -> Self:
        """Offers staging in the ledger, for a runner that has none of its own. It is called on each copy from `on`."""
        return self

    def end_run(self) -> None:
        """Give up whatever was started for the host's run as a whole, such as a cluster."""

    def has_ended(self, handle: Handle) -> bool:
        """Whether it is over. Override it where learning how an execution ended costs further requests."""
        return self.poll(handle) is not None

    def checks(self) -> Iterator[Check]:
        """For doctor: whether a launch would work. It launches nothing, and an error counts as a failure."""
        from batchmap.records.checks import Check, Result

        self.find(_UNUSED_TOKEN, datetime.now(UTC))
        yield Check("job", Result.OK, f"{self!r} may look for its executions.")
        yield Check("permissions", Result.UNCHECKED, f"Only a launch shows whether {self!r} may launch.")

    def grant_command(self) -> str | None:
        """For doctor: the shell command to show when `checks` raises `Denied`."""
        return None

    def settings(self) -> dict[str, Any]:
        """JSON without secrets, from which a later deploy or a trigger rebuilds this runner."""
        path = f"{type(self).__module__}:{type(self).__qualname__}"
        return {
            "kind": next((short for short, known in _KINDS.items() if known == path), path),
            "staging": self.staging,
            "poll_interval": self.poll_interval.total_seconds(),
            "launch_grace": self.launch_grace.total_seconds(),
            "receipts": self.receipts,
            **self._arguments(),
        }

    @staticmethod
    def restore(settings: Mapping[str, Any], host: Host) -> Runner:
        arguments = dict(settings)
        name, receipts = arguments.pop("kind"), arguments.pop("receipts", None)
        try:
            kind = resolve_name(_KINDS.get(name, name))
        except (ImportError, AttributeError):
            kind = None
        if not (isinstance(kind, type) and issubclass(kind, Runner)):
            raise ConfigError(f"The runner {settings['kind']} is not installed here. Install its package.")
        runner = kind._from_arguments(arguments).on(host)
        if receipts is not None:  # Set here, because a subclass's constructor need not take it.
            runner.receipts = receipts
        return runner

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Runner:
        return cls(**arguments)

    def on(self, host: Host) -> Self:
        """A copy to make requests with. The original stays free of clients and credentials."""
        bound = copy.copy(self)
        bound.host = host
        return bound

    @cached_property
    def images_seen(self) -> dict[str, str]:
        """By handle, from a service that tells a job's image only when it is polled."""
        return {}

    @property
    def quota_scope(self) -> str | None:
        """Launches with the same scope share `launches_per_minute`."""
        return None

    @property
    def google(self) -> GoogleAccess | None:
        """The runner's Google credentials, if it uses any."""
        return None

    @cached_property
    def storage(self) -> StagingStorage:
        return storage_for(self.staging, self.google)

    def staging_for(self, token: str) -> Staging:
        from batchmap.protocol.staging import Staging

        return Staging(self.storage, f"{self.staging}/{token}")

    def poll_delay(self, age: float, position: int | None = None) -> float:
        """Seconds until the next poll of something that is `age` seconds old.

        At 150 launches a minute, 1,000 live executions make about 2,100 reads a minute at the peak
        and 1,000 once they are four minutes old. Cloud Run allows 3,000. Up to `few_executions` have a `position`,
        counted from 1, and are polled more often. They add about 850 while young, and 150 after 14 minutes.
        """
        usual = self.poll_interval.total_seconds()
        if position:
            shortest = position * _SECONDS_FOR_EACH_POSITION
            delay = max(min(shortest, 1) if position <= _CLOSELY_WATCHED else shortest, min(age / 80, usual))
        else:
            delay = max(usual, min(age / 4, self.longest_poll_interval))
        return delay * random.uniform(0.85, 1.15)


def checked_staging(staging: str | os.PathLike[str], service: Service, endpoint: str | None) -> str:
    """A cloud runner's staging folder. Only a fake's jobs can see a local one."""
    text = os.fspath(staging).strip()
    address = parse(text)
    if address.scheme == service.scheme and address.rest.strip("/"):
        return text
    if is_emulator(endpoint) and text and not address.scheme:
        refuse_mistyped_scheme(text, "staging=")
        return str(Path(text).absolute())
    raise ConfigError(
        f"staging= is {text!r}. Give a folder that Airflow and the job can both write to, "
        f"such as '{service.scheme}bucket/batchmap'."
    )
