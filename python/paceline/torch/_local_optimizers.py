"""With local steps or gossip each worker's optimizers have a state of their own, and a checkpoint holds them all."""

from collections.abc import Sequence
from typing import Any

import torch

from paceline.torch import _optimizers
from paceline.torch._replica import Replica


class LocalOptimizers:
    """Keeps the other workers' states on the one that writes or reads the file, for as long as a sync lasts."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.are_own = replica.method.steps_per_push > 1 or replica.method.consistency == "gossip"
        self.by_rank: dict[int, dict[str, Any]] = {}
        self.are_from_file = False
        self.era = 0  # In which this worker was last given its state from a file.

    def export(self) -> dict[str, Any]:
        """This worker's."""
        replica = self._replica
        is_optimizer = {name for name, each in replica.extras.items() if isinstance(each, torch.optim.Optimizer)}
        state = {name: _optimizers.plain(replica.extras[name].state_dict()) for name in is_optimizer}
        return replica.export_optimizer() | {"state": state, "unnamed": replica.unnamed.export()}

    def take(self, state: dict[str, Any]) -> None:
        self._replica.take_optimizers(state)
        self.era = self._replica.era

    def for_file(self) -> list[dict[str, Any]]:
        """By place, after the writer's, which is the first."""
        return [state for _, state in sorted(self.by_rank.items())]

    def take_file(self, states: Sequence[dict[str, Any]], other_ranks: Sequence[int]) -> None:
        """A worker beyond those gets the reader's."""
        self.by_rank = dict(zip(other_ranks, states, strict=False)) if self.are_own else {}
        self.are_from_file = True

    def forget(self) -> None:
        self.by_rank, self.are_from_file = {}, False
