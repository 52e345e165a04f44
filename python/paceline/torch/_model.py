import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.utils._pytree import tree_map_only

from paceline._errors import InputError
from paceline.torch._copies import record_pass_of_copy
from paceline.torch._job import Job
from paceline.torch._member import Call
from paceline.torch._samples import Pass
from paceline.torch._state_dict import PREFIX, from_plain, without_prefix, without_twins
from paceline.torch._steps import Steps

_ASKED_BY_DDP = "_ddp_params_and_buffers_to_ignore"  # Of a model that it is about to wrap.


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def first_dimension(*args: object, **kwargs: object) -> int:
    """Of the first tensor that has one; otherwise a pass counts as one sample."""
    return next((len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.dim() > 0), 1)


def _of_the_module(name: str) -> Any:
    return property(lambda self: getattr(self.module, name))


class _StandBy(JoinHook):
    """Takes part in PyTorch's Join, by which ranks with fewer batches stand by for the others."""

    def __init__(self, model: Joinable, steps: Steps, counts: bool) -> None:
        self._model, self._steps, self._counts = model, steps, counts

    def main_hook(self) -> None:
        flag = torch.zeros(1, device=self._model.join_device)
        dist.all_reduce(flag, group=self._model.join_process_group)
        if flag.item():
            self._steps.skip_batch(self._counts)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._steps.make_call(Call("join"))


