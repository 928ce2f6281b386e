"""Objects in Cloud Storage."""

from __future__ import annotations

import hashlib
import logging
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from itertools import chain, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from google.api_core.exceptions import (
    BadRequest,
    Conflict,
    Forbidden,
    GoogleAPICallError,
    GoogleAPIError,
    NotFound,
    PreconditionFailed,
    RetryError,
    from_http_status,
)
from google.api_core.retry import Retry
from google.cloud.storage import Blob, Bucket, Client, transfer_manager
from google.cloud.storage.retry import DEFAULT_RETRY
from google.resumable_media import DataCorruption, InvalidResponse

from batchmap.chunks import chunks
from batchmap.clouds import commands, in_background
from batchmap.clouds.gcp import BILLING_ROLE, REQUEST_TIMEOUT, GoogleAccess, billing_project, explained
from batchmap.errors import ConfigError, Denied, Unreadable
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
from batchmap.storage.place import (
    OUTPUT_NOTES,
    Checksum,
    Chore,
    Info,
    Purpose,
    Retained,
    VersionGone,
    content_type,
    corrupt,
)

log = logging.getLogger(__name__)

# Every call of ours can be repeated safely, including those that older clients do not retry by default.
RETRY = DEFAULT_RETRY.with_delay(initial=0.25, maximum=8).with_timeout(REQUEST_TIMEOUT)
_READER, _WRITER = "roles/storage.objectViewer", "roles/storage.objectUser"
# timeCreated belongs to the generation; `updated` also moves on a metadata edit.
_FIELDS = "name,generation,size,timeCreated,storageClass"
# The class of all objects in a zonal bucket. Only these are listed while they are still being written.
_APPENDABLE = "RAPID"
# A rewrite that sets any metadata inherits none, so a copy is given these.
_KEPT = (
    "cache_control",
    "content_disposition",
    "content_encoding",
    "content_language",
    "content_type",
    "custom_time",
)
_DELETES_AT_ONCE = 16
# The most calls that the service takes in one batch request.
_BATCH = 100
_LONGEST_DOWNLOAD = 12 * 3600
# The client holds a chunk in memory, and its default is 100 MB.
_UPLOAD_CHUNK = 16 << 20
_SECONDS_TO_TIDY = 5
_LONGEST_DOWNLOADED_SLICE = 32 << 20
# Each is held in memory while it is sent.
_UPLOADED_SLICE = 8 << 20
_MOST_UPLOADED_SLICES = 10_000
_THREADS = {"worker_type": transfer_manager.THREAD, "max_workers": SLICES_AT_ONCE}


