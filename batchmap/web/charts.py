"""Where the marks of a chart go, in percent of its width and height. Templates draw them as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from batchmap.records.rows import ExecutionRecord, Point
from batchmap.text.times import show_duration


class Span(NamedTuple):
    label: str
    step: timedelta
    step_name: str
    points: int
    points_a_tick: int
    tick_format: str


SPANS = {
    "6h": Span("6 hours", timedelta(minutes=5), "5 minutes", 72, 12, "%H:%M"),
    "2d": Span("2 days", timedelta(hours=1), "hour", 48, 6, "%a %H:%M"),
    "2w": Span("2 weeks", timedelta(hours=6), "6 hours", 56, 8, "%b %d"),
    "3m": Span("3 months", timedelta(days=1), "day", 90, 14, "%b %d"),
}
DEFAULT_SPAN = "2d"
_ROUND_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200]
_MOST_TICKS = 6


# Its position and its label.
Tick = tuple[float, str]


class Column(NamedTuple):
    point: Point
    left: float
    backlog: float
    done: float
    failures: float


@dataclass(frozen=True)
class Plot:
    columns: list[Column]
    width: float
    ticks: list[Tick]
    backlog_top: int
    throughput_top: int

    @property
    def backlog_line(self) -> str:
        ends = [f"{each.left + self.width:.2f},{100 - each.backlog:.2f}" for each in self.columns]
        return " ".join([f"0,{100 - self.columns[0].backlog:.2f}", *ends])


class Bar(NamedTuple):
    execution: ExecutionRecord
    job: int
    left: float
    width: float
    seconds: float


@dataclass(frozen=True)
class Timeline:
    start: datetime
    seconds: float
    bars: list[Bar]
    ticks: list[Tick]


def plot(series: Sequence[Point], span: Span, zone: tzinfo) -> Plot:
    backlog_top = _round_up(max(point.backlog for point in series))
    throughput_top = _round_up(max(point.done + point.failures for point in series))
    columns = [
        Column(
            point,
            _percent(number, len(series)),
            _percent(point.backlog, backlog_top),
            _percent(point.done, throughput_top),
            _percent(point.failures, throughput_top),
        )
        for number, point in enumerate(series)
    ]
    ticks = [
        (column.left, column.point.start.astimezone(zone).strftime(span.tick_format))
        for column in columns[1:-1]
        if column.point.start.timestamp() // span.step.total_seconds() % span.points_a_tick == 0
    ]
    return Plot(columns, _percent(1, len(series)), ticks, backlog_top, throughput_top)


def timeline(executions: Sequence[ExecutionRecord], now: datetime) -> Timeline:
    starts = [each.sent_at or each.created_at for each in executions]
    # A job whose true end is unknown is a mark at its start.
    ends = [
        max(each.finished_at or (start if each.ended_at else now), start)
        for each, start in zip(executions, starts, strict=True)
    ]
    origin = min(starts)
    seconds = (max(ends) - origin).total_seconds()
    whole = max(seconds, 1)
    jobs: dict[str, int] = {}
    bars = []
    for execution, start, end in zip(executions, starts, ends, strict=True):
        length = (end - start).total_seconds()
        # Even an instant stays visible.
        width = max(_percent(length, whole), 0.5)
        left = min(_percent((start - origin).total_seconds(), whole), 100 - width)
        bars.append(Bar(execution, jobs.setdefault(execution.batch_id, len(jobs) + 1), left, width, length))
    days = 86400 * math.ceil(whole / _MOST_TICKS / 86400)
    step = next((each for each in _ROUND_SECONDS if each * _MOST_TICKS >= whole), days)
    ticks = [(_percent(at, whole), show_duration(at)) for at in range(0, math.ceil(whole * 0.95), step)]
    return Timeline(origin, seconds, bars, ticks)


def _percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 2)


def _round_up(value: int) -> int:
    """A round top for an axis, whose half is whole too."""
    unit: int = 10 ** (len(str(value)) - 1)
    tops = (factor * unit for factor in (1, 2, 3, 4, 5, 6, 8, 10))
    return next(top for top in tops if top >= value and top % 2 == 0)
