"""Tells the report how many collectives the script itself makes, whose waits would otherwise pass for compute."""

import contextlib

import torch.distributed as dist

from paceline._session import Session

_FACT = "collectives per step"  # The report's verdict knows this name.
_FIRST_CHECK = 4  # In steps. Each later one is twice as far.


def _count() -> int:
    """On the default group. Some backends keep none."""
    if dist.is_available() and dist.is_initialized():
        with contextlib.suppress(RuntimeError):
            return int(dist.group.WORLD._get_sequence_number_for_group())
    return 0


class Collectives:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._steps = -1  # Since the first, before which a script sets things up.
        self._count_at_first = 0
        self._next_check = _FIRST_CHECK

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == 0:
            self._count_at_first = _count()
        elif self._steps == self._next_check:
            self._next_check *= 2
            if (count := _count() - self._count_at_first) > 0:
                self._session.record(_FACT, f"{count / self._steps:.3g}", 0)
