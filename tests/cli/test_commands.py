import csv
import io
import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

from batchmap.cli import main
from batchmap.model import Fate
from tests.support.books import listed, numbered

ODD_KEYS = ["=1+1", "+1", "-1", "@a", "'=b", " =c", "d ", 'e,"f";g', "h\ni", "\x1b[2Jj", "日本語 é 🎬", "key"]


def test_find_three_failures_and_redo_exactly_those(batchmap, clips, ledger_url, monkeypatch):
    clips.ledger_url = ledger_url
    monkeypatch.setenv("BATCHMAP_LEDGER", ledger_url)
    clips.add(3)
    bad = [key for number in range(3) for key in clips.add(script="fail", name=f"bad-{number}.mp4")]
    pipeline = clips.pipeline(max_attempts=1, files_per_job=6)
    assert not pipeline.run("monday").ok

    table = batchmap("ls", "clips", "--state", "failed")
    assert sorted(line.split()[7] for line in table.splitlines()[1:]) == bad
    story = batchmap("why", "clips", "bad-1.mp4")
    assert "after 1 attempt" in story
    assert "Run monday, execution work-" in story
    assert "Log: https://" in story
    assert "Requeued 3 files" in batchmap(
        "requeue", "clips", "--match", "bad-*", "--reason", "fixed", input="y\n"
    )
    assert "Requeued by ann.\n    > fixed" in batchmap("why", "clips", "in/bad-1.mp4")

    before = clips.handled()
    pipeline.run()
    assert clips.handled() - before == Counter(bad)


def test_a_change_needs_a_filter_a_match_and_a_yes(batchmap, books):
    books.see(numbered(3))
    books.launch(books.claim(files_per_job=1, max_jobs_limit=1)[0])
    assert "or --all" in batchmap("skip", "clips", "--yes", code=2)
    assert "'--match': It is empty" in batchmap(
        "skip", "clips", "--state", "pending", "--match", "", "-y", code=2
    )
    assert "No file of clips matches" in batchmap("skip", "clips", "--match", "*.mov", "--yes", code=1)
    assert "Nothing was changed" in batchmap("skip", "clips", "--all", input="n\n", code=1)
    assert "add --yes" in batchmap("skip", "clips", "--all", input="", code=1)
    assert "Would skip 2 files" in batchmap("skip", "clips", "--all", "--dry-run", "--yes")
    assert books.counts() == {"pending": 2, "running": 1}
    assert "Left alone: 1 running file." in batchmap("skip", "clips", "--all", "--yes")
    assert batchmap("requeue", "clips", "--all", "--yes", "--json")["changed"] == {"skipped": 2}


@pytest.mark.parametrize(
    ("command", "code"), [(["ls"], 0), (["requeue", "--yes"], 1), (["skip", "--yes"], 1)]
)
def test_finding_no_failed_file_points_to_those_that_retry(batchmap, clips, command, code):
    clips.add(script="fail", name="bad.mp4")
    assert not clips.pipeline().run().ok
    assert "by the state retrying" in batchmap(*command, "clips", "--state", "failed", code=code)
    assert "retrying" not in batchmap(*command, "clips", "--state", "done", code=code)
    assert "bad.mp4" in batchmap(*command, "clips", "--state", "retrying")


def test_status(batchmap, books):
    books.see(numbered(30))
    books.work(books.claim(files_per_job=2, max_jobs_limit=2))
    assert batchmap("status").splitlines()[1].split()[:4] == ["clips", "26", "0", "4"]
    assert "26 files, 26 bytes" in batchmap("status", "clips")
    assert "JST" in batchmap("status", "clips", "--tz", "Asia/Tokyo")
    assert batchmap("status", "clips", "--json")["runs_to_drain"] == 7
    assert [each["name"] for each in batchmap("status", "--json")] == ["clips"]
    assert "It has: clips." in batchmap("status", "clip", code=1)
    assert "not a time zone" in batchmap("status", "--tz", "Mars/Olympus", code=1)


def test_ls_pages_a_table_and_streams_json_whole(batchmap, books):
    books.see(numbered(60))
    after = batchmap("ls", "clips").split("--after ")[1].split()[0]
    assert len(batchmap("ls", "clips", "--after", after).splitlines()) == 11
    assert len(batchmap("ls", "clips", "--json")) == 60
    assert batchmap("ls", "clips", "--json", "--until", "yesterday") == []
    assert "before 2026-01-31 00:00:00 JST" in batchmap(
        "ls", "clips", "--until", "31 Jan 2026", "--tz", "Asia/Tokyo"
    )


