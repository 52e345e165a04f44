"""The schedulers, loss scaler and further optimizers that train a model, but that prepare() was not given."""

import collections
import gc
import sys
import weakref
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

from paceline._errors import InputError
from paceline.torch import _optimizers

_SCALER = "GradScaler"
_PROGRESS = ("last_epoch", "_step_count", "_last_lr")
_FRAMES_TO_A_SCALER = 10  # From our hook, through the wrappers that PyTorch and a scheduler put round step().
_FROZEN_BY_PYTHON = 10_000  # It freezes a few hundred objects itself, and gc.freeze() far more.


def _is_scheduler(kind: type) -> bool:
    """By name, since timm's and others do not derive from PyTorch's."""
    return any(base.__name__.endswith("Scheduler") for base in kind.__mro__) and hasattr(kind, "load_state_dict")


def live_training_objects() -> list[Any]:
    """Nothing leads from an optimizer to its scheduler or scaler, so this looks through all of Python's objects."""
    is_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    if is_frozen:
        gc.unfreeze()
    gc.collect()
    everything = gc.get_objects()
    if is_frozen:
        gc.freeze()
    kinds = {
        kind
        for kind in set(map(type, everything))
        if issubclass(kind, (torch.optim.Optimizer, torch.amp.GradScaler)) or _is_scheduler(kind)
    }
    return [each for each in everything if type(each) in kinds]


def _epoch_of(scheduler: Any) -> int:
    return int(getattr(scheduler, "last_epoch", 0))


class Unnamed:
    """Each is known by its class and the parameters that it trains."""

    def __init__(self, names: _optimizers.Names, named: Collection[object]) -> None:
        self._names, self._named = names, named
        self._scaler: weakref.ref[torch.amp.GradScaler] | None = None
        self._awaited: dict[str, Any] = {}  # States for objects that the script has yet to make.
        self._loaded: list[tuple[Any, int]] = []  # Schedulers, and the epochs that they were given.
        for each in named:
            if isinstance(each, torch.amp.GradScaler) and each.is_enabled():
                self._scaler = weakref.ref(each)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """One that was named, or has been seen to make a step."""
        return self._scaler() if self._scaler else None

    def look_for_scaler(self) -> torch.amp.GradScaler | None:
        """In an optimizer's step: the scaler that is making it."""
        frame: Any = sys._getframe()
        for _ in range(_FRAMES_TO_A_SCALER):
            if (frame := frame.f_back) is None:
                break
            if frame.f_code.co_filename.endswith("grad_scaler.py") and (scaler := frame.f_locals["self"]).is_enabled():
                self._scaler = weakref.ref(scaler)
                return self.scaler
        return None

    def _find(self) -> tuple[dict[str, Any], int]:
        """Also returns how many scalers there are to choose from."""
        live = live_training_objects()
        optimizers = {
            id(each): zlib.crc32(repr(sorted(order)).encode())
            for each in live
            if isinstance(each, torch.optim.Optimizer) and (order := _optimizers.order_of(each, self._names))
        }
        skipped = {id(each) for each in self._named}
        skipped |= {id(part) for each in live for part in vars(each).get("_schedulers", ())}
        by_key = collections.defaultdict(list)
        for each in live:
            is_optimizer = isinstance(each, torch.optim.Optimizer)
            checksum = optimizers.get(id(each if is_optimizer else vars(each).get("optimizer")))
            if checksum is not None and id(each) not in skipped and not (is_optimizer and _optimizers.is_sharded(each)):
                by_key[f"{type(each).__name__} of {checksum:08x}"].append(each)
        found = {
            f"{key} #{number}": each
            for key, alike in by_key.items()
            for number, each in enumerate(sorted(alike, key=self._settings) if len(alike) > 1 else alike)
        }
        scalers = [each for each in live if isinstance(each, torch.amp.GradScaler) and each.is_enabled()]
        scalers = [each for each in ([self.scaler] if self.scaler else scalers) if id(each) not in skipped]
        return found | ({_SCALER: scalers[0]} if len(scalers) == 1 else {}), len(scalers)

    @staticmethod
    def _settings(each: Any) -> str:
        """They tell two of one class apart."""
        state = each.defaults if isinstance(each, torch.optim.Optimizer) else each.state_dict()
        return repr([item for item in sorted(state.items()) if item[0] not in _PROGRESS])

    def export(self) -> dict[str, Any]:
        result = dict(self._awaited)
        for key, each in self._find()[0].items():
            if isinstance(each, torch.optim.Optimizer):
                result[key] = _optimizers.export_state(each, self._names)
            elif key == _SCALER:
                result[key] = {"state": _optimizers.plain(each.state_dict())}
            else:
                groups = [_optimizers.settings_of(group) for group in each.optimizer.param_groups]
                state = _optimizers.without_objects(each.state_dict())
                result[key] = _optimizers.plain({"state": state, "groups": groups})
        return result

    def take(self, states: Mapping[str, Any]) -> None:
        self._awaited, self._loaded = dict(states), []
        if states:
            self._load(is_late=False)

    def settle(self) -> None:
        """As training goes on, for a script that makes these objects after it has resumed or joined."""
        if self._awaited:
            self._load(is_late=True)
            self._awaited = {}
        while self._loaded:
            scheduler, epoch = self._loaded.pop()
            if _epoch_of(scheduler) > epoch + 1:
                raise InputError(
                    f"the job restored {type(scheduler).__name__} to step {epoch}, and the script then stepped it on "
                    f"to {_epoch_of(scheduler)}; remove the script's own catching up"
                )

    def _load(self, is_late: bool) -> None:
        found, scalers = self._find()
        if _SCALER in self._awaited and scalers > 1:
            raise InputError(
                "the script has several loss scalers; name this model's, as prepare(state={'scaler': ...})"
            )
        for key in sorted(found.keys() & self._awaited.keys()):
            each, saved = found[key], self._awaited.pop(key)
            if isinstance(each, torch.optim.Optimizer):
                _optimizers.load_state(each, self._names, saved)
            elif key == _SCALER:
                each.load_state_dict(saved["state"])
            elif not is_late or _epoch_of(each) <= 1:  # Otherwise the script has restored it.
                each.load_state_dict(saved["state"])
                self._loaded.append((each, _epoch_of(each)))
                for group, settings in zip(each.optimizer.param_groups, saved["groups"], strict=False):
                    group.update(settings)  # Making a scheduler sets its first rate.
