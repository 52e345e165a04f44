"""A model's sharded embeddings, as tables of its job."""

import contextlib
import dataclasses
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline import _core
from paceline._errors import Error, InputError
from paceline._plans import Plan
from paceline._sparse import EMBEDDING_TABLE, RowSpec
from paceline.torch._embedding import ShardedRows
from paceline.torch._method import Method
from paceline.torch._optimizers import parameters_of
from paceline.torch._row_gradient import RowGradient
from paceline.torch._row_values import RowValues, RuleState, Shown
from paceline.torch._unnamed import live_training_objects

# Of the host's memory: what a worker copies of an embedding as it closes its job. Others on the host do the same.
_MOST_KEPT_SHARE = 1 / 32
# In the optimizer's group, so that it travels with state_dict(). The group's rate over this one scales the rule's.
_FIRST_RATE = "embedding_first_lr"
_NO_ROWS = np.empty(0, np.uint64), np.empty(0, np.uint8)


def _group_of(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if any(each is parameter for each in group["params"])), None)


def sharded_layers(module: torch.nn.Module) -> dict[str, ShardedRows]:
    """As for a tied parameter, each goes by the first of its names in the alphabet."""
    every = module.named_modules(remove_duplicate=False)
    found = sorted(((name, layer) for name, layer in every if isinstance(layer, ShardedRows)), key=lambda each: each[0])
    names = {layer: name for name, layer in reversed(found)}
    return dict(sorted((name, layer) for layer, name in names.items()))


def spec_in_job(name: str, layer: ShardedRows) -> RowSpec:
    """Without the name in the seed, all embeddings would start with the same row for an id."""
    return dataclasses.replace(layer._spec, seed=layer._spec.seed ^ zlib.crc32(name.encode()) << 32)


class RowTable:
    """One embedding's. It keeps `owner`, and so the job, alive for as long as the embedding is."""

    def __init__(
        self, name: str, layer: ShardedRows, worker: _core.Worker, method: Method, waiting: AbstractContextManager[None]
    ) -> None:
        self._spec = spec_in_job(name, layer)
        plan = Plan(layer.rule, method.consistency, method.staleness, push_scale=method.push_scale)
        self.rows = worker.sparse(EMBEDDING_TABLE.format(name), self._spec, plan)
        self.gradient = RowGradient(name, layer.gradient_norm)
        self.shown: Shown | None = None  # By the last state_dict(), if there has been no step since.
        self.owner: object = None
        self._waiting = waiting
        self._first_slot_value = getattr(layer.rule, "initial_accumulator_value", 0)

    def read(self, keys: NDArray[np.uint64]) -> NDArray[np.float32]:
        rows = np.empty((len(keys), self._spec.width), np.float32)
        with self._waiting:
            self.rows.read(keys, rows.reshape(-1).view(np.uint8), None)
        return rows

    def values(self) -> RowValues:
        with self._waiting:
            keys, values, *_ = self.rows.export()
        return RowValues(self._spec, keys, values.reshape(-1, self._spec.width))

    def rule_state(self) -> RuleState:
        with self._waiting:
            keys, _, slots, steps, ages, counts = self.rows.export()
        return RuleState(keys, slots, steps, ages, counts)

    def store(self, loaded: RowValues, earlier: RuleState | None) -> None:
        """The rule's state stays, as an optimizer's does when weights are loaded. While the others wait."""
        old_keys, old_slots, old_steps, old_ages, counts = earlier or self.rule_state()
        width = self._spec.width
        is_new = (loaded.rows != _core.initial_rows(self._spec, loaded.keys).reshape(-1, width)).any(1)
        keys = np.union1d(old_keys, loaded.keys[is_new])
        places = np.searchsorted(keys, old_keys)
        slots = {name: np.full((len(keys), width), self._first_slot_value, np.float32) for name in old_slots}
        for name, slot in slots.items():
            slot[places] = old_slots[name].reshape(-1, width)
        steps = np.zeros(len(keys), np.uint32)
        if len(old_steps) > 0:
            steps[places] = old_steps
        ages = np.zeros(len(keys), np.uint64)
        if len(old_ages) > 0:
            ages[places] = old_ages
        flat = {name: slot.reshape(-1) for name, slot in slots.items()}
        self.rows.restore(keys, loaded.read(keys).reshape(-1), flat, steps, ages, counts)
        self.shown = None


