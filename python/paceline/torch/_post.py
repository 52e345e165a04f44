"""Sends state of any size and type from one worker to those that need it, just after a cut."""

import io
import struct
from typing import Any

import numpy as np
import torch

from paceline import _core
from paceline._plans import Mean, Plan
from paceline.torch._files import load_safely
from paceline.torch._words import floats_for, read_sealed, write_sealed

_PIECE_BYTES = 1 << 19
_HEADER = struct.Struct("<Q")  # The size of the whole.


class Post:
    """Only the sender has samples in a round, so the mean is its push. The unconcerned go on to the next cut."""

    def __init__(self, worker: _core.Worker) -> None:
        size = floats_for(_HEADER.size + _PIECE_BYTES)
        self._table = worker.dense("post", [("piece", [size], None, 0, False)], Plan(Mean()), None)
        self._outgoing = np.asarray(self._table.gradient(0))
        self._incoming = np.asarray(self._table.weights(0))

    def send(self, state: dict[str, Any]) -> None:
        file = io.BytesIO()
        torch.save(state, file)
        whole = file.getbuffer()
        for start in range(0, len(whole), _PIECE_BYTES):
            piece = _HEADER.pack(len(whole)) + whole[start : start + _PIECE_BYTES]
            write_sealed(piece, self._table.clock, self._outgoing)
            if self._table.push(1).incomplete:
                return

    def receive(self) -> dict[str, Any] | None:
        """None if a process was lost meanwhile."""
        file = io.BytesIO()
        size = 1
        while file.tell() < size:
            clock = self._table.clock
            self._table.push_pull(0)
            piece = read_sealed(self._incoming, clock)
            if piece is None:
                return None
            (size,) = _HEADER.unpack_from(piece)
            file.write(piece[_HEADER.size : _HEADER.size + min(_PIECE_BYTES, size - file.tell())])
        file.seek(0)
        return load_safely(file)
