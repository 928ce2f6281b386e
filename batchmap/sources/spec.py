"""What a source selects, as plain data that the ledger keeps."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from batchmap.model import UNVERSIONED, maker_of
from batchmap.sources.companions import ReadyWhen, ready_when_of
from batchmap.sources.patterns import TEMPLATE, Pattern, is_scrap
from batchmap.storage import is_local
from batchmap.storage.paths import address_of, spellings_below

# In a shape, each stands for a name or part of one that changes from run to run.
ANY_DATE, ANY_TEXT = "<date>", "<text>"


@dataclass(frozen=True)
class SourceSpec:
    # As written. None for a list of values.
    pattern: str | None = None
    # The pattern with its Variables filled in, and ANY_DATE or ANY_TEXT for what changes from run to run.
    shape: str | None = None
    exclude: tuple[str, ...] = ()
    min_age: float = 0
    on_overwrite: str = "rerun"
    # Items belong to the interval that found them, and a batch does not mix intervals.
    by_interval: bool = False
    # For a list: whether each value runs once ever, and the values where the DAG file holds them.
    once: bool | None = None
    values: frozenset[str] | None = None
    # The names of each file's companions, as written.
    ready_when: tuple[str, ...] = ()
    # With events=: the subscription's name, and the seconds between listings.
    subscription: str | None = None
    relist: float | None = None
    # The project that pays for reading, or True for S3. The worker learns it from the manifest.
    requester_pays: str | bool | None = None
    # What becomes of a finished file: the folder that it goes to, or the seconds until it is deleted.
    move_to: str | None = None
    delete_after: float | None = None
    # For `Results`: the earlier pipeline's name.
    results_of: str | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> SourceSpec:
        stored = stored or {}
        return cls(**{**stored, **{name: tuple(stored.get(name, ())) for name in ("exclude", "ready_when")}})

    def to_json(self) -> dict[str, Any]:
        stored = {**asdict(self), "exclude": list(self.exclude), "values": None}
        stored["ready_when"] = list(self.ready_when) or None
        return {name: value for name, value in stored.items() if value is not None}

    @cached_property
    def key(self) -> str:
        """The same for two sources that select the same items."""
        identity = [self.shape, sorted(self.exclude), self.once, sorted(self.values or ())]
        identity += [sorted(self.ready_when)] if self.ready_when else []
        identity += [self.results_of] if self.results_of else []
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

    @property
    def written(self) -> tuple[object, ...]:
        """What it selects, as the DAG file says it. A param or Variable does not change that."""
        return self.pattern, sorted(self.exclude), self.results_of

    @cached_property
    def companions(self) -> ReadyWhen:
        return ready_when_of(self.ready_when)

    @property
    def is_dated(self) -> bool:
        return ANY_DATE in (self.shape or "") or ANY_TEXT in (self.shape or "")

    @property
    def reruns_overwrites(self) -> bool:
        return self.on_overwrite != "ignore"

    @property
    def tidies(self) -> bool:
        return self.move_to is not None or self.delete_after is not None

    def parsed(self, dated: str | None = None) -> Pattern:
        """The pattern to list. `dated` is the pattern as it was rendered for one period."""
        return Pattern.parse(dated or str(self.shape), self.exclude, self.ready_when)

    @cached_property
    def fixed_folder(self) -> str:
        """The last folder before any wildcard or date. Paths below it therefore differ from day to day."""
        return re.split(f"{ANY_DATE}|{ANY_TEXT}", self.parsed().folder)[0].rpartition("/")[0] + "/"

    @cached_property
    def fixed_pattern(self) -> Pattern | None:
        """None for a list, and for a pattern that Airflow renders anew for each run."""
        is_fixed = self.pattern and not TEMPLATE.search(self.pattern)
        return Pattern.parse(str(self.pattern)) if is_fixed else None

    def absence_of(self, key: str) -> str:
        """Why a listing would not have recorded the key."""
        if self.companions.is_companion(key):
            return "companion"
        if (pattern := self.fixed_pattern) is None:
            return "not listed"
        if not (key.startswith(pattern.root) and pattern.includes(key.removeprefix(pattern.root))):
            return "pattern"
        return "scrap" if is_scrap(key) else "excluded" if self.exclusions_of(key) else "not listed"

    def exclusions_of(self, key: str) -> list[str]:
        patterns = {each: Pattern.parse(str(self.pattern), [each]) for each in self.exclude}
        return [
            each for each, pattern in patterns.items() if pattern.excludes(key.removeprefix(pattern.root))
        ]

    def relative(self, key: str) -> str:
        """The key below the pattern's last fixed folder."""
        if self.shape is None:
            return key
        key, root = address_of(key), self.fixed_folder
        return key.removeprefix(root if key.startswith(root) else Pattern.parse(self.shape).root)

    def folder_of(self, key: str) -> str:
        """The first folder below the part of the pattern that has no wildcard. Empty if there is none."""
        found = self._first_folder.match(address_of(key))
        return found[1] if found else ""

    @cached_property
    def _first_folder(self) -> re.Pattern[str]:
        folder = Pattern.parse(self.shape or "**").folder
        return re.compile(f"{_expression(folder)}([^/]*)/")

    def __str__(self) -> str:
        return self.shape or (f"the results of {self.results_of}" if self.results_of else "a list of values")

    def selects(self, key: str, version: str, scope: str) -> bool:
        if self.results_of or maker_of(version):
            return maker_of(version) == self.results_of
        if self.once is not None:
            # An imported value has no version until it is listed.
            is_value = version in (UNVERSIONED, "0") and bool(scope) != self.once
            return is_value and (self.values is None or key in self.values)
        if self.shape is None:
            return True
        if self.ready_when and self.companions.is_companion(key):
            return False
        return version != UNVERSIONED and self._matches(address_of(key))

    def would_select(self, address: str, *, through_mounts: bool = True) -> bool:
        """Whether a file that is written there would become work."""
        spellings = {address}
        # Either may be reached through a link.
        if self.shape and is_local(address) and is_local(root := self.fixed_folder):
            real, real_root = os.path.realpath(address), os.path.realpath(root).rstrip("/") + "/"
            spellings.add(root + real.removeprefix(real_root) if real.startswith(real_root) else real)
            spellings.update(spellings_below(root, [real]).values() if through_mounts else ())
        return any(self.selects(each, "any", "") for each in spellings)

    @cached_property
    def _matches(self) -> Callable[[str], bool]:
        pattern = Pattern.parse(str(self.shape), self.exclude)
        root = _expression(pattern.root)
        if self.is_dated and pattern.is_literal:
            root, pattern = (
                f"{_expression(pattern.prefix)}(/|\\Z)",
                Pattern(pattern.prefix, "**", self.exclude),
            )
        start = re.compile(root).match
        glob = pattern.glob.replace(ANY_DATE, "[0-9]*").replace(ANY_TEXT, "*")
        matches = replace(pattern, glob=glob).matches
        return lambda key: bool((found := start(key)) and matches(key[found.end() :]))


def _expression(text: str) -> str:
    return re.escape(text).replace(ANY_DATE, "[0-9][^/]*").replace(ANY_TEXT, "[^/]*")
