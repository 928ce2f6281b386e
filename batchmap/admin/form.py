"""Answering a filled-in form of the admin DAG."""

import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, repeat
from typing import IO, Any

from batchmap.admin import FILTERS, GROUPS_SHOWN, PRUNE_BEFORE, Answer, changes, questions
from batchmap.admin.key_lists import KeyFile, is_known_to
from batchmap.clouds.aws import AwsAccess
from batchmap.clouds.gcp import GoogleAccess
from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.ledger import Ledger
from batchmap.ledger.changes.requeueing import NoPreview, Request
from batchmap.ledger.db.rows import pipeline_names
from batchmap.model import Priority
from batchmap.selection import Selection
from batchmap.storage import is_key, is_local, parse, storage_for
from batchmap.text.times import parse_zone

_MOST_LISTED = 200
_HOW_TO_SELECT = (
    "For ls, requeue or skip, put an id such as {group} in the field Failure group. "
    "why shows a file's whole error and its log."
)
_UNNAMED = (
    "Airflow does not know who you are, so fill in Your name. It tells your preview from a colleague's."
)


class Form:
    """`user` is empty if nobody knows who filled it in. `run` says which DAG run this is, in words."""

    def __init__(self, fields: Mapping[str, Any], ledger: Ledger, host: Host, user: str, run: str) -> None:
        self._fields, self._ledger, self._host, self._user, self._run = fields, ledger, host, user, run
        self._actor = f"{user} ({run})" if user else run
        self._zone = parse_zone(fields["time_zone"] or "UTC")
        self._dry_run = fields["apply"] is not True
        # What a person should know about how the form was read.
        self._remarks: list[str] = []

    def answer(self) -> Answer:
        action = self._fields["action"]
        if self._fields.get("undo") and action in ("import", "prune"):
            raise ConfigError(
                "Only a requeue or a skip can be undone. Turn Undo off, or choose one of those."
            )
        answer = self._answer_to(action)
        lines = self._remarks + answer.lines
        if not answer.ok:
            raise ConfigError(" ".join(lines))
        if self._dry_run and action in ("requeue", "skip", "import", "prune") and answer.facts["total"]:
            advice = "To do it, trigger again with Apply turned on."
            if not self._user and action in ("requeue", "skip"):
                advice = f"{_UNNAMED} Then preview again, and trigger with Apply turned on."
            lines.append(f"Nothing was changed. {advice}")
        elif self._dry_run and action in ("pause", "resume") and answer.facts["changed"]:
            lines.append(f"Apply was off, but {action} has no preview and takes effect at once.")
        return Answer(lines, answer.facts)

    def _answer_to(self, action: str) -> Answer:
        ledger, zone = self._ledger, self._zone
        match action:
            case "status":
                lines, found, _ = questions.status(ledger, self._text("pipeline") or None, zone)
                return Answer(lines, found if isinstance(found, list) else [found])
            case "failures":
                return questions.failure_groups(ledger, self._name, zone, GROUPS_SHOWN, _HOW_TO_SELECT)
            case "prune":
                before = self._text("before") or PRUNE_BEFORE
                return changes.prune(ledger, self._name, before, "Prune before", zone, self._dry_run)
            case "pause":
                return changes.pause(ledger, self._name, self._actor, self._fields["reason"], self._warn)
            case "resume":
                return changes.resume(ledger, self._name)
        own = {
            "ls": self._ls,
            "why": self._why,
            "import": self._import,
            "requeue": self._change,
            "skip": self._change,
        }
        return own[action]()

    def _ls(self) -> Answer:
        selection = self._selection()
        page = self._ledger.items(self._name, selection, limit=_MOST_LISTED)
        lines = [
            f"Selected: {selection.describe(self._zone)}.",
            *(questions.file_table(page.items, self._zone) if page.items else ["No file matches."]),
            *([f"Only the {_MOST_LISTED} last discovered are shown."] if page.next else []),
        ]
        return Answer(lines, {"shown": len(page.items), "more": page.next is not None})

    def _why(self) -> Answer:
        keys = list(dict.fromkeys(self._pasted() or ()))
        if not 0 < len(keys) <= _MOST_LISTED:
            raise ConfigError(f"For why, put from 1 to {_MOST_LISTED} names or keys in the field Files.")
        stories = [self._ledger.why(self._name, key) for key in keys]
        return Answer(
            [line for story in stories for line in (*story.lines(self._zone), "")],
            [{"key": story.key, "verdict": story.verdict(self._zone)} for story in stories],
        )

    def _change(self) -> Answer:
        command, selection = self._fields["action"], self._selection()
        if selection.is_everything and self._fields["all"] is not True:
            raise ConfigError(f"Give a filter, or turn on All files to {command} every file.")
        if not (self._user or self._dry_run):
            raise ConfigError(f"Nothing was changed. {_UNNAMED} Then trigger with Apply off, to preview.")
        request = Request(
            changes.action_of(command, bool(self._fields.get("undo"))),
            selection,
            Priority.parse(self._text("priority")),
            self._actor,
            self._fields["reason"],
            ticket=self._user and self._ticket(selection),
            # The form is part of it, because a deleted run's id can be used again for another request.
            sender=hashlib.sha256(json.dumps([self._run, self._fields], sort_keys=True).encode()).hexdigest(),
        )
        try:
            answer = changes.requeue_or_skip(self._ledger, self._name, request, self._zone, self._dry_run)
        except NoPreview as error:
            raise ConfigError(
                f"{error} Trigger with Apply off, and then again with Apply on and the same filters and priority."
            ) from None
        del answer.facts["unknown_keys"][_MOST_LISTED:]  # The result is stored in Airflow's database.
        return answer

    def _ticket(self, asked: Selection) -> object:
        """The fields in which a preview and the form that applies it must agree. The reason is not one."""
        rest = replace(
            asked, states=tuple(sorted(asked.states)), since=None, until=None, keys=None, scopes=None
        )
        return [
            self._user.lower(),
            [self._text(name).lower() for name in ("who", "since", "until")],
            sorted(zip(asked.keys or (), asked.scopes or repeat(""), strict=False)),
            rest.describe(),
        ]

    def _import(self) -> Answer:
        name, uri, prefix = self._text("pipeline"), self._text("list_uri"), self._fields["prefix"]
        if not (name and (uri or self._text("keys"))):
            raise ConfigError("For import, name a pipeline, and fill in List to import or Files.")
        listed = self._read(io.BytesIO(self._download(uri)), uri, prefix) if uri else ()
        return changes.import_done(
            self._ledger,
            name,
            chain(self._pasted(prefix) or (), listed),
            prefix,
            self._actor,
            self._fields["reason"],
            self._dry_run,
        )

    def _warn(self, warnings: list[str], may_be_mistyped: bool) -> None:
        if may_be_mistyped and self._dry_run:
            raise ConfigError(
                " ".join([*warnings, "Nothing was paused. To hold it before its first run, turn on Apply."])
            )
        self._remarks += warnings

    def _text(self, field: str) -> str:
        return str(self._fields.get(field) or "").strip()

    @cached_property
    def _name(self) -> str:
        if name := self._text("pipeline"):
            return name
        if len(names := self._ledger.read(pipeline_names)) != 1:
            raise ConfigError(f"Name a pipeline in the form. The ledger has: {', '.join(names) or 'none'}.")
        return names[0]

    def _pasted(self, prefix: str | None = None) -> KeyFile | None:
        return self._read(self._fields["keys"], "The field Files", prefix) if self._text("keys") else None

    def _read(self, file: IO[bytes] | str, origin: str, prefix: str | None) -> KeyFile:
        listed = KeyFile(file, origin, is_known_to(self._ledger, self._name, prefix))
        self._remarks += listed.remarks
        return listed

    def _selection(self) -> Selection:
        keys, scopes = listed.whole() if (listed := self._pasted()) else (None, None)
        return Selection.parse(
            states=self._fields["state"],
            keys=keys,
            scopes=scopes,
            zone=self._zone,
            **{name: self._fields[name] for name in FILTERS},
        )

    def _download(self, uri: str) -> bytes:
        if is_local(uri) or not (is_key(uri) and parse(uri).name):
            raise ConfigError(f"The list's address is {uri[:200]!r}. Give one such as gs://bucket/done.csv.")
        try:
            data = storage_for(uri, GoogleAccess(self._host), AwsAccess(self._host)).read(uri)
        except ConfigError:  # Its message would speak of staging=.
            raise ConfigError(
                f"Cannot read {uri}. Check Airflow's credentials, and that they may read it."
            ) from None
        if data is None:
            raise ConfigError(f"There is no file at {uri}. Correct its address.")
        return data
