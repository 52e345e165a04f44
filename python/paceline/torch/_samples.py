"""Counts the samples that a worker has trained on, among all that it has passed through the model."""

from dataclasses import dataclass


@dataclass
class Pass:
    """A call of the wrapper, with gradients enabled."""

    samples: int
    is_training: bool
    averages: bool
    has_backward: bool = False


class Samples:
    """Validation and saliency maps may have gradients too. So of the passes since the last exchange, only those of the
    likeliest kind count: with a backward pass and in training mode, or else the first, or else the second.
    """

    def __init__(self) -> None:
        self._counts = [0, 0, 0, 0]
        self._last_backward = Pass(0, True, True)

    def on_forward(self, call: Pass) -> None:
        if call.is_training:
            self._counts[2] += call.samples
        else:
            self._counts[3] = call.samples

    def on_backward(self, call: Pass) -> None:
        if not call.has_backward:
            call.has_backward = True
            self._counts[0 if call.is_training else 1] += call.samples
            self._last_backward = call

    def on_failed_backward(self) -> None:
        call, self._last_backward = self._last_backward, Pass(0, True, True)
        kind = 0 if call.is_training else 1
        self._counts[kind] = max(self._counts[kind] - call.samples, 0)

    @property
    def count(self) -> int:
        return next(filter(None, self._counts), 0)

    def clear(self) -> None:
        self._counts = [0, 0, 0, 0]
