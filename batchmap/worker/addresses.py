"""An output's template, and the address that it gives each item."""

from __future__ import annotations

import os
import re
from pathlib import Path

from batchmap.errors import BatchmapError, ConfigError
from batchmap.model import Item
from batchmap.protocol import MANIFEST_VARIABLE
from batchmap.protocol.platforms import discards_disk, mount_of
from batchmap.storage import checked, is_local, parse
from batchmap.storage.place import OUTPUT_NOTES
from batchmap.text.braces import Pair, pairs_in, rewritten
from batchmap.worker.earlier_outputs import FOLDER_MARK
from batchmap.worker.item import Blocked, WorkItem
from batchmap.worker.placeholders import FIELDS, field, lookalikes, substitute, uses

# What is left of a Jinja template, a variable that no shell expanded, or half a placeholder.
_UNFILLED = re.compile(r"\{\{.*?\}\}|\$\{?\(?[A-Z_]\w*[)}]?|[{}]")
_DATES = ("ds", "interval_start", "interval_end")
# In a line of /proc/self/mountinfo: a volume in memory, or one that Kubernetes deletes with its pod.
_PASSING_VOLUME = re.compile(r" - tmpfs |/kubernetes\.io~empty-dir/")
_EXAMPLE = "such as 'gs://bucket/{reldir}/{stem}.webm'"
_EXTENSION = re.compile(r"(\.[A-Za-z][A-Za-z0-9]{0,3}(?=\.(gz|bz2|xz|zst)\Z))?\.\w{1,16}\Z")
_LONGEST_OBJECT_NAME, _LONGEST_FILE_NAME = 1024, 255


class Output:
    """A checked template. Raises `ConfigError` for one that could serve no item."""

    def __init__(self, template: str | os.PathLike[str]) -> None:
        text = os.fspath(template)
        if not text.strip():
            raise ConfigError(f"The output is blank, as from an unset variable. Give one {_EXAMPLE}.")
        self.is_folder = text.endswith("/")
        # An address has no braces of its own, so any word in them was meant as a placeholder.
        words = (pair.inside for pair in pairs_in(text) if pair.before != "\\")
        named = (f"{{{word}}}" for word in words if re.fullmatch("[A-Za-z_]+", word))
        for written in (*(each for each, _ in lookalikes(text)), *named):
            if written[1:-1] not in FIELDS:
                known = ", ".join(f"{{{name}}}" for name in FIELDS)
                raise ConfigError(f"The output cannot hold {written}. Use one of {known}.")
        if unfilled := _UNFILLED.search(substitute(rewritten(text, _drop_escaped), FIELDS, lambda _: "/")):
            raise ConfigError(
                f"The output {text!r} holds {unfilled[0]!r}, which nothing fills in here. "
                f"Write the value itself, or use a placeholder, {_EXAMPLE}."
            )
        if not any(uses(text, name) for name in FIELDS):
            raise ConfigError(
                f"The output {text!r} has no placeholder, so every file would get that same address. "
                f"Give one {_EXAMPLE}."
            )
        if text.startswith(("{key}", "{item}")):
            raise ConfigError(f"The output {text!r} must start with a bucket or folder, {_EXAMPLE}.")
        # The root is the last folder before the first placeholder.
        start = substitute(text, FIELDS, lambda _: "\0").partition("\0")[0]
        self._rest = text.split("/", start.count("/"))[-1]
        self.root = _root(start[: start.rfind("/") + 1], text)
        if "//" in parse(text).rest:
            raise ConfigError(
                f"The output {text!r} has a doubled slash, as from an unset variable. Set it, or remove a slash."
            )
        if ".." in self._rest.split("/"):
            raise ConfigError(f"The output {text!r} has '..' after a placeholder. Remove it.")

    def uses(self, name: str) -> bool:
        return uses(self._rest, name)

    def is_only_for(self, item: Item) -> bool:
        """Whether only this item can have its address. `{key_hash}` is the same for one key in several scopes."""
        return uses(self._rest, "idempotency_key") or (uses(self._rest, "key_hash") and not item.scope)

    def address(self, item: WorkItem) -> str:
        """For a folder output it ends in a slash. Raises `BatchmapError` where the item's name allows none."""
        filled = substitute(self._rest, FIELDS, lambda name: _value(name, item))
        parts = [part for part in filled.split("/") if part]
        if not parts:
            raise BatchmapError(
                f"Its {{reldir}} is empty, since it is at the top of the source, so its output would be all of "
                f"{self.root!r}. Add {{stem}} or {{name}} to the output."
            )
        if {".", ".."} & set(parts):
            raise BatchmapError(
                f"Its output would be {self.root + filled!r}, which is not inside {self.root!r}. "
                "Rename the file, or name the output by {key_hash}."
            )
        address = self.root + "/".join(parts)
        if {FOLDER_MARK, OUTPUT_NOTES} & set(parts):
            raise BatchmapError(f"Its output {address!r} has a name that batchmap reserves. Rename the file.")
        check_storable(address)
        return address + "/" * self.is_folder


