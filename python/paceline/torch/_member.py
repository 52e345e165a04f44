"""A worker's part in a sync: the cuts at which the replicas are made alike, and the job's calls are run."""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline._core import SavedState
from paceline._errors import Error, InputError, log
from paceline._session import Session
from paceline.torch._averager import Averager
from paceline.torch._local_optimizers import LocalOptimizers
from paceline.torch._messages import receive_state, receive_tensors, send_state, send_tensors
from paceline.torch._pusher import Pusher, copies_of
from paceline.torch._replica import Replica, first_difference
from paceline.torch._round_header import RoundHeader
from paceline.torch._shared import Shared
from paceline.torch._streaming_pusher import StreamingPusher
from paceline.torch._sync_plan import Action, Decision, Plan, Status

# Beyond one for each worker. Each action that is undone stands for a process that came or went.
_MOST_ACTIONS = 200
# A script may make these calls while it evaluates other weights, such as an average, so they leave its edits alone.
_EVALUATING_CALLS = ("average", "report")
_LOST_AT_START = "rank 0 was lost before the others had its weights; start the job again"


@dataclass
class Call:
    """A call that all workers make. `run` turns their values' mean and the acting rank into an outcome."""

    name: str
    value: float = 0
    weight: float = 0
    run: Callable[[float, int], str] | None = None
    needs_runner: bool = False  # Until the sync ends. If that is lost, the next rank runs it again.


class CallResult(NamedTuple):
    callers: int
    mean: float
    outcome: str


def lone_call_error(name: str) -> str:
    return (
        f"only some workers called job.{name}(), which waits for all; call it on every rank. For a file that rank 0 "
        "alone writes, use torch.save()"
    )


