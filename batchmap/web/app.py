"""From a request and a known visitor to a response. Every host comes through here."""

from __future__ import annotations

import logging
from collections.abc import Callable
from datetime import UTC, tzinfo
from functools import partial
from typing import Any
from urllib.parse import urlencode
from wsgiref.types import WSGIApplication

from werkzeug import Request, Response
from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, NotFound, SecurityError
from werkzeug.routing import Map, Rule
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server
from werkzeug.wsgi import get_host

from batchmap.errors import BatchmapError, ConfigError
from batchmap.ledger import Ledger
from batchmap.ledger import NotFound as NotInLedger
from batchmap.ledger.changes.requeueing import NoPreview
from batchmap.web import views
from batchmap.web.page_request import PageRequest, Visitor, asset, render

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_UNAVAILABLE = "The ledger is unavailable. See the server's log."
_PIPELINE = "/pipelines/<name>"
_ACTION = f"{_PIPELINE}/<any(requeue,skip,undo,unskip):action>"
# An endpoint is the name of a function in `views`.
ROUTES = Map(
    [
        Rule("/", endpoint="overview", methods=["GET"]),
        Rule("/dag-run", endpoint="dag_run", methods=["GET"]),
        Rule(_PIPELINE, endpoint="pipeline", methods=["GET"]),
        Rule(f"{_PIPELINE}/files", endpoint="files", methods=["GET"]),
        Rule(f"{_PIPELINE}/file", endpoint="story", methods=["GET"]),
        Rule(f"{_PIPELINE}/failures", endpoint="failures", methods=["GET"]),
        Rule(f"{_PIPELINE}/runs", endpoint="runs", methods=["GET"]),
        Rule(f"{_PIPELINE}/run", endpoint="timeline", methods=["GET"]),
        Rule(_ACTION, endpoint="preview", methods=["GET"]),
        Rule(_ACTION, endpoint="confirm", methods=["POST"]),
        Rule("/static/<any('style.css','icon.svg','frame.js'):file>", endpoint="asset", methods=["GET"]),
    ],
    merge_slashes=False,
)


def respond(
    request: Request, visitor: Visitor, root: str, path: str, find_ledger: Callable[[], tuple[str, str]]
) -> Response:
    """`root` is where the browser finds the site, and `path` is the part of the address below it.

    `find_ledger` gives the ledger's URL and the name of its setting.
    """
    url = partial(_url, root)
    try:
        return _dispatch(request, visitor, url, path.rstrip("/") or "/", find_ledger)
    except HTTPException as error:
        code, message = error.code or 500, str(error.description)
    except BatchmapError as error:
        log.warning("batchmap's page cannot use the ledger: %s", error)
        # The message says where the database is.
        code, message = 503, str(error) if visitor.may_read([]) else _UNAVAILABLE
    except Exception:  # The host would answer with bare text or JSON.
        log.exception("batchmap's page failed")
        code, message = 500, "Something went wrong. See the server's log."
    # A form is sent to its preview's own address.
    preview = urlencode(list(request.args.items(multi=True))) if request.method == "POST" else None
    return render("problem", code, request, visitor, url, message=message, preview=preview)


def local_app(ledger_url: str, user: str = "you", zone: tzinfo = UTC) -> WSGIApplication:
    """The page without Airflow, for whoever is at this machine."""
    visitor = Visitor(user, zone, lambda method, dag_id: True)

    @Request.application
    def app(request: Request) -> Response:
        try:
            # Another site can point its own name at 127.0.0.1, but cannot change the name that is sent.
            get_host(request.environ, trusted_hosts=[LOOPBACK, "localhost"])
        except SecurityError:
            raise BadRequest(f"This page answers only at {LOOPBACK} and localhost.") from None
        return respond(
            request, visitor, f"{request.root_path}/", request.path, lambda: (ledger_url, "--ledger")
        )

    return app


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


def local_server(app: WSGIApplication, port: int) -> BaseWSGIServer:
    return make_server(LOOPBACK, port, app, threaded=True, request_handler=_QuietHandler)


def _dispatch(
    request: Request,
    visitor: Visitor,
    url: Callable[..., str],
    path: str,
    find_ledger: Callable[[], tuple[str, str]],
) -> Response:
    try:
        endpoint, arguments = ROUTES.bind("").match(path, request.method)
    except NotFound:
        raise NotFound("There is no such page.") from None
    if endpoint == "asset":
        return asset(arguments["file"])
    view: Callable[..., Response] = getattr(views, endpoint)
    ledger_url, setting = find_ledger()
    with Ledger(ledger_url, setting=setting, create=False) as ledger:
        page = PageRequest(request, visitor, ledger, url)
        if _awaits_first_run(ledger):
            location = ledger.condition().location if visitor.may_read([]) else None
            return page.render("first_run", location=location, setting=setting)
        if "name" not in arguments:
            return view(page)
        page.check_rights(arguments["name"], edits="action" in arguments)
        try:
            return view(page, **arguments)
        except ConfigError as error:  # The ledger has just answered, so this is the request's fault.
            kind = Forbidden if isinstance(error, NoPreview) else BadRequest
            raise (NotFound if isinstance(error, NotInLedger) else kind)(str(error)) from None


def _awaits_first_run(ledger: Ledger) -> bool:
    """Whether the database answers but has no tables yet. A SQLite file needs only its folder."""
    try:
        return not ledger.id
    except NotInLedger:
        return ledger.file is None or ledger.file.parent.is_dir()


def _url(root: str, endpoint: str, query: Any = (), **arguments: str) -> str:
    given = urlencode([(name, value) for name, value in MultiDict(query).items(multi=True) if value])
    return root.rstrip("/") + ROUTES.bind("").build(endpoint, arguments) + (f"?{given}" if given else "")
