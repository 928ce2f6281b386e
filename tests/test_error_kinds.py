"""Real errors of one kind share a group, and those of different kinds do not."""

import json
import random
import subprocess
import tempfile
import zipfile
from pathlib import Path
from urllib.error import HTTPError

import pytest
from google.api_core.exceptions import from_http_status
from requests import Response

from batchmap.text.error_kinds import GROUP_ID, gist_of, gists_of, group_of
from tests.real_errors import corpus, grouped

CORPUS = corpus()
# These cut a long line in the middle of a word, and what is left passes for a word of their own.
SPLITS = {"zstd": [["bad sum"], ["cut short"]], "guile": [["unbound"]]}
WORDS = ["alice", "bob", "carol", "dave", "erin", "frank", "grace", "heidi", "ivan"]
NAMES = ["report.dat", "Bob's bad trip (2).dat", "données été.dat", "data.dat", "404.dat", "holiday.dat"]


def kinds_by_group(failures):
    return sorted(sorted({kind for kind, _, _ in group}) for group in grouped(failures))


def each_apart(failures):
    return [[kind] for kind in sorted({kind for kind, _, _ in failures})]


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
            failures.append((kind, str(path), f"{caught.typename}: {caught.value}"))
    assert kinds_by_group(failures) == [[kind] for kind in range(len(HANDLERS))]


@pytest.mark.parametrize("program", CORPUS)
def test_real_errors_are_grouped_by_their_cause(program):
    failures = CORPUS[program]["failures"]
    assert kinds_by_group(failures) == sorted(each_apart(failures) + SPLITS.get(program, []))
    assert max(map(len, kinds_by_group(failures * 3))) == 1
    gists = gists_of([(group[0][2], group[0][1]) for group in grouped(failures)])
    assert len(set(map(group_of, gists))) == len(gists)


def test_real_errors_never_merge_however_few_there_are_or_whatever_else_fails():
    failures = [((name, kind), *rest) for name, its in CORPUS.items() for kind, *rest in its["failures"]]
    for size in (30, 100, 300):
        assert max(map(len, kinds_by_group(random.Random(size).sample(failures, size)))) == 1


@pytest.mark.parametrize(
    ("program", "kind", "cause"),
    [
        ("ffmpeg", "no index", "code 1: moov atom not found"),
        ("ffmpeg", "odd width", "width not divisible by 2"),
        ("pydantic", "no amount", "amount … Field required"),
        ("java", "text", "NumberFormatException"),
        ("python, traceback", "zero", "ZeroDivisionError"),
    ],
)
def test_one_error_alone_is_told_by_its_cause(program, kind, cause):
    for _, key, error in (each for each in CORPUS[program]["failures"] if each[0] == kind):
        assert cause in gist_of(error, key)
        assert "--enable" not in gist_of(error, key)


@pytest.mark.parametrize(
    "errors",
    [
        ["ValueError: too wide: 12\r", "ValueError: too tall: 12\r"],
        ["Invalid:\n  - no name\n  - no age\nExiting", "Invalid:\n  - no name\n  - bad age\nExiting"],
        ["missing field user.name", "missing field user.age"],
        ["Fehlercode 17", "Fehlercode 23"],
        ["Der Server sagt 403", "Der Server sagt 404"],
        [f'level=error msg="{why}"' for why in ("disk full", "bad header", "no such user", "too large")],
        [f"ValueError: {why}" for why in ("empty", "corrupt", "locked", "encrypted", "truncated", "stale")],
        [f"x exited with code 1: …{'y' * 1900}: {why}\nGiving up" for why in ("too wide", "too tall")],
    ],
)
def test_causes_that_look_like_values_stay_apart(errors):
    assert len(grouped([(error, "a.csv", error) for error in errors])) == len(errors)


def test_quoted_words_that_come_again_are_causes_only_while_they_are_few():
    def sizes(words):
        return sorted(map(len, grouped([(0, "a.csv", f"KeyError: '{word}'") for word in words * 5])))

    assert (sizes(WORDS[:3]), sizes(WORDS[:8])) == ([5, 5, 5], [40])


def test_a_common_cause_is_not_drawn_into_the_values_around_it():
    errors = [f"LookupError: no customer {name}" for name in [*WORDS, *["database"] * 5]]
    assert sorted(map(len, grouped([(0, "a.csv", error) for error in errors]))) == [5, len(WORDS)]


@pytest.mark.parametrize("seed", range(30))
def test_the_errors_of_a_made_up_program_in_a_made_up_language(seed):
    dice = random.Random(seed)
    letters = dice.choice(["abcdefghiklmnop", "абвгдежзиклмноп", "あいうえおかきくけこ"])

    def words(number):
        return " ".join("".join(dice.choices(letters, k=7)) for _ in range(number))

    slots = ["{key}", "{name}:", "{number}", "'{word}'", "{word}", "/tmp/{word}/out", "0x{number}f"]
    first, last, start = words(4), words(5), words(2)
    failures = []
    for kind in range(dice.randint(2, 4)):
        # The causes may differ in one word only.
        cause = f"{dice.choice(['', '  '])}{start} {words(1)} {dice.choice(slots)}"
        for _ in range(dice.randint(5, 20)):
            name = dice.choice([*NAMES, f"{start.split()[0]}.dat"])
            values = {
                "key": f"/in/{name}",
                "name": name,
                "number": dice.randrange(1000, 10**6),
                "word": words(1),
            }
            said = "\n".join([first, *[cause.format(**values)] * dice.randint(1, 3), last])
            failures.append((kind, values["key"], f"job exited with code 1: {said}"))
    dice.shuffle(failures)
    assert kinds_by_group(failures) == each_apart(failures)


def test_any_text_has_a_signature_and_a_gist_of_one_short_line():
    dice = random.Random(0)
    pieces = [*"\n\r\t\0\x1b '\"`^|:/.#…©\\\udc80", "  ", "word", "404", "x exited with code 1: ", "a" * 500]
    for _ in range(500):
        error, key = ("".join(dice.choices(pieces, k=dice.randrange(30))) for _ in range(2))
        assert GROUP_ID.fullmatch(group_of(error, key))
        assert len(gist_of(error, key).splitlines()) == 1
        assert len(gist_of(error, key)) < 1000


def test_a_killed_program_is_known_by_its_signal_and_not_by_what_it_was_saying():
    killed = [
        "ffmpeg was killed by signal 9" + said for said in (".", ": frame=12", ": No audio\nStream mapping:")
    ]
    assert len(set(map(group_of, killed))) == 1
    assert gist_of(killed[1]) == "ffmpeg was killed by signal 9."
    assert group_of("ffmpeg was killed by signal 11.") != group_of(killed[0])
