"""Time the command line and the web page on a ledger of a million files.

    python -m benchmarks.inspection [--items N] [--database sqlite|postgresql]

Commands are timed as whole processes, start-up included. CPU is ours alone, without PostgreSQL's server.
"""

from __future__ import annotations

import html
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import click
from werkzeug.test import Client

from batchmap import Ledger
from batchmap.selection import Selection
from batchmap.web.app import local_app
from batchmap.web.charts import SPANS
from benchmarks.big_ledger import NAME, build, fail_everything, group_id, key_of, run_id
from deployment import Postgres

BATCHMAP = str(Path(sys.executable).with_name("batchmap"))
RELEASE = "v3"
LOOKING_SECONDS = 1
REQUEUE_SECONDS = 5
# A child's peak memory starts from its parent's, so a small parent stands in between.
_PEAK_OF_CHILD = """
import resource, subprocess, sys
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as child:
    lines = sum(1 for _ in child.stdout)
print(lines, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(child.returncode)
"""


def commands(size: int) -> dict[str, list[str]]:
    """A filter that matches nothing is the worst case: it reads every row."""
    filters = {
        "": [],
        "failed": ["--state", "failed"],
        "done": ["--state", "done"],
        "oldest page": ["--after", "60"],
        "glob, one folder": ["--match", "camera-07/*.mp4"],
        "glob, no match": ["--match", "*.{mov,MP4}"],
        "glob, wrong depth": ["--match", "gs://uploads/videos/*.mp4"],
        "glob, empty set": ["--match", "*[xyz].mp4"],
        "error, no match": ["--error", "disk full"],
        "until, no match": ["--until", "2001-01-01"],
        "one release": ["--release", RELEASE],
        "one run": ["--run", run_id(100)],
        "all filters, no match": ["--state", "done", "--match", "*.mp4", "--since", "60d", "--error", "x"],
    }
    return (
        {
            "status": ["status", NAME],
            "status, all pipelines": ["status"],
            "why, failed": ["why", NAME, key_of(50)],
            "why, last in the queue": ["why", NAME, key_of(size)],
            "why, by name alone": ["why", NAME, key_of(size // 2).rpartition("/")[2]],
            "why, unknown name": ["why", NAME, "nowhere.mp4"],
            "ls, by name alone": ["ls", NAME, key_of(size // 2).rpartition("/")[2]],
        }
        | failure_commands()
        | {f"ls {label}": ["ls", NAME, *options] for label, options in filters.items()}
    )


def failure_commands() -> dict[str, list[str]]:
    return {
        "failures": ["failures", NAME, "--json"],
        "ls, one group": ["ls", NAME, "--group", group_id(1)],
        "ls, retrying": ["ls", NAME, "--state", "retrying"],
        "requeue preview, one group": ["requeue", NAME, "--group", group_id(1), "--dry-run"],
    }


def pages(size: int) -> dict[str, str]:
    def page(view: str, **query: str) -> str:
        return f"/pipelines/{NAME}{view}?{urlencode(query)}"

    return {
        "overview": "/",
        **{f"pipeline, {span}": page("", span=span) for span in SPANS},
        "files": page("/files"),
        "search, no match": page("/files", q="nowhere"),
        "files, oldest page": page("/files", after="60"),
        "files, done": page("/files", state="done"),
        "files, one release": page("/files", release=RELEASE),
        "search, all match": page("/files", q="camera"),
        "search, glob": page("/files", q="*.mp4"),
        "story": page("/file", key=key_of(size)),
        "failures": page("/failures"),
        "runs": page("/runs"),
        "timeline": page("/run", id=run_id(100)),
        "requeue preview, failed": page("/requeue", state="failed"),
        "requeue preview, one release": page("/requeue", release=RELEASE),
        "requeue preview, all": page("/requeue", all="1"),
    }


def measure(label: str, work: Callable[[], object], target: float, repeats: int) -> bool:
    """Print the medians, and return whether the wall time met the target."""
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        work()
        walls.append(time.perf_counter() - wall)
        cpus.append(sum(os.times()[:4]) - cpu)
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    click.echo(f"{label:40}{wall:7.2f} s{cpu:7.2f} s CPU{'' if wall < target else f'   over {target} s'}")
    return wall < target


def measure_export(url: str, *options: str) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-c", _PEAK_OF_CHILD, BATCHMAP, "ls", NAME, "--ledger", url, "--csv", *options]
    lines, peak = map(int, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split())
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    click.echo(
        f"{f'export, {lines:,} lines':40}{time.perf_counter() - start:7.2f} s{megabytes:7.0f} MB at the peak"
    )


def benchmark(url: str, size: int, repeats: int) -> bool:
    def batchmap(*arguments: str) -> str:
        done = subprocess.run([BATCHMAP, *arguments, "--ledger", url], capture_output=True, text=True)
        if done.returncode:
            raise click.ClickException(done.stderr)
        return done.stdout

    def get(path: str) -> None:
        if (response := client.get(path)).status_code != 200:
            raise click.ClickException(f"{path} answered {response.status}.")

    client = Client(local_app(url))
    looks = {label: partial(batchmap, *arguments) for label, arguments in commands(size).items()}
    looks |= {f"web: {label}": partial(get, path) for label, path in pages(size).items()}
    ledger, of_release = Ledger(url), Selection(release=RELEASE)
    looks["Python: status"] = partial(ledger.status, NAME)
    looks["Python: items, one release"] = partial(ledger.items, NAME, of_release)
    met = [measure(label, look, LOOKING_SECONDS, repeats) for label, look in looks.items()]
    measure_export(url, "--limit", str(min(size // 10, 100_000)))
    measure_export(url)

    def confirm(action: str) -> None:
        """The preview, and its form."""
        path = f"/pipelines/{NAME}/{action}?release={RELEASE}"
        ticket = re.findall(r'name="ticket" value="([^"]+)"', client.get(path).text)[0]
        answer = client.post(
            path, data={"ticket": html.unescape(ticket), "reason": "rollback"}, follow_redirects=True
        )
        if answer.status_code != 200:
            raise click.ClickException(f"{path} answered {answer.status}.")

    by_command = partial(batchmap, "requeue", NAME, "--release", RELEASE, "--yes")
    in_python = partial(ledger.requeue, NAME, of_release, actor="benchmark")
    rollbacks = {
        "": (by_command, partial(by_command, "--undo")),
        "Python: ": (in_python, partial(in_python, undo=True)),
        "web: ": (partial(confirm, "requeue"), partial(confirm, "undo")),
    }
    waiting = ledger.counts(NAME)["pending"]
    for interface, (change, undo) in rollbacks.items():
        met.append(measure(f"{interface}requeue one release", change, REQUEUE_SECONDS, 1))
        assert ledger.counts(NAME)["pending"] >= waiting + size // 11
        met.append(measure(f"{interface}undo that", undo, REQUEUE_SECONDS, 1))
        assert ledger.counts(NAME)["pending"] == waiting
    ledger.disconnect()

    def requeue(*filters: str) -> None:
        click.echo(
            next(
                line
                for line in batchmap("requeue", NAME, *filters, "--yes").splitlines()
                if "Requeued" in line
            )
        )

    met.append(
        measure("requeue by glob", partial(requeue, "--match", "camera-{0?,10,11}/*"), REQUEUE_SECONDS, 1)
    )
    with tempfile.NamedTemporaryFile("w") as listed:
        numbers = [number for number in range(1, size) if number % 100 >= 80][: size // 10]
        listed.write("\n".join(map(key_of, numbers)))
        listed.flush()
        met.append(
            measure("requeue from a file", partial(requeue, "--from-file", listed.name), REQUEUE_SECONDS, 1)
        )
    fail_everything(url)
    for label, arguments in (failure_commands() | {"status": ["status"]}).items():
        met.append(measure(f"all failed: {label}", partial(batchmap, *arguments), LOOKING_SECONDS, repeats))
    return all(met)


@contextmanager
def empty_ledger(database: str) -> Iterator[str]:
    if database == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/ledger.db"
    else:
        with Postgres(fsync="on") as server:
            yield server.create_database()


@click.command(help=__doc__)
@click.option("--items", "size", default=1_000_000, type=click.IntRange(10_000))
@click.option("--database", "databases", type=click.Choice(["sqlite", "postgresql"]), multiple=True)
@click.option("--repeats", default=3, type=click.IntRange(1))
def main(size: int, databases: tuple[str, ...], repeats: int) -> None:
    met = []
    for database in databases or ("sqlite", "postgresql"):
        with empty_ledger(database) as url:
            start = time.perf_counter()
            build(url, size)
            click.echo(f"\n{database}: {size:,} items, built in {time.perf_counter() - start:.0f} s")
            met.append(benchmark(url, size, repeats))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
