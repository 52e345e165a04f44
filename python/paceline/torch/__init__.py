"""Trains a PyTorch model on Paceline. See docs/pytorch.md."""

from collections.abc import Callable, Mapping
from typing import TypeVar, Unpack

import torch

from paceline._errors import InputError
from paceline._options import Options
from paceline.torch._embedding import Embedding, EmbeddingBag
from paceline.torch._job import Job
from paceline.torch._method import Method
from paceline.torch._model import Model, first_dimension
from paceline.torch._replica import Replica, Stateful
from paceline.torch._sampler import Sampler

__all__ = ["Embedding", "EmbeddingBag", "Job", "Model", "Sampler", "prepare"]

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


def prepare(
    model: torch.nn.Module,
    optimizer: _Optimizer,
    consistency: str = "bsp",
    *,
    staleness: int = 3,
    local_steps: int | None = None,
    push_scale: float | None = None,
    correction: str = "auto",
    compression: str = "none",
    top_k_share: float = 0.01,
    switch_threshold: float = 0.05,
    switch_window: int = 5,
    switch_earliest: int = 0,
    switch_latest: int | None = None,
    state: Mapping[str, Stateful] | None = None,
    broadcast_buffers: bool = True,
    count_samples: Callable[..., int] = first_dimension,
    **options: Unpack[Options],
) -> tuple[Model, _Optimizer]:
    """Joins the other ranks, and returns the model in a wrapper and the same optimizer. All start from rank 0's.

    `consistency` is bsp, ssp, dssp, asp, switch, local-sgd or diloco. `state` names what else must be the same on all
    workers, such as a scheduler or a loss scaler: it is saved, resumed and given to a newcomer. `count_samples` gets
    the arguments of each training pass. `compression` is none, bf16, fp16 or top-k.
    """
    if isinstance(model, (Model, torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        raise InputError(f"the model is already wrapped in {type(model).__name__}; give prepare() the plain model")
    switch = (switch_threshold, switch_window, switch_earliest, switch_latest)
    method = Method(
        consistency,
        staleness,
        local_steps,
        push_scale,
        correction,
        broadcast_buffers,
        *switch,
        compression,
        top_k_share,
    )
    job = Job(Replica(model, optimizer, state or {}, method), options)
    return Model(model, job, count_samples), optimizer
