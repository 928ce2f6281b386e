"""Sending some items to another runner, queue or pool."""

from __future__ import annotations

from typing import Any

from batchmap.errors import ConfigError
from batchmap.limits import parse_limit
from batchmap.runners.base import Runner


class Route:
    """Takes the items that meet all its conditions. An item goes to the first route that takes it.

    Args:
        runner: By default the pipeline's own.
        min_size: Such as "1GB".
        max_size: Such as "10MB".
        match: A glob for the end of the key, such as `*.mov` or `raw/**`.
        operator_arguments: For this route's `run_batch` task, such as `queue=` and `pool=`.
    """

    def __init__(
        self,
        runner: Runner | None = None,
        *,
        min_size: int | str | None = None,
        max_size: int | str | None = None,
        match: str | None = None,
        **operator_arguments: Any,
    ) -> None:
        from batchmap.policy.definition import Condition

        if min_size is None and max_size is None and not match:
            raise ConfigError(
                "A Route needs min_size=, max_size= or match=. The rest goes to the pipeline's runner."
            )
        if not isinstance(runner, Runner | None):
            raise ConfigError("A Route's first argument must be a runner, such as CloudRun(...).")
        self.runner = runner
        self.condition = Condition(_size(min_size, "min_size=") or 0, _size(max_size, "max_size="), match)
        self.operator_arguments = operator_arguments


def _size(value: int | str | None, setting: str) -> int | None:
    return None if value is None else parse_limit("max_bytes_per_job", value, setting)
