"""What a script does to the weights between steps, under the modes that push changes."""

import collections
import ctypes
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.torch._buffers import bytes_of
from paceline.torch._checksums import checksum_of
from paceline.torch._shared import Shared, flat_copy
from paceline.torch._transfers import Download

_RECENT_STEPS = 8
_EDITS_OF_A_HABIT = 2  # Within those steps, and before the one that is judged.
_MOST_GROWTH = 10  # A larger edit than this many times the recent ones is something else, such as a load.
_ROUNDING = 1e-6  # Of the weights' norm, as is left by adding something and taking it away again.
_SAME_SIZE = 0.05  # One small edit, made on two copies of the weights, differs by less.
_LARGE = 0.1  # Of the norm of the numbers that it changes. Beside such an edit, a few steps are nothing.
_SAMPLED_VALUES = 16  # Of each of three parameters.
_KEPT_COPIES = 1 << 16
_TOLD_COPIES = 64  # To the other workers, who may get such a copy a few steps before this one hears of that.

_compare = ctypes.CDLL(None).memcmp  # Several times as fast as torch.equal().
_compare.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def differing(parameters: Sequence[torch.Tensor], before: Sequence[torch.Tensor]) -> list[int]:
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
    flags = torch.stack(list(on_gpu.values())).tolist() if on_gpu else []
    return edited + [at for at, differs in zip(on_gpu, flags, strict=True) if differs]


class History:
    """Recognises weights that a worker has had, when a script loads or broadcasts them."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._places = sorted({0, len(parameters) // 2, len(parameters) - 1})
        self._copies: collections.deque[tuple[int, int]] = collections.deque(maxlen=_KEPT_COPIES)
        self._newest: tuple[Download, int] | None = None  # It is looked at later, so that no step waits for it.

    def _sample(self, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        """As if they had the parameters' types."""
        starts = []
        for at in self._places:
            start = weights[at].detach().as_strided([min(weights[at].numel(), _SAMPLED_VALUES)], [1])
            starts.append(start.to(self._parameters[at].dtype))
        return torch.cat(starts)

    def fingerprint(self, weights: Sequence[torch.Tensor]) -> int:
        return hash(tuple(self._sample(weights).tolist()))

    def record(self, samples: int) -> None:
        """The parameters as they are, and how many of the job's samples they have seen."""
        self._take_newest()
        self._newest = Download(self._sample(self._parameters)), samples

    def _take_newest(self) -> None:
        if self._newest is not None:
            (download, samples), self._newest = self._newest, None
            copy = hash(tuple(download.wait().tolist())), samples
            if copy not in itertools.islice(reversed(self._copies), 1):
                self._copies.append(copy)

    def __contains__(self, fingerprint: object) -> bool:
        self._take_newest()
        return any(each == fingerprint for each, _ in self._copies)

    def latest(self) -> list[tuple[int, int]]:
        self._take_newest()
        return list(itertools.islice(reversed(self._copies), _TOLD_COPIES))


class Summary(NamedTuple):
    """Of a worker's edits, for the others."""

    parameters: int  # A checksum of which are edited, as the next is of their values.
    values: int
    factor: float | None  # Of a large edit: by about how much it has multiplied the weights.
    size: float  # The norm of the change.
    samples: int  # The job's, as of the copy that was edited.
    fingerprint: int | None = None  # Of the edited weights, if the edit shows in it.
    is_rollback: bool = False  # The worker has had those weights before.


