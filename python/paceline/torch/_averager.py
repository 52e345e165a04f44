"""Averages gradients while backward runs, as DistributedDataParallel does."""

import dataclasses
import functools
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable

import torch

from paceline import _core
from paceline._errors import InputError
from paceline.torch._gradient_views import GradientViews
from paceline.torch._replica import Replica
from paceline.torch._round_header import Contribution, RoundHeader, Totals
from paceline.torch._samples import Pass
from paceline.torch._sharded import local_gradient
from paceline.torch._shared import Shared

_FIRST_STEPS = 3  # By then a buffer that changes in every step has shown that.
_OUT_OF_STEP = (
    "some workers made a backward pass that the others did not, and it would be mixed into their next step; for one "
    "that is no training, such as a saliency map, call model.module and clear the gradients afterwards"
)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _on_gradient(owner: "weakref.ref[Averager]", at: int, parameter: torch.Tensor) -> None:
    """The parameters may outlive a job that the script has dropped."""
    if averager := owner():
        averager.on_gradient(at, parameter)


def _remove(hooks: Iterable[torch.utils.hooks.RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


class Averager:
    """As under DDP, a call of the wrapper arms the next backward pass, and any other pass is the worker's own.

    A step averages whatever has not been averaged by then.
    """

    def __init__(self, worker: _core.Worker, replica: Replica, shared: Shared, header: RoundHeader) -> None:
        self._worker, self._replica, self._shared, self._header = worker, replica, shared, header
        # After a switch the table holds weights for good, so a mean that the script had kept could not be put back.
        gives_views = replica.method.consistency != "switch" and not replica.sharding.is_sharded
        self._views = GradientViews(shared, gives_views)
        self.leads = False
        self.workers = 1
        self.is_armed = False
        self.is_always_armed = False  # The script trains without calling the wrapper.
        self.is_sync_due = False
        self._rounds = 0  # Since the last step.
        self._steps = 0
        self._is_evaluating = False  # As of the last backward pass, and the next as of the last round.
        self._was_evaluating = False
        self._last_round = 0
        self.has_own_gradients = False  # That no round has averaged.
        self._last_own: tuple[torch.Tensor, weakref.ref[torch.Tensor]] | None = None  # A parameter, and its gradient.
        self._has_new_gradients = False  # From this backward pass.
        self._has_grown = False  # A gradient has, since it left.
        self._has_backward = False  # Through the wrapper's outputs, since the last step.
        self._end: weakref.ref[Callable[[], None]] | None = None
        self._sent: dict[int, None] | None = None  # While a round is open, and in the order that they came in.
        self._push_order: list[int] | None = None  # That all workers have taken since the last sync.
        self._before = (0, 0)  # The table's clock and samples as it opened.
        # Reentrant checkpoints make the gradient of a shared parameter in parts, so it must wait for the end.
        self._in_parts: set[int] = set()
        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(_on_gradient, weakref.ref(self), at))
            for at, parameter in enumerate(shared.parameters)
        ]
        self._remove_hooks = weakref.finalize(self, _remove, hooks)

    def stop(self) -> None:
        self._remove_hooks()
        self._views.detach()

    def before_fork(self) -> None:
        """The table's memory would be shared with the child."""
        if self._sent is None and self._shared.home.gpu is None:
            self._views.detach()

    @property
    def wants_to_sync(self) -> bool:
        """Only where a newcomer can fall in: after the optimizer's step and whatever follows it."""
        if self._rounds > 0:
            return False
        replica = self._replica
        replica.consider_switch(replica.losses[-1:])  # Whether they have settled is judged when one is reported.
        return self.is_sync_due or replica.wants_switch

    def on_output(self, call: Pass) -> None:
        """An inner backward pass, as of a reentrant checkpoint, would end too early; the outputs' is the outermost."""
        self.recover()
        self._has_backward = self._has_backward or call.is_training
        self._is_evaluating = not call.is_training
        if call.averages:
            self._queue_end()

    @property
    def keeps_own_gradients(self) -> bool:
        """Whether those of a pass outside the wrapper are still there, and were not cleared or replaced."""
        if not self.has_own_gradients or self._last_own is None:
            return False
        parameter, gradient = self._last_own
        return parameter.grad is not None and parameter.grad is gradient()

    def before_step(self) -> None:
        self.recover()
        if self._rounds > 0 and not self.has_own_gradients:
            return
        has_gradients = any(parameter.grad is not None for parameter in self._shared.parameters)
        if has_gradients or (self._has_backward and self._rounds == 0):
            self._end_round(is_late=True)

    def after_step(self) -> None:
        self._rounds = 0
        self._has_backward = self.has_own_gradients = self._was_evaluating = self.is_armed = False
        self._steps += 1
        self._replica.lineage = zlib.crc32(self._header.pack_settings(), self._last_round % 2**32)

    def before_sync(self) -> None:
        """A cut may overwrite the table."""
        self.recover()
        self._views.protect(with_gradients=True)
        self._was_evaluating = False
        self.is_sync_due = False

    def after_sync(self) -> None:
        self._views.restore()
        self._header.take_buffers_as_shared()
        self._push_order = None

    @property
    def _is_end_queued(self) -> bool:
        """A backward pass that raises drops its callbacks."""
        return self._end is not None and self._end() is not None

    def recover(self) -> None:
        """From a backward pass that raised. Its round counts for nothing, and the others make theirs again."""
        if self._sent is None or self._is_end_queued:
            return
        unused = [at for at in range(len(self._shared.parameters)) if at not in self._sent]
        self._views.detach()
        self._exchange(Contribution(unused, again=True), 1)
        self._shared.samples.on_failed_backward()
        self._views.restore()
        self._has_backward = False

    def _queue_end(self) -> None:
        if not self._is_end_queued:
            self._has_new_gradients = self._has_grown = False
            self._queue_callback(is_last=not self._replica.sharding.is_sharded)

    def _queue_callback(self, is_last: bool) -> None:
        """FSDP2 makes its last gradients in a callback of its own, so ours must come after all that are queued."""
        callback = functools.partial(self._on_end) if is_last else functools.partial(self._queue_callback, True)
        self._end = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _on_end(self) -> None:
        self._end = None
        if self._has_new_gradients:  # torch.autograd.grad() leaves none.
            self._end_round(is_late=False)

    def on_gradient(self, at: int, parameter: torch.Tensor) -> None:
        if not self._is_end_queued:
            self.recover()
            # In a pipeline, FSDP2 makes the gradients after the backward passes.
            if not ((self.is_armed or self.is_always_armed) and is_in_backward()):
                self.has_own_gradients = True
                self._last_own = None if parameter.grad is None else (parameter, weakref.ref(parameter.grad))
                return
            self._queue_end()
        self.has_own_gradients = self._has_new_gradients = True
        if self._sent is not None and at in self._sent:
            self._in_parts.add(at)
            self._has_grown = True
        gradient = parameter.grad
        # A hook of the script's may yet change the gradient.
        if gradient is None or at in self._in_parts or len(parameter._post_accumulate_grad_hooks) > 1:
            return
        sent = self._open_round(1)
        self._stage(at, gradient, is_from_autograd=True)
        sent[at] = None
        self._shared.ready(at)

    def _open_round(self, weight: int) -> dict[int, None]:
        if self._sent is None:
            self._views.protect(with_gradients=False)
            self._before = self._shared.table.clock, self._shared.table.samples
            self._shared.begin(weight)
            self._sent = {}
        return self._sent

    def _stage(self, at: int, gradient: torch.Tensor, is_from_autograd: bool) -> None:
        if gradient.layout != torch.strided:
            raise InputError(f"'{self._shared.names[at]}' has a sparse gradient, which is not supported")
        self._views.stage(at, local_gradient(self._shared.parameters[at]), is_from_autograd)

    def _stage_all(self, skipped: Collection[int]) -> list[int]:
        """Returns those that have no gradient."""
        unused = []
        for at, parameter in enumerate(self._shared.parameters):
            if at in skipped:
                continue
            if (gradient := parameter.grad) is None:
                unused.append(at)
            else:
                self._stage(at, gradient, is_from_autograd=False)
        return unused

    def _end_round(self, is_late: bool) -> None:
        shared, replica = self._shared, self._replica
        replica.embeddings.before_round()
        sent = self._open_round(1)  # All workers count alike, as under DDP.
        unused = self._stage_all(sent)
        is_extra = self._was_evaluating or (is_late and self._rounds > 0)
        has_grown = self._has_grown and not is_late
        own = Contribution(unused, shared.samples.count, has_grown, self._rounds == 0, is_extra, self._new_order(sent))
        totals = self._exchange(own, 1)
        if has_grown:
            own = dataclasses.replace(own, unused=self._stage_all(set()), again=False)
        while totals.again:
            totals = self._exchange(own, 1)
        if totals.is_out_of_step:
            self._worker.refuse(_OUT_OF_STEP)

        for at, is_used in enumerate(totals.used.tolist()):
            if is_used:
                self._views.give_mean(at)
        self._views.restore()
        replica.embeddings.after_round(self.workers)
        replica.samples += totals.samples
        self._worker.set_samples(replica.samples)
        shared.take_samples()
        self._rounds += 1
        self._was_evaluating = self._is_evaluating
        self.has_own_gradients = self.is_armed = False
        if totals.wants_sync:
            self._worker.call_cut()

    def _new_order(self, sent: Collection[int]) -> list[int] | None:
        """The one in which this backward pass has finished the gradients, if the leader has news of that."""
        if not (self.leads and sent):
            return None
        order = [*sent, *(at for at in reversed(range(len(self._shared.parameters))) if at not in sent)]
        return None if order == self._push_order else order

    def skip_round(self, counts: bool) -> None:
        """Takes part with no gradient. If it `counts`, the others' sum is divided by a number that includes it."""
        self.recover()
        self._views.protect(with_gradients=True)
        leads, self.leads = self.leads, False  # Its buffers and settings are out of date.
        own = Contribution(list(range(len(self._shared.parameters))))
        while self._exchange(own, int(counts)).again:
            pass
        self._views.restore()
        self.leads = leads
        self._rounds += 1

    def share_buffers(self) -> None:
        """Before a pass, which under DDP sees the leader's."""
        if self._header.pass_needs_buffers(is_starting=self._steps < _FIRST_STEPS):
            self._views.protect(with_gradients=True)
            if self._exchange(Contribution(list(range(len(self._shared.parameters))), again=True), 1).wants_sync:
                self._worker.call_cut()
            self._views.restore()

    def _exchange(self, own: Contribution, weight: int) -> Totals:
        shared = self._shared
        self._open_round(weight)
        self._sent = None
        clock, samples = self._before
        shared.unused(own.unused)
        self._header.write(shared.outgoing_header, clock, own, self.leads)
        result = shared.finish()
        self.is_sync_due |= result._cut_due
        if result.chunks_dropped:  # A rank that was to sum for its host has not. All ranks are told so.
            return self._exchange(own, weight)
        self._last_round = clock
        totals = self._header.read(shared.incoming_header, clock, shared.table.samples - samples, self.leads)
        if totals.push_order is not None:
            self._push_order = totals.push_order
            shared.table.set_push_order(totals.push_order)
        return totals

    def forget_rounds(self) -> None:
        """It has been given the leader's state."""
        self._rounds = 0
        self._has_backward = False
