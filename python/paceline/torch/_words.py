"""Bytes as floats of 16 bits each, which pass through a table's mean unharmed."""

import zlib

import numpy as np
from numpy.typing import NDArray

_SEAL_BYTES = 4


def floats_for(size: int) -> int:
    return (size + _SEAL_BYTES + 1) // 2


def write_sealed(data: bytes, seed: int, floats: NDArray[np.float32]) -> None:
    """Fills `floats` with the bytes, zeros and a checksum."""
    padded = data.ljust(2 * len(floats) - _SEAL_BYTES, b"\0")
    floats[:] = np.frombuffer(padded + zlib.crc32(padded, _salt(seed)).to_bytes(_SEAL_BYTES, "little"), "<u2")


def read_sealed(floats: NDArray[np.float32], seed: int) -> bytes | None:
    """None if they are not whole, or were sealed with another seed."""
    with np.errstate(invalid="ignore"):
        data = np.rint(floats).astype("<u2").tobytes()
    padded, seal = data[:-_SEAL_BYTES], int.from_bytes(data[-_SEAL_BYTES:], "little")
    return padded if zlib.crc32(padded, _salt(seed)) == seal else None


def _salt(seed: int) -> int:
    return seed % 0xFFFFFFFF  # From all ones, the checksum of zeros would not depend on their number.
