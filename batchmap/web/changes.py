"""Requeue, skip and their undoing: a preview, and then exactly what it showed.

The preview's form carries a random ticket. No other site can read or guess one, so it also guards against
cross-site requests.
"""

from __future__ import annotations

import secrets
from dataclasses import replace

from werkzeug import Response
from werkzeug.exceptions import BadRequest, Forbidden, NotFound, RequestEntityTooLarge
from werkzeug.utils import redirect

from batchmap.admin.changes import RequeueOrSkip
from batchmap.ledger.changes.requeueing import Request
from batchmap.model import Priority
from batchmap.records.changes import Action
from batchmap.selection import check_text
from batchmap.web.page_request import PageRequest

_LARGEST_FORM = 100_000


def preview(page: PageRequest, name: str, action: Action) -> Response:
    """Or its result, at an address that Back and Reload can ask for again."""
    typed = page.request.args
    if ticket := typed.get("applied"):
        if not (change := _asked(page, name, action, ticket).outcome()):
            raise NotFound("This result is no longer kept. Each file's story tells what was done to it.")
        return page.render("change", name, change=replace(change, repeated="again" in typed))
    asked = _asked(page, name, action, ticket := secrets.token_hex(16))
    if asked.request.selection.is_everything and not typed.get("all"):
        return page.render("everything", name, action=action)
    return page.render(
        "change", name, change=asked.run(True), selection=asked.request.selection, ticket=ticket
    )


def confirm(page: PageRequest, name: str, action: Action) -> Response:
    request = page.request
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise Forbidden("This request came from another site, so nothing was changed.")
    if not 0 < (request.content_length or 0) <= _LARGEST_FORM:
        raise RequestEntityTooLarge(
            "The form is empty or too large, so nothing was changed. Shorten the reason."
        )
    if not (reason := request.form.get("reason", "").strip()):
        raise BadRequest("The reason is empty, so nothing was changed. Go back and give one.")
    check_text(reason, "The reason")
    ticket = request.form.get("ticket", "")
    change = _asked(page, name, action, ticket, reason).run(False)
    result = request.args.to_dict(flat=False) | {"applied": ticket, "again": int(change.repeated)}
    return redirect(page.url("preview", result, name=name, action=action), 303)


def _asked(
    page: PageRequest, name: str, action: Action, ticket: str, reason: str | None = None
) -> RequeueOrSkip:
    priority, user = Priority.parse(page.request.args.get("priority")), page.visitor.name
    return RequeueOrSkip(
        page.ledger, name, Request(action, page.selection(), priority, user, reason), [user, ticket]
    )
