"""Airflow's entry point. Every Airflow process loads it, but only the web server reads its properties."""

from __future__ import annotations

import logging
from functools import cached_property
from importlib import import_module
from typing import Any

from airflow import __version__
from airflow.plugins_manager import AirflowPlugin

from batchmap.web import require_web_extra

log = logging.getLogger(__name__)


def _from_adapter(attribute: str) -> Any:
    return property(lambda plugin: plugin.attributes.get(attribute, []))


class BatchmapPlugin(AirflowPlugin):
    name = "batchmap"

    fastapi_apps = _from_adapter("fastapi_apps")
    external_views = _from_adapter("external_views")
    flask_blueprints = _from_adapter("flask_blueprints")
    appbuilder_menu_items = _from_adapter("appbuilder_menu_items")

    @cached_property
    def attributes(self) -> dict[str, list[Any]]:
        adapter = "airflow2" if __version__.startswith("2.") else "airflow3"
        try:
            require_web_extra()
            return dict(import_module(f"batchmap.web.{adapter}").plugin_attributes())
        except Exception:  # Airflow does not guard these reads, so an error would stop its web server.
            log.exception("batchmap's page is left out")
            return {}
