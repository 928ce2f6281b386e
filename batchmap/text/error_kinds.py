"""What one error shows of its kind, by the shape of its text, in any language.

An error has three kinds of part. *Values* are not the cause: the file's name, paths, numbers, banners and echoed
input. *Details* may be: quotations, codes, other files' names and indented blocks. The rest is its *frame*, with
whatever a field's name marks as a code or a message. `error_groups` decides what the details are.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote

from batchmap.text import spellings

# A signature is a hash of the frame and then one of the details. The second has only 1,000 values, so that a million
# errors that each quote another value are quick to count.
GROUP_ID = re.compile(r"g[0-9a-f]{13}")
FRAME = slice(11)
_LONGEST_GIST = 400

# A signal stops a program in the middle of whatever it was saying. Only its own abort, 6, has a cause there.
_ENDING = re.compile(
    r"(\S+ was killed by signal (?!6\b)\d+)[:.].*|(\S+ (?:exited with code \d+|was killed by signal 6))(?:: |\.$)|",
    re.DOTALL,
)
# Each is taken out in turn.
_NOISE = [
    re.compile(each, re.MULTILINE)
    for each in (
        r"\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)",  # Colours.
        r"(?<=[\n\r])(?=[^\n\r]*\d)[^\n\r]*\r",  # Progress that was written over.
        r"\[[^][\n]* @ (?:0x)?[0-9a-f]+\] ?",  # The part that speaks, as in "[mp3 @ 0x55d0]".
        r"^(?:Press \[q\] to stop|(?:frame|size)= *\d).*",  # What ffmpeg says while all is well.
        # A banner, or a line whose start was cut off, and its indented lines.
        r"(?:\A…(?=.*\n(?s:.{200}))|^.*(?:©|\([cC]\) \d{4})).*\n(?:(?:[ \t].*\n)+(?=\S))?",
        # Echoed input: above a caret, beside its line's number, or below its place.
        r"(?<=\n)(?:.*\n[ \t]*[-.~]*\^[-~^]*(?= |$)|[ \t]*\d+ \|.*)|^\S+:\d+\n.*\n *$",
        r"^[ \t]*\n",  # Empty lines.
        # A long outline under a heading, which the program went on from, describes its input or its stack.
        r"(?<=:\n)(?=(?:[ \t].*\n){4})([ \t]+)[^-*\s].*\n\1[ \t].*\n(?:[ \t].*\n)*(?=\S)",
    )
]
# Other indented lines may be such a description too: several under a heading, or the stack of Java or JavaScript.
_BLOCK = re.compile(r"^\S.*:\n((?:[ \t]+[^-*\s].*\n){2,})(?=\S)|^([ \t]+at .*)", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<frame>(?i:[a-z]{0,12}(?:code|status)|errno|signal|rc|(?:http)?error(?=\ \d)|http(?:error|/[\d.]+)?)
            ["']?[ :=]{1,3}-?\d{1,5}\b
        | (?:["']?\b(?i:message|msg|reason|code)["']?[:=]\ ?|["']error["']:\ ?|\berror=|\b(?!Key)\w{0,40}Error\()["'])
    | (?P<value>(?:\b\w+://|(?<![\w/])[.~]*/)[^\s"'`,;)\]]*[\w/\0]
        | (?<![\w.+\0-])[\w.+\0-]+(?:(?:/[\w.+\0-]+){2,}|@[\w.-]+)
        | \b(?:[A-Z][a-z]{2},?\ +){1,2}\d\d?\b(?:\ [A-Z][a-z]{2}\ \d{4})?(?=\ \d\d:\d\d)
        | \0(?a:[\w.]*) | \bN/A\b | \b\w{0,20}value=.{0,400}?(?=,\ \w+=))
    | (?P<quoted>(?<![A-Za-z\d])b?(?:"(?:\\.|[^"\\]){0,400}"|[`'](?:\\.|[^\\]){0,400}?[`'](?![A-Za-z\d/\0]))
        | [\u2018“„«»「][^\u2018\u2019“”«»」]{0,400}[\u2019“”«»」])
    | (?P<code>(?<![\w.:-])[45]\d\d\b(?![.:]\d)|\b(?![a-f\d]+\b)[A-Za-z]{1,5}-?\d{1,5}\b
        | (?<![\w.+-])[\w.+-]+\.[a-z][a-z\d]{0,3}\b(?![.(]\w))
    | (?P<number>(?![A-Za-z\d]*(?:Error|Exception))[A-Za-z]*\d(?a:\w*(?:-\w+)*)(?:\ ?[kKMGT]i?B\b)?)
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
    frame, _, lines = parsed(error, key)
    return f"g{digest([frame])[:10]}{int(digest({line.details for line in lines} - {''}), 16) % 1000:03}"


def gist_of(error: str | None, key: str = "") -> str:
    """One line that gives an error's cause, in its own words."""
    return gists_of([(error, key)])[0]


