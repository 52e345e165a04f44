"""Trains a PyTorch model on Paceline. See docs/reference/pytorch.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

import torch

from paceline._errors import InputError
from paceline._options import Options
from paceline.torch import _backend
from paceline.torch._batches import Batches
from paceline.torch._copies import forget_copies_of
from paceline.torch._embedding import Embedding, EmbeddingBag
from paceline.torch._job import Job
from paceline.torch._method import Method
from paceline.torch._model import Model, first_dimension
from paceline.torch._replica import Replica, Stateful
from paceline.torch._sampler import Sampler
from paceline.torch._steps import open_jobs

__all__ = ["Batches", "Embedding", "EmbeddingBag", "Job", "Model", "Sampler", "prepare"]

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer | None)
_WRAPPERS = (Model, torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)

_backend.register()


def _require_unwrapped(model: object) -> None:
    if isinstance(model, _WRAPPERS):
        raise InputError(f"the model is already wrapped in {type(model).__name__}; give prepare() the plain model")
    for part in model.children() if isinstance(model, torch.nn.Module) else ():
        _require_unwrapped(part)


def _input_device(device_ids: Sequence[int | str | torch.device] | None) -> torch.device | None:
    if not device_ids:
        return None
    if len(device_ids) > 1:
        raise InputError("device_ids names several devices, but each worker has one; start a rank for each")
    return torch.device("cuda", device_ids[0]) if isinstance(device_ids[0], int) else torch.device(device_ids[0])


def _subgroup(group: Any) -> torch.distributed.ProcessGroup | None:
    """None for all ranks."""
    if getattr(group, "ndim", None) == 1:
        group = group.get_group()
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise InputError(f"group is {group!r}, but must be a process group with this rank, or a mesh of one dimension")
    return None if group is None or group.size() == torch.distributed.get_world_size() else group


def _end_earlier_jobs(model: torch.nn.Module) -> None:
    """Parameters belong to one job."""
    ids = set(map(id, model.parameters())) if isinstance(model, torch.nn.Module) else set()
    for steps in open_jobs():
        unfrozen = [each for each in steps.member.replica.frozen.values() if each.requires_grad]
        if not ids.isdisjoint(map(id, (*steps.member.shared.parameters, *unfrozen))):
            steps.end_for_next_job()


def prepare(
    model: torch.nn.Module,
    optimizer: _Optimizer = None,  # type: ignore[assignment]
    consistency: str = "bsp",
    *,
    staleness: int = 3,
    local_steps: int | None = None,
    fragments: int | None = None,
    outer_lr: float = 1,
    outer_momentum: float | None = None,
    push_scale: float | None = None,
    look_ahead: float | None = None,
    correction: str = "auto",
    compression: str = "none",
    top_k_share: float = 0.01,
    switch_threshold: float = 0.05,
    switch_window: int = 5,
    switch_earliest: int = 0,
    switch_latest: int | None = None,
    host_reduce: bool = True,
    group: object = None,
    state: Mapping[str, Stateful] | None = None,
    broadcast_buffers: bool = True,
    count_samples: Callable[..., int] = first_dimension,
    device_ids: Sequence[int | str | torch.device] | None = None,
    process_group: object = None,
    output_device: object = None,
    find_unused_parameters: bool = False,
    static_graph: bool = False,
    gradient_as_bucket_view: bool = False,
    bucket_cap_mb: float | None = None,
    **options: Unpack[Options],
) -> tuple[Model, _Optimizer]:
    """Joins the other ranks, and returns the model in a wrapper and the same optimizer. All start from rank 0's.

    `consistency` is bsp, ssp, dssp, asp, switch, gossip, local-sgd, diloco or streaming-diloco. `look_ahead` is how far
    ahead stale workers take their gradients, and 0 turns that off. `state` names what is to be saved, resumed and given
    to a newcomer besides optimizers, schedulers and the loss scaler, which are found. `count_samples` gets the
    arguments of each training pass. `compression` is none, bf16, fp16, int8, int4 or top-k. With `host_reduce`, the
    ranks of a host sum their gradients before those leave it. `group` has the ranks that hold the same part of a model
    which spans several; DDP calls it `process_group`. `device_ids` moves the inputs, as under DDP, whose flags from
    `output_device` on are taken and not needed.
    """
    _require_unwrapped(model)
    subgroup = _subgroup(process_group if group is None else group)
    input_device = _input_device(device_ids)
    switch = (switch_threshold, switch_window, switch_earliest, switch_latest)
    method = Method(
        consistency,
        staleness,
        local_steps,
        fragments,
        outer_lr,
        outer_momentum,
        push_scale,
        look_ahead,
        correction,
        broadcast_buffers,
        *switch,
        compression,
        top_k_share,
    )
    replica = Replica(model, optimizer, state or {}, method, subgroup)
    _end_earlier_jobs(model)
    forget_copies_of(model)
    replica.embeddings.require_rows()
    if consistency == "gossip":
        options.setdefault("shards", 0)
    job = Job(replica, options, host_reduce)
    if optimizer is not None:
        vars(optimizer)["_paceline_job"] = job  # The job lasts while the script has either. No copy takes this along.
    return Model(model, job, count_samples, input_device), optimizer