class GcsStorage(BucketStorage):
    name_field = "name"

    def __init__(
        self,
        google: GoogleAccess | None,
        endpoint: str | None = None,
        payer: str | bool | None = None,
        **_: object,
    ) -> None:
        self.google = google or GoogleAccess(billing_project=billing_project(payer))
        self.endpoint = endpoint

    @cached_property
    def client(self) -> Client:
        return self.google.storage_client(self.endpoint)

    def bucket(self, name: str) -> Bucket:
        return self.client.bucket(name, user_project=self.google.billing_project)

    def blob(self, uri: str, version: str | None = None) -> Blob:
        bucket, name = split(uri)
        return self.bucket(bucket).blob(name, generation=version and int(version))

    @property
    def _payer(self) -> dict[str, str]:
        """For a request that the client has no method for."""
        return {"userProject": self.google.billing_project} if self.google.billing_project else {}

    def _apart(self) -> GcsStorage:
        """With connections of its own, so that one file's slices do not use up those of the other files."""
        return GcsStorage(self.google, self.endpoint)

    def _loaded(self, uri: str, version: str | None = None) -> Blob:
        (blob := self.blob(uri, version)).reload(retry=RETRY)
        return blob

    @contextmanager
    def explained(self, purpose: Purpose, uri: str, verb: str) -> Iterator[None]:
        action, missing, bucket = words_for(purpose, uri, verb)
        role = f"{_READER if purpose == 'source' else _WRITER} on {bucket}"
        try:
            with explained(action, missing=missing, role=role, hints=self._hints(purpose)):
                yield
        except Denied:
            # A hold is refused just like a missing permission, but the object's metadata shows it.
            if purpose in ("output", "removal"):
                with suppress(GoogleAPIError, OSError, ValueError):
                    _refuse_retained(self._loaded(uri), purpose, uri)
            raise

    def _hints(self, purpose: Purpose) -> dict[int, str]:
        if purpose == "staging":
            return {
                400: "staging= cannot be in a Requester Pays bucket or a zonal one.",
                403: "staging= also cannot be in a bucket with a retention policy or default holds.",
            }
        if purpose == "source" and (project := self.google.billing_project):
            return {
                400: f"Check that requester_pays={project!r} names a project with billing.",
                403: f"To bill {project}, the account also needs {BILLING_ROLE} on that project.",
            }
        unpaid = "For a Requester Pays bucket, set requester_pays= in Files() to the project to bill."
        return {400: unpaid} if purpose == "source" else {}

    def fix_command(self, folder: str, *, is_missing: bool, writes: bool) -> str:
        bucket = f"gs://{split(folder)[0] or 'BUCKET'}"  # A template may name it.
        gcloud = ["gcloud", "storage", "buckets"]
        if is_missing:
            return shlex.join(
                [*gcloud, "create", bucket, "--location=REGION", "--uniform-bucket-level-access"]
            )
        binding = commands.binding(account := self.google.account(), _WRITER if writes else _READER)
        grant = shlex.join([*gcloud, "add-iam-policy-binding", bucket, *binding])
        if project := self.google.billing_project:
            # This grant comes first, because the bucket is often someone else's.
            may_bill = commands.grant_in_project(project, account, BILLING_ROLE)
            return f"{may_bill} && {grant} {shlex.quote(f'--billing-project={project}')}"
        return grant

    # Listing.

    def raw_pages(
        self, prefix: str, shallow: bool = False, after: str | None = None, until: str | None = None
    ) -> Iterator[list[RawEntry]]:
        bucket, name = split(prefix)

        def pages(fields: str, start: str | None) -> Iterator[list[RawEntry]]:
            listing = self.client.list_blobs(
                self.bucket(bucket),
                prefix=name,
                fields=f"nextPageToken,items({fields})",
                delimiter="/" if shallow else None,
                start_offset=start,
                end_offset=until and f"{until} ",  # It is exclusive, and `until` is not.
                retry=RETRY,
            )
            # As parsed JSON: building a Blob for each object takes seven times as long.
            return (page.raw_page.get("items", []) for page in listing.pages)

        for entries in pages(_FIELDS, after):
            if _any_appendable(entries):  # Other buckets are spared a second timestamp for each object.
                yield from pages(f"{_FIELDS},timeFinalized", entries[0]["name"])
                return
            yield entries

    def finished(self, entries: list[RawEntry]) -> list[RawEntry]:
        if not _any_appendable(entries):
            return entries
        return [each for each in entries if "timeFinalized" in each or not _any_appendable([each])]

    def versions(self, entries: list[RawEntry]) -> list[str]:
        # The first two lines only check what `describe` will parse.
        sum(map(int, map(dict.get, entries, repeat("size"), repeat(0))))
        all(map(datetime.fromisoformat, map(itemgetter("timeCreated"), entries)))
        return list(map(itemgetter("generation"), entries))

    def describe(self, key: str, entry: RawEntry) -> Listed:
        arrived = entry.get("timeFinalized") or entry["timeCreated"]
        # Google's emulator leaves out a size of 0.
        return Listed(key, entry["generation"], int(entry.get("size", 0)), datetime.fromisoformat(arrived))

    def raw_entry(self, key: str) -> RawEntry | None:
        """The object's entry as a listing gives it, from a read, which is billed at a twelfth of a listing."""
        return info.raw._properties if (info := self.stat(key)) else None

    def notifications(self, bucket: str) -> list[dict[str, Any]]:
        """As JSON, because the client's own objects refuse a topic whose project is given by its number."""
        reply = self.client._get_resource(
            f"/b/{bucket}/notificationConfigs", query_params=self._payer, retry=RETRY
        )
        return list(reply.get("items", []))

    # Reading.

    def stat(self, uri: str) -> Info | None:
        with suppress(NotFound):
            blob = self._loaded(uri)
            return Info(str(blob.generation), blob.size or 0, blob.metadata or {}, raw=blob)
        return None

    def has(self, key: str, version: str) -> bool:
        """With versioning, a generation that has been replaced can still be read."""
        with self.serving("source", key):
            return bool(self.blob(key, version).exists(retry=RETRY))

    def stat_version(self, key: str, version: str) -> Info:
        with _unless_gone(key):
            blob = self._loaded(key, version)
        if "customerEncryption" in blob._properties:  # The client has no property for this field.
            raise Unreadable(f"Cannot read {key}: {NEEDS_CUSTOMER_KEY}") from None
        can_check = blob.crc32c and "crc32c" in CHECKSUMS
        return Info(version, blob.size or 0, checksum=Checksum("crc32c", blob.crc32c) if can_check else None)

    def get(self, key: str, version: str, size: int, path: Path) -> Path:
        with _unless_gone(key):
            try:
                large = self._apart()._loaded(key, version) if size >= LARGE else None
                # The service may ignore a range of an object with gzip encoding.
                if large and large.content_encoding != "gzip":
                    _download_in_slices(large, path)
                else:
                    with path.open("wb") as file:
                        _download_in_one(self.blob(key, version), file)
            except DataCorruption:
                raise corrupt(key) from None
            except BadRequest:
                # A download's error carries no reason code, but the metadata shows a customer's key.
                self.stat_version(key, version)
                raise
        return path

    def read_range(self, key: str, version: str, start: int, stop: int) -> bytes:
        with _unless_gone(key):
            # Raw, or gzip encoding would be undone. The client resumes a body that breaks off.
            return bytes(
                self.blob(key, version).download_as_bytes(
                    start=start, end=stop - 1, raw_download=True, checksum=None, retry=RETRY
                )
            )

    def get_bytes(self, uri: str) -> bytes | None:
        with suppress(NotFound):
            return bytes(self.blob(uri).download_as_bytes(retry=RETRY))
        return None

    # Writing.

    def put_bytes(self, uri: str, data: bytes, *, replace: bool) -> None:
        try:
            self.blob(uri).upload_from_string(data, if_generation_match=None if replace else 0, retry=RETRY)
        except PreconditionFailed:
            # We set no condition, so it is a policy's, such as one that demands an encryption key.
            if replace:
                raise
        except BadRequest:
            self._refuse_zonal(split(uri)[0])
            raise

    def _refuse_zonal(self, bucket: str) -> None:
        """It asks for the storage layout, since roles on objects allow that but not reading the bucket."""
        with suppress(GoogleAPICallError):
            layout = self.client._get_resource(f"/b/{bucket}/storageLayout", retry=RETRY)
            if layout.get("locationType") == "zone":
                raise ConfigError(
                    f"gs://{bucket} is a zonal bucket, which takes no ordinary uploads. "
                    "Set staging= to a folder in a regional bucket."
                ) from None

    def put(self, uri: str, file: Path, labels: Mapping[str, str], root: str, *, replace: bool) -> bool:
        blob, generation, crc32c = self.blob(uri), None if replace else 0, Checksum("crc32c").of_file(file)
        blob.metadata, blob.content_type, blob.crc32c = dict(labels), content_type(uri), crc32c
        with suppress(PreconditionFailed):
            if file.stat().st_size >= LARGE:
                with self._draft(root, f"{uri}{sorted(labels.items())}") as draft:
                    if draft:
                        return self._put_through(draft, file, blob, generation)
            # Given a checksum beforehand, the service checks it before the object appears.
            blob.chunk_size = _UPLOAD_CHUNK
            blob.upload_from_filename(str(file), if_generation_match=generation, checksum=None, retry=RETRY)
            return True
        return False

    @contextmanager
    def _draft(self, root: str, writer: str) -> Iterator[Blob | None]:
        """An upload in parts takes no precondition, so it goes to a hidden name, which the next try reuses.

        None where the bucket would retain the draft. An empty one shows that, which costs nothing to keep.
        """
        uri = f"{root}{OUTPUT_NOTES}/drafts/{hashlib.sha256(writer.encode()).hexdigest()[:32]}"
        try:
            (empty := self.blob(uri)).upload_from_string(b"", retry=RETRY)
        except Forbidden:  # An earlier try's is retained, or the plain upload will be refused too.
            empty = None
        if empty is None or _retention_of(empty):
            yield None
            return
        try:
            yield self._apart().blob(uri)
        finally:
            try:
                with suppress(NotFound):
                    self.blob(uri).delete(retry=RETRY.with_timeout(_SECONDS_TO_TIDY))
            except (GoogleAPIError, OSError) as error:
                log.warning("The draft %s is left behind, and can be deleted: %s", uri, error)

    def _put_through(self, draft: Blob, file: Path, blob: Blob, generation: int | None) -> bool:
        """Moved and not copied, since soft delete would keep a deleted draft, and bill it, for a week."""
        draft.metadata, draft.content_type = blob.metadata, blob.content_type
        # If the last reply was lost, the upload is no longer known, but the draft is there.
        with suppress(NotFound):
            _upload_in_slices(file, draft)
        draft.reload(retry=RETRY)
        if draft.crc32c != blob.crc32c:
            raise ConnectionError("what arrived does not match the file's checksum.")
        query = {"ifSourceGenerationMatch": draft.generation, "ifGenerationMatch": generation}
        try:  # Older clients have no `move_blob`.
            self.client._post_resource(
                f"{draft.path}/moveTo/o/{quote(blob.name, safe='')}",
                None,
                query_params={name: value for name, value in query.items() if value is not None}
                | self._payer,
                retry=RETRY,
            )
        except NotFound:  # The reply to an earlier request may have been lost.
            found = blob.bucket.get_blob(blob.name, retry=RETRY)
            return bool(found) and (found.crc32c, found.metadata) == (draft.crc32c, draft.metadata)
        return True

    def copy(self, chore: Chore, original: Info, target: str, labels: dict[str, str]) -> bool:
        """Not objects.move, which works only within a bucket and takes no label."""
        _refuse_retained(original.raw, "removal", chore.key)
        copy, token = self.blob(target), None
        for name in _KEPT:
            if value := getattr(original.raw, name):
                setattr(copy, name, value)
        copy.metadata = labels
        try:  # One request, unless the location or storage class differs. The target appears with the last.
            while token := copy.rewrite(original.raw, token, if_generation_match=0, retry=RETRY)[0]:
                pass
        except (PreconditionFailed, NotFound) as error:
            if isinstance(error, NotFound) and self.original(chore):  # So the archive's bucket is missing.
                raise
            return False
        return True

    # Deleting.

    def remove(self, uri: str, root: str = "") -> None:
        with suppress(NotFound):
            self.blob(uri).delete(retry=RETRY)

    def remove_version(self, chore: Chore) -> bool:
        with self.serving("removal", chore.key):
            try:
                # A condition, not `generation=`, which would also destroy what versioning is meant to keep.
                self.blob(chore.key).delete(if_generation_match=int(chore.version), retry=RETRY)
            except PreconditionFailed:
                return False
            except NotFound:
                return chore.resumed
        return True

    def remove_all(self, folder: str, names: Sequence[str]) -> None:
        uris = [f"{folder}/{name}" for name in names]
        with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
            if len(uris) > _DELETES_AT_ONCE:
                uris = list(chain.from_iterable(pool.map(self._delete_batch, chunks(uris, _BATCH))))
            list(pool.map(self.remove, uris))

    def _delete_batch(self, uris: Sequence[str]) -> Sequence[str]:
        """Returns what may be left. The client retries no batch, so those go one by one."""
        blobs = list(map(self.blob, uris))
        with suppress(GoogleAPICallError, OSError, ValueError):
            with blobs[0].client.batch(raise_exception=False) as batch:
                for blob in blobs:
                    blob.delete()
            replies = zip(uris, batch._responses, strict=True)
            return [uri for uri, reply in replies if reply.status_code not in (200, 204, 404)]
        return uris

    def remove_folder(self, folder: str) -> None:
        """Only a bucket with a hierarchical namespace keeps it. To ask which kind it is would cost as much."""
        bucket, name = split(f"{folder}/")
        with self.serving("staging", folder, "delete"):
            try:
                self.client._delete_resource(f"/b/{bucket}/folders/{quote(name, safe='')}", retry=RETRY)
            except (Conflict, NotFound):  # Any other bucket answers 409, as does a folder that is not empty.
                pass
            except GoogleAPICallError as error:
                log.warning("The empty staging folder %s may be left behind: %s", folder, error)

    def check(self, folder: str, purpose: Purpose) -> None:
        needed = ["storage.objects.get", f"storage.objects.{'create' if purpose == 'archive' else 'delete'}"]
        with self.serving(purpose, folder):
            granted = self.bucket(split(folder)[0]).test_iam_permissions(needed, retry=RETRY)
            if lacking := set(needed) - set(granted):
                raise Forbidden(f"The caller lacks {', '.join(sorted(lacking))}.")


