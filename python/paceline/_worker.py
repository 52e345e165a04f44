"""The table API, for people who write their own algorithms."""

import contextlib
import json
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType, TracebackType
from typing import Any, Self, SupportsFloat, Unpack

import numpy as np

from paceline import _core
from paceline._arrays import Array, Home, assign, host_floats, is_tensor
from paceline._calls import Calls
from paceline._cuts import Cuts
from paceline._errors import Error, InputError, PeerLostError, log
from paceline._lifetime import is_failure
from paceline._options import Options
from paceline._plans import Add, Mean, Plan, Rule
from paceline._session import Session
from paceline._sparse import CACHE_BYTES, COUNTER_BYTES, Initial, RowSpec, SparseTable

_RING = "all_reduce "  # Starts the names of its tables.
_RESUMED = "resumed"  # Before the names of the checkpoint's tables.
_ABSENT = "absent"
_ENDED, _AGAIN = b"ended", b"again"  # From the writer of a checkpoint to the rest.


class Table:
    """A worker's copy of some named tensors. `weights` and `gradients` are the memory that the transport uses.

    The weights change only during a call of their worker or one of its tables. After a write to them, calls raise.
    """

    def __init__(
        self, worker: _core.Worker, cuts: Cuts, calls: Calls, name: str, tensors: Mapping[str, Array], plan: Plan
    ) -> None:
        self._cuts, self._calls, self._name = cuts, calls, name
        self._home = Home.of(tensors.items())
        initial = {key: host_floats(key, array) for key, array in tensors.items()}
        declarations = [
            (key, values.shape, values.reshape(-1), 0, False, _core.Halves.NONE, False, ())
            for key, values in initial.items()
        ]
        self._table = table = worker.dense(name, declarations, plan, self._home.gpu)
        calls.homes.add(self._home)
        places = list(enumerate(initial.items()))
        self.weights: Mapping[str, Array] = MappingProxyType(
            {key: self._home.view(table.weights(at), values.shape) for at, (key, values) in places}
        )
        self.gradients: Mapping[str, Array] = MappingProxyType(
            {key: self._home.view(table.gradient(at), values.shape) for at, (key, values) in places}
        )
        self.fragments: Sequence[Sequence[str]] = [
            [key for at, key in enumerate(initial) if table.fragment_of(at) == fragment]
            for fragment in range(plan.fragments)
        ]
        for at, (key, array) in enumerate(self.weights.items()):
            on_host = None if self._home.gpu else np.asarray(table.weights(at))
            calls.writes.add(f"tensor '{key}' in table '{name}'", array, on_host)
            if not is_tensor(array):
                array.flags.writeable = False

    @property
    def clock(self) -> int:
        """The pushes that this worker has made. At a sync, it moves up to the highest."""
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
        with self._calls.on(self._name):
            if gradients is None or len(gradients) == len(self.gradients):
                return self._after(self._table.push_pull(samples))
            self._table.begin(samples)
            for at, key in enumerate(self.gradients):
                if key not in gradients:
                    self._table.unused(at)
            return self._after(self._table.finish())

    @contextlib.contextmanager
    def exchanging(self, fragment: int, gradients: Mapping[str, Array], *, samples: int = 1) -> Iterator[None]:
        """push_pull() for the tensors that `self.fragments[fragment]` names, while the block runs.

        Until it ends, call neither this table nor sync(), and leave those tensors' weights and gradients alone.
        """
        if fragment not in range(len(self.fragments)):
            raise InputError(f"the table has {len(self.fragments)} fragments, so there is no fragment {fragment}")
        if set(gradients) != set(names := self.fragments[fragment]):
            raise InputError(f"fragment {fragment} has the tensors {sorted(names)}, but got {sorted(gradients)}")
        self._write(gradients, samples)
        with self._calls.on(self._name):
            self._table.begin(samples, fragment)
            self._count_step(1)
            for at, key in enumerate(self.gradients):
                if key in gradients:
                    self._table.ready(at)
        try:
            yield
        finally:
            with self._calls.on(self._name):
                self._count_step(-1)
                self._after(self._table.finish())

    def _count_step(self, change: int) -> None:
        self._cuts.steps_under_way += change
        self._calls.writes.are_changing = self._cuts.steps_under_way > 0

    def push(self, gradients: Mapping[str, Array] | None = None, *, samples: int = 1) -> _core.StepResult:
        """Ends the clock without reading, and needs every tensor. With 0 samples, it only moves the clock on."""
        if gradients is not None and (lacking := [key for key in self.gradients if key not in gradients]):
            raise InputError(f"push() lacks tensor '{lacking[0]}'; only push_pull() can leave one unused")
        self._write(gradients, samples)
        with self._calls.on(self._name):
            return self._after(self._table.push(samples))

    def pull(self) -> _core.StepResult:
        """Reads at the current clock, and waits as long as the table's consistency demands."""
        with self._calls.on(self._name):
            return self._after(self._table.pull(), has_pushed=False)

    def pull_stored(self) -> _core.StepResult:
        """Reads the weights with no look-ahead, to save or evaluate them. It waits for no other worker."""
        with self._calls.on(self._name):
            return self._table.pull_stored()

    def _write(self, gradients: Mapping[str, Array] | None, samples: int) -> None:
        if not 0 <= operator.index(samples) <= 2**40:
            raise InputError(f"samples is {samples}, but must be from 0 to 2^40")
        for key, array in (gradients or {}).items():
            if key not in self.gradients:
                raise InputError(f"the table has no tensor '{key}'")
            assign(key, self.gradients[key], array)

    def _after(self, result: _core.StepResult, has_pushed: bool = True) -> _core.StepResult:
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
        self._calls = Calls(self._session)
        self._names: set[str] = set()
        self._left_in_checkpoint: set[str] = set()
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

    @property
    def asked_to_stop(self) -> bool:
        """Whether pods are terminating that the job cannot do without. All workers should then save, and exit."""
        return self._session.asked_to_stop()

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
        look_ahead: float | None = None,
        fragments: int = 1,
    ) -> Table:
        """Declares a table. Every worker makes this call, and all start from rank 0's values.

        If rank 0 is lost before the first push, that fails the job. Later, the lowest rank stands in for it.
        It lies where `tensors` do, and its views are PyTorch's if those are.
        """
        plan = Plan(
            rule, consistency, staleness, stretch, quorum, push_scale, correction, compression, top_k_share, look_ahead
        )
        with self._declaring(name):
            table = Table(self._worker, self._cuts, self._calls, name, tensors, replace(plan, fragments=fragments))
        is_at_start = not (self._cuts.has_pushed or self._session.is_late)
        if is_at_start and not isinstance(rule, Mean) and self._session.has_lost_rank_0():
            self._worker.refuse(f"rank 0 was lost before table '{name}' had its values; start the job again")
        return table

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
        admit_after: int = 1,
        expire_after: int | None = None,
        counter_bytes: int = COUNTER_BYTES,
    ) -> SparseTable:
        """Declares a map from 64-bit keys to rows of float32 or int32. Every worker makes this call.

        `shard_bytes` limits its memory on each shard, and by default all on a host share 3/4 of that. A key gets
        a row at `admit_after` pushes, which all shards together count in `counter_bytes`. A row that nobody has updated
        for `expire_after` clocks is dropped.
        """
        spec = RowSpec.of(
            width,
            dtype,
            initial,
            shard_bytes=shard_bytes,
            cache_bytes=cache_bytes,
            admit_after=admit_after,
            expire_after=expire_after,
            counter_bytes=counter_bytes,
        )
        plan = Plan(rule, consistency, staleness, push_scale=push_scale)
        with self._declaring(name):
            return SparseTable(self._worker, self._cuts, self._calls, name, spec, plan)

    @contextlib.contextmanager
    def _declaring(self, name: str) -> Iterator[None]:
        if name in self._left_in_checkpoint:
            raise InputError(
                f"table '{name}' is in the checkpoint, but would start afresh; declare every table before resume()"
            )
        with self._calls.on():
            yield
        self._cuts.on_declared(name)
        self._calls.on_declared()
        self._names.add(name)

    def all_reduce(self, array: Array) -> None:
        """Overwrites `array` with the mean of all workers', on a ring and in float32. Each shape keeps a table."""
        if not (array.is_floating_point() if is_tensor(array) else np.asarray(array).dtype.kind == "f"):
            raise InputError("all_reduce() writes a mean, so it needs an array of floats")
        key = (tuple(array.shape), str(array.device) if is_tensor(array) else "")
        if key not in self._rings:
            zeros = array.new_zeros(array.shape) if is_tensor(array) else np.zeros_like(array)
            self._rings[key] = self.dense(f"{_RING}{len(self._rings)}", {"array": zeros}, Mean(), "allreduce")
        ring = self._rings[key]
        workers, before = self.workers, ring.samples
        is_incomplete = ring.push_pull({"array": array}).incomplete
        # A survivor that was a step ahead of the others takes that step again, but with nothing.
        if is_incomplete or ring.samples - before < min(workers, self.workers):
            raise Error("a worker was lost during all_reduce(); the array is unchanged, so call it again")
        assign("array", array, ring.weights["array"])

    def sync(self) -> None:
        """Waits until every worker has made this call, and holds nobody back. All then have the same weights."""
        with self._calls.on():
            self._cuts.sync("sync()")

    def save(
        self, path: str | os.PathLike[str], sharded: bool = False, wait: bool = True, incremental: bool = False
    ) -> None:
        """sync(), after which the lowest rank streams every table to a file, whole or not at all.

        If `sharded`, that is a folder, in which the shards write their own parts side by side. Unless they `wait`, the
        other workers train on meanwhile, and the save fails if one that holds a shard or a part of a table dies.
        If `incremental`, it is such a folder too, and gets only the rows that have changed since the last save there.
        """
        with self._calls.on():
            while not self._try_to_save(os.fspath(path), sharded or incremental, wait, incremental):
                pass

    def _try_to_save(self, path: str, sharded: bool, wait: bool, incremental: bool) -> bool:
        """False on every worker if an owner was lost, whose backup has the same state."""
        pin, writer = self._cuts.sync(f"save({path!r})", pins=True)
        if not pin:
            news = self._worker.receive(writer) if wait else _ENDED
            if news is None:
                _core.Draft.revoke_all(path, sharded)
                log.warning("a process was lost while %s was being written, so that may have failed", path)
            return news != _AGAIN
        news = _ENDED
        try:
            pin.save(path, sharded, incremental)
            self._session.mark(f"checkpoint {path}")
        except PeerLostError:
            if not wait:
                raise
            news = _AGAIN
        finally:
            self._worker.send(set(self._worker.members()) - {writer}, memoryview(news))
        return news != _AGAIN

    def resume(self, path: str | os.PathLike[str]) -> bool:
        """Gives the declared tables what save() wrote, with any number of workers and shards. All make this call.

        It returns False if there is no such file. A newcomer finds the tables filled, so for it this does nothing.
        """
        if self._session.is_late:
            return True
        with self._calls.on():
            self._cuts.sync(f"resume({os.fspath(path)!r})")
            self._load(os.fspath(path)) if self._cuts.leads() else self._worker.cut(b"")
            states = self._cuts.brought()
            if (outcome := min(states, key=states.__getitem__)) == _ABSENT:
                return False
            if not outcome.startswith(_RESUMED):
                lost = Error(f"the worker that was reading {path} is lost")
                self._cuts.raise_on_all(InputError(outcome) if outcome else lost)
        self._left_in_checkpoint = set(json.loads(outcome.removeprefix(_RESUMED))) - self._names
        return True

    def _load(self, file: str) -> None:
        if not _core.find_checkpoint(file):
            return self._worker.cut((self._session.doubt_about_missing(file) or _ABSENT).encode(errors="replace"))
        try:
            saved = self._worker.open(file)
        except Error as error:
            return self._worker.cut(f"cannot resume from {file}: {error}".encode(errors="replace"))
        names = [name for name in saved.table_names() if not name.startswith(_RING)]
        return self._worker.cut((_RESUMED + json.dumps(names)).encode(), saved)

    def record(self, name: str, value: SupportsFloat | str, samples: int = 0) -> None:
        """Adds to the report: a number as a curve's point after the job's `samples`, and a text as a fact."""
        self._session.record(name, value, samples)

    def close(self) -> None:
        """Leaves the job. A process that holds a shard then waits until the others have left too."""
        self._calls.stop_watching()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and is_failure(error):
            self._session.lifetime.halt(error)
        self.close()
