"""An optimizer's state by the names of its parameters, so that it suits a worker that lists them in another order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paceline._errors import InputError

Names = Mapping[int, str]  # By the id() of a parameter. The state of one that has no name is this worker's own.


def plain(value: Any) -> Any:
    """With Python's numbers for NumPy's, which a safe reader refuses."""
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    """As ZeroRedundancyOptimizer is, whose ranks each hold a part of the state."""
    return hasattr(optimizer, "consolidate_state_dict")


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def order_of(optimizer: torch.optim.Optimizer, names: Names) -> list[str]:
    return [names[id(parameter)] for parameter in parameters_of(optimizer) if id(parameter) in names]


def export_state(optimizer: torch.optim.Optimizer, names: Names) -> dict[str, Any]:
    """Its state_dict(), less the parameters that have no name, and the names of those that it numbers."""
    whole = optimizer.state_dict()
    old_numbers = [number for group in whole["param_groups"] for number in group["params"]]
    named = [old for old, each in zip(old_numbers, parameters_of(optimizer), strict=True) if id(each) in names]
    numbers = {old: new for new, old in enumerate(named)}
    unnamed = set(old_numbers) - numbers.keys()
    state = {numbers.get(key, key): slots for key, slots in whole["state"].items() if key not in unnamed}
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


def load_state(optimizer: torch.optim.Optimizer, names: Names, exported: Mapping[str, Any]) -> None:
    require_fit(optimizer, names, exported)
    ours, theirs = optimizer.state_dict(), exported["optimizer"]
    their_numbers = {name: number for number, name in enumerate(exported["optimizer_order"])}
    state = {key: slots for key, slots in theirs["state"].items() if not isinstance(key, int)}
    our_numbers = (number for group in ours["param_groups"] for number in group["params"])
    for number, parameter in zip(our_numbers, parameters_of(optimizer), strict=True):
        name = names.get(id(parameter))
        slots = ours["state"].get(number) if name is None else theirs["state"].get(their_numbers[name])
        if slots is not None:
            state[number] = slots
    pairs = zip(ours["param_groups"], theirs["param_groups"], strict=True)
    groups = [own | settings_of(other) for own, other in pairs]
    optimizer.load_state_dict(theirs | {"state": state, "param_groups": groups})
