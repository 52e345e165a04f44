"""What rides with the gradients of a round: each worker's counts, and the leader's buffers and settings."""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules.batchnorm import _NormBase

from paceline._errors import log
from paceline.torch._buffers import Slot, bytes_of, overwrite
from paceline.torch._replica import Replica

_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
_SAMPLES, _AGAIN, _IS_FIRST, _IS_EXTRA, _HAS_SEEN_CHANGE, _FIRST_USED = range(6)
_MOST_CACHE_BYTES = 1 << 12  # A larger buffer that is not persistent is nearly always a constant.
_LAYOUT = struct.Struct("<q")  # A hash of the sizes of the buffers that follow it.
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class Contribution:
    """One worker's, to a round."""

    unused: list[int]
    samples: int = 0
    again: bool = False  # Its gradient is not the one that it means to give, so all must make the round again.
    is_first: bool = False  # Since its last step.
    is_extra: bool = False  # It follows a round that was no training, or adds to a gradient that was averaged.


@dataclass(frozen=True)
class Totals:
    samples: int
    again: bool
    is_out_of_step: bool  # Some workers' extra round has coincided with the others' next step.
    used: NDArray[np.float32]  # By parameter: above 0 if some worker had a gradient.
    wants_sync: bool  # This worker has not taken the leader's steps, or has buffers that no round can carry.


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _encode(data: bytes, seed: int, floats: NDArray[np.float32]) -> None:
    """Fills `floats` with the bytes, zeros and a checksum. With 16 bits each, they pass through a mean unharmed."""
    padded = data.ljust(2 * len(floats) - _CHECKSUM_BYTES, b"\0")
    floats[:] = np.frombuffer(padded + zlib.crc32(padded, _salt(seed)).to_bytes(_CHECKSUM_BYTES, "little"), "<u2")


def _decode(floats: NDArray[np.float32], seed: int) -> bytes | None:
    """None if they are not whole, or were encoded with another seed."""
    with np.errstate(invalid="ignore"):
        data = np.rint(floats).astype("<u2").tobytes()
    padded, checksum = data[:-_CHECKSUM_BYTES], int.from_bytes(data[-_CHECKSUM_BYTES:], "little")
    return padded if zlib.crc32(padded, _salt(seed)) == checksum else None


def _salt(seed: int) -> int:
    return seed % 0xFFFFFFFF  # From all ones, the checksum of zeros would not depend on their number.


