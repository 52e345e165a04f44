"""This process's place among those that were started together."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from paceline import _core
from paceline._errors import InputError
from paceline._store import gather

# Where a launcher that gives its job a new secret leaves the user's own. Empty stands for the user's file.
SERVICE_SECRET = "PACELINE_SERVICE_SECRET"
_jobs = itertools.count()  # Every rank starts its jobs in the same order.
_stores: dict[int, Any] = {}  # By process. A forked child must neither use nor destroy its parent's connection.


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    gather: Callable[[str], list[str]] | None = None  # Every rank's text, if the launcher has a way.
    key: str = ""  # Otherwise rank 0 leaves a notice under this, if there is one.
    on_one_host: bool = False
    is_pod: bool = False  # Then the pods tell each other where the coordinator is.


_given: list[Place] = []


@contextlib.contextmanager
def launched_as(place: Place) -> Iterator[None]:
    """For a launcher that runs in this process, which may serve another job afterwards."""
    _given.append(place)
    try:
        yield
    finally:
        _given.pop()


def _launchers_store(timeout_seconds: float) -> Any:
    import torch.distributed

    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise InputError("RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not; start with torchrun")
    if os.getpid() not in _stores:
        timeout = timedelta(seconds=timeout_seconds)
        _stores[os.getpid()] = next(torch.distributed.rendezvous("env://", timeout=timeout))[0]
    return _stores[os.getpid()]


def _place_in(store: Any, rank: int, size: int, timeout_seconds: float) -> Place:
    return Place(rank, size, functools.partial(gather, store, rank, size, timeout_seconds))


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable)
    if text is not None and not text.isdecimal():
        raise InputError(f"the launcher's variable {variable} is '{text}', which is no whole number")
    return None if text is None else int(text)


def _group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if distributed is not None and has_group and distributed.get_backend() != "mpi" else None


def _torchruns_rank_and_size() -> tuple[int, int] | None:
    rank, size = _number_in("RANK"), _number_in("WORLD_SIZE")
    if rank is None or size is None:
        return None
    if rank >= size:
        raise InputError(f"RANK is {rank}, but WORLD_SIZE is only {size}")
    return rank, size


def rank_and_size() -> tuple[int, int]:
    """Those of find_place(), without reaching the other ranks."""
    if group := _group():
        return group.get_rank(), group.get_world_size()
    if pods := _core.detect_pods():
        return pods[:2]
    return _torchruns_rank_and_size() or (_core.detect_launch() or (0, 1))[:2]


def find_place(timeout_seconds: float, subgroup: Any = None) -> Place | None:
    """An initialised group comes first. torchrun may itself run in a pod, or under srun or mpirun."""
    if subgroup is not None:
        store = sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(subgroup)
        return _place_in(store, subgroup.rank(), subgroup.size(), timeout_seconds)
    if group := _group():
        # Not a collective, which under NCCL would need the script to have chosen a GPU.
        return _place_in(group.distributed_c10d._get_default_store(), *rank_and_size(), timeout_seconds)
    if _given:
        return _given[-1]
    if pods := _core.detect_pods():
        return Place(*pods[:2], key=f"{pods[2]}-{next(_jobs)}", is_pod=True)
    if found := _torchruns_rank_and_size():
        return _place_in(_launchers_store(timeout_seconds) if found[1] > 1 else None, *found, timeout_seconds)
    if launch := _core.detect_launch():
        rank, size, key, on_one_host = launch
        return Place(rank, size, key=key and f"{key}-{next(_jobs)}", on_one_host=on_one_host)
    return None
