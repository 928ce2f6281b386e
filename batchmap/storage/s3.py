"""Objects in S3. boto3 loads only when first used."""

from __future__ import annotations

import io
import random
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

from batchmap.chunks import chunks
from batchmap.clouds import commands
from batchmap.clouds.aws import AwsAccess, explained, ignoring
from batchmap.errors import ConfigError, Unavailable, Unreadable
from batchmap.model import Listed
from batchmap.storage.bucket import (
    CHECKSUMS,
    LARGE,
    NEEDS_CUSTOMER_KEY,
    SLICES_AT_ONCE,
    BucketStorage,
    RawEntry,
    split,
    words_for,
)
from batchmap.storage.place import Checksum, Chore, Info, Mover, Purpose, VersionGone, content_type, corrupt

_READ = ("s3:ListBucket", "s3:GetObject")
_WRITE = (*_READ, "s3:PutObject", "s3:DeleteObject")
_PERMISSIONS: dict[Purpose, tuple[str, ...]] = {
    "source": _READ,
    "staging": _WRITE,
    "output": _WRITE,
    "removal": (*_READ, "s3:DeleteObject"),
    "archive": (*_READ, "s3:PutObject"),
}
# The codes with which S3 refuses a download because of how that one object is stored.
_UNREADABLE = {
    "InvalidObjectState": "it is archived. Restore it, then requeue it.",
    "InvalidRequest": NEEDS_CUSTOMER_KEY,
    "KMS.NotFoundException": "the KMS key that encrypted it no longer exists. Upload it again.",
}
# A HEAD's refusal has no body, so its code is its status.
_NOT_THAT_VERSION = ("PreconditionFailed", "NoSuchKey", "404")
# We ask only for ranges within a version, so an object that a range does not fit is another version.
_NOT_THAT_RANGE = (*_NOT_THAT_VERSION, "412", "InvalidRange")
# A copy that sets any metadata inherits none, so it is given these.
_KEPT = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Expires",
    "WebsiteRedirectLocation",
)
_NO_ETAG = f'"{"0" * 32}"'
_ATTEMPTS = 5
_DELETES_AT_ONCE = 1000
_COPIED_PARTS_AT_ONCE = 4
_SLICE = 16 << 20
_CHUNK = 64 << 10


def version_of(entry: Mapping[str, Any]) -> str:
    """The ETag alone would miss the same bytes uploaded again. A read reports the time in whole seconds."""
    etag = entry["ETag"].strip('"')
    return f"{etag}@{int(entry['LastModified'].timestamp())}"


def etag_of(version: str) -> str:
    """In quotes, as a condition takes it."""
    return f'"{version.rpartition("@")[0]}"'


def address(uri: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), split(uri), strict=True))


