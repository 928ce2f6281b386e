"""Waiting until a run would have something to do. It only reads, so it may die or run twice."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from batchmap.clouds import in_background
from batchmap.clouds.gcp import GoogleAccess
from batchmap.clouds.pubsub import MOST_A_PULL, Message, Subscription, Unanswered
from batchmap.core.binding import Settings, own_file_test
from batchmap.errors import BatchmapError
from batchmap.host import Host
from batchmap.ledger import Ledger, NotFound
from batchmap.ledger.queries.outlook import outlook_of
from batchmap.ledger.work.following import has_unread
from batchmap.limits import Limits, resolve_limits
from batchmap.model import Run
from batchmap.policy.waking import Cause, Outlook, Pacing
from batchmap.sources.files import Files
from batchmap.sources.pubsub import key_in
from batchmap.sources.spec import SourceSpec

log = logging.getLogger(__name__)
# In seconds.
_BETWEEN_POLLS = 2.0
_BETWEEN_PULLS = 0.1
_LISTENING = 5.0
# Longer than the service or its emulator holds a pull, since one that is given up can still take messages.
_A_PULL = 120.0
_BETWEEN_READING_LIMITS = 60
_AFTER_A_FAILED_PULL = 30
_LONGEST_HOLD = 600


class Runs(Protocol):
    def __call__(self, dag_id: str, states: list[str], run_id: str | None = None) -> int:
        """How many of the DAG's runs are in those states."""


@dataclass
class Watched:
    """What the watch needs to know of a pipeline, as plain JSON without secrets."""

    dag_id: str
    name: str
    ledger: str | None
    limits: dict[str, Any]
    routes: list[str]
    stagings: list[str]
    source: dict[str, Any]
    endpoint: str | None
    gcp_conn_id: str | None
    impersonation_chain: list[str]
    # A trigger that an earlier release stored has none.
    woken_runs: int = 1

    @classmethod
    def of(cls, pipeline: Settings, dag_id: str, host: Host) -> Watched:
        files = pipeline.source if isinstance(pipeline.source, Files) else None
        return cls(
            dag_id=dag_id,
            name=pipeline.name,
            ledger=pipeline.ledger,
            limits=dict(pipeline.limits),
            routes=list(pipeline.conditions),
            stagings=[runner.staging for runner in pipeline.runners.values()],
            source=pipeline.source.spec(host).to_json(),
            endpoint=files.events.endpoint if files and files.events else None,
            gcp_conn_id=files.gcp_conn_id if files else None,
            impersonation_chain=list(files.impersonation_chain if files else ()),
            woken_runs=pipeline.woken_runs,
        )


