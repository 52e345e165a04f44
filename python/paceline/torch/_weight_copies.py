"""Copies of the weights that an optimizer keeps in its state, such as master weights or slow ones."""

import weakref
from collections.abc import Iterator, Sequence

import torch

from paceline.torch._optimizers import is_pytorchs
from paceline.torch._sharded import local

_LOOKS = 3  # In its first steps, when such a copy is still near the weights.
_NEAR = 0.1  # Of their norm.


class WeightCopies:
    """They must move with the other workers' steps, or each step of this worker would undo those."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._looks: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        self._keys: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[str]] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return len(self._keys) > 0

    def look_in(self, optimizer: torch.optim.Optimizer) -> None:
        """After its step. PyTorch's own keep none that they write back."""
        if is_pytorchs(optimizer) or self._looks.get(optimizer, 0) >= _LOOKS:
            return
        self._looks[optimizer] = self._looks.get(optimizer, 0) + 1
        stepped = [parameter for parameter in self._parameters if optimizer.state.get(parameter)]
        if not stepped:
            return
        largest = max(stepped, key=lambda parameter: float(local(parameter).detach().float().norm()))
        weights = local(largest).detach().float()
        for key, value in optimizer.state[largest].items():
            is_alike = isinstance(value, torch.Tensor) and local(value).shape == weights.shape
            if is_alike and (local(value).to(weights) - weights).norm() < _NEAR * weights.norm():
                self._keys.setdefault(optimizer, set()).add(key)

    def of(self, parameter: torch.Tensor) -> Iterator[torch.Tensor]:
        for optimizer, keys in self._keys.items():
            state = optimizer.state.get(parameter, {})
            yield from (local(state[key]).data for key in keys if key in state)
