"""A model's buffers, as far as its workers share them."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from paceline._errors import InputError


def flat_bytes(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each on its own device. Empty ones are left out."""
    return [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel() > 0]


def bytes_of(tensors: Iterable[torch.Tensor]) -> bytes:
    parts = flat_bytes(tensors)
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    return bytes(torch.cat(parts).cpu().numpy().data) if parts else b""


def overwrite(buffer: torch.Tensor, values: torch.Tensor) -> None:
    """Through .data, since a graph that awaits its backward pass may have saved it."""
    with torch.inference_mode(buffer.is_inference()):
        buffer.data.copy_(values)


class Slot(NamedTuple):
    """Where a buffer lies. A script may put another tensor there, or None."""

    name: str
    owner: torch.nn.Module
    attribute: str

    @property
    def tensor(self) -> torch.Tensor | None:
        return self.owner._buffers.get(self.attribute)

    @property
    def is_persistent(self) -> bool:
        return self.attribute not in self.owner._non_persistent_buffers_set


class Buffers:
    """One that is not persistent is a cache: it is shared only with `broadcasts`, and only at an equal shape."""

    def __init__(self, module: torch.nn.Module, ignored: Collection[str], broadcasts: bool) -> None:
        self._module, self._ignored, self._broadcasts = module, ignored, broadcasts

    def _all_slots(self) -> list[Slot]:
        return [
            Slot(f"{prefix}.{attribute}".removeprefix("."), owner, attribute)
            for prefix, owner in self._module.named_modules()
            for attribute in owner._buffers
        ]

    def slots(self) -> list[Slot]:
        every = self._all_slots()
        shared = (slot for slot in every if slot.name not in self._ignored and (self._broadcasts or slot.is_persistent))
        return sorted(shared, key=lambda slot: slot.name)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {slot.name: tensor for slot in self.slots() if (tensor := slot.tensor) is not None}

    def checksum(self) -> int:
        return zlib.crc32(bytes_of(self.tensors().values()))

    def require_fit(self, values: Mapping[str, torch.Tensor]) -> None:
        known = {slot.name for slot in self._all_slots()}
        if missing := sorted(values.keys() - known):
            raise InputError(f"it has the buffer '{missing[0]}', which this model lacks")

    def take(self, values: Mapping[str, torch.Tensor], device: torch.device) -> None:
        for slot in self.slots():
            ours, value = slot.tensor, values.get(slot.name)
            if value is None:
                continue
            if ours is not None and (ours.shape, ours.dtype) == (value.shape, value.dtype):
                overwrite(ours, value)
            elif slot.is_persistent:
                setattr(slot.owner, slot.attribute, value.to(device if ours is None else ours.device))
