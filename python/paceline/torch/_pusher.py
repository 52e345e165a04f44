"""Pushes the change that the worker's own optimizer made, and reads the job's weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline import _core
from paceline._errors import InputError, log
from paceline.torch._edits import Edits
from paceline.torch._optimizers import has_adaptive_momentum, is_proportional, is_sharded, may_project, projected
from paceline.torch._replica import Replica
from paceline.torch._samples import Pass
from paceline.torch._sharded import local
from paceline.torch._shared import Shared, flat_copy
from paceline.torch._weight_copies import WeightCopies


def require_own_memory(replica: Replica) -> None:
    owners: dict[int, str] = {}
    for name, parameter in replica.trained.items():
        if local(parameter).numel() > 0 and (first := owners.setdefault(local(parameter).data_ptr(), name)) != name:
            raise InputError(f"'{first}' and '{name}' share memory; tie them by assigning one Parameter to both")


class _Gain(NamedTuple):
    """On a change, beyond the shards' 1/P. P is taken as late as can be, since workers leave at any time."""

    push_scale: float | None = None
    is_adaptive: bool = False

    def at(self, workers: int, steps: int) -> float:
        if self.push_scale is not None:
            return self.push_scale * workers
        return workers * _core.adam_push_scale(1 / workers, steps) if self.is_adaptive else 1


