"""Globs over keys, and the pattern of a source. `*` stays in one folder and `**` crosses them.

`matcher` tests names. A glob is taken apart in three steps, each finer than the last: `alternatives` expands
its braces, `levels` also cuts it at slashes, and `pieces` gives its single characters and wildcards.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, repeat
from operator import methodcaller
from pathlib import Path
from typing import Literal, NamedTuple, cast

from batchmap.errors import ConfigError
from batchmap.sources.companions import ReadyWhen, ready_when_of
from batchmap.storage import checked, parse

Glob = str | os.PathLike[str]
PieceKind = Literal["text", "one", "set", "star", "globstar"]

_PIECE = re.compile(
    r"(?P<globstar>\*\*+/*)|(?P<star>\*)|(?P<one>\?)|(?P<set>\[(?:(?:[^!^][^]]*|[^]]+)\])?)|\\?(?P<text>.)",
    re.DOTALL,
)
_LITERAL_START = re.compile(r"\A((?:\\.|[^*?\[{\\])*)", re.DOTALL)
_ANY_DEPTH_BY_ENDING = re.compile(r"\*\*(?:/\*)?([^*?\[{\\/]*)")
_MOST_PREFIXES = 32
_DEEPEST_BRACES = 20
TEMPLATE = re.compile(r"(?<!\\)\{[{%]")
_TEMPLATE_TAG = re.compile(r"(?<!\\)\{[{%].*?[%}]\}", re.DOTALL)
# Template variables that follow the run's logical date, and all that hold a date.
_LOGICAL = r"(\w+_)?(ds|ts)(_nodash\w*)?|logical_date|\w*execution_date"
LOGICAL_DATE_VARIABLE = re.compile(rf"\{{[{{%][^}}|]*(?<![\w.])({_LOGICAL})\b")
DATE_VARIABLE = re.compile(rf"\{{[{{%][^}}]*(?<![\w.])({_LOGICAL}|\w*data_interval_\w+)\b")
_OR_ALL_INSIDE = "{,/**}"
_DOT_FOLDER = re.compile(r"(?<![^/])(\.\.?)(?![^/])")
# Scraps are the temporary files of other tools, which no listing gives.
# Only names that a tool reserves are here. `*.tmp` or `*.part` could be anyone's data, and `exclude=` covers those.
# Each key is plain text from the name, which is far quicker to search a whole page for than the expression.
_SCRAPS = {
    "$": r"_\$folder\$\Z",  # Hadoop and EMR
    "tmp/parallel_": r"(?:\A|/)(?:gcloud|gsutil)/tmp/parallel_composite_uploads/",
    ".gcsfuse_tmp/": r"(?:\A|/)\.gcsfuse_tmp/",
    "_.gstmp": r"_\.gstmp\Z",  # gcloud's and gsutil's downloads
    "_temporary/": r"(?:\A|/)_temporary/\d+/",  # Spark's and Hadoop's output, before it is committed
    "._COPYING_": r"\._COPYING_\Z",  # hadoop fs -put
    ".filepart": r"\.filepart\Z",  # WinSCP's transfers
    ".batchmap-output": r"(?:\A|/)\.batchmap-outputs?(?:/|\Z)",  # our record of which input made an output
    ".batchmap-moving-": r"(?:\A|/)\.batchmap-moving-[^/]*\Z",  # a file that we are moving
}

is_scrap = re.compile("|".join(_SCRAPS.values())).search


class Piece(NamedTuple):
    """One character or wildcard of a glob.

    | `kind` | `text` |
    |---|---|
    | `text` | The character, without its backslash |
    | `one`, `star` | `?` and `*` |
    | `globstar` | Two or more stars, and any slashes after them |
    | `set` | From `[` to the first `]` that could close it, or a lone `[` |
    """

    kind: PieceKind
    text: str

    @property
    def example(self) -> str:
        """Text that it matches. For a negated set, that is a guess."""
        if self.kind == "text" or self.text == "[":
            return self.text
        if self.kind == "set":
            return "x" if self.text[1] in "!^" else self.text[1]
        return "x" + self.text.lstrip("*?")


def escape(text: str) -> str:
    """The glob that matches just this text."""
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", text)


def unescape(glob: str) -> str:
    return re.sub(r"\\(.)", r"\1", glob, flags=re.DOTALL)


def refuse_missing_name(path: str, setting: str) -> None:
    """Refuse a path with a gap, such as an empty value leaves where Python or a shell put the path together."""
    service, _, rest = parse(_TEMPLATE_TAG.sub("x", path))
    # A bucket takes a doubled slash as it is, until the first wildcard.
    keeps_slashes = service.has_buckets
    while parse(rest).scheme:  # A name may itself hold an address.
        keeps_slashes, rest = False, parse(rest).rest
    if re.search(r"[*?\]}].*//" if keeps_slashes else r"//|\A/(\*|\Z)", rest):
        raise ConfigError(
            f"{setting} is {path!r}, as if a value in it were empty. Give the folder's name, "
            "with one slash between names."
        )


def literal_start(glob: str) -> tuple[str, str]:
    """The plain text before the first wildcard, and the rest."""
    _, start, rest = _LITERAL_START.split(glob, maxsplit=1)
    return unescape(start), rest


def matcher(globs: Sequence[str], *, ignore_case: bool = False) -> Callable[[str], object]:
    """A test of whether a whole name matches any of the globs. Raises `ConfigError` for one that is too complex."""
    from wcmatch import glob

    for each in globs:
        _refuse_deep_braces(each)
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
    try:
        expressions = glob.translate([_spell_out_globstars(each) for each in globs], flags=flags)[0]
    except Exception as error:  # wcmatch exports no type for "too many alternatives".
        raise ConfigError(f"Cannot use the pattern {globs[0]!r}: {error}. Simplify it.") from None
    match = re.compile("|".join(expressions) or "(?!)", re.IGNORECASE if ignore_case else 0).match
    # In a bucket "." and ".." are names like any other, but no glob library lets a wildcard match them.
    return lambda name: match(name) or ("./" in name and match(_DOT_FOLDER.sub(r"_\1", name)))


def as_globs(exclude: Glob | Iterable[Glob | None] | None) -> list[str]:
    """The globs in what was given for `exclude=`. A blank one, as from an unset Variable, excludes nothing."""
    given = exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str | bytes) else [exclude]
    globs = []
    for each in given:
        if not isinstance(each, str | os.PathLike | None):
            raise ConfigError(f"exclude= holds {each!r}. Give a glob such as '*.tmp', or a list of them.")
        globs.append(escape(os.fspath(each)) if isinstance(each, os.PathLike) else each or "")
    return [each for each in globs if each.strip()]


def alternatives(glob: str) -> list[str]:
    """The globs without braces that it stands for. Give it to `matcher` first, which refuses too many."""
    import bracex

    return list(bracex.expand(glob, keep_escapes=True))


def levels(glob: str) -> set[tuple[str, ...]]:
    """Each of its alternatives, as one glob for each level of folders. `**` is always a level by itself."""
    expanded = alternatives(_spell_out_globstars(glob))
    return {tuple(re.findall(r"(?:\\[^/]|[^/\\])+", each)) for each in expanded}


def pieces(glob: str) -> Iterator[Piece]:
    """The characters and wildcards of one alternative, in order. Braces are plain text here."""
    for found in _PIECE.finditer(glob):
        kind = cast(PieceKind, found.lastgroup)
        yield Piece(kind, found[kind])


@dataclass(frozen=True)
class Pattern:
    """A glob split at the last folder that holds no wildcard."""

    root: str
    glob: str
    exclude: tuple[str, ...] = ()
    # For a dated pattern: the part that must exist. A day without files has no folder.
    fixed_root: str | None = None
    # A listing also gives the files that are named like these companions.
    ready_when: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, exclude: Sequence[str] = (), ready_when: tuple[str, ...] = ()) -> Pattern:
        literal, rest = literal_start(text)
        folder, slash, name = literal.rpartition("/")
        if not rest:  # No wildcard: a file, or a folder with all that it holds.
            rest = _OR_ALL_INSIDE if name else "**"
        return cls(folder + slash, escape(name) + rest, tuple(as_globs(exclude)), ready_when=ready_when)

    @property
    def companions(self) -> ReadyWhen:
        return ready_when_of(self.ready_when)

    @property
    def prefix(self) -> str:
        """What every match starts with."""
        return self.root + literal_start(self.glob)[0]

    @property
    def prefixes(self) -> list[str]:
        """What a match may start with, so that `{2025,2026}/**` lists two folders and not the bucket."""
        starts: list[str] = []
        for start in sorted(self._starts()):
            if not starts or not start.startswith(starts[-1]):
                starts.append(start)
        if len(starts) > _MOST_PREFIXES:
            return [self.root if self.ready_when else self.prefix]
        return starts

    def _starts(self) -> Iterator[str]:
        for start, rest in map(literal_start, self._alternatives):
            # An empty alternative, as in `a/{,old}/*`, leaves a doubled slash, which matches a single one.
            yield self.root + re.sub(r"(\A|/)/.*", r"\1", start, flags=re.DOTALL)
            may_end_in_a_name = "/" not in rest or rest.startswith("**")
            if self.ready_when and may_end_in_a_name:
                yield from self.companions.starts_of_companions(self.root + start)

    @cached_property
    def _alternatives(self) -> list[str]:
        matcher([self.glob])  # Raises if there are too many.
        return alternatives(self.glob)

    def examples(self) -> list[str]:
        """A key for each alternative of the glob. Exclusions are not considered."""
        globs = ("/".join(each) for each in levels(self.glob))
        return [self.root + "".join(piece.example for piece in pieces(glob)) for glob in globs]

    def tails(self, parts: int) -> list[str]:
        """Globs for the last `parts` levels of a key. Every key of the pattern matches one of them."""
        root = [escape(part) for part in self.root.split("/") if part]
        tails = ("/".join([*root, *each][-parts:]) for each in levels(self.glob))
        return [tail[max(tail.rfind("**"), 0) :] for tail in tails]

    @property
    def is_shallow(self) -> bool:
        """Whether every match lies directly in the root."""
        return "**" not in self.glob and "/" not in self.glob

    @cached_property
    def _endings(self) -> tuple[str, ...] | None:
        """If the glob is like the usual `**/*.mp4`, the endings that it matches. Those need no regular expression."""
        found = [_ANY_DEPTH_BY_ENDING.fullmatch(each) for each in self._alternatives]
        return tuple(each[1] for each in found if each) if all(found) else None

    @cached_property
    def includes(self) -> Callable[[str], object]:
        if self._endings:
            return methodcaller("endswith", self._endings)
        # In `{,old}/*`, the slash after the empty alternative is the root's own.
        return matcher([self.glob, *(each[1:] for each in self._alternatives if each.startswith("/"))])

    def select(self, names: list[str], root_length: int) -> list[object]:
        """For each name, whether a listing gives it. One that ends in a slash is a folder, or its placeholder."""
        may_hold_scraps = any(map("".join(names).__contains__, _SCRAPS))
        if self._endings and all(self._endings) and not self.exclude and not may_hold_scraps:
            return self.or_companions(names, list(map(str.endswith, names, repeat(self._endings))))
        matches = self.matches if may_hold_scraps else self._asks_for
        return self.or_companions(names, [name[-1] != "/" and matches(name[root_length:]) for name in names])

    def or_companions(self, names: list[str], wanted: list[object]) -> list[object]:
        """`wanted`, but also true for each name that resembles a companion."""
        if not self.ready_when:
            return wanted
        resembles = self.companions.resembles
        return [is_wanted or resembles(name) for name, is_wanted in zip(names, wanted, strict=True)]

    def takes(self, key: str) -> bool:
        """Whether a listing would show this key."""
        return key.startswith(self.root) and bool(self.select([key], len(self.root))[0])

    @property
    def is_literal(self) -> bool:
        """Whether it has no wildcard, and so names one file or one folder."""
        return literal_start(self.glob)[1] == _OR_ALL_INSIDE

    @property
    def folder(self) -> str:
        """The root or, with no wildcard, the whole address taken as a folder."""
        return f"{self.prefix}/" if self.is_literal else self.root

    @cached_property
    def exclusions(self) -> list[str]:
        """As in .gitignore, an exclusion with no slash applies at any depth, and covers a folder's files."""
        inside = self.glob.removesuffix(_OR_ALL_INSIDE) + "/" if self.is_literal else ""
        # Under the file system's root, a leading slash alone does not make a whole path.
        roots = [f"/{inside}"] if self.root == "/" else [self.root, escape(self.root)]
        globs = []
        for each in self.exclude:
            if root := next(filter(each.startswith, roots), None):
                glob = each[1:] if self.root == "/" else each.removeprefix(root)
            elif "/" in each.rstrip("/"):
                glob = inside + each.removeprefix("./").lstrip("/")
            else:
                glob = f"{inside}**/{each}"
            globs.append(glob.rstrip("/") + _OR_ALL_INSIDE)
        return globs

    @cached_property
    def excludes(self) -> Callable[[str], object]:
        return matcher(self.exclusions)

    def near_miss(self, keys: Sequence[str]) -> Literal["root", "case", "depth"] | None:
        """The usual mistake that would explain why the glob takes none of these keys."""
        if not (names := [key.removeprefix(self.root) for key in keys if key.startswith(self.root)]):
            return "root"
        if any(map(matcher([self.glob], ignore_case=True), names)):
            return "case"
        return "depth" if any(map(matcher([f"**/{self.glob}"]), names)) else None

    @cached_property
    def matches(self) -> Callable[[str], object]:
        """Test a name relative to the root."""
        asks_for = self._asks_for
        return lambda name: asks_for(name) and not is_scrap(name)

    @cached_property
    def _asks_for(self) -> Callable[[str], object]:
        includes = self.includes
        if not self.exclude:
            return includes
        excludes = self.excludes
        return lambda name: includes(name) and not excludes(name)


