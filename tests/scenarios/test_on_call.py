"""From cold: find the unhealthy pipeline, the kind of error and the log, and requeue exactly that group."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from imageio_ffmpeg import get_ffmpeg_exe

from batchmap import Files, Ledger, Local, Pipeline
from batchmap.model import Fate
from batchmap.selection import Selection
from tests.scenarios.daily import Daily
from tests.scenarios.interfaces import admin, command
from tests.support.books import Books, numbered


def test_by_the_command_line_with_real_ffmpeg_errors(ledger_url, ledger, tmp_path):
    def made(name, *options):
        subprocess.run([ffmpeg, "-v", "error", "-f", "lavfi", "-i", *options, tmp_path / name], check=True)
        return (tmp_path / name).read_bytes()

    ffmpeg, world, folder = get_ffmpeg_exe(), SimpleNamespace(ledger_url=ledger_url), tmp_path / "in"
    good, sound = made("a.mp4", "testsrc=d=0.2:s=32x32"), made("b.mp4", "sine=d=0.1")
    odd = made("c.mp4", "testsrc=d=0.1:s=33x33", "-c:v", "png")
    folder.mkdir()
    for n in range(40):
        kind = "cut" if n < 20 else "sound" if n < 32 else "odd"
        (folder / f"{n:02} {kind} {'é' * n}.mp4").write_bytes(
            {"cut": good[: 100 + 20 * n], "sound": sound, "odd": odd}[kind]
        )
        if n % 8 == 0:
            (folder / f"{n:02} z.mp4").write_bytes(good)
    transcode = [
        ffmpeg,
        "-i",
        "{path}",
        "-map",
        "0:v",
        "-pix_fmt",
        "yuv420p",
        "-c:v",
        "libx264",
        "-f",
        "null",
        "-",
    ]
    runner = Local(transcode, staging=tmp_path / "staging")
    limits = {"files_per_job": 50, "max_attempts": 1}
    report = Pipeline("videos", source=Files(folder), runner=runner, ledger=ledger_url, **limits).run()
    assert re.search(r"cut é*\.mp4 is failed: .*moov atom not found", report.summary()["text"])
    assert len(report.summary()["text"]) < 3000
    Books(ledger, "all-well").see(numbered(1))

    assert command(world, "status").splitlines()[1].split()[0] == "videos"
    groups = json.loads(command(world, "failures", "videos", "--json"))
    assert [group["files"] for group in groups] == [20, 12, 8]
    assert "not divisible by 2" in groups[2]["error"]
    listed = command(world, "failures", "videos")
    group, example = re.search(r"Group (\w+).*\n.*not divisible by 2.*\n  For example (.*)", listed).groups()
    assert f"> Conversion failed!\n    Run {report.run_id}" in command(world, "why", "videos", example)
    assert "Requeued 8 files" in command(world, "requeue", "videos", "--group", f" {group.upper()}", "--yes")
    waiting = ledger.export("videos", Selection.parse(states="pending"))
    assert [Path(item.key).name.split()[1] for item in waiting] == ["odd"] * 8
    assert [group.files for group in ledger.failures("videos")] == [20, 12]


@pytest.fixture
def its_ledger(world):
    with Ledger(world.ledger_url) as ledger:
        yield ledger


@pytest.mark.service
def test_by_the_admin_dag(airflow, world, its_ledger):
    ledger = its_ledger
    world.add(2)
    failing, _ = world.add(2, script="fail"), world.add(script="crash")
    run = Daily(airflow, world, "*", max_attempts=1).run()
    healthy = Books(ledger, "all-well")
    healthy.see(numbered(1))
    healthy.work(healthy.claim(), Fate.DONE)

    assert [each["name"] for each in admin(airflow, world).xcom("admin")] == ["clips", "all-well"]
    listed = admin(airflow, world, action="failures", pipeline="clips")
    largest, _ = listed.xcom("admin")
    assert f"Group {largest['id']}: 2 files" in listed.log
    story = admin(airflow, world, action="why", pipeline="clips", keys=largest["example_key"]).log
    assert f"Run {run.run_id} of DAG daily" in story
    assert re.search(r"Airflow's log: task \S*run_batch, map index 0", story)
    assert "Log: https://" in story
    form = {"action": "requeue", "pipeline": "clips", "group": largest["id"], "who": "ann"}
    assert "Would requeue 2 files" in admin(airflow, world, **form).log
    assert "Requeued 2 files" in admin(airflow, world, **form, apply=True).log
    assert sorted(item.key for item in ledger.export("clips", Selection.parse(states="pending"))) == failing
    paused = admin(airflow, world, action="pause", pipeline="clips", state="failed").log
    assert "pause does not use the field State" in paused
