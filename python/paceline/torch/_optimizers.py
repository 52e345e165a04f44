"""What kind an optimizer is, and its state by parameters' names, for a worker that lists them in another order."""

import itertools
import sys
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paceline._errors import InputError
from paceline.torch._sharded import from_local, is_dtensor, local

Names = Mapping[int, str]  # By the id() of a parameter. The state of one that has no name is this worker's own.

_LOCAL_PART = "local part"  # The key of a dict that stands for a DTensor, whose mesh is another on each worker.
_FRAMES_TO_A_CALLER = 10  # From our hook, through the wrappers round step().
_MOST_RATES = 20  # Adam moves a number by about its rate, and momentum with no dampening by ten times that.


def plain(value: Any) -> Any:
    """With Python's numbers for NumPy's, which a safe reader refuses."""
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _is_data(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (torch.Tensor, np.generic, int, float, str, type(None)))


def without_objects(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A setting may be any object, which no safe file holds. The script makes those again."""
    return {key: value for key, value in settings.items() if _is_data(value)}


def is_pytorchs(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.")


def is_only_making_state() -> bool:
    """In an optimizer's step: torch.distributed.checkpoint takes one at a rate of 0, to have a state to load into."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_A_CALLER)
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    """As ZeroRedundancyOptimizer is, whose ranks each hold a part of the state."""
    return hasattr(optimizer, "consolidate_state_dict")


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return without_objects({key: value for key, value in group.items() if key not in ("params", "param_names")})


def order_of(optimizer: torch.optim.Optimizer, names: Names) -> list[str]:
    return [names[id(parameter)] for parameter in parameters_of(optimizer) if id(parameter) in names]


def _to_local_parts(slots: Any) -> Any:
    if not (isinstance(slots, dict) and any(map(is_dtensor, slots.values()))):
        return slots
    return {key: {_LOCAL_PART: local(value)} if is_dtensor(value) else value for key, value in slots.items()}


def _from_local_parts(slots: Any, parameter: torch.Tensor) -> Any:
    if not is_dtensor(parameter):
        return slots
    parts = {
        key: value[_LOCAL_PART] for key, value in slots.items() if isinstance(value, dict) and _LOCAL_PART in value
    }
    return slots | {key: from_local(part, parameter) for key, part in parts.items()}


def export_state(optimizer: torch.optim.Optimizer, names: Names) -> dict[str, Any]:
    """Its state_dict(), less the parameters that have no name, and the names of those that it numbers."""
    whole = optimizer.state_dict()
    old_numbers = [number for group in whole["param_groups"] for number in group["params"]]
    named = [old for old, each in zip(old_numbers, parameters_of(optimizer), strict=True) if id(each) in names]
    numbers = {old: new for new, old in enumerate(named)}
    unnamed = set(old_numbers) - numbers.keys()
    state = {
        numbers.get(key, key): _to_local_parts(slots)
        for key, slots in whole.get("state", {}).items()
        if key not in unnamed
    }
    groups = [
        settings_of(group) | {"params": [numbers[old] for old in group["params"] if old in numbers]}
        for group in whole["param_groups"]
    ]
    return {
        "optimizer": plain(whole | {"state": state, "param_groups": groups}),
        "optimizer_order": order_of(optimizer, names),
    }


def require_fit(optimizer: torch.optim.Optimizer, names: Names, exported: Mapping[str, Any]) -> None:
    if sorted(exported["optimizer_order"]) != sorted(order_of(optimizer, names)):
        raise InputError("its optimizer has other parameters than this one")
    sizes = [sum(id(parameter) in names for parameter in group["params"]) for group in optimizer.param_groups]
    if [len(group["params"]) for group in exported["optimizer"]["param_groups"]] != sizes:
        raise InputError("its optimizer has other parameter groups than this one")


def _has_only_settings(state: Mapping[str, Any]) -> bool:
    return all(isinstance(value, dict) and not value for key, value in state.items() if key != "param_groups")


def _load_in_place(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """PyTorch makes new groups and a new state, but the script or an outer optimizer may hold the old ones."""
    groups, slots = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state)
    for at, (old, new) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        old.update(new)
        optimizer.param_groups[at] = old
    if optimizer.param_groups is not groups:
        optimizer.param_groups = groups
    if optimizer.state is not slots:
        slots.clear()
        slots.update(optimizer.state)
        optimizer.state = slots


def _keep_precision(loaded: dict[str, Any], given: Mapping[str, Any]) -> None:
    """PyTorch casts state to its parameter's type, which would round master weights."""
    for key, value in loaded.items():
        exact = given.get(key)
        if isinstance(value, torch.Tensor) and isinstance(exact, torch.Tensor) and value.dtype != exact.dtype:
            loaded[key] = exact.to(value.device, copy=True)


def load_state(optimizer: torch.optim.Optimizer, names: Names, exported: Mapping[str, Any]) -> None:
    require_fit(optimizer, names, exported)
    ours, theirs = optimizer.state_dict(), exported["optimizer"]
    if _has_only_settings(ours) and _has_only_settings(theirs):
        for group, other in zip(optimizer.param_groups, theirs["param_groups"], strict=True):
            group.update(settings_of(other))
        return
    their_numbers = {name: number for number, name in enumerate(exported["optimizer_order"])}
    state = {key: slots for key, slots in theirs["state"].items() if not isinstance(key, int)}
    our_numbers = (number for group in ours["param_groups"] for number in group["params"])
    numbered = list(zip(our_numbers, parameters_of(optimizer), strict=True))
    for number, parameter in numbered:
        name = names.get(id(parameter))
        slots = ours.get("state", {}).get(number) if name is None else theirs["state"].get(their_numbers[name])
        if slots is not None:
            state[number] = _from_local_parts(slots, parameter)
    pairs = zip(ours["param_groups"], theirs["param_groups"], strict=True)
    groups = [own | settings_of(other) for own, other in pairs]
    _load_in_place(optimizer, theirs | {"state": state, "param_groups": groups})
    for number, parameter in () if is_pytorchs(optimizer) else numbered:
        if isinstance(state.get(number), dict) and parameter in optimizer.state:
            _keep_precision(optimizer.state[parameter], state[number])


def is_proportional(optimizer: torch.optim.Optimizer | None) -> bool:
    """Whether its step grows with the gradient."""
    return optimizer is None or isinstance(optimizer, (torch.optim.SGD, torch.optim.ASGD))


def has_adaptive_momentum(optimizer: torch.optim.Optimizer) -> bool:
    """Optimizers outside PyTorch keep its names for that setting."""
    settings = (
        (group.get("betas") or [group.get("momentum") or group.get("beta1")])[0] for group in optimizer.param_groups
    )
    return not is_proportional(optimizer) and any(settings)


def projected(optimizer: torch.optim.Optimizer, before: Mapping[int, torch.Tensor]) -> torch.Tensor | None:
    """A parameter that an adaptive optimizer has moved further than its rate allows, as a mask or a projection does.

    `before` has the weights that the step began with, by the parameters' ids.
    """
    parameters, flags = [], []
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("lr") is not None else ():
            if id(parameter) in before:
                weights = local(parameter).detach().float()
                size, usual = weights.norm(), weights.numel() ** 0.5
                allowed = _MOST_RATES * float(group["lr"]) * size.clamp(min=usual)
                allowed += size * torch.finfo(parameter.dtype).eps
                parameters.append(parameter)
                flags.append(torch.dist(weights, before[id(parameter)]) > allowed)
    pairs = zip(parameters, torch.stack(flags).tolist() if flags else (), strict=True)
    return next((parameter for parameter, is_too_far in pairs if is_too_far), None)


def may_project(optimizer: torch.optim.Optimizer) -> bool:
    """PyTorch's own do not."""
    is_plain = type(optimizer).__module__.startswith("torch.optim.") and not optimizer._optimizer_step_post_hooks
    return not (is_plain or is_proportional(optimizer))
