"""The placeholders in a command, and telling a wrong guess at one from a program's own braces."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from batchmap.model import UNVERSIONED
from batchmap.storage import is_whole
from batchmap.text.braces import Pair, pairs_in, rewritten
from batchmap.worker.item import Blocked, WorkItem

FIELDS: dict[str, Callable[[WorkItem], object]] = {
    "key": lambda item: item.key,
    "item": lambda item: item.key,
    "name": lambda item: item.name,
    "stem": lambda item: PurePosixPath(item.name).stem,
    "key_hash": lambda item: hashlib.sha256(item.key.encode()).hexdigest()[:12],
    "version": lambda item: item.version,
    "size": lambda item: item.size,
    "idempotency_key": lambda item: item.idempotency_key,
    "interval_start": lambda item: item.interval.start.isoformat() if item.interval else "",
    "interval_end": lambda item: item.interval.end.isoformat() if item.interval else "",
    "ds": lambda item: item.interval.start.date() if item.interval else "",
    # These need the source's pattern, which the manifest of an older scheduler lacks.
    "relpath": lambda item: item.relpath,
    "reldir": lambda item: item.reldir,
}
_PARTS_OF_A_PATH = ("name", "stem", "relpath", "reldir")
NAMES = ("path", "url", "out", "result", "companion", *FIELDS)
# Common words, which programs also use for their own variables. A near miss of one is not taken for a typo.
_EVERYDAY = ("url", "out", "result", "companion")
_OFTEN_MISSPELT = [name for name in NAMES if name not in _EVERYDAY]
# What other tools call such values, in lower case and without separators.
_GUESS = re.compile(
    "(in|input|out|output|src|source|dest|dst|full|abs|rel|base|local|file|item|object|blob|dir|gcs|s3)?"
    "(file|path|name|filename|filepath|stem|key|dir|uri|url|ext)s?"
    "|in|out|inputs?|outputs?|src|source|dest|dst|base|extension|suffix|directory|folder|parent|object|blob"
    "|results?|bucket|hash|date|dsnodash|companions?|sidecars?"
)
# A name between braces, with what other tools allow after it, as in { name }, {path.stem} and {name!r}.
_NAME = re.compile(r" *([A-Za-z][\w-]*)(?:\.\w+|![rs])*(?:\.{3})? *")
# Programs whose arguments are scripts full of braces, so no guess at a placeholder is refused there.
_LANGUAGES = ("awk", "gawk", "mawk", "jq", "yq")
_F_STRING = re.compile(r"""[\s(=,]r?fr?["']""")
_WHOLE_F_STRING = re.compile(r"""[\s(=,]r?fr?("{3}|'{3}|["'])(?:\\.|[^\\])*?\1""", re.DOTALL)
_WHOLE_RELDIR = re.compile(r"(?<![^/=])\{reldir\}/")
_TAKE_EMPTY_BRACES = ("find", "xargs", "parallel", "fd")


def keeping_own_braces(command: Sequence[str]) -> list[str]:
    """Escape the everyday names where they are a jq filter's fields or an f-string's variables."""

    def escaped(pair: Pair) -> str | None:
        needs_it = pair.inside in _EVERYDAY and pair.before != "\\"
        return pair.filled(f"\\{{{pair.inside}}}") if needs_it else None

    if PurePosixPath(command[0]).name in ("jq", "yq"):
        return [rewritten(word, escaped) for word in command]
    return [_WHOLE_F_STRING.sub(lambda found: rewritten(found[0], escaped), word) for word in command]


def field(name: str, item: WorkItem) -> str:
    """What a placeholder that describes the item stands for."""
    if name in _PARTS_OF_A_PATH and _is_structured(item.key):
        raise Blocked(
            f"{{{name}}} is part of a file's path, but this value from Items() is a dict or a list. "
            "Name its output by {key_hash} or {idempotency_key}. A command gets its JSON as {item}."
        )
    return str(FIELDS[name](item) if name in FIELDS else getattr(item, name))


def fill(argument: str, item: WorkItem, result: Path | None = None) -> str:
    """One pass, so that a placeholder inside a file's name stays text."""

    def value(name: str) -> str:
        if name == "result":
            return str(result)
        if name == "companion":
            if not item.companions:
                raise Blocked("{companion} needs a companion. Give one, such as ready_when='{stem}.json'.")
            return str(item.companions[0])
        return field(name, item)

    if "{reldir}/" in argument and uses(argument, "reldir") and not item.reldir:
        argument = _WHOLE_RELDIR.sub("", argument)
    filled = substitute(argument, NAMES, value)
    is_file = item.version != UNVERSIONED and is_whole(item.key)
    looks_like_an_option = filled.startswith("-") and not argument.startswith("-") and is_file
    return f"./{filled}" if looks_like_an_option else filled


def substitute(argument: str, names: Collection[str], value: Callable[[str], str]) -> str:
    """Fill in these placeholders, and drop the backslash from what would otherwise be filled or refused."""

    def replace(pair: Pair) -> str | None:
        if pair.escape:
            return pair.prefix + pair.text if _resembles_one(pair) else None
        is_ours = pair.inside in names and pair.prefix not in ("$", "%")
        return pair.filled(value(pair.inside)) if is_ours else None

    return rewritten(argument, replace)


def uses(argument: str, name: str) -> bool:
    return substitute(argument, [name], lambda _: "") != substitute(argument, [name], lambda _: "?")


def has_placeholder(argument: str) -> bool:
    return any(pair.inside in NAMES and not pair.escape for pair in pairs_in(argument))


def lookalikes(argument: str) -> Iterator[tuple[str, str]]:
    """Each placeholder or guess at one, as written, and its bare name."""
    if _F_STRING.search(argument):  # Python fills those in, or fails.
        return
    for pair in pairs_in(argument):
        # Within a script, `{ name }` is jq or awk.
        in_a_script = " " in pair.inside and pair.before != "{" and " " in argument.replace(pair.text, "")
        if pair.inside and not (pair.prefix or pair.escape or in_a_script) and _resembles_one(pair):
            yield pair.text, _name_in(pair)


def wrong_placeholder(command: Sequence[str]) -> str | None:
    """Why this command would not get the files that its author meant it to."""
    programs = {PurePosixPath(word).name for word in command}
    if PurePosixPath(command[0]).name in _LANGUAGES:
        return None
    wrong = [text for word in command[1:] for text, _ in lookalikes(word) if text[1:-1] not in NAMES]
    if "{}" in command and programs.isdisjoint(_TAKE_EMPTY_BRACES) and not any(map(has_placeholder, command)):
        wrong.append("{}")
    if not wrong:
        return None
    return (
        f"{wrong[0]} is not a placeholder, so every file would get that same text. Use one of "
        f"{', '.join(f'{{{name}}}' for name in NAMES)}. If the braces are meant for the program, write \\{wrong[0]}."
    )


def is_spelt_like(name: str, names: Collection[str]) -> bool:
    from difflib import get_close_matches

    return bool(get_close_matches(name.lower(), names, 1, 0.75))


def _name_in(pair: Pair) -> str:
    return found[1] if (found := _NAME.fullmatch(pair.inside)) else ""


def _resembles_one(pair: Pair) -> bool:
    """Whether it is a placeholder, or what someone might write for one."""
    if not (name := _name_in(pair)):
        return not pair.inside
    return bool(_GUESS.fullmatch(re.sub("[_-]", "", name.lower()))) or is_spelt_like(name, _OFTEN_MISSPELT)


def _is_structured(value: str) -> bool:
    try:
        return value.lstrip().startswith(("{", "[")) and json.loads(value) is not None
    except ValueError:
        return False
