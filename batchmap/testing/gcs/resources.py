"""Cloud Storage's JSON resources, and the `fields=` syntax that trims them."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from urllib.parse import quote

from batchmap.testing.gcs.bucket import Bucket, Checksums, StoredObject
from batchmap.testing.http import ApiError, Json, rfc3339

# Field name -> the selection within that field. An empty selection keeps everything.
Selection = dict[str, "Selection"]

WRITABLE_PROPERTIES = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
    "customTime",
    "eventBasedHold",
    "metadata",
    "temporaryHold",
)
# Valid in a selection, but never set on the fake's objects.
_ABSENT_FIELDS = (
    "acl",
    "componentCount",
    "contexts",
    "hardDeleteTime",
    "kmsKeyName",
    "owner",
    "restoreToken",
    "retention",
    "softDeleteTime",
    "timeDeleted",
)


def parse_fields(text: str) -> Selection:
    """Parse a selection such as `items(name,size),nextPageToken` or `items/name`."""
    invalid = ApiError(400, f"Invalid field selection {text}", "invalidParameter")
    root: Selection = {}
    groups = [root]
    current = root
    for token in re.findall(r"[(),]|[^(),/\s]+", text):
        if token == "(":
            groups.append(current)
        elif token == ")":
            if len(groups) == 1:
                raise invalid
            groups.pop()
        elif token == ",":
            current = groups[-1]
        else:
            current = current.setdefault(token, {})
    if len(groups) > 1:
        raise invalid
    return root


def selects(selection: Selection, name: str) -> bool:
    return not selection or name in selection or "*" in selection


def check_fields(selection: Selection, known: Collection[str]) -> None:
    for name in selection:
        if name != "*" and name not in known:
            raise ApiError(400, f"Invalid field selection {name}", "invalidParameter")


def project(resource: Json, selection: Selection) -> Json:
    return {
        name: project(value, selection.get(name, {})) if isinstance(value, dict) else value
        for name, value in resource.items()
        if selects(selection, name)
    }


@lru_cache(maxsize=4096)
def _timestamp(seconds: float) -> str:
    return rfc3339(seconds, "milliseconds")


def _checksums(stored: StoredObject) -> Checksums:
    if stored.details.checksums:
        return stored.details.checksums
    # Hashing the gigabytes that a bulk-loaded object may stand for would stall a listing.
    digest = hashlib.md5(stored.generation.to_bytes(8), usedforsecurity=False).digest()
    return Checksums(base64.b64encode(digest[:4]).decode(), base64.b64encode(digest).decode())


def etag(stored: StoredObject) -> str:
    return base64.b64encode(
        stored.generation.to_bytes(8) + stored.details.metageneration.to_bytes(3)
    ).decode()


def content_type(stored: StoredObject) -> str:
    return str(stored.details.properties.get("contentType", "application/octet-stream"))


def object_renderer(endpoint: str, selection: Selection) -> Callable[[StoredObject], Json]:
    """A function that builds an object's resource, computing only the selected fields."""

    def path(stored: StoredObject) -> str:
        return f"storage/v1/b/{stored.bucket}/o/{quote(stored.name, safe='')}"

    fields: dict[str, Callable[[StoredObject], object]] = {
        "kind": lambda stored: "storage#object",
        "id": lambda stored: f"{stored.bucket}/{stored.name}/{stored.generation}",
        "selfLink": lambda stored: f"{endpoint}/{path(stored)}",
        "mediaLink": lambda stored: (
            f"{endpoint}/download/{path(stored)}?generation={stored.generation}&alt=media"
        ),
        "name": lambda stored: stored.name,
        "bucket": lambda stored: stored.bucket,
        "generation": lambda stored: str(stored.generation),
        "metageneration": lambda stored: str(stored.details.metageneration),
        "contentType": content_type,
        "storageClass": lambda stored: stored.details.storage_class,
        "size": lambda stored: str(stored.size),
        "md5Hash": lambda stored: _checksums(stored).md5,
        "crc32c": lambda stored: _checksums(stored).crc32c,
        "etag": etag,
        "timeCreated": lambda stored: _timestamp(stored.created),
        "updated": lambda stored: _timestamp(stored.updated),
        "timeStorageClassUpdated": lambda stored: _timestamp(stored.created),
        "timeFinalized": lambda stored: None if stored.finalized is None else _timestamp(stored.finalized),
        "retentionExpirationTime": lambda stored: stored.retained_until and _timestamp(stored.retained_until),
        "customerEncryption": lambda stored: (
            stored.details.key_sha256
            and {"encryptionAlgorithm": "AES256", "keySha256": stored.details.key_sha256}
        ),
    }
    check_fields(selection, {*fields, *WRITABLE_PROPERTIES, *_ABSENT_FIELDS})
    selected = [(name, compute) for name, compute in fields.items() if selects(selection, name)]

    def render(stored: StoredObject) -> Json:
        resource = {name: value for name, compute in selected if (value := compute(stored)) is not None}
        if stored.details.properties:
            resource |= project(stored.details.properties, selection)
        return resource

    return render


def bucket_resource(endpoint: str, bucket: Bucket) -> Json:
    return {
        "kind": "storage#bucket",
        "selfLink": f"{endpoint}/storage/v1/b/{bucket.name}",
        "id": bucket.name,
        "name": bucket.name,
        "projectNumber": "123456789012",
        "metageneration": "1",
        "location": "US-CENTRAL1",
        "locationType": "region",
        "storageClass": "STANDARD",
        "etag": "CAE=",
        "timeCreated": _timestamp(bucket.created),
        "updated": _timestamp(bucket.created),
    }