class S3Storage(BucketStorage):
    name_field = "Key"

    def __init__(self, aws: AwsAccess | None, payer: str | bool | None = None, **_: object) -> None:
        self.aws = aws or AwsAccess(requester_pays=bool(payer))

    @cached_property
    def client(self) -> Any:
        return _sending_if_match(self.aws.client("s3"))

    @cached_property
    def _once(self) -> Any:
        """A client that repeats no request."""
        return _sending_if_match(self.aws.client("s3", retry=False))

    @cached_property
    def _creating(self) -> Any:
        """A client that replaces no object. boto3's managed transfers take no such condition."""
        client = self.aws.client("s3")
        for operation in ("PutObject", "CopyObject", "CompleteMultipartUpload"):
            client.meta.events.register(
                f"before-call.s3.{operation}",
                lambda params, **_: params["headers"].update({"If-None-Match": "*"}),
            )
        return client

    def mover(self) -> Mover:
        _ = self._once, self._creating  # Or each of tidying's threads would make its own.
        return super().mover()

    def explained(self, purpose: Purpose, uri: str, verb: str) -> AbstractContextManager[None]:
        (action, missing, bucket), (*most, last) = words_for(purpose, uri, verb), _PERMISSIONS[purpose]
        hint = (
            "A Requester Pays bucket also needs requester_pays=True in Files()."
            if purpose == "source"
            else ""
        )
        return explained(
            action, missing=missing, permission=f"{', '.join(most)} and {last} on {bucket}", if_denied=hint
        )

    def fix_command(self, folder: str, *, is_missing: bool, writes: bool) -> str:
        bucket = split(folder)[0] or "BUCKET"  # A template may name it.
        if is_missing:
            return shlex.join(["aws", "s3", "mb", f"s3://{bucket}"])
        name, actions = ("write", _WRITE) if writes else ("read", _READ)
        resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        return commands.allow_in_aws(f"batchmap-{name}-{bucket}", actions, resources)

    # Listing.

    def raw_pages(
        self, prefix: str, shallow: bool = False, after: str | None = None, until: str | None = None
    ) -> Iterator[list[RawEntry]]:
        """S3 takes no upper bound, so the reader stops once it is past `until`."""
        bucket, name = split(prefix)
        query = {"Bucket": bucket, "Prefix": name, "StartAfter": after, "Delimiter": "/" if shallow else None}
        paginator = self.client.get_paginator("list_objects_v2")
        for page in paginator.paginate(**{field: value for field, value in query.items() if value}):
            yield page.get("Contents", [])

    def versions(self, entries: list[RawEntry]) -> list[str]:
        sum(map(itemgetter("Size"), entries))  # Only a check that each has one.
        return list(map(version_of, entries))

    def describe(self, key: str, entry: RawEntry) -> Listed:
        return Listed(key, version_of(entry), entry["Size"], entry["LastModified"])

    def lists_by_folder(self, uri: str) -> bool:
        """A directory bucket."""
        return split(uri)[0].endswith("--x-s3")

    # Reading.

    def stat(self, uri: str) -> Info | None:
        with ignoring("404"):
            head = self.client.head_object(**address(uri))
            labels = {name.lower(): value for name, value in head["Metadata"].items()}
            return Info(version_of(head), head["ContentLength"], labels, raw=head)
        return None

    def current(self, key: str) -> Info | None:
        with self.serving("source", key):
            with ignoring("400"):
                return self.stat(key)
            # An object with a customer-supplied key refuses even a HEAD, but it is listed like any other.
            bucket, name = split(key)
            listed = self.client.list_objects_v2(Bucket=bucket, Prefix=name, MaxKeys=1).get("Contents", [])
            return next(
                (Info(version_of(each), each["Size"]) for each in listed if each["Key"] == name), None
            )

    def stat_version(self, key: str, version: str) -> Info:
        with _reading(key, *_NOT_THAT_RANGE):
            head = None
            with ignoring("400", "403"):
                head = self.client.head_object(**address(key), ChecksumMode="ENABLED")
            if head is None:  # Only a GET can tell the cause. If that works, just the checksum was refused.
                self._open(key, version, Range="bytes=0-0")["Body"].close()
                head = self.client.head_object(**address(key))
        if version_of(head) != version:
            raise VersionGone(key)
        return Info(version, head["ContentLength"], checksum=_checksum_in(head))

    def _open(self, key: str, version: str, **more: str) -> Any:
        reply = self.client.get_object(**address(key), IfMatch=etag_of(version), **more)
        if version_of(reply) != version:
            reply["Body"].close()
            raise VersionGone(key)
        return reply

    def get(self, key: str, version: str, size: int, path: Path) -> Path:
        from botocore.exceptions import HTTPClientError, IncompleteReadError
        from tenacity import Retrying, retry_if_exception_type, stop_after_attempt
        from urllib3.exceptions import SSLError

        # The client retries a request, but not a body that breaks off.
        broke_off = retry_if_exception_type((HTTPClientError, IncompleteReadError, SSLError))
        retrying = Retrying(retry=broke_off, stop=stop_after_attempt(_ATTEMPTS), reraise=True)
        with _reading(key, "NoSuchKey", "PreconditionFailed"):
            retrying(self._download, key, version, path)
        return path

    def _download(self, key: str, version: str, path: Path) -> None:
        """Even a large file starts with a plain GET, whose headers have the whole version and the checksum."""
        reply = self._open(key, version)
        with closing(reply["Body"]) as body, path.open("wb") as file:
            if reply["ContentLength"] < LARGE:
                return shutil.copyfileobj(body, file, 1 << 20)
            body.close()
            self._download_in_slices(key, reply["ETag"], file)
        # boto3 compares a checksum only with a reply that has the whole object.
        if (checksum := _checksum_in(reply)) and checksum.of_file(path) != checksum.stored:
            raise corrupt(key)

    def _download_in_slices(self, key: str, etag: str, file: BinaryIO) -> None:
        from s3transfer.exceptions import RetriesExceededError

        def notice_gone(parsed: Any, **_: object) -> None:
            if parsed.get("Error", {}).get("Code") in _NOT_THAT_RANGE:
                raise VersionGone(key)

        # The managed download takes no condition, and hides the code of one that it adds itself.
        client = self.aws.client("s3")
        client.meta.events.register(
            "before-parameter-build.s3", lambda params, **_: params.update(IfMatch=etag)
        )
        client.meta.events.register("after-call.s3", notice_gone)
        # Its queue holds what the disk has not yet taken, in pieces of 256 KB.
        with _transfers(
            client, multipart_chunksize=_SLICE, max_request_concurrency=SLICES_AT_ONCE, max_io_queue_size=64
        ) as manager:
            try:
                manager.download(*split(key), file).result()
            except RetriesExceededError as error:
                raise ConnectionError(error.last_exception) from None

    def read_range(self, key: str, version: str, start: int, stop: int) -> bytes:
        from botocore.exceptions import HTTPClientError, IncompleteReadError
        from urllib3.exceptions import SSLError

        received, fruitless = io.BytesIO(), 0
        with _reading(key, *_NOT_THAT_RANGE):
            while (before := received.tell()) < stop - start:
                reply = self._open(key, version, Range=f"bytes={start + before}-{stop - 1}")
                try:
                    with closing(reply["Body"]) as body:
                        received.writelines(body.iter_chunks(_CHUNK))
                    break
                # The client retries a request, but not a body that breaks off.
                except (HTTPClientError, IncompleteReadError, SSLError) as error:
                    fruitless = fruitless + 1 if received.tell() == before else 0
                    if fruitless == _ATTEMPTS:
                        raise ConnectionError(error) from None
        return received.getvalue()

    def get_bytes(self, uri: str) -> bytes | None:
        with ignoring("NoSuchKey"):
            return bytes(self.client.get_object(**address(uri))["Body"].read())
        return None

    # Writing.

    def put_bytes(self, uri: str, data: bytes, *, replace: bool) -> None:
        with ignoring("PreconditionFailed"):
            self.client.put_object(**address(uri), Body=data, **({} if replace else {"IfNoneMatch": "*"}))

    def put(self, uri: str, file: Path, labels: Mapping[str, str], root: str, *, replace: bool) -> bool:
        details = {"Metadata": dict(labels), "ContentType": content_type(uri), "ChecksumAlgorithm": "CRC32"}
        # Not `client.upload_file`, which hides the error's code and may bypass the client's events.
        with (
            ignoring("PreconditionFailed"),
            _transfers(self.client if replace else self._creating) as manager,
        ):
            manager.upload(str(file), *split(uri), details).result()
            return True
        return False

    def copy(self, chore: Chore, original: Info, target: str, labels: dict[str, str]) -> bool:
        details = {name: original.raw[name] for name in _KEPT if name in original.raw} | {
            "Metadata": labels,
            "MetadataDirective": "REPLACE",
            "CopySourceIfMatch": original.raw["ETag"],
        }
        with ignoring(*_NOT_THAT_VERSION):
            if original.size < LARGE:
                self._creating.copy_object(**address(target), CopySource=address(chore.key), **details)
            elif self.stat(target):  # Otherwise a taken name would show only after the last part.
                return False
            else:  # One request copies at most 5 GB.
                with _transfers(
                    self._creating,
                    multipart_threshold=LARGE,
                    multipart_chunksize=LARGE,
                    max_request_concurrency=_COPIED_PARTS_AT_ONCE,
                ) as manager:
                    manager.copy(address(chore.key), *split(target), details).result()
            return True
        return False

    def finish_copy(self, chore: Chore, target: str) -> None:
        """A copy in parts inherits no tags. They are always asked for, since a HEAD may hide that there are any."""
        if chore.size < LARGE or self.lists_by_folder(chore.key):  # A directory bucket has no tags.
            return
        with explained(
            f"move {chore.key} with its tags",
            missing="its copy in the archive has been deleted.",
            permission="s3:GetObjectTagging on its bucket and s3:PutObjectTagging on the move_to= bucket",
        ):
            tags = []
            with ignoring("NoSuchKey", "NotImplemented"):  # Some other services with S3's API have no tags.
                tags = self.client.get_object_tagging(**address(chore.key))["TagSet"]
            if tags and self.original(chore):
                self.client.put_object_tagging(**address(target), Tagging={"TagSet": tags})

    # Deleting.

    def remove(self, uri: str, root: str) -> None:
        self.client.delete_object(**address(uri))

    def remove_version(self, chore: Chore) -> bool:
        """The condition sees only the ETag, which the same bytes uploaded again would have too.

        So each request directly follows a check of the version, and the client repeats none by itself.
        """
        attempts = 0
        while self.has(chore.key, chore.version):
            attempts += 1
            try:
                with self.serving("removal", chore.key), ignoring(*_NOT_THAT_VERSION):
                    self._once.delete_object(**address(chore.key), IfMatch=etag_of(chore.version))
                    return True
                return False
            except Unavailable:
                if attempts == _ATTEMPTS:
                    raise
                time.sleep(random.uniform(0, 2 ** (attempts - 1)))
        with self.serving("removal", chore.key):
            return (chore.resumed or attempts > 0) and not chore.target and self.stat(chore.key) is None

    def remove_all(self, folder: str, names: Sequence[str]) -> None:
        bucket, prefix = split(f"{folder}/")
        for some in chunks(names, _DELETES_AT_ONCE):
            objects = [{"Key": prefix + name} for name in some]
            reply = self.client.delete_objects(Bucket=bucket, Delete={"Objects": objects, "Quiet": True})
            if errors := reply.get("Errors"):  # They come in a reply with status 200.
                raise ConfigError(
                    f"Cannot delete staging files in s3://{bucket}. Check that s3:DeleteObject is allowed. "
                    f"AWS said: {errors[0]['Code']}: {errors[0]['Message']}"
                )

    def check(self, folder: str, purpose: Purpose) -> None:
        """S3 checks the permission first. The condition then fails, so nothing changes."""
        unused = f"{folder.rstrip('/')}/batchmap-doctor-{secrets.token_hex(8)}"
        with self.serving(purpose, folder):
            request = self.client.put_object if purpose == "archive" else self.client.delete_object
            with ignoring(*_NOT_THAT_VERSION):
                request(**address(unused), IfMatch=_NO_ETAG)
            if purpose == "archive":
                self.stat(unused)


