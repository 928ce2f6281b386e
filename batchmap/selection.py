"""Which of a pipeline's items a query or an action concerns."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Final
from urllib.parse import quote

from batchmap.errors import ConfigError
from batchmap.model import State
from batchmap.text import count, printable
from batchmap.text.error_kinds import GROUP_ID
from batchmap.text.times import parse_moment, show_moment

LONGEST_FILTER = 2000
# An image with its digest fits, and PostgreSQL can still index it.
LONGEST_RELEASE = 500
SHOWN = 10
# Not a state of its own: the pending and running items that have failed before.
RETRYING: Final = "retrying"
# Nor is this: the pending items that wait for a companion.
UNREADY: Final = "unready"
STATE_WORDS = (*State, RETRYING, UNREADY)


@dataclass(frozen=True)
class Selection:
    """Items that pass every filter given. With none, all of them.

    Args:
        states: Any of these states. "retrying" means items that have failed and wait for, or are in, a retry.
            "unready" means those that wait for a companion.
        match: A glob, as in `Files`. Unless it starts with `/` or a scheme it applies at any depth,
            and a folder covers its files.
        contains: Text in the key, with A to Z in either case.
        since: The item last changed at or after this time.
        until: The item last changed before this time.
        run: The id of a run that claimed the item.
        dag, batch: With `run`, only that DAG's run, and only that batch of it.
        error: Text in the item's last error, with A to Z in either case.
        group: The id of a failure group, as in `FailureGroup.id`.
        keys: These keys. The end of one, such as a file's name, is enough if it fits no other. An empty
            tuple selects nothing.
        scopes: One for each key, as in `ItemRecord.scope`. Without them, a key of `Items` selects its
            row in every data interval.
        previewed_at: Leave out what has changed since a preview at this time.
        previewed_files: How many files that preview would have changed, to tell what was left out.
        release: The release of the item's latest attempt. An image's tag, or the start of its digest, is
            enough if it fits no other. One that the pipeline never ran raises `NotFound`.
    """

    states: tuple[str, ...] = ()
    match: str | None = None
    contains: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    run: str | None = None
    error: str | None = None
    keys: tuple[str, ...] | None = None
    scopes: tuple[str, ...] | None = None
    group: str | None = None
    dag: str | None = None
    batch: str | None = None
    previewed_at: datetime | None = None
    previewed_files: int | None = None
    release: str | None = None

    def __post_init__(self) -> None:
        for name in ("match", "contains", "run", "dag", "batch", "error", "release"):
            check_text(getattr(self, name) or "", f"The {name} filter")
        if self.release is not None and not self.release.strip():
            raise ConfigError("The release filter is empty. Give a release, or leave it out.")
        if self.group is not None and not GROUP_ID.fullmatch(self.group):
            raise ConfigError(
                f"{self.group[:40]!r} is not the id of a failure group. Copy one from the list of failures."
            )
        if (self.dag or self.batch) and not self.run:
            raise ConfigError("A DAG or a batch only narrows a run down. Give the run's id too.")
        for key in self.keys or ():
            check_text(key, "A key", longest=None)
        if self.scopes is not None and (self.keys is None or len(self.keys) != len(self.scopes)):
            raise ConfigError(
                "A scope selects one row of a key. Give one scope for each key, or none at all."
            )
        for scope in set(self.scopes or ()):
            check_text(scope, "A scope")
        if self.since and self.until and self.since >= self.until:
            raise ConfigError(
                f"Nothing lies between since ({show_moment(self.since)}) and until ({show_moment(self.until)}). "
                "A date means the start of that day, so for one day give the next as until."
            )

    @classmethod
    def parse(
        cls,
        *,
        states: str | Iterable[str] | None = None,
        match: str | None = None,
        contains: str | None = None,
        since: str | None = None,
        until: str | None = None,
        run: str | None = None,
        dag: str | None = None,
        batch: str | None = None,
        error: str | None = None,
        group: str | None = None,
        release: str | None = None,
        keys: Iterable[str] | None = None,
        scopes: Iterable[str] | None = None,
        previewed_at: str | None = None,
        previewed_files: int | None = None,
        zone: tzinfo = UTC,
    ) -> Selection:
        """From text as typed, where blank means not given. Times that name no zone are in `zone`."""
        now = datetime.now(UTC)
        since, until = _given(since), _given(until)
        return cls(
            states=_states(states or ()),
            match=_given(match),
            contains=_given(contains),
            since=parse_moment(since, "since", now, zone) if since else None,
            until=parse_moment(until, "until", now, zone) if until else None,
            run=_given(run),
            dag=_given(dag),
            batch=_given(batch),
            error=_given(error),
            release=_given(release),
            group=(group := _given(group)) and (group.strip("'\"`:. ").lower() or group),
            keys=None
            if keys is None
            else tuple(map(as_stored, dict.fromkeys(keys) if scopes is None else keys)),
            scopes=None if scopes is None else tuple(scopes),
            previewed_at=datetime.fromisoformat(previewed_at) if previewed_at else None,
            previewed_files=previewed_files,
        )

    @property
    def is_everything(self) -> bool:
        return self == Selection()

    @property
    def hints_when_empty(self) -> list[str]:
        """Why it may have matched nothing."""
        if State.FAILED not in self.states or {RETRYING, State.PENDING} & set(self.states):
            return []
        return [
            f"A file is failed only after its last attempt. Until then, select it by the state {RETRYING}."
        ]

    def describe(self, zone: tzinfo = UTC) -> str:
        """The filters as they were understood, such as "failed, matching *.mp4"."""
        filters = [
            " or ".join(self.states),
            self.match and f"matching {self.match}",
            self.contains and f'with "{self.contains}" in the key',
            self.since and f"last changed since {show_moment(self.since, zone)}",
            self.until and f"last changed before {show_moment(self.until, zone)}",
            self.run and f"claimed by run {self.run}" + (f" of DAG {self.dag}" if self.dag else ""),
            self.batch and f"in batch {self.batch}",
            self.error and f'with "{self.error}" in the error',
            self.group and f"in failure group {self.group}",
            self.release and f"last tried by release {self.release}",
        ]
        named = self.keys is not None and "among " * any(filters) + count(len(self.keys), "named file")
        scopes = set(self.scopes or ())
        scoped = any(scopes) and (
            f"only for {min(scopes)}" if len(scopes) == 1 else "each only for its listed scope"
        )
        return printable(", ".join(str(part) for part in (*filters, named, scoped) if part) or "every file")


def is_glob(search: str) -> bool:
    """For a box that takes a glob or a part of a name. Names hold brackets more often than globs do."""
    return bool(re.search(r"\*|\{.*(,|\.\.).*\}|\?.*\.\w+\s*$", search))


def as_stored(name: str) -> str:
    """A name or path that is not UTF-8, as it stands in its file's key. Any other stays as it is."""
    if re.search("[\udc80-\udcff]", name):
        with suppress(UnicodeError):  # No name on a disk has the other surrogates.
            return ("file://" if name.startswith("/") else "") + quote(name, errors="surrogateescape")
    return name


