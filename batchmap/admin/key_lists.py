"""Keys from a list or a CSV, as people type or save them."""

from __future__ import annotations

import codecs
import csv
import io
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, repeat
from tempfile import SpooledTemporaryFile
from typing import IO, TYPE_CHECKING, NamedTuple

from batchmap.errors import ConfigError
from batchmap.records.changes import whole_key
from batchmap.records.rows import needs_guard
from batchmap.text import count

if TYPE_CHECKING:
    from batchmap.ledger import Ledger

LARGEST_LIST = 256_000_000
# The likeliest first.
_KEY_HEADERS = ("key", "uri", "gsutiluri", "path", "filepath", "url", "file", "filename", "object", "name")
_TO_KEEP = "If it is a key, start the list with a line that says key."
_DELIMITERS = ",;\t|"
_HEADER_ROWS = 20
# Of a list of any size, this much is in memory at a time.
_A_READ = 2**20
_TOTAL = re.compile(r"(grand |sub)?totals?(\s*[:,;|\t ][\d\W]*(files?|rows?)?)?", re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    cells: list[str]
    column: int
    delimiter: str


class KeyFile:
    """The keys in a saved file: one on each line, or a CSV with a column such as `key` or `path`.

    It is checked at once, and read anew for each iteration, so memory stays flat.
    A line that resembles a header or a total is a key after all if `is_known` says that the ledger has it.
    """

    def __init__(self, file: IO[bytes] | str, origin: str, is_known: Callable[[str], bool]) -> None:
        self._text = io.StringIO(file, newline="") if isinstance(file, str) else _as_text(file, origin)
        weakref.finalize(self, self._text.close)
        # What was left out that may have been meant as a key.
        self.remarks: list[str] = []
        self._count, last = 0, ""
        try:
            self._header = self._find_header(is_known)
            for last, _ in self._entries():  # noqa: B007 - the last one is wanted
                self._count += 1
        except csv.Error as error:
            raise ConfigError(f"{origin} is not valid CSV: {error}. Check its quotes.") from None
        says_all_are_keys = self._header and self._header.cells == ["key"]
        if not says_all_are_keys and _TOTAL.fullmatch(last) and not is_known(last):
            self.remarks.append(
                f"The last line, {last[:80]!r}, was taken for a total and left out. {_TO_KEEP}"
            )
            self._count -= 1
        if not self._count:
            advice = self.remarks or ["Give one on each line, or a CSV with a column named key."]
            raise ConfigError(" ".join([f"{origin} lists no keys.", *advice]))

    def __iter__(self) -> Iterator[str]:
        yield from (key for key, _ in islice(self._entries(), self._count))

    def whole(self) -> tuple[list[str], list[str] | None]:
        """The keys, and each one's scope where the list has that column, as an export does."""
        keys, scopes = zip(*islice(self._entries(), self._count), strict=True)
        return list(keys), None if scopes[0] is None else list(scopes)

    def _from_the_start(self) -> IO[str]:
        self._text.seek(0)
        if self._text.read(1) != "\ufeff":
            self._text.seek(0)
        return self._text

    def _find_header(self, is_known: Callable[[str], bool]) -> _Header | None:
        if (header := _likeliest_header(self._from_the_start().read(_A_READ))) is None:
            return None
        *title, heading = list(_plain(islice(self._from_the_start(), header.line + 1))) or [""]
        if is_known(heading):
            return None
        if title or (len(header.cells) == 1 and heading != "key"):
            above = f", with the {count(len(title), 'line')} above it" if title else ""
            self.remarks.append(
                f"The line {heading[:80]!r} was taken for a header and left out{above}. {_TO_KEEP}"
            )
        return header

    def _entries(self) -> Iterator[tuple[str, str | None]]:
        """Each key, and its scope if the list has that column."""
        text, header = self._from_the_start(), self._header
        first = header.line + 1 if header else 0
        if header is None or len(header.cells) == 1:  # Not read as CSV, since its names may hold commas.
            return zip(_plain(islice(text, first, None)), repeat(None))
        words = list(map(_word, header.cells))
        scope = words.index("scope") if "scope" in words else None
        return (
            (key, None if scope is None else _cell(row, scope))
            for row in islice(_rows(text, header.delimiter, strict=True), first, None)
            if (key := _cell(row, header.column))
        )


def known_keys(ledger: Ledger, name: str, keys: Collection[str]) -> set[str]:
    """Those that the pipeline has. This may come before a first run, and must not create a ledger."""
    from batchmap.ledger.queries import selecting

    return ledger.read(selecting.known_keys, name, keys) if ledger.condition().revision else set()


def is_known_to(ledger: Ledger, name: str, prefix: str | None = None) -> Callable[[str], bool]:
    """Whether the pipeline has the key that a line stands for. `prefix` is an import's."""
    return lambda line: bool(known_keys(ledger, name, [whole_key(line, prefix)]))


def _as_text(file: IO[bytes], origin: str) -> IO[str]:
    """A copy, since a pipe can be read only once, in the first encoding that fits all of it."""
    from bs4.dammit import EncodingDetector

    copy = SpooledTemporaryFile(_A_READ)  # noqa: SIM115 - it is closed with the text
    while data := file.read(_A_READ):
        copy.write(data)
        if copy.tell() > LARGEST_LIST:
            copy.close()
            raise ConfigError(f"{origin} is larger than {LARGEST_LIST // 10**6} MB. Split it, or use a glob.")
    copy.seek(0)
    # What spreadsheets write comes first: on a short list, a detector misreads even valid UTF-8.
    for encoding in EncodingDetector(copy.read(_A_READ), user_encodings=["utf-8", "windows-1252"]).encodings:
        copy.seek(0)
        with suppress(UnicodeError, LookupError):
            parts = codecs.iterdecode(iter(partial(copy.read, _A_READ), b""), encoding)
            if any("\x00" in part for part in parts):
                break
            return io.TextIOWrapper(copy, encoding, newline="")
    copy.close()
    raise ConfigError(f"{origin} is not a text file. Save it as CSV, or with one key on each line.")


def _plain(lines: Iterable[str]) -> Iterator[str]:
    return (key for line in lines if (key := _as_typed(_unquoted(line.rstrip("\r\n")))))


def _cell(row: list[str], column: int) -> str:
    return _as_typed(row[column]) if column < len(row) else ""


def _as_typed(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and needs_guard(cell[1:]) else cell.strip()


def _rows(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _word(cell: str) -> str:
    return re.sub(r"[\s_#-]", "", cell.lower()).removesuffix("s")


def _likeliest_header(text: str) -> _Header | None:
    """The header may stand below a title."""
    if re.match(r"key[\r\n]", text):  # This first line declares that every other is a key.
        return _Header(0, ["key"], 0, ",")
    heading_lines = _heading_lines(text)
    headers = [
        _Header(line, row, column, delimiter)
        for delimiter in _DELIMITERS
        for line, row in enumerate(islice(_rows(io.StringIO(text, newline=""), delimiter), _HEADER_ROWS))
        if len(row) > 1 or line in heading_lines
        for column, cell in enumerate(row)
        if _word(cell) in _KEY_HEADERS
    ]
    # Below a header of several cells, a word such as "file" is data.
    last = min((each.line for each in headers if len(each.cells) > 1), default=_HEADER_ROWS)
    return min(
        (each for each in headers if each.line <= last),
        key=lambda each: (_KEY_HEADERS.index(_word(each.cells[each.column])), each.line, -len(each.cells)),
        default=None,
    )


def _heading_lines(text: str) -> list[int]:
    """Where a lone word can be a heading: first, or after a title and a blank line. Elsewhere it is a key."""
    start = islice(io.StringIO(text, newline=""), _HEADER_ROWS)
    filled = [number for number, line in enumerate(start) if _unquoted(line).strip()][:2]
    return [number for number in filled if number - 1 not in filled]


def _unquoted(line: str) -> str:
    """A spreadsheet quotes a name that holds a comma, also in a sheet of one column."""
    quoted = '"' in line and re.fullmatch(r'\s*"(.*)"\s*', line)
    return quoted[1].replace('""', '"') if quoted else line
