"""Writes docs/api.md from the docstrings: `python -m tests.support.api_page`."""

import ast
import re
from pathlib import Path

from batchmap.model import DEFAULT_ROUTE
from batchmap.runners.emr import DEFAULT_IDLE_TIMEOUT

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/api.md"
_WIDTH = 100
_START = """\
<!-- Do not edit. `python -m tests.support.api_page` writes this page from the docstrings. -->

# API reference

[How a pipeline works](concepts.md#words) explains the words.
A duration is a `timedelta`, a number of seconds, or text such as `"5m"`.
"""
# Each entry is a module, a name in it, and the members to show.
SECTIONS = {
    ("Pipelines", "Import these from `batchmap`."): [
        "pipeline Pipeline discover claim run",
        "pipeline Route",
        "report Report summary",
    ],
    ("Sources", "Import these from `batchmap`."): [
        "sources.files Files",
        "sources.pubsub PubSub",
        "sources.items Items",
        "sources.results Results",
    ],
    ("Runners", "Import these from `batchmap`."): [
        "runners.cloud_run CloudRun",
        "runners.cloud_batch CloudBatch",
        "runners.emr EMR",
        "runners.local Local",
        "runners.in_task InTask",
        "runners.in_operator InOperator",
    ],
    (
        "Task factories",
        "These are in `batchmap.tasks`. `operator_arguments` go to Airflow's operator.",
    ): [
        "tasks.factories process",
        "tasks.factories discover",
        "tasks.factories create_batches",
        "tasks.factories run_batch",
        "tasks.factories report",
        "tasks.factories select",
        "tasks.factories run_item",
        "tasks.results finished",
        "tasks.handing_out hand_out",
        "tasks.factories announce",
        "tasks.factories finished_asset",
        "tasks.waking waker",
        "tasks.admin admin_dag",
        "tasks.emr emr_cluster",
        "tasks.emr emr_step",
    ],
    ("The ledger", "Import `Ledger` from `batchmap`, and `Selection` from `batchmap.selection`."): [
        "ledger Ledger counts status items export failures why results requeue skip import_done pause resume prune",
        "selection Selection parse",
    ],
    ("The worker", "These are in `batchmap.worker`, and need neither Airflow nor the ledger."): [
        "worker.loop run",
        "worker.item WorkItem path open url out companions relpath reldir",
        "worker.handlers RetryLater",
        "worker.handlers Reject",
        "worker.handlers Skip",
    ],
    ("Errors", "Import these from `batchmap`."): [
        "errors BatchmapError",
        "errors ConfigError",
        "errors Unavailable",
    ],
}
_IMPORTED_DEFAULTS = {"DEFAULT_ROUTE": DEFAULT_ROUTE, "DEFAULT_IDLE_TIMEOUT": DEFAULT_IDLE_TIMEOUT}
_NOT_BUILT_BY_USERS = {"BatchmapError", "WorkItem"}


def text():
    parts = [_START.strip()]
    for (title, introduction), entries in SECTIONS.items():
        parts += [f"## {title}", introduction]
        for module, name, *members in map(str.split, entries):
            node = _child(_parsed(module), name)
            parts += _entry(node, "###", name)
            for member in members:
                parts += _entry(_child(node, member), "####", f"{name}.{member}")
    return "\n\n".join(filter(None, parts)) + "\n"


def _parsed(module):
    path = ROOT.joinpath("batchmap", *module.split("."))
    source = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())
    # A default that names a constant shows its value.
    constants = {
        ast.unparse(each.targets[0]): each.value for each in source.body if isinstance(each, ast.Assign)
    }
    constants |= {name: ast.parse(repr(value)).body[0].value for name, value in _IMPORTED_DEFAULTS.items()}
    for node in ast.walk(source):
        if isinstance(node, ast.arguments):
            for defaults in (node.defaults, node.kw_defaults):
                defaults[:] = [constants.get(getattr(each, "id", None), each) for each in defaults]
    return source


def _child(parent, name):
    """The last, which follows any overloads."""
    return {getattr(node, "name", None): node for node in parent.body}.get(name)


def _entry(node, level, name):
    prose, *sections = re.split(r"^(Args|Attributes):\n", ast.get_docstring(node) or "", flags=re.M)
    tables = [_table(kind, body) for kind, body in zip(sections[::2], sections[1::2], strict=True)]
    return [f"{level} `{name}`", _signature(node, name.rpartition(".")[2]), prose.strip(), *tables]


def _signature(node, name):
    if isinstance(node, ast.ClassDef):
        node = None if name in _NOT_BUILT_BY_USERS else _child(node, "__init__")
    if node is None or any(ast.unparse(each) == "property" for each in node.decorator_list):
        return ""
    parameters = _parameters(node.args)
    returns = f" -> {ast.unparse(node.returns)}" if node.name != "__init__" else ""
    line = f"{name}({', '.join(parameters)}){returns}"
    if len(line) > _WIDTH:
        line = "".join([f"{name}(\n", *(f"    {each},\n" for each in parameters), f"){returns}"])
    return f"```text\n{line}\n```"


def _parameters(arguments):
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    shown = [
        _parameter(each, default)
        for each, default in zip(arguments.args, defaults, strict=True)
        if each.arg not in ("self", "cls")
    ]
    if arguments.vararg or arguments.kwonlyargs:
        shown.append(f"*{arguments.vararg.arg if arguments.vararg else ''}")
    shown += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    return shown + ([f"**{arguments.kwarg.arg}"] if arguments.kwarg else [])


def _parameter(parameter, default):
    return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")


def _table(kind, body):
    body, _, after = body.partition("\n\n")
    rows = re.findall(r"^    (\S[^:]*): (.*(?:\n {8}.*)*)", body, re.M)
    lines = [f"| {'Argument' if kind == 'Args' else 'Attribute'} | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {' '.join(meaning.split())} |" for name, meaning in rows]
    return "\n".join([*lines, "", after]).strip()


if __name__ == "__main__":
    PAGE.write_text(text())
