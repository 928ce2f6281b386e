"""A fake of Pub/Sub's REST API, as far as publishing and pulling go."""

from __future__ import annotations

import base64
import random
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count

from batchmap.clouds.pubsub import ENDPOINT_VARIABLE
from batchmap.testing.google_errors import status_body
from batchmap.testing.http import ApiError, FakeService, Json, Request, Response, Route, rfc3339

MOST_A_PULL = 1000
_LARGEST_REQUEST = 512 * 1024
_CONSUME, _GET = "pubsub.subscriptions.consume", "pubsub.subscriptions.get"
_PUBLISH, _GET_POLICY = "pubsub.topics.publish", "pubsub.topics.getIamPolicy"
STORAGE_AGENT = "service-123456789012@gs-project-accounts.iam.gserviceaccount.com"
_POLL_SECONDS = 0.02
# The messages and seconds of seven pulls for 1,000 from a backlog of 3,000, as a user of the service recorded them
# in github.com/googleapis/google-cloud-dotnet/issues/5000.
RECORDED = ((775, 3.607), (249, 1.201), (38, 1.982), (25, 1.13), (20, 1.829), (14, 1.136), (25, 1.833))


@dataclass
class _Delivery:
    message: Json
    # On the time.monotonic() clock: when it arrives or, once pulled, when its deadline passes.
    due: float
    ack_id: str | None = None


@dataclass
class _Subscription:
    resource: Json
    # By message id.
    waiting: dict[str, _Delivery] = field(default_factory=dict)


