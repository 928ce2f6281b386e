"""Listing what a pattern selects: in a bucket here, and elsewhere by `walk.py`."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import compress
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from batchmap.errors import BatchmapError, ConfigError
from batchmap.model import Page
from batchmap.sources.patterns import Pattern
from batchmap.sources.ranges import OutOfOrder, RangeListing
from batchmap.sources.walk import LocalWalk, RemoteWalk, unlisted
from batchmap.storage import is_local, parse
from batchmap.storage.bucket import BucketStorage, RawEntry
from batchmap.storage.place import Storage

if TYPE_CHECKING:
    from batchmap.storage.gcs import GcsStorage

log = logging.getLogger(__name__)

_MALFORMED = (KeyError, TypeError, ValueError)
_STATS_AT_ONCE = 64


def pages(storage: Storage, pattern: Pattern, hints: dict[str, Any]) -> Iterator[Page]:
    """As `Source.pages`."""
    with storage.serving("source", pattern.prefix):
        storage.connect()
    if isinstance(storage, BucketStorage):
        return _bucket_pages(storage, pattern, hints)
    return (LocalWalk if is_local(pattern.root) else RemoteWalk)(pattern, storage).pages()


def nearby(storage: Storage, pattern: Pattern) -> list[str]:
    """A page of the keys under the pattern's root or, in a bucket that has none there, of any keys."""
    with suppress(OSError, BatchmapError):  # A grant may cover only the pattern's own prefix.
        if isinstance(storage, BucketStorage):
            folders = [pattern.root, _bucket_of(pattern)]
        else:
            is_named = pattern.is_literal and storage.is_folder(pattern.prefix)
            folders = [pattern.folder if is_named else pattern.root]
        for folder in dict.fromkeys(folders):
            for page in pages(storage, Pattern(folder, "**"), {}):
                if page.versions:
                    return list(page.versions)
    return []


def page_of_keys(storage: GcsStorage, pattern: Pattern, keys: Sequence[str]) -> Page:
    """What these keys hold now, as a listing would show them. One that cannot be read is `unlisted`."""
    refusals: list[str] = []

    def get(key: str) -> RawEntry | None:
        try:
            with storage.serving("source", key):
                return storage.raw_entry(key)
        except ConfigError as error:
            refusals.append(str(error))
        return None

    with storage.serving("source", pattern.prefix):
        storage.connect()
    with ThreadPoolExecutor(_STATS_AT_ONCE) as pool:
        page = _page(storage, pattern, list(filter(None, pool.map(get, keys))))
    return page._replace(unlisted=[*page.unlisted, *refusals])


def _bucket_pages(storage: BucketStorage, pattern: Pattern, hints: dict[str, Any]) -> Iterator[Page]:
    page, shallow = partial(_page, storage, pattern), pattern.is_shallow
    if storage.lists_by_folder(pattern.root):
        folders = {prefix[: prefix.rindex("/") + 1] for prefix in pattern.prefixes}
        for folder in sorted(folders):
            if shallow or not folder.startswith(tuple(folders - {folder})):
                yield from map(page, _raw_pages(storage, folder, shallow))
        return
    remembered = dict(hints)
    hints.clear()
    for prefix in pattern.prefixes:
        fetch, name_of = partial(_raw_pages, storage, prefix, shallow), itemgetter(storage.name_field)
        listing = RangeListing(fetch, name_of, parse(prefix).name, *remembered.get(prefix, ()))
        try:
            yield from map(page, listing)
            hints[prefix] = list(listing.next_boundaries())
        except OutOfOrder:
            log.warning("%s is not listed in order, so it is listed again, one page at a time.", prefix)
            yield from map(page, fetch())


def _raw_pages(
    storage: BucketStorage, prefix: str, shallow: bool, after: str | None = None, until: str | None = None
) -> Iterator[list[RawEntry]]:
    with storage.serving("source", prefix):
        yield from storage.raw_pages(prefix, shallow, after, until)


def _page(storage: BucketStorage, pattern: Pattern, entries: list[RawEntry]) -> Page:
    """This runs for every object in the bucket, so it uses `map` and its kin, which are faster than loops."""
    base, names = _bucket_of(pattern), list(map(itemgetter(storage.name_field), entries))
    if not all(wanted := pattern.select(names, len(pattern.root) - len(base))):
        entries = list(compress(entries, wanted))
    finished = storage.finished(entries)
    try:
        page = _page_of(storage, base, finished)
    except _MALFORMED:
        page = _page_without_malformed(storage, base, finished)
    return page._replace(unready=len(entries) - len(finished))


def _page_of(storage: BucketStorage, base: str, entries: list[RawEntry]) -> Page:
    keys = list(map(base.__add__, map(itemgetter(storage.name_field), entries)))
    if "\0" in "".join(keys):
        raise ValueError("its name holds a NUL character")
    by_key = cache(lambda: dict(zip(keys, entries, strict=True)))
    return Page(
        dict(zip(keys, storage.versions(entries), strict=True)),
        lambda key: storage.describe(key, by_key()[key]),
    )


def _page_without_malformed(storage: BucketStorage, base: str, entries: list[RawEntry]) -> Page:
    sound, sentences = [], []
    for entry in entries:
        try:
            _page_of(storage, base, [entry])
        except _MALFORMED as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            sentences.append(unlisted(base + entry[storage.name_field], f"its entry is unusable: {cause}"))
        else:
            sound.append(entry)
    return _page_of(storage, base, sound)._replace(unlisted=sentences)


def _bucket_of(pattern: Pattern) -> str:
    return pattern.root.removesuffix(parse(pattern.root).name)
