"""Files on an SFTP server, to read from. All threads share one connection, which an event loop serves."""

from __future__ import annotations

import asyncio
import io
import os
import re
import threading
import time
import weakref
from base64 import b64decode
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote, urlsplit

from batchmap.errors import (
    BatchmapError,
    ConfigError,
    Denied,
    NotThere,
    Unavailable,
    Unreadable,
    missing_extra,
)
from batchmap.host import Host
from batchmap.model import LOGIN_PREFIX, Listed
from batchmap.storage import parse
from batchmap.storage.place import Info, Link, Purpose, Scan, Storage, VersionGone

try:
    import asyncssh
except ImportError:
    raise missing_extra("sftp", "An sftp:// source") from None

Answer = TypeVar("Answer")

_SECONDS_OF_SILENCE = 60
_SECONDS_BETWEEN_KEEPALIVES = 30
# Servers ban a client that keeps failing to log in, and each file of a batch would wait out a silent one.
_SECONDS_BETWEEN_FAILED_LOGINS = 60
_MISSING = (asyncssh.SFTPNoSuchFile, asyncssh.SFTPNoSuchPath)
_LOST = (asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection)


class SftpStorage(Storage):
    # Times have whole seconds, and a kernel's clock for files lags a little.
    time_step = 1.1

    def __init__(self, host: Host | None, conn_id: str | None, **_: object) -> None:
        self._host, self._conn_id = host or Host(), conn_id
        self._lock = threading.Lock()
        # Both by server, as an address spells it: user@host:port.
        self._open: dict[str, tuple[asyncssh.SSHClientConnection, asyncssh.SFTPClient]] = {}
        self._failed: dict[str, tuple[float, Exception]] = {}
        self._heard_at, self._patience = 0.0, float(_SECONDS_OF_SILENCE)

    @cached_property
    def login(self) -> Mapping[str, str]:
        return self._host.login(self._conn_id)

    @contextmanager
    def explained(self, purpose: Purpose, uri: str, verb: str) -> Iterator[None]:
        try:
            yield
        except _MISSING:
            raise NotThere(
                f"{uri} does not exist. Correct the pattern, whose path starts at the server's root."
            ) from None
        except asyncssh.PermissionDenied:
            raise ConfigError(
                f"The server of {uri} refused the login. Check {self._where('login', 'password', 'private_key')}."
            ) from None
        except (asyncssh.HostKeyNotVerifiable, asyncssh.KeyExchangeFailed) as error:
            raise ConfigError(
                f"The host key of {parse(uri).bucket} is unknown or has changed ({error.reason}). Get it with "
                f"ssh-keyscan, have the server's owner confirm it, and set {self._where('host_key')}."
            ) from None
        except TimeoutError:
            raise Unavailable(
                f"Cannot {verb} {uri}: the server did not answer for {self._patience:g} s. Check that it is up "
                f"and lets this machine in. If it is only slow, raise {self._where('conn_timeout')}."
            ) from None
        except (asyncssh.Error, OSError) as error:
            if isinstance(error, asyncssh.SFTPError) and not isinstance(error, _LOST):
                raise Denied(
                    f"Cannot {verb} {uri}: {error.reason}. Ask the server's owner to let this login read it."
                ) from None
            raise Unavailable(
                f"Cannot {verb} {uri}: the connection failed ({error}). A later run tries again. "
                "If this lasts, check the host, the port and any firewall."
            ) from None

    def stat(self, uri: str) -> Info | None:
        with suppress(*_MISSING):
            found = _entry(uri, self._ask(uri, lambda sftp: sftp.stat(_path(uri))))
            return Info(found.version, found.size) if isinstance(found, Listed) else None
        return None

    def get(self, key: str, version: str, size: int, path: Path) -> Path:
        with path.open("wb") as file:
            self._copy(key, version, file, 0, None)
        return path

    def read_range(self, key: str, version: str, start: int, stop: int) -> bytes:
        self._copy(key, version, data := io.BytesIO(), start, stop)
        return data.getvalue()

    def real_folder(self, folder: str) -> str:
        return _text(self._ask(folder, lambda sftp: sftp.realpath(_path(folder)))).rstrip("/") + "/"

    def scan(self, folder: str) -> Scan:
        files: dict[str, Listed] = {}

        async def follow(sftp: asyncssh.SFTPClient, uri: str, made: int) -> Link | None:
            try:
                target, real = _entry(uri, await sftp.stat(_path(uri))), await sftp.realpath(_path(uri))
            except _MISSING:
                return None
            except (asyncssh.SFTPPermissionDenied, asyncssh.SFTPFailure):
                return Link(uri, refusal="the link cannot be followed")
            self._heard_at = time.monotonic()
            if isinstance(target, Listed):
                files[uri] = target
                return Link(uri, made, _text(real))
            return Link(uri, made, _text(real).rstrip("/") + "/") if target else None

        async def entries(sftp: asyncssh.SFTPClient) -> Scan:
            found, links = [], {}
            # With the dot, a folder that can be read but not entered is refused. Without, it looks empty.
            async for each in sftp.scandir(_path(folder) + b"."):
                self._heard_at, name = time.monotonic(), _text(each.filename)
                if each.attrs.type == asyncssh.FILEXFER_TYPE_SYMLINK:
                    links[folder + name] = each.attrs.mtime or 0
                elif name not in (".", ".."):
                    found.append(_entry(folder + name, each.attrs))
            files.update({each.key: each for each in found if isinstance(each, Listed)})
            paths = [*files, *(each for each in found if isinstance(each, str))]
            followed = await asyncio.gather(*(follow(sftp, *link) for link in links.items()))
            return Scan(paths, list(filter(None, followed)), files)

        return self._ask(folder, entries)

    def _copy(self, key: str, version: str, target: BinaryIO, start: int, stop: int | None) -> None:
        """The server cannot be asked for a version, so that is checked before and after."""
        size = self.stat_version(key, version).size
        wanted = (size if stop is None else stop) - start

        async def copy(sftp: asyncssh.SFTPClient) -> int:
            received = 0
            async with sftp.open(_path(key), "rb") as file:
                async for offset, data in await file.read_parallel(wanted, start):
                    self._heard_at = time.monotonic()
                    target.seek(offset - start)
                    received += target.write(data)
            return received

        try:
            received = self._ask(key, copy)
        except _MISSING:
            raise VersionGone(key) from None
        except asyncssh.SFTPPermissionDenied:  # The file could be listed, so only it is closed to us.
            raise Unreadable(
                f"Cannot read {key}: permission denied. Have the server's owner allow it, then requeue it."
            ) from None
        self.stat_version(key, version)
        if received != wanted:
            raise Unreadable(f"Cannot read {key}: it is shorter than the server says. Upload it again.")

    def _ask(self, uri: str, request: Callable[[asyncssh.SFTPClient], Coroutine[Any, Any, Answer]]) -> Answer:
        server = parse(uri).bucket
        with self._lock:
            until, failure = self._failed.get(server, (0, None))
            if failure and time.monotonic() < until:
                raise failure.with_traceback(None)
            if server not in self._open or self._open[server][0].is_closed():
                try:
                    self._open[server] = self._wait_for(self._log_in(self._options(server)))
                except (asyncssh.Error, OSError, BatchmapError) as error:
                    self._failed[server] = time.monotonic() + _SECONDS_BETWEEN_FAILED_LOGINS, error
                    raise
            connection, sftp = self._open[server]
        try:
            return self._wait_for(request(sftp))
        except (TimeoutError, *_LOST):
            _loop(os.getpid()).call_soon_threadsafe(connection.abort)
            raise

    def _wait_for(self, work: Coroutine[Any, Any, Answer]) -> Answer:
        """Only silence times out. On a slow line a request may wait long behind the answers to others."""
        future, began = asyncio.run_coroutine_threadsafe(work, _loop(os.getpid())), time.monotonic()
        try:
            while not wait([future], timeout=0.5).done:
                if time.monotonic() - max(began, self._heard_at) > self._patience:
                    raise TimeoutError
            return future.result()
        finally:
            future.cancel()

    async def _log_in(
        self, options: dict[str, Any]
    ) -> tuple[asyncssh.SSHClientConnection, asyncssh.SFTPClient]:
        connection = await asyncssh.connect(**options)
        weakref.finalize(self, asyncio.get_running_loop().call_soon_threadsafe, connection.close)
        return connection, await connection.start_sftp_client()

    def _options(self, server: str) -> dict[str, Any]:
        """Arguments for `asyncssh.connect`. The login's fields are read as Airflow's SSH hook reads them."""
        if not re.fullmatch(r"([^:]*@)?[\w.-]+(:\d*)?", server):
            raise ConfigError("The pattern must start with sftp://host/, or sftp://user@host:port/.")
        address, given = urlsplit(f"//{server}"), self.login.get
        if given("host", "").lower() not in ("", address.hostname):
            raise ConfigError(
                f"The login is for {given('host')}, and the pattern names {address.hostname}. "
                f"Correct the pattern, or {self._where('host')}."
            )
        user, password = unquote(address.username or "") or given("login"), given("password", "").strip()
        if not (user and (password or given("private_key") or given("key_file"))):
            raise ConfigError(
                f"The login for {server} needs a user, and a password or a key. In Airflow, give Files() "
                f"a conn_id=. Set {self._where('login', 'password', 'private_key')}."
            )
        passphrase = given("private_key_passphrase") or password or None
        readers = {"private_key": asyncssh.import_private_key, "key_file": asyncssh.read_private_key}
        with self._reading("private key", *readers, "private_key_passphrase"):
            keys = [read(text, passphrase) for name, read in readers.items() if (text := given(name))]
        with self._reading("host key", "host_key"):
            # To the library, () is ~/.ssh/known_hosts and None is no check.
            unpinned = None if given("no_host_key_check", "").lower() == "true" else ()
            known: object = (_host_keys(text), [], []) if (text := given("host_key")) else unpinned
        with self._reading("port or timeout", "port", "conn_timeout"):
            port = address.port or urlsplit(f"//:{given('port', '')}").port or 22
            self._patience = float(given("conn_timeout", 0)) or _SECONDS_OF_SILENCE
        return {
            "host": address.hostname,
            "port": port,
            "username": user,
            "password": password or None,
            "client_keys": keys or None,
            "known_hosts": known,
            # Firewalls forget a connection that is idle while a handler works.
            "keepalive_interval": _SECONDS_BETWEEN_KEEPALIVES,
            # The library's own limits would otherwise cut a long conn_timeout short.
            "keepalive_count_max": 3 + int(self._patience / _SECONDS_BETWEEN_KEEPALIVES),
            "login_timeout": 2 * self._patience,
            **dict.fromkeys(("config", "agent_path", "gss_host", "x509_trusted_certs")),
        }

    @contextmanager
    def _reading(self, what: str, *fields: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            # The text of an OSError would show a key that was given in place of its path.
            cause = error.strerror if isinstance(error, OSError) else error
            raise ConfigError(f"Cannot use the SFTP {what}: {cause}. Check {self._where(*fields)}.") from None

    def _where(self, *fields: str) -> str:
        variables = ", ".join(LOGIN_PREFIX + each.upper() for each in fields)
        if not self._conn_id:
            return f"{variables} in this process's environment"
        return f"{', '.join(fields)} in the connection {self._conn_id!r} (outside Airflow, {variables})"


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since its thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="batchmap-sftp", daemon=True).start()
    return loop


