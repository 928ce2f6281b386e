"""What every fake shares: a loopback HTTP server, a request log, fault injection and roles."""

from __future__ import annotations

import json
import re
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from email.message import Message
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, unquote

from batchmap.testing.roles import PERMISSIONS
from batchmap.worker.stream_server import TcpServer

Json = dict[str, Any]
JSON_CONTENT_TYPE = "application/json; charset=UTF-8"
ANY_OPERATION = "*"
_PACED_BYTES = 1 << 20
# Whose request is being answered. None is the project's owner, who may do anything.
_caller: ContextVar[str | None] = ContextVar("caller", default=None)


@contextmanager
def _called_by(account: str) -> Iterator[None]:
    token = _caller.set(account)
    try:
        yield
    finally:
        _caller.reset(token)


def rfc3339(seconds: float, precision: str = "microseconds") -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision).replace("+00:00", "Z")


class ApiError(Exception):
    """A refusal, sent in the service's own error format. `reason` replaces the status's usual one."""

    def __init__(self, status: int, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.reason = reason


@dataclass
class Request:
    method: str
    path: str
    query_string: str
    headers: Message
    body: bytes
    query: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        self.query = dict(parse_qsl(self.query_string))

    def integer(self, parameter: str) -> int | None:
        """A query parameter that must be a whole number, if it is given."""
        value = self.query.get(parameter)
        if value is not None and not value.isdecimal():
            raise ApiError(400, f"Invalid value for {parameter}: '{value}'.")
        return None if value is None else int(value)

    def json(self) -> Json:
        return parse_json_object(self.body)


def parse_json_object(text: bytes) -> Json:
    try:
        document = json.loads(text or b"{}")
    except ValueError as error:
        raise ApiError(400, f"Invalid JSON payload received. {error}") from None
    if not isinstance(document, dict):
        raise ApiError(400, "Invalid JSON payload received. Root element must be a message.")
    return document


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    cut_after: int | None = None

    @classmethod
    def json(cls, document: Json, status: int = 200) -> Response:
        return cls(status, json.dumps(document).encode(), {"Content-Type": JSON_CONTENT_TYPE})


class Route(NamedTuple):
    """The groups of `pattern` reach `handler` percent-decoded, after the request."""

    operation: str
    method: str
    pattern: str
    handler: Callable[..., Response]


class LoggedRequest(NamedTuple):
    method: str
    path: str
    time: float  # on the time.monotonic() clock
    operation: str


@dataclass(frozen=True)
class Fault:
    """What goes wrong with one request. Without `status` or `drop`, it is answered normally."""

    status: int | None = None
    drop: bool = False  # close the connection without replying
    after: bool = False  # do the work first, so that only the reply is lost
    delay: float = 0.0  # seconds to hold the reply back
    before_reply: Callable[[], object] | None = None  # called between the work and the reply
    cut_after: int | None = None  # hang up after this many bytes of the reply's body

    def __post_init__(self) -> None:
        if self.status is not None and self.drop:
            raise ValueError("A dropped connection carries no status: pass either status or drop.")


@dataclass
class _PlannedFault:
    operation: str
    fault: Fault
    remaining: int | None


class FakeService(ABC):
    """A service on 127.0.0.1. It serves inside a `with` block, or from `start()` until `close()`."""

    def __init__(self, *, port: int = 0) -> None:
        self.requests: list[LoggedRequest] = []
        self.latency = 0.0
        # Bytes a second on each connection, in either direction.
        self.bandwidth: float | None = None
        self.bytes_sent = 0  # in the bodies of replies
        # Called with each request's operation, holding no lock, so it may change the fake.
        self.on_request: Callable[[str], Fault | None] | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._planned_faults: list[_PlannedFault] = []
        self._route_table = [(re.compile(route.pattern), route) for route in self._routes()]
        self._port = port
        self._server: _Server | None = None
        # Clients send no token over plain HTTP, so each account is known by a port of its own.
        self._account_servers: dict[str, _Server] = {}
        self._grants: set[tuple[str, str, str]] = set()

    @abstractmethod
    def _routes(self) -> Sequence[Route]: ...

    @abstractmethod
    def _error_body(self, error: ApiError) -> Json: ...

    @property
    @abstractmethod
    def env(self) -> dict[str, str]:
        """Environment variables that point a client at this fake."""

    @property
    def endpoint(self) -> str:
        if not self._port:
            raise RuntimeError(f"{type(self).__name__} has no port yet: use it in a `with` block.")
        own = self._account_servers.get(_caller.get() or "")
        return f"http://127.0.0.1:{own.server_address[1] if own else self._port}"

    def env_of(self, account: str) -> dict[str, str]:
        """Like `env`, for a client that may do only what `grant()` has allowed this account."""
        with self._lock, _called_by(account):
            if account not in self._account_servers:
                self._account_servers[account] = self._serve(0, partial(self._answer_as, account))
            return self.env

    def grant(self, account: str, role: str, resource: str) -> None:
        """Give a role on a bucket, or on the full name of a project, job, topic or subscription."""
        if role not in PERMISSIONS:
            raise ValueError(f"The fakes do not know {role!r}; choose from {', '.join(PERMISSIONS)}.")
        with self._lock:
            self._grants.add((account, role, resource))

    def _may(self, permission: str, resource: str, account: str | None = None) -> bool:
        """For the caller, by default. A role on a resource also holds for what is within it."""
        account = account or _caller.get()
        return account is None or any(
            holder == account and permission in PERMISSIONS[role] and f"{resource}/".startswith(f"{on}/")
            for holder, role, on in self._grants
        )

    def _answer_as(self, account: str, request: Request) -> Response | None:
        with _called_by(account):
            return self._answer(request)

    def _serve(self, port: int, answer: Callable[[Request], Response | None]) -> _Server:
        server = _Server(port, answer, lambda: self.bandwidth)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def start(self) -> Self:
        if self._server is None:
            self._closed.clear()
            self._server = self._serve(self._port, self._answer)
            self._port = self._server.server_address[1]
        return self

    def close(self) -> None:
        self._closed.set()
        while self._account_servers:
            self._account_servers.popitem()[1].stop()
        if self._server is not None:
            self._server.stop()
            self._server = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def fail(
        self,
        operation: str,
        *,
        status: int | None = None,
        drop: bool = False,
        after: bool = False,
        delay: float = 0.0,
        times: int | None = 1,
    ) -> None:
        """Spoil the next `times` requests for `operation` ("*" for any), or all until `heal()` if None.

        The arguments are those of `Fault`; with none, the reply is a 503. Faults apply in the order given.
        """
        if operation != ANY_OPERATION:
            self._check_operation(operation)
        if status is None and not drop and not delay:
            status = 503
        fault = Fault(status=status, drop=drop, after=after, delay=delay)
        if times is None or times > 0:
            with self._lock:
                self._planned_faults.append(_PlannedFault(operation, fault, times))

    def heal(self) -> None:
        """Forget every fault planned with `fail()`."""
        with self._lock:
            self._planned_faults.clear()

    def count(self, operation: str) -> int:
        """How many logged requests were for `operation`, failed ones included."""
        self._check_operation(operation)
        return sum(request.operation == operation for request in self.requests)

    def _check_operation(self, operation: str) -> None:
        known = sorted({route.operation for _, route in self._route_table})
        if operation not in known:
            raise ValueError(f"Unknown operation {operation!r}; choose from {', '.join(known)}.")

    def _answer(self, request: Request, *, in_batch: bool = False) -> Response | None:
        """The reply to a request, or None to hang up."""
        route, arguments = self._find_route(request)
        operation = route.operation if route else "unknown"
        self.requests.append(LoggedRequest(request.method, request.path, time.monotonic(), operation))
        if route is None:
            unknown = ApiError(404, f"No such method: {request.method} {request.path}")
            return self._error_response(unknown, request)

        hook = self.on_request
        fault = (hook(operation) if hook else None) or self._take_fault(operation) or Fault()
        response = None
        if fault.after or not (fault.drop or fault.status):
            response = self._handle(route, request, arguments)
        if fault.before_reply:
            fault.before_reply()
        if pause := (0 if in_batch else self.latency) + fault.delay:
            self._closed.wait(pause)
        if fault.status:
            return self._error_response(ApiError(fault.status, HTTPStatus(fault.status).phrase), request)
        if fault.drop or response is None:
            return None
        with self._lock:
            self.bytes_sent += len(response.body[: fault.cut_after])
        return replace(response, cut_after=fault.cut_after)

    def _find_route(self, request: Request) -> tuple[Route | None, list[str]]:
        for pattern, route in self._route_table:
            if route.method == request.method and (match := pattern.fullmatch(request.path)):
                return route, [unquote(group) for group in match.groups()]
        return None, []

    def _take_fault(self, operation: str) -> Fault | None:
        with self._lock:
            for position, planned in enumerate(self._planned_faults):
                if planned.operation in (operation, ANY_OPERATION):
                    if planned.remaining == 1:
                        del self._planned_faults[position]
                    elif planned.remaining is not None:
                        planned.remaining -= 1
                    return planned.fault
        return None

    def _handle(self, route: Route, request: Request, arguments: list[str]) -> Response:
        try:
            with self._lock:
                if self._closed.is_set():
                    raise ApiError(503, "The service is shutting down.")
                return route.handler(request, *arguments)
        except ApiError as error:
            return self._error_response(error, request)
        except Exception:
            # 501 because clients retry a 500, which would hide the fake's own bug behind a timeout.
            return self._error_response(ApiError(501, f"The fake failed:\n{traceback.format_exc()}"), request)

    def _error_response(self, error: ApiError, request: Request) -> Response:
        return Response.json(self._error_body(error), error.status)


class _Server(TcpServer):
    allow_reuse_address = True
    request_queue_size = 4096

    def __init__(
        self, port: int, answer: Callable[[Request], Response | None], bandwidth: Callable[[], float | None]
    ) -> None:
        super().__init__(("127.0.0.1", port), _Connection)
        self.answer = answer
        self.bandwidth = bandwidth

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        self.hang_up()


class _Connection(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # tests kill clients at any moment
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet: `FakeService.requests` is the log."""

    def _serve(self) -> None:
        path, _, query_string = self.path.partition("?")
        request = Request(self.command, path, query_string, self.headers, self._body())
        response = self.server.answer(request)
        if response is None:
            self.close_connection = True
            return
        self.send_response_only(response.status)
        for name, value in ({"Content-Length": str(len(response.body))} | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if response.body and self.command != "HEAD":
            body = memoryview(response.body)[: response.cut_after]
            for piece in self._paced(len(body)):
                self.wfile.write(body[piece.start : piece.stop])
        self.close_connection |= response.cut_after is not None

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._read_exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while True:
            size = int(self.rfile.readline().partition(b";")[0] or b"0", 16)
            chunks.append(self._read_exactly(size + len(b"\r\n"))[:size])
            if not size:
                return b"".join(chunks)

    def _paced(self, size: int) -> Iterator[range]:
        """The pieces of a body, each no sooner than the bandwidth allows."""
        if not (bandwidth := self.server.bandwidth()):
            yield range(size)
            return
        started = time.monotonic()
        for start in range(0, size, _PACED_BYTES):
            stop = min(start + _PACED_BYTES, size)
            time.sleep(max(started + stop / bandwidth - time.monotonic(), 0))
            yield range(start, stop)

    def _read_exactly(self, size: int) -> bytes:
        data = b"".join(self.rfile.read(len(piece)) for piece in self._paced(size))
        if len(data) < size:
            raise ConnectionAbortedError("The client hung up in the middle of its request.")
        return data
