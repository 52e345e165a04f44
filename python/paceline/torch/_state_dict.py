"""A model's state_dict() under its own keys, for scripts and checkpoints that have DDP's."""

import collections
import copy
from collections.abc import KeysView, Mapping
from typing import Any

from torch.utils._pytree import MappingKey, register_pytree_node

PREFIX = "module."


class StateDict(collections.OrderedDict[str, Any]):
    """It also answers to DDP's keys, or a script that keeps only a checkpoint's matching entries would keep none."""

    def _own(self, key: Any) -> Any:
        is_ddps = isinstance(key, str) and not super().__contains__(key)
        return key.removeprefix(PREFIX) if is_ddps and super().__contains__(key.removeprefix(PREFIX)) else key

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._own(key))

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(self._own(key))

    def __delitem__(self, key: str) -> None:
        super().__delitem__(self._own(key))

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(self._own(key), *default)

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._own(key), default)

    def keys(self) -> Any:
        return _Keys(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateDict":
        return from_plain(copy.deepcopy(copy.copy(self), memo))

    def __reduce__(self) -> Any:
        """A file needs no Paceline."""
        return collections.OrderedDict, (), vars(self) or None, None, iter(self.items())


class _Keys(KeysView[str]):
    def __reversed__(self) -> Any:
        return reversed(list(self))

    def __repr__(self) -> str:
        return f"odict_keys({list(self)})"


def from_plain(state: Mapping[str, Any]) -> StateDict:
    result = StateDict(state)
    vars(result).update(getattr(state, "__dict__", {}))
    return result


def without_twins(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """An entry that the script has added under DDP's key replaces the model's own."""
    keys = set(state)
    twins = [key for key in state if PREFIX + key in keys]
    if not twins:
        return state
    result = collections.OrderedDict(state.items())
    vars(result).update(getattr(state, "__dict__", {}))
    result.update({key: result.pop(PREFIX + key) for key in twins})
    return result


def without_prefix(state: Mapping[str, Any]) -> Mapping[str, Any]:
    result = collections.OrderedDict((key.removeprefix(PREFIX), value) for key, value in state.items())
    metadata = getattr(state, "_metadata", {})
    vars(result)["_metadata"] = {f"{key}.".removeprefix(PREFIX)[:-1]: value for key, value in metadata.items() if key}
    return result


register_pytree_node(
    StateDict,
    lambda state: (list(state.values()), list(state)),
    lambda values, keys: collections.OrderedDict(zip(keys, values, strict=True)),
    flatten_with_keys_fn=lambda state: ([(MappingKey(key), value) for key, value in state.items()], list(state)),
)