def _host_keys(text: str) -> list[asyncssh.SSHKey]:
    """Airflow allows a key without its type. So that is read from the key: a 4-byte length, then the name."""
    blobs = {blob: b64decode(blob) for blob in re.findall(r"\bAAAA[\w+/=]{16,}", text)}
    if not blobs:
        raise ValueError("it is not a public key such as 'ssh-ed25519 AAAA…'")
    return [
        asyncssh.import_public_key(f"{raw[4 : 4 + raw[3]].decode()} {blob}") for blob, raw in blobs.items()
    ]


def _entry(uri: str, attrs: asyncssh.SFTPAttrs) -> Listed | str | None:
    """A file, a folder's address, or None for such as a pipe. A server need not tell a file's type."""
    if attrs.type == asyncssh.FILEXFER_TYPE_DIRECTORY:
        return f"{uri}/"
    if attrs.type not in (asyncssh.FILEXFER_TYPE_REGULAR, asyncssh.FILEXFER_TYPE_UNKNOWN):
        return None
    if attrs.size is None or attrs.mtime is None:
        raise Denied(f"The server does not tell the size and time of {uri}. Ask its owner to enable that.")
    return Listed(uri, f"{attrs.size}-{attrs.mtime}", attrs.size, datetime.fromtimestamp(attrs.mtime, UTC))


def _path(uri: str) -> bytes:
    return f"/{parse(uri).name}".encode(errors="surrogateescape")


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