class RoundHeader:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        shared = set(map(id, replica.trained.values()))
        self._settings = [
            (number, key, len(group[key]) if key == "betas" else 0)
            for number, group in enumerate(self._groups)
            for key in _SCHEDULED
            if key in group and all(map(_is_number, group[key] if key == "betas" else [group[key]]))
            if not shared.isdisjoint(map(id, group["params"]))
        ]
        self._settings_format = struct.Struct(f"<I{sum(max(width, 1) for _, _, width in self._settings)}d")
        broadcasts = replica.method.broadcast_buffers
        # A cache's size may differ between workers, so caches share a fixed number of bytes.
        slots = replica.buffers.slots() if broadcasts else []
        self._buffer_bytes = sum(slot.tensor.nbytes for slot in slots if slot.is_persistent and slot.tensor is not None)
        self._buffer_bytes += _MOST_CACHE_BYTES if any(not slot.is_persistent for slot in slots) else 0
        self._take_slots(slots)
        self._owners = [part._buffers for part in replica.module.modules()] if broadcasts else []
        self._slot_count = sum(map(len, self._owners))
        self._carried: list[torch.Tensor] = []
        self._layout = 0
        self._has_uncarried_change = False
        self._rest = self._sort_buffers()
        self._shared_bytes = bytes_of(self._carried)  # What they held after the last round.
        self._shared_layout = self._layout
        self._has_seen_change = False  # Of a buffer, between a round and a pass.
        self._shares_early = False  # A round has told all that some worker has.
        self._leader_start = _FIRST_USED + len(replica.trained)
        size = self._settings_format.size + _LAYOUT.size + self._buffer_bytes + _CHECKSUM_BYTES
        self._floats = np.zeros(self._leader_start + (size + 1) // 2, np.float32)
        self._tensor = torch.from_numpy(self._floats)

    def __len__(self) -> int:
        return len(self._floats)

    def pack_settings(self) -> bytes:
        values: list[float] = []
        for number, key, width in self._settings:
            value = self._groups[number][key]
            values.extend(value if width else [value])
        return self._settings_format.pack(self._replica.lineage, *values)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self._replica.optimizer.param_groups if self._replica.optimizer else []

    def _take_slots(self, slots: list[Slot]) -> None:
        self._slots = sorted(slots, key=lambda slot: not slot.is_persistent)
        self._has_other_than_statistics = not all(isinstance(slot.owner, _NormBase) for slot in slots)

    def _sort_buffers(self) -> list[tuple[int, int]]:
        """Finds those that fit into a round, and returns the identities and versions of the rest."""
        if (count := sum(map(len, self._owners))) != self._slot_count:
            self._slot_count = count
            self._take_slots(self._replica.buffers.slots())
        self._carried, sizes, rest, free_bytes = [], [], [], self._buffer_bytes
        for slot in self._slots:
            buffer = slot.tensor
            size = -1 if buffer is None or buffer.nbytes > free_bytes else buffer.nbytes
            sizes.append(size)
            if buffer is not None and size >= 0:
                self._carried.append(buffer)
                free_bytes -= size
            elif buffer is not None:
                rest.append((id(buffer), 0 if buffer.is_inference() else buffer._version))
        self._layout = hash(tuple(sizes))
        return rest

    def pass_needs_buffers(self, is_starting: bool) -> bool:
        """Whether the leader's must come before it, in a round of their own. A training pass reads no statistics.

        Most buffers are constants, which need none. Once one has changed on any worker, all make that round each time.
        No worker may begin that alone, since the others could wait for it in a collective before their next round.
        """
        if not self._has_other_than_statistics:
            return False
        if not (self._shares_early or self._has_seen_change) and self._have_changed():
            self._has_seen_change = True
            if not is_starting:
                log.warning(
                    "a buffer has changed between passes; each rank has its own in this pass, and then rank 0's"
                )
        return self._shares_early or is_starting

    def _have_changed(self) -> bool:
        self._sort_buffers()
        if self._layout != self._shared_layout:  # A cache has grown, which concerns only this worker.
            return False
        statistics = {id(slot.tensor) for slot in self._slots if isinstance(slot.owner, _NormBase)}
        now, start = bytes_of(self._carried), 0
        for buffer in self._carried:
            end = start + buffer.nbytes
            if id(buffer) not in statistics and now[start:end] != self._shared_bytes[start:end]:
                return True
            start = end
        return False

    def take_buffers_as_shared(self) -> None:
        """After a sync."""
        self._sort_buffers()
        self._shared_bytes, self._shared_layout = bytes_of(self._carried), self._layout

    def write(self, to: torch.Tensor, clock: int, own: Contribution, leads: bool) -> None:
        floats = self._floats
        floats[:_FIRST_USED] = own.samples, own.again, own.is_first, own.is_extra, self._has_seen_change
        floats[_FIRST_USED : self._leader_start] = 1
        for at in own.unused:
            floats[_FIRST_USED + at] = 0
        rest = self._sort_buffers()
        self._has_uncarried_change, self._rest = leads and rest != self._rest, rest
        self._shared_layout = self._layout
        if leads:
            self._shared_bytes = bytes_of(self._carried)
            data = self.pack_settings() + _LAYOUT.pack(self._layout) + self._shared_bytes
            _encode(data, clock, floats[self._leader_start :])
        else:
            floats[self._leader_start :] = 0
        to.copy_(self._tensor)

    def read(self, mean: torch.Tensor, clock: int, workers: int, leads: bool) -> Totals:
        """Takes over the leader's buffers and settings, if it took part."""
        total = mean.cpu().numpy() * np.float32(workers)
        data = None if leads else _decode(total[self._leader_start :], clock)
        wants_sync = self._has_uncarried_change
        if data is not None:
            lineage, *values = self._settings_format.unpack_from(data)
            self._take_settings(values)
            has_same_sizes = _LAYOUT.unpack_from(data, self._settings_format.size) == (self._layout,)
            if has_same_sizes:
                self._shared_bytes = data[self._settings_format.size + _LAYOUT.size :]
                self._take_buffers(self._shared_bytes)
            else:
                self._shared_bytes = bytes_of(self._carried)
            wants_sync = lineage != self._replica.lineage or not has_same_sizes
        samples, again, first, extra, early = total[:_FIRST_USED].tolist()
        self._has_seen_change |= early > 0
        self._shares_early = early > 0
        used = total[_FIRST_USED : self._leader_start]
        return Totals(round(samples), again > 0, first > 0 and extra > 0, used, wants_sync)

    def _take_settings(self, values: Iterable[float]) -> None:
        rest = iter(values)
        for number, key, width in self._settings:
            group = self._groups[number]
            value: Any = tuple(next(rest) for _ in range(width)) if width else next(rest)
            if group[key] != value:
                group[key] = value

    def _take_buffers(self, data: bytes) -> None:
        if not self._carried:
            return
        raw = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._carried[0].device)
        start = 0
        for buffer in self._carried:
            part, start = raw[start : start + buffer.nbytes], start + buffer.nbytes
            if buffer.numel() > 0:
                aligned = part if part.storage_offset() % buffer.element_size() == 0 else part.clone()
                overwrite(buffer, aligned.view(buffer.dtype).view(buffer.shape))
