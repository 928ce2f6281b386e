"""Uploads in parts, which only Cloud Storage's XML API has. It ignores their preconditions."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from batchmap.testing.gcs.bucket import Checksums
from batchmap.testing.http import ApiError, Json, Request, Response

_SMALLEST_PART = 5 << 20
_MOST_PARTS = 10_000
_CODES = {400: "InvalidArgument", 403: "AccessDenied", 404: "NoSuchBucket", 429: "TooManyRequests"}
_LABEL = "x-goog-meta-"


def xml_reply(root: str, status: int = 200, **fields: str) -> Response:
    namespace = ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"' if status == 200 else ""
    inner = "".join(f"<{name}>{escape(value)}</{name}>" for name, value in fields.items())
    return Response(
        status, f"<{root}{namespace}>{inner}</{root}>".encode(), {"Content-Type": "application/xml"}
    )


def xml_error(error: ApiError) -> Response:
    code = error.reason or _CODES.get(error.status, "InternalError")
    return xml_reply("Error", error.status, Code=code, Message=error.message, Details=error.message)


@dataclass
class MultipartUpload:
    opening_request: Request
    # By number, each with its ETag.
    parts: dict[int, tuple[str, bytes]] = field(default_factory=dict)

    @property
    def properties(self) -> Json:
        headers = {name.lower(): value for name, value in self.opening_request.headers.items()}
        labels = {
            name.removeprefix(_LABEL): value for name, value in headers.items() if name.startswith(_LABEL)
        }
        return {"contentType": headers.get("content-type"), "metadata": labels or None}

    def receive(self, request: Request) -> Response:
        number = request.integer("partNumber") or 0
        if not 1 <= number <= _MOST_PARTS:
            raise ApiError(400, f"The part number must be from 1 to {_MOST_PARTS}.")
        checksums = Checksums.of(request.body)
        hashes = [f"crc32c={checksums.crc32c}", f"md5={checksums.md5}"]
        if any(given not in hashes for given in request.headers.get_all("x-goog-hash", [])):
            raise ApiError(400, "The checksum you specified did not match what we received.", "BadDigest")
        etag = f'"{base64.b64decode(checksums.md5).hex()}"'
        self.parts[number] = etag, request.body
        return Response(headers={"ETag": etag, "x-goog-hash": ",".join(hashes)})

    def assemble(self, request: Request) -> bytes:
        named = [
            (int(part.findtext("PartNumber", "0")), part.findtext("ETag"))
            for part in ElementTree.fromstring(request.body)
        ]
        if any(number not in self.parts or self.parts[number][0] != etag for number, etag in named):
            raise ApiError(400, "One or more of the specified parts could not be found.", "InvalidPart")
        if named != sorted(set(named)):
            raise ApiError(400, "The list of parts was not in ascending order.", "InvalidPartOrder")
        contents = [self.parts[number][1] for number, _ in named]
        if any(len(content) < _SMALLEST_PART for content in contents[:-1]):
            raise ApiError(400, "A part is smaller than the minimum allowed size.", "EntityTooSmall")
        return b"".join(contents)
