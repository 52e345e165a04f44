"""What the adapters for Transformers, Accelerate and Lightning share."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from paceline._errors import InputError
from paceline._options import Options
from paceline.torch import Job, prepare

_OPTIONS = (
    inspect.signature(prepare).parameters.keys() - {"model", "optimizer", "options"}
) | Options.__optional_keys__


def take_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes those that are prepare()'s, and returns them."""
    options = {name: arguments.pop(name) for name in _OPTIONS & arguments.keys()}
    if options.get("group") is not None or options.get("process_group") is not None:
        raise InputError("a trainer shares its data and its checkpoints among all ranks, so it takes no `group`")
    return options


def is_stale(options: Mapping[str, Any]) -> bool:
    """Whether workers may be at different steps, or have different weights."""
    return bool(options.get("consistency", "bsp") != "bsp" or (options.get("local_steps") or 1) > 1)


def is_open(job: Job) -> bool:
    return not job._member.has_left


def stats_to_log(job: Job) -> dict[str, float]:
    return {f"paceline/{name}": float(value) for name, value in job.stats().items()}


def require_same_checkpoint(found: str) -> None:
    """All ranks call it with what they are about to resume from. A network's file system may show them other files."""
    if not dist.is_initialized():
        return
    dist.all_gather_object(everyones := [found] * dist.get_world_size(), found)
    for rank, other in enumerate(everyones):
        if other != everyones[0]:
            raise InputError(
                f"rank 0 would resume from {everyones[0]}, but rank {rank} from {other}; "
                "start again when all ranks see the same files"
            )
