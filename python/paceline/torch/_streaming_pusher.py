"""Streaming DiLoCo: the model's fragments take turns, and each travels while the worker takes its next steps."""

import contextlib
import functools

import torch

from paceline import _core
from paceline._errors import Error
from paceline._session import Session
from paceline.torch._pusher import Pusher
from paceline.torch._replica import Replica
from paceline.torch._shared import Shared


def _finish_any_step(table: _core.Table) -> None:
    """A worker cannot leave in the middle of one."""
    with contextlib.suppress(Error):
        table.finish()


class StreamingPusher(Pusher):
    """The answer replaces the weights that were sent, and the steps since then stay. So each step counts once.

    Both sides of the table are in use while a fragment travels, so what the last step left has memory of its own.
    """

    def __init__(self, session: Session, replica: Replica, shared: Shared) -> None:
        super().__init__(session.worker, replica, shared)
        self._remembered = [torch.empty_like(each) for each in shared.incoming]
        self._places: list[list[int]] = [[] for _ in range(replica.method.fragment_count)]
        for at in range(len(shared.weights) + 1):
            self._places[shared.table.fragment_of(at)].append(at)
        self._next_fragment = 0  # All workers start again from 0 at a sync.
        self._sent: dict[int, torch.Tensor] = {}  # The weights behind the change that travels.
        self._is_under_way = False  # Or else its answer only waits to be merged.
        self._uncounted_samples = 0
        self._last_samples = 0
        session.lifetime.when_dropped = functools.partial(_finish_any_step, shared.table)

    def skip_step(self) -> None:
        self.skipped_steps += 1
        self._local_steps += 1
        with self._shared.waiting.lock:
            self._push_if_due()

    def end_clock(self) -> None:
        if self._is_under_way:
            return self._take_answer()
        self._next_fragment = (self._next_fragment + 1) % len(self._places)
        return super().end_clock()

    def _take_answer(self) -> None:
        """A fragment that is not finite has spoilt the others, and only a sync replaces them all at once."""
        self._is_under_way = False
        if self._finish().chunks_refused:
            self._worker.call_cut()
            self.is_sync_due = True

    def _push_if_due(self) -> None:
        self._remember()
        if samples := self._shared.take_samples():
            self._uncounted_samples, self._last_samples = self._uncounted_samples + self._last_samples, samples
        steps, fragments, fragment = self._replica.method.steps_per_push, len(self._places), self._next_fragment
        if self._local_steps < (fragment + 1) * steps // fragments - fragment * steps // fragments:
            return
        has_copies = bool(self._copies)
        for at in self._merge():
            self._show(at, self._remembered[at], has_copies)
        if self.is_sync_due:
            return
        self._local_steps, self._next_fragment = 0, (fragment + 1) % fragments
        self._begin(self._remembered, self._places[fragment], fragment)
        self._is_under_way = True
        self._sent = {at: self._remembered[at].clone() for at in self._places[fragment] if at < len(self._remembered)}

    def _take_samples(self) -> int:
        """The last batch is kept back, since a push is weighed by its samples, and a flush may come at once."""
        samples, self._uncounted_samples = self._uncounted_samples, 0
        return samples

    def _merge(self) -> list[int]:
        """Returns the places that have changed."""
        if self._is_under_way:
            self._take_answer()
        sent, self._sent = self._sent, {}
        for at, before in sent.items():
            merged = self._remembered[at].sub_(before).add_(self._as_read(at))
            if (precision := self._shared.weights[at].dtype) != torch.float32:
                merged.copy_(merged.to(precision))
        self._replica.samples = self._shared.table.samples
        return list(sent)

    def flush(self) -> None:
        self._merge()
        self._uncounted_samples += self._last_samples
        self._last_samples = self._next_fragment = 0
        super().flush()

    def before_exit(self) -> None:
        _finish_any_step(self._shared.table)

    def take_as_read(self, at: int, weights: torch.Tensor) -> None:
        if at not in self._sent:
            return super().take_as_read(at, weights)
        last = self._remembered[at]
        moved = torch.where(self._shared.weights[at] != weights, weights, last)
        self._sent[at].add_(moved - last)
        last.copy_(moved)
        return self._show(at, weights, bool(self._copies))
