"""What a pipeline asks of the process that runs it. Airflow's answers are in `batchmap.tasks`."""

from __future__ import annotations

import os
import re
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from batchmap.errors import ConfigError
from batchmap.model import LOGIN_PREFIX, Run, TaskRef, Tick

if TYPE_CHECKING:
    from boto3 import Session
    from google.auth.credentials import Credentials

LEDGER_VARIABLE = "BATCHMAP_LEDGER"
DEFAULT_LEDGER = "sqlite:///batchmap.db"
# Also Airflow's own state for a task that its DAG has lost.
NO_SUCH_TASK = "removed"
GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]

# For each task that receives a run's results: the upstream tasks that could skip it, as a branch does.
# For `finished` and `announce`, which hand the results on: None.
Consumers = Mapping[str, Sequence[str] | None]


class HandOff(StrEnum):
    """What has become of a run's results."""

    # The run may still get there.
    OWED = "owed"
    RECEIVED = "received"
    # A consumer failed. It might again, and hold up every later result, so these wait for a person.
    FAILED = "failed"
    # The run ended before its consumers did, or was deleted. A later run takes them over.
    STRANDED = "stranded"
    # A consumer failed and others were skipped, which a timeout may have done. It gets one more run.
    FAILED_OR_STOPPED = "failed or stopped"


class Calendar(Protocol):
    """Fills in a pattern's templates, for this run or another."""

    @property
    def now(self) -> Tick: ...

    def render(self, template: str, tick: Tick | None = None) -> str: ...

    def shape(self, template: str) -> str:
        """Like `render`, with `ANY_DATE` or `ANY_TEXT` for whatever may differ in the next run."""

    def ticks_between(self, after: datetime, before: datetime) -> list[Tick]: ...


class Host:
    """A plain Python process."""

    # False once a function has asked that its task is not tried again.
    allows_retry = True
    # Of the Airflow task that this is in.
    try_number: int | None = None
    # False where some Variables and connections cannot be read, so that a missing one proves nothing.
    sees_all_settings = True
    conf: Mapping[str, object] = MappingProxyType({})
    # The most tasks that one can be expanded to.
    max_batches: int | None = None

    def __init__(self, run: Run | None = None) -> None:
        self.run = run

    def variable(self, name: str) -> object:
        return None

    def calendar(self) -> Calendar:
        raise ConfigError(
            "The pattern holds an Airflow template, so it can only run in a DAG. For a literal brace, write \\{."
        )

    def render_setting(self, text: str) -> str:
        """Render the templates in a runner's variable or argument, or raise `ConfigError`."""
        return text

    def call(self, function: Callable[[Any], object], work: object) -> object:
        """Call a user's function, and give the host's own exceptions their meaning for its files."""
        return function(work)

    def masked(self, text: str) -> str:
        """Without the secrets that the host has handed out."""
        return text

    def ledger_url(self, argument: str | None) -> tuple[str, str]:
        """The ledger's URL, and the name of the setting that gave it."""
        if argument:
            return argument, "ledger="
        return os.environ.get(LEDGER_VARIABLE) or DEFAULT_LEDGER, LEDGER_VARIABLE

    def google_credentials(
        self, conn_id: str | None, impersonation_chain: Sequence[str]
    ) -> tuple[Credentials, str | None]:
        """Credentials and their project. As in Airflow's hook, that is the impersonated account's own."""
        import google.auth
        from google.auth import impersonated_credentials

        credentials, project = google.auth.default(scopes=GOOGLE_SCOPES)
        if impersonation_chain:
            *delegates, target = impersonation_chain
            credentials = impersonated_credentials.Credentials(credentials, target, GOOGLE_SCOPES, delegates)
            named = re.search(r"@([^.]+).*\.iam\.gserviceaccount\.com$", target)
            project = named[1] if named else None
        return credentials, project

    def aws_session(self, conn_id: str | None, region: str | None) -> Session:
        from boto3 import Session

        return Session(region_name=region)

    def aws_client_options(self, conn_id: str | None) -> Callable[[str], Mapping[str, object]]:
        """From a service's name to the `endpoint_url`, `verify` and `config` that the connection sets."""
        return lambda service: {}

    def login(self, conn_id: str | None) -> Mapping[str, str]:
        """The fields and extras of a connection that are set, by Airflow's names for them."""
        return {
            name.removeprefix(LOGIN_PREFIX).lower(): value
            for name, value in os.environ.items()
            if value and name.startswith(LOGIN_PREFIX)
        }

    def task_state(self, task: TaskRef) -> str | None:
        """As Airflow has stored it. None is a task that waits to be scheduled."""
        raise ConfigError(
            f"Only Airflow can stop the task {task.task_id} of the DAG {task.dag_id}, or tell that it has "
            "ended. Mark it failed there. Its run's report, or the next run, then frees its files."
        )

    def task_has_failed(self, task: TaskRef) -> bool:
        """Only a stored state of failed counts: any doubt must leave the job running."""
        return False

    def hand_off(self, run: Run, consumers: Consumers) -> HandOff | None:
        """None if that cannot be told here and now."""
        return None

    def never_handed_on(self, run: Run, consumers: Consumers) -> bool:
        """Whether the run is known to have had the tasks that hand results on, and one did not succeed."""
        return False

    def next_run_at(self) -> datetime | None:
        """A time by which the schedule will have started another run. None where there is no schedule."""
        return None

    def run_has_ended(self, run: Run) -> bool:
        pid, _, machine = (run.process or "").partition("@")
        if machine != socket.gethostname():
            return False
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        except PermissionError:  # It lives, and belongs to another user.
            pass
        return False


def this_process() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


def own_run(run_id: str | None = None) -> Run:
    """A run that ends when this process does."""
    run_id = run_id or f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}-{secrets.token_hex(3)}"
    return Run(run_id, process=this_process())
