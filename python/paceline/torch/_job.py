import contextlib
import os
from pathlib import Path
from typing import NoReturn, SupportsFloat

import torch

from paceline import _core
from paceline._errors import Error, InputError, PeerLostError, log
from paceline._options import Options
from paceline._session import Session
from paceline.torch._files import find_rows, read_checkpoint, write_checkpoint
from paceline.torch._member import Call, Member
from paceline.torch._method import NO_REPORT
from paceline.torch._pusher import Pusher, require_own_memory
from paceline.torch._replica import Replica
from paceline.torch._steps import Steps
from paceline.torch._sync_plan import AGAIN
from paceline.torch._watchdog import watchdog

_DONE = "done"
_ABSENT = "absent"


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


class Job:
    """A script's view of its job, as `model.job`.

    sync(), average(), report(), save() and resume() each wait until every worker has made the same call, and hold back
    none that has steps left to take. Afterwards all have the same weights and buffers, except that average() and
    report() leave weights that the script has swapped in.
    """

    def __init__(self, replica: Replica, options: Options, host_reduce: bool) -> None:
        if replica.method.consistency == "switch" or not replica.method.averages_first:
            require_own_memory(replica)
        self._replica = replica
        self._session = Session(options, replica.subgroup)
        with self._session.lifetime.halting_on_error(), torch.inference_mode(False):
            if host_reduce and replica.method.averages_first:
                self._session.worker.reduce_on_host()
            self._member = Member(replica, self._session)
        self._steps = Steps(self._member)
        if replica.method.is_inexact:
            replica.sharding.find_replicated()
        self._steps_on_entry = replica.steps
        self._workers_lost = 0
        watchdog.start()

    @property
    def rank(self) -> int:
        """Ranks are never used twice, so a late worker's may be above the number of workers."""
        return self._session.worker.rank

    @property
    def workers(self) -> int:
        """The number of workers as of the last sync, which they make when a process comes or dies."""
        return len(self._member.members)

    @property
    def place(self) -> int:
        """This worker's index, from 0 to `workers` - 1. Shard the data by it."""
        return self._member.members.index(self.rank)

    @property
    def samples(self) -> int:
        """How many samples all workers together have trained on, as of this worker's last exchange."""
        if self._steps.has_uncounted_step:
            raise InputError(
                "job.samples counts calls of the wrapped model, but the last step followed none; call that"
            )
        return self._replica.samples

    @property
    def steps(self) -> int:
        """This worker's count of steps. A late worker or a resumed job continues from the leading worker's."""
        return self._replica.steps

    @property
    def consistency(self) -> str:
        """The current mode. Under switch, that is bsp or asp."""
        mode = self._replica.method.consistency
        return mode if mode != "switch" else "asp" if isinstance(self._member.engine, Pusher) else "bsp"

    @property
    def coordinator(self) -> str:
        """Where further workers can join."""
        return self._session.coordinator

    @property
    def asked_to_stop(self) -> bool:
        """Whether pods are terminating that the job cannot do without. All workers should then save, and exit."""
        return self._session.asked_to_stop()

    def sync(self) -> None:
        """Waits for all workers, which then have the same weights and buffers."""
        self._steps.make_call(Call("sync"))

    def average(self, value: SupportsFloat, weight: float = 1) -> float:
        """The mean of a number over all workers. A weight is usually the count of samples behind it."""
        return self._steps.make_call(Call("average", _number(value), _number(weight))).mean

    def report(self, loss: SupportsFloat, weight: float = 1) -> float:
        """average() for the validation loss, by which `switch` decides."""
        replica = self._replica
        if replica.switch_reason == NO_REPORT:
            self._member.warn_once(
                f"reported losses come too late to decide the switch, which was made because {NO_REPORT}; "
                "report once before then, or give prepare() a switch_earliest or switch_latest"
            )

        def note(mean: float, leader: int) -> str:
            if leader == self.rank:
                self.record("reported loss", mean)
            replica.losses = [*replica.losses[-replica.method.switch_window :], mean]
            replica.consider_switch(replica.losses)
            return ""

        return self._steps.make_call(Call("report", _number(loss), _number(weight), note)).mean

    def record(self, name: str, value: SupportsFloat | str) -> None:
        """Adds to report.html: a number as a curve's point, and a text as a fact. It waits for nobody."""
        self._session.record(name, value, self._replica.samples)

    def stats(self) -> dict[str, float]:
        """Numbers for any logger; docs/reference/pytorch.md lists them. It waits for nobody."""
        if not self._member.has_left:
            self._workers_lost = self._session.worker.lost()
        job = {"workers": self.workers, "workers_lost": self._workers_lost, "samples": self._replica.samples}
        return {**job, "steps": self.steps, **self._member.shared.stats.numbers()}

    def save(self, path: str | os.PathLike[str], sharded: bool = False, incremental: bool = False) -> None:
        """The lowest rank writes the model, its optimizers, schedulers, scaler, `state` and progress, atomically.

        If `sharded`, that is a folder, in which the shards write their embeddings' rows side by side. If `incremental`,
        it is such a folder too, and gets only the rows that have changed since the last save there.
        """
        file, replica, sharded = Path(path), self._replica, sharded or incremental
        replica.require_fit_for_a_file()
        writers: set[int] = set()

        def write(_: float, writer: int) -> str:
            writers.add(writer)
            if writer != self.rank:
                return ""
            try:
                state = replica.export(replica.frozen | replica.trained) | {"unnamed": replica.unnamed.export()}
                rest = {
                    "residuals": self._member.residuals,
                    "embeddings": replica.embeddings.outline(),
                    "other_workers": self._member.local_optimizers.for_file(),
                }
                state |= {key: value for key, value in rest.items() if value}
                if len(writers) > 1:
                    _core.Draft.revoke_all(file, sharded)
                rows = replica.embeddings.pin(self._session.worker)
                # A frozen writer that had no draft to revoke learns that it is out once it has made one.
                write_checkpoint(file, state, sharded, rows, self._member.require_membership, incremental)
            except PeerLostError:
                return AGAIN
            except Error as error:
                return str(error)
            self._session.mark(f"checkpoint {file}")
            return _DONE

        if (outcome := self._steps.make_call(Call("save", run=write, needs_runner=True)).outcome) != _DONE:
            self._raise_on_all(Error(outcome))

    def resume(self, path: str | os.PathLike[str]) -> bool:
        """Goes on from what save() wrote, with any number of workers. Returns False if there is no such file.

        The lowest rank reads it. A late worker has just been given the job's state, so for it this does nothing.
        """
        file = Path(path)
        self._replica.require_all_ranks()
        if self._session.is_late and self.steps == self._steps_on_entry:
            return True

        def read(_: float, reader: int) -> str:
            if reader != self.rank:
                return ""
            if not (found := _core.find_checkpoint(file)):
                return self._session.doubt_about_missing(file) or _ABSENT
            try:
                self._replica.require_fit_for_a_file()
                state = read_checkpoint(found)
                self._replica.require_fit(state)
                rows = self._session.worker.open_rows(found, *span) if (span := find_rows(found)) else None
                self._replica.embeddings.require_rows_in(state.get("embeddings", {}), rows)
            except Error as error:
                return f"cannot resume from {file}: {error}"
            self._member.restart_from(state, rows)
            return _DONE

        outcome = self._steps.make_call(Call("resume", run=read, needs_runner=True)).outcome
        if outcome not in (_DONE, _ABSENT):
            self._raise_on_all(InputError(outcome))
        return outcome == _DONE

    def close(self) -> None:
        """Leaves the job, as at exit, and the model is then a plain one. With a shard, it waits for the rest."""
        self._session.close()

    def _raise_on_all(self, error: Error) -> NoReturn:
        """Once all know of it: the first to end may take a shard along, and the rest would only hear of that."""
        with contextlib.suppress(Error):
            self.average(0)
        raise error

    def _on_wrapped_again(self) -> None:
        if self._member.has_left:
            return
        if self._replica.method.consistency != "bsp" or self._replica.method.steps_per_push > 1:
            raise InputError(
                "the prepared model is being wrapped in DistributedDataParallel, which would make every step wait for "
                "all ranks; use prepare() in DDP's place, and turn off a trainer's own wrapping"
            )
        log.warning("the prepared model is wrapped in DistributedDataParallel too, so gradients are averaged twice")
