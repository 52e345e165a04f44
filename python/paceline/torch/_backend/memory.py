"""The host memory that stands for a call's tensors."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable

import torch

from paceline._errors import InputError
from paceline.torch._backend.side_streams import on_stream, side_streams
from paceline.torch._transfers import pinned_empty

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


def _run(step: Callable[[], object], target: torch.Tensor) -> None:
    """It changes `target`, perhaps on another thread than the call's."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        step()


class Memory:
    """A contiguous tensor on the CPU is used as it is. Any other has a copy, which is whole once start() has returned,
    and which finish() writes back. Only start() waits for a GPU.
    """

    __slots__ = ("_finishing", "_kept", "_starting", "has_downloads")

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []
        self._starting: list[Callable[[], object]] = []
        self._finishing: list[Callable[[], object]] = []
        self.has_downloads = False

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
        if original.is_cuda:
            return self._pinned_copy_of(original, dtype, reads, writes)
        copy = torch.empty(original.shape, dtype=dtype, device="cpu")
        if reads:
            copy.copy_(original)
        if writes:
            self.on_finish(lambda: original.copy_(copy), original)
        return copy

    def _pinned_copy_of(self, original: torch.Tensor, dtype: torch.dtype, reads: bool, writes: bool) -> torch.Tensor:
        streams = side_streams(original.device)
        if reads:
            download = streams.download(original, dtype)
            self._kept.append(original)
            self._starting.append(download.wait)
            self.has_downloads = True
        copy = download.copy if reads else pinned_empty(original.shape, dtype)
        if writes:
            called = torch.cuda.current_stream(original.device).record_event()
            self._finishing.append(functools.partial(_run, lambda: streams.upload(original, copy, called), original))
        return copy

    def on_start(self, step: Callable[[], object], copy: torch.Tensor) -> None:
        self._starting.append(functools.partial(_run, step, copy))

    def start(self) -> None:
        for step in self._starting:
            step()

    def on_finish(self, step: Callable[[], object], target: torch.Tensor) -> None:
        """On a GPU it runs on the stream of the call, whichever thread finishes that."""
        stream = torch.cuda.current_stream(target.device) if target.is_cuda else None

        def run() -> None:
            with on_stream(stream) if stream else contextlib.nullcontext():
                _run(step, target)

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
