"""The job's stored weights, fetched to stand in the place of a prediction for a while."""

from collections.abc import Iterator

import torch

from paceline.torch._edits import Edits
from paceline.torch._shared import Shared


class StoredWeights:
    """Each number of the table's incoming side is the stored one or the predicted one, and `memory` has the other."""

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

    def change_to(self, stored: bool, last: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields parameters, and the values to give them. `last` has the weights as the last step left them.

        Steps that are not pushed yet carry over. An edited number stays, and so does what it was read as.
        """
        shared, edits = self._shared, self._edits
        edited = {at for at in edits.find(last) if not edits.is_rounding(at, edits.change(at, last[at]))}
        has_changed = False
        for at, (parameter, as_read) in enumerate(zip(shared.parameters, shared.incoming, strict=True)):
            mask = (self._is_stored[at] != stored) & (parameter == last[at] if at in edited else True)
            if not mask.any():
                continue
            edits.before_replacing(at, last[at])
            steps = None if last[at] is as_read else last[at] - as_read.to(parameter.dtype)
            self._swap(at, mask)
            if steps is not None:
                last[at].copy_(torch.where(mask, steps + as_read.to(parameter.dtype), last[at]))
            yield parameter, torch.where(mask, last[at], parameter.detach())
            has_changed = True
        if has_changed and not edited:
            edits.history.note(shared.table.samples)
