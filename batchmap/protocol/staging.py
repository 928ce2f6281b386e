"""The files that an execution and its orchestrator exchange, in one folder for each launch token."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Protocol

from batchmap.errors import ConfigError
from batchmap.model import FINAL, Fate, Interval, Item, Verdict
from batchmap.protocol.receipts import (
    STARTED,
    TOO_LARGE,
    Written,
    fate_in,
    fields_of,
    not_kept,
    pages_by_try,
    receipts_in,
    seconds_to_wait,
    verdict_on,
)
from batchmap.sources.spec import SourceSpec
from batchmap.storage.place import Entry, StagingStorage
from batchmap.text import storable

FORMAT = 1
MANIFEST = "manifest.json"
OWNER = "owner"
STARTUP_ERROR = "startup.failed"
TASK_FAILED = "task-failed"
_HAS_SECRETS = "has-secrets"
# The owner that the orchestrator writes to keep a late container out.
FENCE = "batchmap:fenced"
# Each stage has its own name because Cloud Storage allows one write a second to the same name.
_RECEIPT = re.compile(r"(\d+)\.(started|done|failed|blocked|gone)")
_READS_AT_ONCE = 32
_FINISHED = (Fate.DONE, Fate.GONE)
# Of several receipts for one item, the first in this order counts.
_FATES = (*_FINISHED, Fate.FAILED, Fate.BLOCKED)
_LARGEST_RECEIPT = 16 << 20
_LONGEST_ADDRESS = 4096
_NO_REASON = "The job reported a failure and gave no reason."


class LedgerStorage(StagingStorage, Protocol):
    """For a runner with no staging of its own: in the ledger, with a lock for each token that dies with its holder."""

    @property
    def can_lose_locks(self) -> bool:
        """Whether a holder that lives can lose its lock, as with its connection."""

    def patient(self, seconds: float) -> StagingStorage:
        """The same files, for a caller that waits this long for a ledger that is down."""

    def age(self, uri: str) -> float | None:
        """Seconds since it was written, by the ledger's clock."""

    def hold_lock(self, token: str) -> None: ...

    def release_lock(self, token: str) -> None: ...

    def is_locked(self, token: str) -> bool: ...


@dataclass(frozen=True)
class Manifest:
    pipeline: str
    items: Sequence[Item]
    task_per_file: bool = False
    # None from an orchestrator that is older than outputs.
    source: SourceSpec | None = None
    # Whether the orchestrator can read grouped receipts, as `receipts.Log` writes them.
    reads_groups: bool = True

    def companions_of(self, item: Item) -> list[str]:
        return self.source.companions.companions_of(item.key) if self.source else []


@dataclass
class Receipts:
    """All that an execution wrote down, by position in the manifest."""

    owned: bool = False
    fenced: bool = False
    startup_error: str | None = None
    results: dict[int, Verdict] = field(default_factory=dict)
    # Items with no verdict that were in progress when a try of the job ended: alone, or beside others.
    in_progress: set[int] = field(default_factory=set)
    side_by_side: set[int] = field(default_factory=set)
    # How many tries of the job wrote grouped receipts.
    tries: int = 0
    # Whether the launch gave the job a secret, which its errors may quote.
    has_secrets: bool = False

    def add(self, index: int, verdict: Verdict) -> None:
        """A later verdict replaces an earlier one, but nothing undoes finished work."""
        earlier = self.results.get(index)
        if earlier is None or earlier.fate not in _FINISHED or verdict.fate is Fate.DONE:
            self.results[index] = verdict


