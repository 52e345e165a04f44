"""Sparse tables: 64-bit keys to rows that lie on the shards."""

import operator
import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from paceline import _core
from paceline._arrays import Array, host_floats, is_tensor
from paceline._calls import Calls
from paceline._cuts import Cuts
from paceline._errors import InputError
from paceline._plans import Plan

CACHE_BYTES = 64 << 20
COUNTER_BYTES = 64 << 20
EMBEDDING_TABLE = "rows of {}"  # Checkpoints have this name.
_MOST_INTEGER = 2**31 - 1


@dataclass(frozen=True)
class Uniform:
    """What a row holds before its first update. That follows from these fields and its key alone."""

    low: float = 0
    high: float = 1
    seed: int = 0


@dataclass(frozen=True)
class Normal:
    mean: float = 0
    std: float = 1
    seed: int = 0


Initial = Uniform | Normal | float


@dataclass(frozen=True)
class RowSpec:
    width: int
    holds_integers: bool
    is_normal: bool
    mean: float
    spread: float
    seed: int
    shard_bytes: int
    cache_bytes: int
    # Their defaults also serve an embedding that an earlier release pickled.
    admit_after: int = 1
    expire_after: int | None = None
    counter_bytes: int = COUNTER_BYTES

    @staticmethod
    def of(width: int, dtype: Any, initial: Initial, **settings: Any) -> "RowSpec":
        if settings["expire_after"] == 0:
            raise InputError("expire_after is 0, but must be at least 1, or None for rows that never expire")
        name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if name not in ("float32", "float", "int32", "int"):
            raise InputError(f"a sparse table holds float32 or int32, not {name}")
        if isinstance(initial, Uniform):
            draw = (False, (initial.low + initial.high) / 2, (initial.high - initial.low) / 2, initial.seed)
        elif isinstance(initial, Normal):
            draw = (True, initial.mean, initial.std, initial.seed)
        elif isinstance(initial, (int, float)):
            draw = (False, initial, 0, 0)
        else:
            raise InputError(f"initial is {initial!r}, but must be a number, a paceline.Uniform or a paceline.Normal")
        return RowSpec(width, name.startswith("int"), *draw, **settings)


def _on_host(array: Array) -> NDArray[Any]:
    return np.asarray(array.detach().cpu() if is_tensor(array) else array)


def keys_of(keys: Array) -> NDArray[np.uint64]:
    """Flat. A negative key stands for the one with the same 64 bits."""
    array = _on_host(keys)
    if isinstance(keys, (list, tuple)) and array.dtype.kind == "f" and all(type(key) is int for key in keys):
        array = np.array([key % 2**64 for key in keys], np.uint64)  # NumPy made floats of large ones among small.
    if array.size > 0 and array.dtype.kind not in "iu":
        raise InputError(f"keys must be whole numbers of at most 64 bits, not {array.dtype}")
    return np.ascontiguousarray(array.reshape(-1), np.uint64)


def rows_for(keys: Array, rows: NDArray[Any], width: int) -> Array:
    """Flat rows in the shape of their keys, and as PyTorch's if those are."""
    shaped = rows.reshape(*np.shape(keys), width)
    return sys.modules["torch"].from_numpy(shaped).to(keys.device) if is_tensor(keys) else shaped


def is_next(name: str, value: str) -> bool:
    if value not in ("next", "current"):
        raise InputError(f"{name} is {value!r}, but must be 'next' or 'current'")
    return value == "next"


def _whole(name: str, value: int, most: int) -> int:
    if not 0 <= operator.index(value) <= most:
        raise InputError(f"{name} is {value}, but must be from 0 to {most}")
    return operator.index(value)


