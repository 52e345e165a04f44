"""The buffers that ride in a round's header. They are coded and compared on their device, so the host never waits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules.batchnorm import _NormBase

from paceline.torch._buffers import Slot, flat_bytes, overwrite
from paceline.torch._replica import Replica
from paceline.torch._transfers import upload

_MOST_CACHE_BYTES = 1 << 12  # A larger buffer that is not persistent is nearly always a constant.
# With 16 bits each, floats pass through a mean unharmed. With this added, none is 0, which is what a chunk holds that
# the leader had no part in. One that was divided by fewer workers has larger numbers, and so another sum.
_WORD_OFFSET = 2**15 + 1
_SUM_WORDS = 4


class CarriedBuffers:
    def __init__(self, replica: Replica, like: torch.Tensor) -> None:
        """They are gathered on the device of `like`."""
        self._replica, self._no_bytes = replica, like.detach().new_empty(0, dtype=torch.uint8)
        broadcasts = replica.method.broadcast_buffers
        # A cache's size may differ between workers, so caches share a fixed number of bytes.
        slots = replica.buffers.slots() if broadcasts else []
        self._room_bytes = sum(slot.tensor.nbytes for slot in slots if slot.is_persistent and slot.tensor is not None)
        self._room_bytes += _MOST_CACHE_BYTES if any(not slot.is_persistent for slot in slots) else 0
        self._words = (self._room_bytes + 1) // 2
        self.floats = self._words + _SUM_WORDS if self._words else 0  # Of the header.
        self._take_slots(slots)
        self._owners = [part._buffers for part in replica.module.modules()] if broadcasts else []
        self._slot_count = sum(map(len, self._owners))
        self._carried: list[torch.Tensor] = []
        self.layout = 0  # A hash of their sizes.
        self._rest = self._sort()
        self._shared_bytes = self._gather()  # What they held after the last round.
        self._shared_layout = self.layout

    def _take_slots(self, slots: list[Slot]) -> None:
        self._slots = sorted(slots, key=lambda slot: not slot.is_persistent)
        self.are_all_statistics = all(isinstance(slot.owner, _NormBase) for slot in slots)

    def _sort(self) -> list[tuple[int, int]]:
        """Finds those that fit into a round, and returns the identities and versions of the rest."""
        if (count := sum(map(len, self._owners))) != self._slot_count:
            self._slot_count = count
            self._take_slots(self._replica.buffers.slots())
        self._carried, sizes, rest, free_bytes = [], [], [], self._room_bytes
        for slot in self._slots:
            buffer = slot.tensor
            size = -1 if buffer is None or buffer.nbytes > free_bytes else buffer.nbytes
            sizes.append(size)
            if buffer is not None and size >= 0:
                self._carried.append(buffer)
                free_bytes -= size
            elif buffer is not None:
                rest.append((id(buffer), 0 if buffer.is_inference() else buffer._version))
        self.layout = hash(tuple(sizes))
        return rest

    def _on_device(self, part: torch.Tensor) -> torch.Tensor:
        return part if part.device == self._no_bytes.device else upload(self._no_bytes.new_empty(len(part)), part)

    def _gather(self) -> torch.Tensor:
        """Their bytes, and zeros to fill the room."""
        if not self._words:
            return self._no_bytes
        parts = [self._on_device(part) for part in flat_bytes(self._carried)]
        return torch.cat([*parts, self._no_bytes.new_zeros(2 * self._words - sum(map(len, parts)))])

    def have_changed(self) -> torch.Tensor | None:
        """Since the last round, as a flag on the device; or None for no. Statistics do not count."""
        self._sort()
        if self.layout != self._shared_layout:  # A cache has grown, which concerns only this worker.
            return None
        statistics = {id(slot.tensor) for slot in self._slots if isinstance(slot.owner, _NormBase)}
        now, before, start = list[torch.Tensor](), list[torch.Tensor](), 0
        for buffer in self._carried:
            if id(buffer) not in statistics and buffer.nbytes > 0:
                now.extend(map(self._on_device, flat_bytes([buffer])))
                before.append(self._shared_bytes[start : start + buffer.nbytes])
            start += buffer.nbytes
        return (torch.cat(now) != torch.cat(before)).any() if now else None

    def take_as_shared(self) -> None:
        self._sort()
        self._shared_bytes, self._shared_layout = self._gather(), self.layout

    def before_round(self) -> bool:
        """Returns whether a buffer has changed that no round can carry."""
        before, self._rest = self._rest, self._sort()
        self._shared_layout = self.layout
        return self._rest != before

    def write(self, to: torch.Tensor, leads: bool) -> None:
        if not leads:
            to.zero_()
            return
        self._shared_bytes = self._gather()
        words = self._shared_bytes.view(torch.int16)
        to[: self._words].copy_(words)
        to[self._words :].copy_(words.sum().reshape(1).view(torch.int16))
        to.add_(_WORD_OFFSET)

    def decode(self, total: NDArray[np.float32]) -> NDArray[np.uint8] | None:
        """The leader's bytes, or None if they are not whole."""
        if not self.floats:
            return np.empty(0, np.uint8)
        numbers = np.rint(total) - _WORD_OFFSET
        if not (numbers.min() >= -(2**15) and numbers.max() < 2**15):
            return None
        words, their_sum = np.split(numbers.astype(np.int16), [self._words])
        return words.view(np.uint8) if words.sum(dtype=np.int64) == their_sum.view(np.int64)[0] else None

    def take(self, data: NDArray[np.uint8]) -> None:
        """The leader's, which have the same layout."""
        if not self._words:
            return
        on_host = torch.from_numpy(data)
        self._shared_bytes, start = self._on_device(on_host), 0
        for buffer in self._carried:
            raw = on_host if buffer.is_cpu else self._shared_bytes
            part, start = raw[start : start + buffer.nbytes], start + buffer.nbytes
            if buffer.numel() > 0:
                aligned = part if part.storage_offset() % buffer.element_size() == 0 else part.clone()
                overwrite(buffer, aligned.view(buffer.dtype).view(buffer.shape))
