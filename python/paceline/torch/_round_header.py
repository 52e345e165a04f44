"""What rides with the gradients of a round: each worker's counts, and the leader's order, settings and buffers."""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline._errors import log
from paceline.torch._carried_buffers import CarriedBuffers
from paceline.torch._replica import Replica
from paceline.torch._sharded import local
from paceline.torch._transfers import upload

_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
_SAMPLES, _AGAIN, _IS_FIRST, _IS_EXTRA, _HAS_SEEN_CHANGE, _FIRST_USED = range(6)
_LAYOUT = struct.Struct("<q")  # Of the leader's buffers.
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class Contribution:
    """One worker's, to a round."""

    unused: list[int]
    samples: int = 0
    again: bool = False  # Its gradient is not the one that it means to give, so all must make the round again.
    is_first: bool = False  # Since its last step.
    is_extra: bool = False  # It follows a round that was no training, or adds to a gradient that was averaged.
    push_order: list[int] | None = None  # A new one, of all parameters. Only the leader's counts.


@dataclass(frozen=True)
class Totals:
    samples: int
    again: bool
    is_out_of_step: bool  # Some workers' extra round has coincided with the others' next step.
    used: NDArray[np.float32]  # By parameter: above 0 if some worker had a gradient.
    wants_sync: bool  # This worker has not taken the leader's steps, or has buffers that no round can carry.
    push_order: list[int] | None  # All workers get the same, so even the leader must take it from here.


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _floats_for(size_bytes: int) -> int:
    return (size_bytes + _CHECKSUM_BYTES + 1) // 2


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
    """The host writes all but the buffers, which come last."""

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
        self._order_format = struct.Struct(f"<{len(replica.trained)}I")
        self._buffers = CarriedBuffers(replica, local(next(iter(replica.trained.values()))))
        self._has_uncarried_change = False
        self._own_change: torch.Tensor | None = None  # A flag on the device: of a buffer, between a round and a pass.
        self._warns_of_change = False
        self._has_seen_change = False  # Some worker has, and a round has said so.
        self._shares_early = False  # The last round has.
        self._order_start = _FIRST_USED + len(replica.trained)
        self._settings_start = self._order_start + _floats_for(self._order_format.size)
        self._buffers_start = self._settings_start + _floats_for(self._settings_format.size + _LAYOUT.size)
        self._floats = np.zeros(self._buffers_start, np.float32)
        self._tensor = torch.from_numpy(self._floats)

    def __len__(self) -> int:
        return self._buffers_start + self._buffers.floats

    def pack_settings(self) -> bytes:
        values: list[float] = []
        for number, key, width in self._settings:
            value = self._groups[number][key]
            values.extend(value if width else [value])
        return self._settings_format.pack(self._replica.lineage, *values)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self._replica.optimizer.param_groups if self._replica.optimizer else []

    def pass_needs_buffers(self, is_starting: bool) -> bool:
        """Whether the leader's must come before it, in a round of their own. A training pass reads no statistics.

        Most buffers are constants, which need none. Once one has changed on any worker, all make that round each time.
        No worker may begin that alone, since the others could wait for it in a collective before their next round.
        """
        if self._buffers.are_all_statistics:
            return False
        self._warns_of_change = not is_starting
        if not self._has_seen_change and (change := self._buffers.have_changed()) is not None:
            self._own_change = change if self._own_change is None else change | self._own_change
        return self._shares_early or is_starting

    def take_buffers_as_shared(self) -> None:
        """After a sync."""
        self._has_uncarried_change = False
        self._buffers.take_as_shared()

    def write(self, to: torch.Tensor, clock: int, own: Contribution, leads: bool) -> None:
        floats = self._floats
        floats[:_FIRST_USED] = own.samples, own.again, own.is_first, own.is_extra, self._has_seen_change
        floats[_FIRST_USED : self._order_start] = 1
        for at in own.unused:
            floats[_FIRST_USED + at] = 0
        floats[self._order_start :] = 0
        self._has_uncarried_change = (self._buffers.before_round() or self._has_uncarried_change) and leads
        if leads:
            _encode(self.pack_settings() + _LAYOUT.pack(self._buffers.layout), clock, floats[self._settings_start :])
        if leads and own.push_order is not None:
            _encode(self._order_format.pack(*own.push_order), clock, floats[self._order_start : self._settings_start])
        upload(to[: self._buffers_start], self._tensor)
        if self._own_change is not None and not self._has_seen_change:
            to[_HAS_SEEN_CHANGE].copy_(self._own_change)
        if self._buffers.floats:
            self._buffers.write(to[self._buffers_start :], leads)

    def read(self, mean: NDArray[np.float32], clock: int, workers: int, leads: bool) -> Totals:
        """Takes over the leader's buffers and settings, if it took part."""
        total = mean * np.float32(workers)
        wants_sync = self._has_uncarried_change if leads else self._follow_leader(total, clock)
        samples, again, first, extra, early = total[:_FIRST_USED].tolist()
        if early > 0 and not self._has_seen_change and self._warns_of_change and self._own_change:
            log.warning("a buffer has changed between passes; each rank has its own in this pass, and then rank 0's")
        self._has_uncarried_change &= again > 0  # The round that counts must tell of it too.
        self._has_seen_change |= early > 0
        self._shares_early = early > 0
        used = total[_FIRST_USED : self._order_start]
        order = _decode(total[self._order_start : self._settings_start], clock)
        push_order = None if order is None else list(self._order_format.unpack(order))
        return Totals(round(samples), again > 0, first > 0 and extra > 0, used, wants_sync, push_order)

    def _follow_leader(self, total: NDArray[np.float32], clock: int) -> bool:
        """Returns whether that needs a sync."""
        data = _decode(total[self._settings_start : self._buffers_start], clock)
        if data is None or (buffers := self._buffers.decode(total[self._buffers_start :])) is None:
            return False
        lineage, *values = self._settings_format.unpack_from(data)
        self._take_settings(values)
        has_same_sizes = _LAYOUT.unpack_from(data, self._settings_format.size) == (self._buffers.layout,)
        self._buffers.take(buffers) if has_same_sizes else self._buffers.take_as_shared()
        return bool(lineage != self._replica.lineage or not has_same_sizes)

    def _take_settings(self, values: Iterable[float]) -> None:
        rest = iter(values)
        for number, key, width in self._settings:
            group = self._groups[number]
            value: Any = tuple(next(rest) for _ in range(width)) if width else next(rest)
            if group[key] != value:
                group[key] = value
