"""The page as an application inside Airflow 3's API server."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.resources import files
from typing import Any
from urllib.parse import quote, urlencode

from a2wsgi import WSGIMiddleware
from airflow import settings
from airflow.api_fastapi.app import API_ROOT_PATH, get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.configuration import conf
from airflow.models.dag import DagModel
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from starlette.types import Receive, Scope, Send
from werkzeug import Request as WsgiRequest

from batchmap.records.rows import ExecutionRecord
from batchmap.tasks.host import AirflowHost
from batchmap.web.app import respond
from batchmap.web.page_request import Method, Visitor, ask_to_log_in

ROOT = f"{API_ROOT_PATH}batchmap/"


def plugin_attributes() -> dict[str, list[Any]]:
    # Airflow guards no route of a plugin, so FastAPI's own pages are left out.
    app = FastAPI(openapi_url=None, exception_handlers={401: _ask_to_log_in, 403: _ask_to_log_in})
    app.add_api_route("/{path:path}", _page, methods=["GET", "HEAD", "POST"])
    icon = files("batchmap.web").joinpath("static/icon.svg").read_text()
    entry: dict[str, Any] = {
        "name": "batchmap",
        "href": ROOT,
        "destination": "nav",
        "url_route": "batchmap",
        "icon": f"data:image/svg+xml,{quote(icon)}",
    }
    of_run = f"{ROOT}dag-run?dag={{DAG_ID}}&run={{RUN_ID}}"
    tabs = [
        entry | {"name": "Files", "href": href, "destination": view, "url_route": f"batchmap_{view}"}
        for view, href in (
            ("dag_run", of_run),
            ("task_instance", of_run + "&task={TASK_ID}&index={MAP_INDEX}"),
        )
    ]
    return {
        "fastapi_apps": [{"name": "batchmap", "app": app, "url_prefix": "/batchmap"}],
        "external_views": [entry | {"nav_top_level": True}, *tabs],
    }


async def _ask_to_log_in(request: Request, error: HTTPException) -> Response:
    """Airflow raises 401 for a token that is missing or has expired, and 403 for one that it cannot read."""
    if "text/html" not in request.headers.get("accept", ""):
        return await http_exception_handler(request, error)
    login_url = f"{API_ROOT_PATH}api/v2/auth/login?{urlencode({'next': request.url})}"
    answer = ask_to_log_in(request.method, request.headers.get("Sec-Fetch-Dest"), login_url)
    return Response(answer.get_data(), answer.status_code, dict(answer.headers))


def _page(path: str, user: GetUserDep) -> Response:
    def is_authorized(method: Method, dag_id: str) -> bool:
        details = DagDetails(id=dag_id)
        if conf.getboolean("core", "multi_team", fallback=False):
            details.team_name = DagModel.get_team_name(dag_id)
        return get_auth_manager().is_authorized_dag(method=method, details=details, user=user)

    visitor = Visitor(user.get_name(), settings.TIMEZONE, is_authorized, API_ROOT_PATH, _run_url, _log_url)
    return _SiteResponse(visitor, f"/{path}")


def _run_url(dag_id: str, run_id: str) -> str:
    return f"{API_ROOT_PATH}dags/{quote(dag_id, safe='')}/runs/{quote(run_id, safe='')}"


def _log_url(job: ExecutionRecord) -> str:
    """A task instance's page opens on its log."""
    mapped = "" if job.map_index == -1 else f"/mapped/{job.map_index}"
    which = f"?try_number={job.task_try}" if job.task_try else ""
    return f"{_run_url(job.dag_id, job.run_id)}/tasks/{quote(job.task_id or '', safe='')}{mapped}{which}"


def _wsgi(environ: Any, start_response: Any) -> Iterable[bytes]:
    visitor, path = environ["asgi.scope"]["batchmap"]
    response = respond(WsgiRequest(environ), visitor, ROOT, path, lambda: AirflowHost().ledger_url(None))
    return response(environ, start_response)


class _SiteResponse(Response):
    """Hands a request whose user is known to the site, in threads that Airflow's own routes do not wait for."""

    _bridge: Any = WSGIMiddleware(_wsgi)

    def __init__(self, visitor: Visitor, path: str) -> None:
        super().__init__()
        self._asked = (visitor, path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._bridge({**scope, "batchmap": self._asked}, receive, send)
