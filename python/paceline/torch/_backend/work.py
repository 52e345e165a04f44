"""A call that may still be under way."""

import contextlib
import functools
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline import _core
from paceline._errors import Error
from paceline.torch._backend.memory import Memory, Region
from paceline.torch._backend.sequencer import Sequencer, current_sequencer
from paceline.torch._backend.side_streams import after_uploads, follow_uploads

Part = tuple[_core.Call, Sequence[Region], Sequence[Region]]  # With its inputs and outputs.
Parts = list[Part] | Callable[[], list[Part]]  # A function may wait for other ranks.

_FIRST_SWEEP = 4


class _Future(torch.futures.Future):
    def wait(self) -> Any:
        """In a callback, this thread is the one that is to complete it."""
        if sequencer := current_sequencer():
            sequencer.run_until(self.done)
        return super().wait()


class Work(dist.Work):
    """One or more requests. It holds their memory, so it must live until they are done."""

    def __init__(
        self,
        communicator: _core.Communicator,
        memory: Memory,
        results: list[torch.Tensor],
        seconds: float,
        sequencer: Sequencer | None,
    ) -> None:
        """Sends and receives end in any order, so they have no `sequencer`. Their time counts only in a wait."""
        super().__init__()
        self._communicator, self._memory, self._results = communicator, memory, results
        self._seconds, self._sequencer = seconds, sequencer
        self._requests: list[_core.Request] = []
        self._started: threading.Event | None = None  # If that is left to the sequencer.
        self._start_error: Exception | None = None
        self._unfinished: set[Work] | None = None
        self.is_collective = sequencer is not None
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._future: torch.futures.Future | None = None

    def start(self, parts: Parts, is_async: bool, unfinished: "set[Work]") -> None:
        """`unfinished` holds it for as long as its memory is needed, since the script may drop it."""
        sequencer = self._sequencer
        is_left = sequencer is not None and sequencer is not current_sequencer()
        would_block = callable(parts) or self._memory.has_downloads
        if sequencer and is_left and (sequencer.holds_caller_back or (is_async and would_block)):
            self._leave_to(sequencer, parts, unfinished)
            if not is_async:
                self._wait(None)
        else:
            self._submit(parts, is_async, unfinished)
        if not is_async:
            follow_uploads()
        if sequencer and is_left and is_async and self._memory.has_copies:
            sequencer.add(self._finish_quietly)  # A later call may be all that the script waits for.

    def start_send(self, part: Part, sender: Sequencer, unfinished: "set[Work]") -> None:
        if sender.holds_caller_back or self._memory.has_downloads:
            self._leave_to(sender, [part], unfinished)
        else:
            self._submit([part], True, unfinished)

    def _leave_to(self, sequencer: Sequencer, parts: Parts, unfinished: "set[Work]") -> None:
        self._started = threading.Event()
        sequencer.add(functools.partial(self._start_later, parts, unfinished))

    def _submit(self, parts: Parts, is_async: bool, unfinished: "set[Work]") -> None:
        self._memory.start()
        try:
            for part in parts() if callable(parts) else parts:
                self._requests.append(self._communicator.submit(*part))
            self._communicator.poll(self._requests[-1]) if is_async else self._finish(None)
        finally:
            if self._requests and not self._requests[-1].is_done:
                self._unfinished = unfinished
                unfinished.add(self)
                if (count := len(unfinished)) >= _FIRST_SWEEP and count.bit_count() == 1:  # Whenever it has doubled.
                    unfinished -= {work for work in unfinished.copy() if work._requests[-1].is_done}

    def _start_later(self, parts: Parts, unfinished: "set[Work]") -> None:
        assert self._started is not None
        try:
            self._submit(parts, True, unfinished)
        except (Exception, KeyboardInterrupt) as error:
            self._start_error = error if isinstance(error, Exception) else Error("interrupted")
        self._began = time.monotonic()
        self._started.set()

    def _finish_quietly(self) -> None:
        with contextlib.suppress(Exception, KeyboardInterrupt):  # A wait or the group's next call raises it.
            self._wait(None)

    @torch.compiler.disable
    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout` of its own, the call goes on. On a GPU, the result is there for the current stream."""
        self._wait(timeout)
        follow_uploads()
        return True

    def _wait(self, timeout: timedelta | None) -> None:
        if self._started is not None:
            if self.is_collective and (sequencer := current_sequencer()):
                sequencer.run_until(self._started.is_set)
            # The calls before it have deadlines too, and their errors say more.
            if not self._started.wait(timeout.total_seconds() if timeout else 2 * self._seconds):
                raise Error("the timeout has passed: this call waits for an earlier one, or for its future's callback")
            if self._start_error:
                raise self._start_error
        self._finish(timeout)

    def _finish(self, timeout: timedelta | None) -> None:
        for request in self._requests:
            self._communicator.finish(request, timeout.total_seconds() if timeout else self._seconds, not timeout)
        if self._unfinished is not None:
            self._unfinished.discard(self)
        with self._lock:
            self._memory.finish()

    def ends_within(self, seconds: float) -> bool:
        """Of one that has started. It raises no error."""
        return self._communicator.wait(self._requests[-1], seconds)

    @torch.compiler.disable
    def is_completed(self) -> bool:
        if self._started is not None and not self._started.is_set():
            return False
        if not (self._start_error or self._communicator.poll(self._requests[-1])):
            if not self.is_collective or time.monotonic() - self._began < self._seconds:
                return False
            self._communicator.finish(self._requests[-1], 0, True)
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
        return self._requests[-1].source

    _source_rank = source_rank

    @torch.compiler.disable
    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            source = _Future(devices=self._gpus)
            # PyTorch's C++ would take an error that Python has set for a value, but not one that a callback raises.
            callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), 2)
            is_for_python = any("get_future" in frame.f_code.co_names for frame, _ in callers)
            self._future = source if is_for_python else source.then(lambda done: done.value())
            complete = functools.partial(self._complete, source)
            if self._sequencer is None:
                threading.Thread(target=complete, name="paceline message", daemon=True).start()
            elif self._sequencer is current_sequencer():
                complete()
            else:
                self._sequencer.add(complete)
        return self._future

    @property
    def _gpus(self) -> list[torch.device]:
        return list({each.device for each in self._results if each.is_cuda})

    def _complete(self, future: torch.futures.Future) -> None:
        try:
            self._wait(None)
        except (Exception, KeyboardInterrupt) as error:
            future.set_exception(error if isinstance(error, Exception) else Error("interrupted"))
        else:
            with after_uploads(self._gpus):
                future.set_result(self._results)
