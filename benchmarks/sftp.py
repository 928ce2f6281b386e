"""Listing and downloading from OpenSSH, through a relay that makes a round trip take 50 ms."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import asyncssh

from batchmap import Files
from batchmap.host import Host
from benchmarks.timing import Rival, faster, race
from tests.support.sshd import Sshd

FILES, FOLDERS, SIZE = 10_000, 100, 50_000_000


def measure() -> Iterator[str]:
    with TemporaryDirectory() as name, Sshd(Path(name, "sshd"), round_trip=0.05) as server, logged_in(server):
        yield _listing(server, Path(name, "flat"), 1)
        yield _listing(server, Path(name, "spread"), FOLDERS)
        yield _download(server, Path(name))


@contextmanager
def logged_in(server: Sshd) -> Iterator[dict[str, str]]:
    login = {"LOGIN": server.user, "KEY_FILE": str(server.key_file), "HOST_KEY": server.host_key}
    with patch.dict(os.environ, env := {f"BATCHMAP_SOURCE_{field}": text for field, text in login.items()}):
        yield env


def _listing(server: Sshd, root: Path, folders: int) -> str:
    for number in range(FILES):
        (folder := root / str(number % folders)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.csv").touch()

    def ours() -> int:
        return sum(len(page.versions) for page in Files(f"{server.url}{root}/*/*.csv").pages(Host(), {}))

    async def theirs(sftp: asyncssh.SFTPClient) -> int:
        return len(await sftp.glob_sftpname(f"{root}/*/*.csv"))

    rivals = {"batchmap": Rival(ours, FILES), "asyncssh": Rival(lambda: _plainly(server, theirs), FILES)}
    where = f"{folders} folders" if folders > 1 else "one folder"
    return faster(f"List {FILES:,} SFTP files in {where}", race(rivals, 1, warm=False), "asyncssh", None)


def _download(server: Sshd, root: Path) -> str:
    (large := root / "large").write_bytes(os.urandom(SIZE))
    (scratch := root / "scratch").mkdir()
    key, version = f"{server.url}{large}", f"{SIZE}-{int(large.stat().st_mtime)}"

    def ours() -> int:
        return Files(key).storage(Host(), key).fetch(key, version, scratch).stat().st_size

    async def theirs(sftp: asyncssh.SFTPClient) -> int:
        await sftp.get(large, scratch / "plain")
        return (scratch / "plain").stat().st_size

    rivals = {"batchmap": Rival(ours, SIZE), "asyncssh": Rival(lambda: _plainly(server, theirs), SIZE)}
    return faster("Download 50 MB over SFTP", race(rivals, 3, warm=False), "asyncssh", None)


def _plainly(server: Sshd, work: Callable[[asyncssh.SFTPClient], Awaitable[int]]) -> int:
    """It logs in each time, as batchmap does."""
    options = {"username": server.user, "client_keys": [server.key_file]}
    options["known_hosts"] = ([asyncssh.import_public_key(server.host_key)], [], [])
    options |= dict.fromkeys(("config", "agent_path", "gss_host", "x509_trusted_certs"))

    async def session() -> int:
        async with asyncssh.connect("127.0.0.1", server.port, **options) as connection:
            return await work(await connection.start_sftp_client())

    return asyncio.run(session())
