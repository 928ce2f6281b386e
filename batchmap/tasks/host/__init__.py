"""Airflow's answers to what a pipeline asks of its host."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from batchmap.clouds import commands
from batchmap.errors import BatchmapError, ConfigError, NoLedger, NoSetting, Unavailable, missing_extra
from batchmap.host import LEDGER_VARIABLE, NO_SUCH_TASK, Calendar, Consumers, HandOff, Host
from batchmap.model import Interval, Run, TaskRef
from batchmap.sources.patterns import LOGICAL_DATE_VARIABLE
from batchmap.tasks import compat
from batchmap.tasks.host.consumers import hand_off
from batchmap.tasks.host.ledger_connection import url_of

if TYPE_CHECKING:
    from boto3 import Session
    from google.auth.credentials import Credentials

log = logging.getLogger(__name__)
Answer = TypeVar("Answer")

LEDGER_CONNECTION = "batchmap_ledger"
AWS_CONNECTION = "aws_default"
GOOGLE_CONNECTION = "google_cloud_default"


class AirflowHost(Host):
    def __init__(self, context: Mapping[str, Any] | None = None) -> None:
        """The triggerer has no task context."""
        super().__init__(run_of(context) if context else None)
        self._context = context
        self.try_number = getattr((context or {}).get("ti"), "try_number", None)
        self.conf = getattr((context or {}).get("dag_run"), "conf", None) or {}
        self.max_batches = compat.conf.getint("core", "max_map_length", fallback=1024)

    def variable(self, name: str) -> object:
        return compat.variable(name)

    def calendar(self) -> Calendar:
        return self._calendar if self._context else super().calendar()

    @cached_property
    def _calendar(self) -> Calendar:
        from batchmap.tasks.host.templates import AirflowCalendar

        return AirflowCalendar(self._context or {})

    def render_setting(self, text: str) -> str:
        from batchmap.tasks.host.templates import as_text

        try:
            return as_text(text, self._context) if self._context else text
        except Exception as error:  # A macro may raise anything, and a missing Variable differs by version.
            # The text is not echoed: it may hold a secret.
            raise ConfigError(
                f"Cannot render a template: {type(error).__name__}: {error}. Correct it."
            ) from None

    def call(self, function: Callable[[Any], object], work: object) -> object:
        try:
            result = function(work)
        except compat.AirflowFailException:
            self.allows_retry = False
            raise
        except compat.suspensions():
            self.allows_retry = False
            raise BatchmapError(
                "The function tried to defer or reschedule its task, which InTask cannot resume. "
                "Wait inside the function, and give any operator that it calls deferrable=False."
            ) from None
        several = list(result.values()) if isinstance(result, dict) else result
        if any(
            isinstance(each, compat.XComArg)
            for each in (several if isinstance(several, list | tuple) else [result])
        ):
            self.allows_retry = False
            raise BatchmapError(
                "The function called an Airflow task, which does not run its body. Remove @task."
            )
        return result

    def masked(self, text: str) -> str:
        return compat.redacted(text)

    def ledger_url(self, argument: str | None) -> tuple[str, str]:
        if argument:
            url, setting = argument, "ledger="
        elif connection := compat.connection(LEDGER_CONNECTION):
            url, setting = url_of(connection), f"the connection {LEDGER_CONNECTION}"
        elif from_environment := os.environ.get(LEDGER_VARIABLE):
            url, setting = from_environment, LEDGER_VARIABLE
        else:
            raise NoLedger(
                f"No ledger is set. Create the Airflow connection {LEDGER_CONNECTION} for a PostgreSQL database, "
                f"or set ledger= or {LEDGER_VARIABLE}. There is no default: an empty ledger repeats every file.",
                fix=commands.set_ledger(LEDGER_VARIABLE),
            )
        if url.strip(" \"'").lower().startswith("sqlite") and os.environ.get("COMPOSER_ENVIRONMENT"):
            raise ConfigError(
                f"The ledger in {setting} is SQLite, which is unsafe on Composer: workers share no disk, and the "
                "bucket has no file locks. Use PostgreSQL, such as Cloud SQL.",
                fix=commands.set_ledger(setting),
            )
        return url, setting

    def google_credentials(
        self, conn_id: str | None, impersonation_chain: Sequence[str]
    ) -> tuple[Credentials, str | None]:
        if not _has_connection(conn_id, GOOGLE_CONNECTION, "gcp_conn_id=", "google_cloud_platform"):
            return super().google_credentials(None, impersonation_chain)
        if find_spec("airflow.providers.google") is None:
            raise missing_extra("airflow", "A Google connection")
        from airflow.providers.google.common.hooks.base_google import GoogleBaseHook

        return GoogleBaseHook(
            conn_id or GOOGLE_CONNECTION, impersonation_chain=list(impersonation_chain) or None
        ).get_credentials_and_project_id()

    def aws_session(self, conn_id: str | None, region: str | None) -> Session:
        if not _has_connection(conn_id, AWS_CONNECTION, "aws_conn_id=", "aws"):
            return super().aws_session(None, region)
        if find_spec("airflow.providers.amazon") is None:
            raise ConfigError(
                "An AWS connection needs its provider: pip install apache-airflow-providers-amazon"
            )
        from airflow.providers.amazon.aws.hooks.base_aws import AwsGenericHook

        return AwsGenericHook(conn_id or AWS_CONNECTION).get_session(region_name=region)

    def aws_client_options(self, conn_id: str | None) -> Callable[[str], Mapping[str, object]]:
        # `aws_session` refuses a missing provider or connection. An emulator needs neither.
        if find_spec("airflow.providers.amazon") is None or not compat.connection(conn_id or AWS_CONNECTION):
            return super().aws_client_options(conn_id)
        from airflow.providers.amazon.aws.hooks.base_aws import AwsGenericHook

        given = AwsGenericHook(conn_id or AWS_CONNECTION).conn_config
        return lambda service: {
            "endpoint_url": given.get_service_endpoint_url(service),
            "verify": given.verify,
            "config": given.botocore_config,
        }

    def login(self, conn_id: str | None) -> Mapping[str, str]:
        if not conn_id:
            return super().login(None)
        if (found := compat.connection(conn_id)) is None:
            raise NoSetting(f"The connection {conn_id!r} does not exist. Create it, or correct conn_id=.")
        fields = {name: getattr(found, name) for name in ("host", "port", "login", "password")}
        return {name: str(value) for name, value in (found.extra_dejson | fields).items() if value}

    def task_state(self, task: TaskRef) -> str | None:
        try:
            return compat.task_state(task)
        except Exception as error:  # Airflow's errors here differ by version and executor.
            raise Unavailable(f"Cannot read the state of the task {task.task_id}: {error}.") from None

    def task_has_failed(self, task: TaskRef) -> bool:
        return _readable(lambda: compat.task_state(task)) == "failed"

    def hand_off(self, run: Run, consumers: Consumers) -> HandOff | None:
        return _readable(lambda: hand_off(run, consumers))

    def never_handed_on(self, run: Run, consumers: Consumers) -> bool:
        givers = [task for task, parents in consumers.items() if parents is None]
        states = {self.task_state(TaskRef(run.dag_id, run.id, task, -1)) for task in givers}
        return NO_SUCH_TASK not in states and states != {"success"}

    def next_run_at(self) -> datetime | None:
        dag, now = (self._context or {})["dag"], datetime.now(UTC)
        # A schedule of equal steps begins with the very time that it is given.
        runs = compat.scheduled_runs(dag, max(now, dag.start_date or now), dag.end_date, catchup=True)
        try:
            return next((at for at, _ in islice(runs, 2) if at > now), None)
        except Exception as error:  # A user's timetable may raise anything.
            log.warning(
                "Cannot tell when the next run is due, so a stopped schedule will not show: %s", error
            )
            return None

    def run_has_ended(self, run: Run) -> bool:
        if not run.dag_id:
            return super().run_has_ended(run)
        return bool(_readable(lambda: compat.count_runs(run.dag_id, ["success", "failed"], run.id)))


def run_of(context: Mapping[str, Any], pattern: str = "") -> Run:
    # In Airflow 3 a run with no logical date has no interval.
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    # A manual run's interval ends before its logical date. Files from `{{ ds }}` belong to the one after.
    is_after_it = start and end and start < end <= (context.get("logical_date") or start)
    if start and end and is_after_it and LOGICAL_DATE_VARIABLE.search(pattern):
        start, end = end, end + (end - start)
    return Run(context["run_id"], context["ti"].dag_id, Interval(start, end) if start and end else None)


def task_of(context: Mapping[str, Any]) -> TaskRef:
    ti = context["ti"]
    return TaskRef(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)


def _has_connection(conn_id: str | None, default: str, setting: str, kind: str) -> bool:
    """Without the default connection, the cloud's own credential chain applies. A named one must exist."""
    found = compat.connection(conn_id or default) is not None
    if conn_id and not found:
        raise NoSetting(
            f"The connection {conn_id!r} does not exist. Create it, or correct {setting}.",
            fix=commands.airflow("connections add", "CONNECTION_ID", f"--conn-type={kind}"),
        )
    return found


def _readable(read_state: Callable[[], Answer]) -> Answer | None:
    try:
        return read_state()
    except Exception as error:  # Airflow's errors here differ by version and executor.
        log.warning("Cannot read a state from Airflow, so nothing is cancelled or freed: %s", error)
        return None