class FakePubSub(FakeService):
    """Pub/Sub on a loopback port. `FakeGcs.notify()` feeds it. The Python methods bypass faults and `deny()`.

    Operations, for `fail()`, `count()` and `on_request`: pull, acknowledge, modify_ack_deadline, seek,
    get_subscription, test_permissions, get_topic_policy, publish, and create_ or delete_ topic or subscription.
    The arguments are also attributes, to change at any time.

    It is as slow as the service, unless `time_scale` is lowered. A pull that its client has given up still takes
    messages, which nobody else gets until their deadline.

    Args:
        drop: The share of published messages that never arrive.
        repeat: The share that arrive twice, under different ids.
        delay: Each message arrives up to so many seconds late.
        shuffle: Deliver in any order.
        short_replies: Mix empty and part-filled replies in while messages wait, as the service may.
        hold: How many seconds a pull waits for a message.
        replies: The most messages and the seconds of each pull that finds any, in turn. By default a recording
            of the service: 14 to 775 messages, in 1.1 to 3.6 seconds.
        time_scale: Multiplies `hold` and those seconds. With 0, every pull is answered at once.
    """

    def __init__(
        self,
        *,
        port: int = 0,
        drop: float = 0,
        repeat: float = 0,
        delay: float = 0,
        shuffle: bool = False,
        short_replies: bool = False,
        hold: float = 20,
        replies: Sequence[tuple[int, float]] = RECORDED,
        time_scale: float = 1,
        seed: int = 0,
    ) -> None:
        super().__init__(port=port)
        self.drop, self.repeat, self.delay, self.shuffle = drop, repeat, delay, shuffle
        self.short_replies, self.hold = short_replies, hold
        self.replies, self.time_scale = replies, time_scale
        self.published = self.dropped = self.repeated = 0
        self._random = random.Random(seed)
        self._subscriptions: dict[str, _Subscription] = {}
        self._denied: dict[str, set[str]] = {}
        self._serials, self._turns = count(1), count()
        self._changed = threading.Condition(self._lock)

    @property
    def env(self) -> dict[str, str]:
        return {ENDPOINT_VARIABLE: self.endpoint, "NO_GCE_CHECK": "true"}

    def create_subscription(self, name: str, topic: str, **fields: object) -> None:
        """Both are full names. `fields` are the REST resource's, such as `ackDeadlineSeconds=60`.

        It gets what is published from now on. A `filter` is shown, but not applied.
        """
        defaults = {
            "pushConfig": {},
            "ackDeadlineSeconds": 10,
            "messageRetentionDuration": "604800s",
            "expirationPolicy": {"ttl": "2678400s"},
            "state": "ACTIVE",
        }
        with self._lock:
            self._subscriptions[name] = _Subscription({"name": name, "topic": topic, **defaults, **fields})

    def delete_subscription(self, name: str) -> None:
        """With its messages. To a client, one that has expired looks the same."""
        with self._lock:
            del self._subscriptions[name]

    def delete_topic(self, topic: str) -> None:
        with self._lock:
            for subscription in self._subscribers(topic):
                subscription.resource["topic"] = "_deleted-topic_"

    def publish(self, topic: str, attributes: Mapping[str, str] | None = None, data: bytes = b"") -> None:
        with self._lock:
            is_lost = self._happens(self.drop) or not self._may_publish(topic)
            copies = 0 if is_lost else 2 if self._happens(self.repeat) else 1
            self.published += 1
            self.dropped += copies == 0
            self.repeated += copies == 2
            content = {"attributes": dict(attributes or {}), "data": base64.b64encode(data).decode()}
            for _ in range(copies):
                message_id = str(next(self._serials))
                message = {**content, "messageId": message_id, "publishTime": rfc3339(time.time())}
                for subscription in self._subscribers(topic):
                    due = time.monotonic() + self._random.uniform(0, self.delay)
                    subscription.waiting[message_id] = _Delivery(message, due)
            self._changed.notify_all()

    def unacknowledged(self, subscription: str) -> list[dict[str, str]]:
        """The attributes of each message that it still holds, pulled or not."""
        with self._lock:
            return [each.message["attributes"] for each in self._subscriptions[subscription].waiting.values()]

    def pass_deadlines(self) -> None:
        """As if time had passed: late messages arrive, and those pulled but not acknowledged come again."""
        with self._lock:
            for subscription in self._subscriptions.values():
                for delivery in subscription.waiting.values():
                    delivery.due = 0

    def deny(self, name: str, *permissions: str) -> None:
        """Withhold permissions on a subscription or topic, or all of them, until `allow()`.

        The publisher lacks "pubsub.topics.publish", and the caller any other, such as "pubsub.subscriptions.get".
        """
        self._denied[name] = set(permissions or (_CONSUME, _GET, _PUBLISH, _GET_POLICY))

    def allow(self, name: str) -> None:
        self._denied.pop(name, None)

    def _happens(self, share: float) -> bool:
        return self._random.random() < share

    def _subscribers(self, topic: str) -> list[_Subscription]:
        return [each for each in self._subscriptions.values() if each.resource["topic"] == topic]

    def _routes(self) -> list[Route]:
        name, topic = (f"/v1/(projects/[^/]+/{kind}/[^/:]+)" for kind in ("subscriptions", "topics"))
        return [
            Route("pull", "POST", f"{name}:pull", self._pull),
            Route("acknowledge", "POST", f"{name}:acknowledge", self._acknowledge),
            Route("modify_ack_deadline", "POST", f"{name}:modifyAckDeadline", self._modify_ack_deadline),
            Route("seek", "POST", f"{name}:seek", self._seek),
            Route("get_subscription", "GET", name, self._get),
            Route("test_permissions", "POST", f"{name}:testIamPermissions", self._test_permissions),
            Route("get_topic_policy", "GET", f"{topic}:getIamPolicy", self._policy),
            Route("create_topic", "PUT", topic, lambda request, name: Response.json({"name": name})),
            Route("delete_topic", "DELETE", topic, self._delete_topic),
            Route("publish", "POST", f"{topic}:publish", self._publish),
            Route("create_subscription", "PUT", name, self._create_subscription),
            Route("delete_subscription", "DELETE", name, self._delete_subscription),
        ]

    def _error_body(self, error: ApiError) -> Json:
        return status_body(error)

    def _holds(self, name: str, permission: str, account: str | None = None) -> bool:
        return permission not in self._denied.get(name, ()) and self._may(permission, name, account)

    def _may_publish(self, topic: str) -> bool:
        """Once `env_of()` has brought in accounts, Cloud Storage's own needs its role too."""
        return self._holds(topic, _PUBLISH, STORAGE_AGENT if self._account_servers else None)

    def _require(self, name: str, permission: str) -> None:
        if not self._holds(name, permission):
            raise ApiError(403, "User not authorized to perform this action.")

    def _policy(self, request: Request, topic: str) -> Response:
        self._require(topic, _GET_POLICY)
        bindings = [{"role": "roles/pubsub.publisher", "members": [f"serviceAccount:{STORAGE_AGENT}"]}]
        return Response.json({"bindings": bindings} if self._may_publish(topic) else {})

    def _permitted(self, name: str, permission: str) -> _Subscription:
        self._require(name, permission)
        if name not in self._subscriptions:
            raise ApiError(404, f"Resource not found (resource={name.rpartition('/')[2]}).")
        return self._subscriptions[name]

    def _delete_topic(self, request: Request, topic: str) -> Response:
        self._require(topic, "pubsub.topics.delete")
        self.delete_topic(topic)
        return Response.json({})

    def _publish(self, request: Request, topic: str) -> Response:
        self._require(topic, _PUBLISH)
        messages = request.json().get("messages", [])
        if not 1 <= len(messages) <= MOST_A_PULL:
            raise ApiError(400, f"A request must have from 1 to {MOST_A_PULL} messages.")
        for each in messages:
            self.publish(topic, each.get("attributes"), base64.b64decode(each.get("data", "")))
        return Response.json({"messageIds": [str(next(self._serials)) for _ in messages]})

    def _create_subscription(self, request: Request, name: str) -> Response:
        self._require(name, "pubsub.subscriptions.create")
        if name in self._subscriptions:
            raise ApiError(409, "Resource already exists in the project.", "ALREADY_EXISTS")
        self.create_subscription(**request.json() | {"name": name})
        return Response.json(self._subscriptions[name].resource)

    def _delete_subscription(self, request: Request, name: str) -> Response:
        self._permitted(name, "pubsub.subscriptions.delete")
        self.delete_subscription(name)
        return Response.json({})

    def _get(self, request: Request, name: str) -> Response:
        return Response.json(self._permitted(name, _GET).resource)

    def _test_permissions(self, request: Request, name: str) -> Response:
        asked = request.json().get("permissions", []) if name in self._subscriptions else []
        held = [each for each in asked if self._holds(name, each)]
        return Response.json({"permissions": held} if held else {})

    def _pull(self, request: Request, name: str) -> Response:
        body = request.json()
        if (most := min(int(body.get("maxMessages", 0)), MOST_A_PULL)) < 1:
            raise ApiError(400, "A required argument is missing in the request: (argument=max_messages).")
        until = time.monotonic() + (0 if body.get("returnImmediately") else self.hold * self.time_scale)
        while not self._closed.is_set():
            if self._due(name):
                size, seconds = self.replies[next(self._turns) % len(self.replies)]
                self._changed.wait_for(self._closed.is_set, seconds * self.time_scale)
                if due := self._due(name):  # Another pull may have taken them meanwhile.
                    return self._deliver(self._subscriptions[name], due, min(most, size))
            if time.monotonic() >= until:
                break
            self._changed.wait(_POLL_SECONDS)
        return Response.json({})

    def _due(self, name: str) -> list[_Delivery]:
        subscription, now = self._permitted(name, _CONSUME), time.monotonic()
        if subscription.resource["pushConfig"] or subscription.resource.get("detached"):
            raise ApiError(
                400, "This method is not supported for this subscription type.", "FAILED_PRECONDITION"
            )
        return [each for each in subscription.waiting.values() if each.due <= now]

    def _deliver(self, subscription: _Subscription, due: list[_Delivery], most: int) -> Response:
        if self.shuffle:
            self._random.shuffle(due)
        if self.short_replies:
            most = min(most, self._random.choice((0, 1, (len(due) + 1) // 2, most)))
        for delivery in due[:most]:
            delivery.due = time.monotonic() + subscription.resource["ackDeadlineSeconds"]
            # As long as the service's, so that a request with too many is refused here too.
            delivery.ack_id = f"{delivery.message['messageId']}:{next(self._serials)}:".ljust(196, "A")
        received = [{"ackId": each.ack_id, "message": each.message} for each in due[:most]]
        return Response.json({"receivedMessages": received} if received else {})

    def _leased(self, request: Request, subscription: _Subscription) -> list[_Delivery]:
        """An id from before a redelivery is accepted, and does nothing."""
        if len(request.body) > _LARGEST_REQUEST:
            raise ApiError(400, f"Request payload size exceeds the limit: {_LARGEST_REQUEST} bytes.")
        if not (ack_ids := request.json().get("ackIds")):
            raise ApiError(400, "No ack ids specified.")
        found = {ack_id: subscription.waiting.get(ack_id.partition(":")[0]) for ack_id in ack_ids}
        return [delivery for ack_id, delivery in found.items() if delivery and delivery.ack_id == ack_id]

    def _acknowledge(self, request: Request, name: str) -> Response:
        subscription = self._permitted(name, _CONSUME)
        for delivery in self._leased(request, subscription):
            del subscription.waiting[delivery.message["messageId"]]
        return Response.json({})

    def _seek(self, request: Request, name: str) -> Response:
        """To a time. Acknowledged messages are not retained, so none comes back."""
        subscription = self._permitted(name, _CONSUME)
        if "time" not in request.json():
            raise ApiError(400, "No target was specified in the SeekRequest.")
        target = datetime.fromisoformat(request.json()["time"])
        subscription.waiting = {
            message_id: _Delivery(each.message, 0)
            for message_id, each in subscription.waiting.items()
            if datetime.fromisoformat(each.message["publishTime"]) >= target
        }
        return Response.json({})

    def _modify_ack_deadline(self, request: Request, name: str) -> Response:
        subscription = self._permitted(name, _CONSUME)
        if not 0 <= (seconds := int(request.json().get("ackDeadlineSeconds", 0))) <= 600:
            raise ApiError(400, "The ack deadline must be from 0 to 600 seconds.")
        for delivery in self._leased(request, subscription):
            delivery.due = time.monotonic() + seconds
        self._changed.notify_all()
        return Response.json({})
