"""The thread that follows a group's asynchronous collectives up, and runs the callbacks of their futures."""

import queue
import threading
from collections.abc import Callable

_current = threading.local()


def current_sequencer() -> "Sequencer | None":
    """The one whose thread this is."""
    return getattr(_current, "sequencer", None)


class Sequencer:
    """A callback may make further collectives, as PowerSGD's do.

    So while this has tasks, other threads' collectives start as tasks too, and all ranks make them in one order.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._tasks = 0  # Waiting or running.

    @property
    def holds_caller_back(self) -> bool:
        return self._tasks > 0 and current_sequencer() is not self

    def add(self, task: Callable[[], None]) -> None:
        """It must not raise. Once the thread has stopped, it runs at once."""
        if self._thread is not None and self._thread.ident is not None and not self._thread.is_alive():
            task()
            return
        with self._lock:
            self._tasks += 1
            self._queue.put(task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="paceline collectives", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        _current.sequencer = self
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        if (task := self._queue.get()) is None:
            return False
        task()
        with self._lock:
            self._tasks -= 1
        return True

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """For a task that waits for a later one."""
        while not is_done() and not self._queue.empty():
            if not self._run_next():
                return self._queue.put(None)
        return None

    def stop(self, seconds: float) -> None:
        """After its tasks. A callback of the script's may block."""
        if self._thread is not None:
            self._queue.put(None)
            if current_sequencer() is not self:
                self._thread.join(seconds)
