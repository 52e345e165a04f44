"""Pushes the change that the worker's own optimizer made, and reads the job's weights."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline._errors import InputError, log
from paceline.torch._replica import Replica
from paceline.torch._shared import Shared, flat_copy


def require_own_memory(replica: Replica) -> None:
    owners: dict[int, str] = {}
    for name, parameter in replica.trained.items():
        if parameter.numel() > 0 and (first := owners.setdefault(parameter.data_ptr(), name)) != name:
            raise InputError(f"'{first}' and '{name}' share memory; tie them by assigning one Parameter to both")


class Pusher:
    """A float32 parameter is a view of the table, and any other is filled from there.

    Between pushes, the table's outgoing side holds the weights as they were read.
    """

    def __init__(self, replica: Replica, shared: Shared) -> None:
        self._replica, self._shared = replica, shared
        self.workers = 1
        self.wants_to_meet = False
        self.accumulates = False
        self.samples = 0  # Since the last push.
        self._local_steps = 0
        self._own_settings: list[tuple[dict[str, Any], str, Any]] = []
        method = replica.method
        self._is_single = method.pushing_plan.consistency != "bsp"
        is_proportional = isinstance(replica.optimizer, (torch.optim.SGD, torch.optim.ASGD))
        self._is_adaptive = not is_proportional and method.steps_per_push == 1
        for parameter, view in zip(shared.parameters, shared.incoming, strict=True):
            if parameter.dtype == torch.float32:
                parameter.data = view

    def stop(self) -> None:
        pass

    def before_pass(self, samples: int) -> None:
        self.samples += samples

    def after_pass(self, outputs: Iterable[torch.Tensor]) -> None:
        pass

    @property
    def _gain(self) -> float:
        """On a change, beyond the shards' 1/P."""
        if not self._is_single:
            return 1
        if self._replica.method.push_scale is not None:
            return self._replica.method.push_scale * self.workers
        return math.sqrt(self.workers) if self._is_adaptive else 1

    def before_step(self) -> None:
        self.restore_settings()
        optimizer, method = self._replica.optimizer, self._replica.method
        looks_ahead = self._is_single and method.correction == "auto" and method.steps_per_push == 1
        for group in optimizer.param_groups:
            if looks_ahead and isinstance(optimizer, torch.optim.SGD) and group["momentum"] and not group["dampening"]:
                self._set_for_this_step(group, "nesterov", True)
            # So that it decays as much for each sample as under BSP.
            if self._gain != 1 and (isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")):
                self._set_for_this_step(group, "weight_decay", group["weight_decay"] / self._gain)

    def _set_for_this_step(self, group: dict[str, Any], key: str, value: object) -> None:
        self._own_settings.append((group, key, group[key]))
        group[key] = value

    def restore_settings(self) -> None:
        while self._own_settings:
            group, key, value = self._own_settings.pop()
            group[key] = value

    def after_step(self) -> None:
        self.restore_settings()
        self._local_steps += 1
        if self._local_steps == self._replica.method.steps_per_push:
            self.push()

    def push(self) -> None:
        """Whatever steps have not been pushed yet."""
        if self._local_steps == 0:
            return
        shared, gain = self._shared, self._gain
        shared.table.begin(max(self.samples, 1))
        self._local_steps = self.samples = 0
        for at in reversed(range(len(shared.parameters))):
            change = shared.outgoing[at].sub_(shared.parameters[at].detach())
            if gain != 1:
                change.mul_(gain)
            shared.ready(at)
        shared.table.unused(len(shared.parameters))
        result = shared.finish()
        self.wants_to_meet |= result._cut_due
        self.show_weights()
        if result.chunks_refused:
            self._drop_bad_state()

    def show_weights(self) -> None:
        shared = self._shared
        for parameter, view, as_read in zip(shared.parameters, shared.incoming, shared.outgoing, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data.copy_(view)
            as_read.copy_(parameter.detach())
        self._replica.samples = shared.table.samples

    def has_changes(self) -> bool:
        pairs = zip(self._shared.parameters, self._shared.outgoing, strict=True)
        return not all(torch.equal(parameter.detach().float(), as_read) for parameter, as_read in pairs)

    def drop_changes(self) -> None:
        for parameter, as_read in zip(self._shared.parameters, self._shared.outgoing, strict=True):
            parameter.data.copy_(as_read)

    def forget_local_steps(self) -> None:
        self._local_steps = 0

    def _drop_bad_state(self) -> None:
        """It would spoil every later push."""
        state = self._replica.optimizer.state
        spoilt = []
        for name, parameter in self._replica.trained.items():
            tensors = [value for value in state.get(parameter, {}).values() if isinstance(value, torch.Tensor)]
            for tensor in tensors:
                if not tensor.isfinite().all():
                    tensor.nan_to_num_(0, 0, 0)
                    spoilt.append(name)
        if spoilt:
            log.warning("the optimizer's state for '%s' was not finite, and those numbers are now 0", spoilt[0])


def copies_of(shared: Shared) -> dict[str, NDArray[np.float32]]:
    return {name: flat_copy(parameter) for name, parameter in zip(shared.names, shared.parameters, strict=True)}
