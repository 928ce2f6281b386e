"""From a request and a known visitor to a response. Every host comes through here."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlencode

from werkzeug import Request, Response
from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, NotFound
from werkzeug.routing import Map, Rule

from batchmap.errors import BatchmapError, ConfigError
from batchmap.ledger import Ledger
from batchmap.ledger import NotFound as NotInLedger
from batchmap.ledger.changes.previews import NoPreview
from batchmap.web import changes, views
from batchmap.web.page_request import PageRequest, Visitor, asset, render

log = logging.getLogger(__name__)

_UNAVAILABLE = "The ledger is unavailable. See the server's log."
_PIPELINE = "/pipelines/<name>"
_ACTION = f"{_PIPELINE}/<any(requeue,skip,undo,unskip):action>"
_VIEWS: list[tuple[str, str, Callable[..., Response]]] = [
    ("GET", "/", views.overview),
    ("GET", "/dag-run", views.dag_run),
    ("GET", _PIPELINE, views.pipeline),
    ("GET", f"{_PIPELINE}/files", views.files),
    ("GET", f"{_PIPELINE}/file", views.story),
    ("GET", f"{_PIPELINE}/failures", views.failures),
    ("GET", f"{_PIPELINE}/runs", views.runs),
    ("GET", f"{_PIPELINE}/run", views.timeline),
    ("GET", _ACTION, changes.preview),
    ("POST", _ACTION, changes.confirm),
]
_BY_ENDPOINT = {view.__name__: view for _, _, view in _VIEWS}
ROUTES = Map(
    [
        *(Rule(path, endpoint=view.__name__, methods=[method]) for method, path, view in _VIEWS),
        Rule("/static/<any('style.css','icon.svg','frame.js'):file>", endpoint="asset", methods=["GET"]),
    ],
    merge_slashes=False,
)


class Site:
    """The whole site, whichever server it runs in.

    Args:
        find_ledger: Gives the ledger's URL and the name of its setting. It is asked at every request.
    """

    def __init__(self, find_ledger: Callable[[], tuple[str, str]]) -> None:
        self._find_ledger = find_ledger

    def respond(self, request: Request, visitor: Visitor, root: str, path: str) -> Response:
        """`root` is where the browser finds the site, and `path` is the part of the address below it."""
        url = partial(_url, root)
        try:
            return self._dispatch(request, visitor, url, path.rstrip("/") or "/")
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

    def _dispatch(self, request: Request, visitor: Visitor, url: Callable[..., str], path: str) -> Response:
        try:
            endpoint, arguments = ROUTES.bind("").match(path, request.method)
        except NotFound:
            raise NotFound("There is no such page.") from None
        if endpoint == "asset":
            return asset(arguments["file"])
        ledger_url, setting = self._find_ledger()
        with Ledger(ledger_url, setting=setting, create=False) as ledger:
            page = PageRequest(request, visitor, ledger, url)
            if _awaits_first_run(ledger):
                location = ledger.condition().location if visitor.may_read([]) else None
                return page.render("first_run", location=location, setting=setting)
            if "name" not in arguments:
                return _BY_ENDPOINT[endpoint](page)
            page.check_rights(arguments["name"], edits="action" in arguments)
            try:
                return _BY_ENDPOINT[endpoint](page, **arguments)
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
