"""Reading and checking what a request to the fake Cloud Storage asks for."""

from __future__ import annotations

import base64
import re
import time

from batchmap.testing.gcs import resources
from batchmap.testing.gcs.bucket import (
    StoredObject,
)
from batchmap.testing.gcs.contents import is_valid_name
from batchmap.testing.http import ApiError, Json, Request


def upload_name(request: Request, resource: Json) -> str:
    name = str(request.query.get("name") or resource.get("name") or "")
    if not is_valid_name(name):
        raise ApiError(400, "The specified object name is not valid.")
    return name


def selected_fields(request: Request) -> resources.Selection:
    return resources.parse_fields(request.query.get("fields", ""))


def writable(resource: Json) -> Json:
    return {key: value for key, value in resource.items() if key in resources.WRITABLE_PROPERTIES}


def check_preconditions(request: Request, stored: StoredObject | None, whose: str = "") -> None:
    actual = {
        "Generation": stored.generation if stored else 0,
        "Metageneration": stored.details.metageneration if stored else 0,
    }
    for subject, value in actual.items():
        if request.integer(f"if{whose}{subject}Match") not in (None, value):
            raise ApiError(412, "At least one of the pre-conditions you specified did not hold.")


def check_is_free(stored: StoredObject) -> None:
    """Before it is replaced, moved or deleted. A hold's refusal has the same reason as a missing permission."""
    start, end = f"Object '{stored.bucket}/{stored.name}' is", "cannot be deleted or overwritten"
    if any(map(stored.details.properties.get, ("temporaryHold", "eventBasedHold"))):
        raise ApiError(403, f"{start} under an active hold and {end} until the hold is removed.")
    if (stored.retained_until or 0) > time.time():
        raise ApiError(403, f"{start} subject to a retention policy and {end} yet.", "retentionPolicyNotMet")


def requested_span(request: Request, size: int) -> range | None:
    """The bytes that a Range header asks for. HTTP says to ignore a malformed one."""
    match = re.fullmatch(r"bytes=(?:(\d+)-(\d*)|-(\d+))", request.headers.get("Range", ""))
    if not match:
        return None
    first, last, suffix = match.groups()
    if suffix:
        span = range(max(0, size - int(suffix)), size)
    else:
        span = range(int(first), min(size, int(last) + 1) if last else size)
    if not span:
        raise ApiError(416, "The requested range cannot be satisfied.")
    return span


def page_token(page_number: int, resume_at: str) -> str:
    return base64.urlsafe_b64encode(f"{page_number}:{resume_at}".encode()).decode()


def read_page_token(token: str | None) -> tuple[int, str]:
    if token is None:
        return 0, ""
    try:
        page_number, resume_at = base64.urlsafe_b64decode(token).decode().split(":", 1)
        return int(page_number), resume_at
    except ValueError:
        raise ApiError(400, "Invalid page token.") from None