class SparseTable:
    """A batch may have any shape, be empty or hold a key twice. Its rows have one more dimension, the `width`."""

    def __init__(self, worker: _core.Worker, cuts: Cuts, calls: Calls, name: str, spec: RowSpec, plan: Plan) -> None:
        self._rows = worker.sparse(name, spec, plan)
        self._worker, self._cuts, self._calls, self._name = worker, cuts, calls, name
        self._is_stale = plan.consistency != "bsp"
        self._has_increments = False
        self.width = spec.width
        self.dtype: np.dtype[Any] = np.dtype(np.int32 if spec.holds_integers else np.float32)

    @property
    def clocks(self) -> int:
        """That this worker has ended. At a sync, it moves up to the highest."""
        return self._rows.clocks

    @property
    def samples(self) -> int:
        """Of all workers' pushes, as of this worker's last clock."""
        return self._rows.samples

    def read_row(self, key: int, staleness: int | None = None) -> NDArray[Any]:
        row: NDArray[Any] = self.read_rows(operator.index(key), staleness)
        return row

    def read_rows(self, keys: Array, staleness: int | None = None) -> Array:
        """A copy, which is PyTorch's if `keys` is. `staleness` tightens the table's bound for this read."""
        flat = keys_of(keys)
        rows = np.empty(len(flat) * self.width, self.dtype)
        with self._calls.on(self._name):
            self._rows.read(flat, rows.view(np.uint8), staleness and _whole("staleness", staleness, 2**32 - 1))
        return rows_for(keys, rows, self.width)

    def prefetch(self, keys: Array, clock: Literal["next", "current"] = "next") -> None:
        """Asks for rows that will be read in that clock, and returns at once. It changes no guarantee of a read.

        With "current", the reads of several tables share one round trip.
        """
        self._rows.prefetch(keys_of(keys), is_next("clock", clock))

    def inc(self, key: int, element: int, value: float) -> None:
        row = np.zeros(self.width, np.asarray(value).dtype)
        row[_whole("element", element, self.width - 1)] = value
        self.inc_rows(operator.index(key), row)

    def inc_rows(self, keys: Array, rows: Array) -> None:
        """Under Add, this worker's reads show it at once. Under an optimizer it is a gradient, applied by clock()."""
        flat = keys_of(keys)
        try:
            values = _on_host(rows) if self.dtype == np.int32 else host_floats("rows", rows)
        except ValueError:
            raise InputError(f"the table has a width of {self.width}, but the rows are not all of one length") from None
        if len(flat) == values.size == 0:
            return
        if values.shape != (wanted := (*np.shape(keys), self.width)):
            raise InputError(
                f"the table has a width of {self.width}, so the rows need shape {wanted}, not {values.shape}"
            )
        if self.dtype == np.int32 and (
            values.dtype.kind not in "iub" or values.min() < -_MOST_INTEGER or values.max() > _MOST_INTEGER
        ):
            raise InputError(f"the table holds integers, so it takes only those, within ±{_MOST_INTEGER}")
        self._rows.inc(flat, np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8))
        self._has_increments = True

    def clock(self, samples: int = 1) -> _core.ClockResult:
        """Pushes this clock's increments, and returns when they are applied. Gradients are means over `samples`."""
        before = self.clocks
        with self._calls.on(self._name):
            try:
                result = self._rows.clock(_whole("samples", samples, 2**40))
            finally:  # A full shard raises after the push.
                self._has_increments &= self.clocks == before
            self._cuts.after(self._name, result._cut_due)
        return result

    def rows(self) -> tuple[NDArray[np.uint64], NDArray[Any]]:
        """The rising keys that have rows, and those rows. Under ssp and asp, it needs Worker.sync() first."""
        if self._has_increments:
            raise InputError(f"rows() would lack this worker's last increments to '{self._name}'; call clock() first")
        if self._is_stale and self._name in self._cuts.pushed_since_sync and len(self._worker.members()) > 1:
            raise InputError(
                f"rows() would lack the other workers' last updates to '{self._name}'; have all call sync() first"
            )
        keys, values, *_ = self._rows.export()
        return keys, values.reshape(-1, self.width)
