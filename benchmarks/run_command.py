"""`batchmap run --drain` with default options, beside GNU parallel and xargs. Each starts with no record."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Rival, faster, race, within

FILES = 2500
PARALLEL, XARGS = "`parallel -j5 --joblog --resume`", "`xargs -P5`"
_LINES = {
    "batchmap": f"{sys.executable} -m batchmap run bench '../in/*' --drain -- true {{path}}",
    PARALLEL: "find ../in -type f | parallel -j5 --joblog joblog --resume true {}",
    XARGS: "find ../in -type f | xargs -n1 -P5 true",
}


def measure() -> Iterator[str]:
    with TemporaryDirectory() as root:
        inputs, scratch = Path(root, "in"), Path(root, "scratch")
        inputs.mkdir()
        for number in range(FILES):
            (inputs / f"{number}.mp4").touch()
        env = os.environ | {"XDG_STATE_HOME": str(scratch), "PARALLEL_HOME": root}
        env.pop("BATCHMAP_LEDGER", None)

        def forget() -> None:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()

        def did_all(name: str) -> bool:
            done = subprocess.run(
                _LINES[name], shell=True, cwd=scratch, env=env, capture_output=True, check=True
            )
            if name == PARALLEL:
                return len((scratch / "joblog").read_text().splitlines()) == FILES + 1
            return name == XARGS or f"{FILES:,} done".encode() in done.stdout

        rivals = {name: Rival(lambda name=name: did_all(name), True, forget) for name in _LINES}
        times = race(rivals, warm=False)
    work = f"{FILES:,} no-op local files, `batchmap run --drain`"
    yield faster(work, times, PARALLEL, 2)
    yield within(work, times, XARGS, 2)
