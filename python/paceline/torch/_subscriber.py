"""Keeps a model's weights those of a job that trains it elsewhere."""

import contextlib
from typing import Self, Unpack

import torch

from paceline import _subscriber
from paceline._errors import InputError
from paceline._sparse import EMBEDDING_TABLE
from paceline.torch._embedding import ShardedRows
from paceline.torch._embeddings import sharded_layers
from paceline.torch._shared import HEADER, TABLE


class Subscriber:
    """Gives `model` the weights of the job at `coordinator`, which trains the same model under a stale mode.

    Its parameters change now, and at each pull(). Its embeddings read the job's rows at each lookup. Frozen parameters
    stay as they are. Only the workers have the job's buffers, so a model with buffers of floats is refused, unless
    `keep_buffers` says that its own will do. See paceline.Subscriber for the rest.
    """

    def __init__(
        self,
        coordinator: str,
        model: torch.nn.Module,
        *,
        keep_buffers: bool = False,
        **options: Unpack[_subscriber.SubscriberOptions],
    ) -> None:
        for name, part in model.named_modules():
            for key, buffer in part.named_buffers(recurse=False):
                if buffer.is_floating_point() and key not in part._non_persistent_buffers_set and not keep_buffers:
                    raise InputError(
                        f"the buffer '{f'{name}.{key}'.removeprefix('.')}' would not follow the job, since only its "
                        "workers have that; if training never changes the buffers, pass keep_buffers=True"
                    )
            if isinstance(part, ShardedRows) and part._subscriber is not None:
                raise InputError(f"'{name}' already has a subscriber; close that first")
            if isinstance(part, ShardedRows) and part._table is not None:
                raise InputError(f"'{name}' is being trained in this process; subscribe with another model")
        self._weights: object = None
        with contextlib.ExitStack() as stack:
            self._dense = stack.enter_context(_subscriber.Subscriber(coordinator, TABLE, **options))
            self._parameters = self._matching(model)
            for name, layer in sharded_layers(model).items():
                rows = stack.enter_context(_subscriber.Subscriber(coordinator, EMBEDDING_TABLE.format(name), **options))
                if rows.width != layer.embedding_dim:
                    raise InputError(f"'{name}' has a width of {layer.embedding_dim}, but the job's has {rows.width}")
                layer._subscriber = rows
                stack.callback(delattr, layer, "_subscriber")
            self.pull()
            self._stack = stack.pop_all()

    def _matching(self, model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
        own = dict(model.named_parameters(remove_duplicate=False))
        shapes = {name: shape for name, shape in self._dense.shapes.items() if name != HEADER}
        for name, shape in shapes.items():
            if name not in own or own[name].shape != shape:
                raise InputError(f"the job trains '{name}' of shape {shape}, which this model lacks")
        matched = {id(own[name]) for name in shapes}
        for name, parameter in own.items():
            if parameter.requires_grad and id(parameter) not in matched:
                raise InputError(f"the job does not train '{name}'; load it yourself, and freeze it")
        return {name: own[name] for name in shapes}

    @property
    def version(self) -> int:
        """The parameters have all workers' pushes of so many clocks."""
        return self._dense.version

    def pull(self) -> bool:
        """Copies a whole version, no older than this call, into the parameters. Returns whether it is a new one."""
        weights = self._dense.pull()
        if weights is self._weights:
            return False
        with torch.no_grad():
            for name, parameter in self._parameters.items():
                parameter.copy_(torch.tensor(weights[name]))
        self._weights = weights
        return True

    def close(self) -> None:
        """The parameters keep their values, and the embeddings have no rows any more."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
