"""A worker's side of a job: its steps, and its meetings with the others."""

import json
import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline._errors import Error, InputError, log
from paceline._session import Session
from paceline.torch._agenda import Decision, Move, Word, decide
from paceline.torch._averager import Averager
from paceline.torch._notes import Notes
from paceline.torch._post import Post
from paceline.torch._pusher import Pusher, copies_of
from paceline.torch._replica import Replica, first_difference
from paceline.torch._shared import TABLE, Shared

# Each move that is undone stands for a process that came or went.
_MOST_MOVES = 200

# A hook that held its member would be copied and pickled with the model.
_members: "weakref.WeakKeyDictionary[torch.nn.Module, Member]" = weakref.WeakKeyDictionary()


def _on_load(module: torch.nn.Module, _: object) -> None:
    if member := _members.get(module):
        member.on_load()


@dataclass
class Errand:
    """A call that all workers make. `run` gets their words and the rank that is to act, and returns an outcome."""

    name: str
    value: float = 0
    weight: float = 0
    run: Callable[[list[Word], int], str] | None = None


class Member:
    def __init__(self, replica: Replica, session: Session) -> None:
        self.replica, self._session, self._worker = replica, session, session.worker
        self.members = [0]
        self._is_new = True
        self._may_load = not session.is_late  # A newcomer's script must not reset the job.
        self._has_new_weights = False
        self._new_weights: dict[str, NDArray[np.float32]] = {}
        # Of a compressed table: as of this meeting, for a checkpoint; and from one, to be loaded.
        self.residuals: dict[str, Any] = {}
        self._new_residuals: dict[str, Any] = {}
        self._errand: Errand | None = None
        self._outcome = ""
        self._depth = 0  # An optimizer's step may call that of its base class.
        self._has_closure = False
        self._has_passed = False  # Since the last step.
        self._has_loaded = False
        self._warnings: set[str] = set()

        order = list(replica.trained) if session.is_late else self._agree_on_model()
        notes = Notes(replica) if replica.method.averages_first else None
        self._post = Post(self._worker)
        self._shared = Shared(self._worker, replica, order, len(notes) if notes else 0)
        replica.embeddings.declare(self._worker)
        self.engine: Averager | Pusher = (
            Averager(self._worker, replica, self._shared, notes, self.meet) if notes else Pusher(replica, self._shared)
        )
        replica.era = 1 if self._worker.rank == 0 else 0
        self._follow(self._worker.states() if session.is_late else self._worker.cut(self._word()))

        _members.update(dict.fromkeys(replica.module.modules(), self))
        self._hooks = [
            replica.optimizer.register_step_pre_hook(self._before_step),
            replica.optimizer.register_step_post_hook(self._after_step),
            *(part.register_load_state_dict_post_hook(_on_load) for part in replica.module.modules()),
        ]
        session.before_leaving = self._stop

    def _agree_on_model(self) -> list[str]:
        """Returns the order of rank 0's parameters."""
        ours, rank = self.replica.description(), self._worker.rank
        state = zlib.compress(json.dumps([list(self.replica.trained), ours]).encode()) if rank == 0 else b""
        order, theirs = json.loads(zlib.decompress(self._worker.cut(state)[0]))
        if difference := first_difference(ours, rank, theirs, 0):
            self._worker.refuse(difference)
        return list(order)

    @property
    def has_left(self) -> bool:
        return not self._hooks

    def _stop(self, at_exit: bool) -> None:
        """A push may wait for the others, which a process that exits with an error must not."""
        while self._hooks:
            self._hooks.pop().remove()
        for part in self.replica.module.modules():
            _members.pop(part, None)
        self.engine.stop()
        self.replica.embeddings.stop()
        if isinstance(self.engine, Pusher) and not self._has_loaded and not at_exit:
            self.engine.push()

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)

    def before_pass(self, samples: int) -> None:
        self._has_passed = True
        if not self._has_closure:
            self._depth = 0  # A step that raised never came to its end.
        self.replica.require_still_frozen()
        if isinstance(self.engine, Averager) and self.engine.wants_to_meet:
            self.meet()
        self.engine.before_pass(samples)

    def _before_step(self, _: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self._note_loads()
        if self._has_new_weights:
            self._summon()
            self.meet()
        self.engine.before_step()

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        if not self._has_passed:
            self._warn_once("a step followed no call of the wrapped model, so job.samples cannot count its batch")
        self._may_load, self._has_passed = True, False
        self.replica.steps += 1
        failure = self.replica.embeddings.step()
        self.engine.after_step()
        if isinstance(self.engine, Pusher) and self.engine.wants_to_meet:
            self.meet()
        if failure:
            raise failure

    def on_load(self) -> None:
        """Of a state_dict, into the model or a part of it."""
        self._has_loaded = True

    def _note_loads(self) -> None:
        """Weights that were swapped out and back, as for an average's evaluation, are no news."""
        has_loaded, self._has_loaded = self._has_loaded, False
        if has_loaded and isinstance(self.engine, Averager):
            self.replica.lineage = zlib.crc32(b"loaded", self.replica.lineage)
        if has_loaded and isinstance(self.engine, Pusher) and self.engine.has_changes():
            self._has_new_weights = self._may_load
            self.engine.forget_local_steps() if self._may_load else self.engine.drop_changes()

    def _summon(self) -> None:
        self._worker.call_cut()
        self._shared.table.push(0)

    def attend(self, errand: Errand) -> tuple[list[Word], str]:
        """Returns the words of all who made the same call, and its outcome."""
        if self.has_left:
            raise InputError(f"job.{errand.name}() was called after job.close()")
        self._errand, expected = errand, len(self.members)
        while not (result := self._meet()):
            pass
        if len(result[0]) < expected:
            self._warn_once(f"some workers left or were lost without calling job.{errand.name}(), which all must")
        return result

    def meet(self) -> None:
        self._meet()

    def _meet(self) -> tuple[list[Word], str] | None:
        with self._session.halting_on_error():
            self._note_loads()
            if isinstance(self.engine, Averager):
                self.engine.before_meeting()
            elif self._has_new_weights:
                self._set_weights_aside()
            else:
                self.engine.push()
            return self._follow(self._arrive())

    def _arrive(self) -> dict[int, bytes]:
        saves = (
            self._errand is not None and self._errand.name == "save" and self._worker.rank == self._worker.members()[0]
        )
        if not saves or self.replica.method.compression == "none":
            return self._worker.cut(self._word())
        slots = self._worker.snapshot(self._word()).take_slots(TABLE)
        self.residuals = {
            self._kind_of_push: {
                name: {slot: torch.from_numpy(values) for slot, values in slots[name].items() if "residual" in slot}
                for name in self._shared.names
            }
        }
        return self._worker.states()

    @property
    def _kind_of_push(self) -> str:
        return "gradients" if isinstance(self.engine, Averager) else "changes"

    def _load(self, weights: dict[str, NDArray[np.float32]], samples: int) -> dict[int, bytes]:
        residuals = self._new_residuals.pop(self._kind_of_push, {})
        slots = {
            name: {slot: each.numpy() for slot, each in residuals.get(name, {}).items()} for name in self._shared.names
        }
        return self._worker.load(self._shared.table, weights, slots, samples, self._word())

    def _set_weights_aside(self) -> None:
        """The next cut overwrites them."""
        self._has_new_weights = True
        self._new_weights = copies_of(self._shared)

    def _word(self) -> bytes:
        replica, engine, errand = self.replica, self.engine, self._errand or Errand("")
        averages = isinstance(engine, Averager)
        return Word(
            era=replica.era,
            steps=replica.steps,
            lineage=replica.lineage,
            weights=replica.weights_checksum() if averages else 0,
            buffers=replica.buffers_checksum(),
            pushes=not averages,
            has_new_weights=self._has_new_weights,
            wants_switch=averages and replica.wants_switch,
            is_repairing=isinstance(engine, Averager) and engine.is_repairing,
            is_new=self._is_new,
            errand=errand.name,
            value=errand.value,
            weight=errand.weight,
            outcome=self._outcome,
        ).encode()

    def _follow(self, states: Mapping[int, bytes]) -> tuple[list[Word], str] | None:
        """The agenda, until the workers part."""
        callers: list[Word] = []
        outcome = ""
        for _ in range(_MOST_MOVES):
            words = {rank: Word.decode(state) for rank, state in states.items()}
            outcome = outcome or max(word.outcome for word in words.values())
            decision = decide(words)
            if decision.move is Move.RUN_ERRAND:
                callers = [words[rank] for rank in sorted(decision.concerned)]
                if len(names := sorted({word.errand for word in callers})) > 1:
                    self._worker.refuse(f"some workers call job.{names[0]}() where others call job.{names[1]}()")
                errand, self._errand = self._errand, None
                if names[0] in ("sync", "average"):
                    break
                if isinstance(self.engine, Pusher):
                    self.engine.show_weights()
                self._outcome = errand.run(callers, decision.leader) if errand and errand.run else ""
                loads = "gradients" in self._new_residuals and isinstance(self.engine, Averager)
                states = self._load({}, self._shared.table.samples) if loads else self._worker.cut(self._word())
            elif decision.move is Move.PART:
                break
            else:
                states = self._make(decision, words[decision.leader])
        else:
            raise Error("the workers cannot agree on their buffers or weights; give all of them the same model")
        self._part(sorted(states))
        return (callers, outcome) if callers else None

    def _part(self, members: list[int]) -> None:
        self.members = members
        self._is_new = False
        self._outcome = ""
        self.residuals, self._new_residuals = {}, {}
        if isinstance(self.engine, Averager):
            self.engine.leads = self._worker.rank == members[0]
        else:
            self.engine.workers = len(members)
            self.engine.wants_to_meet = False
            self.engine.show_weights()

    def _make(self, decision: Decision, lead: Word) -> dict[int, bytes]:
        """Each move ends with a cut."""
        replica, worker, table = self.replica, self._worker, self._shared.table
        if decision.move is Move.SWITCH:
            if worker.rank == decision.leader:
                news = f"switching to asp at {replica.samples} samples: {replica.switch_reason}"
                log.info("%s", news)
                self._session.mark(news)
            self._set_weights_aside()
            self._start_pushing()
            return worker.replan(table, replica.method.pushing_plan, self._word())
        if decision.move is Move.STORE_WEIGHTS and self._has_new_weights:
            self._has_new_weights = False
            weights, self._new_weights = self._new_weights, {}
            return self._load(weights, replica.samples)
        if decision.move is Move.SEND_BUFFERS and worker.rank == decision.leader:
            self._post.send(replica.buffers())
        elif decision.move is Move.SEND_ALL and worker.rank == decision.leader:
            self._post.send(replica.export(not lead.pushes) | {"description": replica.description()})
        elif worker.rank in decision.concerned and (state := self._post.receive()) is not None:
            self._take(state, decision.leader, lead) if decision.move is Move.SEND_ALL else replica.take_buffers(state)
        return worker.cut(self._word())

    def _start_pushing(self) -> None:
        accumulates = self.engine.accumulates
        self.engine.stop()
        self.engine = Pusher(self.replica, self._shared)
        self.engine.accumulates = accumulates

    def _take(self, state: dict[str, Any], leader: int, lead: Word) -> None:
        replica = self.replica
        if self._is_new and (
            difference := first_difference(replica.description(), self._worker.rank, state["description"], leader)
        ):
            raise InputError(difference)
        if not lead.pushes and (replica.era, replica.steps, replica.lineage) == (lead.era, lead.steps, lead.lineage):
            self._warn_once("this worker's weights had drifted from the others'; name any loss scaler in `state`")
        replica.take(state)
        replica.era, replica.lineage = lead.era, lead.lineage
        self._has_new_weights, self._new_weights = False, {}
        if lead.pushes and isinstance(self.engine, Averager):
            self._start_pushing()
        if lead.pushes and self._is_new and self._session.is_late:  # Each worker's momentum is its own.
            for slots in replica.optimizer.state.values():
                if isinstance(slots.get("momentum_buffer"), torch.Tensor):
                    slots["momentum_buffer"].zero_()

    def restart_from(self, state: Mapping[str, Any]) -> None:
        """At a meeting, whose next moves give it to the others."""
        try:
            self.replica.embeddings.restore(state.get("embeddings", {}))
        except InputError as error:  # The old rows are gone.
            self._worker.refuse(f"cannot resume: {error}")
        self.replica.take(state)
        self.replica.era += 1
        self._new_residuals = dict(state.get("residuals", {}))
        if isinstance(self.engine, Pusher):
            self._set_weights_aside()
