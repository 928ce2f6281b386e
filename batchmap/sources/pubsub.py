"""Where a bucket's notifications arrive."""

from __future__ import annotations

import re
from collections.abc import Mapping

from batchmap.errors import ConfigError
from batchmap.text import unquoted
from batchmap.text.times import Duration, parse_duration

_NAME = re.compile(
    r"(?:(?:https:)?//pubsub\.googleapis\.com/(?:v1/)?|/)?projects/([\w.:-]+)/(subscriptions|topics)/([\w.~+%-]+)/?",
    re.ASCII | re.IGNORECASE,
)
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]{0,221}")
_NO_OBJECT = re.compile(r"\A\.{0,2}\Z|[\0\r\n]")
_LONGEST_OBJECT_NAME = 1024


class PubSub:
    """A Pub/Sub subscription to a bucket's notifications, for `Files(events=...)`.

    Args:
        subscription: Such as `projects/my-project/subscriptions/uploads`. Each pipeline needs its own.
        relist: How often a run lists everything all the same, to find what no message announced.
        endpoint: Another address for Pub/Sub, such as a fake's.
    """

    def __init__(self, subscription: str, *, relist: Duration = "1h", endpoint: str | None = None) -> None:
        self.subscription = _full_name(subscription)
        self.relist = parse_duration(relist, "relist=")
        self.endpoint = endpoint

    def __repr__(self) -> str:
        return f"PubSub({self.subscription!r})"


def key_in(attributes: Mapping[str, str]) -> str | None:
    """The object that a notification is about. None for a message that names no possible object."""
    bucket, name = attributes.get("bucketId", ""), attributes.get("objectId", "")
    if not _BUCKET.fullmatch(bucket) or _NO_OBJECT.search(name) or len(name.encode()) > _LONGEST_OBJECT_NAME:
        return None
    return f"gs://{bucket}/{name}"


def version_in(attributes: Mapping[str, str]) -> str | None:
    """The version that a notification says its name now holds. None after a deletion."""
    is_gone = attributes.get("eventType") in ("OBJECT_DELETE", "OBJECT_ARCHIVE")
    return attributes.get("overwrittenByGeneration" if is_gone else "objectGeneration")


def _full_name(given: object) -> str:
    found = _NAME.fullmatch(unquoted(given)) if isinstance(given, str) else None
    if found and found[2].lower() == "subscriptions":
        return f"projects/{found[1].lower()}/subscriptions/{found[3]}"
    raise ConfigError(
        f"PubSub() was given {given!r}, which is {'a topic' if found else 'not the name of a subscription'}. "
        "Give a subscription's full name, such as 'projects/my-project/subscriptions/uploads'."
    )