def normalise(pattern: str) -> str:
    """The one spelling of a pattern, because keys are built from it."""
    if not pattern:
        raise ConfigError("The pattern in Files() is empty. Give one such as 'gs://bucket/videos/**/*.mp4'.")
    if TEMPLATE.match(pattern):  # It is normalised again once rendered.
        return pattern
    address = checked(pattern, "list")
    if address.is_local:
        literal, wild = literal_start(address.rest)
        folder, slash, name = literal.rpartition("/")
        if name in (".", "..", "~") and not wild:
            folder, slash, name = literal, "", ""
        # Not resolve(): it would do I/O, and pointing a link elsewhere would make every file new.
        absolute = os.path.normpath(Path(folder + slash).expanduser().absolute())
        return escape(f"{absolute.rstrip('/')}/{name}") + wild
    if TEMPLATE.search(address.bucket):
        return str(address)
    if not address.bucket or literal_start(address.bucket)[1]:
        raise ConfigError(
            f"The pattern {pattern!r} must name one {address.service.top}, as in 'gs://bucket/**/*.mp4'."
        )
    return f"{address.service.scheme}{address.bucket}/{address.name}"


def _refuse_deep_braces(glob: str) -> None:
    """Expanding braces recurses, and wcmatch takes a glob that overflows the stack for plain text."""
    steps = ({"{": 1, "}": -1}.get(token, 0) for token in re.findall(r"\\.|[{}]", glob, re.DOTALL))
    if max(accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0)) > _DEEPEST_BRACES:
        raise ConfigError(
            f"Cannot use the pattern {glob[:60]!r}…: its braces nest more than {_DEEPEST_BRACES} deep. "
            "Simplify it."
        )


def _spell_out_globstars(glob: str) -> str:
    """Make `**.mp4` cross folders as it does in gcloud; to wcmatch it would be `*.mp4`."""
    return re.sub(r"(?<=[^/\\*])\*\*+|(?<![^/])\*\*+(?=[^/*])", "{*,*/**/*}", glob)
