"""Moving or deleting finished files, at the end of a run."""

from __future__ import annotations

import logging
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from batchmap.core.binding import BoundPipeline, Settings
from batchmap.errors import BatchmapError, Unavailable
from batchmap.ledger.work import tidying
from batchmap.ledger.work.tidying import ChoreEnding, Handout, Round
from batchmap.model import Run
from batchmap.policy.needs import Hold
from batchmap.sources.archive import check_move
from batchmap.storage import is_local, service_of
from batchmap.storage.paths import address_of, may_be_unmounted
from batchmap.storage.place import Chore, Mover, Retained, Storage
from batchmap.text import count, printable
from batchmap.worker.earlier_outputs import FOLDER_MARK

log = logging.getLogger(__name__)

# The next run may be waiting for this one, so a run spends only this long on a backlog.
USUAL_SECONDS = 30.0
_AT_ONCE = 32
_A_HANDOUT = 512
# By address: the pipeline that made it, and the key of its item.
_Outputs = dict[str, tuple[str, str]]


class Tidier:
    def __init__(self, bound: BoundPipeline, run: Run, seconds: float) -> None:
        """It stops after `seconds`, but not before it has dealt with twice as many files as the run finished."""
        self._bound, self._run, self._ledger = bound, run, bound.ledger
        self._deadline, self._owed = time.monotonic() + seconds, 0
        self._tally: Counter[str] = Counter()
        self._holds: Counter[Hold] = Counter()
        self._is_down = False
        self._storage = cache(partial(bound.pipeline.source.storage, bound.host))
        self._mover = cache(lambda scheme: self._storage(scheme).mover())

    def tidy(self, beside: Iterable[Settings]) -> None:
        if (turn := self._begin(beside)) is None:
            return
        halfway = (time.monotonic() + self._deadline) / 2
        # Retries get only half of the time, so that files which always fail hold up no others.
        self._work_through(turn, lambda: time.monotonic() > halfway, again=True)
        while self._ledger.write(tidying.scan, turn) and time.monotonic() < halfway:
            pass
        self._work_through(turn, lambda: time.monotonic() > self._deadline and self._owed <= 0, again=False)
        for kind in ("moved", "deleted"):
            if self._tally[kind]:
                log.info("%s %s.", kind.capitalize(), count(self._tally[kind], "finished file"))
        for hold, files in self._holds.items():
            log.info("Left %s in place. %s", count(files, "finished file"), hold.words(files))

    def _begin(self, beside: Iterable[Settings]) -> Round | None:
        name = self._bound.pipeline.name
        if (outlook := self._ledger.read(tidying.outlook, name, self._run)) is None:
            return None
        self._owed = 2 * outlook.done
        host = self._bound.host
        url = host.ledger_url(self._bound.pipeline.ledger)[0] if beside else None
        try:
            others = {
                each.name: each.source.spec(host) for each in beside if host.ledger_url(each.ledger)[0] == url
            }
        except BatchmapError as error:
            log.warning(
                "Nothing is moved or deleted, since another pipeline of this DAG may need it. %s", error
            )
            return None
        ended = [row for row, run in outlook.holders.items() if host.run_has_ended(run)]
        return Round(name, self._run, self._bound.definition.source, outlook.now, ended, others)

    def _work_through(self, turn: Round, is_late: Callable[[], bool], *, again: bool) -> None:
        self._is_down, after = False, None
        while handout := self._ledger.write(tidying.take, turn, _A_HANDOUT, again=again, after=after):
            after = handout.end
            self._holds.update(handout.holds)
            self._owed -= len(handout.holds)
            endings = self._carry_out(turn, handout, is_late)
            self._ledger.write(tidying.record, turn, endings)
            self._tally.update(each.kind for each in endings)
            errors = [each.error for each in endings if each.error]
            if errors:
                log.info("%s not tidied. %s", count(len(errors), "file"), printable(str(errors[0])))
            refused = sum(not isinstance(each, Retained) for each in errors)
            if is_late() or self._is_down or 0 < refused == len(endings):
                return

    def _carry_out(self, turn: Round, handout: Handout, is_late: Callable[[], bool]) -> list[ChoreEnding]:
        chores = [*handout.abandoned, *handout.wanted]
        made = {output for its in handout.outputs.values() for output in its}
        made -= self._ledger.read(tidying.tidied_outputs, made) if made else set()
        outputs = {
            id_: {each: its[each] for each in its if each in made} for id_, its in handout.outputs.items()
        }
        try:  # On this thread, which is the one that may ask the host for credentials.
            movers = [self._mover(service_of(chore.key).scheme) for chore in chores]
            for scheme in {service_of(output).scheme for output in made}:
                self._storage(scheme).connect()
        except BatchmapError as error:
            return [ChoreEnding(chore, "failed", error=error) for chore in chores]

        def attempt(number: int, mover: Mover, chore: Chore) -> ChoreEnding:
            if number >= _AT_ONCE and (self._is_down or is_late()):
                return ChoreEnding(chore, "postponed")
            self._owed -= not chore.resumed
            try:
                if number >= len(handout.abandoned):
                    return self._tidy(turn, outputs[chore.id], mover, chore)
                place = mover.abandon(chore)
                return ChoreEnding(chore, "moved" if place else "abandoned", place)
            except BatchmapError as error:
                # If a remote service is down, each of the rest would wait for its own timeout.
                asked = (chore.key, *outputs.get(chore.id, ()))
                if isinstance(error, Unavailable) and not all(map(is_local, asked)):
                    self._is_down = True
                return ChoreEnding(chore, "failed", error=error)
            except Exception as error:  # One file must not stop the rest. The text may quote a secret.
                log.exception("Cannot tidy %s", printable(chore.key))
                told = f"Cannot move or delete {chore.key}. See the {type(error).__name__} in the run's log."
                return ChoreEnding(chore, "failed", error=BatchmapError(told))

        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            return list(pool.map(attempt, range(len(chores)), movers, chores))
        finally:
            pool.shutdown(cancel_futures=True)

    def _tidy(self, turn: Round, outputs: _Outputs, mover: Mover, chore: Chore) -> ChoreEnding:
        if chore.target is None:
            self._require(outputs, mover, chore)
            place, kind = None, mover.remove_version(chore) and "deleted"
        else:
            check_move(turn.source, chore.key, chore.target)
            kind = bool(place := mover.move(chore)) and "moved"
        return ChoreEnding(chore, kind or ("unseen" if may_be_unmounted(chore.key) else "missed"), place)

    def _require(self, outputs: _Outputs, mover: Mover, chore: Chore) -> None:
        """Raises if the file is there and one of its outputs may not be, since it may then be the only copy."""
        for output, maker in outputs.items():
            kept = f"{chore.key} is kept, because its output {output}"
            try:
                if _is_there(self._storage(service_of(output).scheme), output):
                    continue
                redo = shlex.join(["batchmap", "requeue", *maker])
                problem = BatchmapError(
                    f"{kept} is missing. Make it again with `{redo}`, or delete the file yourself. "
                    "If only the job can see that place, let Airflow see it too."
                )
            except BatchmapError as error:
                kind = Unavailable if isinstance(error, Unavailable) else BatchmapError
                problem = kind(f"{kept} cannot be checked. {error}")
            mover.abandon(chore)  # A try that was cut short may have hidden the file.
            if self._storage(service_of(chore.key).scheme).has(chore.key, chore.version):
                raise problem


def _is_there(storage: Storage, output: str) -> bool:
    if not output.endswith("/"):
        return storage.current(output) is not None
    with storage.serving("source", output, "list"):
        return any(not each.endswith(f"/{FOLDER_MARK}") for each in storage.below(address_of(output)))
