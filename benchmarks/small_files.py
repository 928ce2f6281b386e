"""A Python function over many small local files, beside DataChain and CocoIndex.

Each rival is a process of its own, which reads every new file and writes it in capitals to another folder.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Rival, faster, race, within

FILES, KNOWN, NEW, FOLDERS = 5_000, 50_000, 100, 50
FLOOR = "a bare loop that flushes each output and commits a row"
# The peers' requirements clash with Airflow's, so `benchmarks/run` gives them an environment of their own.
_PEERS_PYTHON = Path(__file__).parent.parent / ".venv-bench-peers/bin/python"
_PROGRAMS = {
    "batchmap": """
from batchmap import Files, InTask, Pipeline

def shout(item):
    item.out.write_bytes(item.path.read_bytes().upper())

runner = InTask(shout, output="out/{name}")
limits = {"files_per_job": 1000, "max_jobs_limit": 50, "start_from": "all"}
assert Pipeline("shout", source=Files("../in/**"), runner=runner, ledger="sqlite:///ledger.db", **limits).run().ok
""",
    "DataChain": """
import datachain
from pathlib import Path

def shout(file: datachain.File) -> int:
    return Path("out", file.name).write_bytes(file.read_bytes().upper())

files = datachain.read_storage(Path("../in").resolve().as_uri() + "/", update=True, delta=True)
files.map(size=shout).save("shout")
""",
    "CocoIndex": """
import cocoindex
from cocoindex.connectors import localfs
from pathlib import Path

@cocoindex.fn(memo=True)
async def shout(file):
    localfs.declare_file(Path("out", file.file_path.path.name), (await file.read()).upper())

@cocoindex.fn
async def main():
    await cocoindex.mount_each(shout, localfs.walk_dir(Path("../in"), recursive=True).items())

cocoindex.App(cocoindex.AppConfig(name="shout"), main).update_blocking()
""",
    FLOOR: """
import os, sqlite3
from pathlib import Path

ledger = sqlite3.connect("ledger.db", isolation_level=None)
ledger.executescript("PRAGMA journal_mode=WAL; CREATE TABLE done (key TEXT PRIMARY KEY)")
for path in Path("../in").glob("*/*"):
    with open("draft", "wb") as draft:
        draft.write(path.read_bytes().upper())
        draft.flush()
        os.fsync(draft.fileno())
    os.replace("draft", f"out/{path.name}")
    ledger.execute("INSERT INTO done VALUES (?)", [str(path)])
""",
}
_SETTINGS = {
    "DATACHAIN_NO_ANALYTICS": "1",
    "DATACHAIN_ROOT_DIR": ".",
    "COCOINDEX_DISABLE_USAGE_TRACKING": "1",
    "COCOINDEX_DB": "cocoindex.db",
}


def all_new(files: int = FILES, rounds: int = 5) -> Iterator[str]:
    with TemporaryDirectory() as name:
        root = Path(name)
        _create(root, range(files))
        times = race(
            {
                each: Rival(partial(_run, root, each), files, partial(_forget, root, each))
                for each in _PROGRAMS
            },
            rounds,
            warm=False,
        )
    work = f"`InTask` reads {files:,} small local files and writes an output for each"
    yield from _beside_the_peers(work, times, {"DataChain": 2, "CocoIndex": 2})
    yield within(work, times, FLOOR, 2)


def few_new(known: int = KNOWN, rounds: int = 3) -> Iterator[str]:
    """Every round has new files of its own."""
    rivals = [each for each in _PROGRAMS if each != FLOOR]
    with TemporaryDirectory() as name:
        root = Path(name)
        _create(root, range(known))
        for each in rivals:
            _forget(root, each)
            assert _run(root, each) == known
        starts = iter(range(known, sys.maxsize, NEW))

        def arrive(rival: str) -> None:
            shutil.rmtree(root / rival / "out")  # So the outputs show which files were done again.
            (root / rival / "out").mkdir()
            if rival == rivals[0]:
                _create(root, range(start := next(starts), start + NEW))

        times = race(
            {each: Rival(partial(_run, root, each), NEW, partial(arrive, each)) for each in rivals},
            rounds,
            warm=False,
        )
    work = f"`InTask` does {NEW} new among {known:,} small local files"
    yield from _beside_the_peers(work, times, {"DataChain": 3, "CocoIndex": None})


def _beside_the_peers(
    work: str, times: Mapping[str, float], targets: Mapping[str, int | None]
) -> Iterator[str]:
    return (faster(work, times, peer, target) for peer, target in targets.items())


def _create(root: Path, numbers: range) -> None:
    for folder in range(FOLDERS):
        (root / f"in/{folder:02}").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        (root / f"in/{number % FOLDERS:02}/{number:06}.txt").write_text(f"tea,{number}\n" * 100)


def _forget(root: Path, rival: str) -> None:
    shutil.rmtree(root / rival, ignore_errors=True)
    (root / rival / "out").mkdir(parents=True)
    (root / rival / "program.py").write_text(_PROGRAMS[rival])
    os.sync()  # Or the first flush would pay for what the others have written.


def _run(root: Path, rival: str) -> int:
    """Returns how many outputs there are."""
    python = sys.executable if rival in ("batchmap", FLOOR) else _PEERS_PYTHON
    done = subprocess.run(
        [python, "program.py"], cwd=root / rival, env=os.environ | _SETTINGS, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return sum(name.endswith(".txt") for name in os.listdir(root / rival / "out"))  # noqa: PTH208
