"""Where this copy of batchmap came from. It is not on PyPI, so a command cannot ask for it by name alone."""

from __future__ import annotations

import json
import shlex
from importlib.metadata import distributions
from urllib.parse import unquote, urlsplit


def requirement(extra: str | None = None) -> list[str]:
    """pip's arguments for this very copy."""
    extras = f"[{extra}]" if extra else ""
    if (installed := next(iter(distributions(name="batchmap")), None)) is None:  # Copied beside the DAGs.
        return [f"PATH_TO_BATCHMAP{extras}"]
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not origin:  # From an index, which pip is then set up to use.
        return [f"batchmap{extras}=={installed.version}"]
    if vcs := origin.get("vcs_info"):
        return [f"batchmap{extras} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", unquote(urlsplit(origin["url"]).path) + extras]
    return [f"batchmap{extras} @ {origin['url']}"]


def install_command(extra: str) -> str:
    """The projects that `batchmap init` has written import this."""
    installed = next(iter(distributions(name="batchmap")), None)
    by_uv = installed and (installed.read_text("INSTALLER") or "").strip() == "uv"
    return shlex.join([*(["uv"] if by_uv else []), "pip", "install", *requirement(extra)])
