"""After a stale step the parameters are a prediction. A script that saves or evaluates them gets the stored weights."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence

import torch

from paceline import _core
from paceline._errors import Error, log
from paceline.torch._edits import differing
from paceline.torch._member import Member
from paceline.torch._pusher import Pusher
from paceline.torch._weight_uses import WeightUses


def _leave_stored(
    table: _core.Table, as_read: Sequence[torch.Tensor], references: Sequence[weakref.ref[torch.nn.Parameter]]
) -> None:
    """In the parameters that outlive the wrapper and the optimizer, unless the script has changed them."""
    pairs = zip((reference() for reference in references), as_read, strict=True)
    unedited = [(each, read) for each, read in pairs if each is not None and not differing([each], [read])]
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
            self._member.session.when_dropped(leave if is_shown else None)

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