def _any_appendable(entries: list[RawEntry]) -> bool:
    return _APPENDABLE in map(dict.get, entries, repeat("storageClass"))


@contextmanager
def _unless_gone(key: str) -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise VersionGone(key) from None


def _retention_of(blob: Blob) -> str | None:
    """What keeps the object as it is, and for how long."""
    if blob.temporary_hold or blob.event_based_hold:
        return f"{'a temporary' if blob.temporary_hold else 'an event-based'} hold until that is released"
    until = blob.retention_expiration_time
    return (
        f"a retention policy until {until:%Y-%m-%d %H:%M} UTC"
        if until and until > datetime.now(UTC)
        else None
    )


def _refuse_retained(blob: Blob, purpose: Purpose, uri: str) -> None:
    if retention := _retention_of(blob):
        raise Retained(
            f"Cannot replace the output {uri}: it is under {retention}. Requeue this file after that, or give "
            "each version an output of its own with {idempotency_key}."
            if purpose == "output"
            else f"{uri} is under {retention}, and stays in place until then."
        ) from None


def _download_in_one(blob: Blob, file: BinaryIO) -> None:
    """A retry's timeout counts from the first request, so a download that makes progress gets a new one."""
    give_up_at = time.monotonic() + _LONGEST_DOWNLOAD
    while True:
        start = file.tell()
        try:
            # Raw, or an object stored with gzip encoding would arrive decompressed.
            blob.download_to_file(file, start=start or None, raw_download=True, retry=RETRY)
            return
        except RetryError:
            if file.tell() == start or time.monotonic() > give_up_at:
                raise


