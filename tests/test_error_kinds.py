"""Real errors of one kind share a group, and those of different kinds do not."""

import gzip
import json
import random
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path
from urllib.error import HTTPError

import pytest
from google.api_core.exceptions import from_http_status
from requests import Response

from batchmap.text.error_groups import joined
from batchmap.text.error_kinds import gist_of, group_of

NAMES = ["report.dat", "Bob's bad trip (2).dat", "données été.dat", "data.dat", "404.dat", "holiday.dat"]


def kinds_by_group(failures):
    """The kinds in each group, given each failure's kind, error and key."""
    signatures = [group_of(error, key) for _, error, key in failures]
    examples = {signature: each[1:] for signature, each in zip(signatures, failures, strict=True)}
    groups = joined(
        dict(Counter(signatures).most_common()), lambda asked: {each: examples[each] for each in asked}
    )
    return sorted(
        sorted({each[0] for signature, each in zip(signatures, failures, strict=True) if signature in its})
        for its in groups.values()
    )


def refused(status, path):
    response = Response()
    response.status_code, response.url = status, f"https://api.example/{path.name}"
    response.raise_for_status()


def throw(error):
    raise error


HANDLERS = [
    lambda path, n: json.loads(" " * n + "x"),
    lambda path, n: {}[path.stem[::-1]],
    lambda path, n: (b"a" * n + bytes([0xF8 + n])).decode(),
    lambda path, n: Path(f"{path}x").read_text(),
    lambda path, n: (path / "x").read_text(),
    lambda path, n: zipfile.ZipFile(path),
    lambda path, n: float(path.name),
    lambda path, n: throw(
        ValueError(f"{path.name} has {400 + n * 25} Bytes in {tempfile.mktemp()} {object()}")
    ),
    lambda path, n: throw(ValueError(f"{path}: permission denied")),
    lambda path, n: throw(ValueError(f"{path}: invalid data")),
    *(lambda path, n, status=status: refused(status, path) for status in (403, 404)),
    *(lambda path, n, code=code: throw(HTTPError(str(path), code, "", {}, None)) for code in (403, 404)),
    *(lambda path, n, code=code: throw(from_http_status(code, f"GET {path}")) for code in (418, 451)),
    *(
        lambda path, n, code=code: throw(subprocess.CalledProcessError(code, [path]))
        for code in (1, 2, -9, -15)
    ),
    *(
        lambda path, n, why=why: throw(OSError(json.dumps({"id": n, "error": why})))
        for why in ("quota", "key")
    ),
]


def test_python_errors(tmp_path):
    failures = []
    for n, name in enumerate(NAMES):
        (path := tmp_path / name).write_text("text")
        for kind, handler in enumerate(HANDLERS):
            with pytest.raises(Exception) as caught:
                handler(path, n)
            failures.append((kind, f"{caught.typename}: {caught.value}", str(path)))
    assert kinds_by_group(failures) == [[kind] for kind in range(len(HANDLERS))]


def test_other_programs(tmp_path):
    whole = gzip.compress(random.Random(0).randbytes(999))
    kinds = [
        (["gzip", "-t"], lambda n: b"plain" * (n + 1)),
        (["gzip", "-t"], lambda n: whole[: 50 + 90 * n]),
        (["tar", "tf"], lambda n: b"plain" * (300 + n)),
        ([sys.executable, "-Sc", "import sys; int(open(sys.argv[1]).read())"], lambda n: b"w" * (n + 1)),
    ]
    failures = []
    for n, name in enumerate(NAMES):
        for kind, (command, content) in enumerate(kinds):
            (path := tmp_path / name).write_bytes(content(n))
            done = subprocess.run([*command, path], capture_output=True, text=True)
            failures.append(
                (kind, f"job exited with code {done.returncode}: {done.stderr.strip()}", str(path))
            )
    assert kinds_by_group(failures) == [[kind] for kind in range(len(kinds))]


def test_a_killed_program_is_known_by_its_signal_and_not_by_what_it_was_saying():
    killed = [
        "ffmpeg was killed by signal 9" + said for said in (".", ": frame=12", ": No audio\nStream mapping:")
    ]
    assert len(set(map(group_of, killed))) == 1
    assert gist_of(killed[1]) == "ffmpeg was killed by signal 9."
    assert group_of("ffmpeg was killed by signal 11.") != group_of(killed[0])
