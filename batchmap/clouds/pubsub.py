"""One Pub/Sub subscription. The client loads when it is first used."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from batchmap.chunks import chunks
from batchmap.clouds.gcp import GoogleAccess, explained
from batchmap.errors import Unavailable, missing_extra

if TYPE_CHECKING:
    from google.pubsub_v1 import SubscriberClient

ENDPOINT_VARIABLE = "BATCHMAP_PUBSUB_ENDPOINT"
MOST_A_PULL = 1000
# A request holds 512 KB, and an id has about 200 bytes.
_IDS_A_REQUEST = 1000
# In seconds. It is short, because a run lists the files if Pub/Sub does not answer.
_PATIENCE = 10.0
# The service holds an empty pull for about 20 s, and advises against `return_immediately`.
_LONGER_THAN_A_HOLD = 30.0
# An empty reply that comes sooner, or fewer in a row, may only be from a server that had none at hand.
_HELD_LONG_ENOUGH, _MOST_EMPTY_REPLIES = 10.0, 4


class Unanswered(Unavailable):
    """A pull timed out, so it is unknown whether messages wait. It may still take some, until their deadline."""


class Message(NamedTuple):
    ack_id: str
    attributes: Mapping[str, str]
    # In seconds since the epoch.
    published: float


class Subscription:
    """Every method raises `NotThere`, `Denied`, another `ConfigError` or `Unavailable`."""

    def __init__(self, name: str, google: GoogleAccess, endpoint: str | None = None) -> None:
        self.name = name
        self._google = google
        emulator = os.environ.get("PUBSUB_EMULATOR_HOST")
        self._endpoint = endpoint or os.environ.get(ENDPOINT_VARIABLE) or (emulator and f"http://{emulator}")

    def connect(self) -> None:
        """Get the credentials before another thread needs them. Airflow answers only the caller's own thread."""
        with self._explained("pull from"):
            _ = self._client

    def pull(self, patience: float) -> list[Message]:
        """The service's next reply, which takes seconds even while messages wait. Raises `Unanswered`.

        Few or none does not prove that no more are waiting. Each comes again unless it is acknowledged.
        """
        from google.api_core.exceptions import GatewayTimeout
        from requests import ReadTimeout

        request = {"subscription": self.name, "max_messages": MOST_A_PULL}
        with self._explained("pull from"), suppress(ReadTimeout, GatewayTimeout):
            reply = self._client.pull(request, **self._patiently(patience))
            return [
                Message(
                    each.ack_id,
                    dict(each.message.attributes),
                    each.message.publish_time.ToMicroseconds() / 1e6,
                )
                for each in type(reply).pb(reply).received_messages
            ]
        raise Unanswered(f"A pull from {self.name} timed out, so messages may be waiting.")

    def drain(self, patience: float = _LONGER_THAN_A_HOLD) -> Iterator[list[Message]]:
        """What was waiting at the start, a pull at a time, until the service answers that it has no more."""
        started, empty = time.time(), 0
        while empty < _MOST_EMPTY_REPLIES:
            began = time.monotonic()
            if messages := self.pull(patience):
                empty = 0
                yield messages
                # Or a steady stream of uploads would keep the run from ever launching.
                if len(messages) < MOST_A_PULL and all(each.published > started for each in messages):
                    return
            else:
                empty += 1 if time.monotonic() - began < _HELD_LONG_ENOUGH else _MOST_EMPTY_REPLIES

    def discard_before(self, moment: datetime) -> None:
        """Acknowledge all that was published earlier, in one request. Some may still come for a minute."""
        with self._explained("discard old messages of"):
            self._client.seek({"subscription": self.name, "time": moment}, **self._patiently())

    def acknowledge(self, messages: Sequence[Message]) -> None:
        self._send("acknowledge", "acknowledge messages of", messages)

    def hold(self, messages: Sequence[Message], seconds: int) -> None:
        """Keep them from being delivered again for so long from now. 0 gives them back, and 600 s is the most."""
        self._send(
            "modify_ack_deadline", "hold or give back messages of", messages, ack_deadline_seconds=seconds
        )

    def describe(self) -> Any:
        """The service's `Subscription` resource."""
        with self._explained("describe", "roles/pubsub.viewer"):
            return self._client.get_subscription({"subscription": self.name}, **self._patiently())

    def may_consume(self) -> bool:
        """Asks without taking a message."""
        request = {"resource": self.name, "permissions": ["pubsub.subscriptions.consume"]}
        with self._explained("check permissions on"):
            reply = self._client.test_iam_permissions(request, **self._patiently())
        return bool(reply.permissions)

    def members_on(self, topic: str, roles: Collection[str]) -> list[str]:
        """Who has one of these roles on the topic itself."""
        with self._explained("check the topic of"):
            policy = self._client.get_iam_policy({"resource": topic}, **self._patiently())
        return [member for each in policy.bindings if each.role in roles for member in each.members]

    @cached_property
    def _client(self) -> SubscriberClient:
        try:
            from google.pubsub_v1 import SubscriberClient
        except ImportError:
            raise missing_extra("pubsub", "events=PubSub()") from None

        # Made here, because with PUBSUB_EMULATOR_HOST set the client would hand it a gRPC channel.
        transport = SubscriberClient.get_transport_class("rest")(
            host=self._endpoint or "pubsub.googleapis.com",
            credentials=self._google.credentials(self._endpoint or None)[0],
        )
        return SubscriberClient(transport=transport)

    def _send(self, method: str, verb: str, messages: Sequence[Message], **fields: int) -> None:
        with self._explained(verb):
            for ids in chunks([message.ack_id for message in messages], _IDS_A_REQUEST):
                request = {"subscription": self.name, "ack_ids": ids, **fields}
                getattr(self._client, method)(request, **self._patiently())

    def _patiently(self, seconds: float = _PATIENCE) -> dict[str, Any]:
        from google.api_core.retry import Retry

        return {"timeout": seconds, "retry": Retry(initial=0.1, maximum=2, timeout=_PATIENCE)}

    def _explained(self, verb: str, role: str = "roles/pubsub.subscriber") -> AbstractContextManager[None]:
        return explained(
            f"{verb} {self.name}",
            missing="the subscription does not exist, or has expired. Correct PubSub(), or create it.",
            role=f"{role} on the subscription",
        )