class Edits:
    """An edit in every step, such as a clamp, is pushed with the step. Any other waits for a sync."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._sizes: dict[int, collections.deque[tuple[int, float]]] = collections.defaultdict(collections.deque)
        self.held: dict[int, torch.Tensor] = {}  # During a sync: what the edited parameters were before.
        self.summary: Summary | None = None  # Of those.
        self._edited_at: int | None = None  # The job's samples in the edited copy, which syncs leave as it is.
        self._counted: Summary | None = None  # Other workers' edit, which this one's script has yet to make.
        # Until the next step: what a stored edit replaced, here and in the job. The script may swap its copy back.
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Also until then: checksums of the unedited weights that it brought to syncs, which it may have backed up.
        self._brought: set[int] = set()
        self._shown: dict[int, set[int]] = {}  # Likewise for each parameter, of what a read between steps replaced.
        self.history = History(shared.weights)

    def find(self, before: Sequence[torch.Tensor]) -> list[int]:
        parameters = self._shared.weights
        for at, (own, jobs) in self._replaced.items():
            if not differing([parameters[at]], [own]):
                parameters[at].data.copy_(jobs)
        edited = differing(parameters, before)
        if backups := [at for at in edited if at in self._shown and checksum_of([parameters[at]]) in self._shown[at]]:
            edited = self._renew(backups, before)
        if edited and self._brought and checksum_of(parameters) in self._brought:
            edited = self._renew(edited, before)
        if edited and self._counted is not None:
            ours, theirs = self._summarise({at: before[at] for at in edited}, 0), self._counted
            is_as_large = ours.factor is not None or math.isclose(ours.size, theirs.size, rel_tol=_SAME_SIZE)
            if (ours.parameters, ours.factor) == (theirs.parameters, theirs.factor) and is_as_large:
                self._counted = None
                self.undo(before)
                return []
        return edited

    def _renew(self, backups: list[int], before: Sequence[torch.Tensor]) -> list[int]:
        """Gives the job's unedited weights to parameters that hold an older copy of those. Returns what is edited."""
        for at in backups:
            self._shared.weights[at].data.copy_(self._replaced[at][1] if at in self._replaced else before[at])
        return differing(self._shared.weights, before)

    def undo(self, before: Sequence[torch.Tensor]) -> None:
        for at in differing(self._shared.weights, before):
            self._shared.weights[at].data.copy_(before[at])

    def change(self, at: int, before: torch.Tensor) -> torch.Tensor:
        parameter = self._shared.weights[at].detach()
        return parameter.float() - before.to(parameter.dtype)

    def is_routine(self, at: int, step: int, change: torch.Tensor) -> bool:
        """Records an edit, and says whether it is a part of each step."""
        size, recent = float(change.norm()), self._sizes[at]
        while recent and recent[0][0] < step - _RECENT_STEPS:
            recent.popleft()
        is_habit = len(recent) >= _EDITS_OF_A_HABIT and size <= _MOST_GROWTH * max(each for _, each in recent)
        recent.append((step, size))
        is_habit &= at not in self._replaced  # It may take a stored edit back, which needs all of it.
        return is_habit or self.is_rounding(at, change)

    def is_rounding(self, at: int, change: torch.Tensor) -> bool:
        return bool(change.norm() <= _ROUNDING * self._shared.weights[at].detach().float().norm())

    def before_replacing(self, at: int, unedited: torch.Tensor) -> None:
        """The script may have backed the parameter up, and putting that back is no edit."""
        backup = torch.empty_like(self._shared.weights[at]).copy_(unedited)
        self._shown.setdefault(at, set()).add(checksum_of([backup]))

    def after_step(self) -> None:
        self._replaced, self._brought, self._shown, self._edited_at = {}, set(), {}, None

    def on_restart(self) -> None:
        """From a checkpoint or from another worker's state."""
        self.release()
        self._brought, self._shown, self._edited_at = set(), {}, None

    def hold(self, before: Sequence[torch.Tensor], samples: int) -> None:
        """Before anything overwrites the table."""
        self.held = {at: before[at].clone() for at in self.find(before)}
        if not self.held:
            self.summary = self._edited_at = None
            self.history.record(samples)
            self._brought |= set() if self._replaced else {checksum_of(self._shared.weights)}
            return
        self._edited_at = samples if self._edited_at is None else self._edited_at
        self.summary = self._summarise(self.held, self._edited_at)
        if (fingerprint := self.history.fingerprint(self._shared.weights)) != self.history.fingerprint(before):
            self.summary = self.summary._replace(fingerprint=fingerprint, is_rollback=fingerprint in self.history)

    def release(self) -> None:
        self.held, self.summary = {}, None

    def _summarise(self, before: dict[int, torch.Tensor], samples: int) -> Summary:
        values, sums = 0, np.zeros(3)
        for at, old in sorted(before.items()):
            values = zlib.crc32(bytes_of([self._shared.weights[at]]), values)
            change = self.change(at, old)
            changed = old * (change != 0)
            sums += [float((one * other).sum()) for one, other in ((change, change), (change, old), (changed, changed))]
        is_large = sums[0] > _LARGE**2 * sums[2]
        factor = round(1 + float(sums[1] / sums[2]), 2) if sums[2] > 0 else 1.0
        which = zlib.crc32(repr(sorted(before)).encode())
        return Summary(which, values, factor if is_large else None, float(sums[0]) ** 0.5, samples)

    def weights(self, as_values: bool) -> dict[str, NDArray[np.float32]]:
        """The job's as they were just read, with the edits.

        Unless they count `as_values`, they are added, which keeps the steps that the edited copy had not seen.
        """
        shared, result = self._shared, {}
        adds = not (as_values or self._replaced)
        is_rollback = self.summary is not None and self.summary.is_rollback
        for at, (name, weights) in enumerate(zip(shared.names, shared.incoming, strict=True)):
            strides = weights.stride()
            if at in self.held:
                parameter, change = shared.weights[at].detach().float(), self.change(at, self.held[at])
                edited = torch.where(parameter == 0, 0, weights + change) if adds else parameter
                weights = parameter if is_rollback else torch.where(change != 0, edited, weights)
            result[name] = flat_copy(weights, strides)
        return result

    def on_stored(self, stored: Summary, has_made_it: bool, is_added: bool = False) -> None:
        """Just before the table gets it. With unequal batches, a script may reach the same edit many steps later."""
        if has_made_it:
            self._replaced = {at: (old, self._shared.incoming[at].clone()) for at, old in self.held.items()}
            self._edited_at = None
            self.release()
        # One that keeps nothing of the old weights can be made twice.
        elif is_added or abs(stored.factor or 0) > _LARGE:
            self._counted = stored
