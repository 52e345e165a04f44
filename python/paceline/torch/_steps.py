"""Follows a script's passes and steps, and has its worker exchange or sync when they call for it."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from paceline._errors import Error, InputError, log
from paceline.torch._averager import Averager, is_in_backward
from paceline.torch._collectives import Collectives
from paceline.torch._look_ahead import LookAhead
from paceline.torch._member import Call, CallResult, Member, lone_call_error
from paceline.torch._optimizers import is_only_making_state, parameters_of
from paceline.torch._pusher import Pusher
from paceline.torch._replica import is_ignored, outside_error
from paceline.torch._samples import Pass

# With no optimizer's step in so many passes, the script may have begun to update the weights itself.
_MOST_ACCUMULATED_PASSES = 32

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_open: "weakref.WeakValueDictionary[int, Steps]" = weakref.WeakValueDictionary()


def open_jobs() -> list["Steps"]:
    """This process's, in the order of prepare()."""
    return [steps for reference in _open.valuerefs() if (steps := reference()) is not None]


def _jobs_that_follow(optimizer: torch.optim.Optimizer) -> list["Steps"]:
    has_no_rate = all(not torch.is_tensor(rate := group.get("lr")) and rate == 0 for group in optimizer.param_groups)
    return [] if has_no_rate and is_only_making_state() else open_jobs()


@torch.compiler.disable
def _before_any_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    for steps in _jobs_that_follow(optimizer):
        args, kwargs = steps.before_step(optimizer, args, kwargs)
    return args, kwargs


@torch.compiler.disable
def _after_any_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for steps in _jobs_that_follow(optimizer):
        steps.after_step(optimizer)


def _before_fork() -> None:
    for steps in open_jobs():
        if isinstance(steps.member.engine, Averager):
            steps.member.engine.before_fork()


@functools.cache
def _install_hooks() -> None:
    """For every optimizer, since a script may make another at any time."""
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)
    os.register_at_fork(before=_before_fork, after_in_child=_open.clear)


@dataclass(frozen=True)
class _Coverage:
    """What an optimizer has to do with the model."""

    ids: tuple[int, ...]  # Of all its parameters.
    places: list[int]  # In the table.
    is_ours: bool
    unknown: list[torch.Tensor]  # To the job.