def _sending_if_match(client: Any) -> Any:
    """As a header: the boto3 that older Airflow pins has no `IfMatch` argument for these requests."""

    def take(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        context["batchmap_headers"] = {"If-Match": params.pop("IfMatch")} if "IfMatch" in params else {}

    def send(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        params["headers"].update(context["batchmap_headers"])

    for operation in ("DeleteObject", "PutObject"):
        client.meta.events.register(f"before-parameter-build.s3.{operation}", take)
        client.meta.events.register(f"before-call.s3.{operation}", send)
    return client


def _transfers(client: Any, **config: int) -> Any:
    from s3transfer.manager import TransferConfig, TransferManager

    return TransferManager(client, TransferConfig(**config))


def _checksum_in(reply: Mapping[str, Any]) -> Checksum | None:
    stored = {name: reply.get(f"Checksum{name.upper()}") for name in CHECKSUMS}
    # One that ends in "-3" is made of the checksums of three parts.
    whole = (Checksum(name, value) for name, value in stored.items() if value and "-" not in value)
    return None if reply.get("ChecksumType") == "COMPOSITE" else next(whole, None)


@contextmanager
def _reading(key: str, *gone: str) -> Iterator[None]:
    """Picks out the errors that this one object causes. `gone` are the codes for a version that has gone."""
    from botocore.exceptions import ClientError, FlexibleChecksumError

    try:
        yield
    except FlexibleChecksumError:
        raise corrupt(key) from None
    except ClientError as error:
        details = error.response.get("Error", {})
        if (code := details.get("Code")) in gone:
            raise VersionGone(key) from None
        if code not in _UNREADABLE:
            raise
        said = f"AWS said: {code}: {details.get('Message')}"
        raise Unreadable(f"Cannot read {key}: {_UNREADABLE[code]} {said}") from None
