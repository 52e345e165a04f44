import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from paceline.torch._job import Job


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


class Model(torch.nn.Module):
    """The script's model, as `module`, and its `job`. Other attributes, and the keys of its state, are the model's.

    A copy of it belongs to no job.
    """

    def __init__(self, module: torch.nn.Module, job: Job, count_samples: Callable[..., int]) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self.job = job
        self._count_samples = count_samples

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or "job" not in self.__dict__:
            return self.module(*args, **kwargs)
        self._before_pass(args, kwargs)
        output = self.module(*args, **kwargs)
        self._after_pass(output)
        return output

    @torch.compiler.disable
    def _before_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.job._before_pass(self._count_samples(*args, **kwargs))

    @torch.compiler.disable
    def _after_pass(self, output: object) -> None:
        self.job._after_pass(tensors_in(output))

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Within it, backward() only accumulates. The next one outside, or the optimizer's step, averages the sum."""
        return self.job._no_sync() if "job" in self.__dict__ else contextlib.nullcontext()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Called when a module that holds this one is loaded, as torch.compile's is."""
        renamed = {
            f"{prefix}module.{key[len(prefix) :]}": state_dict.pop(key)
            for key in list(state_dict)
            if key.startswith(prefix)
        }
        state_dict.update(renamed)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("job", "_count_samples")}
