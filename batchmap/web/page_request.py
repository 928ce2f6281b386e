"""One request: who asks, what they may see, and how the answer is rendered."""

from __future__ import annotations

import base64
import hashlib
import mimetypes
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import cache, cached_property
from importlib.resources import files
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from werkzeug import Request, Response, exceptions
from werkzeug.utils import redirect

from batchmap.ledger import Ledger
from batchmap.ledger.queries import status
from batchmap.records.changes import VERBS
from batchmap.records.rows import ExecutionRecord, short_release
from batchmap.selection import STATE_WORDS, Selection, is_glob
from batchmap.text import count, file_size, printable
from batchmap.text.error_kinds import gist_of
from batchmap.text.times import show_duration, show_moment

Method = Literal["GET", "PUT"]
# No DAG can have this id, so only a right to every DAG covers it. Asking with no id would not do:
# some auth managers then answer whether the user has the right to any DAG.
EVERY_DAG = "*"
_FILTERS = (
    "q",
    "state",
    "error",
    "group",
    "release",
    "run",
    "dag",
    "batch",
    "since",
    "until",
    "key",
    "scope",
)


@dataclass(frozen=True)
class Visitor:
    name: str
    zone: tzinfo
    is_authorized: Callable[[Method, str], bool]
    # Airflow's home page, and its page for a DAG id and a run id.
    home_url: str | None = None
    run_url: Callable[[str, str], str] | None = None
    task_log_url: Callable[[ExecutionRecord], str] | None = None

    def may_read(self, dag_ids: Collection[str]) -> bool:
        """Any one of a pipeline's DAGs will do, since each works on the same files."""
        return any(self.is_authorized("GET", dag_id) for dag_id in dag_ids or [EVERY_DAG])

    def may_edit(self, dag_ids: Collection[str]) -> bool:
        """A change makes work for all of a pipeline's DAGs."""
        return all(self.is_authorized("PUT", dag_id) for dag_id in dag_ids or [EVERY_DAG])


@dataclass(frozen=True)
class PageRequest:
    request: Request
    visitor: Visitor
    ledger: Ledger
    url: Callable[..., str]

    @cached_property
    def _dags(self) -> dict[str, list[str]]:
        return self.ledger.read(status.pipeline_dags)

    def readable(self) -> list[str]:
        return [name for name, dag_ids in self._dags.items() if self.visitor.may_read(dag_ids)]

    def check_rights(self, name: str, *, edits: bool) -> None:
        if name not in self._dags or not self.visitor.may_read(self._dags[name]):
            raise exceptions.NotFound(f"There is no pipeline {name[:100]!r} whose DAG you may read.")
        if edits and not self.visitor.may_edit(self._dags[name]):
            dags = ", ".join(self._dags[name]) or "every DAG"
            raise exceptions.Forbidden(f"To change {name}, ask an admin for the right to edit {dags}.")

    def selection(self) -> Selection:
        typed = self.request.args
        name = typed.get("q", "")
        run = typed.get("run", "").strip()
        return Selection.parse(
            states=typed.getlist("state"),
            match=name if is_glob(name) else None,
            contains=None if is_glob(name) else name,
            since=typed.get("since"),
            until=typed.get("until"),
            run=run,
            # These two are hidden in the form, so they go when the run's id is erased.
            dag=run and typed.get("dag"),
            batch=run and typed.get("batch"),
            error=typed.get("error"),
            group=typed.get("group"),
            release=typed.get("release"),
            keys=typed.getlist("key") or None,
            # A link has a space for the empty scope, since links leave out what is empty.
            scopes=["" if scope == " " else scope for scope in typed.getlist("scope")] or None,
            zone=self.visitor.zone,
        )

    def render(self, template: str, name: str | None = None, code: int = 200, **values: object) -> Response:
        values |= {
            "name": name,
            "may_edit": name is not None and self.visitor.may_edit(self._dags[name]),
            # The search as it was typed, to carry into a link.
            "filters": {each: self.request.args.getlist(each) for each in _FILTERS},
        }
        return render(template, code, self.request, self.visitor, self.url, **values)


def render(
    template: str, code: int, request: Request, visitor: Visitor, url: Callable[..., str], /, **values: object
) -> Response:
    html = _templates.get_template(f"{template}.html").render(
        {"name": None, "code": code} | values,
        args=request.args,
        framed=request.headers.get("Sec-Fetch-Dest") == "iframe",
        visitor=visitor,
        zone=visitor.zone,
        now=datetime.now(UTC),
        moment=lambda at: show_moment(at, visitor.zone),
        url=url,
    )
    return Response(html, code, _headers(), mimetype="text/html")


def asset(file: str) -> Response:
    # Pages link to an asset with its version.
    caching = {"Cache-Control": "private, max-age=31536000"}
    return Response(_content(file), mimetype=mimetypes.guess_type(file)[0], headers=_headers() | caching)


def ask_to_log_in(method: str, destination: str | None, login_url: str) -> Response:
    """`destination` is the request's Sec-Fetch-Dest header."""
    # A redirect would hide that a form was not applied, and a login page may refuse to show in a frame.
    if method != "POST" and destination != "iframe":
        return redirect(login_url)
    # The assets need a login too, so this page holds its own.
    held = {"style": _content("style.css"), "script": _content("frame.js")}
    hashes = {
        name: f"'sha256-{base64.b64encode(hashlib.sha256(content).digest()).decode()}'"
        for name, content in held.items()
    }
    html = _templates.get_template("login.html").render(
        {name: Markup(content.decode()) for name, content in held.items()},
        was_change=method == "POST",
        login_url=login_url,
    )
    return Response(html, 401, _headers(**hashes), mimetype="text/html")


def _as_text(value: object) -> object:
    """Autoescaping stops markup, but not the characters that reorder or hide text."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _is_web_address(url: str | None) -> bool:
    return bool(re.match("https?://", url or "", re.IGNORECASE))


@cache
def _content(file: str) -> bytes:
    return files("batchmap.web").joinpath("static", file).read_bytes()


@cache
def _version(file: str) -> str:
    return hashlib.sha256(_content(file)).hexdigest()[:12]


def _headers(style: str = "'self'", script: str = "'self'") -> dict[str, str]:
    return {
        "Content-Security-Policy": (
            f"default-src 'none'; style-src {style}; script-src {script}; img-src 'self'; form-action 'self'; "
            "base-uri 'none'; frame-ancestors 'self'"
        ),
        "X-Content-Type-Options": "nosniff",
        # Our addresses hold file names.
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }


_templates = Environment(
    loader=PackageLoader("batchmap.web"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    number="{:,}".format,
    count=count,
    size=file_size,
    duration=show_duration,
    gist=gist_of,
    short=short_release,
)
_templates.tests.update(web_address=_is_web_address)
_templates.globals.update(states=STATE_WORDS, verbs=VERBS, version=_version)
