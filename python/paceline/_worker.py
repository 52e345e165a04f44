"""The table API, for people who write their own algorithms."""

import operator
import os
from collections.abc import Mapping
from types import MappingProxyType, TracebackType
from typing import Any, Self, SupportsFloat, Unpack

import numpy as np

from paceline import _core
from paceline._arrays import Array, Home, assign, host_floats, is_tensor
from paceline._cuts import PASSING, Cuts
from paceline._errors import Error, InputError
from paceline._lifetime import is_failure
from paceline._options import Options
from paceline._plans import Add, Mean, Plan, Rule
from paceline._session import Session
from paceline._sparse import CACHE_BYTES, Initial, RowSpec, SparseTable

_SYNCING = b"syncing"
_SAVING = b"saving"
_RESUMED = b"resumed"
_ABSENT = b"absent"


class Table:
    """A worker's copy of some named tensors. `weights` and `gradients` are the memory that the transport uses.

    The weights change only during a call of their worker or one of its tables. Do not write to them.
    """

    def __init__(self, worker: _core.Worker, cuts: Cuts, name: str, tensors: Mapping[str, Array], plan: Plan) -> None:
        self._cuts, self._name = cuts, name
        self._home = Home.of(tensors.items())
        initial = {key: host_floats(key, array) for key, array in tensors.items()}
        declarations = [(key, values.shape, values.reshape(-1), 0, False) for key, values in initial.items()]
        self._table = table = worker.dense(name, declarations, plan, self._home.gpu)
        cuts.on_declared(name)
        places = list(enumerate(initial.items()))
        self.weights: Mapping[str, Array] = MappingProxyType(
            {key: self._home.view(table.weights(at), values.shape) for at, (key, values) in places}
        )
        self.gradients: Mapping[str, Array] = MappingProxyType(
            {key: self._home.view(table.gradient(at), values.shape) for at, (key, values) in places}
        )
        for array in self.weights.values():
            if not is_tensor(array):
                array.flags.writeable = False

    @property
    def clock(self) -> int:
        """The pushes that this worker has made. When the workers meet, it moves up to the highest."""
        return self._table.clock

    @property
    def samples(self) -> int:
        """The samples of all workers' pushes, as of this worker's last call."""
        return self._table.samples

    def push_pull(self, gradients: Mapping[str, Array] | None = None, *, samples: int = 1) -> _core.StepResult:
        """Pushes and reads in one round trip. The gradients are means over `samples`.

        Without `gradients`, it pushes what `self.gradients` holds. A tensor that they lack is unused in this step.
        """
        self._write(gradients, samples)
        if gradients is None or len(gradients) == len(self.gradients):
            return self._attend(self._table.push_pull(samples))
        self._table.begin(samples)
        for at, key in enumerate(self.gradients):
            if key not in gradients:
                self._table.unused(at)
        return self._attend(self._table.finish())

    def push(self, gradients: Mapping[str, Array] | None = None, *, samples: int = 1) -> _core.StepResult:
        """Ends the clock without reading, and needs every tensor. With 0 samples, it only moves the clock on."""
        if gradients is not None and (lacking := [key for key in self.gradients if key not in gradients]):
            raise InputError(f"push() lacks tensor '{lacking[0]}'; only push_pull() can leave one unused")
        self._write(gradients, samples)
        return self._attend(self._table.push(samples))

    def pull(self) -> _core.StepResult:
        """Reads at the current clock, and waits as long as the table's consistency demands."""
        self._home.catch_up()
        return self._attend(self._table.pull(), has_pushed=False)

    def _write(self, gradients: Mapping[str, Array] | None, samples: int) -> None:
        if not 0 <= operator.index(samples) <= 2**40:
            raise InputError(f"samples is {samples}, but must be from 0 to 2^40")
        for key, array in (gradients or {}).items():
            if key not in self.gradients:
                raise InputError(f"the table has no tensor '{key}'")
            assign(key, self.gradients[key], array)
        self._home.catch_up()

    def _attend(self, result: _core.StepResult, has_pushed: bool = True) -> _core.StepResult:
        self._cuts.after(self._name, result._cut_due, has_pushed)
        return result


