"""A list of values, fixed or computed at run time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.model import LONGEST_KEY, UNVERSIONED, Listed, Page, Period, Run, Tick
from batchmap.sources.base import Source
from batchmap.sources.spec import SourceSpec

_PAGE_SIZE = 1000


class Items(Source):
    """Values to process, such as the objects of an export. Each runs once for each data interval.

    Args:
        values: A list, or a function that returns one when discovery runs. A value that is not text
            becomes its JSON. Repeats count once.
        once: Run each value once ever, as files are.
    """

    def __init__(
        self, values: Iterable[object] | Callable[[], Iterable[object]], *, once: bool = False
    ) -> None:
        self.once = bool(once)
        self._function = values if callable(values) else None
        # None for a function, whose values are not known when the DAG is built.
        self.keys = None if callable(values) else list(dict.fromkeys(_keys(values)))

    def __repr__(self) -> str:
        return f"Items({getattr(self._function, '__name__', '[…]')})"

    def spec(self, host: Host) -> SourceSpec:
        values = None if self.keys is None else frozenset(self.keys)
        return SourceSpec(by_interval=not self.once, once=self.once, values=values)

    def period(self, host: Host, run: Run | None, tick: Tick | None = None) -> Period:
        if self.once:
            return super().period(host, run)
        if run is None:
            raise ConfigError(
                "Items run once for each run, so give its id: discover(run_id). Or set once=True."
            )
        if run.interval is None:
            return Period(run.id)
        return Period("/".join(moment.astimezone(UTC).isoformat() for moment in run.interval), run.interval)

    def pages(self, host: Host, hints: dict[str, Any], period: Period | None = None) -> Iterator[Page]:
        keys = _keys(self._function()) if self._function else iter(self.keys or ())
        now = datetime.now(UTC)  # One time for all, so that they queue in the list's order.
        while versions := dict.fromkeys(islice(keys, _PAGE_SIZE), UNVERSIONED):
            yield Page(versions, lambda key: Listed(key, UNVERSIONED, 0, now))


def _keys(values: object) -> Iterator[str]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ConfigError(f"Items() needs a list of values, not a {type(values).__name__}. Write ['a', 'b'].")
    return map(_key, values)


def _key(value: object) -> str:
    try:
        if isinstance(value, dict | list | tuple | bool):
            key = json.dumps(value, sort_keys=True, ensure_ascii=False, default=_as_text)
        else:
            key = str(value) if isinstance(value, int | float | None) else _as_text(value)
        size = len(key.encode())
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Items() cannot use a value: {error}. Give text, numbers or JSON data.") from None
    if value is None or not key.strip() or "\x00" in key or size > LONGEST_KEY:
        raise ConfigError(f"Items() got {key[:40]!r}. Each value needs 1 to {LONGEST_KEY:,} bytes of text.")
    return key


def _as_text(value: object) -> str:
    """Only where the text is the same in every process; a default repr holds a memory address."""
    if type(value).__str__ is object.__str__ or isinstance(value, bytes | bytearray):  # It would be "b'…'".
        raise TypeError(f"a {type(value).__name__} object has no stable text")
    return str(value)
