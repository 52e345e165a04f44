"""State of any size and type, from one worker to those that need it, just after a cut."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from paceline import _core
from paceline.torch._files import load_safely

_PIECE_BYTES = 1 << 19


def pieces_of(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Its bytes. They are views, if it is contiguous."""
    pieces: Sequence[torch.Tensor] = tensor.data.contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES)
    return pieces if tensor.numel() > 0 else ()


def send_state(worker: _core.Worker, ranks: set[int], state: dict[str, Any]) -> None:
    file = io.BytesIO()
    torch.save(state, file)
    worker.send(ranks, file.getbuffer())


def receive_state(worker: _core.Worker, rank: int) -> dict[str, Any] | None:
    """None if a process was lost meanwhile."""
    return None if (data := worker.receive(rank)) is None else load_safely(io.BytesIO(data))


def send_tensors(worker: _core.Worker, ranks: set[int], tensors: Iterable[torch.Tensor]) -> None:
    """To workers that have tensors of the same shapes. Neither side holds a copy."""
    for tensor in tensors:
        for piece in pieces_of(tensor):
            worker.send(ranks, memoryview(piece.cpu().numpy()))


def receive_tensors(worker: _core.Worker, rank: int, tensors: Iterable[torch.Tensor]) -> bool:
    """False if a process was lost meanwhile."""
    for tensor in tensors:
        whole = tensor.data.contiguous()
        for piece in pieces_of(whole):
            if (data := worker.receive(rank)) is None:
                return False
            piece.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        if not tensor.is_contiguous():
            tensor.data.copy_(whole)
    return True