@dataclass(frozen=True)
class Staging:
    """The folder of one launch."""

    storage: StagingStorage
    folder: str

    @property
    def manifest_uri(self) -> str:
        return f"{self.folder}/{MANIFEST}"

    def write_manifest(self, manifest: Manifest) -> None:
        intervals = {item.interval for item in manifest.items}
        document = {
            "format": FORMAT,
            "pipeline": manifest.pipeline,
            "receipts": self.folder,
            "task_per_file": manifest.task_per_file,
            "reads_groups": manifest.reads_groups,
            "interval": _interval_json(intervals.pop() if len(intervals) == 1 else None),
            "source": manifest.source and manifest.source.to_json(),
            "items": [
                {
                    "key": item.key,
                    "version": item.version,
                    "size": item.size,
                    "scope": item.scope,
                    "idempotency_key": item.idempotency_key(manifest.pipeline),
                    "interval": _interval_json(item.interval),
                    "companions": manifest.companions_of(item),
                }
                | ({"imported": True} if item.imported else {})
                | (
                    {"result": json.loads(item.result or "null"), "output": item.output}
                    if item.result_of
                    else {}
                )
                for item in manifest.items
            ],
        }
        self.storage.write(self.manifest_uri, json.dumps(document).encode(), create_only=True)

    def read_manifest(self) -> Manifest | None:
        if (data := self.storage.read(self.manifest_uri)) is None:
            return None
        document = json.loads(data)
        if document["format"] > FORMAT:
            raise ConfigError("The manifest is from a newer batchmap. Upgrade batchmap in the job's image.")
        items = [
            Item(
                entry["key"],
                entry["version"],
                entry["size"],
                entry["scope"],
                _interval(entry["interval"]),
                entry.get("imported") is True,
                None if entry.get("result") is None else json.dumps(entry["result"], ensure_ascii=False),
                entry.get("output"),
            )
            for entry in document["items"]
        ]
        return Manifest(
            document["pipeline"],
            items,
            task_per_file=document["task_per_file"],
            source=_source(document.get("source")),
            reads_groups=document.get("reads_groups") is True,
        )

    def owner(self) -> str | None:
        data = self.storage.read(f"{self.folder}/{OWNER}")
        return None if data is None else data.decode(errors="replace").strip()

    def take_ownership(self, name: str) -> str | None:
        """Become the owner unless there is one, and return whoever is."""
        if (owner := self.owner()) is not None:  # An execution's tasks need not all write the same object.
            return owner
        self.storage.write(f"{self.folder}/{OWNER}", name.encode(), create_only=True)
        # Reading back also covers a write that succeeded but was retried.
        return self.owner()

    def write_receipt(self, index: int, stage: str) -> None:
        self._write_note(f"{index}.{stage}")

    def write_verdict(self, index: int, verdict: Verdict) -> None:
        """Write one item's receipt. The caller has masked its error."""
        note = fields_of(verdict)
        note.pop("seconds", None)
        if (stage := note.pop("fate")) is Fate.SUSPECT:
            stage, note["suspect"] = Fate.FAILED, True
        if verdict.result:
            note["result"] = json.loads(verdict.result)
        self._write_note(f"{index}.{stage}", **note)

    def write_page(self, name: str, page: bytes) -> None:
        self.storage.write(f"{self.folder}/{name}", page)

    def is_finished(self, index: int) -> bool:
        has_ended = any(
            self.storage.read(f"{self.folder}/{index}.{stage}") is not None for stage in _FINISHED
        )
        return has_ended or fate_in(self._read_note(f"{index}.failed")[1], Fate.FAILED) in FINAL

    def write_startup_error(self, error: str) -> None:
        self._write_note(STARTUP_ERROR, error=storable(error))

    def note_task_failed(self) -> None:
        """A trigger has no ledger, so it says here why it cancels."""
        self._write_note(TASK_FAILED)

    def note_secrets(self) -> None:
        self._write_note(_HAS_SECRETS)

    def task_failed(self) -> bool:
        return self.storage.read(f"{self.folder}/{TASK_FAILED}") is not None

    def read_receipts(
        self, item_count: int, *, contents: bool = True, mask: Callable[[str], str] = str
    ) -> Receipts:
        """Without `contents`, it gives only each item's fate: no error or result, and `fenced` stays False.

        `mask` sees another program's errors whole, before they are cut.
        """
        written = self.storage.names(self.folder)
        receipts = Receipts(has_secrets=_HAS_SECRETS in written)
        indexes = {int(found[1]) for found in map(_RECEIPT.fullmatch, written) if found}
        for index in (index for index in indexes if index < item_count):
            fate = next((each for each in _FATES if f"{index}.{each}" in written), None)
            if fate is None:
                receipts.in_progress.add(index)
            elif fate is Fate.DONE and (started := written.get(f"{index}.started")):
                seconds = max(written[f"{index}.done"].written - started.written, 0)
                receipts.results[index] = Verdict(fate, seconds=seconds)
            else:
                receipts.results[index] = Verdict(fate)
        if contents:
            self._fill_in(receipts.results, written, mask)
        self._add_groups(receipts, pages_by_try(written), item_count, contents)
        has_worked = bool(indexes or receipts.tries)
        if STARTUP_ERROR in written and not has_worked:
            error = self._read_failure(STARTUP_ERROR, written[STARTUP_ERROR].size)[0]
            receipts.startup_error = storable(mask(error))
        receipts.fenced = contents and OWNER in written and not has_worked and self.owner() == FENCE
        receipts.owned = has_worked or (OWNER in written and not receipts.fenced)
        return receipts

    def clear(self) -> None:
        """The manifest goes first: a late container that then wins `owner` finds nothing to do."""
        self.storage.delete(self.folder, [MANIFEST])
        self.storage.delete(self.folder, list(self.storage.names(self.folder)))
        self.storage.remove_folder(self.folder)

    def _add_groups(
        self, receipts: Receipts, tries: list[list[str]], item_count: int, contents: bool
    ) -> None:
        for names in tries:
            running: set[int] = set()
            with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
                pages = pool.map(self.storage.read, [f"{self.folder}/{name}" for name in names])
                for index, news in receipts_in(pages):
                    if not 0 <= index < item_count:
                        continue
                    (running.add if news == STARTED else running.discard)(index)
                    if isinstance(news, Verdict):
                        receipts.add(index, _checked(news) if contents else Verdict(news.fate))
            (receipts.in_progress if len(running) == 1 else receipts.side_by_side).update(running)
        receipts.tries = len(tries)
        receipts.in_progress -= receipts.results.keys()
        receipts.side_by_side -= receipts.results.keys() | receipts.in_progress

    def _write_note(self, name: str, **note: object) -> None:
        self.storage.write(f"{self.folder}/{name}", json.dumps(note, separators=(",", ":")).encode())

    def _fill_in(
        self, verdicts: dict[int, Verdict], written: Mapping[str, Entry], mask: Callable[[str], str]
    ) -> None:
        def filled(index: int) -> Verdict:
            verdict = verdicts[index]
            name = f"{index}.{verdict.fate}"
            if verdict.fate is Fate.DONE:
                verdict = self._read_done(name, written[name].size, verdict)
            else:
                error, note = self._read_failure(name, written[name].size)
                fate = Fate.SUSPECT if note.get("suspect") is True else fate_in(note, verdict.fate)
                verdict = _put_off(error, note.get("delay")) if fate is Fate.LATER else Verdict(fate, error)
            return verdict._replace(error=verdict.error and storable(mask(verdict.error)))

        wanted = [
            index
            for index, verdict in verdicts.items()
            if verdict.fate in (Fate.FAILED, Fate.BLOCKED)
            or (verdict.fate is Fate.DONE and written[f"{index}.done"].size > len("{}\n"))
        ]
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            verdicts.update(list(zip(wanted, pool.map(filled, wanted), strict=True)))

    def _read_done(self, name: str, size: int, verdict: Verdict) -> Verdict:
        """That a `done` receipt exists proves the work. Only a result that cannot be kept undoes that."""
        if size > _LARGEST_RECEIPT:
            return not_kept(TOO_LARGE)
        text, note = self._read_note(name)
        if not note and text.startswith("{") and '"result"' in text:
            return not_kept("its receipt is not valid JSON.")
        if (kept := verdict_on(note.get("result"))).fate is not Fate.DONE:
            return kept
        output, error = note.get("output"), note.get("error")
        if isinstance(output, str) and 0 < len(output) <= _LONGEST_ADDRESS:
            verdict = verdict._replace(output=storable(output), empty=note.get("empty") is True)
        return verdict._replace(result=kept.result, error=str(error) if error else None)

    def _read_failure(self, name: str, size: int) -> tuple[str, dict[str, Any]]:
        """The error, and the receipt's fields."""
        if size > _LARGEST_RECEIPT:
            return (
                f"The job reported a failure, with a reason of {size:,} bytes, which is too long to read.",
                {},
            )
        text, note = self._read_note(name) if size else ("", {})
        if "error" not in note and fate_in(note, Fate.FAILED) is not Fate.FAILED:
            return "The job gave no reason.", note
        return str(note.get("error", text)).strip() or _NO_REASON, note

    def _read_note(self, name: str) -> tuple[str, dict[str, Any]]:
        text = (self.storage.read(f"{self.folder}/{name}") or b"").decode(errors="replace").strip()
        with suppress(ValueError, RecursionError):  # A shell script may write plain text.
            if isinstance(note := json.loads(text), dict):
                return text, note
        return text, {}