def check_storable(address: str) -> None:
    if is_local(address):
        fits = "\0" not in address and max(map(len, os.fsencode(address).split(b"/"))) <= _LONGEST_FILE_NAME
    else:
        name = parse(address).name
        fits = len(os.fsencode(name)) <= _LONGEST_OBJECT_NAME and not re.search("[\0\r\n\ud800-\udfff]", name)
    if not fits:
        raise BatchmapError(
            f"The output's name {address!r} is too long, or has a character that cannot be stored there. "
            "Rename the file, or name the output by {key_hash}."
        )


def scratch_name(address: str) -> str:
    """The name for `item.out`: only the extension is kept, since some programs read `%d` or `:` as syntax."""
    return "output" + (found[0] if (found := _EXTENSION.search(address)) else "")


def _drop_escaped(pair: Pair) -> str | None:
    return pair.prefix if pair.before == "\\" and re.fullmatch(r"\w+", pair.inside) else None


def _value(name: str, item: WorkItem) -> str:
    """A placeholder's value. An empty one is refused, since it would give different days or files one address."""
    if (value := field(name, item)) or name == "reldir":
        return value
    if name in _DATES:
        raise Blocked(
            f"The output holds {{{name}}}, which is empty: the run that found this work had no data interval, "
            "as outside Airflow or with no logical date. Put {idempotency_key} or {relpath} in its place."
        )
    raise BatchmapError(
        f"Its {{{name}}} is empty, so it has no output. Rename the file, or name the output by {{key_hash}}."
    )


def _ends_with_the_job(folder: Path) -> bool:
    """Whether the folder is on the disk of a container that is discarded after this job.

    A container ends with its first process. If staging is on the same disk, the pipeline itself runs in this
    container, which therefore outlasts the job.
    """
    manifest = os.environ.get(MANIFEST_VARIABLE)
    if not manifest or not (os.getpid() == 1 or discards_disk()):
        return False
    return _is_on_own_disk(folder) and not (is_local(manifest) and _is_on_own_disk(Path(manifest)))


def _is_on_own_disk(path: Path) -> bool:
    nearest = next(filter(os.path.exists, (path, *path.parents))).resolve()
    own_devices = {each.stat().st_dev for each in (Path("/"), Path("/tmp")) if each.exists()}
    return nearest.stat().st_dev in own_devices or bool(_PASSING_VOLUME.search(mount_of(nearest)))


def _root(folder: str, template: str) -> str:
    """The one spelling of `folder`, which is the start of `template`, with a final slash."""
    service, address = checked(template, "outputs").service, parse(folder)
    if is_local(template):
        root = os.path.normpath(Path(address.rest).expanduser().absolute())
        if _ends_with_the_job(Path(root)):
            raise ConfigError(
                f"The output {template!r} is on this job's own disk, and would be lost when the job ends. "
                f"Give a folder on a volume that outlasts it, or a bucket, {_EXAMPLE}."
            )
        return root.rstrip("/") + "/"
    if not address.bucket:
        raise ConfigError(f"The output {template!r} must name one {service.top}, {_EXAMPLE}.")
    return service.scheme + "/".join([*filter(None, address.rest.split("/")), ""])