class Model(torch.nn.Module, Joinable):
    """The script's model, as `module`, and its `job`. Other attributes, and all names in it, are the model's.

    A copy of it belongs to no job.
    """

    require_backward_grad_sync: bool
    register_state_dict_pre_hook = _of_the_module("register_state_dict_pre_hook")
    register_state_dict_post_hook = _of_the_module("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _of_the_module("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _of_the_module("register_load_state_dict_post_hook")
    _register_state_dict_hook = _of_the_module("_register_state_dict_hook")
    _register_load_state_dict_pre_hook = _of_the_module("_register_load_state_dict_pre_hook")

    def __init__(
        self, module: torch.nn.Module, job: Job, count_samples: Callable[..., int], input_device: torch.device | None
    ) -> None:
        super().__init__()
        self._modules["module"] = module
        own = {"job": job, "require_backward_grad_sync": True, "_count_samples": count_samples}
        self.__dict__.update(own, _input_device=input_device, _join_config=None, training=module.training)
        Joinable.__init__(self)
        if not isinstance(module, torch.jit.ScriptModule):  # For functional_call(), which reaches into them.
            self.__dict__.update(_parameters=module._parameters, _buffers=module._buffers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(self._modules) > 1:  # The script has replaced a child there.
            for name in self._modules.keys() - {"module"}:
                self.module.add_module(name, self._modules.pop(name))
        if self._input_device is not None:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._input_device), (args, kwargs))
        if "job" not in self.__dict__ and torch.is_grad_enabled():
            record_pass_of_copy(self)
        if "job" not in self.__dict__ or not (torch.is_grad_enabled() or self._join_config.enable):
            return self.module(*args, **kwargs)
        call = self._before_pass(args, kwargs)
        output = self.module(*args, **kwargs)
        self._after_pass(call, output)
        return output

    @torch.compiler.disable
    def _before_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass | None:
        steps, has_gradients = self.job._steps, torch.is_grad_enabled()
        if steps.is_replaced and has_gradients:
            raise InputError(
                "prepare() has wrapped this model, or a part of it, again; call the new wrapper, and not the old one. "
                "Put models that share trained layers into one module, and prepare that"
            )
        if steps.member.has_left:
            return None
        if self._join_config.enable:  # Tells the ranks that have joined, without waiting for them.
            Join.notify_join_context(self)
            flag = torch.full((1,), float(has_gradients and self.require_backward_grad_sync), device=self.join_device)
            dist.all_reduce(flag, group=self.join_process_group, async_op=True)
        if not has_gradients:
            return None
        call = Pass(self._count_samples(*args, **kwargs), self.module.training, self.require_backward_grad_sync)
        steps.before_pass(call, is_in_join=self._join_config.enable)
        return call

    @torch.compiler.disable
    def _after_pass(self, call: Pass | None, output: object) -> None:
        if call is not None:
            self.job._steps.after_pass(call, tensors_in(output))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of calls within it only accumulate. The next call's, or a step, averages the sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @contextlib.contextmanager
    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Iterator[None]:
        """Lets ranks have unequal numbers of batches, as DDP's does. With no process group it ends as sync() does."""
        if not dist.is_initialized():
            yield
            if enable:
                self.job._steps.make_call(Call("join"))
            return
        try:
            counts = divide_by_initial_world_size
            with Join([self], enable, throw_on_early_termination, divide_by_initial_world_size=counts):
                yield
        finally:
            Joinable.__init__(self)

    def join_hook(self, **settings: Any) -> JoinHook:
        return _StandBy(self, self.job._steps, settings.get("divide_by_initial_world_size", True))

    @property
    def join_device(self) -> torch.device:
        return self.job._steps.member.shared.parameters[0].device

    @property
    def join_process_group(self) -> Any:
        return (self.job._replica.subgroup if "job" in self.__dict__ else None) or dist.group.WORLD

    def register_comm_hook(self, state: object, hook: object) -> None:
        if state not in (None, self.join_process_group) or hook is not allreduce_hook:  # That one only averages.
            raise InputError("DDP's communication hooks are not supported; give prepare() a `compression` instead")

    def _set_static_graph(self) -> None:
        """Any graph works without it."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        return self.module.named_children()

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        self.training = mode
        return self

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.module._apply(*args, **kwargs)
        return self

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        self.module.add_module(name, module)

    def register_buffer(self, *args: Any, **kwargs: Any) -> None:
        self.module.register_buffer(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self.module.state_dict(*args, **kwargs)
        return state if args or kwargs.get("destination") is not None else from_plain(state)

    def _has_ddps_keys(self, keys: list[str]) -> bool:
        """A model may have a part of that name itself."""
        prefix = PREFIX * (1 + hasattr(self.module, "module"))
        is_prefixed = bool(keys) and all(key.startswith(PREFIX) for key in keys)
        return is_prefixed and any(key.startswith(prefix) for key in keys)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """It also takes DDP's keys, which start with "module."."""
        if "job" in self.__dict__:
            self.job._steps.follow_update_by_hand()
        if self._has_ddps_keys(list(state_dict)):
            state_dict = without_prefix(state_dict)
        elif not hasattr(self.module, "module"):
            state_dict = without_twins(state_dict)
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Called when a module that holds this one is loaded, as torch.compile's is."""
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        if not self._has_ddps_keys(names):
            state_dict.update({prefix + PREFIX + name: state_dict.pop(prefix + name) for name in names})

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in ("module", "job") or name.startswith("__"):
                raise
        job = self.__dict__.get("job")
        if job is None:
            return getattr(self.module, name)
        if name == _ASKED_BY_DDP:
            job._on_wrapped_again()
        if not hasattr(self.module, name) and name in (ddps := self._ddps_attributes()):
            return ddps[name]
        value = getattr(self.module, name)
        if inspect.ismethod(value) and torch.is_grad_enabled() and self.require_backward_grad_sync:
            job._steps.arm(True)  # It may be a forward pass by another name.
        return value

    def _ddps_attributes(self) -> dict[str, Any]:
        device = self._input_device
        return {
            "device": self.join_device,
            "device_ids": None if device is None else [device.index],
            "output_device": None if device is None else device.index,
            "process_group": self.join_process_group,
            "broadcast_buffers": self.job._replica.method.broadcast_buffers,
            "require_forward_param_sync": True,
        }

    def _is_models(self, name: str) -> bool:
        return "module" in self.__dict__.get("_modules", ()) and not (
            name == "module" or name in self.__dict__ or hasattr(type(self), name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module" and value is not self.module and "job" in self.__dict__:
            is_same = set(map(id, value.parameters())) == set(map(id, self.module.parameters()))
            if not is_same:
                raise InputError("the wrapper's module cannot be replaced; call prepare() on the new one")
        is_part = isinstance(value, (torch.nn.Module, torch.nn.Parameter))
        if self._is_models(name) and (is_part or hasattr(self.module, name)):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.module, name) if self._is_models(name) else super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        if "job" in self.__dict__:  # It has the module's own parameters too, which a copy reaches first.
            self.job._steps.look_ahead.uses.before_copy()
        return {name: value for name, value in super().__getstate__().items() if name not in ("job", "_count_samples")}
