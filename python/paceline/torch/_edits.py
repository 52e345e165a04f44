"""Finds what a script has done to the weights between steps, and tells a habit from a single change."""

import collections
import ctypes
from collections.abc import Sequence

import torch

_RECENT_STEPS = 8
_EDITS_OF_A_HABIT = 2  # Within those steps, and before the one that is judged.
_MOST_GROWTH = 10  # A larger edit than this many times the recent ones is something else, such as a load.
_ROUNDING = 1e-6  # Of the weights' norm, as is left by adding something and taking it away again.

_compare = ctypes.CDLL(None).memcmp  # Several times as fast as torch.equal().
_compare.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def find_edits(parameters: Sequence[torch.Tensor], before: Sequence[torch.Tensor]) -> list[int]:
    """By their values, since an edit through .data leaves no other trace. `before` is dense float32."""
    edited, on_gpu = [], {}
    for at, (parameter, old) in enumerate(zip(parameters, before, strict=True)):
        if not parameter.is_cpu:
            on_gpu[at] = (parameter.detach() != old.to(parameter.dtype)).any()
        elif parameter.dtype == old.dtype and parameter.stride() == old.stride():
            if _compare(parameter.data_ptr(), old.data_ptr(), old.nbytes):
                edited.append(at)
        elif not torch.equal(parameter.detach(), old.to(parameter.dtype)):
            edited.append(at)
    if on_gpu:
        edited += [
            at for at, differs in zip(on_gpu, torch.stack(list(on_gpu.values())).tolist(), strict=True) if differs
        ]
    return edited


class EditHistory:
    def __init__(self) -> None:
        self._sizes: dict[int, collections.deque[tuple[int, float]]] = collections.defaultdict(collections.deque)

    def is_routine(self, at: int, step: int, change: torch.Tensor, weights: torch.Tensor) -> bool:
        """Notes an edit, and says whether it is a part of each step, as a clamp is."""
        size, recent = float(change.norm()), self._sizes[at]
        while recent and recent[0][0] < step - _RECENT_STEPS:
            recent.popleft()
        is_habit = len(recent) >= _EDITS_OF_A_HABIT and size <= _MOST_GROWTH * max(each for _, each in recent)
        recent.append((step, size))
        return is_habit or size <= _ROUNDING * float(weights.norm())
