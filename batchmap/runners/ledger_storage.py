"""What a runner is offered as staging if it has none of its own."""

from __future__ import annotations

from typing import Protocol

from batchmap.storage.place import StagingStorage


class LedgerStorage(StagingStorage, Protocol):
    """Staging in the ledger's database, with a lock for each token that dies with its holder."""

    @property
    def can_lose_locks(self) -> bool:
        """Whether a holder that lives can lose its lock, as with its connection."""

    def patient(self, seconds: float) -> StagingStorage:
        """The same files, for a caller that waits this long for a ledger that is down."""

    def age(self, uri: str) -> float | None:
        """Seconds since it was written, by the ledger's clock."""

    def hold_lock(self, token: str) -> None: ...

    def release_lock(self, token: str) -> None: ...

    def is_locked(self, token: str) -> bool: ...
