"""An embedding's rows in this process's memory, and as entries of a state_dict."""

import dataclasses
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline import _core
from paceline._sparse import RowSpec, keys_of


def checksum_of(entries: Mapping[str, torch.Tensor]) -> int:
    checksum = 0
    for name in sorted(name for name, each in entries.items() if each.numel() > 0):
        checksum = zlib.crc32(
            entries[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum
        )
    return checksum


class Shown:
    """What state_dict() gave a script, which may load it again or write to it."""

    def __init__(self, entries: Mapping[str, torch.Tensor]) -> None:
        self.entries, self.checksum = entries, checksum_of(entries)
        self._writes = self._count_writes()

    def _count_writes(self) -> int:
        return sum(tensor._version for tensor in self.entries.values() if not tensor.is_inference())

    def poll_writes(self) -> bool:
        before, self._writes = self._writes, self._count_writes()
        return before != self._writes


class RuleState(NamedTuple):
    """Such as AdaGrad's sums, for the rows of `keys`; and the pushes of the ids that have no row yet."""

    keys: NDArray[np.uint64]
    slots: dict[str, NDArray[np.float32]]
    steps: NDArray[np.uint32]
    ages: NDArray[np.uint64] = np.empty(0, np.uint64)
    counts: tuple[NDArray[np.uint64], NDArray[np.uint32], NDArray[np.uint64]] = (ages, np.empty(0, np.uint32), ages)


@dataclass(frozen=True)
class RowValues:
    """Any id that is not among the rising `keys` has its first row, which follows from `spec`."""

    spec: RowSpec
    keys: NDArray[np.uint64]
    rows: NDArray[np.float32]

    @staticmethod
    def of(spec: RowSpec, entries: Mapping[str, torch.Tensor]) -> "RowValues":
        """Raises ValueError if they do not fit `spec`."""
        rows = entries["weight" if "weight" in entries else "rows"].detach().to("cpu", torch.float32, copy=True).numpy()
        keys = np.arange(len(rows), dtype=np.uint64) if "weight" in entries else keys_of(entries["ids"]).copy()
        if rows.shape != (len(keys), spec.width):
            raise ValueError(f"its rows have the shape {rows.shape}, and not {(len(keys), spec.width)}")
        if (keys[1:] <= keys[:-1]).any():
            raise ValueError("its ids do not rise")
        seed = int(entries["seed"]) % 2**64 if "seed" in entries else spec.seed
        return RowValues(dataclasses.replace(spec, seed=seed), keys, np.ascontiguousarray(rows))

    def read(self, keys: NDArray[np.uint64]) -> NDArray[np.float32]:
        places = np.searchsorted(self.keys, keys)
        is_stored = places < len(self.keys)
        is_stored[is_stored] = self.keys[places[is_stored]] == keys[is_stored]
        rows = np.empty((len(keys), self.spec.width), np.float32)
        rows[is_stored] = self.rows[places[is_stored]]
        rows[~is_stored] = _core.initial_rows(self.spec, keys[~is_stored]).reshape(-1, self.spec.width)
        return rows

    def first(self, count: int) -> "RowValues":
        """With just the ids from 0 to below `count`, all stored."""
        if len(self.keys) == count and (count == 0 or self.keys[-1] == count - 1):
            return self
        keys = np.arange(count, dtype=np.uint64)
        return RowValues(self.spec, keys, self.read(keys))

    def entries(self) -> dict[str, torch.Tensor]:
        seed = np.array(self.spec.seed, np.uint64).view(np.int64)
        arrays = {"ids": self.keys.view(np.int64), "rows": self.rows, "seed": seed}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
