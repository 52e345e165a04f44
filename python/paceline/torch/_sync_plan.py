"""Decides what the workers do next at a sync, from what each brought to the last cut. It does no I/O.

One worker decides for all, as their reduction. So a newcomer can enter at any cut, and an action that a lost process
left undone is made again.
"""

import dataclasses
import enum
import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from paceline.torch._edits import Summary

AGAIN = "again"  # The outcome of a call that a lost process has spoiled.


@dataclass(frozen=True)
class Status:
    era: int = 0
    steps: int = 0
    lineage: int = 0
    weights: int = 0  # A checksum, as is the next.
    buffers: int | None = None  # None where they are each worker's own.
    pushes: bool = False  # The table holds weights, and not means of gradients.
    has_new_weights: bool = False  # For that table.
    edits: Summary | None = None  # The script's, if the job is to have them.
    edit_waits: int = 0  # The syncs that those have waited through.
    copies: Sequence[tuple[int, int]] = ()  # The fingerprints of its last weights, and the job's samples in each.
    is_blocked: bool = False  # Its script waits elsewhere, so it can take no step.
    batches: int = 0  # Its steps, and those that it skipped.
    has_new_rows: bool = False
    wants_frozen: bool = False  # Its frozen parameters are not the leader's.
    has_own_optimizer: bool = False  # As with local steps.
    optimizers_of: Sequence[int] = ()  # The ranks whose states it holds: for a file, or from one.
    optimizers_are_from_file: bool = False
    optimizer_era: int = 0  # In which it got its own from a file.
    wants_switch: bool = False
    is_new: bool = True  # It entered at this sync, so it can know of no call.
    call: str = ""  # The call of Job that brought it here.
    is_evaluating: bool = False  # The script may have other weights in place for now, which are to stay.
    value: float = 0
    weight: float = 0
    outcome: str = ""  # Of the call, from the worker that ran it.
    runner: int | None = None  # That worker, if the call must be run again should it be lost before the sync ends.

    def encode(self) -> bytes:
        return json.dumps(dataclasses.astuple(self)).encode()

    @staticmethod
    def decode(data: bytes) -> "Status":
        status = Status(*json.loads(data)) if data else Status()
        return dataclasses.replace(status, edits=Summary(*status.edits)) if status.edits else status


class Action(enum.Enum):
    SEND_ALL = enum.auto()
    SEND_FROZEN = enum.auto()
    SWITCH = enum.auto()
    STORE_WEIGHTS = enum.auto()
    STORE_EDITS = enum.auto()
    DROP_EDITS = enum.auto()
    STORE_ROWS = enum.auto()
    SEND_BUFFERS = enum.auto()
    GATHER_OPTIMIZER = enum.auto()
    RESTORE_OPTIMIZER = enum.auto()
    RUN_CALL = enum.auto()
    REPEAT_CALL = enum.auto()
    RESUME = enum.auto()


@dataclass(frozen=True)
class Decision:
    action: Action
    leader: int
    concerned: frozenset[int] = frozenset()
    as_values: bool = False  # The edits are weights to have, as from a file, and not changes to make.


def _decide_on_edits(statuses: Mapping[int, Status]) -> Decision | None:
    """All ranks usually make the same edit, some steps apart, and one such as `w *= 0.5` must count once.

    So it waits until each of the others has made it too, or has passed that step without. The newest copy is stored.
    A rank that loads its own file has edited nothing, though the others have, and it may have trained on since.
    """
    edits = {rank: status.edits for rank, status in statuses.items() if status.edits and not status.is_blocked}
    if not edits:
        return None
    leader = max(edits, key=lambda rank: (edits[rank].samples, -rank))
    has_waited = all(statuses[rank].edit_waits > 0 for rank in edits)
    for status in statuses.values():
        has_passed = has_waited and status.batches > statuses[leader].batches
        if not (status.edits or status.call or status.is_new or status.is_blocked or has_passed):
            return None
    edit, has_call = edits[leader], statuses[leader].call != ""
    # A blocked rank may only be evaluating other weights, so its edit counts only as the leader's.
    edits |= {
        rank: status.edits for rank, status in statuses.items() if status.edits and status.edits.values == edit.values
    }
    others = (status for rank, status in statuses.items() if rank not in edits)
    sources = [
        samples for status in others for fingerprint, samples in status.copies if fingerprint == edit.fingerprint
    ]
    if sources and not (has_call or edit.is_rollback):
        loaders = frozenset(rank for rank, each in edits.items() if each.fingerprint == edit.fingerprint)
        return Decision(Action.STORE_EDITS if edit.samples > max(sources) else Action.DROP_EDITS, leader, loaders)
    alike = frozenset(rank for rank, each in edits.items() if each.parameters == edit.parameters)
    is_one_value = len({edits[rank].values for rank in alike}) == 1 and (len(alike) > 1 or has_call)
    return Decision(Action.STORE_EDITS, leader, alike, is_one_value or edit.is_rollback or edit.factor is not None)


