"""After a stale step the parameters are a prediction. A script that saves or evaluates them gets the stored weights."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from paceline import _core
from paceline._errors import Error, log
from paceline.torch._edits import differing
from paceline.torch._member import Member
from paceline.torch._pusher import Pusher
from paceline.torch._sharded import local

_METHODS = ("train", "state_dict", "__reduce_ex__", "__deepcopy__")
_FOR_TORCHSCRIPT = "__prepare_scriptable__"
_HOOK_KEY = -1  # PyTorch's own count from 0. Were it new each time, compiled code would be compiled again.


class WeightUses:
    """Notices that a script is about to save, copy or evaluate a model whose parameters hold a prediction.

    While it watches, the modules have attributes in front of those methods. Copies and pickles get none of them.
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
        modules = [each for each in self._root.modules() if not self._ids.isdisjoint(map(id, each.parameters()))]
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


def _leave_stored(
    table: _core.Table, as_read: Sequence[torch.Tensor], references: Sequence[weakref.ref[torch.nn.Parameter]]
) -> None:
    """In the parameters that outlive the wrapper and the optimizer, unless the script has changed them."""
    pairs = zip((reference() for reference in references), as_read, strict=True)
    unedited = [
        (local(each), read) for each, read in pairs if each is not None and not differing([local(each)], [read])
    ]
    if unedited:
        with contextlib.suppress(Error):
            table.pull_stored()
            for parameter, stored in unedited:
                parameter.data.copy_(stored)


class LookAhead:
    """Changes the parameters between the two. `on_use` is WeightUses's, and is to call show_stored() if it may."""

    def __init__(self, member: Member, on_use: Callable[[bool], None]) -> None:
        self._member, self._shared = member, member.shared
        self.uses = WeightUses(member.replica.module, member.shared.parameters, on_use)
        self._was_shown = False

    @property
    def _pusher(self) -> Pusher | None:
        """If it has a prediction."""
        engine = self._member.engine
        if isinstance(engine, Pusher) and engine.has_prediction and not self._member.has_left:
            return engine
        return None

    def follow(self) -> None:
        """After anything that may have read."""
        pusher = self._pusher
        self.uses.watch() if pusher else self.uses.stop()
        if (is_shown := bool(pusher and pusher.holds_prediction)) != self._was_shown:
            self._was_shown = is_shown
            references = [weakref.ref(parameter) for parameter in self._shared.parameters]
            leave = functools.partial(_leave_stored, self._shared.table, self._shared.incoming, references)
            self._member.session.lifetime.when_dropped = leave if is_shown else None

    @torch.inference_mode(False)
    def show_stored(self) -> None:
        """A script may be saving what it can of a job that has failed, so this does not raise that."""
        try:
            if pusher := self._pusher:
                with self._shared.waiting if pusher.holds_prediction else contextlib.nullcontext():
                    pusher.show_stored()
        except Error as error:
            log.warning("the job's stored weights cannot be read, so the model keeps its last look-ahead: %s", error)
        finally:
            self.follow()

    def show_prediction(self) -> bool:
        """Takes show_stored() back, as training goes on. Returns whether there was any to take back."""
        if not ((pusher := self._pusher) and pusher.stored):
            return False
        with self._shared.waiting.lock, torch.inference_mode(False):
            pusher.show_prediction()
            self.follow()
        return True