class Worker:
    """Joins a job: that of the launcher or process group, or the one at `coordinator`.

    It leaves at exit, or once nothing refers to it or to one of its tables.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._session = Session(options)
        self._worker = self._session.worker
        self._cuts = Cuts(self._session)
        self._rings: dict[tuple[tuple[int, ...], str], Table] = {}

    @property
    def rank(self) -> int:
        return self._worker.rank

    @property
    def workers(self) -> int:
        """How many the job has now. Ranks are never used twice, so one may be above this."""
        return len(self._worker.members())

    @property
    def coordinator(self) -> str:
        """Where further workers can join."""
        return self._session.coordinator

    def dense(
        self,
        name: str,
        tensors: Mapping[str, Array],
        rule: Rule = Add(),  # noqa: B008
        consistency: str = "bsp",
        *,
        staleness: int = 3,
        stretch: int = 12,
        quorum: int = 2,
        push_scale: float | None = None,
        correction: str = "auto",
        compression: str = "none",
        top_k_share: float = 0.01,
    ) -> Table:
        """Declares a table. Every worker makes this call, and all start from rank 0's values.

        It lies where `tensors` do, and its views are PyTorch's if those are.
        """
        plan = Plan(rule, consistency, staleness, stretch, quorum, push_scale, correction, compression, top_k_share)
        return Table(self._worker, self._cuts, name, tensors, plan)

    def sparse(
        self,
        name: str,
        width: int,
        rule: Rule = Add(),  # noqa: B008
        consistency: str = "bsp",
        *,
        staleness: int = 3,
        push_scale: float | None = None,
        dtype: Any = np.float32,
        initial: Initial = 0,
        shard_bytes: int = 0,
        cache_bytes: int = CACHE_BYTES,
    ) -> SparseTable:
        """Declares a map from 64-bit keys to rows of float32 or int32. Every worker makes this call.

        `shard_bytes` limits its memory on each shard, by default to three quarters of the host's.
        """
        spec = RowSpec.of(width, dtype, initial, shard_bytes, cache_bytes)
        rows = self._worker.sparse(name, spec, Plan(rule, consistency, staleness, push_scale=push_scale))
        self._cuts.on_declared(name)
        return SparseTable(rows, spec, lambda is_due: self._cuts.after(name, is_due))

    def all_reduce(self, array: Array) -> None:
        """Overwrites `array` with the mean of all workers', on a ring and in float32. Each shape keeps a table."""
        if not (array.is_floating_point() if is_tensor(array) else np.asarray(array).dtype.kind == "f"):
            raise InputError("all_reduce() writes a mean, so it needs an array of floats")
        key = (tuple(array.shape), str(array.device) if is_tensor(array) else "")
        if key not in self._rings:
            zeros = array.new_zeros(array.shape) if is_tensor(array) else np.zeros_like(array)
            self._rings[key] = self.dense(f"all_reduce {len(self._rings)}", {"array": zeros}, Mean(), "allreduce")
        ring = self._rings[key]
        if ring.push_pull({"array": array}).incomplete:
            raise Error("a worker was lost during all_reduce(); the array is unchanged, so call it again")
        assign("array", array, ring.weights["array"])

    def sync(self) -> None:
        """Waits until every worker has made this call, and holds nobody back. All then have the same weights."""
        self._cuts.on_cut()
        while PASSING in self._worker.cut(_SYNCING).values():
            pass

    def save(self, path: str | os.PathLike[str]) -> None:
        """sync(), after which the lowest rank writes every table to a file, whole or not at all."""
        self._cuts.on_cut()
        while True:  # Who leads is known for certain only after a cut.
            snapshot = self._worker.snapshot(_SAVING) if self._leads() else None
            states = self._worker.states() if snapshot else self._worker.cut(_SYNCING)
            if _SAVING in states.values() and PASSING not in states.values():
                break
        if snapshot:
            snapshot.write(os.fspath(path))
            self._session.mark(f"checkpoint {os.fspath(path)}")

    def resume(self, path: str | os.PathLike[str]) -> bool:
        """Gives the declared tables what save() wrote, with any number of workers and shards. All make this call.

        It returns False if there is no such file. A newcomer finds the tables filled, so for it this does nothing.
        """
        if self._session.is_late:
            return True
        self.sync()
        states = self._load(os.fspath(path)) if self._leads() else self._worker.cut(b"")
        if (outcome := states[min(states)]) not in (_RESUMED, _ABSENT):
            raise InputError(outcome.decode()) if outcome else Error(f"the worker that was reading {path} is lost")
        return outcome == _RESUMED

    def _load(self, file: str) -> dict[int, bytes]:
        if not os.path.lexists(file):
            return self._worker.cut(_ABSENT)
        try:
            return self._worker.load_all(_core.Snapshot.read(file), _RESUMED)
        except Error as error:
            return self._worker.cut(f"cannot resume from {file}: {error}".encode(errors="replace"))

    def record(self, name: str, value: SupportsFloat | str, samples: int = 0) -> None:
        """Adds to the report: a number as a curve's point after the job's `samples`, and a text as a fact."""
        self._session.record(name, value, samples)

    def _leads(self) -> bool:
        return self.rank == self._worker.members()[0]

    def close(self) -> None:
        """Leaves the job. A process that holds a shard then waits until the others have left too."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._session.halt(error) if error is not None and is_failure(error) else self.close()