def _download_in_slices(blob: Blob, path: Path) -> None:
    """Of the blob's generation. Raises `DataCorruption` unless the slices add up to the object's CRC32C."""
    _Transfer().run(
        lambda retry: transfer_manager.download_chunks_concurrently(
            blob,
            str(path),
            chunk_size=min(blob.size // SLICES_AT_ONCE + 1, _LONGEST_DOWNLOADED_SLICE),
            download_kwargs={"raw_download": True, "retry": retry},
            crc32c_checksum=bool(blob.crc32c),
            **_THREADS,
        )
    )


def _upload_in_slices(file: Path, blob: Blob) -> None:
    """It replaces whatever is there. After a failure the client discards the slices, if it can."""
    size = max(_UPLOADED_SLICE, file.stat().st_size // _MOST_UPLOADED_SLICES + 1)
    try:
        _Transfer().run(
            lambda retry: transfer_manager.upload_chunks_concurrently(
                str(file), blob, chunk_size=size, retry=retry, **_THREADS
            )
        )
    except DataCorruption as error:
        raise ConnectionError(error) from None


class _Transfer(Retry):
    """The retry policy of one transfer, which is the only way to control the client's slices.

    Without it, the client tries every remaining slice after a failure or a signal, each for a whole timeout.
    """

    def __init__(self) -> None:
        super().__init__()
        self._failure: BaseException | None = None
        self._answered = 0

    def run(self, transfer: Callable[[Retry], None]) -> None:
        """In another thread, so that a signal need not wait for the slices under way."""

        def lead() -> None:
            self._leader = threading.current_thread()
            try:
                transfer(self)
            except BaseException as error:  # A failure to discard the slices would hide the cause.
                raise self._failure or error from None

        try:
            in_background(lead).result()
        except InvalidResponse as error:  # Unlike the client's other calls, this gives the raw reply.
            raise from_http_status(error.response.status_code, error.response.text) from None
        finally:
            self._failure = self._failure or CancelledError()

    def __call__(self, func: Callable[..., Any], on_error: object = None) -> Callable[..., Any]:
        return partial(self._send, func)

    def _send(self, request: Callable[[], object]) -> object:
        def unless_abandoned() -> object:
            # The leading thread goes on, since it must still discard the uploaded slices.
            if self._failure and threading.current_thread() is not self._leader:
                raise CancelledError
            return request()

        while True:
            answered = self._answered
            try:
                reply = RETRY(unless_abandoned)()
            except Exception as error:
                # A timeout counts from the first request, so a transfer that makes progress gets a new one.
                if isinstance(error, RetryError) and self._answered > answered:
                    continue
                self._failure = self._failure or error
                raise
            self._answered += 1
            return reply
