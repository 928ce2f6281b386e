"""Publishing one item's output, and never over another's."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from stat import S_ISDIR
from typing import TypeVar
from urllib.parse import quote, unquote

from batchmap.errors import BatchmapError, ConfigError, Unavailable
from batchmap.model import UNVERSIONED, Item
from batchmap.protocol.staging import Manifest
from batchmap.sources.spec import SourceSpec
from batchmap.storage import is_local
from batchmap.storage.paths import address_of, key_of, spellings_below
from batchmap.storage.place import OutputStore
from batchmap.worker.addresses import Output, check_storable, scratch_name
from batchmap.worker.downloads import bytes_in
from batchmap.worker.earlier_outputs import FOLDER_MARK
from batchmap.worker.item import Blocked, WorkItem

T = TypeVar("T")

_OWNER, _INPUT, _PIPELINE = "batchmap-owner", "batchmap-input", "batchmap-pipeline"
# S3 allows 2 KB of metadata in all.
_LONGEST_LABEL = 900
# Not every Linux has the link /dev/fd: AWS Lambda lacks it.
_OPEN_FILES = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_REQUESTS_AT_ONCE = 8
_MOST_LOST_RACES = 5
# A reader that finds one of these expects all that it names: playlists, manifests, and a table's metadata.
_INDEX = re.compile(
    r"(\.(m3u8?|mpd|ism|dzi|vrt|zmetadata)|[/._-]manifest(\.\w+)?|[/.]index\.(html|json)|[/.]metadata\.json"
    r"|/zarr\.json|/_(common_)?metadata|/_delta_log/.*)\Z",
    re.IGNORECASE,
)
# A reader that finds one of these expects the whole folder to be there.
_MARKER = re.compile(r"[/._](success|done|ready|ok|completed?|finished)(\.json|\.txt)?\Z", re.IGNORECASE)
# The `_turn` of ordinary files, which are published first.
_DATA = (0, 0, False)


@contextmanager
def _blocking() -> Iterator[None]:
    try:
        yield
    except (ConfigError, Unavailable) as error:
        raise Blocked(str(error)) from None


class Publication:
    """One try at one item's output. Its errors are `Blocked` unless the item is the cause."""

    def __init__(
        self, output: Output, store: OutputStore, manifest: Manifest, item: Item, work: WorkItem
    ) -> None:
        self._output, self._store, self._item, self._source = output, store, item, manifest.source
        self.address = _checked_address(output, manifest, item, work)
        self.shown = key_of(self.address.rstrip("/")) + "/" * output.is_folder
        identity = json.dumps([manifest.pipeline, item.scope, item.key])
        self._labels = {
            _OWNER: hashlib.sha256(identity.encode()).hexdigest()[:32],
            _INPUT: _label(f"{item.key} for {item.scope}" if item.scope else item.key),
            _PIPELINE: _label(manifest.pipeline),
        }

    @_blocking()
    def prepare(self, scratch: str) -> Path:
        """Refuse what can be refused before the work is done, and give the path to write."""
        self._check_parents_are_folders()
        if not self._output.is_folder:
            self._check_owner(self.address, self._store.labels(self.address))
            return Path(f"{scratch}/{scratch_name(self.address)}")
        self._check_folder()
        (folder := Path(scratch, "output")).mkdir()
        return folder

    @_blocking()
    def publish(self, out: Path) -> int:
        """Returns the output's size."""
        self._check_parents_are_folders()  # Again, since another item's output may have appeared meanwhile.
        if self._output.is_folder:
            self._publish_folder(out)
        elif out.is_file():
            _check_are_closed([out])
            _check_is_alone(out)
            self._put(self.address, out)
        else:
            raise BatchmapError(
                "The work made a folder where one file was expected. End the output with / to publish a folder."
                if out.is_dir()
                else "The work ended without an error, but did not write its output. "
                "Write it to exactly {out}, or item.out in Python. For several files, end the output with /."
            )
        return size_of(out)

    def _publish_folder(self, out: Path) -> None:
        new = {self.address + str(path.relative_to(out)): path for path in _files_in(out)}
        _check_are_closed(new.values())
        for address in new:
            check_storable(address)
            _check_is_not_input(address, address, self._item, self._source, self._output)
        ours = self._claim_folder(out.with_name("mark"), new)
        turns = {address: self._turn(address, new.get(address)) for address in {*ours, *new}}
        in_order = sorted(turns, key=turns.__getitem__)
        data, *later = [[each for each in in_order if turns[each] == _DATA]] + [
            list(group) for turn, group in groupby(in_order, turns.__getitem__) if turn != _DATA
        ]
        stale = ours.intersection(data) - set(new)
        # On a disk, a name cannot be both a file and a folder.
        folders = {parent for address in new for parent in self._parents(address)}
        in_the_way = {
            each for each in stale if each in folders or not new.keys().isdisjoint(self._parents(each))
        }

        def put(addresses: list[str], replacing: Container[str] = ()) -> None:
            _side_by_side(
                lambda each: self._put(each, new[each], each in replacing), filter(new.get, addresses)
            )

        # Old markers and indexes go first, so that none vouches for a folder that mixes two tries.
        for addresses in (*reversed(later), in_the_way):
            _side_by_side(self._store.remove, ours.intersection(addresses))
        put(data, ours)
        _side_by_side(self._store.remove, stale - in_the_way)
        for addresses in later:
            put(addresses)

    def _turn(self, address: str, file: Path | None) -> tuple[int, int, bool]:
        """Data comes first, then indexes, then empty files, which are often markers, and then known markers."""
        name = "/" + address.removeprefix(self.address)
        is_empty = file is not None and not file.stat().st_size
        kind = 3 if _MARKER.search(name) else 2 if is_empty else 1 if _INDEX.search(name) else 0
        names_playlists = file is not None and name.endswith(".m3u8") and b".m3u8" in file.read_bytes()
        return (kind, -name.count("/"), names_playlists) if kind else _DATA

    def _claim_folder(self, empty: Path, new: Container[str]) -> set[str]:
        """Mark the folder first and list it afterwards, so that of two racing jobs at least one sees the other."""
        mark = self.address + FOLDER_MARK
        labels = self._store.labels(mark)
        if (is_new := labels is None) or self._is_inherited(labels):
            self._check_folder()
            empty.touch()
            self._put(mark, empty)
        try:
            return self._check_folder(new)
        except BatchmapError:
            if is_new:
                self._store.remove(mark)
            raise

    def _check_folder(self, new: Container[str] = ()) -> set[str]:
        """No other output is this folder, around it or in it. Returns what earlier tries left there."""
        mark = self.address + FOLDER_MARK
        for folder in self._parents(mark):
            self._check_owner(f"{folder}/", self._store.labels(f"{folder}/{FOLDER_MARK}"))
        found = self._store.below(self.address)
        is_marked = mark in found
        found = [address for address in found if address != mark]
        ours = set()
        for address, labels in zip(found, _side_by_side(self._store.labels, found), strict=True):
            is_a_mark = address.endswith(f"/{FOLDER_MARK}")
            # What others have added to our folder stays.
            if labels is not None and (not is_marked or is_a_mark or self._is_own(labels) or address in new):
                self._check_owner(address.removesuffix(FOLDER_MARK) if is_a_mark else address, labels)
                ours.add(address)
        return ours

    def _put(self, address: str, file: Path, is_ours: bool = False) -> None:
        for _ in range(_MOST_LOST_RACES):
            labels = self._labels if is_ours else self._store.labels(address)
            self._check_owner(address, labels)
            if self._store.put(address, file, self._labels, replace=labels is not None):
                return
        raise Blocked(
            f"Storage keeps refusing {address} with a failed precondition. Check the bucket's policies."
        )

    def _is_own(self, labels: Mapping[str, str]) -> bool:
        return labels.get(_OWNER) == self._labels[_OWNER] or self._is_inherited(labels)

    def _is_inherited(self, labels: Mapping[str, str] | None) -> bool:
        """Made from this file before the pipeline was renamed, or before the files were moved."""
        if (
            not (labels and self._item.imported and self._source)
            or labels.get(_OWNER) == self._labels[_OWNER]
        ):
            return False
        if labels.get(_PIPELINE) != self._labels[_PIPELINE]:
            return labels.get(_INPUT) == self._labels[_INPUT]
        old = unquote(labels.get(_INPUT, ""))
        has_its_path = old.endswith(f"/{self._source.relative(self._item.key)}")
        # Not by the item's version, which with `Results` is no file's.
        return has_its_path and bool(self._source.shape) and not self._source.selects(old, "any", "")

    def _check_owner(self, address: str, labels: Mapping[str, str] | None) -> None:
        if labels is None or (
            self._is_own(labels) if _OWNER in labels else self._output.is_only_for(self._item)
        ):
            return
        key, is_file = self._item.key, self._item.version != UNVERSIONED
        start = (
            f"The output of {key if is_file else unquote(self._labels[_INPUT])} would be {self.shown}, "
            f"but {'that' if address == self.address else key_of(address)}"
        )
        if _OWNER not in labels:
            raise BatchmapError(
                f"{start} is already there and batchmap did not write it, or it has been changed since. "
                "Move or delete it, or choose another output. Then requeue this file."
            )
        other, pipeline = unquote(labels.get(_INPUT, "")), unquote(labels.get(_PIPELINE, ""))
        if labels.get(_PIPELINE) != self._labels[_PIPELINE]:
            other, remedy = f"{other} in the pipeline {pipeline!r}", "Give each pipeline an output of its own"
        elif is_file and key in (other, other.rpartition(" for ")[0]):  # A later upload has another scope.
            other = "an earlier upload of that name, which has since been deleted or moved"
            remedy = "Keep both with {idempotency_key} in the output"
        elif self._item.scope and not is_file:
            remedy = "Keep them apart with {ds} or {idempotency_key} in the output"
        elif self._output.uses("relpath"):
            remedy = "Keep them apart with {key_hash} in the output"
        else:
            remedy = "Keep them apart with {relpath} or {key_hash} in the output"
        raise BatchmapError(
            f"{start} is already the output of {other}. {remedy}, or move the other output away: "
            "if its input was deleted, it may be the only copy. Then requeue this file."
        )

    def _check_parents_are_folders(self) -> None:
        if is_local(self.address):
            for parent in filter(os.path.isfile, self._parents(self.address)):
                self._check_owner(parent, self._store.labels(parent))

    def _parents(self, address: str) -> list[str]:
        """The folders between the output's root and this address, without their last slash."""
        parts = address.removeprefix(self._output.root).split("/")
        return [self._output.root + "/".join(parts[:depth]) for depth in range(1, len(parts))]


