"""Embeddings whose rows lie on the shards."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from paceline import _core
from paceline._errors import InputError
from paceline._plans import AdaGrad, Adam, AdamW, Plan, Sgd
from paceline._sparse import CACHE_BYTES, Initial, Normal, RowSpec, SparseTable
from paceline.torch._method import Method


class ShardedRows(torch.nn.Module):
    """What Embedding and EmbeddingBag share. It has no parameter: `rule` runs on the shards, at each optimizer step.

    With None for `num_embeddings`, any 64-bit id will do.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        rule: Sgd | Adam | AdamW | AdaGrad,
        initial: Initial = Normal(),  # noqa: B008
        shard_bytes: int = 0,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        super().__init__()
        if not isinstance(rule, (Sgd, Adam, AdamW, AdaGrad)):
            raise InputError(f"the rule is {rule!r}, but must be a paceline.Sgd, Adam, AdamW or AdaGrad")
        if padding_idx is not None and padding_idx < 0 and num_embeddings is not None:
            padding_idx += num_embeddings
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.rule = rule
        self._spec = RowSpec.of(embedding_dim, np.float32, initial, shard_bytes, cache_bytes)
        self._table: SparseTable | None = None
        self._like = torch.empty(0)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, rule={self.rule}"

    def rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids that have been trained, and their rows. Call it after job.sync()."""
        keys, values = self._open_table().rows()
        return torch.from_numpy(keys.view(np.int64)), torch.from_numpy(values)

    def _open_table(self) -> SparseTable:
        if self._table is None:
            raise InputError("this embedding's rows lie on the shards, so it works only from prepare() to job.close()")
        return self._table

    @torch.compiler.disable
    def _look_up(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Each id's place among some rows, those rows, and the place of the padding."""
        table = self._open_table()
        keys, places = torch.unique(ids, return_inverse=True)
        if self.num_embeddings is not None and len(keys) > 0 and not 0 <= keys[0] <= keys[-1] < self.num_embeddings:
            raise InputError(f"the ids go from {keys[0]} to {keys[-1]}, but there are {self.num_embeddings} embeddings")
        rows = table.read_rows(keys)
        is_real = torch.ones_like(keys, dtype=torch.bool) if self.padding_idx is None else keys != self.padding_idx
        padding = next(iter((~is_real).nonzero().flatten().tolist()), None)
        if padding is not None:
            rows[padding] = 0
        if torch.is_grad_enabled():
            rows.requires_grad_().register_hook(functools.partial(_push, table, keys, is_real))
        return places, rows.to(self._like.dtype), padding

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Self:
        """So that half() and its kin change what it returns."""
        self._like = fn(self._like)
        super()._apply(fn, *args, **kwargs)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_table": None}


def _push(table: SparseTable, keys: torch.Tensor, is_real: torch.Tensor, gradient: torch.Tensor) -> None:
    table.inc_rows(keys[is_real], gradient[is_real])


class Embedding(ShardedRows):
    """As torch.nn.Embedding, with sparse gradients."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.embedding(*self._look_up(input))


class EmbeddingBag(ShardedRows):
    """As torch.nn.EmbeddingBag. It takes Embedding's settings too."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, **settings)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        places, rows, padding = self._look_up(input)
        return F.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places.dtype),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


class Embeddings:
    """Those of one model, as tables of its job."""

    def __init__(self, module: torch.nn.Module, scales_loss: bool, method: Method) -> None:
        # As for a tied parameter, the first of its names in the alphabet.
        found = sorted(module.named_modules(remove_duplicate=False), key=lambda entry: entry[0], reverse=True)
        names = {layer: name for name, layer in found if isinstance(layer, ShardedRows)}
        self._layers = dict(sorted((name, layer) for layer, name in names.items()))
        self._method = method
        self._rows: dict[str, _core.Rows] = {}
        for name in self._layers:
            if method.consistency not in ("bsp", "ssp", "asp") or method.steps_per_push > 1:
                raise InputError(f"'{name}' lies on the shards, which needs bsp, ssp or asp, and no local steps")
            if scales_loss:
                raise InputError(f"'{name}' lies on the shards, where a loss scaler cannot unscale it; use bfloat16")

    def declare(self, worker: _core.Worker) -> None:
        method = self._method
        for name, layer in self._layers.items():
            plan = Plan(layer.rule, method.consistency, method.staleness, push_scale=method.push_scale)
            # Otherwise all embeddings would start with the same row for an id.
            spec = dataclasses.replace(layer._spec, seed=layer._spec.seed ^ zlib.crc32(name.encode()) << 32)
            self._rows[name] = worker.sparse(f"rows of {name}", spec, plan)
            layer._table = SparseTable(self._rows[name], layer._spec, lambda is_due: None)

    def step(self) -> InputError | None:
        """Returns the error of a table that is full, since the others wait for the rest of the step."""
        failure = None
        for rows in self._rows.values():
            try:
                rows.clock(1)  # All workers count alike, as under DDP.
            except InputError as error:
                failure = failure or error
        return failure

    def stop(self) -> None:
        for layer in self._layers.values():
            layer._table = None

    def export(self) -> dict[str, Any]:
        """While the others wait."""
        result = {}
        for name, rows in self._rows.items():
            keys, values, slots, steps = rows.export()
            width = self._layers[name].embedding_dim
            result[name] = {
                "ids": torch.from_numpy(keys.view(np.int64)),
                "rows": torch.from_numpy(values.reshape(-1, width)),
                "slots": {slot: torch.from_numpy(array.reshape(-1, width)) for slot, array in slots.items()},
                "steps": torch.from_numpy(steps.view(np.int32)),
            }
        return result

    def require_fit(self, exported: Mapping[str, Any]) -> None:
        ours = {name: layer.embedding_dim for name, layer in self._layers.items()}
        if (theirs := {name: saved["rows"].shape[1] for name, saved in exported.items()}) != ours:
            raise InputError(f"its embeddings have the widths {theirs}, but this model's {ours}")

    def restore(self, exported: Mapping[str, Any]) -> None:
        """While the others wait, and before their next cut."""
        for name, saved in exported.items():
            slots = {slot: array.numpy().reshape(-1) for slot, array in saved["slots"].items()}
            keys, steps = saved["ids"].numpy().view(np.uint64), saved["steps"].numpy().view(np.uint32)
            self._rows[name].restore(keys, saved["rows"].numpy().reshape(-1), slots, steps)
