"""What a worker of the table API checks around its calls: that its weights are unwritten, and that it can go on."""

import queue
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, Self

from numpy.typing import NDArray

from paceline._arrays import Array, Home, is_tensor
from paceline._errors import Error, InputError
from paceline._session import AT_CUT, WAITING, Session

_SAMPLED_VALUES = 256  # Of each tensor.
_SAMPLING_PERIOD = 31  # In calls. It is prime, so that every place in a loop has its turn.
_WATCH_SECONDS = 1
# A frozen peer also keeps all waiting, but only until the job has dropped it for its silence.
_LEEWAY_SECONDS = 3


class WriteCheck:
    """PyTorch has no read-only tensors. It counts writes, but not those through `.data`, so values are sampled too."""

    def __init__(self) -> None:
        self._counted: list[tuple[str, Array]] = []
        self._sampled: list[tuple[str, NDArray[Any]]] = []
        self._samples: list[bytes] = []
        self._calls = 0
        self._written = ""
        self.are_changing = False  # Between calls, since a fragment travels.

    def add(self, name: str, view: Array, flat_on_host: NDArray[Any] | None) -> None:
        if is_tensor(view) and not view.is_inference():
            self._counted.append((name, view))
        if flat_on_host is not None:
            self._sampled.append((name, flat_on_host[:: len(flat_on_host) // _SAMPLED_VALUES + 1]))
        self._calls = 0

    def after_call(self) -> None:
        self._calls += 1
        if not self.are_changing and (self._calls < _SAMPLING_PERIOD or self._calls % _SAMPLING_PERIOD == 0):
            self._samples = [values.tobytes() for _, values in self._sampled]

    def before_call(self) -> None:
        for name, view in self._counted:
            if view._version:
                self._written = name
        for (name, values), sample in zip(self._sampled, self._samples, strict=False):
            if values.tobytes() != sample:
                self._written = name
        self._samples = []
        if self._written:
            raise InputError(
                f"the script wrote to the weights of {self._written}, which only the job may change; "
                "push the change instead, or work on a copy"
            )


class Calls:
    """Wrap each call that may wait or change weights: `with calls.on(table)`."""

    def __init__(self, session: Session) -> None:
        self.writes = WriteCheck()
        self.homes: set[Home] = set()
        self._session = session
        self._lock = threading.Lock()
        self._under_way = 0
        self._since = 0.0
        self._table = ""
        self._threads: set[int] = set()
        self._tables = 0
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()  # Unlike an Event, it is safe in a finalizer.
        self._watcher: threading.Thread | None = None

    def on(self, table: str = "") -> Self:
        self._table = table
        return self

    def __enter__(self) -> None:
        with self._lock:
            self.writes.before_call()
            for home in tuple(self.homes):  # Any call may come to a cut, which overwrites every table.
                home.catch_up()
            self._under_way += 1
            self._since = time.monotonic()
            self._threads.add(threading.get_ident())

    def __exit__(self, *failure: object) -> None:
        with self._lock:
            self._under_way -= 1
            if not self._under_way:
                self.writes.after_call()

    def on_declared(self) -> None:
        self._tables += 1
        if self._tables == 2:  # Workers cannot wait for each other in one table.
            weakref.finalize(self, self._stop.put, None)
            self._watcher = threading.Thread(target=_watch, args=(weakref.ref(self), self._stop), daemon=True)
            self._watcher.start()

    def stop_watching(self) -> None:
        self._stop.put(None)
        if self._watcher is not None:
            self._watcher.join()

    def refuse_deadlock(self) -> None:
        limit = self._session.silence_seconds + _LEEWAY_SECONDS
        # Where several threads make calls, another may yet end this one's wait.
        if not (self._under_way and self._table and len(self._threads) == 1 and time.monotonic() > self._since + limit):
            return
        workers = self._session.status()
        waiting = [worker.rank for worker in workers if worker.activity == WAITING]
        if len(waiting) > 1 and all(each.activity in (WAITING, AT_CUT) and each.seconds > limit for each in workers):
            self._session.refuse(
                f"workers {', '.join(map(str, waiting))} wait for each other in different tables, worker "
                f"{self._session.worker.rank} in '{self._table}'; every worker must call push_pull(), pull(), clock() "
                "and all_reduce() on its tables in the same order, or sync() when it has no more to do"
            )


def _watch(reference: weakref.ref[Calls], stop: queue.SimpleQueue[None]) -> None:
    while True:
        with suppress(queue.Empty):
            return stop.get(timeout=_WATCH_SECONDS)
        with suppress(Error):  # The call that waits will raise that too.
            if calls := reference():
                calls.refuse_deadlock()
        del calls