def check_text(text: str, what: str, longest: int | None = LONGEST_FILTER) -> None:
    if longest and len(text) > longest:
        raise ConfigError(f"{what} has {len(text):,} characters. Shorten it to {longest:,}.")
    if re.search("[\x00\ud800-\udfff]", text):
        raise ConfigError(f"{what} is {text[:80]!a}, which holds bytes that are not text. Write it in UTF-8.")


def checked_release(release: object) -> str:
    """The value of release=, before or after its template is rendered."""
    if not isinstance(release, str):
        raise ConfigError(f"release= is {release!r}. Give text, such as 'v2'.")
    check_text(release, "release=", LONGEST_RELEASE)
    if release.strip() in ("", "None"):  # A template renders a missing value as None.
        raise ConfigError(
            f"release= comes out empty ({release!r}). Give text, such as 'v2', or leave it out."
        )
    return release.strip()


def _given(text: str | None) -> str | None:
    return (text or "").strip() or None


def _states(typed: str | Iterable[str]) -> tuple[str, ...]:
    given = [text for text in ([typed] if isinstance(typed, str) else typed) if text.strip()]
    # Commas alone, as two unset shell variables leave, must not select every state.
    words = re.findall(r"[^\s,]+", ",".join(given).lower()) or given
    if unknown := [word for word in words if word not in STATE_WORDS]:
        raise ConfigError(f"{unknown[0][:40]!r} is not a state. Use {', '.join(STATE_WORDS)}.")
    return tuple(dict.fromkeys(words))
