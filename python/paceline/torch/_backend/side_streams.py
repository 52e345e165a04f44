"""The streams on which a call's tensors leave a GPU and come back, beside the script's own work."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from paceline.torch._transfers import Download


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """The stream's context alone would end by making a context on GPU 0, in a thread that has used no GPU."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _is_dense(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Any other is converted on the GPU. PyTorch might do that on the host, and wait for it or come too early."""
    return bool(tensor.dtype == dtype and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()))


class SideStreams:
    """One GPU's. There are two, so that no result waits behind a download that waits for the script's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._outward, self.inward = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def download(self, tensor: torch.Tensor, dtype: torch.dtype) -> Download:
        """As the current stream leaves it. The caller keeps `tensor` until the download is done."""
        self._outward.wait_stream(torch.cuda.current_stream(self._device))
        with on_stream(self._outward):
            is_dense = _is_dense(tensor, dtype)
            return Download(tensor if is_dense else tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor))

    def upload(self, to: torch.Tensor, pinned: torch.Tensor, called: torch.cuda.Event) -> None:
        """Work that was given before the call may still use what `to` holds."""
        self.inward.wait_event(called)
        with on_stream(self.inward):
            if _is_dense(to, pinned.dtype):
                to.copy_(pinned, non_blocking=True)
            else:
                to.copy_(to.new_empty(to.shape, dtype=pinned.dtype).copy_(pinned, non_blocking=True))
        to.record_stream(self.inward)


_by_device: dict[torch.device, SideStreams] = {}


def side_streams(device: torch.device) -> SideStreams:
    return _by_device.get(device) or _by_device.setdefault(device, SideStreams(device))


def follow_uploads() -> None:
    """Has the current streams wait for all results so far, since a script may wait only for its last call."""
    for device, streams in list(_by_device.items()):
        torch.cuda.current_stream(device).wait_stream(streams.inward)


@contextlib.contextmanager
def after_uploads(devices: Iterable[torch.device]) -> Iterator[None]:
    """A future that is completed within it has its users' streams wait for the results, and holds up no other."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(on_stream(side_streams(device).inward))
        yield
