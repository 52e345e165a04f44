"""A call that may still be under way, and the thread that completes its future."""

import queue
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from paceline import _core
from paceline._errors import Error
from paceline.torch._backend.memory import Memory

_JOIN_SECONDS = 5  # A callback of the script's may block.
_FIRST_SWEEP = 4


def _value_of(future: torch.futures.Future) -> object:
    return future.value()


class FutureThread:
    """Completes futures in the order in which they were asked for, which is then that of their callbacks."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def add(self, work: "Work") -> None:
        if threading.current_thread() is self._thread:  # A callback that waits for a further call, as PowerSGD's do.
            work.complete_future()
            return
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="paceline futures", daemon=True)
                self._thread.start()
        self._queue.put(work)

    def _run(self) -> None:
        while (work := self._queue.get()) is not None:
            work.complete_future()
            del work

    def stop(self) -> None:
        if self._thread not in (None, threading.current_thread()):
            self._queue.put(None)
            self._thread.join(_JOIN_SECONDS)


class Work(dist.Work):
    """One or more requests. It holds their memory, so it must live until they are done."""

    def __init__(
        self,
        communicator: _core.Communicator,
        memory: Memory,
        results: list[torch.Tensor],
        seconds: float,
        futures: FutureThread | None,
    ) -> None:
        """Sends and receives end in any order, so they have no `futures`. Their time counts only in a wait."""
        super().__init__()
        self.requests: list[_core.Request] = []
        self._communicator, self._memory, self._results = communicator, memory, results
        self._unfinished: set[Work] | None = None
        self._seconds, self._futures = seconds, futures
        self.is_collective = futures is not None
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._future: tuple[torch.futures.Future, torch.futures.Future] | None = None

    def keep_in(self, unfinished: "set[Work]") -> None:
        """Until it is waited for. Those that nobody waits for are looked through whenever their number has doubled."""
        self._unfinished = unfinished
        unfinished.add(self)
        if (count := len(unfinished)) >= _FIRST_SWEEP and count.bit_count() == 1:
            unfinished -= {work for work in unfinished.copy() if work.requests[-1].is_done}

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout` of its own, the call goes on."""
        seconds = timeout.total_seconds() if timeout else self._seconds
        for request in self.requests:
            self._communicator.finish(request, seconds, not timeout)
        if self._unfinished is not None:
            self._unfinished.discard(self)
        with self._lock:
            self._memory.finish()
        return True

    def ends_within(self, seconds: float) -> bool:
        """It raises no error."""
        return self._communicator.wait(self.requests[-1], seconds)

    def is_completed(self) -> bool:
        if not self._communicator.poll(self.requests[-1]):
            if not self.is_collective or time.monotonic() - self._began < self._seconds:
                return False
        self.wait()  # Nobody may ever call it, and an error must not pass for a result.
        return True

    def exception(self) -> Error | None:
        try:
            self.is_completed()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        self.wait()
        return self.requests[-1].source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            devices = list({each.device for each in self._results if each.is_cuda})
            source = torch.futures.Future(devices=devices)
            self._future = source, source.then(_value_of)  # Only a callback's error is one to PyTorch's C++ too.
            if self.requests[-1].is_done:
                self.complete_future()
            elif self._futures:
                self._futures.add(self)
            else:
                threading.Thread(target=self.complete_future, name="paceline future", daemon=True).start()
        return self._future[1]

    def complete_future(self) -> None:
        assert self._future is not None
        try:
            self.wait()
        except (Exception, KeyboardInterrupt) as error:
            self._future[0].set_exception(error if isinstance(error, Exception) else Error("interrupted"))
        else:
            self._future[0].set_result(self._results)
