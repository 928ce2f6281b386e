"""The limits of a run, and whether its conf, a Variable or an argument sets each."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

from batchmap.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    files_per_job: int = 5
    max_jobs_limit: int = 5
    # None is no cap. Where nothing sets it, `resolve_limits` takes it from `max_jobs_limit`.
    max_running_jobs: int | None = None
    max_bytes_per_job: int | None = None
    max_attempts: int = 3


# The least and the most.
_RANGES = {
    "files_per_job": (1, 100_000),
    "max_jobs_limit": (0, 1_000_000),
    "max_running_jobs": (1, 1_000_000),
    "max_bytes_per_job": (1, 10**18),
    "max_attempts": (1, 1000),
    "launches_per_minute": (1, 1_000_000),
}
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_NO_LIMIT = {"none", "null", "unlimited"}
_NUMBER = re.compile(r"\+?(?P<number>\d{1,20}(\.\d{1,2}|\.\d{3}(?= ?[a-z]))?) ?(?P<unit>[a-z]*)")
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_limit(name: str, value: object, origin: str) -> int | None:
    """The limit that a typed value means. `origin` names where it came from, for the error."""
    least, most = _RANGES[name]
    is_size = name == "max_bytes_per_job"
    optional = is_size or name == "max_running_jobs"
    text = bare(value)
    if optional and text in _NO_LIMIT:
        return None
    units = _BYTES if is_size else {"": 1}
    if (found := _NUMBER.fullmatch(text)) and found["unit"] in units:
        number = Decimal(found["number"]) * units[found["unit"]]
        if least <= number <= most and (found["unit"] or number == int(number)):
            return int(number)
    wanted = "a size such as 500MB or 2GiB" if is_size else f"a whole number from {least} to {most}"
    alternative = ", or 'none'" if optional else ""
    raise ConfigError(f"{origin} is {str(value)[:40]!r}. Set it to {wanted}{alternative}.")


def resolve_limits(
    pipeline: str,
    names: tuple[str, ...],
    arguments: Mapping[str, object],
    conf: Mapping[str, object],
    variable: Callable[[str], object],
    *,
    level: int = logging.INFO,
) -> Limits:
    """Look up the limits in `names`. The others keep their defaults, since each look-up costs a request."""
    conf_keys = {str(key).strip().lower(): key for key in conf}
    variable = cache(variable)

    def sources(name: str, with_conf: bool) -> Iterator[tuple[str, object]]:
        own = f"{pipeline}__{name.upper()}"
        for key in (own.lower(), name):
            if with_conf and key in conf_keys:
                yield f"{conf_keys[key]} in the run's conf", conf[conf_keys[key]]
        yield f"the Variable {own}", variable(own)
        yield f"the argument {name}=", arguments.get(name)
        yield f"the Variable {name.upper()}", variable(name.upper())

    def default(name: str) -> tuple[str, object]:
        if name != "max_running_jobs":
            return "the default", getattr(Limits, name)
        # A conf that lowers one run's jobs takes no slots away. With 0, what was claimed before still drains.
        jobs = (resolve("max_jobs_limit", with_conf)[1] or 1 for with_conf in (True, False))
        return "MAX_JOBS_LIMIT", max(jobs)

    def resolve(name: str, with_conf: bool = True) -> tuple[str, int | None]:
        given = (found for found in sources(name, with_conf) if found[1] is not None and bare(found[1]))
        origin, value = next(given, None) or default(name)
        return origin, parse_limit(name, value, origin[0].upper() + origin[1:])

    values = {}
    for name in names:
        origin, values[name] = resolve(name)
        log.log(level, "%s = %s, from %s", name.upper(), values[name], origin)
    return Limits(**values)  # type: ignore[arg-type]


class Variables:
    """Airflow reports a look-up that failed as "not set", so a Variable that has vanished is doubted."""

    def __init__(self, look_up: Callable[[str], object], remembered: Mapping[str, str]) -> None:
        self._look_up = look_up
        self.remembered = remembered
        self.seen = dict(remembered)

    def confirmed(self, name: str) -> object:
        """The value for a claim. It asks twice for a Variable that has vanished.

        A `MAX_JOBS_LIMIT` that was 0, which holds all work back, stays so until a second claim finds it gone too.
        """
        value, before = self._look_up(name), self.seen.pop(name, None)
        if value is None and before is not None:
            value = self._look_up(name)
            was_a_hold = name.endswith("MAX_JOBS_LIMIT") and not parse_limit("max_jobs_limit", before, name)
            if value is None and was_a_hold:
                log.warning("The Variable %s was 0 and is now missing. It holds for this one run more.", name)
                return before
        if value is not None and bare(value):
            self.seen[name] = bare(value)
        return value

    def as_at_the_claim(self, name: str) -> object:
        """The value now or, if the Variable has vanished, the one that the last claim saw."""
        return self.seen.get(name) if (value := self._look_up(name)) is None else value


def bare(value: object) -> str:
    """A typed value without its spaces, quotes and letter case."""
    return unicodedata.normalize("NFKC", str(value)).strip().strip(_QUOTES).strip().lower()
