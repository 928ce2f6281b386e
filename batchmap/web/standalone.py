"""The page without Airflow, for whoever is at this machine."""

from __future__ import annotations

from datetime import UTC, tzinfo
from wsgiref.types import WSGIApplication

from werkzeug import Request, Response
from werkzeug.exceptions import BadRequest, SecurityError
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server
from werkzeug.wsgi import get_host

from batchmap.web.app import Site
from batchmap.web.page_request import Visitor

LOOPBACK = "127.0.0.1"


def local_app(ledger_url: str, user: str = "you", zone: tzinfo = UTC) -> WSGIApplication:
    site = Site(lambda: (ledger_url, "--ledger"))
    visitor = Visitor(user, zone, lambda method, dag_id: True)

    @Request.application
    def app(request: Request) -> Response:
        try:
            # Another site can point its own name at 127.0.0.1, but cannot change the name that is sent.
            get_host(request.environ, trusted_hosts=[LOOPBACK, "localhost"])
        except SecurityError:
            raise BadRequest(f"This page answers only at {LOOPBACK} and localhost.") from None
        return site.respond(request, visitor, root=f"{request.root_path}/", path=request.path)

    return app


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


def local_server(app: WSGIApplication, port: int) -> BaseWSGIServer:
    return make_server(LOOPBACK, port, app, threaded=True, request_handler=_QuietHandler)
