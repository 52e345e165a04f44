from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from paceline import _core
from paceline._arrays import Array
from paceline._errors import InputError
from paceline._launchers import rank_and_size
from paceline.torch._job import Job

_MAX_CLUSTERS = 4096
_CLUSTERS_WITHOUT_LABELS = 20
_DRAWN_AT_ONCE = 256  # The losses count from the next draw on.


def _as_numpy(name: str, array: Array) -> NDArray[np.generic]:
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.dtype == torch.bfloat16 else array).detach().cpu()
    if isinstance(array, torch.utils.data.Dataset):
        raise InputError(f"{name} must be an array, not a data set; give its targets, as in Sampler(data.targets)")
    try:
        values = np.asarray(array)
        if values.dtype == object and values.size and isinstance(values.flat[0], np.ndarray):  # Arrow's lists.
            values = np.stack(list(values))
    except ValueError as error:
        raise InputError(f"the rows of {name} differ in length, or one is missing") from error
    if values.ndim == 0 or values.size == 0:
        raise InputError(f"{name} must be an array with a row for each sample")
    return values


def _classes(labels: Array) -> NDArray[np.uint32]:
    values = _as_numpy("labels", labels)
    if values.size != len(values):
        raise InputError(f"labels has the shape {values.shape}, but a sample has one; take argmax() of one-hot rows")
    values = values.ravel()
    if values.dtype.kind in "fO" and (missing := np.flatnonzero((values != values) | (values == np.array(None)))).size:
        raise InputError(f"the label of sample {missing[0]} is missing or NaN")
    try:
        return np.searchsorted(np.unique(values), values).astype(np.uint32)
    except TypeError as error:
        raise InputError("labels mixes texts and numbers") from error


def _inputs(features: Array) -> NDArray[np.uint8] | NDArray[np.float32]:
    """As samples, pixels and channels. Only the columns of a table are each normalised by themselves."""
    values = _as_numpy("features", features)
    if values.dtype.kind not in "fiub":
        raise InputError(f"features holds {values.dtype}, but must hold numbers")
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values, np.uint8).reshape(len(values), -1, 1)
    floats = np.ascontiguousarray(values, np.float32).reshape(len(values), -1)
    if (bad := np.flatnonzero(~np.isfinite(floats.sum(axis=1, dtype=np.float64)))).size:
        raise InputError(f"the features of sample {bad[0]} are missing or not finite")
    return floats[:, None, :] if values.ndim <= 2 else floats[:, :, None]


def _require_one_of(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


class Sampler(torch.utils.data.Sampler[int]):
    """Stands in for DistributedSampler, and gives each worker and each batch a fair picture of the data.

    `labels` and `features` are NumPy, PyTorch or Arrow arrays with a row for each sample. Strata that were computed
    elsewhere go in as `labels`. `sharding`, `batches` and `clusters` are as in docs/reference/sharding.md. A worker
    keeps its part from epoch to epoch, and all parts are padded or, with `drop_last`, cut to one length. With `job`,
    each epoch is sharded over the workers that the job has then.
    """

    def __init__(
        self,
        labels: Array | None = None,
        features: Array | None = None,
        *,
        sharding: str | None = None,
        batches: str = "shuffled",
        clusters: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        job: Job | None = None,
    ) -> None:
        if labels is None and features is None:
            raise InputError("a Sampler needs labels or features")
        sharding = sharding or ("stratified" if labels is not None else "distribution-aware")
        _require_one_of("sharding", sharding, _core.shardings)
        _require_one_of("batches", batches, _core.batchings)
        if features is None and (_core.reads_values(sharding) or batches == "representative"):
            raise InputError(f"{sharding if _core.reads_values(sharding) else batches} needs features")
        if labels is None and sharding == "stratified":
            raise InputError("stratified needs labels")
        if clusters is not None and not 1 <= clusters <= _MAX_CLUSTERS:
            raise InputError(f"clusters must be from 1 to {_MAX_CLUSTERS}, not {clusters}")
        inputs = None if features is None else _inputs(features)
        classes = _classes(labels) if labels is not None else np.zeros(0 if inputs is None else len(inputs), np.uint32)
        if inputs is not None and len(inputs) != len(classes):
            raise InputError(f"there are {len(classes)} labels, but features has {len(inputs)} rows")
        clusters = clusters or (_CLUSTERS_WITHOUT_LABELS if labels is None else 0)
        self._dealer = _core.Dealer(classes, inputs, sharding, clusters, seed % 2**64)
        self._batches, self._drop_last, self._job = batches, drop_last, job
        found = rank_and_size() if job is None and (rank is None or num_replicas is None) else (0, 1)
        self.rank = found[0] if rank is None else rank
        self.num_replicas = found[1] if num_replicas is None else num_replicas
        self.epoch = 0
        self._sizes: list[int] = []
        self._learning: dict[tuple[int, int], _core.Draws] = {}  # A loss-aware one lasts as long as its part.
        self._unweighed: deque[tuple[int, float]] = deque()
        self._deal()

    def set_epoch(self, epoch: int) -> None:
        """Each epoch has its own order."""
        if epoch < 0:
            raise InputError(f"the epoch is {epoch}, but must not be negative")
        self.epoch = epoch

    def weigh(self, losses: torch.Tensor) -> torch.Tensor:
        """Takes each batch's losses, by sample, and returns a mean that is unbiased. Loss-aware batches need it."""
        if losses.ndim != 1:
            raise InputError('weigh() takes a loss for each sample; compute them with reduction="none"')
        if self._batches != "loss-aware":
            return losses.mean()
        if not 0 < len(losses) <= len(self._unweighed):
            raise InputError(f"weigh() got {len(losses)} losses, but {len(self._unweighed)} samples wait for theirs")
        samples, weights = zip(*(self._unweighed.popleft() for _ in range(len(losses))), strict=True)
        for draws in self._learning.values():
            draws.note(samples, losses.tolist())
        return (losses * losses.new_tensor(weights)).mean()

    def __len__(self) -> int:
        self._deal()
        return min(self._sizes) if self._drop_last else max(self._sizes)

    def __iter__(self) -> Iterator[int]:
        count, share = len(self), (self.rank, self.num_replicas)
        drawn = self.epoch * self._sizes[self.rank]
        draws = self._learning.get(share) or self._dealer.draws(self._batches, self.rank, drawn)
        if self._batches == "loss-aware":
            self._learning = {share: draws}
        self._unweighed.clear()
        for first in range(0, count, _DRAWN_AT_ONCE):
            samples, weights = draws.next(min(_DRAWN_AT_ONCE, count - first))
            self._unweighed.extend(zip(samples, weights, strict=False))
            yield from samples

    def _deal(self) -> None:
        if self._job is not None:
            self.rank, self.num_replicas = self._job.place, self._job.workers
        if not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank is {self.rank}, but must be from 0 to below num_replicas, {self.num_replicas}")
        if len(self._sizes) != self.num_replicas:
            self._sizes = self._dealer.deal(self.num_replicas)