class Steps:
    """A step of the job is the first that any optimizer of the model takes after a batch."""

    def __init__(self, member: Member) -> None:
        self.member, self._replica, self._shared = member, member.replica, member.shared
        self.thread = threading.get_ident()  # The script's.
        self.is_replaced = False  # By a later prepare() of the same parameters.
        self.has_uncounted_step = False
        self.passes = 0  # For training, since the last step.
        self._last_pass: Pass | None = None  # Of any kind, since then.
        self._coverages: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Coverage] = weakref.WeakKeyDictionary()
        self._stepped: set[int] = set()  # The optimizers that have, since the last batch.
        self._depth = 0  # An optimizer's step may call another's.
        self._ends_batch = False
        self._is_in_closure = False
        self._has_backward = False  # Since the last look for an update by hand.
        self._has_other_step = False  # Of an optimizer that has nothing of the model's, since then.
        self._updates_by_hand = 0  # Since an optimizer's last step.
        self._checksum: int | None = None  # Of the weights at that look.
        self._trains_in_eval_mode = False
        self._versions = self._sum_of_versions()
        self._was_edited = False
        self._has_unseen_edit = True  # A script loads its own checkpoint before the first batch.
        self.look_ahead = LookAhead(member, self._on_use_of_weights)
        self._collectives = Collectives(member.session)
        _open[id(self)] = self
        _install_hooks()
        member.session.before_leaving = self._stop
        self._replica.embeddings.keep_alive(self)

    def _stop(self, at_exit: bool) -> None:
        if not at_exit:
            self.follow_update_by_hand()
        _open.pop(id(self), None)
        try:
            self.member.stop(at_exit)
        finally:
            self.look_ahead.follow()

    def end_for_next_job(self) -> None:
        """That one starts from all workers' steps, or from this worker's weights if this job has failed."""
        self.is_replaced = True
        try:
            self.make_call(Call("join"))
            self.member.session.close_in_background()
        except Error as error:
            log.warning("the model's earlier job had failed: %s", error)
            self.halt(error)

    def halt(self, error: BaseException) -> None:
        """Drops out as a dying process would, and the model is then a plain one."""
        self.member.session.lifetime.halt(error)
        self._stop(at_exit=True)

    @property
    def may_sync(self) -> bool:
        """From another thread, while the script's waits. A gradient from slightly mixed weights is only stale."""
        return self._depth == 0 and (self.passes == 0 or isinstance(self.member.engine, Pusher))

    def make_call(self, call: Call) -> CallResult:
        self.follow_update_by_hand()
        result = self.member.make_call(call)
        self.look_ahead.follow()
        self._align_within_replica()
        self._replica.sharding.reshard()
        self._checksum, self._has_unseen_edit = None, not self._stepped
        return result

    @torch.inference_mode(False)
    def _align_within_replica(self) -> None:
        engine, shared = self.member.engine, self._shared
        for name, weights in self._replica.sharding.broadcast_replicated():
            at = shared.places[name]
            with shared.waiting.lock:
                engine.take_as_read(at, weights) if isinstance(engine, Pusher) else shared.weights[at].data.copy_(
                    weights
                )

    def _on_use_of_weights(self, evaluates: bool) -> None:
        """A pass without gradients between a forward and a backward pass is a part of the step, as a teacher's is."""
        with self._shared.waiting.lock:
            is_in_batch = (
                self._last_pass is not None and self._last_pass.is_training and not self._last_pass.has_backward
            )
            is_busy = self._depth > 0 or is_in_backward() or self._shared.waiting.since is not None
            if is_busy or (evaluates and is_in_batch):
                return
            if self._checksum is not None and self._checksum != self._replica.weights_checksum():
                self.follow_update_by_hand()
            self.look_ahead.show_stored()
            self._checksum = self._checksum and self._replica.weights_checksum()

    def _show_prediction(self) -> None:
        if self.look_ahead.show_prediction():
            self._checksum = self._checksum and self._replica.weights_checksum()

    def arm(self, averages: bool) -> None:
        if isinstance(self.member.engine, Averager):
            self.member.engine.is_armed = averages

    def before_pass(self, call: Pass, is_in_join: bool) -> None:
        if is_in_backward():  # A checkpoint makes it again.
            return
        member, replica = self.member, self._replica
        self.thread = threading.get_ident()
        replica.require_same_form()
        if not self._is_in_closure:
            self._depth = 0  # A step that raised never came to its end.
            self.follow_update_by_hand()
        engine = member.engine
        if isinstance(engine, Averager):
            engine.recover()
            engine.is_always_armed = False
        if call.is_training or self._trains_in_eval_mode:
            self._show_prediction()
        if self.passes == 0 and (call.is_training or self._trains_in_eval_mode):
            self._before_batch()
        if isinstance(member.engine, Averager) and (call.averages or not is_in_join):  # Or joined ranks stay out.
            last = self._last_pass
            if (member.engine.is_armed and last is not None) or (call.is_training and (last is None or last.averages)):
                member.engine.share_buffers()
        with self._shared.waiting.lock:
            self.passes += call.is_training or self._trains_in_eval_mode
        self._shared.samples.on_forward(call)

    def _before_batch(self) -> None:
        member = self.member
        if member.lone_call:
            raise InputError(lone_call_error(member.lone_call))
        if isinstance(member.engine, Averager) and member.engine.wants_to_sync:
            member.sync()
        if self._has_unseen_edit:
            self._share_edits()
        self._replica.unnamed.settle()
        if isinstance(member.engine, Averager):
            versions = self._sum_of_versions()
            is_edited, self._versions = versions != self._versions, versions
            if is_edited and not self._was_edited:  # Perhaps not alike on all ranks.
                member.session.worker.call_cut()
            self._was_edited = is_edited
        if self._checksum is not None:
            self._checksum = self._replica.weights_checksum()

    def _sum_of_versions(self) -> int:
        return sum(parameter._version for parameter in self._shared.parameters)

    def after_pass(self, call: Pass, outputs: Iterable[torch.Tensor]) -> None:
        self.arm(call.averages)
        hook, is_opaque = functools.partial(self._on_output, call), True
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(hook)
                is_opaque = False
        self._has_backward |= is_opaque and any(each.requires_grad for each in self._shared.parameters)
        self._last_pass = call

    def _on_output(self, call: Pass, _: torch.Tensor) -> None:
        if not self.member.has_left:
            if call.is_training:  # The script may have saved since the forward pass.
                self._show_prediction()
            self.member.engine.on_output(call)
            self._shared.samples.on_backward(call)
            self._has_backward = True

    def _coverage_of(self, optimizer: torch.optim.Optimizer) -> _Coverage:
        parameters = parameters_of(optimizer)
        ids, coverage = tuple(map(id, parameters)), self._coverages.get(optimizer)
        if coverage is None or coverage.ids != ids:
            known, held = self._replica.known_ids, set(ids)
            places = [at for at, parameter in enumerate(self._shared.parameters) if id(parameter) in held]
            others = [id(each) for _, each in (*self._replica.frozen.items(), *self._replica.new_parameters())]
            unknown = [each for each in parameters if id(each) not in known and not is_ignored(each)]
            is_ours = bool(places) or not held.isdisjoint(others)
            coverage = self._coverages[optimizer] = _Coverage(ids, places, is_ours, unknown)
        return coverage

    def _require_fit_for_step(self, coverage: _Coverage) -> None:
        if is_in_backward():
            raise InputError(
                "an optimizer steps within backward(), before the gradients are whole or averaged; call step() after it"
            )
        self._replica.require_same_form()
        for parameter in coverage.unknown:
            is_another_jobs = any(id(parameter) in steps._replica.known_ids for steps in open_jobs())
            if parameter.requires_grad and not is_another_jobs:
                self._replica.require_no_new_parameters()
                raise outside_error(parameter)

    def before_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments:
        coverage = self._coverage_of(optimizer)
        self._has_other_step |= not coverage.is_ours
        self._depth += coverage.is_ours
        if not coverage.is_ours or self._depth > 1:
            return args, kwargs
        try:
            self._require_fit_for_step(coverage)
            if (scaler := self._replica.unnamed.look_for_scaler()) is not None:
                self._replica.method.require_fit_for_scaler()
            self._ends_batch = self._last_pass is not None or not self._stepped or id(optimizer) in self._stepped
            self._prepare_step(optimizer, coverage)
            take_gradients = functools.partial(self._take_gradients, optimizer, scaler)
            if not any(map(callable, (*args[1:], *kwargs.values()))):
                take_gradients()
                return args, kwargs
        except BaseException:
            self._depth = 0
            raise

        def wrap(value: Any) -> Any:
            return functools.partial(self._call_closure, value, take_gradients) if callable(value) else value

        return (args[0], *map(wrap, args[1:])), {name: wrap(value) for name, value in kwargs.items()}

    def _prepare_step(self, optimizer: torch.optim.Optimizer, coverage: _Coverage) -> None:
        self._replica.embeddings.enter_into(optimizer, is_in_step=True)
        self._replica.unnamed.settle()
        if isinstance(self.member.engine, Pusher):
            self._show_prediction()
            self.member.engine.take_optimizer(optimizer, coverage.places)
        elif self._ends_batch:
            self.member.has_passing_edits = self._was_edited and self._sum_of_versions() != self._versions
        self._share_edits()
        if isinstance(self.member.engine, Pusher):
            self.member.engine.adjust_settings()

    def _share_edits(self) -> None:
        member = self.member
        self._has_unseen_edit = False
        with self._shared.waiting.lock:
            if not member.may_edit:
                member.undo_edits()
            is_routine = isinstance(member.engine, Averager) or member.engine.take_routine_edits()
        if not is_routine or self._replica.embeddings.has_loaded_rows:
            member.share_edits()

    def _call_closure(self, closure: Callable[..., Any], then: Callable[[], None], *args: Any, **kwargs: Any) -> Any:
        self._is_in_closure = True
        try:
            result = closure(*args, **kwargs)
        finally:
            self._is_in_closure = False
        then()
        return result

    def _take_gradients(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None) -> None:
        if self._ends_batch:
            has_no_pass = self._shared.samples.count == 0 and self._last_pass is None
            self.has_uncounted_step = has_no_pass and any(each.grad is not None for each in self._shared.parameters)
            if self.has_uncounted_step:
                self.member.warn_once(
                    "a step followed no call of the wrapped model, so job.samples cannot count its batch"
                )
            if isinstance(self.member.engine, Averager):
                self.member.engine.is_always_armed |= has_no_pass and self.member.engine.keeps_own_gradients
                self.member.engine.before_step()
        self._replica.embeddings.take_gradients(optimizer, scaler)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._coverage_of(optimizer).is_ours:
            return
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            self._stepped = {id(optimizer)} | (set() if self._ends_batch else self._stepped)
            self._updates_by_hand, self._checksum = 0, None
            self._end_step(self._ends_batch)

    def _end_step(self, ends_batch: bool) -> None:
        member, engine = self.member, self.member.engine
        if self._last_pass is not None:
            self._trains_in_eval_mode = not self._last_pass.is_training
        with self._shared.waiting:
            member.may_edit = True
            self.passes, self._last_pass = 0, None
            self._has_backward = self._has_other_step = False
            self._replica.steps += ends_batch
            with self._replica.embeddings.pushing() as failures:
                if isinstance(engine, Pusher):
                    engine.after_step(ends_batch)
            if isinstance(engine, Pusher):
                if engine.is_sync_due:
                    member.sync()
                self.look_ahead.follow()
            else:
                self._versions = self._sum_of_versions()
                if ends_batch:
                    engine.after_step()
        if self._replica.sharding.is_sharded:
            self._align_within_replica()
        self._collectives.after_step()
        if failures:
            raise failures[0]

    def follow_update_by_hand(self) -> None:
        """As in `p.data -= rate * p.grad`. The first may be the trial step of a method such as SAM, so it waits."""
        has_optimizer = self._stepped and self._updates_by_hand == 0 and self.passes < _MOST_ACCUMULATED_PASSES
        if has_optimizer or self.member.has_left or self._depth > 0:
            return
        before, self._checksum = self._checksum, self._replica.weights_checksum()
        has_backward, self._has_backward = self._has_backward, False
        if before in (None, self._checksum):
            return
        if not has_backward:  # It is an edit, which the next batch looks at.
            self._has_unseen_edit = True
            return
        self._updates_by_hand += 1
        if self._updates_by_hand == 1:
            return
        self._require_fit_for_updates_by_hand()
        if isinstance(self.member.engine, Pusher):
            self.member.engine.take_optimizer(None, range(len(self._shared.parameters)))
        self._replica.steps += self._updates_by_hand == 2
        self._end_step(ends_batch=True)
        self._checksum = self._replica.weights_checksum()

    def _require_fit_for_updates_by_hand(self) -> None:
        self._replica.require_no_new_parameters()
        if self._replica.embeddings:
            raise InputError(
                "the script updates the weights itself, but embeddings on the shards need an optimizer's step"
            )
        has_others = self.member.session.worker.live_workers > 1
        if self._has_other_step and has_others and isinstance(self.member.engine, Pusher):
            raise InputError(
                "the script copies the weights from those of another optimizer, such as master weights, which would "
                "never see the other workers' steps; give the optimizer the model's own parameters, or use bsp"
            )

    def skip_batch(self, counts: bool) -> None:
        """Stands by for a batch that only the others have. If it `counts`, it does so as a gradient of zero."""
        member = self.member
        self.follow_update_by_hand()
        if member.engine.is_sync_due:
            member.sync()
        if isinstance(member.engine, Pusher):
            member.engine.skip_step()
            return
        member.engine.skip_round(counts)
        with self._shared.waiting:
            self._replica.embeddings.end_clocks(int(counts))
