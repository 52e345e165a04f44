"""Embeddings whose rows lie on the shards."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F

from paceline._errors import InputError
from paceline._plans import AdaGrad, Adam, AdamW, Sgd
from paceline._sparse import CACHE_BYTES, COUNTER_BYTES, Initial, Normal, RowSpec, is_next, keys_of
from paceline._subscriber import Subscriber
from paceline.torch._row_values import RowValues, RuleState, Shown, checksum_of

if TYPE_CHECKING:
    from paceline.torch._embeddings import RowTable

_MOST_DENSE_FLOATS = 1 << 28  # A larger table's state_dict() has only the rows that were trained.


class _WithGradient(torch.autograd.Function):
    """Makes rows depend on the embedding's parameter, and hands their gradient to `take`."""

    @staticmethod
    def forward(ctx: Any, norm: torch.Tensor, rows: torch.Tensor, take: Callable[[torch.Tensor], None]) -> torch.Tensor:
        ctx.take, ctx.device = take, norm.device
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.take(gradient)
        return torch.ones(2, dtype=torch.float32, device=ctx.device), None, None


class ShardedRows(torch.nn.Module):
    """What Embedding and EmbeddingBag share. `rule` runs on the shards, at each optimizer step.

    With None for `num_embeddings`, any 64-bit id will do. Its one parameter, of two numbers, stands for the rows
    wherever a script freezes, clears or scales gradients, or schedules a learning rate.

    An id gets a row at `admit_after` pushes, one for each worker's step whose batch has it. Until then it reads as its
    first row. A row that nobody has updated for `expire_after` steps is dropped, and starts afresh.
    """

    _subscriber: Subscriber | None = None  # While its rows are those of another process's job.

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
        admit_after: int = 1,
        expire_after: int | None = None,
        counter_bytes: int = COUNTER_BYTES,
    ) -> None:
        super().__init__()
        if not isinstance(rule, (Sgd, Adam, AdamW, AdaGrad)):
            raise InputError(f"the rule is {rule!r}, but must be a paceline.Sgd, Adam, AdamW or AdaGrad")
        if padding_idx is not None and padding_idx < 0 and num_embeddings is not None:
            padding_idx += num_embeddings
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.rule = rule
        self.gradient_norm = torch.nn.Parameter(torch.zeros(2, dtype=torch.float32))
        self._spec = RowSpec.of(
            embedding_dim,
            np.float32,
            initial,
            shard_bytes=shard_bytes,
            cache_bytes=cache_bytes,
            admit_after=admit_after,
            expire_after=expire_after,
            counter_bytes=counter_bytes,
        )
        self._table: RowTable | None = None
        self._values: RowValues | None = None  # Outside a job; or loaded, and not yet on the shards.
        self._rule_state: dict[type, RuleState] = {}  # From its last job for the next, if that has the same rule.
        self._has_left_rows_behind = False
        self._is_copy = False  # Of one that was in a job.
        self._like = torch.empty(0)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, rule={self.rule}"

    def rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids that have been trained or loaded, and their rows."""
        entries = self._all_values().entries()
        return entries["ids"], entries["rows"]

    @torch.compiler.disable
    def prefetch(self, ids: torch.Tensor, step: Literal["next", "current"] = "next") -> None:
        """Asks for the rows of ids that will be looked up in that step, and returns at once. It keeps the bound.

        With "current", the lookups of several embeddings share one round trip. Without gradients it is always that.
        """
        is_for_next_step = is_next("step", step) and torch.is_grad_enabled()
        if self._table is not None:
            self._table.rows.prefetch(keys_of(ids), is_for_next_step)

    def _all_values(self) -> RowValues:
        if self._subscriber is not None:
            raise InputError("this embedding reads its rows from a running job by their ids; load a checkpoint for all")
        if self._is_copy and (self.gradient_norm != 1).any():
            raise InputError(
                "the script has averaged or overwritten the parameters of a copy of this embedding, but its rows are "
                "none of those; average the entries of state_dict() instead"
            )
        self._take_written_state()
        if self._values is not None:
            return self._values
        if self._table is not None:
            return self._table.values()
        if self._has_left_rows_behind:
            raise InputError(
                "this embedding's rows stayed on the shards of a job that has ended, since they are too many to copy "
                "unasked; take its state_dict() or call job.save() before that"
            )
        raise InputError("this embedding has no rows yet; they come only from prepare() or from load_state_dict()")

    def _weight(self) -> torch.Tensor:
        if self.num_embeddings is None:
            raise InputError(
                "an embedding with no bound on its ids has no twin in torch.nn; use rows() or state_dict()"
            )
        values = self._all_values().first(self.num_embeddings)
        if self._values is not None:  # So that a script can write to it, as to any state_dict().
            self._values = values
        weight = torch.from_numpy(values.rows)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0
        return weight

    @torch.compiler.disable
    def _look_up(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Each id's place among some rows, those rows, and the place of the padding."""
        keys, places = torch.unique(ids, return_inverse=True)
        if self.num_embeddings is not None and len(keys) > 0 and not 0 <= keys[0] <= keys[-1] < self.num_embeddings:
            raise InputError(f"the ids go from {keys[0]} to {keys[-1]}, but there are {self.num_embeddings} embeddings")
        self._take_written_state()
        if self._subscriber is not None:
            rows = self._subscriber.read_rows(keys)
        else:
            source = self._table if self._values is None and self._table else self._all_values()
            rows = torch.from_numpy(source.read(keys_of(keys))).to(keys.device)
        is_real = None if self.padding_idx is None else keys != self.padding_idx
        padding = None if is_real is None else next(iter((~is_real).nonzero().flatten().tolist()), None)
        if padding is not None:
            rows[padding] = 0
        if torch.is_grad_enabled() and self.gradient_norm.requires_grad:
            rows = _WithGradient.apply(self.gradient_norm, rows, functools.partial(self._offer, keys, is_real))
        return places, rows.to(self._like.dtype), padding

    def _offer(self, keys: torch.Tensor, is_real: torch.Tensor | None, gradient: torch.Tensor) -> None:
        if self._table is None:
            raise InputError(
                "this embedding is in no job, so it cannot be trained; call prepare(), or freeze it with "
                "requires_grad_(False), or replace it with its to_torch()"
            )
        if is_real is not None:
            keys, gradient = keys[is_real], gradient[is_real]
        self._table.gradient.offer(keys.long(), gradient)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Self:
        """So that half() and its kin change what it returns, and not its parameter."""
        self._like = fn(self._like)
        super()._apply(lambda tensor: tensor.to(self._like.device), *args, **kwargs)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._values is None and not (self._table or self._subscriber or self._has_left_rows_behind):
            return
        is_dense = self.num_embeddings is not None and self.num_embeddings * self.embedding_dim <= _MOST_DENSE_FLOATS
        entries = {"weight": self._weight()} if is_dense else self._all_values().entries()
        if self._table is not None and self._values is None:
            self._table.shown = Shown(entries)
        destination.update({prefix + name: tensor for name, tensor in entries.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        if self._subscriber is not None and any(key.startswith(prefix) for key in state_dict):
            return errors.append(f"the embedding '{prefix.removesuffix('.')}' reads a job's rows; close its subscriber")
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        names = ("ids", "rows", "seed") if "ids" in given or self.num_embeddings is None else ("weight",)
        unexpected_keys.extend(prefix + name for name in given if name not in names)
        if missing := [prefix + name for name in names if name not in given]:
            return missing_keys.extend(missing)
        entries = {name: given[name] for name in names}
        try:
            if "weight" in entries and len(entries["weight"]) != self.num_embeddings:
                raise ValueError(f"it has {len(entries['weight'])} rows, and not {self.num_embeddings}")
            values = RowValues.of(self._spec, entries)
        except ValueError as error:
            return errors.append(f"cannot load the embedding '{prefix.removesuffix('.')}': {error}")
        self._load(values, entries)
        return None

    def _load(self, values: RowValues, entries: Mapping[str, torch.Tensor]) -> None:
        """Rows that were swapped out and back, as for an average's evaluation, are no change."""
        shown = self._table.shown if self._table else None
        self._values = None if shown and shown.checksum == checksum_of(entries) else values
        self.gradient_norm.data.fill_(self._is_copy)

    def _take_written_state(self) -> None:
        if self._table and (shown := self._table.shown) and shown.poll_writes():
            self._load(RowValues.of(self._spec, shown.entries), shown.entries)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's parameter differs from the original's, so that mixing the two shows."""
        super().__setstate__(state)
        self.gradient_norm.data.fill_(self._is_copy)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the rows, and belongs to no job."""
        return {
            **super().__getstate__(),
            "_table": None,
            "_rule_state": {},
            "_is_copy": self._is_copy or self._table is not None,
            "_values": self._all_values() if self._table or self._subscriber else self._values,
        }


class Embedding(ShardedRows):
    """As torch.nn.Embedding, with sparse gradients."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        places, rows, padding = self._look_up(input)
        if padding is None and rows.is_cpu:  # The same bits, in half the time.
            return rows.index_select(0, places.flatten()).view(*places.shape, self.embedding_dim)
        return F.embedding(places, rows, padding)

    def to_torch(self) -> torch.nn.Embedding:
        """A copy that needs no Paceline."""
        weight = self._weight().to(self._like, copy=True)
        return torch.nn.Embedding.from_pretrained(weight, not self.gradient_norm.requires_grad, self.padding_idx)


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
        offsets = None if offsets is None else offsets.to(places.dtype)
        return F.embedding_bag(places, rows, offsets, per_sample_weights=per_sample_weights, **self._settings(padding))

    def _settings(self, padding: int | None) -> dict[str, Any]:
        return {"mode": self.mode, "include_last_offset": self.include_last_offset, "padding_idx": padding}

    def to_torch(self) -> torch.nn.EmbeddingBag:
        """A copy that needs no Paceline."""
        weight, is_frozen = self._weight().to(self._like, copy=True), not self.gradient_norm.requires_grad
        return torch.nn.EmbeddingBag.from_pretrained(weight, is_frozen, **self._settings(self.padding_idx))