class Embeddings:
    def __init__(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, method: Method) -> None:
        self._layers = sharded_layers(module)
        every = module.named_modules(remove_duplicate=False)
        self.norm_names = {
            f"{name}.gradient_norm".removeprefix(".") for name, each in every if isinstance(each, ShardedRows)
        }
        self._method = method
        self._tables: dict[str, RowTable] = {}
        self._seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._entered: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[str]] = weakref.WeakKeyDictionary()
        self._unseen_by_scaler: set[str] = set()  # They were entered too late for this step's unscaling.
        self._taken: dict[str, tuple[tuple[torch.Tensor, torch.Tensor] | None, float]] = {}  # With the rate's factor.
        for name in self._layers:
            if method.consistency not in ("bsp", "ssp", "asp") or method.steps_per_push > 1:
                raise InputError(f"'{name}' lies on the shards, which needs bsp, ssp or asp, and no local steps")
        if optimizer:
            self.enter_into(optimizer, is_in_step=False)
            for layer in self._layers.values():
                if (group := _group_of(optimizer, layer.gradient_norm)) and group.get("lr"):
                    group.setdefault(_FIRST_RATE, float(group["lr"]))

    def __bool__(self) -> bool:
        return bool(self._layers)

    def enter_into(self, optimizer: torch.optim.Optimizer, is_in_step: bool) -> None:
        """An embedding has a rule of its own, so it is trained even if the script gives it to no optimizer.

        An optimizer with parameters of the one that it was entered into counts as that one's successor.
        """
        if not self._layers or optimizer in self._seen:
            return
        self._seen.add(optimizer)
        outside = {name: each for name, each in self._layers.items() if not _group_of(optimizer, each.gradient_norm)}
        live = [each for each in live_training_objects() if isinstance(each, torch.optim.Optimizer)] if outside else []
        own = set(map(id, parameters_of(optimizer)))
        for name, layer in outside.items():
            holders = [each for each in live if _group_of(each, layer.gradient_norm)]
            if all(name in self._entered.get(each, ()) and own & set(map(id, parameters_of(each))) for each in holders):
                optimizer.param_groups[0]["params"].append(layer.gradient_norm)
                optimizer.param_groups[0].get("param_names", []).append("gradient_norm")
                self._entered.setdefault(optimizer, set()).add(name)
                if is_in_step:
                    self._unseen_by_scaler.add(name)

    def require_rows(self) -> None:
        """Those that an earlier job trained must not start afresh."""
        for layer in self._layers.values():
            if layer._has_left_rows_behind:
                layer._all_values()

    def declare(self, worker: _core.Worker, waiting: AbstractContextManager[None]) -> None:
        for name, layer in self._layers.items():
            self._tables[name] = layer._table = RowTable(name, layer, worker, self._method, waiting)
            layer._has_left_rows_behind = layer._is_copy = False

    def keep_alive(self, owner: object) -> None:
        for table in self._tables.values():
            table.owner = owner

    def stop(self, keeps_rows: bool) -> None:
        most_bytes = _MOST_KEPT_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
        for name, table in self._tables.items():
            layer = self._layers[name]
            table.gradient.stop()
            layer._table, layer._has_left_rows_behind = None, True
            if keeps_rows and layer._values is None and table.rows.stored * layer.embedding_dim * 4 <= most_bytes:
                layer._values = table.values()
                layer._rule_state = {type(layer.rule): table.rule_state()}

    def before_round(self) -> None:
        for table in self._tables.values():
            table.gradient.follow_script()

    def after_round(self, workers: int) -> None:
        for table in self._tables.values():
            table.gradient.record_norm(workers)

    def take_gradients(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None) -> None:
        """Of the embeddings that `optimizer` is about to step. A fused one unscales gradients itself, or skips."""
        unseen, self._unseen_by_scaler = self._unseen_by_scaler, set()
        for name, table in self._tables.items():
            if self._layers[name]._spec.expire_after and not table.gradient.norm.requires_grad:
                raise InputError(f"'{name}' is frozen, so all of its rows would expire; leave out its expire_after")
            if (group := _group_of(optimizer, table.gradient.norm)) is None:
                continue
            scale = scaler.get_scale() if scaler else None
            is_unscaled = getattr(optimizer, "grad_scale", None) is None and name not in unseen
            if getattr(optimizer, "found_inf", False):
                table.gradient.norm.grad = None
            gradient = table.gradient.take(scale, is_unscaled)
            first = group.get("max_lr") or group.get("initial_lr") or group.get(_FIRST_RATE)
            first = first or optimizer.defaults.get("lr")
            self._taken[name] = gradient, float(group["lr"] / first) if first else 1

    @contextlib.contextmanager
    def pushing(self) -> Iterator[list[InputError]]:
        """While the block runs. The list then has the error of a table that is full, since others wait for the step."""
        taken, self._taken = self._taken, {}
        pushes = []
        for name, table in self._tables.items() if taken else ():
            gradient, rate = taken.get(name, (None, 1))
            table.shown = None
            ids, rows = (part.cpu().contiguous().numpy().reshape(-1) for part in gradient) if gradient else _NO_ROWS
            pushes.append((table.rows, ids.view(np.uint64), rows.view(np.uint8), rate))
        under_way = _core.Pushes(pushes, 1)  # All workers count alike, as under DDP.
        failures: list[InputError] = []
        try:
            yield failures
        except BaseException:
            with contextlib.suppress(Error):
                under_way.finish()
            raise
        try:
            under_way.finish()
        except InputError as error:
            failures.append(error)

    def end_clocks(self, weight: int = 0) -> None:
        """With no gradient."""
        _core.Pushes([(table.rows, *_NO_ROWS, 1) for table in self._tables.values()], weight).finish()

    @property
    def has_loaded_rows(self) -> bool:
        for layer in self._layers.values():
            layer._take_written_state()
        return any(layer._values is not None for layer in self._layers.values())

    def store_loaded_rows(self) -> None:
        for name, layer in self._layers.items():
            if layer._values is not None:
                self._tables[name].store(layer._values, layer._rule_state.get(type(layer.rule)))

    def drop_loaded_rows(self) -> None:
        for layer in self._layers.values():
            layer._values, layer._rule_state = None, {}

    def outline(self) -> dict[str, Any]:
        return {name: {"width": layer.embedding_dim} for name, layer in self._layers.items()}

    def pin(self, worker: _core.Worker) -> _core.Pin | None:
        """While the others wait."""
        return worker.pin(None, [EMBEDDING_TABLE.format(name) for name in self._tables]) if self._tables else None

    def require_fit(self, saved: Mapping[str, Any]) -> None:
        ours = {name: layer.embedding_dim for name, layer in self._layers.items()}
        if (theirs := {name: each.get("width") or each["rows"].shape[1] for name, each in saved.items()}) != ours:
            raise InputError(f"its embeddings have the widths {theirs}, but this model's {ours}")

    def require_rows_in(self, saved: Mapping[str, Any], rows: _core.SavedState | None) -> None:
        for name, each in saved.items():
            if "rows" not in each and not (rows and EMBEDDING_TABLE.format(name) in rows.table_names()):
                raise InputError(
                    f"it lacks the rows of '{name}', which torch.load() and torch.save() do not carry over"
                )

    def restore(self, saved: Mapping[str, Any]) -> None:
        """While the others wait, and before their next cut. Up to version 4, a checkpoint has the rows here."""
        for name, each in saved.items():
            self._tables[name].shown = None
            if "rows" in each:
                slots = {slot: array.numpy().reshape(-1) for slot, array in each["slots"].items()}
                keys, steps = each["ids"].numpy().view(np.uint64), each["steps"].numpy().view(np.uint32)
                self._tables[name].rows.restore(
                    keys, each["rows"].numpy().reshape(-1), *RuleState(keys, slots, steps)[1:]
                )
