"""Durations and times, as people type them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import MAXYEAR, MINYEAR, UTC, date, datetime, timedelta, tzinfo
from functools import partial
from itertools import dropwhile
from zoneinfo import ZoneInfo

from batchmap.errors import ConfigError

Duration = timedelta | float | str
Moment = datetime | date | timedelta | str


def parse_duration(value: Duration, setting: str) -> timedelta:
    """A timedelta, a number of seconds, or text such as "90s" or "2h 30m"."""
    seconds: object = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, str):
        seconds = _seconds_in(seconds)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e10:
        raise ConfigError(
            f"{setting} is {value!r}, which is not a duration. Use a timedelta, seconds, or text such as '2h'."
        )
    return timedelta(seconds=seconds)


def parse_moment(value: Moment, setting: str, now: datetime, zone: tzinfo = UTC) -> datetime:
    """A time, or an age counted back from `now`. A time that names no zone is in `zone`."""
    with suppress(OverflowError):
        # At either end of the calendar, a time cannot be shown in every zone.
        if (moment := _moment(value, setting, now, zone)) and MINYEAR < moment.year < MAXYEAR:
            return moment
    raise ConfigError(
        f"{setting} is {value!r}, which is neither an age nor a time. "
        "Write it like '3h', '2026-01-31' or '2026-01-31 09:00+09:00'."
    )


def _moment(value: Moment | None, setting: str, now: datetime, zone: tzinfo) -> datetime | None:
    if isinstance(value, str):
        text = value.strip().removesuffix("ago").strip()
        if re.fullmatch(r"[\d.]+ *M", text):
            raise ConfigError(
                f"{setting} is {value!r}, which could be minutes or months. Write min or months."
            )
        has_unit = any(character.isalpha() for character in text)
        age = _seconds_in(text) if has_unit else None
        value = _time_in(text, setting, now.astimezone(zone)) if age is None else timedelta(seconds=abs(age))
    if isinstance(value, timedelta):
        return now - abs(value)
    if not isinstance(value, date):
        return None
    moment = value if isinstance(value, datetime) else datetime.combine(value, datetime.min.time())
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(UTC)


def parse_zone(name: str) -> tzinfo:
    """A name such as "Asia/Tokyo" or "UTC", or "local"."""
    from dateutil import tz

    name = name.strip()
    if name.lower() in ("local", "utc"):
        return UTC if name.lower() == "utc" else tz.tzlocal()
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ConfigError(
            f"{name[:60]!r} is not a time zone. Use a name such as Asia/Tokyo, or UTC, or local."
        ) from None


def show_moment(moment: datetime, zone: tzinfo = UTC) -> str:
    return f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def show_duration(seconds: float) -> str:
    """The two largest units, such as "3h 20m"."""
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    units = zip((*divmod(hours, 24), minute, second), "dhms", strict=True)
    largest = list(dropwhile(lambda unit: not unit[0], units))[:2]
    return " ".join(f"{number}{letter}" for number, letter in largest if number)


def _seconds_in(text: str) -> float | None:
    import pytimeparse2

    seconds: float | None = pytimeparse2.parse(text.strip())
    return seconds


def _time_in(text: str, setting: str, now: datetime) -> datetime | None:
    from dateutil import parser, tz

    today = now.replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None)
    first, _, rest = text.lower().removeprefix("last ").partition(" ")
    if first == "now" and not rest:
        return now
    days_back = {"today": 0, "yesterday": 1}.get(first)
    weekday = parser.parserinfo().weekday(first)
    if weekday is not None and (not rest or re.match(r"\d\d?(:| ?[ap]m)", rest)):
        # To dateutil a weekday is the coming one, but every time asked of us is past.
        days_back = (today.weekday() - weekday) % 7 or (7 if text.lower().startswith("last ") else 0)
    if days_back is not None:
        text = f"{today - timedelta(days=days_back):%Y-%m-%d} {rest.upper()}".strip()
    if text.isdigit() and len(text) != len("YYYYMMDD"):
        return None
    try:
        with warnings.catch_warnings():
            # An unknown zone such as "JST" would otherwise be dropped.
            warnings.simplefilter("error", parser.UnknownTimezoneWarning)
            # The zone's own abbreviations are known, so that a time that we showed can be pasted back.
            seasons = [now + timedelta(days=days) for days in (182, 0)]
            zones = {each.tzname() or "": tz.tzoffset(None, each.utcoffset() or 0) for each in seasons}
            month_first, day_first = (
                _completed(partial(parser.parse, text, tzinfos=zones, dayfirst=dayfirst), today)
                for dayfirst in (False, not text[:4].isdigit())
            )
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        return None
    if month_first != day_first:
        raise ConfigError(
            f"{setting} is {text!r}, which could be {month_first:%Y-%m-%d} or {day_first:%Y-%m-%d}. "
            "Write it year first."
        )
    return month_first


def _completed(parse: Callable[..., datetime], today: datetime) -> datetime:
    """A date with parts left out is the latest that has begun: "May" is the first day of the last May."""
    # What two different defaults leave the same was typed.
    one, other = (parse(default=each) for each in (datetime(2000, 1, 1), datetime(2004, 3, 2)))  # noqa: DTZ001
    if one.month == other.month:
        has_passed = (one.month, one.day) <= (today.month, today.day)
        return parse(default=today.replace(year=today.year if has_passed else today.year - 1, day=1))
    if one.year == other.year or one.day == other.day:
        raise ValueError("The month is missing.")
    return parse(default=today)
