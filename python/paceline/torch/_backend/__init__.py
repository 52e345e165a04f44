"""The torch.distributed backend "paceline". See docs/reference/distributed.md."""

from typing import Any

import torch
import torch.distributed as dist

from paceline._errors import InputError
from paceline.torch._backend.base_group import NAME
from paceline.torch._backend.process_group import ProcessGroup


def _create(arguments: Any, options: Any) -> ProcessGroup:
    if torch.__version__ < "2.7":  # Its C++ drops a Python group's work, and then waits for that for ever.
        raise InputError(f"the backend '{NAME}' needs PyTorch 2.7 or later, and this is {torch.__version__}")
    global_ranks = list(arguments.global_ranks_in_group or range(arguments.group_size))
    return ProcessGroup(arguments.store, arguments.group_rank, global_ranks, arguments.timeout, options)


def register() -> None:
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
