"""What a worker holds of the job, and must have in common with the others."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from paceline._arrays import Home
from paceline._errors import InputError
from paceline.torch import _optimizers
from paceline.torch._buffers import Buffers
from paceline.torch._checksums import checksum_of
from paceline.torch._embeddings import Embeddings
from paceline.torch._messages import pieces_of
from paceline.torch._method import Method
from paceline.torch._sharded import Sharding, describe_part, is_dtensor, local, reshard
from paceline.torch._unnamed import Unnamed

_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)
_PREPARE_AGAIN = "make that change before prepare(), or call prepare() again after it"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own, as for channels_last, unless it has gaps."""
    return tuple(torch.empty_like(tensor, device="meta").stride())


def is_ignored(tensor: torch.Tensor) -> bool:
    """DDP's mark for what is each rank's own."""
    return bool(getattr(tensor, "_ddp_ignored", False))


def _require_supported(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"'{name}' belongs to a lazy module; run one forward pass before prepare()")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise InputError(f"'{name}' is a sparse, quantized or meta tensor, which is not supported")
    if is_dtensor(tensor) and not isinstance(tensor, torch.nn.Parameter):
        raise InputError(f"'{name}' is a sharded buffer, which is not supported")
    if tensor.requires_grad and tensor.is_leaf and tensor.dtype not in _PRECISIONS:
        raise InputError(f"'{name}' is {tensor.dtype}, but only float32, bfloat16 and float16 can be trained")


