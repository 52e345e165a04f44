"""What PyTorch needs of a process group besides its collectives: names, a lifetime, and a way to start calls."""

import multiprocessing.util
import os
import time
import types
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline import _core
from paceline._errors import InputError
from paceline.torch._backend.connect import connect
from paceline.torch._backend.memory import Memory, Region
from paceline.torch._backend.work import FutureThread, Work

NAME = "paceline"
_LAST_CALLS_SECONDS = 10  # For collectives that nobody has waited for, when a group is destroyed.

Part = tuple[_core.Call, Sequence[Region], Sequence[Region]]  # With its inputs and outputs.


def _close(communicator: _core.Communicator, futures: FutureThread, _unfinished: object, process: int) -> None:
    if os.getpid() == process:
        communicator.close()
        futures.stop()


class BaseGroup(dist.ProcessGroup):
    def __init__(self, store: Any, rank: int, global_ranks: list[int], timeout: timedelta, options: object) -> None:
        super().__init__(rank, len(global_ranks))
        if options is None:
            options = getattr(dist.group.WORLD, "_options", {})
        self._options, self._store = options, store
        self._rank, self._size, self._global_ranks = rank, len(global_ranks), global_ranks
        self._seconds = timeout.total_seconds()
        self._name = self._description = ""
        self._collectives = 0
        self._communicator = connect(store, rank, global_ranks, self._seconds, options)
        self._futures = FutureThread()
        self._unfinished: set[Work] = set()  # The script may drop them.
        self._close = weakref.finalize(self, _close, self._communicator, self._futures, self._unfinished, os.getpid())
        multiprocessing.util.Finalize(self, self._close, exitpriority=-1)  # A forked child has no exit handlers.

    def _start(self, parts: list[Part], memory: Memory, results: list[torch.Tensor], options: Any) -> Work:
        """A collective, which has ended on return unless it is asynchronous."""
        seconds = self._seconds
        if options is not None and (own := options.timeout.total_seconds()) > 0:
            seconds = own
        self._collectives += 1
        work = Work(self._communicator, memory, results, seconds, self._futures)
        return self._submit(work, parts, getattr(options, "asyncOp", True))

    def _start_message(self, part: Part, memory: Memory, results: list[torch.Tensor]) -> Work:
        return self._submit(Work(self._communicator, memory, results, self._seconds, None), [part], True)

    def _submit(self, work: Work, parts: list[Part], is_async: bool) -> Work:
        if not parts:
            raise InputError("a collective needs at least one tensor")
        try:
            for part in parts:
                work.requests.append(self._communicator.submit(*part))
            self._communicator.poll(work.requests[-1]) if is_async else work.wait()
        finally:
            if work.requests and not work.requests[-1].is_done:
                work.keep_in(self._unfinished)
        return work

    def _member(self, rank: int) -> tuple[int, int]:
        if not 0 <= rank < self._size:
            raise InputError(f"there is no rank {rank} in this group of {self._size}")
        return rank, self._global_ranks[rank]

    def shutdown(self) -> None:
        deadline = time.monotonic() + min(self._seconds, _LAST_CALLS_SECONDS)
        for work in self._unfinished.copy():
            if work.is_collective:
                work.ends_within(deadline - time.monotonic())
        self._close()

    def abort(self) -> None:
        self._communicator.abort(f"rank {self._global_ranks[self._rank]} has aborted the process group")
        self._close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    # PyTorch's own versions of the rest ask a backend in C++, and this group has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    name = _get_backend_name = getBackendName
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        """None while PyTorch makes the group, or it would attach its flight recorder, which needs such a backend."""
        return [torch.device("cpu"), torch.device("cuda")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        return types.SimpleNamespace(
            name=lambda: NAME,
            supports_splitting=False,
            supports_coalescing=False,
            options=types.SimpleNamespace(backend=NAME, _timeout=timedelta(seconds=self._seconds)),
        )

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def get_group_store(self) -> Any:
        return self._store
