"""What rides with the gradients of a round: each worker's tally, and the leader's buffers and settings."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline._errors import InputError
from paceline.torch._replica import Replica, bytes_of
from paceline.torch._words import floats_for, read_sealed, write_sealed

_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
_SAMPLES, _AGAIN, _FIRST_USED = range(3)


@dataclass(frozen=True)
class Tally:
    samples: int
    again: bool  # Some worker's gradient grew after it had left.
    used: NDArray[np.float32]  # By parameter: above 0 if some worker had a gradient.
    has_drifted: bool  # This worker has not taken the steps that the leader has.


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


class Notes:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._settings = [
            (number, key, len(group[key]) if key == "betas" else 0)
            for number, group in enumerate(replica.optimizer.param_groups)
            for key in _SCHEDULED
            if key in group and all(map(_is_number, group[key] if key == "betas" else [group[key]]))
        ]
        self._header = struct.Struct(f"<I{sum(max(width, 1) for _, _, width in self._settings)}d")
        # Those that a checkpoint leaves out are constants and caches.
        saved = replica.module.state_dict().keys() if replica.method.broadcast_buffers else ()
        self._buffers = [
            (name, replica.module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer.nbytes)
            for name, buffer in replica.buffers().items()
            if name in saved
        ]
        self._first_word = _FIRST_USED + len(replica.trained)
        size = self._header.size + sum(size for *_, size in self._buffers)
        self._floats = np.zeros(self._first_word + floats_for(size), np.float32)
        self._tensor = torch.from_numpy(self._floats)

    def __len__(self) -> int:
        return len(self._floats)

    def header(self) -> bytes:
        groups = self._replica.optimizer.param_groups
        values: list[float] = []
        for number, key, width in self._settings:
            values.extend(groups[number][key] if width else [groups[number][key]])
        return self._header.pack(self._replica.lineage, *values)

    def _current_buffers(self) -> list[torch.Tensor]:
        buffers = [getattr(owner, attribute) for _, owner, attribute, _ in self._buffers]
        for buffer, (name, _, _, size) in zip(buffers, self._buffers, strict=True):
            if buffer is None or buffer.nbytes != size:
                raise InputError(f"buffer '{name}' has changed its size; set broadcast_buffers=False")
        return buffers

    def write(self, to: torch.Tensor, clock: int, samples: int, again: bool, unused: list[int], leads: bool) -> None:
        floats = self._floats
        floats[_SAMPLES], floats[_AGAIN] = samples, again
        floats[_FIRST_USED : self._first_word] = 1
        for at in unused:
            floats[_FIRST_USED + at] = 0
        buffers = self._current_buffers()
        if leads:
            write_sealed(self.header() + bytes_of(buffers), clock, floats[self._first_word :])
        else:
            floats[self._first_word :] = 0
        to.copy_(self._tensor)

    def read(self, mean: torch.Tensor, clock: int, workers: int, leads: bool) -> Tally:
        """Takes over the leader's buffers and settings, if it took part."""
        total = mean.cpu().numpy() * np.float32(workers)
        data = None if leads else read_sealed(total[self._first_word :], clock)
        has_drifted = False
        if data is not None:
            lineage, *values = self._header.unpack_from(data)
            has_drifted = lineage != self._replica.lineage
            self._take_settings(values)
            self._take_buffers(data[self._header.size :])
        return Tally(round(total[_SAMPLES]), total[_AGAIN] > 0, total[_FIRST_USED : self._first_word], has_drifted)

    def _take_settings(self, values: Iterable[float]) -> None:
        rest = iter(values)
        for number, key, width in self._settings:
            group = self._replica.optimizer.param_groups[number]
            value: Any = tuple(next(rest) for _ in range(width)) if width else next(rest)
            if group[key] != value:
                group[key] = value

    # Through .data, since a graph that awaits its own backward pass may have saved one.
    def _take_buffers(self, data: bytes) -> None:
        if not self._buffers:
            return
        buffers = self._current_buffers()
        raw = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(buffers[0].device)
        start = 0
        for buffer in buffers:
            part, start = raw[start : start + buffer.nbytes], start + buffer.nbytes
            if buffer.numel() > 0:
                aligned = part if part.storage_offset() % buffer.element_size() == 0 else part.clone()
                buffer.data.copy_(aligned.view(buffer.dtype).view(buffer.shape))
