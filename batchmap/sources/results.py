"""What another pipeline has finished."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from batchmap.clouds.gcp import GoogleAccess
from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.model import Item, check_name
from batchmap.sources.base import Source
from batchmap.sources.spec import SourceSpec

if TYPE_CHECKING:
    from batchmap.storage.place import Storage


@runtime_checkable
class Stage(Protocol):
    """What `Results` reads of a `Pipeline`."""

    name: str
    source: Source
    ledger: str | None


class Results(Source):
    """Each file that another pipeline of the same ledger finishes, with its result and output.

    An item has that file's key, and gets a new version each time the file is finished again.

    Args:
        pipeline: The `Pipeline`, or its name. `InTask` reads the outputs with the connections of that
            pipeline's source or, given only a name, with the default ones.
    """

    def __init__(self, pipeline: Stage | str) -> None:
        if not isinstance(pipeline, Stage | str):
            raise ConfigError(f"Results() takes a Pipeline or its name, not a {type(pipeline).__name__}.")
        self.pipeline = None if isinstance(pipeline, str) else pipeline
        self.name = pipeline if isinstance(pipeline, str) else pipeline.name
        check_name(self.name)

    def __repr__(self) -> str:
        return f"Results({self.name!r})"

    def spec(self, host: Host) -> SourceSpec:
        """There is nothing to list: discovery reads the ledger."""
        return SourceSpec(results_of=self.name)

    def finder(self, host: Host) -> Callable[[Item], bool | None]:
        """A result stays in the ledger, whatever becomes of its input."""
        return lambda item: True

    def google(self, host: Host) -> GoogleAccess | None:
        return self.pipeline.source.google(host) if self.pipeline else None

    def storage(self, host: Host, uri: str) -> Storage:
        return self.pipeline.source.storage(host, uri) if self.pipeline else super().storage(host, uri)
