"""What PyTorch needs of a process group besides its collectives: names, a lifetime, and a way to start calls."""

import multiprocessing.util
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline import _core
from paceline._errors import InputError
from paceline.torch._backend.connect import connect
from paceline.torch._backend.memory import Memory
from paceline.torch._backend.sequencer import Sequencer
from paceline.torch._backend.work import Part, Parts, Work

NAME = "paceline"
_LAST_CALLS_SECONDS = 10  # For collectives that nobody has waited for, when a group is destroyed.
_CLOSER = "paceline closer"


def _close(communicator: _core.Communicator, sequencers: list[Sequencer], unfinished: set[Work], process: int) -> None:
    if os.getpid() != process:
        return
    deadline = time.monotonic() + (0 if hasattr(sys, "last_value") else _LAST_CALLS_SECONDS)  # Not after a crash.
    for sequencer in sequencers:
        sequencer.stop(deadline - time.monotonic())
    for work in unfinished.copy():
        if work.is_collective:
            work.ends_within(deadline - time.monotonic())
    communicator.close()
    for sequencer in sequencers:
        sequencer.stop(_LAST_CALLS_SECONDS)


def _close_after_threads(close: Callable[[], object]) -> None:
    """A child of multiprocessing may run no exit handlers, and has yet to wait for threads that may use the group."""
    skipped = (threading.main_thread().name, _CLOSER)
    others = [each for each in threading.enumerate() if not each.daemon and each.name not in skipped]

    def run() -> None:
        for each in others:
            each.join()
        close()

    threading.Thread(target=run, name=_CLOSER).start() if others else run()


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
        self._sequencer = Sequencer()
        self._sender = Sequencer()  # For sends that wait for a GPU, and those after them. No collective holds it up.
        self._unfinished: set[Work] = set()
        sequencers = [self._sequencer, self._sender]
        self._close = weakref.finalize(self, _close, self._communicator, sequencers, self._unfinished, os.getpid())
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, _close_after_threads, (self._close,), exitpriority=-1)

    def _start(self, parts: Parts, memory: Memory, results: list[torch.Tensor], options: Any) -> Work:
        """A collective, which has ended on return unless it is asynchronous."""
        if not parts:
            raise InputError("a collective needs at least one tensor")
        seconds = self._seconds
        if options is not None and (own := options.timeout.total_seconds()) > 0:
            seconds = own
        self._collectives += 1
        work = Work(self._communicator, memory, results, seconds, self._sequencer)
        work.start(parts, getattr(options, "asyncOp", True), self._unfinished)
        return work

    def _start_send(self, part: Part, memory: Memory, results: list[torch.Tensor]) -> Work:
        work = Work(self._communicator, memory, results, self._seconds, None)
        work.start_send(part, self._sender, self._unfinished)
        return work

    def _start_receive(self, part: Part, memory: Memory, results: list[torch.Tensor]) -> Work:
        work = Work(self._communicator, memory, results, self._seconds, None)
        work.start([part], True, self._unfinished)
        return work

    def _member(self, rank: int) -> tuple[int, int]:
        if not 0 <= rank < self._size:
            raise InputError(f"there is no rank {rank} in this group of {self._size}")
        return rank, self._global_ranks[rank]

    def shutdown(self) -> None:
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
