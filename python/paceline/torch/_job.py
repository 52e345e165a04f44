import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import SupportsFloat

import torch

from paceline._errors import Error, InputError
from paceline._options import Options
from paceline._session import Session
from paceline.torch._agenda import Word
from paceline.torch._files import read_checkpoint, write_checkpoint
from paceline.torch._member import Errand, Member
from paceline.torch._pusher import Pusher, require_own_memory
from paceline.torch._replica import Replica

_DONE = "done"
_ABSENT = "absent"


def _mean(words: list[Word]) -> float:
    weight = sum(word.weight for word in words)
    return sum(word.value * word.weight for word in words if word.weight) / weight if weight else math.nan


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


class Job:
    """A script's view of its job, as `model.job`.

    sync(), average(), report(), save() and resume() each wait until every worker has made the same call, and hold back
    none that has steps left to take. Afterwards all have the same weights and buffers.
    """

    def __init__(self, replica: Replica, options: Options) -> None:
        if replica.method.consistency == "switch" or not replica.method.averages_first:
            require_own_memory(replica)
        self._replica = replica
        self._session = Session(options)
        with self._session.halting_on_error():
            self._member = Member(replica, self._session)
        self._steps_on_entry = replica.steps

    @property
    def rank(self) -> int:
        """Ranks are never used twice, so a newcomer's may be above the number of workers."""
        return self._session.worker.rank

    @property
    def workers(self) -> int:
        """As of the last time that they met, which they do when a process comes or dies."""
        return len(self._member.members)

    @property
    def place(self) -> int:
        """This worker's among those, from 0: its share of the data."""
        return self._member.members.index(self.rank)

    @property
    def samples(self) -> int:
        """That all workers together have trained on, as of this worker's last exchange."""
        return self._replica.samples

    @property
    def steps(self) -> int:
        """Of this worker's optimizer. A newcomer or a resumed job goes on from the leading worker's."""
        return self._replica.steps

    @property
    def consistency(self) -> str:
        """What holds now: under switch, bsp or asp."""
        mode = self._replica.method.consistency
        return mode if mode != "switch" else "asp" if isinstance(self._member.engine, Pusher) else "bsp"

    @property
    def coordinator(self) -> str:
        """Where further workers can join."""
        return self._session.coordinator

    def sync(self) -> None:
        self._member.attend(Errand("sync"))

    def average(self, value: SupportsFloat, weight: float = 1) -> float:
        """The mean of a number over all workers. A weight is usually the count of samples behind it."""
        return _mean(self._member.attend(Errand("average", _number(value), _number(weight)))[0])

    def report(self, loss: SupportsFloat, weight: float = 1) -> float:
        """average() for the validation loss, by which `switch` decides."""
        replica = self._replica

        def note(words: list[Word], leader: int) -> str:
            if leader == self.rank:
                self.record("reported loss", _mean(words))
            replica.losses = [*replica.losses[-replica.method.switch_window :], _mean(words)]
            reason = replica.method.reason_to_switch(replica.samples, replica.losses)
            replica.switch_reason = replica.switch_reason or reason
            return ""

        return _mean(self._member.attend(Errand("report", _number(loss), _number(weight), note))[0])

    def record(self, name: str, value: SupportsFloat | str) -> None:
        """Adds to report.html: a number as a curve's point, and a text as a fact. It waits for nobody."""
        self._session.record(name, value, self.samples)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The lowest rank writes the model, its embeddings, the optimizer, `state` and the progress, atomically."""
        file = Path(path)

        def write(_: list[Word], writer: int) -> str:
            if writer != self.rank:
                return ""
            try:
                residuals = {"residuals": self._member.residuals} if self._member.residuals else {}
                write_checkpoint(file, self._replica.export() | residuals, self._replica.embeddings.export())
            except Error as error:
                return str(error)
            self._session.mark(f"checkpoint {file}")
            return _DONE

        if (outcome := self._member.attend(Errand("save", run=write))[1]) != _DONE:
            raise Error(outcome or f"the worker that was writing {file} is lost; save again")

    def resume(self, path: str | os.PathLike[str]) -> bool:
        """Goes on from what save() wrote, with any number of workers. Returns False if there is no such file.

        The lowest rank reads it. A newcomer has just been given the job's state, so for it this does nothing.
        """
        file = Path(path)
        if self._session.is_late and self.steps == self._steps_on_entry:
            return True

        def read(_: list[Word], reader: int) -> str:
            if reader != self.rank:
                return ""
            if not os.path.lexists(file):
                return _ABSENT
            try:
                state = read_checkpoint(file)
                self._replica.require_fit(state)
            except InputError as error:
                return f"cannot resume from {file}: {error}"
            self._member.restart_from(state)
            return _DONE

        if (outcome := self._member.attend(Errand("resume", run=read))[1]) not in (_DONE, _ABSENT):
            raise InputError(outcome) if outcome else Error(f"the worker that was reading {file} is lost")
        return outcome == _DONE

    def close(self) -> None:
        """Leaves the job, as at exit, and the model is then a plain one. With a shard, it waits for the rest."""
        self._session.close()

    def _before_pass(self, samples: int) -> None:
        if not self._member.has_left:
            self._member.before_pass(samples)

    def _after_pass(self, outputs: Iterable[torch.Tensor]) -> None:
        if not self._member.has_left:
            self._member.engine.after_pass(outputs)

    @contextlib.contextmanager
    def _no_sync(self) -> Iterator[None]:
        before, self._member.engine.accumulates = self._member.engine.accumulates, True
        try:
            yield
        finally:
            self._member.engine.accumulates = before
