"""A DAG whose trigger form inspects and reprocesses, for where the command line cannot be run."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from batchmap.admin import FILTERS, PRIORITY_HELP, PRUNE_BEFORE, UNDO_HELP, Answer
from batchmap.errors import ConfigError
from batchmap.selection import STATE_WORDS
from batchmap.tasks import compat
from batchmap.tasks.compat import DAG, Param, task
from batchmap.tasks.host import AirflowHost
from batchmap.text import printable

log = logging.getLogger(__name__)

_ACTIONS = (
    "status",
    "failures",
    "ls",
    "why",
    "requeue",
    "skip",
    "import",
    "prune",
    "pause",
    "resume",
    "doctor",
)
_SELECTING = ("keys", "state", *FILTERS)
_NARROWING = (*_SELECTING, "list_uri", "prefix", "before")
# Of those, what each action reads. The form remembers its last values, so the rest may well be filled in.
_USED_FIELDS = {
    **dict.fromkeys(("ls", "requeue", "skip"), _SELECTING),
    "why": ("keys",),
    "import": ("keys", "list_uri", "prefix"),
    "prune": ("before",),
}
_ABOUT = """\
Trigger this DAG to inspect or reprocess a pipeline's files. The answer is in the task's log.

`requeue`, `skip`, `import` and `prune` only show what they would change until you turn on **Apply**. `requeue`
and `skip` then change only the files that your own preview showed. `pause` and `resume` take effect at once.
"""


def admin_dag(dag_id: str = "batchmap_admin", *, ledger: str | None = None, **dag_arguments: Any) -> DAG:
    """A DAG that does what the commands of the same names do. Assign it to a name in a DAG file.

    Whoever may trigger it may change every pipeline in the ledger.

    Args:
        ledger: A database URL. Otherwise the connection `batchmap_ledger`, then `BATCHMAP_LEDGER`.
        dag_arguments: Passed on to `DAG`, such as `access_control` or `default_args`.
    """

    def admin() -> object:
        """Do what the form asks."""
        # The form is read here and never passed as an argument, which Airflow would render as a template.
        try:
            lines, result, _ = _answer(compat.get_current_context(), ledger)
        except ConfigError as error:
            raise compat.AirflowFailException(printable(str(error))) from None
        log.info("%s", "\n".join(["", *map(printable, lines)]))
        return result

    defaults: dict[str, Any] = {
        "schedule": None,
        "is_paused_upon_creation": False,
        "tags": ["batchmap"],
        "doc_md": _ABOUT,
    }
    with DAG(dag_id, params=_form(), **defaults | dag_arguments) as dag:
        task(multiple_outputs=False)(admin)()
    return dag


def _form() -> dict[str, Any]:
    def text(title: str, description: str, **schema: Any) -> Param:
        return Param(None, type=["null", "string"], title=title, description=description, **schema)

    return {
        "action": Param("status", enum=list(_ACTIONS), type="string", title="Action"),
        "pipeline": text("Pipeline", "It may stay empty for status, or if the ledger has only one."),
        "keys": text(
            "Files",
            "One on each line, or pasted CSV. A name is enough, except for import.",
            format="multiline",
        ),
        "state": text("State", f"Any of: {', '.join(STATE_WORDS)}."),
        **{name: text(each.title, each.help) for name, each in FILTERS.items()},
        "all": Param(False, type="boolean", title="All files", description="Needed if no filter is given."),
        "priority": text("Priority", f"For requeue: high, normal or low. {PRIORITY_HELP}"),
        "undo": Param(False, type="boolean", title="Undo", description=f"For requeue and skip. {UNDO_HELP}"),
        "list_uri": text("List to import", "A gs:// or s3:// file of keys. Or paste them into Files."),
        "prefix": text("Prefix", "For importing bare names: their folder, such as gs://bucket/."),
        "before": text("Prune before", f"For prune: an age or a time. By default {PRUNE_BEFORE}."),
        "dag_file": text("DAG file", "For doctor. Relative to the folder of this DAG, such as videos.py."),
        "reason": text("Reason", "Why, for the record."),
        "who": text(
            "Your name", "Needed for requeue and skip where Airflow does not keep who triggered a run."
        ),
        "apply": Param(
            False,
            type="boolean",
            title="Apply",
            description="Off, requeue, skip, import and prune only preview. pause and resume act at once either "
            "way, except that pause needs it for a name that has never run.",
        ),
        "time_zone": Param("UTC", type="string", title="Time zone", description="Such as Asia/Tokyo."),
    }


def _answer(context: Any, ledger_argument: str | None) -> Answer:
    from batchmap.admin.form import Form
    from batchmap.ledger import Ledger
    from batchmap.records.rows import to_json

    run, fields = context["dag_run"], _form()
    # Whatever [core] dag_run_conf_overrides_params says.
    form = {name: context["params"][name] for name in fields} | (run.conf or {})
    if unknown := sorted(set(form) - set(fields)):  # A misspelt filter must not widen a requeue.
        raise ConfigError(f"The form has no field {unknown[0]!r}. Its fields are {', '.join(fields)}.")
    ignored = [
        f"{form['action']} does not use the field {fields[name].schema['title']} ({name})."
        for name in _NARROWING
        if name not in _USED_FIELDS.get(form["action"], ()) and str(form[name] or "").strip()
    ]
    # A filter that is ignored would let more files change than were meant.
    if ignored and form["action"] in ("requeue", "skip", "import", "prune"):
        raise ConfigError(f"{ignored[0]} Empty it, and trigger again.")
    if form["action"] not in _ACTIONS:
        raise ConfigError(f"There is no action {form['action']!r}. Use one of {', '.join(_ACTIONS)}.")
    if form["action"] == "doctor":  # It must work when the ledger does not.
        return _doctor(form["dag_file"] or "", Path(context["dag"].fileloc).parent)
    user = getattr(run, "triggering_user_name", None) or (form["who"] or "").strip()
    host = AirflowHost(context)
    url, setting = host.ledger_url(ledger_argument)
    with Ledger(url, setting=setting, create=form["action"] in ("import", "pause"), upgrade=False) as ledger:
        answer = Form(form, ledger, host, user, f"run {run.run_id} of {run.dag_id}").answer()
    return Answer(ignored + answer.lines, json.loads(to_json(answer.facts)))


def _doctor(dag_file: str, folder: Path) -> Answer:
    from batchmap.tasks.inspecting import check_dag_file

    path = (folder / dag_file.strip()).resolve()
    # Loading a file runs it, so only one that Airflow runs anyway.
    folders = (folder, Path(compat.conf.get("core", "dags_folder")))
    if not (path.is_file() and any(path.is_relative_to(each.resolve()) for each in folders)):
        raise ConfigError(f"For doctor, put the name of a file under {folder} in the field DAG file.")
    if not (answer := check_dag_file(path, in_task=True)).ok:
        raise compat.AirflowFailException("\n".join(["", *answer.lines]))
    return answer
