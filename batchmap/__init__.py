"""Run a job on every new file, in batches, with Airflow.

DAG files are parsed all day and worker images have no Airflow, so each name loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchmap.errors import BatchmapError as BatchmapError
    from batchmap.errors import ConfigError as ConfigError
    from batchmap.errors import Unavailable as Unavailable
    from batchmap.ledger import Ledger as Ledger
    from batchmap.model import Batch as Batch
    from batchmap.model import Item as Item
    from batchmap.pipeline import Pipeline as Pipeline
    from batchmap.pipeline import Route as Route
    from batchmap.report import Report as Report
    from batchmap.runners.cloud_batch import CloudBatch as CloudBatch
    from batchmap.runners.cloud_run import CloudRun as CloudRun
    from batchmap.runners.emr import EMR as EMR
    from batchmap.runners.in_operator import InOperator as InOperator
    from batchmap.runners.in_task import InTask as InTask
    from batchmap.runners.local import Local as Local
    from batchmap.sources.files import Files as Files
    from batchmap.sources.items import Items as Items
    from batchmap.sources.pubsub import PubSub as PubSub
    from batchmap.sources.results import Results as Results

_MODULES = {
    "Batch": "model",
    "BatchmapError": "errors",
    "CloudBatch": "runners.cloud_batch",
    "CloudRun": "runners.cloud_run",
    "ConfigError": "errors",
    "EMR": "runners.emr",
    "Files": "sources.files",
    "InOperator": "runners.in_operator",
    "InTask": "runners.in_task",
    "Item": "model",
    "Items": "sources.items",
    "Ledger": "ledger",
    "Local": "runners.local",
    "Pipeline": "pipeline",
    "PubSub": "sources.pubsub",
    "Report": "report",
    "Results": "sources.results",
    "Route": "pipeline",
    "Unavailable": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'batchmap' has no attribute {name!r}")
    return getattr(import_module(f"batchmap.{_MODULES[name]}"), name)
