"""Averages gradients while backward runs, as DistributedDataParallel does."""

import functools
import zlib
from collections.abc import Callable, Iterable

import torch

from paceline import _core
from paceline._errors import InputError
from paceline.torch._notes import Notes, Tally
from paceline.torch._replica import Replica
from paceline.torch._shared import Shared


def _after_backward(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Averager:
    """A gradient is copied into the table as it is made, and the mean that comes back is a view of the table."""

    def __init__(
        self, worker: _core.Worker, replica: Replica, shared: Shared, notes: Notes, meet: Callable[[], None]
    ) -> None:
        self._worker, self._replica, self._shared, self._notes, self._meet = worker, replica, shared, notes, meet
        self.leads = False
        self.is_repairing = False
        self.accumulates = False
        self._cut_due = False
        self._has_stepped = True  # Since the last round.
        self._last_round = 0
        self._samples = 0
        self._owes_a_round = False
        self._end_is_queued = False
        self._sent: set[int] | None = None  # While a round is open.
        # Reentrant checkpoints make the gradient of a shared parameter in parts, so it must wait for the end.
        self._in_parts: set[int] = set()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, at))
            for at, parameter in enumerate(shared.parameters)
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def wants_to_meet(self) -> bool:
        """Only where a newcomer can fall in: after the optimizer's step and whatever follows it."""
        if not self._has_stepped or self._owes_a_round or _is_in_backward():
            return False
        replica = self._replica
        replica.switch_reason = replica.switch_reason or replica.method.reason_to_switch(replica.samples, [])
        return self._cut_due or replica.wants_switch

    def before_pass(self, samples: int) -> None:
        if not _is_in_backward():
            self._recover()
            self._samples += samples

    # An inner backward pass, as of a reentrant checkpoint, would end too early; the outputs' is the outermost.
    def after_pass(self, outputs: Iterable[torch.Tensor]) -> None:
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(self._on_output)

    def before_step(self) -> None:
        self._recover()
        if self._owes_a_round:
            self._end_round()

    def after_step(self) -> None:
        self._has_stepped = True
        self._replica.lineage = zlib.crc32(self._notes.header(), self._last_round % 2**32)

    def before_meeting(self) -> None:
        """A cut may overwrite the table."""
        if not self.is_repairing:
            self._recover()
        for parameter, view in zip(self._shared.parameters, self._shared.incoming, strict=True):
            if parameter.grad is not None and parameter.grad.data_ptr() == view.data_ptr():
                parameter.grad = parameter.grad.clone()
        self._cut_due = False

    def _recover(self) -> None:
        """From a backward pass that raised, and so never came to its end. The others wait for that round."""
        self._end_is_queued = False
        if self._sent is not None:
            self._end_round()

    def _on_output(self, _: torch.Tensor) -> None:
        self._owes_a_round = True
        self._queue_end()

    def _queue_end(self) -> None:
        if not self._end_is_queued and not self.accumulates:
            self._end_is_queued = True
            _after_backward(self._on_end)

    def _on_end(self) -> None:
        self._end_is_queued = False
        if self._sent is not None or any(self._shared.parameters[at].grad is not None for at in self._in_parts):
            self._end_round()

    def _on_gradient(self, at: int, parameter: torch.Tensor) -> None:
        self._owes_a_round = True
        if self.accumulates:
            return
        self._queue_end()
        if self._sent is not None and at in self._sent:
            self._in_parts.add(at)
        if at in self._in_parts or parameter.grad is None:
            return
        sent = self._open_round()
        self._shared.outgoing[at].copy_(self._take_gradient(at))
        sent.add(at)
        self._shared.ready(at)

    def _open_round(self) -> set[int]:
        if self._sent is None:
            self._before = self._shared.table.clock, self._shared.table.samples
            self._shared.table.begin(1)  # All count alike, as under DDP.
            self._sent = set()
        return self._sent

    def _take_gradient(self, at: int) -> torch.Tensor:
        parameter = self._shared.parameters[at]
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if gradient.layout != torch.strided:
            raise InputError(f"'{self._shared.names[at]}' has a sparse gradient, which is not supported")
        return gradient.detach()

    def _end_round(self) -> None:
        shared = self._shared
        sent = self._open_round()
        unused, grown = [], {}
        for at, parameter in enumerate(shared.parameters):
            if at in sent and parameter.grad is not None:
                grown[at] = self._take_gradient(at)
            elif parameter.grad is not None:
                shared.outgoing[at].copy_(self._take_gradient(at))
            elif at not in sent:
                unused.append(at)
        tally = self._exchange(unused, bool(grown))
        if tally.again:
            for at, rest in grown.items():
                shared.outgoing[at].add_(rest)
            tally = self._exchange(unused, False)

        for parameter, mean, is_used in zip(shared.parameters, shared.incoming, tally.used.tolist(), strict=True):
            if is_used:
                parameter.grad = mean.detach() if parameter.dtype == torch.float32 else mean.to(parameter.dtype)
        self._replica.samples += tally.samples
        self._samples = 0
        self._owes_a_round = self._has_stepped = False
        if tally.has_drifted:
            self._worker.call_cut()

    def _exchange(self, unused: list[int], again: bool) -> Tally:
        shared = self._shared
        while True:
            self._open_round()
            self._sent = None
            clock, samples = self._before
            for at in unused:
                shared.table.unused(at)
            self._notes.write(shared.outgoing_notes, clock, self._samples, again, unused, self.leads)
            result = shared.finish()
            if not result.incomplete:
                self._cut_due |= result._cut_due
                self._last_round = clock
                return self._notes.read(shared.incoming_notes, clock, shared.table.samples - samples, self.leads)
            self.is_repairing = True  # A shard is lost. Our gradients are still in the table.
            self._meet()
            self.is_repairing = False
