"""Rendering Airflow's templates to text, in settings and in a source's pattern. File names are never rendered."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from jinja2 import StrictUndefined, TemplateError, meta, nodes
from jinja2.sandbox import SandboxedEnvironment

from batchmap.errors import ConfigError
from batchmap.model import Interval, Tick
from batchmap.sources.patterns import DATE_VARIABLE, escape
from batchmap.sources.spec import ANY_DATE, ANY_TEXT
from batchmap.tasks import compat

_LOOKS_BACK = re.compile(r"ds_add\([^)]*-\s*\d|subtract|-\s*macros\.|timedelta\([^)]*-\s*\d|prev_|yesterday")
# What a person sets. Anything else in a template may move with time.
_SETTINGS = {"var", "conn", "params", "dag", "task"}
_CLOCKS = {"now", "utcnow", "today", "datetime_diff_for_humans"}
_DAY = timedelta(days=1)


def as_text(text: str, context: Mapping[str, Any]) -> str:
    """With the DAG's macros and filters. Text with no template, such as a shell's `${#name}`, stays as it is."""
    environment = context["dag"].get_template_env(force_sandboxed=True)
    if environment.variable_start_string not in text and environment.block_start_string not in text:
        return text
    environment.keep_trailing_newline = True
    # Only those that it uses: in Airflow 2, reading a deprecated variable warns.
    used = meta.find_undeclared_variables(environment.parse(text)) | set(environment.globals)
    return str(
        environment.from_string(text).render({name: context[name] for name in used if name in context})
    )


class AirflowCalendar:
    def __init__(self, context: Mapping[str, Any]) -> None:
        self._context = context
        self._dag = context["dag"]
        self._run_type = getattr(kind := context["dag_run"].run_type, "value", kind)
        start, end = context.get("data_interval_start"), context.get("data_interval_end")
        interval = Interval(start, end) if start and end else None
        self._date = context.get("logical_date") or start
        self.now = Tick(self._date or datetime.now(UTC), interval, self._run_type == "scheduled")

    def render(self, template: str, tick: Tick | None = None) -> str:
        """Each value stays text, also one such as `[1]`."""
        return self._render(template, self._dates(tick) if tick else {})

    def shape(self, template: str) -> str:
        constants = {
            name for name, value in (self._dag.user_defined_macros or {}).items() if not callable(value)
        }

        def blur(tree: nodes.Template) -> None:
            for output in tree.find_all(nodes.Output):
                output.nodes = [
                    each
                    if _names_in(each) <= _SETTINGS | constants
                    else nodes.Filter(each, "blurred", [], [], None, None)
                    for each in output.nodes
                ]

        return self._render(template, {}, blur)

    def ticks_between(self, after: datetime, before: datetime) -> list[Tick]:
        """The schedule's runs in that span, and a day that a daily one steps over when the clocks go back."""
        runs = compat.scheduled_runs(self._dag, after, None, catchup=True)
        scheduled = (Tick(interval.start, interval) for _, interval in runs if interval)
        ticks = [tick for tick in takewhile(lambda tick: tick.date < before, scheduled) if tick.date > after]
        dates = [each.astimezone(UTC) for each in (after, *(tick.date for tick in ticks), before)]
        for date, following in pairwise(dates):
            if following - date < 1.1 * _DAY and following.date() - date.date() > _DAY:
                ticks.append(Tick(date + _DAY, Interval(date + _DAY, following)))
        return ticks

    def _render(
        self,
        template: str,
        dates: Mapping[str, Any],
        edit: Callable[[nodes.Template], None] = lambda tree: None,
    ) -> str:
        self._require_an_interval(template)
        try:
            tree = self._environment.parse(template)
            # Only those that it uses: in Airflow 2, reading a deprecated variable warns.
            used = [name for name in meta.find_undeclared_variables(tree) if name in self._context]
            _require_values(tree)
            edit(tree)
            values = {name: dates[name] if name in dates else self._context[name] for name in used}
            return self._environment.from_string(tree.set_environment(self._environment)).render(values)  # type: ignore[arg-type]
        except Exception as error:  # A macro may raise anything, and a missing Variable differs by version.
            raise ConfigError(
                f"Cannot render {template!r}: {error}. Correct its template, or the value."
            ) from None

    @cached_property
    def _environment(self) -> SandboxedEnvironment:
        environment = SandboxedEnvironment(
            undefined=StrictUndefined, finalize=lambda value: escape(str(value))
        )
        airflows = self._dag.get_template_env()
        environment.filters.update(
            airflows.filters, blurred=_blurred, not_empty=_not_empty, path_part=_path_part
        )
        environment.globals.update(airflows.globals)
        return environment

    def _dates(self, tick: Tick) -> dict[str, Any]:
        """The template variables of a run at that tick."""
        dates = compat.date_variables(tick)
        return dates | {"dag_run": _Overlaid(self._context["dag_run"], dates)}

    def _require_an_interval(self, template: str) -> None:
        if not DATE_VARIABLE.search(template):
            return
        if not self._date:
            raise ConfigError(
                f"The pattern {template!r} needs a date, and this run has none. Trigger it with a logical date."
            )
        start, end = self.now.interval or (None, None)
        if self._run_type in ("scheduled", "backfill") and start == end and not _LOOKS_BACK.search(template):
            raise ConfigError(
                f"The pattern {template!r} would list a period that has only just begun, and never see its later "
                "files: this schedule gives runs an empty data interval, as a cron string does in Airflow 3. "
                "Set schedule=CronDataIntervalTimetable('0 0 * * *', 'UTC'), from airflow.timetables.interval."
            )


