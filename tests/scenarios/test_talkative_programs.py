"""What a program prints, on either stream and in any amount."""

import subprocess
import sys
from pathlib import Path

import pytest

from batchmap import Files, Ledger, Local, Pipeline
from batchmap.runners.local_job import tail


def error_of(tmp_path, script, **env):
    (tmp_path / "a.zip").write_text("no archive")
    runner = Local(["sh", "-c", script], staging=tmp_path / "staging", env=env)
    url = f"sqlite:///{tmp_path}/ledger.db"
    Pipeline("p", source=Files(f"{tmp_path}/*.zip"), runner=runner, ledger=url, max_attempts=1).run()
    with Ledger(url) as ledger:
        return ledger.items("p").items[0].error


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo no end of central directory; exit 9", "no end of central directory"),
        ("echo no end of central directory; echo >&2; exit 9", "no end of central directory"),
        ("echo inflating; echo bad CRC >&2; exit 9", "bad CRC"),
        ("echo refused $API_TOKEN; exit 9", "refused ***"),
        ("exec >&- 2>&-; sleep 0.2; exit 9", None),
    ],
)
def test_a_failure_has_the_programs_words_from_the_stream_that_has_them(tmp_path, script, words):
    ending = f": {words}" if words else "."
    assert error_of(tmp_path, script, API_TOKEN="hunter2hunter2") == f"sh exited with code 9{ending}"


@pytest.mark.parametrize("stream", [1, 2])
def test_only_the_end_of_a_flood_is_kept(tmp_path, stream):
    error = error_of(tmp_path, f"exec >&{stream}; yes frame | head -c 30000000; echo out of tape; exit 1")
    assert error.endswith("frame\nout of tape") and len(error) < 2100


def test_the_end_of_a_log_is_as_short_as_was_asked_while_the_log_grows(tmp_path):
    log = Path(tmp_path, "job.log")
    script = "import sys\nwhile sys.stdout.tell() < 2e8: sys.stdout.write('x' * 65536)"
    with log.open("a") as file, subprocess.Popen([sys.executable, "-c", script], stdout=file) as writer:
        lengths = {len(tail(log, 100)) for _ in iter(lambda: writer.poll() is None, False)}
    assert max(lengths) == 100
    log.unlink()
