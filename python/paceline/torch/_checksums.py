"""Tells sets of weights apart without taking them off their device."""

import zlib
from collections.abc import Iterable

import torch

from paceline.torch._buffers import bytes_of

_ROW_LENGTH = 509  # Odd, or negating a whole row would leave its sum as it was.


def _digest(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The sums of its bits by row and by column. One sum of all would miss a new order, and steps that cancel."""
    bits = tensor.detach().reshape(-1).view(torch.int32 if tensor.element_size() == 4 else torch.int16)
    whole = len(bits) - len(bits) % _ROW_LENGTH
    if whole == 0:
        return [bits]
    rows = bits[:whole].view(-1, _ROW_LENGTH)
    return [rows.sum(0, dtype=bits.dtype), rows.sum(1, dtype=bits.dtype), bits[whole:]]


def checksum_of(weights: Iterable[torch.Tensor]) -> int:
    return zlib.crc32(bytes_of(part for tensor in weights for part in _digest(tensor)))
