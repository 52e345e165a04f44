"""Copies between the host and a GPU that the host does not wait for. They are given to the current stream."""

from collections.abc import Sequence

import torch


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """PyTorch caches such memory, and does not hand it out again while a copy uses it."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def upload(to: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` may change as soon as this returns. Either may lie on any device. Returns `to`."""
    if to.is_cuda and values.is_cpu:
        return to.copy_(pinned_empty(values.shape, values.dtype).copy_(values), non_blocking=True)
    return to.copy_(values)


class Download:
    """Of a contiguous tensor on a GPU. One on the host is taken as it is."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.copy, self._done = tensor, None
        if tensor.is_cuda:
            self.copy = pinned_empty(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
            self._done = torch.cuda.Event(blocking=True)
            self._done.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> torch.Tensor:
        if self._done is not None and not self._done.query():
            self._done.synchronize()
        return self.copy
