"""Task factories. Within a run, only this package imports Airflow."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from batchmap.errors import missing_extra

if find_spec("airflow") is None:
    raise missing_extra("airflow", "batchmap.tasks")

from batchmap.tasks.factories import (
    announce,
    create_batches,
    discover,
    finished_asset,
    process,
    report,
    run_batch,
    run_item,
    select,
)

if TYPE_CHECKING:
    from batchmap.tasks.admin import admin_dag
    from batchmap.tasks.emr import emr_cluster, emr_step
    from batchmap.tasks.handing_out import hand_out
    from batchmap.tasks.results import finished
    from batchmap.tasks.waking import waker

# DAG files are parsed all day, and most use none of these.
_LOADED_ON_USE = {
    "admin_dag": "admin",
    "emr_cluster": "emr",
    "emr_step": "emr",
    "finished": "results",
    "hand_out": "handing_out",
    "waker": "waking",
}
__all__ = [
    "admin_dag",
    "announce",
    "create_batches",
    "discover",
    "emr_cluster",
    "emr_step",
    "finished",
    "finished_asset",
    "hand_out",
    "process",
    "report",
    "run_batch",
    "run_item",
    "select",
    "waker",
]


def __getattr__(name: str) -> object:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