def files_value(keys: Sequence[str]) -> str:
    """The value of `BATCHMAP_FILES`. With `$` escaped, no platform takes `$(HOME).mp4` for a variable."""
    return json.dumps(list(keys), separators=(",", ":")).replace("$", "\\u0024")


def key_cost(key: str) -> int:
    """The most characters that a key adds to `BATCHMAP_FILES`, with its comma and any runner's escapes."""
    text = files_value([key])[1:-1]
    return len(text) + 1 + sum(map(text.count, '\\"`')) + 2 * sum(map(text.count, "{}"))


def _put_off(reason: str, delay: object) -> Verdict:
    try:
        return Verdict(Fate.LATER, reason, delay=seconds_to_wait(delay, "The receipt's delay"))
    except ConfigError as error:
        return Verdict(Fate.FAILED, str(error))


def _checked(verdict: Verdict) -> Verdict:
    """An older worker lets through results that the ledger cannot keep."""
    if verdict.result is None:
        return verdict
    kept = verdict_on(Written(verdict.result))
    return verdict if kept.fate is Fate.DONE else kept


def _source(stored: Mapping[str, Any] | None) -> SourceSpec | None:
    """A newer orchestrator may say more than this worker knows."""
    known = {each.name for each in fields(SourceSpec)}
    return (
        None if stored is None else SourceSpec.from_json({name: stored[name] for name in known & set(stored)})
    )


def _interval_json(interval: Interval | None) -> dict[str, str] | None:
    return (
        None if interval is None else {"start": interval.start.isoformat(), "end": interval.end.isoformat()}
    )


def _interval(value: Any) -> Interval | None:
    return value and Interval(datetime.fromisoformat(value["start"]), datetime.fromisoformat(value["end"]))