def size_of(out: Path) -> int:
    return bytes_in(out) if S_ISDIR((stat := out.stat()).st_mode) else stat.st_size


def refusal_of_all(output: Output, manifest: Manifest) -> str | None:
    """Why the settings allow no item of this manifest an output, if so."""
    problem = None
    for item in manifest.items:
        try:
            work = WorkItem(item, manifest.pipeline, lambda: None, source=manifest.source)
            _checked_address(output, manifest, item, work)
        except Blocked as error:
            problem = problem or str(error)
        except BatchmapError:
            return None
        else:
            return None
    return problem


def _checked_address(output: Output, manifest: Manifest, item: Item, work: WorkItem) -> str:
    address = output.address(work)
    # A folder's files are not known yet, so they are taken to be like the input.
    file = address + work.name if output.is_folder else address
    _check_is_not_input(file, address, item, manifest.source, output)
    return address


def _check_is_not_input(file: str, output: str, item: Item, source: SourceSpec | None, job: Output) -> None:
    if item.version == UNVERSIONED:
        return
    # A new name is no input and no link, so only its folder can lead into the source.
    is_new = is_local(file) and not os.path.lexists(file)
    if is_new and source and source.shape and _is_outside(file.rpartition("/")[0], source.fixed_folder, job):
        return
    if _real(file) == _real(item.key):
        raise Blocked(f"The output {output} would replace its own input. Choose another folder or name.")
    if source and source.shape and source.would_select(file):
        whose = "the first pipeline of this chain" if item.result_of else "this same pipeline"
        raise Blocked(
            f"The output {output} would become work for {whose}, whose source is {source}. "
            "Choose an output outside it, or leave the outputs out with exclude= in Files(), or --exclude."
        )


