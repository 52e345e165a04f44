"""The torch.distributed backend "paceline". See docs/distributed.md."""

from typing import Any

import torch.distributed as dist

from paceline.torch._backend.base_group import NAME
from paceline.torch._backend.process_group import ProcessGroup


def _create(arguments: Any, options: Any) -> ProcessGroup:
    global_ranks = list(arguments.global_ranks_in_group or range(arguments.group_size))
    return ProcessGroup(arguments.store, arguments.group_rank, global_ranks, arguments.timeout, options)


def register() -> None:
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