class Member:
    def __init__(self, replica: Replica, session: Session) -> None:
        self.replica, self.session, self._worker = replica, session, session.worker
        self.members = [0]
        self.has_left = False
        self.may_edit = not session.is_late  # A newcomer's script must not reset the job.
        self.has_passing_edits = False  # The script changes weights for a batch, as with noise, and takes that back.
        self.lone_call = ""  # One that the others trained on past, and left without.
        self.others_call = ""  # One that others were making at the last sync.
        self._is_new = True
        self._new_weights: dict[str, NDArray[np.float32]] = {}
        self._edit_waits: int | None = None  # While the script's edits are to become the job's.
        self._wants_frozen = False
        self._awaits_rows = False  # Those that rank 0 loaded before the start.
        self._taken_buffers: int | None = (
            None  # The leader's checksum, which a cache of another size would never reach.
        )
        # The shards' state for the table: as of this sync, for a checkpoint; and from one, to be loaded.
        self.residuals: dict[str, Any] = {}
        self._new_residuals: dict[str, Any] = {}
        self.local_optimizers = LocalOptimizers(replica)
        self._call: Call | None = None
        self._repeatable: tuple[Call, int] | None = None  # One that has been run in this sync, and by whom.
        self._is_evaluating = self._is_blocked = False
        self._outcome = ""
        self._on_arrival = (0, 0)  # At the call: the table's samples, and the workers that had been lost.
        self._warnings: set[str] = set()

        order = list(replica.trained) if session.is_late else self._agree_on_model()
        header = RoundHeader(replica) if replica.method.averages_first else None
        self.shared = Shared(self._worker, replica, order, len(header) if header else 0)
        replica.embeddings.declare(self._worker, self.shared.waiting)
        self.engine: Averager | Pusher = (
            Averager(self._worker, replica, self.shared, header)
            if header
            else StreamingPusher(session, replica, self.shared)
            if replica.method.streams
            else Pusher(self._worker, replica, self.shared)
        )
        replica.era = 1 if self._worker.rank == 0 else 0
        if self._worker.rank != 0:
            replica.embeddings.drop_loaded_rows()
        if not session.is_late:
            self._worker.cut(self._status())
        self._follow()
        if replica.era == 0 or self._awaits_rows:
            self._worker.refuse(_LOST_AT_START)

    def _agree_on_model(self) -> list[str]:
        """Returns the order of rank 0's parameters."""
        ours, rank = self.replica.description(), self._worker.rank
        state = zlib.compress(json.dumps([list(self.replica.trained), ours]).encode()) if rank == 0 else b""
        self._worker.cut(state)
        if not (state := self._worker.reduce(lambda states: states.get(0, b""))):
            self._worker.refuse(_LOST_AT_START)
        order, theirs = json.loads(zlib.decompress(state))
        if difference := first_difference(ours, rank, theirs, 0):
            self._worker.refuse(difference)
        return list(order)

    def stop(self, at_exit: bool) -> None:
        """A push may wait for the others, which a process that exits with an error must not."""
        with self.shared.waiting, torch.inference_mode(False):
            self.has_left = True
            if isinstance(self.engine, Averager):
                if not at_exit:
                    self.engine.recover()
                self.engine.stop()
            elif at_exit:
                self.engine.before_exit()
            else:
                self.engine.hold_edits()
                self.engine.flush()
                if self.engine.has_prediction:
                    self.engine.show_stored()
            self.replica.embeddings.stop(keeps_rows=not at_exit)

    def require_membership(self) -> None:
        """While a call is run. It asks the coordinator, and raises if the job has gone on without this worker."""
        self._worker.reduce(Plan.reduce)

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)

    def share_edits(self) -> None:
        """Gives the job the weights and rows that the script has loaded or changed. All workers sync for that."""
        self._edit_waits = 0
        while self._edit_waits is not None:
            with self.session.lifetime.halting_on_error(), self.shared.waiting:
                self._worker.call_cut()
                self.replica.embeddings.end_clocks()
                if isinstance(self.engine, Pusher) and self.engine.has_steps:  # In the same round as the others'.
                    self.engine.hold_edits()
                    self.engine.flush()
                else:
                    self.shared.table.push(0)
            self._sync()

    def undo_edits(self) -> None:
        self.replica.embeddings.drop_loaded_rows()
        if isinstance(self.engine, Pusher):
            self.engine.undo_edits()

    def make_call(self, call: Call) -> CallResult:
        if self.has_left:
            raise InputError(f"job.{call.name}() was called after job.close()")
        self._on_arrival = self.shared.table.samples, self._worker.lost()
        self._call, expected = call, len(self.members)
        self._edit_waits = 0 if self._shares_at_call else None
        self._is_evaluating = call.name in _EVALUATING_CALLS
        while not (result := self._sync()):
            pass
        self._edit_waits, self._is_evaluating = None, False
        if result.callers < expected:
            self.warn_once(f"some workers left or were lost without calling job.{call.name}(), which all must")
        return result

    def sync(self) -> None:
        self._sync()

    def sync_while_blocked(self) -> None:
        """From another thread."""
        self._is_blocked = True
        try:
            self._sync()
        finally:
            self._is_blocked = False

    def _sync(self) -> CallResult | None:
        with self.session.lifetime.halting_on_error(), self.shared.waiting, torch.inference_mode(False):
            if not self.may_edit:
                self.undo_edits()
            if isinstance(self.engine, Averager):
                self.engine.before_sync()
            else:
                self.engine.hold_edits()
                self.engine.flush()
            self._worker.cut(self._status())
            return self._follow()

    def _fetch_residuals(self) -> None:
        """Those of a codec, and DiLoCo's outer momentum."""
        slots = self._worker.slots(self.shared.table, self._status())
        by_name = {name: slots.get(name, {}) for name in self.shared.names}
        self.residuals = {
            self._kind_of_push: {
                name: {slot: torch.from_numpy(values) for slot, values in each.items()}
                for name, each in by_name.items()
            }
        }

    @property
    def _kind_of_push(self) -> str:
        return "gradients" if isinstance(self.engine, Averager) else "changes"

    def _load(self, weights: dict[str, NDArray[np.float32]], samples: int) -> None:
        residuals = self._new_residuals.pop(self._kind_of_push, {})
        slots = {
            name: {slot: each.numpy() for slot, each in residuals.get(name, {}).items()} for name in self.shared.names
        }
        self._worker.cut(self._status(), self._worker.weights(self.shared.table, weights, slots, samples))

    def _status(self) -> bytes:
        replica, engine, call = self.replica, self.engine, self._call or Call("")
        self.shared.wait_for_gpu()  # The cut overwrites what it may still be reading.
        averages, shares_edits = isinstance(engine, Averager), self._edit_waits is not None
        buffers = self._taken_buffers
        if buffers is None and (replica.method.broadcast_buffers or call.name not in ("", "join")):
            buffers = replica.buffers.checksum()
        return Status(
            era=replica.era,
            steps=replica.steps,
            lineage=replica.lineage,
            weights=replica.weights_checksum() if averages else 0,
            buffers=buffers,
            pushes=not averages,
            has_new_weights=bool(self._new_weights),
            edits=engine.edits.summary if isinstance(engine, Pusher) and (shares_edits or self._is_blocked) else None,
            edit_waits=self._edit_waits or 0,
            copies=engine.edits.history.latest() if isinstance(engine, Pusher) else (),
            is_blocked=self._is_blocked,
            batches=replica.steps + (engine.skipped_steps if isinstance(engine, Pusher) else 0),
            has_new_rows=(shares_edits or self._is_new) and replica.embeddings.has_loaded_rows,
            wants_frozen=self._wants_frozen,
            has_own_optimizer=self.local_optimizers.are_own,
            optimizers_of=tuple(self.local_optimizers.by_rank),
            optimizers_are_from_file=self.local_optimizers.are_from_file,
            optimizer_era=self.local_optimizers.era,
            wants_switch=averages and replica.wants_switch,
            is_new=self._is_new,
            call=call.name,
            is_evaluating=self._is_evaluating or (self.has_passing_edits and self._call is None),
            value=call.value,
            weight=call.weight,
            outcome=self._outcome,
            runner=self._repeatable[1] if self._repeatable else None,
        ).encode()

    def _follow(self) -> CallResult | None:
        """The plans, from that of the last cut until training resumes."""
        callers, mean, outcome = 0, 0.0, ""
        had_unequal_weights = False
        residuals_holder: int | None = None
        for _ in range(_MOST_ACTIONS + self._worker.live_workers):
            plan = Plan.decode(self._worker.reduce(Plan.reduce))
            decision, outcome, self.others_call = plan.decision, outcome or plan.outcome, plan.others_call
            had_unequal_weights |= plan.has_unequal_weights
            if decision.action is Action.RESUME:
                break
            if decision.action is Action.REPEAT_CALL:
                outcome = ""
            if decision.action is not Action.RUN_CALL:
                self._make(decision, plan.lead)
                continue
            callers, mean = max(callers, len(decision.concerned)), plan.mean
            name = self._check_call(plan.calls, len(decision.concerned))
            if name == "save" and self.replica.method.has_state_on_shards and residuals_holder != decision.leader:
                residuals_holder = decision.leader
                self._fetch_residuals() if decision.leader == self._worker.rank else self._worker.cut(self._status())
                continue
            call, self._call = self._call, None
            if name in ("sync", "average", "join"):
                break
            self._run(call, mean, decision.leader)
        else:
            raise Error("the workers cannot agree on their buffers or weights; give all of them the same model")
        self._resume(plan.members)
        if had_unequal_weights and isinstance(self.engine, Averager):
            self._worker.call_cut()  # A script may have swapped weights in, and may swap them back.
        return CallResult(callers, mean, outcome) if callers else None

    def _check_call(self, names: list[str], callers: int) -> str:
        if len(names) > 1:
            self._worker.refuse(f"some workers call job.{names[0]}() where others call job.{names[1]}()")
        samples, lost = self._on_arrival
        is_alone = self._call is not None and callers == 1 < len(self.members) and self._worker.lost() == lost
        if is_alone and self.shared.table.samples > samples:
            self.lone_call = names[0]
            if isinstance(self.engine, Averager):  # The weights that they trained have left with them.
                raise InputError(lone_call_error(self.lone_call))
        return names[0]

    def _run(self, call: Call | None, mean: float, leader: int) -> None:
        if isinstance(self.engine, Pusher):
            self.engine.show_weights()
        self._repeatable = (call, leader) if call and call.needs_runner else None
        self._outcome = call.run(mean, leader) if call and call.run else ""
        if "gradients" in self._new_residuals and isinstance(self.engine, Averager):
            return self._load({}, self.shared.table.samples)
        return self._worker.cut(self._status())

    def _resume(self, members: list[int]) -> None:
        self.members = members
        self._is_new = False
        self._outcome, self._repeatable = "", None
        self._taken_buffers = None
        self.residuals, self._new_residuals = {}, {}
        self.local_optimizers.forget()
        engine = self.engine
        is_waiting = self._edit_waits is not None and isinstance(engine, Pusher) and bool(engine.edits.held)
        self._edit_waits = (self._edit_waits or 0) + 1 if is_waiting else (0 if self._shares_at_call else None)
        if isinstance(engine, Averager):
            engine.workers = len(members)
            engine.leads = self._worker.rank == members[0]
            engine.after_sync()
        else:
            engine.is_sync_due = False
            engine.show_weights()
            engine.edits.release()

    @property
    def _shares_at_call(self) -> bool:
        return self._call is not None and self._call.name not in (*_EVALUATING_CALLS, "resume")

    def _make(self, decision: Decision, lead: Status) -> None:
        """Each action ends with a cut."""
        replica, worker, engine = self.replica, self._worker, self.engine
        leads, is_concerned = worker.rank == decision.leader, worker.rank in decision.concerned
        receivers = set(decision.concerned) - {decision.leader}
        match decision.action:
            case Action.REPEAT_CALL if self._repeatable:
                self._call, self._outcome, self._repeatable = self._repeatable[0], "", None
            case Action.SWITCH:
                return self._switch(leads)
            case Action.STORE_WEIGHTS if self._new_weights:
                weights, self._new_weights = self._new_weights, {}
                return self._load(weights, replica.samples)
            case Action.STORE_EDITS if isinstance(engine, Pusher) and lead.edits:
                weights = engine.edits.weights(decision.as_values) if leads else {}
                engine.edits.on_stored(lead.edits, is_concerned, is_added=not decision.as_values)
                self._load(weights, self.shared.table.samples) if leads else worker.cut(self._status())
                return self._require_stored_by(decision.leader)
            case Action.DROP_EDITS if is_concerned and isinstance(engine, Pusher) and lead.edits:
                engine.edits.on_stored(lead.edits, has_made_it=True)
            case Action.STORE_ROWS:
                if leads:
                    replica.embeddings.store_loaded_rows()
                replica.embeddings.drop_loaded_rows()
                worker.cut(self._status())
                self._awaits_rows = False
                return self._require_stored_by(decision.leader)
            case Action.SEND_ALL if leads:
                send_state(worker, receivers, self._export(lead))
            case Action.SEND_ALL if is_concerned and (state := self._receive(decision.leader)) is not None:
                self._take(state, decision.leader, lead)
            case Action.SEND_FROZEN if leads:
                if self._wants_frozen and lead.call != "resume":
                    worker.refuse("every rank that had the frozen parameters is lost; start the job again")
                self._wants_frozen = False
                send_tensors(worker, receivers, replica.frozen_in_order())
            case Action.SEND_FROZEN if is_concerned:
                self._wants_frozen = not receive_tensors(worker, decision.leader, replica.frozen_in_order())
            case Action.GATHER_OPTIMIZER if leads:
                send_state(worker, receivers, self.local_optimizers.export())
            case Action.GATHER_OPTIMIZER if is_concerned and (state := self._receive(decision.leader)) is not None:
                self.local_optimizers.by_rank[decision.leader] = state
            case Action.RESTORE_OPTIMIZER if leads:
                send_state(worker, receivers, self.local_optimizers.by_rank[min(decision.concerned)])
            case Action.RESTORE_OPTIMIZER if is_concerned and (state := self._receive(decision.leader)) is not None:
                self.local_optimizers.take(state)
            case Action.SEND_BUFFERS if leads:
                send_state(worker, receivers, replica.buffers.tensors())
            case Action.SEND_BUFFERS if is_concerned and (state := receive_state(worker, decision.leader)) is not None:
                replica.take_buffers(state)
                self._taken_buffers = lead.buffers
        return worker.cut(self._status())

    def _require_stored_by(self, rank: int) -> None:
        """The others have let go of their own copies."""
        if rank not in self._worker.members():
            self._worker.refuse(f"rank {rank} was lost while it stored what the script had loaded; start the job again")

    def _receive(self, rank: int) -> dict[str, Any] | None:
        """State that cannot be read fails the job, or the leader would train on alone. A newcomer only stays out."""
        try:
            return receive_state(self._worker, rank)
        except InputError as error:
            if not self.session.is_late:
                self._worker.refuse(str(error))
            raise

    def _switch(self, leads: bool) -> None:
        replica = self.replica
        if leads:
            news = f"switching to asp at {replica.samples} samples: {replica.switch_reason}"
            log.info("%s", news)
            self.session.mark(news)
        self._new_weights = copies_of(self.shared)
        self._start_pushing()
        return self._worker.replan(self.shared.table, replica.method.pushing_plan, self._status())

    def _start_pushing(self) -> None:
        if isinstance(self.engine, Averager):
            self.engine.after_sync()
            self.engine.stop()
            self.engine = Pusher(self._worker, self.replica, self.shared)

    def _export(self, lead: Status) -> dict[str, Any]:
        """Frozen parameters, which may be most of a model, follow only for a worker that has others."""
        replica = self.replica
        state = replica.export({} if lead.pushes else replica.trained)
        is_start = replica.era == 1 and replica.steps == 0
        return state | {
            "unnamed": {} if is_start else replica.unnamed.export(),
            "frozen": replica.frozen_checksum(),
            "description": replica.description(),
        }

    def _take(self, state: dict[str, Any], leader: int, lead: Status) -> None:
        replica, is_late = self.replica, self._is_new and self.session.is_late
        rank = self._worker.rank
        if is_late and (difference := first_difference(replica.description(), rank, state["description"], leader)):
            raise InputError(difference)
        is_resumed = replica.era != lead.era and not self._is_new
        if not (self._is_new or is_resumed or lead.pushes):
            self._warn_of_repair(lead)
        if not (replica.method.broadcast_buffers or is_late or is_resumed):
            state["buffers"] = {}
        if is_resumed:
            replica.embeddings.drop_loaded_rows()
        self._awaits_rows |= self._is_new and not is_late and lead.has_new_rows
        replica.take(state)
        replica.era, replica.lineage = lead.era, lead.lineage
        self._wants_frozen = state["frozen"] != replica.frozen_checksum()
        self._new_weights, self._taken_buffers = {}, None
        if lead.pushes:
            self._start_pushing()
        self.engine.edits.on_restart() if isinstance(self.engine, Pusher) else self.engine.forget_rounds()
        if lead.pushes and is_late and replica.optimizer:  # Each worker's momentum is its own.
            for slots in replica.optimizer.state.values():
                if isinstance(slots.get("momentum_buffer"), torch.Tensor):
                    slots["momentum_buffer"].zero_()

    def _warn_of_repair(self, lead: Status) -> None:
        if (self.replica.steps, self.replica.lineage) == (lead.steps, lead.lineage):
            self.warn_once("this worker's weights had drifted from the leader's, and have been replaced by those")
        elif self._call is None:
            self.warn_once("this worker had not taken the leader's steps, and has been given the leader's state")

    def restart_from(self, state: Mapping[str, Any], rows: SavedState | None) -> None:
        """At a sync, whose next actions give it to the others."""
        try:
            self.replica.embeddings.restore(state.get("embeddings", {}))
            if rows:
                self._worker.install_rows(rows)
        except InputError as error:  # The old rows are gone.
            self._worker.refuse(f"cannot resume: {error}")
        self.replica.embeddings.drop_loaded_rows()
        self.replica.take(state)
        self.replica.era += 1
        others = [rank for rank in self._worker.members() if rank != self._worker.rank]
        self.local_optimizers.take_file(state.get("other_workers", []), others)
        self._new_residuals, self._taken_buffers = dict(state.get("residuals", {})), None
        if isinstance(self.engine, Pusher):
            self.engine.edits.on_restart()
            self._new_weights = copies_of(self.shared)