def _require_arguments(module: object, optimizer: object, extras: Mapping[str, object]) -> None:
    if not isinstance(module, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
        raise InputError("prepare() takes one torch.nn.Module and one torch.optim.Optimizer, or none")
    for name, extra in extras.items():
        if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
            raise InputError(f"state['{name}'] needs the methods state_dict() and load_state_dict()")


def outside_error(parameter: torch.Tensor) -> InputError:
    return InputError(
        f"the optimizer has a parameter of shape {tuple(parameter.shape)} that is not the model's, so nothing would "
        "keep it the same on all workers; make it part of the model, or set its _ddp_ignored to True if the script "
        "sees to that. For one optimizer of several models, prepare each without it"
    )


class Replica:
    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        extras: Mapping[str, Stateful],
        method: Method,
        subgroup: Any = None,
    ) -> None:
        _require_arguments(module, optimizer, extras)
        reshard(module)
        self.subgroup = subgroup
        self.module, self.optimizer, self.extras, self.method = module, optimizer, dict(extras), method
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        every = list(module.named_parameters(remove_duplicate=False))
        self._own = {name: each for name, each in every if name in ignored or is_ignored(each)}
        own_ids = set(map(id, self._own.values()))
        # A tied parameter has the first of its names in the alphabet, so that the order of declaring is no matter.
        names: dict[torch.nn.Parameter, str] = {}
        for name, parameter in every:
            if id(parameter) not in own_ids:
                names[parameter] = min(name, names.get(parameter, name))
        self.known_ids = own_ids | set(map(id, names))
        self.trained = {name: parameter for parameter, name in names.items() if parameter.requires_grad}
        self.frozen = {name: parameter for parameter, name in names.items() if not parameter.requires_grad}
        self.buffers = Buffers(module, ignored, method.broadcast_buffers)
        self._require_trainable()
        self.sharding = Sharding(module, self.trained | self.frozen, subgroup)
        self._forms = [(name, each, each.shape, each.device) for name, each in self.trained.items()]
        self.embeddings = Embeddings(module, optimizer, method)
        self._names = {id(each): name for each, name in names.items() if name not in self.embeddings.norm_names}
        self.unnamed = Unnamed(self._names, [optimizer, *extras.values()])
        if self.unnamed.scaler:
            method.require_fit_for_scaler()
        self.home = Home.of(self.trained.items())

        self.era = 0  # Rises when the job starts or resumes. A worker of an earlier one needs everything.
        self.steps = 0
        self.lineage = 0  # A checksum of the rounds that its optimizer has stepped on.
        self.samples = 0
        self.losses: list[float] = []
        self.switch_reason = ""

    def _require_trainable(self) -> None:
        for name, tensor in (self.trained | self.frozen | self.buffers.tensors()).items():
            _require_supported(name, tensor)
        for name, layer in self.module.named_modules():
            is_embedding = isinstance(layer, (torch.nn.Embedding, torch.nn.EmbeddingBag))
            if is_embedding and layer.sparse and any(layer.weight is each for each in self.trained.values()):
                raise InputError(
                    f"'{name}' has sparse gradients, which are not supported; set sparse=False, "
                    "or use paceline.torch.Embedding"
                )
        if not self.trained:
            raise InputError("the model has no parameter that requires a gradient")
        for parameter in _optimizers.parameters_of(self.optimizer) if self.optimizer else ():
            if id(parameter) not in self.known_ids and not is_ignored(parameter):
                raise outside_error(parameter)

    @property
    def wants_switch(self) -> bool:
        return self.switch_reason != "" and self.method.consistency == "switch"

    def consider_switch(self, losses: list[float]) -> None:
        self.switch_reason = self.switch_reason or self.method.reason_to_switch(self.steps, self.samples, losses)

    def require_same_form(self) -> None:
        for name, parameter in self.frozen.items():
            if parameter.requires_grad:
                raise InputError(
                    f"'{name}' was frozen at prepare(); to train it later, call prepare() again, or a trainer's fit() "
                    "or train()"
                )
        for name, parameter, shape, device in self._forms:
            if parameter.shape != shape or parameter.device != device or parameter.dtype not in _PRECISIONS:
                now = f"{parameter.dtype} of shape {tuple(parameter.shape)} on {parameter.device}"
                raise InputError(f"'{name}' has become {now} since prepare(); {_PREPARE_AGAIN}")

    def new_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for name, parameter in self.module.named_parameters():
            if id(parameter) not in self.known_ids and not is_ignored(parameter):
                yield name, parameter

    def require_no_new_parameters(self) -> None:
        for name, _ in self.new_parameters():
            raise InputError(f"'{name}' was added to the model or replaced since prepare(); {_PREPARE_AGAIN}")

    def require_all_ranks(self) -> None:
        """Each group's job would write or read the same path, and their files could be of different steps."""
        if self.subgroup is not None or self.sharding.is_sharded:
            raise InputError(
                "job.save() and job.resume() need a whole model on every rank, and no `group`; call job.sync(), and "
                "use torch.distributed.checkpoint"
            )

    def require_fit_for_a_file(self) -> None:
        """A checkpoint is one worker's state."""
        self.require_all_ranks()
        self.require_no_new_parameters()
        remedy = "write each rank's state with torch.save() instead"
        for name, parameter in self._own.items():
            if parameter.requires_grad:
                raise InputError(f"'{name}' is marked as each rank's own, which one file cannot hold; {remedy}")
        if self.optimizer and _optimizers.is_sharded(self.optimizer):
            raise InputError(f"each rank holds a part of the optimizer's state, which one file cannot hold; {remedy}")

    def description(self) -> dict[str, str]:
        """What must be the same on all workers. The trained parameters come first, and in their order."""
        result = {}
        for name, tensor in (self.trained | self.frozen).items():
            kind = "trained" if name in self.trained else "frozen"
            details = (f" with strides {tensor.stride()}" if not tensor.is_contiguous() else "") + describe_part(tensor)
            result[f"parameter '{name}'"] = f"{kind} {tensor.dtype} of shape {tuple(tensor.shape)}{details}"
        for slot in self.buffers.slots():
            result[f"buffer '{slot.name}'"] = "present"
        if self.optimizer:
            result["the optimizer"] = (
                f"{type(self.optimizer).__name__} with {len(self.optimizer.param_groups)} group(s)"
            )
        result["the state"] = str(sorted(self.extras))
        return result | {f"the setting {name}": repr(value) for name, value in dataclasses.asdict(self.method).items()}

    def weights_checksum(self) -> int:
        return checksum_of(local(self.trained[name]) for name in sorted(self.trained))

    def frozen_in_order(self) -> list[torch.Tensor]:
        return [local(self.frozen[name]) for name in sorted(self.frozen)]

    def frozen_checksum(self) -> int:
        checksum = 0
        for parameter in self.frozen_in_order():
            for piece in pieces_of(parameter):
                checksum = zlib.crc32(piece.cpu().numpy().data, checksum)
        return checksum

    def take_buffers(self, values: Mapping[str, torch.Tensor]) -> None:
        self.buffers.take(values, self._forms[0][3])

    def export_optimizer(self) -> dict[str, Any]:
        if self.optimizer is None or _optimizers.is_sharded(self.optimizer):
            return {}
        return _optimizers.export_state(self.optimizer, self._names)

    def export(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return {
            "parameters": {name: local(each).detach() for name, each in parameters.items() if id(each) in self._names},
            "buffers": self.buffers.tensors(),
            **self.export_optimizer(),
            "state": {name: _optimizers.plain(extra.state_dict()) for name, extra in self.extras.items()},
            "progress": {name: getattr(self, name) for name in ("steps", "samples", "losses", "switch_reason")},
        }

    def require_fit(self, exported: Mapping[str, Any]) -> None:
        ours = {name: each for name, each in (self.trained | self.frozen).items() if id(each) in self._names}
        for name in sorted((ours.keys() | exported["parameters"].keys()) - self._own.keys()):
            here, there = (
                tuple(side[name].shape) if name in side else "missing" for side in (ours, exported["parameters"])
            )
            if here != there:
                raise InputError(f"parameter '{name}' is {there} there, but {here} in this model")
        self.buffers.require_fit(exported["buffers"])
        self.embeddings.require_fit(exported.get("embeddings", {}))
        if sorted(exported["state"]) != sorted(self.extras):
            raise InputError(f"it has the state {sorted(exported['state'])}, but prepare() got {sorted(self.extras)}")
        if ("optimizer" in exported) != (self.optimizer is not None):
            here, there = ("an", "no") if self.optimizer else ("no", "an")
            raise InputError(f"its job gave prepare() {there} optimizer, but this one gave it {here} optimizer")
        if self.optimizer:
            _optimizers.require_fit(self.optimizer, self._names, exported)

    def take_optimizers(self, exported: Mapping[str, Any]) -> None:
        """With `state`, which may hold further ones."""
        if self.optimizer and "optimizer" in exported:
            _optimizers.load_state(self.optimizer, self._names, exported)
        for name, state in exported["state"].items():
            self.extras[name].load_state_dict(state)
        self.unnamed.take(exported.get("unnamed", {}))

    def take(self, exported: Mapping[str, Any]) -> None:
        ours = self.trained | self.frozen
        for name in ours.keys() & exported["parameters"].keys():
            local(ours[name]).data.copy_(exported["parameters"][name])
        self.take_buffers(exported["buffers"])
        self.take_optimizers(exported)
        for name, value in exported["progress"].items():
            setattr(self, name, value)


def first_difference(ours: Mapping[str, str], our_rank: int, theirs: Mapping[str, str], their_rank: int) -> str:
    """Of two descriptions; empty if there is none."""
    for what in {**theirs, **ours}:
        if ours.get(what) != theirs.get(what):
            here, there = ours.get(what, "missing"), theirs.get(what, "missing")
            return f"{what} is {there} on worker {their_rank}, but {here} on worker {our_rank}"
    return ""
