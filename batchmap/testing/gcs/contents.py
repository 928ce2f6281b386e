"""What the fake Cloud Storage holds, and the Python methods with which a test reads and changes it."""

from __future__ import annotations

import base64
import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from batchmap.testing.gcs.bucket import (
    ZONAL_CLASS,
    Bucket,
    Checksums,
    Details,
    StoredObject,
    unordered_generations,
)
from batchmap.testing.gcs.notifications import Notifications
from batchmap.testing.http import FakeService, Json
from batchmap.testing.pubsub import FakePubSub

MAX_NAME_BYTES = 1024


class Contents(FakeService):
    def __init__(self, *, port: int) -> None:
        super().__init__(port=port)
        self._buckets: dict[str, Bucket] = {}
        self._generations = unordered_generations()
        # Where notifications are published.
        self.pubsub: FakePubSub | None = None
        self._notifications: dict[str, Notifications] = {}

    def create_bucket(
        self, name: str, *, hierarchical: bool = False, zonal: bool = False, requester_pays: bool = False
    ) -> None:
        """A zonal bucket refuses uploads, and is filled with `append()`."""
        with self._lock:
            bucket = self._ensure_bucket(name)
            bucket.zonal |= zonal
            bucket.requester_pays |= requester_pays
            if (hierarchical or zonal) and bucket.folders is None:
                bucket.folders = set()

    def folders(self, bucket: str) -> list[str]:
        """Those of a hierarchical bucket, empty ones included."""
        with self._lock:
            return sorted(self._buckets[bucket].folders or ())

    def notify(
        self, prefix: str, pubsub: FakePubSub, topic: str, *, versioning: bool = False, **fields: object
    ) -> None:
        """Publish changes under `gs://bucket/prefix` to a topic, creating the bucket if need be.

        `fields` are the configuration's, such as `event_types`. With `versioning`, what is replaced or
        deleted is announced as archived, though it cannot be read.
        """
        bucket, name = _split_uri(prefix)
        with self._lock:
            self.pubsub = pubsub
            notifications = self._notifications_of(self._ensure_bucket(bucket))
            notifications.versioning = versioning
            notifications.add({"topic": topic, "object_name_prefix": name, **fields})

    def put(self, uri: str, data: bytes | str = b"", created: datetime | float | None = None) -> str:
        """Write an object, creating its bucket if need be, and return its generation."""
        bucket, name = _split_object_uri(uri)
        content = data.encode() if isinstance(data, str) else data
        with self._lock:
            stored = self._write(self._ensure_bucket(bucket), name, content, {}, _seconds(created))
        return str(stored.generation)

    def put_many(self, objects: Iterable[tuple[str, int]], created: datetime | float | None = None) -> None:
        """Write objects from (URI, size) pairs, storing no content.

        They read as zero bytes, and the checksums in their metadata are placeholders.
        """
        sizes: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for uri, size in objects:
            bucket, name = _split_object_uri(uri)
            sizes[bucket][name] = size
        with self._lock:
            for bucket in sizes:
                self._ensure_bucket(bucket).put_many(sizes[bucket], self._generations, _seconds(created))

    def append(self, uri: str, data: bytes | str) -> None:
        """Start or extend an object as in a zonal bucket: it is listed at once, and keeps its generation."""
        if uri not in self.names(uri):
            bucket, name = _split_object_uri(uri)
            empty = Details(b"", Checksums.of(b""), storage_class=ZONAL_CLASS)
            with self._lock:
                opened = StoredObject(bucket, name, next(self._generations), 0, time.time(), empty)
                self._ensure_bucket(bucket).put(opened)
        with self._lock:
            stored = self._object_at(uri)
        if stored.finalized is not None:
            raise ValueError(f"{uri!r} is finalized, so nothing can be appended to it.")
        content = stored.data + (data.encode() if isinstance(data, str) else data)
        self._change(uri, data=content, checksums=Checksums.of(content))

    def finalize(self, uri: str) -> None:
        """End an object that `append()` started."""
        self._change(uri, finalized=time.time())

    def encrypt(self, uri: str, key: bytes = bytes(32)) -> None:
        """Make it an object that was written with a customer-supplied key. Downloads are then refused."""
        self._change(uri, key_sha256=base64.b64encode(hashlib.sha256(key).digest()).decode())

    def retain(self, bucket: str, seconds: float) -> None:
        """Set a retention policy: an object cannot be replaced, moved or deleted until it is so old. 0 ends it."""
        with self._lock:
            self._ensure_bucket(bucket).retain(seconds)

    def hold(self, uri: str, is_held: bool = True) -> None:
        """Place or release a temporary hold, under which an object cannot be replaced, moved or deleted."""
        with self._lock:
            self._edit(self._object_at(uri), {"temporaryHold": is_held})

    def corrupt(self, uri: str) -> None:
        """Make downloads of an object differ from its checksums."""
        self._change(uri, checksums=Checksums.of(self.read(uri) + b"lost"))

    def read(self, uri: str) -> bytes:
        with self._lock:
            return self._object_at(uri).data

    def delete(self, uri: str) -> None:
        with self._lock:
            stored = self._object_at(uri)
            self._buckets[stored.bucket].delete(stored.name)

    def edit_metadata(self, uri: str, metadata: Mapping[str, str] | None = None) -> None:
        """Move an object's `updated` and metageneration, but not its generation or creation time."""
        with self._lock:
            self._edit(self._object_at(uri), {"metadata": dict(metadata or {"edited": "true"})})

    def names(self, prefix: str) -> list[str]:
        """The URIs that start with `prefix`, in listing order."""
        bucket, name_prefix = _split_uri(prefix)
        with self._lock:
            names = self._buckets[bucket].names(name_prefix) if bucket in self._buckets else []
        return [f"gs://{bucket}/{name}" for name in names]

    def _ensure_bucket(self, name: str) -> Bucket:
        if name not in self._buckets:
            self._buckets[name] = Bucket(name, time.time())
        return self._buckets[name]

    def _notifications_of(self, bucket: Bucket) -> Notifications:
        notifications = self._notifications.setdefault(bucket.name, Notifications(bucket.name))

        def announce(old: StoredObject | None, new: StoredObject | None) -> None:
            if self.pubsub:
                notifications.announce(self.pubsub, self.endpoint, old, new)

        bucket.on_change = announce
        return notifications

    def _object_at(self, uri: str) -> StoredObject:
        bucket, name = _split_uri(uri)
        stored = self._buckets[bucket].get(name) if bucket in self._buckets else None
        if stored is None:
            raise FileNotFoundError(uri)
        return stored

    def _write(self, bucket: Bucket, name: str, data: bytes, properties: Json, now: float) -> StoredObject:
        details = Details(data, Checksums.of(data), properties)
        stored = StoredObject(
            bucket.name, name, next(self._generations), len(data), now, details, bucket.retention
        )
        bucket.put(stored)
        return stored

    def _change(self, uri: str, **details: Any) -> None:
        with self._lock:
            stored = self._object_at(uri)
            changed = stored._replace(details=replace(stored.details, **details))
            self._buckets[stored.bucket].put(changed._replace(size=len(changed.data)))

    def _edit(self, stored: StoredObject, changes: Json) -> StoredObject:
        details = replace(
            stored.details,
            properties=patched(stored.details.properties, changes),
            metageneration=stored.details.metageneration + 1,
            # Timestamps show milliseconds, and even an immediate edit must be visible.
            updated=max(time.time(), stored.updated + 0.002),
        )
        edited = stored._replace(details=details)
        self._buckets[stored.bucket].put(edited)
        return edited


def _split_uri(uri: str) -> tuple[str, str]:
    bucket, _, name = uri.removeprefix("gs://").partition("/")
    if not uri.startswith("gs://") or not bucket:
        raise ValueError(f"Expected gs://bucket/name, not {uri!r}.")
    return bucket, name


def _split_object_uri(uri: str) -> tuple[str, str]:
    bucket, name = _split_uri(uri)
    if not is_valid_name(name):
        raise ValueError(f"{uri!r} needs an object name of 1 to {MAX_NAME_BYTES} bytes without line breaks.")
    return bucket, name


def is_valid_name(name: str) -> bool:
    fits = len(name.encode()) <= MAX_NAME_BYTES
    return fits and name not in ("", ".", "..") and "\r" not in name and "\n" not in name


def _seconds(moment: datetime | float | None) -> float:
    if moment is None:
        return time.time()
    return moment.timestamp() if isinstance(moment, datetime) else moment


def patched(original: Json, changes: Json) -> Json:
    """Patch semantics: nested objects merge, and null removes a key."""
    result = dict(original)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = patched(result.get(key, {}), value) if isinstance(value, dict) else value
    return result
