"""The table of a model's trained parameters, and its memory as tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from paceline import _core
from paceline._errors import InputError
from paceline.torch._replica import Replica, dense_strides

TABLE = "model"
_NOTES = "(notes)"


def flat_copy(tensor: torch.Tensor) -> NDArray[np.float32]:
    """On the host, and in the order that a table keeps it in."""
    flat = torch.empty(tensor.numel(), dtype=torch.float32, device="cpu")
    flat.as_strided(tensor.shape, dense_strides(tensor)).copy_(tensor.detach())
    values: NDArray[np.float32] = flat.numpy()
    return values


class Shared:
    """Tensors are numbered in `order`, that of rank 0's model, and the last leaves first. The notes come after them."""

    def __init__(self, worker: _core.Worker, replica: Replica, order: Sequence[str], note_floats: int) -> None:
        self.names = list(order)
        self.parameters = [replica.trained[name] for name in order]
        self.home = replica.home
        gives_values = worker.rank == 0 and not replica.method.averages_first
        declarations = [
            (name, tuple(parameter.shape), flat_copy(parameter) if gives_values else None, depth, False)
            for depth, (name, parameter) in enumerate(zip(order, self.parameters, strict=True))
        ]
        declarations.append((_NOTES, (note_floats,), None, -1, True))
        try:
            self.table = worker.dense(TABLE, declarations, replica.method.first_plan, self.home.gpu)
        except InputError as error:
            if _NOTES not in str(error):
                raise
            raise InputError(
                "the running job has another optimizer, other buffers or another consistency or compression"
            ) from None
        self.outgoing = [self._shaped(self.table.gradient(at), at) for at in range(len(order))]
        self.incoming = [self._shaped(self.table.weights(at), at) for at in range(len(order))]
        self.outgoing_notes = self.home.view(self.table.gradient(len(order)), [note_floats])
        self.incoming_notes = self.home.view(self.table.weights(len(order)), [note_floats])

    def _shaped(self, memory: object, at: int) -> torch.Tensor:
        parameter = self.parameters[at]
        flat: torch.Tensor = self.home.view(memory, [parameter.numel()])
        return flat.as_strided(parameter.shape, dense_strides(parameter))

    def ready(self, at: int) -> None:
        self.home.catch_up()
        self.table.ready(at)

    def finish(self) -> _core.StepResult:
        self.home.catch_up()
        return self.table.finish()
