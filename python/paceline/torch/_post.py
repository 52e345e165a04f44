"""Sends state of any size and type from one worker to those that need it, just after a cut."""

import io
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from paceline import _core
from paceline._plans import Mean, Plan
from paceline.torch._files import load_safely
from paceline.torch._words import floats_for, read_sealed, write_sealed

_PIECE_BYTES = 1 << 19
_HEADER = struct.Struct("<Q")  # The size of the whole.


def pieces_of(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Its bytes. They are views, if it is contiguous."""
    pieces: Sequence[torch.Tensor] = tensor.data.contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES)
    return pieces if tensor.numel() > 0 else ()


class Post:
    """Only the sender has samples in a round, so the mean is its push. The unconcerned go on to the next cut."""

    def __init__(self, worker: _core.Worker) -> None:
        size = floats_for(_HEADER.size + _PIECE_BYTES)
        self._table = worker.dense("post", [("piece", [size], None, 0, False)], Plan(Mean()), None)
        self._outgoing = np.asarray(self._table.gradient(0))
        self._incoming = np.asarray(self._table.weights(0))

    def _send_piece(self, piece: bytes) -> bool:
        write_sealed(piece, self._table.clock, self._outgoing)
        return not self._table.push(1).incomplete

    def _receive_piece(self) -> bytes | None:
        clock = self._table.clock
        self._table.push_pull(0)
        return read_sealed(self._incoming, clock)

    def send(self, state: dict[str, Any]) -> None:
        file = io.BytesIO()
        torch.save(state, file)
        whole = file.getbuffer()
        for start in range(0, len(whole), _PIECE_BYTES):
            if not self._send_piece(_HEADER.pack(len(whole)) + whole[start : start + _PIECE_BYTES]):
                return

    def receive(self) -> dict[str, Any] | None:
        """None if a process was lost meanwhile."""
        file = io.BytesIO()
        size = 1
        while file.tell() < size:
            if (piece := self._receive_piece()) is None:
                return None
            (size,) = _HEADER.unpack_from(piece)
            file.write(piece[_HEADER.size : _HEADER.size + min(_PIECE_BYTES, size - file.tell())])
        file.seek(0)
        return load_safely(file)

    def send_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """To workers that have tensors of the same shapes. Neither side holds a copy."""
        for tensor in tensors:
            for piece in pieces_of(tensor):
                if not self._send_piece(piece.cpu().numpy().tobytes()):
                    return

    def receive_tensors(self, tensors: Iterable[torch.Tensor]) -> bool:
        """False if a process was lost meanwhile."""
        for tensor in tensors:
            whole = tensor.data.contiguous()
            for piece in pieces_of(whole):
                if (data := self._receive_piece()) is None:
                    return False
                piece.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8, count=len(piece)))
            if not tensor.is_contiguous():
                tensor.data.copy_(whole)
        return True