class Watch:
    def __init__(
        self, watched: Watched, pacing: Pacing, host: Host, runs: Runs, clock: Callable[[], float] = time.time
    ) -> None:
        # The seconds to sleep before the next poll.
        self.delay = 0.0
        # Since when pulls have failed.
        self.deaf_since: float | None = None
        self._watched, self._pacing, self._host, self._runs, self._clock = watched, pacing, host, runs, clock
        source = self._source = SourceSpec.from_json(watched.source)
        self._is_own_file = own_file_test(watched.stagings, None)
        self._limits, self._limits_until = Limits(), 0.0
        self._next_pull = 0.0
        self._has_ledger = False
        self._peeker = None
        if source.subscription:
            self._pattern = source.parsed()
            google = GoogleAccess(host, watched.gcp_conn_id, watched.impersonation_chain)
            subscription = Subscription(source.subscription, google, watched.endpoint)
            self._peeker = Peeker(subscription, self._may_be_work)

    def poll(self) -> Cause | None:
        """Why a run should start now, if one should. It may wait a few seconds for a message."""
        pacing, self.delay = self._pacing, _BETWEEN_POLLS
        pacing.forget(self._clock())
        outlook = self._outlook()
        if self._is_held(outlook) or self._is_full(outlook):
            pacing.backlog_since = None
            self.close()
            return Cause.RECOVERY if not self._is_held(outlook) and self._may_free_slots() else None
        if (cause := pacing.cause_in(outlook, self._clock())) and self._may_start():
            return cause
        if outlook.holds_low_back and self._may_free_slots():
            return Cause.RECOVERY
        return self._listen(outlook)

    def close(self) -> None:
        """Leave every message to the runs."""
        if self._peeker:
            self._peeker.give_back()

    def _listen(self, outlook: Outlook) -> Cause | None:
        pacing, now = self._pacing, self._clock()
        fresh = Cause.UPLOAD if outlook.has_working_job else Cause.RECOVERY
        if not (self._peeker and now >= self._next_pull and pacing.allows(fresh, now) and self._may_start()):
            self.close()
            return None
        try:
            newest = self._peeker.newest_upload(_LISTENING)
        except BatchmapError as error:
            log.warning("%s Until then, uploads wait for a scheduled run.", error)
            self.deaf_since = self.deaf_since or now
            self._next_pull = now if isinstance(error, Unanswered) else now + _AFTER_A_FAILED_PULL
            return None
        self.deaf_since = self.deaf_since if self._peeker.pull else None
        # A pull that came back early and empty must not be repeated at once.
        self.delay = max(_BETWEEN_PULLS, now + _BETWEEN_POLLS / 4 - self._clock())
        if newest is None and not self._peeker.has_many:
            return None
        cause = fresh if newest and newest > pacing.newest_message else Cause.MESSAGES
        if not pacing.allows(cause, self._clock()):
            return None
        outlook = self._outlook()  # The pull may have taken seconds.
        if self._is_held(outlook) or self._is_full(outlook):
            self.close()
            return None
        pacing.newest_message = max(pacing.newest_message, newest or 0)
        return cause

    def _outlook(self) -> Outlook:
        watched, run_id, outlook = self._watched, self._pacing.run_id, Outlook()
        # Asked first, so that a run that claims and then ends is never taken for one that failed.
        is_active = run_id and self._runs(watched.dag_id, ["queued", "running"], run_id)
        with self._ledger as ledger, suppress(NotFound):
            # It is for a run to create or upgrade the ledger.
            self._has_ledger = self._has_ledger or ledger.condition().is_current
            if self._has_ledger:
                started = Run(run_id, watched.dag_id) if run_id else None
                if self._source.results_of:  # By itself, since it also holds before the pipeline's first run.
                    outlook = Outlook(has_new_results=ledger.read(has_unread, watched.name, self._source))
                room = self._current_limits().max_running_jobs, watched.woken_runs
                known = ledger.read(outlook_of, watched.name, watched.routes, started, *room)
                outlook = known._replace(has_new_results=outlook.has_new_results)
        if run_id and (outlook.claimed is not None or not is_active):
            self._pacing.learn(outlook.claimed, self._clock())
        return outlook

    def _is_held(self, outlook: Outlook) -> bool:
        """No run should start: launching is paused, or a run is about to claim and will take what has arrived."""
        is_coming = self._pacing.run_id or outlook.another_will_claim
        return bool(is_coming or outlook.paused or not self._current_limits().max_jobs_limit)

    def _is_full(self, outlook: Outlook) -> bool:
        return outlook.slots_taken >= (self._current_limits().max_running_jobs or math.inf)

    def _may_start(self) -> bool:
        """A run stays queued while the DAG is paused or has its `max_active_runs`, and one is enough."""
        return not self._runs(self._watched.dag_id, ["queued"])

    def _may_free_slots(self) -> bool:
        """Only a run settles the jobs whose tasks have died."""
        is_due = self._pacing.allows(Cause.RECOVERY, self._clock())
        return is_due and not self._runs(self._watched.dag_id, ["queued", "running"])

    def _current_limits(self) -> Limits:
        """From the DAG and the Variables. The ledger's copy may be from one run's conf."""
        if self._clock() >= self._limits_until:
            watched, names = self._watched, ("max_jobs_limit", "max_running_jobs")
            self._limits = resolve_limits(
                watched.name, names, watched.limits, {}, self._host.variable, level=logging.DEBUG
            )
            self._limits_until = self._clock() + _BETWEEN_READING_LIMITS
        return self._limits

    def _may_be_work(self, key: str) -> bool:
        return self._pattern.takes(key) and not self._is_own_file(key)

    @cached_property
    def _ledger(self) -> Ledger:
        url, setting = self._host.ledger_url(self._watched.ledger)
        return Ledger(url, setting=setting, create=False)


class Peeker:
    """Pulls messages without acknowledging them.

    It keeps what it has seen until `give_back`, so that the next pull shows what lies behind.
    """

    def __init__(self, subscription: Subscription, may_be_work: Callable[[str], bool]) -> None:
        self._subscription = subscription
        self._may_be_work = may_be_work
        # A message that comes again has another `ack_id`.
        self._seen: dict[object, Message] = {}
        # The pull that the service has not answered yet.
        self.pull: Future[list[Message]] | None = None

    @property
    def has_many(self) -> bool:
        return len(self._seen) >= MOST_A_PULL

    def newest_upload(self, seconds: float) -> float | None:
        """When the newest upload in the next reply was published. After `seconds`, the pull is left to go on."""
        if not self.pull:
            self._subscription.connect()
            self.pull = in_background(lambda: self._subscription.pull(_A_PULL))
        if not wait([self.pull], seconds).done:
            return None
        pull, self.pull = self.pull, None
        messages = pull.result()
        self._seen |= {(each.published, *sorted(each.attributes.items())): each for each in messages}
        if uploads := [each.published for each in messages if self._announces_work(each)]:
            return max(uploads)
        self._subscription.hold(messages, _LONGEST_HOLD)
        return None

    def give_back(self) -> None:
        """Also what the pull under way will bring, when it does."""
        seen, pull, self._seen, self.pull = self._seen, self.pull, {}, None
        self._give_back(list(seen.values()))
        if pull:
            pull.add_done_callback(lambda _: self._give_back([] if pull.exception() else pull.result()))

    def _give_back(self, messages: list[Message]) -> None:
        with suppress(BatchmapError):  # They also come back by themselves.
            self._subscription.hold(messages, 0)

    def _announces_work(self, message: Message) -> bool:
        key = key_in(message.attributes)
        return bool(
            key and message.attributes.get("eventType") == "OBJECT_FINALIZE" and self._may_be_work(key)
        )
