"""The table of a model's trained parameters, and its memory as tensors."""

import threading
import time
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from paceline import _core
from paceline._errors import InputError
from paceline.torch._method import Method
from paceline.torch._replica import Replica, dense_strides
from paceline.torch._samples import Samples
from paceline.torch._sharded import LocalParts

TABLE = "model"
HEADER = "(notes)"  # The round header's tensor.
_HALVES = {torch.bfloat16: _core.Halves.BF16, torch.float16: _core.Halves.FP16}


def _table_type(parameter: torch.Tensor, method: Method) -> torch.dtype:
    """Gradients travel in their own type. Changes of the weights, which a switch leads to, and codecs need float32."""
    only_averages = method.averages_first and not method.is_inexact
    has_own_type = getattr(parameter, "grad_dtype", parameter.dtype) == parameter.dtype
    return parameter.dtype if only_averages and has_own_type else torch.float32


def _floats_in(count: int, dtype: torch.dtype) -> int:
    return (count + 1) // 2 if dtype in _HALVES else count


def flat_copy(tensor: torch.Tensor, strides: Sequence[int]) -> NDArray[np.float32]:
    """On the host, and in the order that a table keeps it in."""
    flat = torch.empty(tensor.numel(), dtype=torch.float32, device="cpu")
    flat.as_strided(tensor.shape, strides).copy_(tensor.detach())
    values: NDArray[np.float32] = flat.numpy()
    return values


class Stats:
    """What a worker counts of its own exchanges, for job.stats()."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self.wait_seconds = 0.0
        self.own_samples = 0
        self._exchanges = 0
        self._bytes_pushed = 0
        self._chunks_refused = 0
        self._staleness = 0
        self._staleness_sum = 0
        self._max_staleness = 0

    def add(self, result: _core.StepResult) -> None:
        self._exchanges += 1
        self._bytes_pushed += result.bytes_pushed
        self._chunks_refused += result.chunks_refused
        self._staleness = result.staleness
        self._staleness_sum += self._staleness
        self._max_staleness = max(self._max_staleness, self._staleness)

    def numbers(self) -> dict[str, float]:
        seconds = time.monotonic() - self._began
        return {
            "seconds": seconds,
            "own_samples_per_second": self.own_samples / seconds,
            "wait_seconds": self.wait_seconds,
            "wait_fraction": self.wait_seconds / seconds,
            "staleness": self._staleness,
            "mean_staleness": self._staleness_sum / max(self._exchanges, 1),
            "max_staleness": self._max_staleness,
            "bytes_pushed": self._bytes_pushed,
            "chunks_refused": self._chunks_refused,
        }


class Waiting:
    """Entered for whatever may wait for other workers. It keeps the watchdog's thread and the script's apart."""

    def __init__(self, stats: Stats) -> None:
        self.lock = threading.RLock()
        self.since: float | None = None
        self._stats = stats
        self._depth = 0

    def __enter__(self) -> None:
        self.lock.acquire()
        self._depth += 1
        if self._depth == 1:
            self.since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0 and self.since is not None:
            self._stats.wait_seconds += time.monotonic() - self.since
            self.since = None
        self.lock.release()


class Shared:
    """Tensors are numbered in `order`, that of rank 0's model, and by default the last leaves first.

    The header follows them.
    """

    def __init__(self, worker: _core.Worker, replica: Replica, order: Sequence[str], header_floats: int) -> None:
        self.names = list(order)
        self.places = {name: at for at, name in enumerate(order)}
        self.parameters = [replica.trained[name] for name in order]
        # This rank's parts of those.
        self.weights = LocalParts(self.parameters) if replica.sharding.is_sharded else self.parameters
        self.home = replica.home
        self.samples = Samples()
        self.stats = Stats()
        self.waiting = Waiting(self.stats)
        gives_values = worker.rank == 0 and not replica.method.averages_first
        self._types = [
            _table_type(whole, replica.method) if part.numel() > 0 else torch.float32
            for whole, part in zip(self.parameters, self.weights, strict=True)
        ]
        declarations = []
        for depth, (name, parameter) in enumerate(zip(order, self.weights, strict=True)):
            values = flat_copy(parameter, dense_strides(parameter)) if gives_values else None
            is_norm = name in replica.embeddings.norm_names  # Known only when backward() ends.
            halves = _HALVES.get(dtype := self._types[depth], _core.Halves.NONE)
            shape = (_floats_in(parameter.numel(), dtype),) if dtype in _HALVES else tuple(parameter.shape)
            is_row_major = dtype in _HALVES or torch.empty_like(parameter, device="meta").is_contiguous()
            strides = () if is_row_major else dense_strides(parameter)
            declarations.append((name, shape, values, -1 if is_norm else depth, is_norm, halves, False, strides))
        declarations.append((HEADER, (header_floats,), None, -1, True, _core.Halves.NONE, True, ()))
        try:
            self.table = worker.dense(TABLE, declarations, replica.method.first_plan, self.home.gpu)
        except InputError as error:
            if HEADER not in str(error):
                raise
            raise InputError(
                "the running job has another optimizer, other buffers or another consistency or compression"
            ) from None
        self.outgoing = [self._shaped(self.table.gradient(at), at) for at in range(len(order))]
        self.incoming = [self._shaped(self.table.weights(at), at) for at in range(len(order))]
        self.outgoing_header = self.home.view(self.table.gradient(len(order)), [header_floats])
        self.incoming_header: NDArray[np.float32] = np.asarray(self.table.weights_on_host(len(order)))

    def _shaped(self, memory: object, at: int) -> torch.Tensor:
        parameter, dtype = self.weights[at], self._types[at]
        flat: torch.Tensor = self.home.view(memory, [_floats_in(parameter.numel(), dtype)])
        flat = flat.view(dtype) if dtype in _HALVES else flat
        return flat.as_strided(parameter.shape, dense_strides(parameter))

    def renew_incoming(self, at: int) -> torch.Tensor:
        self.incoming[at] = self._shaped(self.table.weights(at), at)
        return self.incoming[at]

    def begin(self, samples: int, fragment: int | None = None) -> None:
        with self.waiting.lock:
            self.table.begin(samples, fragment)

    def ready(self, at: int) -> None:
        self.home.catch_up()
        self.table.ready(at)

    def unused(self, places: Iterable[int]) -> None:
        """The answer overwrites these too, which the current stream may yet read."""
        self.home.catch_up()
        for at in places:
            self.table.unused(at)

    def finish(self) -> _core.StepResult:
        self.home.catch_up()
        with self.waiting:
            result = self.table.finish()
        self.stats.add(result)
        return result

    def wait_for_gpu(self) -> None:
        if self.home.stream is not None:
            self.home.catch_up()
            self.home.stream.synchronize()

    def take_samples(self) -> int:
        count = self.samples.count
        self.samples.clear()
        self.stats.own_samples += count
        return count