class _Overlaid:
    def __init__(self, original: object, attributes: Mapping[str, Any]) -> None:
        self._original = original
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _names_in(node: nodes.Node) -> set[str]:
    """The variables that an expression reads. The run's conf counts as `params`, and date arithmetic as none."""
    if isinstance(node, nodes.Getattr) and node.attr == "conf":
        return {"params"}
    if isinstance(node, nodes.Getattr) and node.attr in _CLOCKS:
        return {node.attr}
    if isinstance(node, nodes.Getattr) and isinstance(node.node, nodes.Name) and node.node.name == "macros":
        return set() if node.attr.startswith(("ds_", "datetime", "dateutil", "timedelta")) else {node.attr}
    if isinstance(node, nodes.Name):
        return {node.name}
    return {name for child in node.iter_child_nodes() for name in _names_in(child)}


def _blurred(value: object) -> str:
    def blur(part: str) -> str:
        if part in ("", ".", "..", "~") or part.endswith(":"):
            return part
        return ANY_DATE if part[0].isdigit() else ANY_TEXT

    return "/".join(map(blur, str(value).split("/")))


def _require_values(tree: nodes.Template) -> None:
    """Make each expression that writes into the path refuse a value that would change what the path means."""
    for number, output in enumerate(tree.find_all(nodes.Output)):
        for position, each in enumerate(output.nodes):
            if not isinstance(each, nodes.TemplateData):
                opens = nodes.Const(number == position == 0)
                output.nodes[position] = nodes.Filter(_required(each), "path_part", [opens], [], None, None)


def _required(node: nodes.Expr) -> nodes.Expr:
    """Its parts are required too: `'in/' ~ ''` and `None | lower` hide an empty value in one that is not."""
    if isinstance(node, nodes.Const):
        return node
    for field, part in node.iter_fields(exclude=_may_be_empty(node)):
        if isinstance(part, nodes.Expr):
            setattr(node, field, _required(part))
        elif isinstance(part, list):
            part[:] = [_required(each) if isinstance(each, nodes.Expr) else each for each in part]
    return node if isinstance(node, nodes.Slice) else nodes.Filter(node, "not_empty", [], [], None, None)


def _may_be_empty(node: nodes.Expr) -> tuple[str, ...]:
    """The fields for which the template has an alternative, and a namespace such as `params` or `macros`."""
    match node:
        case nodes.Getattr(node=nodes.Name()):
            return ("node",)
        case nodes.CondExpr():
            return ("test",)
        case nodes.Or():
            return ("left",)
        case nodes.Filter(name="default" | "d") | nodes.Call(node=nodes.Getattr(attr="get")):
            return ("node", "args")
    return ()


def _not_empty(value: object) -> object:
    if (value.strip() if isinstance(value, str) else value) in (None, "", [], {}):
        raise TemplateError("a value in it is empty")
    return value


def _path_part(value: object, opens_path: bool) -> object:
    names = {name.strip() for name in str(_not_empty(value)).split("/")}
    if names <= {"", ".", ".."} or (".." in names and not opens_path):
        raise TemplateError(f"its value {str(value)[:80]!r} names no folder below the rest of the path")
    return value
