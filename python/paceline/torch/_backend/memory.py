"""The host memory that stands for a call's tensors."""

import contextlib
import itertools
from collections.abc import Callable, Iterable

import torch

from paceline._errors import InputError

Region = tuple[int, int]  # An address and a size in bytes.
NOTHING: Region = (0, 0)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A subclass that wraps other tensors has no memory of its own."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()
    if tensor.layout != torch.strided:
        raise InputError("only all_reduce takes a sparse tensor")
    if tensor.numel() > 0 and (hasattr(tensor, "__tensor_flatten__") or tensor.data_ptr() == 0):
        raise InputError(f"this {type(tensor).__name__} has no memory of its own; for a DTensor, pass its to_local()")
    return tensor


class Memory:
    """A contiguous tensor on the CPU is used as it is. Any other has a copy, which finish() writes back."""

    __slots__ = ("_finishing", "_kept")

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []
        self._finishing: list[Callable[[], object]] = []

    def of(self, tensor: torch.Tensor, reads: bool = True, writes: bool = False) -> Region:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
        if not (is_plain and tensor.data_ptr()):
            tensor = _plain(tensor)
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            tensor = self.copy_of(tensor, tensor.dtype, reads, writes)
        self._kept.append(tensor)
        return tensor.data_ptr(), tensor.nbytes

    def copy_of(self, tensor: torch.Tensor, dtype: torch.dtype, reads: bool, writes: bool) -> torch.Tensor:
        original = _plain(tensor).data
        copy = torch.empty(original.shape, dtype=dtype, device="cpu")
        if reads:
            copy.copy_(original)
        if writes:
            self.on_finish(lambda: original.copy_(copy), original)
        return copy

    def on_finish(self, step: Callable[[], object], target: torch.Tensor) -> None:
        """On a GPU it runs on the stream of the call, whichever thread finishes that."""
        stream = torch.cuda.current_stream(target.device) if target.is_cuda else None

        def run() -> None:
            on_stream = torch.cuda.stream(stream) if stream else contextlib.nullcontext()
            with on_stream, torch.inference_mode(target.is_inference()), torch.no_grad():
                step()

        self._finishing.append(run)

    @property
    def has_copies(self) -> bool:
        """That are still to be written back."""
        return bool(self._finishing)

    def finish(self) -> None:
        while self._finishing:
            self._finishing.pop()()


def split(region: Region, sizes: Iterable[int]) -> list[Region]:
    sizes = list(sizes)
    return list(zip(itertools.accumulate(sizes, initial=region[0]), sizes, strict=False))


def split_evenly(region: Region, parts: int) -> list[Region]:
    address, size = region[0], region[1] // parts
    return [(address + size * part, size) for part in range(parts)]
