"""A receipt's form, and the result that travels in it.

Each try of a job keeps a log with a line of JSON for each receipt, in pages. A write stores the current page
so far under a new name, so a reader needs only the longest copy of each page, however many writes there were.
On a disk the log is one file that grows, since making and deleting a file for each write is slow.
"""

from __future__ import annotations

import json
import re
import secrets
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from batchmap.errors import BatchmapError, ConfigError
from batchmap.model import PATIENCE, Fate, Verdict
from batchmap.text import storable
from batchmap.text.times import parse_duration

LARGEST_RESULT = 65_536
# Room for a result that another program has escaped and indented.
_LARGEST_WRITTEN_RESULT = 16 * LARGEST_RESULT
TOO_LARGE = f"it is larger than {LARGEST_RESULT:,} bytes of JSON. Write large data to an output."
_NUL = re.compile(r"(?<!\\)(\\\\)*\\u0000")
# The stages that a receipt can report before the verdict.
STARTED = "started"
# The handler has returned, so a crash from here on is not its doing.
PUBLISHING = "publishing"
# The item met a full disk, and will be tried again alone.
WAITING = "waiting"
# An older reader does not know these. So each is written as a plain failure, with its name in another field.
NEWER_FATES = (Fate.SKIPPED, Fate.REJECTED, Fate.LATER)
_NAME = re.compile(r"group-(\d+)-([0-9a-f]+)-(\d+)-(\d+)")
# Small, since every copy stays until the job is settled.
_PAGE_BYTES = 8 << 10


class _NotKept(BatchmapError):
    """Its text is the cause and the remedy."""


class Receipt(NamedTuple):
    position: int  # in the manifest
    news: Verdict | str  # or else a stage


class Written:
    """A result that is JSON already."""

    def __init__(self, data: bytes | str) -> None:
        self._data = data

    @classmethod
    def to_file(cls, path: Path) -> Written | None:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return cls(file.read(_LARGEST_WRITTEN_RESULT + 1))

    def value(self) -> object:
        if len(self._data) > _LARGEST_WRITTEN_RESULT:
            raise _NotKept(TOO_LARGE)
        return json.loads(self._data) if self._data.strip() else None


def verdict_on(value: object) -> Verdict:
    """The verdict on work that ended with this result. It raises nothing, whatever the value is."""
    try:
        return Verdict(Fate.DONE, result=_encoded(value.value() if isinstance(value, Written) else value))
    except _NotKept as error:
        return not_kept(str(error))
    except Exception as error:
        if isinstance(value, Written | Collection | SimpleNamespace) or _is_record(value):
            return not_kept(f"it is not JSON ({error}). Use text, numbers, dates, lists and dicts.")
        # Such as what `lambda item: subprocess.run(...)` returns without meaning to.
        why = f"an object of type {type(value).__name__} is not data."
        return Verdict(Fate.DONE, f"The file is done, but its result was not kept: {why}")


def not_kept(why: str) -> Verdict:
    return Verdict(Fate.REJECTED, f"The work ended, but its result cannot be kept: {why}")


def seconds_to_wait(delay: Any, setting: str) -> float | None:
    """From a duration, or from whatever a Retry-After header gives: seconds, a date, or None if it is missing."""
    from email.utils import parsedate_to_datetime

    if delay is None:
        return None
    try:
        wait = parse_duration(delay, setting)
    except ConfigError as error:
        try:
            date = parsedate_to_datetime(str(delay))
        except (ValueError, OverflowError):
            raise error from None
        wait = date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)
    if wait > PATIENCE:
        raise ConfigError(
            f"{setting} is {delay!r}, which is over {PATIENCE.days} days. Give the time to wait, not a timestamp."
        )
    return max(wait.total_seconds(), 0)


def plain(value: Any) -> object:
    """A row, table, array or scalar, as of NumPy, pandas or PyTorch, in Python's own types."""
    if type(value).__name__ == "NAType":  # What pandas has for a missing value.
        return None
    if hasattr(value, "keys"):
        return dict(value)
    if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
        value = value.astype(str)  # Or a time in nanoseconds would become a bare number.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