def gists_of(errors: Sequence[tuple[str | None, str]]) -> list[str]:
    """For each error and its key, one line of what the fewest of the others say too."""
    read = [parsed(*each) for each in errors]
    saying = Counter(words for _, _, lines in read for words in {line.frame for line in lines})
    twins = Counter((frame, its) for frame, _, lines in read for its in {None, *(x[1:] for x in lines)})
    gists = []
    for frame, ending, lines in read:
        # A heading says less than what follows it.
        ranks = {x: (x.frame in ("", "#"), saying[x.frame], x.text.endswith(":")) for x in lines}
        rarest = list({x.frame: x for x in lines if ranks[x] == min(ranks.values())}.values())
        # Errors with one frame differ in their details.
        own = [x for x in lines if twins[frame, x[1:]] < twins[frame, None]]
        outer = [x for x in rarest if not x.text[0].isspace()]
        chosen = {*list(dict.fromkeys([*outer[:2], *outer[-2:], *rarest[:3]]))[:4], *own[:1]}
        said = dict.fromkeys(" ".join(x.text.split()) for x in lines if x in chosen)
        half = _LONGEST_GIST // 2 // max(len(said), 1)
        words = " … ".join(x if len(x) <= 2 * half else f"{x[:half]}…{x[-half:]}" for x in said)
        gists.append(
            ": ".join(filter(None, [ending, words])) if words else f"{ending or 'No error was recorded'}."
        )
    return gists


def parsed(error: str | None, key: str) -> tuple[str, str, list[Line]]:
    """The error's frame, how its program ended, and each line that may tell why."""
    _, killed, exited, text = _ENDING.split(error or "", maxsplit=1)
    for noise in _NOISE:
        text = noise.sub("", text)
    names, ending = _names_of(key), killed or exited or ""
    blocks = {line for block in _BLOCK.findall(text) for line in "".join(block).splitlines()}
    lines = [_line(each, names, each in blocks) for each in text.splitlines() if any(map(str.isalnum, each))]
    # Neither the order of lines counts, nor how often one comes.
    return " \n ".join([ending, *sorted({line.frame for line in lines} - {"", "#"}), ""]), ending, lines


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sorted(parts)).encode(errors="replace")).hexdigest()


def _line(text: str, names: list[str], is_detail: bool) -> Line:
    bare = text
    for name in names:
        bare = bare.replace(name, "\0")
    tokens = [(found.lastgroup, found[0]) for found in _TOKEN.finditer(bare)]
    # "1 row" and "2 rows" are alike.
    words = " ".join(word.removesuffix("s") if kind in (None, "frame") else "#" for kind, word in tokens)
    words = re.sub(r"#[ #]*#", "#", " ".join(words.split()))
    # A quoted path or number is still a value.
    details = (
        word
        for kind, word in tokens
        if kind in ("code", "quoted") and not re.search(r"[\0/]|^\W[\d.-]+\W$", word)
    )
    return Line(text, "", words) if is_detail else Line(text, words, " ".join(details))


def _names_of(key: str) -> list[str]:
    """The ways in which a program may name the item, the longest first."""
    *folders, name = key.rstrip("/").split("/")
    parts = [name.rpartition(".")[0], name.partition(".")[0], *(each for each in folders if " " in each)]
    names = (form for each in (key, name, quote(name, errors="replace"), *parts) for form in spellings(each))
    # A plain word or number may be the program's own: map.mp4 must not change "Stream map", nor 404.html a status.
    own = {each for each in names if not re.fullmatch(r"[^\W\d_]*|\d*|\W*", each)}
    return sorted(own, key=lambda each: (-len(each), each))
