"""Checking `move_to=` and `delete_after=`, and working out where a finished file goes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from batchmap.errors import ConfigError
from batchmap.sources.patterns import TEMPLATE
from batchmap.sources.spec import ANY_DATE, ANY_TEXT, SourceSpec
from batchmap.storage import checked, is_local, refusal, refuse_mistyped_scheme, service_of
from batchmap.storage.paths import path_of
from batchmap.text import unquoted
from batchmap.text.times import Duration, parse_duration

# Nothing proves that a job's success was real, or that nobody else reads the file.
# So a deletion waits long enough for a person to notice a mistake.
SHORTEST_WAIT = timedelta(days=7)


class BadTarget(ConfigError):
    """`move_to=` does not go with the pattern."""


def as_folder(move_to: str | os.PathLike[str] | None) -> str | None:
    """With no final slash. None for a blank one."""
    if not isinstance(move_to, str | os.PathLike | None):
        raise ConfigError(f"move_to= is {move_to!r}. Give a folder, such as 'gs://archive/videos'.")
    text = unquoted(move_to) if isinstance(move_to, str) else os.fspath(move_to or "")
    refuse_mistyped_scheme(text, "move_to=")
    if not text or TEMPLATE.search(text):  # It comes here again once rendered.
        return text or None
    if isinstance(move_to, str) and re.search(r"[*\x00]|\{\w+\}", text):
        raise ConfigError(
            f"move_to= is {text!r}. Give a plain folder: each file keeps its own path below it."
        )
    if (address := checked(text, "tidy")).is_local:
        return os.path.normpath(Path(address.rest).expanduser().absolute())
    if not address.bucket:
        raise refusal(text, "tidy")
    return str(address).rstrip("/")


def as_delay(delete_after: Duration | None) -> float | None:
    """In seconds. A bare number is refused, because 30 would more likely mean days, and so is 6M."""
    text = unquoted(delete_after)
    if delete_after is None or not text:
        return None
    if re.fullmatch(r"\+?[\d._]*[1-9][\d._]*", text):
        raise ConfigError(f"delete_after= is {delete_after!r}. Give it a unit, as in '{text}d'.")
    if found := re.fullmatch(r"([\d.]*[1-9][\d.]*) *M", text):
        raise ConfigError(f"delete_after= is {delete_after!r}. Write '{found[1]} months'.")
    typed = text if isinstance(delete_after, str) else delete_after
    if (wait := parse_duration(typed, "delete_after=")) < SHORTEST_WAIT:
        raise ConfigError(
            f"delete_after= is {delete_after!r}. Give '7d' or more, so that a mistake can be noticed while the "
            "files are still there. To empty the folder at once, use move_to=."
        )
    return wait.total_seconds()


def check_target(spec: SourceSpec, *, follow_links: bool) -> None:
    """Refuse a folder that files cannot be moved to, or where the pattern would find them again."""
    folder = str(spec.move_to)
    if ANY_DATE in folder or ANY_TEXT in folder:
        raise BadTarget(
            "move_to= changes from run to run. Give one folder: a dated pattern's dates are kept below it."
        )
    if service_of(folder) != service_of(str(spec.shape)):
        raise BadTarget(
            f"move_to= is {folder}, and files cannot be moved there from {spec}. "
            "Both must be in Cloud Storage, both in S3, or both local."
        )
    for address in (str(target_of(spec, key)) for key in example_keys(spec)):
        if (
            spec.would_select(address, through_mounts=False)
            if follow_links
            else spec.selects(address, "any", "")
        ):
            raise _inside(spec)


def target_of(spec: SourceSpec, key: str) -> str | None:
    return f"{spec.move_to.rstrip('/')}/{spec.relative(key)}" if spec.move_to else None


def check_move(spec: SourceSpec, key: str, target: str) -> None:
    """Refuse what `check_target` cannot see without a real file, such as a link into the archive."""
    folder, file = Path(str(spec.move_to)), path_of(key)
    is_archived = (
        is_local(key)
        and not file.is_relative_to(folder)
        and not Path(os.path.realpath(spec.parsed().root)).is_relative_to(folder.resolve())
        and file.parent.resolve().is_relative_to(folder.resolve())
    )
    is_link = is_local(target) and Path(target).is_symlink()  # A move never writes through a link.
    if is_archived or (spec.selects(target, "any", "") if is_link else spec.would_select(target)):
        raise _inside(spec)


def example_keys(spec: SourceSpec) -> Iterator[str]:
    """A key for each of the pattern's alternatives."""
    return (key.replace(ANY_DATE, "2000").replace(ANY_TEXT, "x") for key in spec.parsed().examples())


def _inside(spec: SourceSpec) -> BadTarget:
    return BadTarget(
        f"move_to= is {spec.move_to}, which is inside the pattern {spec}, so moved files would run again. "
        "Choose a folder outside it, or leave that folder out with exclude=."
    )