@lru_cache(maxsize=1024)
def _is_outside(folder: str, source: str, job: Output) -> bool:
    """Under every spelling. The answer is kept for one job."""
    is_comparable = not is_local(source) or os.path.isdir(source)  # noqa: PTH112
    return is_comparable and not spellings_below(source, [f"{folder}/file"])


def _real(place: str) -> str:
    return os.path.realpath(address_of(place)) if is_local(place) else place


def _label(text: str) -> str:
    quoted = quote(text, safe="/:", errors="replace")
    return quoted if len(quoted) <= _LONGEST_LABEL else f"...{quoted[-_LONGEST_LABEL:]}"


def _check_are_closed(files: Iterable[Path]) -> None:
    """What a handler has not closed may still be in its buffers."""
    ours = {(stat.st_dev, stat.st_ino) for stat in map(os.stat, files)}
    for number in map(int, os.listdir(_OPEN_FILES)):  # noqa: PTH208
        try:
            is_ours = ((stat := os.fstat(number)).st_dev, stat.st_ino) in ours
            is_written = is_ours and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        except OSError:  # It has been closed since.
            continue
        if is_written:
            raise BatchmapError(
                "The handler returned while its output was still open, so it may be incomplete. "
                "Close it first, as `with item.out.open('w') as file:` does."
            )


def _check_is_alone(out: Path) -> None:
    """A playlist without its segments, or a database without its log, is only part of the output."""
    folder, own = os.path.split(out)
    if others := sorted(name for name in os.listdir(folder) if name != own and not name.startswith(".")):  # noqa: PTH208
        raise BatchmapError(
            f"The work also wrote {others[0]!r} beside its output, which would be lost. To publish several "
            "files, end the output with / and write them inside {out}, or item.out in Python. "
            "Otherwise delete the others."
        )


def _files_in(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise BatchmapError(f"Cannot read the output folder: {error}") from None

    walk = os.walk(folder, onerror=refuse, followlinks=True) if folder.is_dir() else ()
    paths = [Path(parent, name) for parent, _, names in walk for name in names if name != FOLDER_MARK]
    if odd := [path for path in paths if not path.is_file()]:
        raise BatchmapError(
            f"{odd[0].name!r} in the output folder is not a file. Write only plain files there."
        )
    if not paths:
        raise BatchmapError(
            "The work ended without an error, but wrote no file into its output folder. "
            "Write them inside {out}, or item.out in Python."
        )
    return paths


def _side_by_side(action: Callable[[str], T], addresses: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(action, addresses))
