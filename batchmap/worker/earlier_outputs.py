"""With `Results`, an item's file is the earlier pipeline's output, as it is now.

If that pipeline is replacing it, the item gets a new version afterwards and runs again.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from batchmap.errors import Unreadable
from batchmap.model import Item
from batchmap.storage import is_key
from batchmap.storage.place import Storage, download_path

# In a folder output, the file that says whose it is.
FOLDER_MARK = ".batchmap-output"


class EarlierOutput:
    """One that is missing fails its item, which is never `gone`: the result is still there."""

    def __init__(self, item: Item, storages: Callable[[str], Storage]) -> None:
        self._maker = item.result_of
        if not item.output:
            raise Unreadable(
                f"The pipeline {self._maker} published no output for {item.key}, so there is no file to read. "
                "Use its result, or give that pipeline an output and requeue the file there."
            )
        if not is_key(item.output):
            raise Unreadable(
                f"The output {item.output} of {self._maker} is not a file that batchmap can read."
            )
        self.address, self.storage = item.output, storages(item.output)
        self.is_folder = self.address.endswith("/")
        keys = self.storage.outputs(self.address).below(self.address) if self.is_folder else [self.address]
        found = {key: self.storage.current(key) for key in keys if key != self.address + FOLDER_MARK}
        if not (found and all(found.values())):
            raise self.missing()
        self.files = {key: info for key, info in found.items() if info}
        self.size = sum(info.size for info in self.files.values())

    def fetch(self, scratch: Path) -> Path:
        if not self.is_folder:
            return self._fetch(self.address, scratch)
        folder = download_path(self.address.rstrip("/"), scratch)
        for key in self.files:
            if ".." in (parts := key.removeprefix(self.address).split("/")):
                raise Unreadable(f"Cannot download {key}: its name leads out of its folder. Remove it.")
            (parent := folder.joinpath(*parts[:-1])).mkdir(parents=True, exist_ok=True)
            if (path := self._fetch(key, parent)).parent != parent:  # A local file comes as itself.
                shutil.copy(path, parent)
        return folder

    def missing(self) -> Unreadable:
        return Unreadable(
            f"The output {self.address} of {self._maker} is not there, or changed while it was read. "
            f"If it was moved or deleted, put it back, or requeue the file in {self._maker}."
        )

    def _fetch(self, key: str, scratch: Path) -> Path:
        if (path := self.storage.fetch(key, self.files[key].version, scratch, self.files[key].size)) is None:
            raise self.missing()
        return path
