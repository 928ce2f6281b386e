"""The page as a blueprint of Airflow 2's web server."""

from __future__ import annotations

from functools import cache
from typing import Any

from airflow import settings
from airflow.auth.managers.models.resource_details import DagDetails
from airflow.models.dagrun import DagRun
from airflow.security.permissions import RESOURCE_DAG
from airflow.www.extensions.init_auth_manager import get_auth_manager
from flask import Blueprint, request, url_for
from flask.blueprints import BlueprintSetupState
from werkzeug import Response

from batchmap.records.rows import ExecutionRecord
from batchmap.tasks.host import AirflowHost
from batchmap.web.app import respond
from batchmap.web.page_request import Visitor, ask_to_log_in


def plugin_attributes() -> dict[str, list[Any]]:
    blueprint = Blueprint("batchmap", __name__, url_prefix="/batchmap")
    for rule in ("/", "/<path:path>"):
        blueprint.add_url_rule(rule, "page", _page, methods=["GET", "POST"], provide_automatic_options=False)
    blueprint.record(_leave_csrf_to_the_site)
    # The name is the permission that shows the entry. One of our own would be given to admins only.
    entry = {"name": RESOURCE_DAG, "label": "batchmap", "href": "batchmap.page"}
    return {"flask_blueprints": [blueprint], "appbuilder_menu_items": [entry]}


def _leave_csrf_to_the_site(state: BlueprintSetupState) -> None:
    # Commands such as `airflow users` also register blueprints, in an app that has no such extension.
    if csrf := state.app.extensions.get("csrf"):
        csrf.exempt(state.blueprint)


def _page(path: str = "") -> Response:
    manager = get_auth_manager()
    if not manager.is_logged_in():
        login_url = manager.get_url_login(next_url=request.url)
        return ask_to_log_in(request.method, request.headers.get("Sec-Fetch-Dest"), login_url)
    links = _Links()
    visitor = Visitor(
        manager.get_user_name(),
        settings.TIMEZONE,
        lambda method, dag_id: manager.is_authorized_dag(method=method, details=DagDetails(id=dag_id)),
        home_url=url_for("Airflow.index"),
        run_url=links.grid,
        task_log_url=links.log,
    )
    return respond(
        request, visitor, url_for("batchmap.page"), f"/{path}", lambda: AirflowHost().ledger_url(None)
    )


class _Links:
    """To Airflow's own pages. Each run is looked up once for a request."""

    def __init__(self) -> None:
        self._run = cache(lambda dag_id, run_id: next(iter(DagRun.find(dag_id=dag_id, run_id=run_id)), None))
        self._tries = cache(
            lambda run: {(each.task_id, each.map_index): each.try_number for each in run.get_task_instances()}
        )

    def grid(self, dag_id: str, run_id: str, **more: Any) -> str:
        # Without a base date, the grid knows only the latest runs.
        base_date = (run := self._run(dag_id, run_id)) and run.execution_date.isoformat()
        return url_for("Airflow.grid", dag_id=dag_id, dag_run_id=run_id, base_date=base_date, **more)

    def log(self, job: ExecutionRecord) -> str:
        """Every page of Airflow 2 opens on a task's last try, so an earlier one's log comes as a file."""
        run = self._run(job.dag_id, job.run_id)
        task: Any = {"task_id": job.task_id, "map_index": None if job.map_index == -1 else job.map_index}
        if not (run and job.task_try) or job.task_try >= self._tries(run).get(
            (job.task_id, job.map_index), 0
        ):
            return self.grid(job.dag_id, job.run_id, tab="logs", **task)
        task |= {"execution_date": run.execution_date.isoformat(), "try_number": job.task_try}
        return url_for("Airflow.get_logs_with_metadata", dag_id=job.dag_id, format="file", **task)
