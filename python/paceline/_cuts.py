"""The cuts that a job of the table API needs, for sync(), or to let a worker or a shard come or go."""

import contextlib
import json
from typing import NoReturn

from paceline import _core
from paceline._errors import Error, InputError
from paceline._session import Session

_PASSING = "passing"  # Brought to such a cut, which the script did not ask for.
_PINNING = "pinning "  # Before the call of the worker that pins the tables.


def _summary(states: dict[int, bytes]) -> bytes:
    """What was brought, each with the lowest rank that did."""
    return json.dumps({state.decode(): rank for rank, state in sorted(states.items(), reverse=True)}).encode()


class Cuts:
    """A newcomer starts at the top of its loop, so the others come to a cut at the end of theirs.

    That is after the table that was declared last; or, if the loop leaves it out, after a table's second push.
    """

    def __init__(self, session: Session) -> None:
        self._session = session  # Each table holds this object, and so keeps the worker in its job.
        self._last = ""
        self.has_pushed = False
        self.pushed_since_sync: set[str] = set()  # Or declared since.
        self.steps_under_way = 0  # A cut must wait for those.
        self._pushed_since_due: set[str] | None = None

    def on_declared(self, table: str) -> None:
        self._last = table
        self.pushed_since_sync.add(table)
        self.on_cut()

    def on_cut(self) -> None:
        self._pushed_since_due = None

    def after(self, table: str, is_due: bool, has_pushed: bool = True) -> None:
        if has_pushed:
            self.has_pushed = True
            self.pushed_since_sync.add(table)
        if self._pushed_since_due is None:
            if not is_due:
                return
            self._pushed_since_due = set()
        if not self.steps_under_way and (table == self._last or (has_pushed and table in self._pushed_since_due)):
            self.on_cut()
            self._session.worker.cut(_PASSING.encode())
        elif has_pushed:
            self._pushed_since_due.add(table)

    def leads(self) -> bool:
        return self._session.worker.rank == self._session.worker.members()[0]

    def brought(self) -> dict[str, int]:
        return dict(json.loads(self._session.worker.reduce(_summary)))

    def raise_on_all(self, error: Error) -> NoReturn:
        """Once all know of it: the first to end may take a shard along, and the rest would only hear of that."""
        with contextlib.suppress(Error):
            self._session.worker.cut(_PASSING.encode())
        raise error

    def sync(self, call: str, pins: bool = False) -> tuple[_core.Pin | None, int]:
        """Returns once every worker has made `call`. With `pins`, the lowest rank gets all tables, and all its rank."""
        worker = self._session.worker
        # A newcomer may have entered between two such calls, so it goes along with any.
        own = b"" if self._session.is_late else call.encode(errors="replace")
        self.on_cut()
        while True:  # Who leads is known for certain only after a cut.
            pin = None  # The last try's must not outlast the steps that the others have left.
            if pins and self.leads():
                pin = worker.pin(_PINNING.encode() + own, [])
            else:
                worker.cut(own)
            if _PASSING in (states := self.brought()):
                continue
            by_rank = sorted(states, key=states.__getitem__, reverse=True)
            calls = {state.removeprefix(_PINNING): states[state] for state in by_rank}
            if len(calls.keys() - {""}) > 1:
                del pin  # A traceback would keep it, and its owners from leaving.
                deeds = " while ".join(sorted(f"worker {rank} called {name}" for name, rank in calls.items() if name))
                rule = "must make the same calls of sync(), save() and resume(), in the same order"
                self.raise_on_all(InputError(f"{deeds}; every worker {rule} and with the same path"))
            pinners = [rank for state, rank in states.items() if state.startswith(_PINNING)]
            if pinners or not pins:
                self.pushed_since_sync.clear()
                return pin, min(pinners, default=0)
