"""One whole run of each feature through each interface that has it, at a usual size and ten times that."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchmap import Files, InTask, Ledger, Local, Pipeline
from batchmap.testing import AirflowHome
from benchmarks.sftp import logged_in
from benchmarks.timing import Rival, race, row, seconds
from tests.support.sshd import Sshd

JOBS = 5
SIZES = (300, 3000)
_PIPELINE = """
from batchmap import Files, InOperator, InTask, Local, Pipeline, Results
from batchmap.worker import Skip

def skip_if_empty(item):
    if not item.size:
        raise Skip("empty")

inbox, staging = "{inbox}", "{root}/work/staging"
pipeline = Pipeline(
    "p", source={source}, runner={runner}, ledger="{url}", files_per_job={per_job}, start_from="all",
    release="v2",
)
"""
_DAG = """
import sys
from airflow.providers.common.compat.sdk import DAG, task
from batchmap import tasks

with DAG("bench", schedule=None):
    {tasks}
"""
_HAND_OUT = """\
from airflow.providers.standard.operators.bash import BashOperator
    envs = tasks.hand_out(pipeline)(tasks.discover(pipeline)()).map(lambda batch: batch.env)
    command = f"{sys.executable} -m batchmap exec -- true {{path}}"
    work = BashOperator.partial(task_id="work", bash_command=command, append_env=True)
    work.expand(env=envs) >> tasks.report(pipeline)()"""
_HAND_ON = "task(lambda done: len(list(done)), task_id='load')(tasks.process(pipeline) >> tasks.finished(pipeline)())"


@dataclass(frozen=True)
class Feature:
    name: str
    # A command for each file, or else a runner as it is written in a DAG.
    command: tuple[str, ...] = ()
    runner: str = ""
    output: str | None = None
    source: str = "Files(inbox)"
    tasks: str = "tasks.process(pipeline)"
    share_done: float = 1
    # For each file, so many wait from a pattern that has since been corrected.
    strays: int = 0
    # From an SFTP server 50 ms away, and with a tenth of the files.
    is_remote: bool = False


FEATURES = (
    Feature("A command that does nothing", ("true",)),
    Feature("A fifth of the files are bad", ("test", "-s", "{path}"), share_done=0.8),
    Feature("A corrected pattern, with 30 times as many files left outside", ("true",), strays=30),
    Feature(
        "An output and a result for each file, handed on",
        ("sh", "-c", 'echo 1 > "$0"; echo 1 > "$1"', "{out}", "{result}"),
        output="work/out/{relpath}",
        tasks=_HAND_ON,
    ),
    Feature("A command that is given `{url}`", ("true", "{url}")),
    Feature("`InTask` with a result, handed on", runner="InTask(lambda item: item.size)", tasks=_HAND_ON),
    Feature("A mapped `BashOperator`", runner="InOperator(staging=staging)", tasks=_HAND_OUT),
    Feature("`InTask` skips a fifth", runner="InTask(skip_if_empty)", share_done=0.8),
    Feature("`InTask` with `batch=32`", runner="InTask(lambda items: [i.size for i in items], batch=32)"),
    Feature(
        "`Results`, in batches", runner="InTask(lambda items: None, batch=True)", source="Results('first')"
    ),
    Feature("A command on SFTP files", ("true", "{path}"), is_remote=True),
)


def measure() -> Iterator[str]:
    with (
        TemporaryDirectory() as home,
        Sshd(Path(home, "sshd"), round_trip=0.05) as server,
        logged_in(server) as login,
        AirflowHome(preload=()) as airflow,
    ):
        for files, feature in product(SIZES, FEATURES):
            with TemporaryDirectory() as root:
                where, share = (server.url, 10) if feature.is_remote else ("", 1)
                trial = _Trial(feature, Path(root), f"{where}{root}/in", files // share)
                yield trial.timed(partial(airflow.run, env=login))


@dataclass
class _Trial:
    feature: Feature
    root: Path
    inbox: str
    files: int

    def __post_init__(self) -> None:
        self.work = self.root / "work"
        self.url = f"sqlite:///{self.work}/ledger.db"
        self.output = self.feature.output and f"{self.root}/{self.feature.output}"

    def timed(self, run_dag: Callable[[Path], object]) -> str:
        self._prepare()
        runs = self._interfaces(run_dag)
        done = round(self.files * self.feature.share_done)
        rivals = {name: Rival(self._counted(run), done, self._reset) for name, run in runs.items()}
        if self.feature is FEATURES[0]:
            bare = f"ls {self.root}/in | xargs -n 1 -P {JOBS} true"
            rivals["xargs"] = Rival(lambda: subprocess.call(bare, shell=True), 0)
        times = race(rivals, rounds=1, warm=self.feature is FEATURES[0] and self.files == SIZES[0])
        ours = ", ".join(f"{name}: {seconds(times[name])}" for name in runs)
        beside = f"xargs: {seconds(times['xargs'])}" if "xargs" in times else ""
        return row(f"{self.feature.name}, {self.files:,} files", ours, beside)

    def _prepare(self) -> None:
        for folder in ("in", "strays", "work"):
            (self.root / folder).mkdir()
        for number in range(self.files):
            (self.root / f"in/{number}.mp4").write_bytes(b"video" if number % 5 else b"")
            os.utime(self.root / f"in/{number}.mp4", (time.time() - 3600,) * 2)
        for number in range(self.files * self.feature.strays):
            (self.root / f"strays/{number}.mp4").touch()
        Pipeline("p", source=Files(self.root / "strays"), runner=Local(["true"]), ledger=self.url).discover()
        if "Results" in self.feature.source:
            first = {
                "source": Files(self.inbox),
                "runner": InTask(lambda item: item.size),
                "start_from": "all",
            }
            Pipeline("first", ledger=self.url, files_per_job=self.files, **first).run()
        self.work.rename(self.root / "start")

    def _reset(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        shutil.copytree(self.root / "start", self.work)

    def _interfaces(self, run_dag: Callable[[Path], object]) -> dict[str, Callable[[], object]]:
        feature, per_job = self.feature, self.files // JOBS
        runner = feature.runner or f"Local({list(feature.command)}, staging=staging, output={self.output!r})"
        code = _PIPELINE.format(
            root=self.root,
            inbox=self.inbox,
            source=feature.source,
            runner=runner,
            url=self.url,
            per_job=per_job,
        )
        (self.root / "dag.py").write_text(code + _DAG.format(tasks=feature.tasks))
        runs: dict[str, Callable[[], object]] = {}
        if feature.tasks is not _HAND_OUT:
            names: dict[str, Any] = {}
            exec(code, names)
            runs["Python"] = names["pipeline"].run
        if feature.command:
            options = ["--ledger", self.url, "--files-per-job", str(per_job), "--start-from", "all"]
            options += ["--output", self.output] if self.output else []
            line = [sys.executable, "-m", "batchmap", "run", "p", self.inbox, *options, "--"]
            runs["the command"] = lambda: subprocess.run([*line, *feature.command], capture_output=True)
        return runs | {"a DAG": lambda: run_dag(self.root / "dag.py")}

    def _counted(self, run: Callable[[], object]) -> Callable[[], int]:
        def work() -> int:
            run()
            with Ledger(self.url) as ledger:
                return ledger.counts("p")["done"]

        return work