class StoredWeights:
    """The job's stored weights, fetched to stand in the place of a prediction for a while.

    Each number of the table's incoming side is the stored one or the predicted one, and `memory` has the other.
    """

    def __init__(self, shared: Shared, edits: Edits, memory: list[torch.Tensor]) -> None:
        self._shared, self._edits, self._others = shared, edits, memory
        self._is_stored = [each.new_ones((), dtype=torch.bool) for each in memory]  # A flag for all, or a mask.
        for other, as_read in zip(memory, shared.incoming, strict=True):
            other.copy_(as_read)
        shared.wait_for_gpu()
        try:
            shared.table.pull_stored()
        finally:
            for at in range(len(memory)):
                self._swap(at, self._is_stored[at])

    def _swap(self, at: int, mask: torch.Tensor) -> None:
        as_read, other = self._shared.incoming[at], self._others[at]
        new = torch.where(mask, other, as_read)
        torch.where(mask, as_read, other, out=other)
        as_read.copy_(new)
        self._is_stored[at] = self._is_stored[at] != mask

    def change_to(self, stored: bool, last: list[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields parameters' places, and the values to give them. `last` has the weights as the last step left them.

        Steps that are not pushed yet carry over. An edited number stays, and so does what it was read as.
        """
        shared, edits = self._shared, self._edits
        edited = {at for at in edits.find(last) if not edits.is_rounding(at, edits.change(at, last[at]))}
        has_changed = False
        for at, (parameter, as_read) in enumerate(zip(shared.weights, shared.incoming, strict=True)):
            mask = (self._is_stored[at] != stored) & (parameter == last[at] if at in edited else True)
            if not mask.any():
                continue
            edits.before_replacing(at, last[at])
            steps = None if last[at] is as_read else last[at] - as_read.to(parameter.dtype)
            self._swap(at, mask)
            if steps is not None:
                last[at].copy_(torch.where(mask, steps + as_read.to(parameter.dtype), last[at]))
            yield at, torch.where(mask, last[at], parameter.detach())
            has_changed = True
        if has_changed and not edited:
            edits.history.record(shared.table.samples)


class Pusher:
    """The table's incoming side holds the weights as they were read, and the parameters have memory of their own.

    While there are steps to push, its outgoing side holds the weights as the last step left them. Whatever differs from
    those is the script's edit.
    """

    def __init__(self, worker: _core.Worker, replica: Replica, shared: Shared) -> None:
        self._worker, self._replica, self._shared = worker, replica, shared
        self.is_sync_due = False
        self.skipped_steps = 0
        self.holds_prediction = False  # The weights that it last read are the shards' look-ahead.
        self.stored: StoredWeights | None = None  # While they stand in its place.
        self.has_steps = False  # That are not pushed yet.
        self._remembered = shared.outgoing  # The weights as the last step left them, while there are such.
        self._local_steps = 0
        self._has_backward = False  # Since the last step.
        self._samples_ahead = 0  # A push needs a sample, even where no batch is behind it.
        self._gains = [_Gain()] * len(shared.weights)
        self.edits = Edits(shared)
        self._copies = WeightCopies(shared.parameters)
        self._own_settings: list[tuple[dict[str, Any], str, Any]] = []
        self._optimizer: torch.optim.Optimizer | None = None  # Of the last step.
        self._has_adaptive_momentum = False  # Any of its optimizers. Look-ahead is for those, unless the script asks.
        self._is_single = replica.method.pushing_plan.consistency != "bsp"
        self._projects = False  # An optimizer's step does.
        self._may_look_ahead = self._is_single and bool(replica.method.pushing_plan.look_ahead)

    @property
    def has_prediction(self) -> bool:
        """In the parameters, or put aside."""
        return self.holds_prediction or self.stored is not None

    @property
    def _after_last_step(self) -> list[torch.Tensor]:
        return self._remembered if self.has_steps else self._shared.incoming

    def on_output(self, call: Pass) -> None:
        """A step that the loss scaler skipped still ends a clock, or the others would soon wait for it."""
        method = self._replica.method
        if not call.is_training or call.has_backward:
            return
        may_have_skipped = self._has_backward and self._replica.unnamed.scaler and method.steps_per_push == 1
        gradients = (each.grad for each in self._shared.parameters)
        if may_have_skipped and not any(local(each).any() for each in gradients if each is not None):
            self.skip_step()
        self._has_backward = True

    def skip_step(self) -> None:
        self.skipped_steps += 1
        self._local_steps += 1
        if self._local_steps >= self._replica.method.steps_per_push:
            self.end_clock()

    def end_clock(self) -> None:
        """With an empty push, which touches no weight."""
        with self._shared.waiting:
            self._replica.embeddings.end_clocks()
            self.is_sync_due |= self._shared.table.push(0)._cut_due
        self._local_steps = 0

    def _gain_of(self, optimizer: torch.optim.Optimizer | None) -> _Gain:
        method = self._replica.method
        if not self._is_single:
            return _Gain()
        if method.push_scale is not None:
            return _Gain(method.push_scale)
        return _Gain(is_adaptive=not (is_proportional(optimizer) or self._projects) and method.steps_per_push == 1)

    def take_optimizer(self, optimizer: torch.optim.Optimizer | None, places: Iterable[int]) -> None:
        """That is about to change the parameters at `places`. None stands for the script's own update."""
        if optimizer and self._worker.live_workers > 1 and is_sharded(optimizer):
            raise InputError(
                f"{type(optimizer).__name__} needs the same gradient on all ranks; use bsp, or a plain optimizer"
            )
        self._optimizer, gain = optimizer, self._gain_of(optimizer)
        for at in places:
            self._gains[at] = gain
        self._has_adaptive_momentum |= optimizer is not None and has_adaptive_momentum(optimizer)
        self._shared.table.skip_look_ahead(not self._looks_ahead)

    @property
    def _looks_ahead(self) -> bool:
        is_wanted = self._replica.method.look_ahead is not None or self._has_adaptive_momentum
        return self._may_look_ahead and is_wanted

    def _stop_look_ahead(self) -> None:
        self._may_look_ahead = False
        self._shared.table.skip_look_ahead(True)

    def _on_routine_edit(self, edited: int) -> None:
        """A mask or a projection would take each prediction back, which overshoots more every time."""
        if self._looks_ahead and self._worker.live_workers > 1:
            log.warning(
                "the script edits '%s' in every step, which would make look-ahead unstable, so that is now off; "
                "compare the loss with bsp's, or constrain the weights in the forward pass",
                self._shared.names[edited],
            )
        self._stop_look_ahead()

    def adjust_settings(self) -> None:
        self.restore_settings()
        optimizer, method = self._optimizer, self._replica.method
        gain = self._gain_of(optimizer).at(self._worker.live_workers, self._replica.steps + 1)
        takes_dana = self._is_single and method.corrects_staleness
        for group in optimizer.param_groups if optimizer else ():
            if takes_dana and isinstance(optimizer, torch.optim.SGD) and group["momentum"] and not group["dampening"]:
                self._set_for_this_step(group, "nesterov", True)
            # So that it decays as much for each sample as under BSP.
            if gain != 1 and (isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")):
                self._set_for_this_step(group, "weight_decay", group["weight_decay"] / gain)

    def _set_for_this_step(self, group: dict[str, Any], key: str, value: object) -> None:
        self._own_settings.append((group, key, group[key]))
        group[key] = value

    def restore_settings(self) -> None:
        while self._own_settings:
            group, key, value = self._own_settings.pop()
            group[key] = value

    def after_step(self, ends_batch: bool) -> None:
        """A second optimizer's step on the same batch travels with the next push."""
        self.restore_settings()
        self.edits.after_step()
        if self._optimizer:
            self._copies.look_in(self._optimizer)
            self._look_for_projection(self._optimizer)
        self._has_backward = False
        self._local_steps += ends_batch
        self._push_if_due()

    def _push_if_due(self) -> None:
        if self._local_steps >= self._replica.method.steps_per_push:
            self._push([parameter.detach() for parameter in self._shared.weights])
        else:
            self._remember()

    def _look_for_projection(self, optimizer: torch.optim.Optimizer) -> None:
        """Every worker would take the same distance back, so together they may count only once."""
        shared = self._shared
        if self._projects or not self._is_single or self._worker.live_workers == 1 or not may_project(optimizer):
            return
        found = projected(optimizer, dict(zip(map(id, shared.parameters), self._after_last_step, strict=True)))
        if found is None:
            return
        log.warning(
            "the optimizer's step seems to mask or project '%s', which would make stale steps unstable, so they now "
            "have no look-ahead and by default count 1/P; compare the loss with bsp's",
            next(name for name, each in self._replica.trained.items() if each is found),
        )
        self._projects = True
        self._gains = [self._gain_of(optimizer)] * len(self._gains)
        self._stop_look_ahead()

    def _remember(self) -> None:
        for parameter, remembered in zip(self._shared.weights, self._remembered, strict=True):
            remembered.copy_(parameter.detach())
        self.has_steps, self.stored = True, None

    def flush(self) -> None:
        """Pushes whatever steps have not been pushed yet."""
        if self.has_steps:
            self._push(self._remembered)
        self._local_steps = 0

    def before_exit(self) -> None:
        """Comes in the place of flush()."""

    def _push(self, weights: list[torch.Tensor]) -> None:
        self._local_steps, self.has_steps, self.stored = 0, False, None
        self._begin(weights, range(len(weights) + 1))
        self.show_weights(self._finish().looked_ahead)

    def _take_samples(self) -> int:
        return self._shared.take_samples()

    def _begin(self, weights: list[torch.Tensor], places: Sequence[int], fragment: int | None = None) -> None:
        """The place after the parameters is the header's."""
        shared = self._shared
        samples = self._take_samples() - self._samples_ahead
        self._samples_ahead = max(1 - samples, 0)
        shared.begin(max(samples, 1), fragment)
        workers = self._worker.live_workers
        for at in reversed(places):
            if at == len(weights):
                shared.unused([at])
                continue
            change = torch.sub(self._as_read(at), weights[at], out=shared.outgoing[at])
            if (gain := self._gains[at].at(workers, self._replica.steps)) != 1:
                change.mul_(gain)
            shared.ready(at)

    def _as_read(self, at: int) -> torch.Tensor:
        """With the rounding of the parameter's type, which is no step."""
        as_read, precision = self._shared.incoming[at], self._shared.weights[at].dtype
        return as_read if precision == torch.float32 else as_read.to(precision).float()

    def _finish(self) -> _core.StepResult:
        result = self._shared.finish()
        self.is_sync_due |= result._cut_due
        if result.chunks_refused:
            self._drop_bad_state()
        return result

    def show_weights(self, are_predicted: bool = False) -> None:
        """An edited parameter stays as it is, and so does the knowledge of what it was."""
        shared, held, has_copies = self._shared, self.edits.held, bool(self._copies)
        for at, as_read in enumerate(shared.incoming):
            if at in held:
                as_read.copy_(held[at])
            else:
                self._show(at, as_read, has_copies)
        self._replica.samples, self.holds_prediction, self.stored = shared.table.samples, are_predicted, None

    def _show(self, at: int, weights: torch.Tensor, has_copies: bool) -> None:
        parameter = self._shared.weights[at]
        for copy in self._copies.of(self._shared.parameters[at]) if has_copies else ():
            copy.add_((weights.to(parameter.dtype).float() - parameter.detach()).to(copy))
        parameter.data.copy_(weights)

    def show_stored(self) -> None:
        """In the place of the prediction, until show_prediction(). A script may have put a backup of that back."""
        shared = self._shared
        if self.stored is None:
            self.holds_prediction = False
            memory = [torch.empty_like(each) for each in shared.incoming] if self.has_steps else shared.outgoing
            self.stored = StoredWeights(shared, self.edits, memory)
        self._swap(self.stored, to_stored=True)

    def show_prediction(self) -> None:
        if self.stored is not None:
            self._swap(self.stored, to_stored=False)
            self.stored, self.holds_prediction = None, True

    def _swap(self, stored: StoredWeights, to_stored: bool) -> None:
        for at, weights in stored.change_to(to_stored, self._after_last_step):
            self._show(at, weights, bool(self._copies))
        self._replica.sharding.reshard()

    def take_as_read(self, at: int, weights: torch.Tensor) -> None:
        """Moves a parameter, and what it was read as, so that the move is neither an edit nor a step."""
        shared, last = self._shared, self._after_last_step[at]
        moved = torch.where(shared.weights[at] != weights, weights, last)
        if self.has_steps:
            shared.incoming[at].add_(moved - last)
        last.copy_(moved)
        self._show(at, weights, bool(self._copies))

    def take_routine_edits(self) -> bool:
        """Makes them a part of the next push, at 1/P each. Returns False if an edit must reach the job whole."""
        before = self._after_last_step
        changes = {at: self.edits.change(at, before[at]) for at in self.edits.find(before)}
        verdicts = [self.edits.is_routine(at, self._replica.steps, change) for at, change in changes.items()]
        if not all(verdicts):
            return False
        for at, change in changes.items():
            if self._may_look_ahead and not self.edits.is_rounding(at, change):
                self._on_routine_edit(at)
            if (gain := self._gains[at].at(self._worker.live_workers, self._replica.steps + 1)) not in (0, 1):
                self._shared.incoming[at].add_(change, alpha=1 - 1 / gain)
        if changes:
            self._remember()
        self.edits.history.record(self._replica.samples)
        return True

    def undo_edits(self) -> None:
        self.edits.undo(self._after_last_step)

    def hold_edits(self) -> None:
        self.edits.hold(self._after_last_step, self._replica.samples)

    def _drop_bad_state(self) -> None:
        """It would spoil every later push."""
        state = self._optimizer.state if self._optimizer else {}
        spoilt = []
        for name, parameter in self._replica.trained.items():
            tensors = [local(value) for value in state.get(parameter, {}).values() if isinstance(value, torch.Tensor)]
            for tensor in tensors:
                if not tensor.isfinite().all():
                    tensor.nan_to_num_(0, 0, 0)
                    spoilt.append(name)
        if spoilt:
            log.warning("the optimizer's state for '%s' was not finite, and those numbers are now 0", spoilt[0])


def copies_of(shared: Shared) -> dict[str, NDArray[np.float32]]:
    triples = zip(shared.names, shared.weights, shared.incoming, strict=True)
    return {name: flat_copy(parameter, view.stride()) for name, parameter, view in triples}