class Log:
    """Turns groups of receipts from one try of a job into files. It is for one thread at a time."""

    def __init__(self, earlier_tries: int) -> None:
        # The random part keeps a try that was taken for dead from writing over its successor.
        self._prefix = f"group-{earlier_tries + 1}-{secrets.token_hex(4)}"
        self._page, self._data = 0, b""

    def add(self, receipts: Iterable[Receipt]) -> tuple[str, bytes]:
        if len(self._data) >= _PAGE_BYTES:
            self._page, self._data = self._page + 1, b""
        self._data += b"".join(map(_line, receipts))
        return f"{self._prefix}-{self._page}-{len(self._data)}", self._data

    def ending(self, receipts: Iterable[Receipt]) -> tuple[str, bytes]:
        """What to append to the one file. It starts a line, in case a full disk cut the last one short."""
        return f"{self._prefix}-0-0", b"\n" + b"".join(map(_line, receipts))


def pages_by_try(names: Iterable[str]) -> list[list[str]]:
    """The files that hold all there is to read, in the order of writing."""
    found = [match for match in map(_NAME.fullmatch, names) if match]
    tries: dict[tuple[int, str], dict[int, str]] = {}
    for match in sorted(found, key=lambda each: (int(each[1]), int(each[3]), int(each[4]))):
        tries.setdefault((int(match[1]), match[2]), {})[int(match[3])] = match[0]
    return [list(pages.values()) for pages in tries.values()]


def receipts_in(pages: Iterable[bytes | None]) -> Iterator[Receipt]:
    for page in pages:
        for line in filter(None, (page or b"").splitlines()):
            with suppress(ValueError, LookupError, TypeError):  # A damaged line proves nothing.
                yield _receipt(json.loads(line))


def fields_of(verdict: Verdict) -> dict[str, Any]:
    fields = verdict._asdict() | {
        "error": verdict.error and storable(verdict.error),
        "empty": verdict.empty or None,
    }
    if verdict.fate in NEWER_FATES:
        fields |= {"fate": Fate.FAILED, "verdict": verdict.fate}
    return {name: value for name, value in fields.items() if value is not None}


def fate_in(fields: dict[str, Any], written_as: Fate) -> Fate:
    return Fate(fields["verdict"]) if fields.get("verdict") in NEWER_FATES else written_as


def _small_and_plain(value: object) -> object:
    """`plain`, but it refuses a large array, which as a list would take many times its memory."""
    if isinstance(size := getattr(value, "size", None), int) and size > LARGEST_RESULT:
        raise TypeError(f"it holds a {type(value).__name__} of size {size:,}, which belongs in an output")
    return _without_nat(vars(value) if isinstance(value, SimpleNamespace) else plain(value))


def _without_nat(value: object) -> object:
    """Replace pandas' NaT by None. It is a datetime, so the encoder would never pass it to the fallback."""
    if "pandas" not in sys.modules:
        return value
    if isinstance(value, dict):
        return {key: _without_nat(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nat, value))
    return None if type(value).__name__ == "NaTType" else value


def _refuse_equal_keys(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise _NotKept("two keys of a dict are the same as text, as 1 and '1' are. Use only text keys.")


def _is_record(value: object) -> bool:
    return any(hasattr(type(value), name) for name in ("__dataclass_fields__", "__pydantic_serializer__"))


def _encoded(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, Iterator):  # A cursor or an open file, which encoding would read to its end.
        raise TypeError("it is an iterator")
    from pydantic_core import to_json

    data = to_json(_without_nat(value), inf_nan_mode="null", fallback=_small_and_plain)
    if len(data) > LARGEST_RESULT:
        raise _NotKept(TOO_LARGE)
    if _NUL.search(text := data.decode()):
        raise _NotKept("it holds a NUL character, which PostgreSQL's JSON refuses. Remove or encode it.")
    json.loads(text, object_pairs_hook=_refuse_equal_keys, parse_int=str)
    return None if text == "null" else text


def _line(receipt: Receipt) -> bytes:
    news = receipt.news
    fields = {"item": receipt.position, **({"stage": news} if isinstance(news, str) else fields_of(news))}
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _receipt(fields: dict[str, Any]) -> Receipt:
    if "stage" in fields:
        return Receipt(int(fields["item"]), str(fields["stage"]))
    details = {name: fields[name] for name in Verdict._fields if name in fields and name != "fate"}
    return Receipt(int(fields["item"]), Verdict(fate_in(fields, Fate(fields["fate"])), **details))