def _decide_on_optimizers(statuses: Mapping[int, Status], callers: frozenset[int]) -> Decision | None:
    """They travel one at a time, from the action's leader to the one rank that it concerns."""
    for reader, status in statuses.items():
        for rank in status.optimizers_of if status.optimizers_are_from_file else ():
            if rank in statuses and statuses[rank].optimizer_era != status.era:
                return Decision(Action.RESTORE_OPTIMIZER, reader, frozenset({rank}))
    if callers and all(statuses[rank].call == "save" and statuses[rank].has_own_optimizer for rank in callers):
        writer = min(callers)
        if lacking := callers - {writer, *statuses[writer].optimizers_of}:
            return Decision(Action.GATHER_OPTIMIZER, min(lacking), frozenset({writer}))
    return None


def decide(statuses: Mapping[int, Status]) -> Decision:
    compares_weights = not any(status.is_evaluating for status in statuses.values())

    def merit(rank: int) -> tuple[int, ...]:
        status = statuses[rank]
        return status.era, status.has_new_weights, 0 if status.pushes else status.steps, not status.wants_frozen, -rank

    def version(status: Status) -> tuple[int, ...]:
        weights = status.weights if compares_weights else 0
        return (status.era, True) if status.pushes else (status.era, False, status.steps, status.lineage, weights)

    leader = max(statuses, key=merit)
    lead = statuses[leader]
    runners = {status.runner for status in statuses.values() if status.runner is not None}
    if runners - statuses.keys() or any(status.outcome == AGAIN for status in statuses.values()):
        return Decision(Action.REPEAT_CALL, leader)
    if behind := frozenset(rank for rank, status in statuses.items() if version(status) != version(lead)):
        return Decision(Action.SEND_ALL, leader, behind)
    if behind := frozenset(rank for rank, status in statuses.items() if status.wants_frozen):
        return Decision(Action.SEND_FROZEN, leader, behind)
    if lead.wants_switch:
        return Decision(Action.SWITCH, leader)
    if lead.has_new_weights:
        return Decision(Action.STORE_WEIGHTS, leader)
    if decision := _decide_on_edits(statuses):
        return decision
    if loaders := frozenset(rank for rank, status in statuses.items() if status.has_new_rows):
        return Decision(Action.STORE_ROWS, min(loaders), loaders)
    behind = frozenset(rank for rank, status in statuses.items() if status.buffers not in (None, lead.buffers))
    if behind and lead.buffers is not None:
        return Decision(Action.SEND_BUFFERS, leader, behind)
    callers = frozenset(rank for rank, status in statuses.items() if not status.is_new)
    if decision := _decide_on_optimizers(statuses, callers):
        return decision
    if callers and all(statuses[rank].call for rank in callers):
        return Decision(Action.RUN_CALL, min(callers), callers)
    return Decision(Action.RESUME, leader)


@dataclass(frozen=True)
class Plan:
    """A decision, and the little that a worker needs to know of the others."""

    decision: Decision
    lead: Status
    members: list[int]
    calls: list[str]  # Of the workers that the decision concerns, as is the next.
    mean: float
    outcome: str
    others_call: str
    has_unequal_weights: bool

    @staticmethod
    def reduce(states: dict[int, bytes]) -> bytes:
        statuses = {rank: Status.decode(state) for rank, state in states.items()}
        decision, every = decide(statuses), statuses.values()
        concerned = [statuses[rank] for rank in sorted(decision.concerned)]
        weight = sum(each.weight for each in concerned)
        fields = (
            (decision.action.value, decision.leader, _mask_of(decision.concerned), decision.as_values),
            statuses[decision.leader].encode().decode(),
            _mask_of(statuses),
            sorted({each.call for each in concerned}),
            sum(each.value * each.weight for each in concerned if each.weight) / weight if weight else math.nan,
            max(each.outcome for each in every),
            max(each.call for each in every),
            len({each.weights for each in every if each.call}) > 1,
        )
        return zlib.compress(json.dumps(fields).encode())  # So that it does not grow with the workers.

    @staticmethod
    def decode(data: bytes) -> "Plan":
        (action, leader, concerned, as_values), lead, members, *rest = json.loads(zlib.decompress(data))
        decision = Decision(Action(action), leader, frozenset(_ranks_in(concerned)), as_values)
        return Plan(decision, Status.decode(lead.encode()), _ranks_in(members), *rest)


def _mask_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)


def _ranks_in(mask: int) -> list[int]:
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
