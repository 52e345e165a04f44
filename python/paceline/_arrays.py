"""NumPy's and PyTorch's arrays as a table's tensors, and a table's memory as theirs."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline._errors import InputError

Array = Any  # numpy.ndarray or torch.Tensor, which need not be installed.


def is_tensor(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def host_floats(name: str, array: Array) -> NDArray[np.float32]:
    """In its shape, and without a copy if it is float32 on the host."""
    if is_tensor(array):
        if array.is_complex() or array.layout != sys.modules["torch"].strided:
            raise InputError(f"tensor '{name}' is complex or sparse, but a table holds dense float32")
        array = array.detach().float().cpu()
    values = np.from_dlpack(array) if is_tensor(array) else np.asarray(array)
    if values.dtype.kind not in "fiub":
        raise InputError(f"tensor '{name}' holds {values.dtype}, but a table holds float32")
    return np.asarray(values, np.float32, order="C")


@dataclass(frozen=True)
class Home:
    """Where a table lies, and whose arrays its views are."""

    in_torch: bool = False
    stream: Any = None  # On a GPU: the one whose work the table waits for.

    @staticmethod
    def of(named_arrays: Iterable[tuple[str, Array]]) -> "Home":
        devices = {array.device: name for name, array in named_arrays if is_tensor(array)}
        if len(devices) > 1:
            places = " and ".join(f"'{name}' on {device}" for device, name in devices.items())
            raise InputError(f"one device is supported for each worker, but there are {places}")
        for device, name in devices.items():
            if device.type == "cuda":
                return Home(True, sys.modules["torch"].cuda.current_stream(device))
            if device.type != "cpu":
                raise InputError(f"'{name}' is on the device {device}, but only cpu and cuda are supported")
        return Home(bool(devices))

    @property
    def gpu(self) -> tuple[int, int] | None:
        return None if self.stream is None else (self.stream.device.index, self.stream.cuda_stream)

    def view(self, memory: object, shape: Sequence[int]) -> Array:
        flat = sys.modules["torch"].from_dlpack(memory) if self.in_torch else np.asarray(memory)
        return flat.reshape(tuple(shape))

    def catch_up(self) -> None:
        """Has the table wait for the current stream's work too."""
        if self.stream is not None:
            current = sys.modules["torch"].cuda.current_stream(self.stream.device)
            if current != self.stream:
                self.stream.wait_stream(current)


def assign(name: str, target: Array, source: Array) -> None:
    if tuple(np.shape(source)) != tuple(target.shape):
        raise InputError(f"tensor '{name}' has shape {tuple(target.shape)}, not {tuple(np.shape(source))}")
    if not is_tensor(target):
        target[...] = host_floats(name, source)
    elif is_tensor(source):
        target.detach().copy_(source.detach())
    else:
        target.detach().copy_(sys.modules["torch"].tensor(host_floats(name, source)))
