"""Notices that a script is about to save, copy or evaluate a model whose parameters hold a prediction."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

_METHODS = ("train", "state_dict", "__reduce_ex__", "__deepcopy__")
_FOR_TORCHSCRIPT = "__prepare_scriptable__"
_HOOK_KEY = -1  # PyTorch's own count from 0. Were it new each time, compiled code would be compiled again.


def _modules_with(module: torch.nn.Module, ids: set[int]) -> list[torch.nn.Module]:
    return [each for each in module.modules() if any(id(parameter) in ids for parameter in each.parameters())]


class WeightUses:
    """While it watches, the modules have attributes in front of those methods. Copies and pickles get none of them.

    `on_use` is told whether the use is an evaluation. Its owner is not kept alive.
    """

    def __init__(
        self, module: torch.nn.Module, trained: Iterable[torch.Tensor], on_use: Callable[[bool], None]
    ) -> None:
        self._root, self._ids = module, set(map(id, trained))
        self._on_use = weakref.WeakMethod(on_use)
        self._callable = {module, getattr(module, "_orig_mod", module)}  # A compiled one, and what it was made from.
        self._process = os.getpid()
        self._hook = self._before_forward
        self._placed: list[tuple[torch.nn.Module, str, object]] = []

    def watch(self) -> None:
        if self._placed:
            return
        modules = _modules_with(self._root, self._ids)
        places = [(each, name) for each in modules for name in _METHODS if hasattr(type(each), name)]
        for module, name in (*places, (self._root, _FOR_TORCHSCRIPT)):
            if name not in vars(module):
                vars(module)[name] = call = functools.partial(self._call, module, name)
                self._placed.append((module, name, call))
        for module in self._callable:
            module._forward_pre_hooks[_HOOK_KEY] = self._hook

    def stop(self) -> None:
        placed, self._placed = self._placed, []
        for module, name, call in placed:
            if vars(module).get(name) is call:
                del vars(module)[name]
        for module in self._callable if placed else ():
            module._forward_pre_hooks.pop(_HOOK_KEY, None)

    @torch.compiler.disable
    def _announce(self, evaluates: bool) -> None:
        if self._placed and self._process == os.getpid() and (on_use := self._on_use()) is not None:
            on_use(evaluates)
        else:
            self.stop()

    def before_copy(self) -> None:
        self._announce(evaluates=False)
        self.stop()

    def _call(self, module: torch.nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(getattr(type(module), name, lambda same: same), module, *args, **kwargs)
        if name not in ("train", "state_dict"):
            self.before_copy()
            return call()
        if name == "train" and (args[0] if args else kwargs.get("mode", True)):
            return call()
        self._announce(evaluates=name == "train")
        was_watching = bool(self._placed)
        self.stop()  # Or each layer would announce it again.
        try:
            return call()
        finally:
            if was_watching:
                self.watch()

    def _before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return
        is_checkpointed = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if not is_checkpointed:
            self._announce(evaluates=True)
