"""What one error shows of its kind, by the shape of its text, in any language.

Values are surely not the cause: the file's name, paths, numbers, banners and echoed input. Details may or may not be:
quotations, codes and short indented blocks. The rest is the frame. `error_groups` decides what the details mean.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from batchmap.text import spellings

# A signature is a hash of the frame and then one of the details. The second has only 1,000 values, so that a million
# errors that each quote another value are quick to count.
GROUP_ID = re.compile(r"g[0-9a-f]{13}")
FRAME = slice(11)
_LONGEST_GIST = 300
_LINES_IN_A_GIST = 3
# The number of SIGABRT.
_ABORT = "6"

_ENDING = re.compile(r"(\S+ (?:exited with code \d+|was killed by signal (?P<signal>\d+)))(?:: |\.$)")
_NOISE = re.compile(
    r"""\A….*\n                              # a line whose start was cut off
    | \x1b\[[0-9;?]*[A-Za-z]                 # a colour
    | ^.*\r(?=[^\n])                         # progress that was written over
    | ^.*(?:©|\([cC]\)\ \d{4}).*\n           # a banner
    | (?<=\n).*\n[ \t]*[-.~]*\^[~^]*[ \t]*$  # input, echoed above a caret
    | (?<=\n)[ \t]*\d+\ \|.*                 # or beside its line's number
    | \[[^][\n]*\ @\ (?:0x)?[0-9a-f]+\]\ ?   # the part that speaks, as in "[mp3 @ 0x55d0]"
    """,
    re.MULTILINE | re.VERBOSE,
)
# An indented block that the program went on from. A long one is a stack or a description of the input, and a short
# one under a heading may be.
_LONG_BLOCK = re.compile(r"^(?:[ \t]+(?![-*\s]).*\n){4,}(?=\S)", re.MULTILINE)
_SHORT_BLOCK = re.compile(r"(?<=:\n)((?:[ \t]+(?![-*\s]).*\n){2,3})(?=\S)")
_TOKEN = re.compile(
    r"""(?P<frame>(?i:code|status|errno|signal|http(?:/[\d.]+)?|http\ ?error)["']?[ :=]{1,3}-?\d{1,5}\b
        | (?:(?i:message|msg|reason|error|code)["']?[:=]\ ?(?=")|(?<=")error":\ ?|(?<=Error)\()["'])
    | (?P<value>(?:\b\w+://|(?<![\w/])[.~]*/)[^\s"'`,;)\]]*[\w/\0]
        | (?<![\w.+\0-])[\w.+\0-]+(?:(?:/[\w.+\0-]+){2,}|@[\w.-]+|\.[a-z][a-z\d]{0,3}\b(?![.(]\w))
        | \b(?:[A-Z][a-z]{2},?\ +){1,2}\d\d?\b(?:\ [A-Z][a-z]{2}\ \d{4})?(?=\ \d\d:\d\d)
        | \0 | \bN/A\b)
    | (?P<quoted>(?<![A-Za-z\d])b?(?:"(?:\\.|[^"\\]){0,400}"|[`'](?:\\.|[^\\]){0,400}?[`'](?![A-Za-z\d/\0]))
        | [\u2018“„«»「][^\u2018\u2019“”«»」]{0,400}[\u2019“”«»」])
    | (?P<code>(?<![\w.:-])[45]\d\d\b(?![.:]\d)|\b(?![a-f\d]+\b)[A-Za-z]{1,5}-?\d{1,5}\b)
    | (?P<number>(?![A-Za-z\d]*(?:Error|Exception))[A-Za-z]*\d[A-Za-z\d_]*(?:-[A-Za-z\d]+)*(?:\ ?[kKMGT]i?B\b)?)
    | [A-Za-z_][A-Za-z\d_']*(?<!') | [^\W\dA-Za-z_]+
    """,
    re.VERBOSE,
)


class Line(NamedTuple):
    text: str
    # Its words, with one # for each run of values and details.
    frame: str
    details: str


def group_of(error: str | None, key: str = "") -> str:
    """The error's signature, which the ledger stores. `key` is the item that the error is about."""
    ending, lines = parsed(error, key)
    details = sorted({line.details for line in lines} - {""})
    return f"g{digest(ending, frame_of(lines))[:10]}{int(digest(*details), 16) % 1000:03}"


def gist_of(error: str | None, key: str = "") -> str:
    """One line that gives an error's cause, in its own words."""
    return gists_of([(error, key)])[0]


def gists_of(errors: Sequence[tuple[str | None, str]]) -> list[str]:
    """For each error and its key, one line of what the fewest of the others say too."""
    read = [parsed(*each) for each in errors]
    frames = Counter(frame for _, lines in read for frame in {line.frame for line in lines})
    wholes = Counter(whole for _, lines in read for whole in {line[1:] for line in lines})
    gists = []
    for ending, lines in read:
        said = list({line[1:]: line for line in lines}.values())
        # A heading says less than what follows it, and an indented line less than the line that it explains.
        ranks = {
            line: (wholes[line[1:]] if frames[line.frame] == len(read) else 1, frames[line.frame])
            for line in said
        }
        best = [line for line in said if ranks[line] == min(ranks.values())]
        best = [line for line in best if line.frame and not line.text.endswith(":")] or best
        best = best if len(best) <= _LINES_IN_A_GIST else [best[0], *best[1 - _LINES_IN_A_GIST :]]
        words = " … ".join(_shortened(line.text, _LONGEST_GIST // len(best)) for line in best)
        gists.append(
            f"{ending}: {words}" if ending and words else words or f"{ending or 'No error was recorded'}."
        )
    return gists


def parsed(error: str | None, key: str) -> tuple[str, list[Line]]:
    """How the program ended, and each line that may tell why."""
    text = (error or "").replace("\r\n", "\n")
    if ending := _ENDING.match(text):
        # A signal stops a program in the middle of whatever it was saying. Only its own abort has a cause there.
        text = text[ending.end() :] if ending["signal"] in (None, _ABORT) else ""
    text = re.sub(r"\n\s*\n", "\n", _NOISE.sub("", text)).strip("\n")
    names, parts = _names_of(key), _SHORT_BLOCK.split(_LONG_BLOCK.sub("", text))
    lines = [_line(line, names, at % 2 == 1) for at, part in enumerate(parts) for line in part.splitlines()]
    return ending[1] if ending else "", [line for line in lines if any(map(str.isalnum, line.text))]


def frame_of(lines: Sequence[Line]) -> str:
    """Neither the order of lines counts, nor how often one comes."""
    return " \n ".join(sorted({line.frame for line in lines} - {"", "#"}))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def _line(text: str, names: list[str], is_detail: bool) -> Line:
    bare = text
    for name in names:
        bare = bare.replace(name, "\0")
    frame, details = [""], []
    for token in _TOKEN.finditer(bare):
        # "1 row" and "2 rows" are alike.
        word = "#" if token.lastgroup not in (None, "frame") else token[0].removesuffix("s") or "s"
        frame += [word] * (word != "#" or frame[-1] != "#")
        if token.lastgroup == "code" or (token.lastgroup == "quoted" and not re.search("[\0/]", token[0])):
            details.append(token[0])
    words = " ".join(frame[1:])
    return Line(text, "", words) if is_detail else Line(text, words, " ".join(details))


def _names_of(key: str) -> list[str]:
    """The ways in which a program may name the item, the longest first."""
    *folders, name = key.rstrip("/").split("/")
    # A plain word or number may be the program's own: map.mp4 must not change "Stream map", nor 404.html a status.
    parts = [name.rpartition(".")[0], name.partition(".")[0], *(each for each in folders if " " in each)]
    names = [key, name, quote(name, errors="replace"), *parts]
    own = {form for each in names if not re.fullmatch(r"[A-Za-z]*|\d*|\W*", each) for form in spellings(each)}
    return sorted(own, key=lambda each: (-len(each), each))


def _shortened(line: str, room: int) -> str:
    line = " ".join(line.split())
    return line if len(line) <= room else f"{line[: room // 2]}…{line[-room // 2 :]}"
