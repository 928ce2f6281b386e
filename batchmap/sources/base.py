"""What a pipeline needs of a source."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from batchmap.clouds.aws import AwsAccess
from batchmap.clouds.gcp import GoogleAccess
from batchmap.host import Host
from batchmap.model import Item, Page, Period, Run, Tick
from batchmap.sources.spec import SourceSpec
from batchmap.storage import storage_for

if TYPE_CHECKING:
    from batchmap.storage.place import Storage


@runtime_checkable
class Source(Protocol):
    """Its defaults are for a source that holds no files itself."""

    # As the DAG file gives them: a glob, which may be empty, and a fixed list's values.
    pattern: str = ""
    keys: list[str] | None = None

    def spec(self, host: Host) -> SourceSpec:
        """What it selects today. Nothing else is launched."""

    def period(self, host: Host, run: Run | None, tick: Tick | None = None) -> Period:
        """The part of the source that belongs to this run or, for a dated pattern, to another tick."""
        return Period(interval=run.interval if run else None)

    def pages(self, host: Host, hints: dict[str, Any], period: Period | None = None) -> Iterator[Page]:
        """Stream everything that matches. A listing that cannot be completed raises.

        `hints` is the source's own JSON from its last listing, to update. It may only affect speed.
        """
        return iter(())

    def finder(self, host: Host) -> Callable[[Item], bool | None]:
        """Tells whether an item's version is there, or None where that has no meaning. It raises if it cannot tell."""
        return lambda item: None

    def google(self, host: Host) -> GoogleAccess | None:
        """The source's Google credentials, if it uses any."""
        return None

    def storage(self, host: Host, uri: str) -> Storage:
        """For work in the task itself: where an input or output is, with the source's credentials."""
        return storage_for(uri, GoogleAccess(host), AwsAccess(host))

    def explain_no_match(self, host: Host) -> str | None:
        """After a listing that matched nothing: what is there instead."""
        return None