def test_an_export_is_text_to_a_spreadsheet_and_comes_back_whole(batchmap, books, tmp_path):
    books.see([listed(key) for key in ODD_KEYS])
    books.work(books.claim())
    with (tmp_path / "export.csv").open("wb") as file:
        subprocess.run(["batchmap", "ls", "clips", "--csv"], stdout=file, check=True)
    piped = subprocess.run(["batchmap", "ls", "clips", "--csv"], capture_output=True, check=True).stdout
    assert (tmp_path / "export.csv").read_bytes() == b"\xef\xbb\xbf" + piped
    rows = list(csv.reader(io.StringIO(piped.decode(), newline="")))
    assert not [cell for row in rows for cell in row if cell.startswith(tuple("=+-@ \t\r"))]
    for source, data in (("export.csv", None), ("-", piped)):
        change = batchmap("requeue", "clips", "--from-file", source, "--dry-run", "--json", input=data)
        assert (change["total"], change["unknown_keys"]) == (len(ODD_KEYS), [])


def test_names_cannot_steer_the_terminal(batchmap, books):
    books.see([listed("gs://b/\x1b]0;title\x07\n[red]a")])
    books.work(books.claim(), Fate.FAILED)
    for arguments in (["ls"], ["why", "gs://b/\x1b]0;title\x07\n[red]a"], ["requeue", "--all", "--dry-run"]):
        assert "gs://b/\\x1b]0;title\\x07\\n[red]a" in batchmap(arguments[0], "clips", *arguments[1:])


def test_unknown_keys_are_listed(batchmap, books):
    books.see(numbered(2))
    told = batchmap("skip", "clips", "--from-file", "-", "--yes", input="gs://b/00001\ngs://b/typo\n")
    assert "Not in the ledger: 1 key.\n  gs://b/typo" in told
    assert books.counts() == {"pending": 1, "skipped": 1}


def test_pause_resume_and_prune(batchmap, books):
    books.see(numbered(1))
    books.work(books.claim())
    batchmap("pause", "clips", "--reason", "deploying")
    assert "by ann: deploying" in batchmap("status")
    assert batchmap("resume", "clips", "--json")["changed"]
    assert batchmap("prune", "clips", "--yes", "--json")["events"] == 0
    assert "Would remove 1 event" in batchmap("prune", "clips", "--before", "2999-01-01", input="n\n", code=1)
    assert "Removed 1 event" in batchmap("prune", "clips", "--before", "2999-01-01", input="y\n")


def test_only_upgrade_creates_a_ledger(batchmap, ledger_url, tmp_path):
    for arguments in (["status"], ["ls", "a"], ["why", "a", "b"], ["resume", "a"], ["cancel", "a"]):
        assert "There is no ledger at" in batchmap(*arguments, "--ledger", ledger_url, code=1)
    assert not list(tmp_path.iterdir())
    assert batchmap("--ledger", ledger_url, "ledger", "upgrade", "--json")["before"] is None
    assert "is current" in batchmap("ledger", "upgrade", "--ledger", ledger_url)
    assert "No pipeline has run" in batchmap("status", "--ledger", ledger_url)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], "sqlalchemy"), (["exec", "--help"], "sqlalchemy"), (["status", "clips"], "alembic")],
)
def test_commands_import_little(batchmap, books, arguments, unwanted):
    books.see([])
    command = [sys.executable, "-X", "importtime", "-m", "batchmap", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1].partition(".")[0] for line in report.splitlines()}
    assert "click" in imported
    assert not imported & {"airflow", "google", unwanted}


def test_a_name_must_mean_one_file_and_is_called_a_named_file(batchmap, books):
    books.see([listed("gs://b/x/a.mp4"), listed("gs://b/y/a.mp4")])
    assert "Several files have that name" in batchmap("why", "clips", "a.mp4", code=1)
    preview = ("skip", "clips", "x/a.mp4", "--dry-run")
    assert "Selected: 1 named file." in batchmap(*preview)
    assert "Selected: pending, among 1 named file." in batchmap(*preview, "--state", "pending")


def test_a_name_that_the_terminal_cannot_show_is_escaped(batchmap, books):
    books.see([listed("gs://b/é日.mp4")])
    shown = CliRunner(charset="latin-1").invoke(main, ["ls", "clips"], catch_exceptions=False)
    assert "gs://b/é\\u65e5.mp4" in shown.output
