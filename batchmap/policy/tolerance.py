"""What `tolerate=` allows."""

from __future__ import annotations

import re
from typing import NamedTuple

from batchmap.errors import ConfigError


class Tolerance(NamedTuple):
    """How many of a run's files may stay unfinished before it is red."""

    files: int = 0
    share: float = 0

    @classmethod
    def parse(cls, value: float | str) -> Tolerance:
        text = str(value).strip()
        if text.isdecimal():
            return cls(files=int(text))
        if (percent := re.fullmatch(r"(\d+(?:\.\d+)?) ?%", text)) and float(percent[1]) <= 100:
            return cls(share=float(percent[1]) / 100)
        if re.fullmatch(r"0?\.\d+", text):
            return cls(share=float(text))
        raise ConfigError(
            f"tolerate= is {value!r}. Give a number of files such as 2, or a share such as '5%'."
        )

    def allows(self, unfinished: int, claimed: int) -> bool:
        return unfinished <= max(self.files, round(self.share * claimed, 6))
