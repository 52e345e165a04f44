"""What a worker holds of the job, and must have in common with the others."""

import copy
import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from paceline._arrays import Home
from paceline._errors import InputError
from paceline.torch._embedding import Embeddings
from paceline.torch._method import Method

_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own, as for channels_last, unless it has gaps."""
    return tuple(torch.empty_like(tensor, device="meta").stride())


def bytes_of(tensors: Iterable[torch.Tensor]) -> bytes:
    parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel() > 0]
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    return bytes(torch.cat(parts).cpu().numpy().data) if parts else b""


def _plain(value: Any) -> Any:
    """With Python's numbers for NumPy's, which a safe reader refuses."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _require_supported(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"'{name}' belongs to a lazy module; run one forward pass before prepare()")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or hasattr(tensor, "device_mesh"):
        raise InputError(f"'{name}' is a sparse, quantized, meta or sharded tensor, which is not supported")
    if tensor.requires_grad and tensor.is_leaf and tensor.dtype not in _PRECISIONS:
        raise InputError(f"'{name}' is {tensor.dtype}, but only float32, bfloat16 and float16 can be trained")


class Replica:
    def __init__(
        self, module: torch.nn.Module, optimizer: torch.optim.Optimizer, extras: Mapping[str, Stateful], method: Method
    ) -> None:
        if not isinstance(module, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError("prepare() takes one torch.nn.Module and one torch.optim.Optimizer")
        for name, extra in extras.items():
            if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise InputError(f"state['{name}'] needs the methods state_dict() and load_state_dict()")
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            _require_supported(name, tensor)
        for name, layer in module.named_modules():
            if isinstance(layer, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and layer.sparse:
                raise InputError(
                    f"'{name}' has sparse gradients, which are not supported; set sparse=False, "
                    "or use paceline.torch.Embedding"
                )

        self.module, self.optimizer, self.extras, self.method = module, optimizer, dict(extras), method
        # A tied parameter has the first of its names in the alphabet, so that the order of declaring is no matter.
        names: dict[torch.nn.Parameter, str] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names[parameter] = min(name, names.get(parameter, name))
        self._names = names
        self.trained = {name: parameter for parameter, name in names.items() if parameter.requires_grad}
        self._frozen = {name: parameter for parameter, name in names.items() if not parameter.requires_grad}
        if not self.trained:
            raise InputError("the model has no parameter that requires a gradient")
        self._order()
        scales_loss = any(isinstance(extra, torch.amp.GradScaler) and extra.is_enabled() for extra in extras.values())
        if scales_loss and method.compression == "top-k" and method.averages_first:
            raise InputError("top-k would keep gradients past a change of the loss scaler's scale; use bf16 or fp16")
        self.embeddings = Embeddings(module, scales_loss, method)
        self.home = Home.of(self.trained.items())

        self.era = 0  # Rises when the job starts or resumes. A worker of an earlier one needs everything.
        self.steps = 0
        self.lineage = 0  # A checksum of the rounds that its optimizer has stepped on.
        self.samples = 0
        self.losses: list[float] = []
        self.switch_reason = ""

    @property
    def wants_switch(self) -> bool:
        return self.switch_reason != "" and self.method.consistency == "switch"

    def _order(self) -> list[str]:
        """The names of the optimizer's parameters, as its state numbers them."""
        try:
            return [self._names[parameter] for group in self.optimizer.param_groups for parameter in group["params"]]
        except KeyError as error:
            raise InputError(
                f"the optimizer has a parameter of shape {tuple(error.args[0].shape)} that is not the model's; "
                "make it part of the model"
            ) from None

    def require_still_frozen(self) -> None:
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise InputError(f"'{name}' was frozen at prepare(); to train it later, freeze it after that call")

    def description(self) -> dict[str, str]:
        """What must be the same on all workers. The trained parameters come first, and in their order."""
        result = {}
        for name, tensor in (self.trained | self._frozen).items():
            kind = "trained" if name in self.trained else "frozen"
            strides = f" with strides {tensor.stride()}" if not tensor.is_contiguous() else ""
            result[f"parameter '{name}'"] = f"{kind} {tensor.dtype} of shape {tuple(tensor.shape)}{strides}"
        for name, tensor in self.buffers().items():
            result[f"buffer '{name}'"] = f"{tensor.dtype}"
        result["the optimizer"] = f"{type(self.optimizer).__name__} with {len(self.optimizer.param_groups)} group(s)"
        result["the state"] = str(sorted(self.extras))
        return result | {f"the setting {name}": repr(value) for name, value in dataclasses.asdict(self.method).items()}

    def buffers(self) -> dict[str, torch.Tensor]:
        return dict(sorted(self.module.named_buffers()))

    def buffers_checksum(self) -> int:
        return zlib.crc32(bytes_of(self.buffers().values()))

    def weights_checksum(self) -> int:
        bits = (p.detach().view(torch.int32 if p.element_size() == 4 else torch.int16) for p in self.trained.values())
        return int(torch.stack([each.sum(dtype=each.dtype).long() for each in bits]).sum())

    def take_buffers(self, values: Mapping[str, torch.Tensor]) -> None:
        ours = self.buffers()
        for name, value in values.items():
            if name in ours and (ours[name].shape, ours[name].dtype) == (value.shape, value.dtype):
                ours[name].data.copy_(value)
            else:  # It is a cache, and has grown.
                owner, _, attribute = name.rpartition(".")
                device = ours.get(name, next(iter(self.trained.values()))).device
                setattr(self.module.get_submodule(owner), attribute, value.to(device))

    def export(self, with_trained: bool = True) -> dict[str, Any]:
        parameters = self._frozen | (self.trained if with_trained else {})
        return {
            "parameters": {name: parameter.detach() for name, parameter in parameters.items()},
            "buffers": self.buffers(),
            "optimizer": _plain(self.optimizer.state_dict()),
            "optimizer_order": self._order(),
            "state": {name: _plain(extra.state_dict()) for name, extra in self.extras.items()},
            "progress": {name: getattr(self, name) for name in ("steps", "samples", "losses", "switch_reason")},
        }

    def require_fit(self, exported: Mapping[str, Any]) -> None:
        ours = self.trained | self._frozen
        for name in sorted(ours.keys() | exported["parameters"].keys()):
            here, there = (
                tuple(side[name].shape) if name in side else "missing" for side in (ours, exported["parameters"])
            )
            if here != there:
                raise InputError(f"parameter '{name}' is {there} there, but {here} in this model")
        self.embeddings.require_fit(exported.get("embeddings", {}))
        if sorted(exported["state"]) != sorted(self.extras):
            raise InputError(f"it has the state {sorted(exported['state'])}, but prepare() got {sorted(self.extras)}")
        if sorted(exported["optimizer_order"]) != sorted(self._order()):
            raise InputError("its optimizer has other parameters than this one")
        theirs, groups = exported["optimizer"]["param_groups"], self.optimizer.param_groups
        if [len(group["params"]) for group in theirs] != [len(group["params"]) for group in groups]:
            raise InputError("its optimizer has other parameter groups than this one")

    def take(self, exported: Mapping[str, Any]) -> None:
        ours = self.trained | self._frozen
        for name, value in exported["parameters"].items():
            ours[name].data.copy_(value)
        self.take_buffers(exported["buffers"])
        self.optimizer.load_state_dict(self._in_our_order(exported["optimizer"], exported["optimizer_order"]))
        for name, state in exported["state"].items():
            self.extras[name].load_state_dict(state)
        for name, value in exported["progress"].items():
            setattr(self, name, value)

    def _in_our_order(self, state: dict[str, Any], their_order: list[str]) -> dict[str, Any]:
        if their_order == self._order():
            return state
        theirs = {name: number for number, name in enumerate(their_order)}
        numbers = (theirs[name] for name in self._order())
        groups = [copy.copy(group) for group in state["param_groups"]]
        for group in groups:
            group["params"] = [next(numbers) for _ in group["params"]]
        return state | {"param_groups": groups}


def first_difference(ours: Mapping[str, str], our_rank: int, theirs: Mapping[str, str], their_rank: int) -> str:
    """Of two descriptions; empty if there is none."""
    for what in {**theirs, **ours}:
        if ours.get(what) != theirs.get(what):
            here, there = ours.get(what, "missing"), theirs.get(what, "missing")
            return f"{what} is {there} on worker {their_rank}, but {here} on worker {our_rank}"
    return ""
