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
from paceline.torch._subscriber import Subscriber

__all__ = ["Batches", "Embedding", "EmbeddingBag", "Job", "Model", "Sampler", "Subscriber", "prepare"]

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
    """Joins the other ranks, and returns the model in a wrapper and the same optimizer.

    All ranks start from rank 0's weights. docs/reference/pytorch.md explains the modes and the options.

    Args:
        model: The plain model, on its device and not wrapped in DDP.
        optimizer: Any optimizer on the model's parameters. It may be made later.
        consistency: bsp, ssp, dssp, asp, switch, gossip, local-sgd, diloco or streaming-diloco.
        staleness: Under ssp, how many steps a worker may be ahead of the slowest.
        local_steps: Optimizer steps between two pushes. By default 10 for local-sgd and both DiLoCos.
        fragments: Under streaming-diloco, the parts in which the model is exchanged. By default 5.
        outer_lr: The learning rate for the change that local steps made.
        outer_momentum: Nesterov momentum on that change.
        push_scale: A fixed factor on each worker's change in a stale mode, in place of the default one.
        look_ahead: How far ahead stale workers take their gradients. 0 turns that off.
        correction: With "none", SGD with momentum does not take Nesterov's step in a stale mode.
        compression: none, bf16, fp16, int8, int4 or top-k.
        top_k_share: The share of the values that a push sends under top-k.
        switch_threshold: Under switch, the relative change below which the reported loss has settled.
        switch_window: How many such changes are averaged.
        switch_earliest: The count of samples before which the job does not switch.
        switch_latest: The count of samples at which it switches anyway.
        host_reduce: Whether the ranks of a host sum their gradients before those leave it.
        group: For a model that spans several ranks, those that hold the same part of it.
        state: Objects with a `state_dict()` to save, resume and copy to a late worker. Optimizers, schedulers and the
            loss scaler are found without this.
        broadcast_buffers: As under DDP.
        count_samples: Gets the arguments of each training pass, and returns its number of samples.
        device_ids: The device to move the inputs to, as under DDP.
        process_group: DDP's name for `group`.
        output_device: Accepted for DDP's sake, and not needed.
        find_unused_parameters: The same.
        static_graph: The same.
        gradient_as_bucket_view: The same.
        bucket_cap_mb: The same.
        **options: How to find the job and connect to it, and where to write the report.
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
