"""The container's side. It needs neither Airflow nor the ledger."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchmap.worker.handlers import Reject, RetryLater, Skip
    from batchmap.worker.item import WorkItem
    from batchmap.worker.loop import run

# Each name loads on first use, since parsing a DAG file needs only the placeholders.
_MODULES = {
    "Reject": "handlers",
    "RetryLater": "handlers",
    "Skip": "handlers",
    "WorkItem": "item",
    "run": "loop",
}
__all__ = ["Reject", "RetryLater", "Skip", "WorkItem", "run"]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
