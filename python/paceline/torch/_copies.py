"""A copy of DDP's wrapper still averages gradients. A copy of ours is in no job, so among ranks it is not trained."""

import functools
import weakref

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline._errors import InputError
from paceline.torch._optimizers import parameters_of
from paceline.torch._steps import open_jobs

_called: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # With gradients enabled.


@torch.compiler.disable
def _before_any_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _called:
        return
    stepped = {id(each) for each in parameters_of(optimizer) if each.grad is not None}
    for copy in list(_called):
        if not stepped.isdisjoint(map(id, copy.parameters())):
            _called.discard(copy)
            raise InputError(
                "the script trains a copy or pickle of the wrapper, which is in no job, so the ranks would drift "
                "apart; call prepare() on its .module, or train that .module if each rank is to have its own"
            )


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


@torch.compiler.disable
def record_pass_of_copy(copy: torch.nn.Module) -> None:
    has_group = dist.is_initialized() and dist.get_world_size() > 1
    if has_group or any(len(steps.member.members) > 1 for steps in open_jobs()):
        _install_hook()
        _called.add(copy)


def forget_copies_of(module: torch.nn.Module) -> None:
    """It is about to have a job of its own."""
    _called.difference_update([copy for copy in _called if copy.module is module])
