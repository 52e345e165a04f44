"""Reads a table of a running job from outside it."""

import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from paceline import _core
from paceline._arrays import Array
from paceline._errors import InputError
from paceline._options import Role, link_settings
from paceline._sparse import EMBEDDING_TABLE, keys_of, rows_for


class SubscriberOptions(TypedDict, total=False):
    """As a worker's options of the same names."""

    job: str
    transport: str
    encryption: str
    rdma: dict[str, str | int | bool]
    join_seconds: float
    silence_seconds: float
    wait_seconds: float


class Subscriber:
    """Reads one table of the job at `coordinator`. It trains nothing, holds nobody back, and follows a failover.

    An embedding of a prepared model goes by its name in the model. It waits `join_seconds` (60) for a job that has yet
    to start. Once the job has ended, reads raise Error. Threads take turns, and each sees the `version` of its own last
    read.
    """

    def __init__(self, coordinator: str, table: str, **options: Unpack[SubscriberOptions]) -> None:
        if unknown := sorted(options.keys() - SubscriberOptions.__optional_keys__):
            raise InputError(f"a subscriber has no option '{unknown[0]}'")
        settings: dict[str, Any] = {"join_seconds": 60, **link_settings(), **options}
        self._reader: _core.Subscriber | None = _core.subscribe(
            _core.Host(), Role(coordinator, **settings), [table, EMBEDDING_TABLE.format(table)]
        )
        self._lock = threading.Lock()
        self._last_read: tuple[int, Mapping[int, int]] = 0, {}  # Its version and clocks.
        self._own = threading.local()
        self._weights: Mapping[str, NDArray[np.float32]] = {}
        self.width: int = self._reader.width
        """Of a sparse table's rows, and 0 for a dense table."""
        self.shapes: Mapping[str, tuple[int, ...]] = {name: tuple(each) for name, each in self._reader.shapes.items()}
        """Of a dense table's tensors."""

    @property
    def version(self) -> int:
        """The last read has all pushes of so many clocks. Under bsp it has no others."""
        return getattr(self._own, "last_read", self._last_read)[0]

    @property
    def clocks(self) -> Mapping[int, int]:
        """How many pushes of each worker the last read has, by rank. For rows under ssp or asp, at least so many."""
        return getattr(self._own, "last_read", self._last_read)[1]

    def read_rows(self, keys: Array) -> Array:
        """Of a sparse table, as it is now. Each row is whole, and under bsp all are of one version."""
        flat = keys_of(keys)
        with self._lock:
            reader = self._open_reader()
            rows = np.empty(len(flat) * self.width, np.int32 if reader.holds_integers else np.float32)
            reader.read(flat, rows.view(np.uint8))
            self._note_read(reader)
        return rows_for(keys, rows, self.width)

    def pull(self) -> Mapping[str, NDArray[np.float32]]:
        """A dense table's tensors, no older than this call. Each push is in all of them or in none.

        They are read-only and never change. While the table stays the same, they are the last call's.
        """
        with self._lock:
            reader = self._open_reader()
            if reader.pull():
                weights = {name: reader.weights(name).reshape(shape) for name, shape in self.shapes.items()}
                for array in weights.values():
                    array.flags.writeable = False
                self._weights = MappingProxyType(weights)
            self._note_read(reader)
            return self._weights

    def _open_reader(self) -> _core.Subscriber:
        if self._reader is None:
            raise InputError("this subscriber is closed")
        return self._reader

    def _note_read(self, reader: _core.Subscriber) -> None:
        self._own.last_read = self._last_read = reader.version, reader.clocks

    def close(self) -> None:
        with self._lock:
            self._reader = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
