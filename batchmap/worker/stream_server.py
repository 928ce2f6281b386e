"""Serving one file over HTTP on the loopback address, to this user's programs alone."""

from __future__ import annotations

import os
import re
import secrets
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from batchmap.storage.place import download_path


class TcpServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, address: tuple[str, int], handler: type[socketserver.BaseRequestHandler]) -> None:
        self._connections: set[socket.socket] = set()
        super().__init__(address, handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def hang_up(self) -> None:
        """Kept-alive connections would otherwise go on being served after `server_close`."""
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


_HOST = "127.0.0.1"
# Small, or megabytes would be fetched for a reader that looks at a header and hangs up.
_SENT_AT_ONCE = 256 << 10
_RANGE = re.compile(r"bytes=(?:([0-9]{1,20})-([0-9]{0,20})|-([0-9]{1,20}))")


class Server(TcpServer):
    """A URL on a command line is shown to every user of the machine, so it must not be enough by itself.

    The client's user is checked for that reason. The URL's random part keeps out the other containers
    of a pod, which share the loopback address and often the user, but do not see the command line.
    """

    request_queue_size = 128

    def __init__(self, key: str, size: int, read: Callable[[int, int], memoryview]) -> None:
        super().__init__((_HOST, 0), _Connection)
        self.size = size
        self.read = read
        # No escapes: ffmpeg takes the %20d in "my%20dog.png" for the number in a series of images.
        name = re.sub(r"[^A-Za-z0-9._-]", "_", download_path(key, Path()).name)
        self.path = f"/{secrets.token_hex(16)}/{name}"
        self.url = f"http://{_HOST}:{self.server_address[1]}{self.path}"
        # Whether clients were let in, turned away, or both.
        self.admissions: set[bool] = set()
        self._closing = False
        _bypass_proxies()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        with suppress(OSError), socket.create_connection((_HOST, self.server_address[1]), timeout=1):
            self._thread.join()
        self.server_close()
        self.hang_up()

    def _accept(self) -> None:
        """`serve_forever` polls, which would delay the end of each item. `close` wakes this by connecting."""
        while not self._closing:
            self.handle_request()


class _Connection(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    _is_own_user = False

    def handle(self) -> None:
        with suppress(OSError):  # To seek, a client hangs up.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SENT_AT_ONCE)
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Stay out of the job's log."""

    def do_GET(self) -> None:
        if not secrets.compare_digest(urlsplit(self.path).path.encode(), self.server.path.encode()):
            return self.send_error(HTTPStatus.NOT_FOUND)
        self._is_own_user = self._is_own_user or is_own_user(
            self.client_address, self.connection.getsockname()
        )
        self.server.admissions.add(self._is_own_user)
        if not self._is_own_user:
            return self.send_error(HTTPStatus.FORBIDDEN)
        self._send(*_reply_to(self.headers.get("Range", ""), self.server.size))

    do_HEAD = do_GET

    def _send(self, status: HTTPStatus, span: range, headers: dict[str, str]) -> None:
        position, stop = span.start, span.start if self.command == "HEAD" else span.stop
        # A range that runs to the end says nothing of how much will be read.
        at_once = _SENT_AT_ONCE if stop == self.server.size else len(span)
        data = self._read(position, min(at_once, stop - position)) if position < stop else memoryview(b"")
        if data is None:
            return self.send_error(HTTPStatus.BAD_GATEWAY)
        self.send_response(status)
        common = {"Accept-Ranges": "bytes", "Content-Type": "application/octet-stream"}
        for name, value in (common | headers | {"Content-Length": str(len(span))}).items():
            self.send_header(name, value)
        self.end_headers()
        while data:
            self.wfile.write(data)
            position += len(data)
            data = self._read(position, min(at_once, stop - position)) if position < stop else None
        self.close_connection |= position < stop

    def _read(self, position: int, wanted: int) -> memoryview | None:
        with suppress(BaseException):  # The item's streams keep the cause, for its receipt.
            return self.server.read(position, wanted)
        return None


def _reply_to(header: str, size: int) -> tuple[HTTPStatus, range, dict[str, str]]:
    """For a Range header. HTTP lets a server ignore one, as is done for several ranges."""
    if not size or not (match := _RANGE.fullmatch(header)):
        return HTTPStatus.OK, range(size), {}
    first, last, suffix = match.groups()
    start = max(0, size - int(suffix)) if suffix else int(first)
    if not (span := range(start, min(size, int(last) + 1) if last else size)):
        return HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, span, {"Content-Range": f"bytes */{size}"}
    return HTTPStatus.PARTIAL_CONTENT, span, {"Content-Range": f"bytes {start}-{span.stop - 1}/{size}"}


def _bypass_proxies() -> None:
    """For this process and those that it starts. Programs differ in which spelling they read."""
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        return
    either = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    for name in ("no_proxy", "NO_PROXY"):
        hosts = os.environ.get(name) or either
        # curl and Python take * for every host only if it stands alone.
        is_covered = hosts == "*" or _HOST in hosts.split(",")
        os.environ[name] = hosts if is_covered else f"{hosts},{_HOST}".lstrip(",")


Address = tuple[str, int]

# A table that changes while it is read may leave a row out.
_TABLE_READS = 3
# Java connects to an IPv4 address from an IPv6 socket.
_TABLES = {"/proc/net/tcp": (socket.AF_INET, ""), "/proc/net/tcp6": (socket.AF_INET6, "::ffff:")}


def is_own_user(client: Address, server: Address) -> bool:
    """Root counts too, since it can read all that we can. A client that has hung up is nobody's."""
    owner_of = owner_in_tables if sys.platform == "linux" else owner_among_processes
    for _ in range(_TABLE_READS):
        if (owner := owner_of(client, server)) is not None:
            return owner in (os.geteuid(), 0)
    return False


def owner_in_tables(client: Address, server: Address) -> int | None:
    for table, (family, prefix) in _TABLES.items():
        ends = [_as_listed(family, prefix + host, port) for host, port in (client, server)]
        with suppress(FileNotFoundError), Path(table).open() as rows:
            for row in map(str.split, rows):
                # A closed socket has no inode, and is listed as root's.
                if row[1:3] == ends and row[9] != "0":
                    return int(row[7])
    return None


def owner_among_processes(client: Address, server: Address) -> int | None:
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            connections = getattr(process, "net_connections", None) or process.connections  # before psutil 6
            for each in connections("tcp"):
                ends = [(end[0].removeprefix("::ffff:"), end[1]) for end in (each.laddr, each.raddr) if end]
                if ends == [client, server]:
                    return process.uids().effective
    return None


def _as_listed(family: int, host: str, port: int) -> str:
    words = memoryview(socket.inet_pton(family, host)).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
