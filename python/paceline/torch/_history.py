"""Recognises weights that a worker has had, when a script loads or broadcasts them."""

import collections
import itertools
from collections.abc import Sequence

import torch

_SAMPLED_VALUES = 16  # Of each of three parameters.
_KEPT_COPIES = 1 << 16
_TOLD_COPIES = 64  # To the other workers, who may get such a copy a few steps before this one hears of that.


class History:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._places = sorted({0, len(parameters) // 2, len(parameters) - 1})
        self._copies: collections.deque[tuple[int, int]] = collections.deque(maxlen=_KEPT_COPIES)

    def fingerprint(self, weights: Sequence[torch.Tensor]) -> int:
        """As if they had the parameters' types."""
        starts = (
            weights[at]
            .detach()
            .as_strided([min(weights[at].numel(), _SAMPLED_VALUES)], [1])
            .to(self._parameters[at].dtype)
            for at in self._places
        )
        return hash(tuple(torch.cat(list(starts)).tolist()))

    def note(self, samples: int) -> None:
        """The parameters as they are, and how many of the job's samples they have seen."""
        if (copy := (self.fingerprint(self._parameters), samples)) not in itertools.islice(reversed(self._copies), 1):
            self._copies.append(copy)

    def __contains__(self, fingerprint: object) -> bool:
        return any(each == fingerprint for each, _ in self._copies)

    def latest(self) -> list[tuple[int, int]]:
        return list(itertools.islice(reversed(self._copies), _TOLD_COPIES))
