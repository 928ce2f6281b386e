"""A fake of the Cloud Storage JSON API and the XML API's uploads in parts, for buckets without versioning."""

from __future__ import annotations

import gzip
import json
import re
import time
import uuid
from dataclasses import replace
from urllib.parse import parse_qs

from batchmap.testing.gcs import kinds, resources
from batchmap.testing.gcs.batches import answer_batch
from batchmap.testing.gcs.bucket import (
    Bucket,
    Checksums,
    Details,
    StoredObject,
)
from batchmap.testing.gcs.contents import Contents, patched
from batchmap.testing.gcs.glob import compile_glob
from batchmap.testing.gcs.multipart import MultipartUpload, xml_error, xml_reply
from batchmap.testing.gcs.parameters import (
    check_is_free,
    check_preconditions,
    page_token,
    read_page_token,
    requested_span,
    selected_fields,
    upload_name,
    writable,
)
from batchmap.testing.gcs.uploads import ResumableUpload, split_multipart
from batchmap.testing.http import JSON_CONTENT_TYPE, ApiError, Json, Request, Response, Route

MAX_PAGE_SIZE = 1000

_ERROR_REASONS = {
    400: "invalid",
    401: "required",
    403: "forbidden",
    404: "notFound",
    409: "conflict",
    412: "conditionNotMet",
    416: "requestedRangeNotSatisfiable",
    429: "rateLimitExceeded",
}
_XML_OBJECT = re.compile("/(?!batch/|storage/|upload/|download/)([^/]+)/(.+)")
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class FakeGcs(Contents):
    """Cloud Storage on a loopback port. The Python methods bypass faults and `deny()`.

    Operations, for `fail()`, `count()` and `on_request`: list, get, download, upload, copy, move, patch,
    delete, get_bucket, get_layout, delete_folder and test_permissions. An upload in parts has start_parts,
    upload_part, join_parts and discard_parts. Notification configurations have list_notifications,
    add_notification and delete_notification. A batch is one `batch`, and each call in it is also its own
    operation.
    """

    def __init__(self, *, port: int = 0, page_size: int = MAX_PAGE_SIZE, short_pages: bool = False) -> None:
        super().__init__(port=port)
        self.page_size = page_size
        # Mix empty and part-filled pages into every listing, as the service is allowed to.
        self.short_pages = short_pages
        # The most that one request of a rewrite copies. Between locations, the service needs several.
        self.rewrite_bytes: int | None = None
        self._denied: set[str] = set()
        self._uploads: dict[str, ResumableUpload] = {}
        # Uploads in parts that were neither joined nor discarded, by id.
        self.unfinished_uploads: dict[str, MultipartUpload] = {}

    @property
    def env(self) -> dict[str, str]:
        return {"STORAGE_EMULATOR_HOST": self.endpoint, "NO_GCE_CHECK": "true"}

    def deny(self, bucket: str) -> None:
        """Answer requests for this bucket with 403 until `allow()`."""
        self._denied.add(bucket)

    def allow(self, bucket: str) -> None:
        self._denied.discard(bucket)

    def _routes(self) -> list[Route]:
        bucket = "/storage/v1/b/([^/]+)"
        return [
            Route("list", "GET", f"{bucket}/o/?", self._list),
            Route("get", "GET", f"{bucket}/o/(.+)", self._get),
            Route("download", "GET", f"/download{bucket}/o/(.+)", self._download),
            Route("upload", "POST", f"/upload{bucket}/o", self._upload),
            Route("upload", "PUT", f"/upload{bucket}/o", self._upload),
            Route("patch", "PATCH", f"{bucket}/o/(.+)", self._patch),
            Route("delete", "DELETE", f"{bucket}/o/(.+)", self._delete),
            Route("get_bucket", "GET", f"{bucket}/?", self._get_bucket),
            Route("get_layout", "GET", f"{bucket}/storageLayout", self._get_layout),
            Route("delete_folder", "DELETE", f"{bucket}/folders/([^/]+)", self._delete_folder),
            Route("test_permissions", "GET", f"{bucket}/iam/testPermissions", self._test_permissions),
            Route("list_notifications", "GET", f"{bucket}/notificationConfigs", self._list_notifications),
            Route("add_notification", "POST", f"{bucket}/notificationConfigs", self._add_notification),
            Route(
                "delete_notification", "DELETE", f"{bucket}/notificationConfigs/(.+)", self._stop_notifying
            ),
            Route("batch", "POST", "/batch/storage/v1", self._batch),
            Route("copy", "POST", f"{bucket}/o/([^/]+)/rewriteTo/b/([^/]+)/o/(.+)", self._rewrite),
            Route("move", "POST", f"{bucket}/o/([^/]+)/moveTo/o/(.+)", self._move),
            Route("start_parts", "POST uploads", _XML_OBJECT.pattern, self._start_parts),
            Route("upload_part", "PUT", _XML_OBJECT.pattern, self._upload_part),
            Route("join_parts", "POST", _XML_OBJECT.pattern, self._join_parts),
            Route("discard_parts", "DELETE", _XML_OBJECT.pattern, self._discard_parts),
        ]

    def _find_route(self, request: Request) -> tuple[Route | None, list[str]]:
        starts = (request.method, request.query_string) == ("POST", "uploads")
        return super()._find_route(replace(request, method="POST uploads") if starts else request)

    def _handle(self, route: Route, request: Request, arguments: list[str]) -> Response:
        try:
            if arguments and (bucket := self._buckets.get(arguments[0])):
                kinds.admit(bucket, route.operation, request)
        except ApiError as error:
            return self._error_response(error, request)
        return super()._handle(route, request, arguments)

    def _error_response(self, error: ApiError, request: Request) -> Response:
        return (
            xml_error(error) if _XML_OBJECT.match(request.path) else super()._error_response(error, request)
        )

    def _error_body(self, error: ApiError) -> Json:
        reason = error.reason or _ERROR_REASONS.get(error.status, "backendError")
        detail = {"message": error.message, "domain": "global", "reason": reason}
        return {"error": {"code": error.status, "message": error.message, "errors": [detail]}}

    def _existing_bucket(self, name: str) -> Bucket:
        if name not in self._buckets:
            raise ApiError(404, "The specified bucket does not exist.")
        return self._buckets[name]

    def _permitted_bucket(self, name: str, permission: str) -> Bucket:
        if name in self._denied or not self._may(permission, name):
            raise ApiError(
                403,
                f"Caller does not have {permission} access to the Google Cloud Storage bucket. "
                f"Permission '{permission}' denied on resource (or it may not exist).",
            )
        return self._existing_bucket(name)

    def _admit_write(self, bucket: Bucket, name: str) -> None:
        if stored := bucket.get(name):  # To replace an object is also to delete it.
            self._permitted_bucket(bucket.name, "storage.objects.delete")
            check_is_free(stored)

    def _requested_object(self, request: Request, bucket: str, name: str, permission: str) -> StoredObject:
        stored = self._permitted_bucket(bucket, permission).get(name)
        if stored is None or request.integer("generation") not in (None, stored.generation):
            raise ApiError(404, f"No such object: {bucket}/{name}")
        check_preconditions(request, stored)
        return stored

    def _object_response(self, request: Request, stored: StoredObject) -> Response:
        return Response.json(resources.object_renderer(self.endpoint, selected_fields(request))(stored))

    def _get_bucket(self, request: Request, name: str) -> Response:
        bucket = self._permitted_bucket(name, "storage.buckets.get")
        resource = resources.bucket_resource(self.endpoint, bucket)
        return Response.json(resources.project(resource, selected_fields(request)))

    def _get_layout(self, request: Request, bucket: str) -> Response:
        return Response.json(kinds.layout(self._permitted_bucket(bucket, "storage.objects.list")))

    def _delete_folder(self, request: Request, bucket: str, name: str) -> Response:
        return kinds.delete_folder(self._permitted_bucket(bucket, "storage.folders.delete"), name)

    def _test_permissions(self, request: Request, bucket: str) -> Response:
        self._existing_bucket(bucket)
        reply: Json = {"kind": "storage#testIamPermissionsResponse"}
        if bucket not in self._denied:
            asked = parse_qs(request.query_string).get("permissions", [])
            reply["permissions"] = [each for each in asked if self._may(each, bucket)]
        return Response.json(reply)

    def _list_notifications(self, request: Request, bucket: str) -> Response:
        notifications = self._notifications_of(self._permitted_bucket(bucket, "storage.buckets.get"))
        items = list(notifications.configurations.values())
        return Response.json({"kind": "storage#notifications", **({"items": items} if items else {})})

    def _add_notification(self, request: Request, bucket: str) -> Response:
        notifications = self._notifications_of(self._permitted_bucket(bucket, "storage.buckets.update"))
        return Response.json(notifications.add(request.json()))

    def _stop_notifying(self, request: Request, bucket: str, number: str) -> Response:
        notifications = self._notifications_of(self._permitted_bucket(bucket, "storage.buckets.update"))
        if notifications.configurations.pop(number, None) is None:
            raise ApiError(404, "The requested resource was not found.")
        return Response(204)

    def _list(self, request: Request, bucket_name: str) -> Response:
        bucket = self._permitted_bucket(bucket_name, "storage.objects.list")
        query = request.query
        selection = selected_fields(request)
        resources.check_fields(selection, ("kind", "nextPageToken", "prefixes", "items"))
        item_selection = selection.get("items", {})
        render = resources.object_renderer(self.endpoint, item_selection)
        if "matchGlob" in query and query.get("delimiter", "/") != "/":
            raise ApiError(400, "When matchGlob is set, delimiter must be omitted or '/'.")

        page_number, resume_at = read_page_token(query.get("pageToken"))
        limit = min(request.integer("maxResults") or MAX_PAGE_SIZE, self.page_size, MAX_PAGE_SIZE)
        if self.short_pages:
            limit = (0, 1, limit, 0, (limit + 1) // 2)[page_number % 5]
        page = bucket.page(
            prefix=query.get("prefix", ""),
            start=max(query.get("startOffset", ""), resume_at),
            end=query.get("endOffset"),
            limit=limit,
            delimiter=query.get("delimiter"),
            include_trailing_delimiter=query.get("includeTrailingDelimiter", "").lower() == "true",
            glob=compile_glob(query["matchGlob"]) if "matchGlob" in query else None,
        )

        envelope: Json = {"kind": "storage#objects"}
        if page.resume_at is not None:
            envelope["nextPageToken"] = page_token(page_number + 1, page.resume_at)
        if page.prefixes:
            envelope["prefixes"] = page.prefixes
        envelope = resources.project(envelope, selection)
        if not page.rows or not resources.selects(selection, "items"):
            return Response.json(envelope)

        # Splice in the cached items, copying them only once: encoding each page would dominate a benchmark.
        items = bucket.rendered(
            page.rows,
            f"{self.endpoint} {item_selection}",
            lambda stored: _compact_json(render(stored)).encode(),
        )
        items[0] = _compact_json(envelope | {"items": []}).removesuffix("]}").encode() + items[0]
        items[-1] += b"]}"
        return Response(200, b",".join(items), {"Content-Type": JSON_CONTENT_TYPE})

    def _get(self, request: Request, bucket: str, name: str) -> Response:
        if request.query.get("alt") == "media":
            return self._download(request, bucket, name)
        stored = self._requested_object(request, bucket, name, "storage.objects.get")
        return self._object_response(request, stored)

    def _download(self, request: Request, bucket: str, name: str) -> Response:
        stored = self._requested_object(request, bucket, name, "storage.objects.get")
        if stored.details.key_sha256:
            raise ApiError(
                400,
                "The target object is encrypted by a customer-supplied encryption key.",
                "resourceIsEncryptedWithCustomerEncryptionKey",
            )
        data = stored.data
        checksums = stored.details.checksums or Checksums.of(data)
        headers = {
            "Content-Type": resources.content_type(stored),
            "ETag": resources.etag(stored),
            "x-goog-generation": str(stored.generation),
            "x-goog-metageneration": str(stored.details.metageneration),
            "x-goog-hash": f"crc32c={checksums.crc32c},md5={checksums.md5}",
            "x-goog-storage-class": stored.details.storage_class,
            "x-goog-stored-content-encoding": "identity",
            "x-goog-stored-content-length": str(stored.size),
        }
        if stored.details.properties.get("contentEncoding") == "gzip":
            headers["x-goog-stored-content-encoding"] = "gzip"
            if "gzip" not in request.headers.get("Accept-Encoding", ""):
                return Response(200, gzip.decompress(data), headers)
            headers["Content-Encoding"] = "gzip"
        span = requested_span(request, stored.size)
        if span is None:
            return Response(200, data, headers)
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{stored.size}"
        return Response(206, data[span.start : span.stop], headers)

    def _patch(self, request: Request, bucket: str, name: str) -> Response:
        stored = self._requested_object(request, bucket, name, "storage.objects.update")
        return self._object_response(request, self._edit(stored, writable(request.json())))

    def _batch(self, request: Request) -> Response:
        return answer_batch(request, lambda call: self._answer(call, in_batch=True))

    def _delete(self, request: Request, bucket: str, name: str) -> Response:
        check_is_free(self._requested_object(request, bucket, name, "storage.objects.delete"))
        self._buckets[bucket].delete(name)
        return Response(204)

    def _upload(self, request: Request, bucket_name: str) -> Response:
        bucket = self._permitted_bucket(bucket_name, "storage.objects.create")
        if "upload_id" in request.query:
            return self._continue_resumable(request, bucket)
        match request.query.get("uploadType"):
            case "media":
                resource = {"contentType": request.headers.get("Content-Type")}
                return self._finish_upload(request, bucket, resource, request.body)
            case "multipart":
                return self._finish_upload(request, bucket, *split_multipart(request))
            case "resumable":
                return self._open_resumable(request, bucket)
        raise ApiError(400, "uploadType must be media, multipart or resumable.")

    def _open_resumable(self, request: Request, bucket: Bucket) -> Response:
        resource = {"contentType": request.headers.get("X-Upload-Content-Type")} | request.json()
        check_preconditions(request, bucket.get(upload_name(request, resource)))
        upload_id = uuid.uuid4().hex
        self._uploads[upload_id] = ResumableUpload(request, resource)
        location = f"{self.endpoint}{request.path}?uploadType=resumable&upload_id={upload_id}"
        return Response(headers={"Location": location})

    def _continue_resumable(self, request: Request, bucket: Bucket) -> Response:
        upload = self._uploads.get(request.query["upload_id"])
        if upload is None:
            raise ApiError(404, "No such upload.")
        if upload.outcome is None and upload.receive(request):
            data = bytes(upload.received)
            upload.outcome = self._finish_upload(upload.opening_request, bucket, upload.resource, data)
            upload.received.clear()
        return upload.outcome or upload.progress()

    def _rewrite(self, request: Request, bucket: str, name: str, to_bucket: str, to_name: str) -> Response:
        source = self._permitted_bucket(bucket, "storage.objects.get").get(name)
        if source is None or request.integer("sourceGeneration") not in (None, source.generation):
            raise ApiError(404, f"No such object: {bucket}/{name}")
        target = self._permitted_bucket(to_bucket, "storage.objects.create")
        check_preconditions(request, target.get(to_name))
        self._admit_write(target, to_name)
        copied = (request.integer("rewriteToken") or 0) + (self.rewrite_bytes or source.size)
        if copied < source.size:
            progress = {"totalBytesRewritten": str(copied), "objectSize": str(source.size)}
            return Response.json(
                {"kind": "storage#rewriteResponse", "done": False, "rewriteToken": str(copied), **progress}
            )
        properties = patched({}, writable(request.json())) or source.details.properties
        details = Details(source.details.data, source.details.checksums, properties)
        copy = StoredObject(to_bucket, to_name, next(self._generations), source.size, time.time(), details)
        target.put(copy)
        sizes = dict.fromkeys(("totalBytesRewritten", "objectSize"), str(copy.size))
        resource = resources.object_renderer(self.endpoint, {})(copy)
        return Response.json({"kind": "storage#rewriteResponse", "done": True, "resource": resource, **sizes})

    def _move(self, request: Request, bucket_name: str, name: str, to_name: str) -> Response:
        for verb in ("get", "delete", "create"):
            bucket = self._permitted_bucket(bucket_name, f"storage.objects.{verb}")
        if name == to_name:
            raise ApiError(400, "The source and destination must have different object names.")
        if (source := bucket.get(name)) is None:
            raise ApiError(404, f"No such object: {bucket_name}/{name}")
        check_preconditions(request, source, "Source")
        check_preconditions(request, bucket.get(to_name))
        check_is_free(source)
        self._admit_write(bucket, to_name)
        bucket.delete(name)
        details = replace(source.details, metageneration=1, updated=None)
        moved = source._replace(
            name=to_name, generation=next(self._generations), created=time.time(), details=details
        )
        bucket.put(moved)
        return self._object_response(request, moved)

    def _start_parts(self, request: Request, bucket: str, name: str) -> Response:
        self._permitted_bucket(bucket, "storage.multipartUploads.create")
        self.unfinished_uploads[upload_id := uuid.uuid4().hex] = MultipartUpload(request)
        return xml_reply("InitiateMultipartUploadResult", Bucket=bucket, Key=name, UploadId=upload_id)

    def _unfinished_upload(self, request: Request, bucket: str, verb: str = "create") -> MultipartUpload:
        self._permitted_bucket(bucket, f"storage.multipartUploads.{verb}")
        upload = self.unfinished_uploads.get(request.query.get("uploadId", ""))
        if upload is None or upload.opening_request.path != request.path:
            raise ApiError(404, "The requested upload was not found.", "NoSuchUpload")
        return upload

    def _upload_part(self, request: Request, bucket: str, name: str) -> Response:
        return self._unfinished_upload(request, bucket).receive(request)

    def _join_parts(self, request: Request, bucket: str, name: str) -> Response:
        upload = self._unfinished_upload(request, bucket)
        self._admit_write(self._buckets[bucket], name)
        properties = patched({}, upload.properties)
        stored = self._write(self._buckets[bucket], name, upload.assemble(request), properties, time.time())
        del self.unfinished_uploads[request.query["uploadId"]]
        return xml_reply(
            "CompleteMultipartUploadResult", Bucket=bucket, Key=name, ETag=resources.etag(stored)
        )

    def _discard_parts(self, request: Request, bucket: str, name: str) -> Response:
        self._unfinished_upload(request, bucket, "abort")
        del self.unfinished_uploads[request.query["uploadId"]]
        return Response(204)

    def _finish_upload(self, request: Request, bucket: Bucket, resource: Json, data: bytes) -> Response:
        name = upload_name(request, resource)
        check_preconditions(request, bucket.get(name))
        self._admit_write(bucket, name)
        for key, actual in zip(("crc32c", "md5Hash"), Checksums.of(data), strict=True):
            if resource.get(key) not in (None, actual):
                raise ApiError(400, f'Provided {key} "{resource[key]}" doesn\'t match calculated "{actual}".')
        properties = patched({}, writable(resource))
        return self._object_response(request, self._write(bucket, name, data, properties, time.time()))
