"""Decides what the workers do next at a meeting, from what each brought to the last cut. It does no I/O.

All decide alike, so a newcomer can enter at any cut, and a move that a lost process left undone is made again.
"""

import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paceline.torch._edits import Summary


@dataclass(frozen=True)
class Word:
    era: int = 0
    steps: int = 0
    lineage: int = 0
    weights: int = 0  # A checksum, as is the next.
    buffers: int | None = None  # None where they are each worker's own.
    pushes: bool = False  # The table holds weights, and not means of gradients.
    has_new_weights: bool = False  # For that table.
    edits: Summary | None = None  # The script's, if the job is to have them.
    edit_waits: int = 0  # The meetings that those have waited through.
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
    is_repairing: bool = False  # It came out of a round, which it must finish.
    is_new: bool = True  # It entered at this meeting, so it can know of no errand.
    errand: str = ""  # The call of Job that brought it here.
    is_evaluating: bool = False  # The script may have other weights in place for now, which are to stay.
    value: float = 0
    weight: float = 0
    outcome: str = ""  # Of the errand, from the worker that ran it.

    def encode(self) -> bytes:
        return json.dumps(dataclasses.astuple(self)).encode()

    @staticmethod
    def decode(data: bytes) -> "Word":
        word = Word(*json.loads(data)) if data else Word()
        return dataclasses.replace(word, edits=Summary(*word.edits)) if word.edits else word


class Move(enum.Enum):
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
    RUN_ERRAND = enum.auto()
    PART = enum.auto()


@dataclass(frozen=True)
class Decision:
    move: Move
    leader: int
    concerned: frozenset[int] = frozenset()
    as_values: bool = False  # The edits are weights to have, as from a file, and not changes to make.


def _decide_on_edits(words: Mapping[int, Word]) -> Decision | None:
    """All ranks usually make the same edit, some steps apart, and one such as `w *= 0.5` must count once.

    So it waits until each of the others has made it too, or has passed that step without. The newest copy is stored.
    A rank that loads its own file has edited nothing, though the others have, and it may have trained on since.
    """
    edits = {rank: word.edits for rank, word in words.items() if word.edits and not word.is_blocked}
    if not edits:
        return None
    leader = max(edits, key=lambda rank: (edits[rank].samples, -rank))
    has_waited = all(words[rank].edit_waits > 0 for rank in edits)
    for word in words.values():
        has_passed = has_waited and word.batches > words[leader].batches
        if not (word.edits or word.errand or word.is_new or word.is_blocked or has_passed):
            return None
    edit, has_errand = edits[leader], words[leader].errand != ""
    # A blocked rank may only be evaluating other weights, so its edit counts only as the leader's.
    edits |= {rank: word.edits for rank, word in words.items() if word.edits and word.edits.values == edit.values}
    others = (word for rank, word in words.items() if rank not in edits)
    sources = [samples for word in others for fingerprint, samples in word.copies if fingerprint == edit.fingerprint]
    if sources and not (has_errand or edit.is_rollback):
        loaders = frozenset(rank for rank, each in edits.items() if each.fingerprint == edit.fingerprint)
        return Decision(Move.STORE_EDITS if edit.samples > max(sources) else Move.DROP_EDITS, leader, loaders)
    alike = frozenset(rank for rank, each in edits.items() if each.parameters == edit.parameters)
    is_one_value = len({edits[rank].values for rank in alike}) == 1 and (len(alike) > 1 or has_errand)
    return Decision(Move.STORE_EDITS, leader, alike, is_one_value or edit.is_rollback or edit.factor is not None)


def _decide_on_optimizers(words: Mapping[int, Word], callers: frozenset[int]) -> Decision | None:
    """They travel one at a time, from the move's leader to the one rank that it concerns."""
    for reader, word in words.items():
        for rank in word.optimizers_of if word.optimizers_are_from_file else ():
            if rank in words and words[rank].optimizer_era != word.era:
                return Decision(Move.RESTORE_OPTIMIZER, reader, frozenset({rank}))
    if callers and all(words[rank].errand == "save" and words[rank].has_own_optimizer for rank in callers):
        writer = min(callers)
        if lacking := callers - {writer, *words[writer].optimizers_of}:
            return Decision(Move.GATHER_OPTIMIZER, min(lacking), frozenset({writer}))
    return None


def decide(words: Mapping[int, Word]) -> Decision:
    compares_weights = not any(word.is_evaluating for word in words.values())

    def merit(rank: int) -> tuple[int, ...]:
        word = words[rank]
        return word.era, word.has_new_weights, 0 if word.pushes else word.steps, not word.wants_frozen, -rank

    def standing(word: Word) -> tuple[int, ...]:
        weights = word.weights if compares_weights else 0
        return (word.era, True) if word.pushes else (word.era, False, word.steps, word.lineage, weights)

    leader = max(words, key=merit)
    lead = words[leader]
    if behind := frozenset(rank for rank, word in words.items() if standing(word) != standing(lead)):
        return Decision(Move.SEND_ALL, leader, behind)
    if behind := frozenset(rank for rank, word in words.items() if word.wants_frozen):
        return Decision(Move.SEND_FROZEN, leader, behind)
    is_repairing = any(word.is_repairing for word in words.values())
    if lead.wants_switch and not is_repairing:
        return Decision(Move.SWITCH, leader)
    if lead.has_new_weights:
        return Decision(Move.STORE_WEIGHTS, leader)
    if decision := _decide_on_edits(words):
        return decision
    if loaders := frozenset(rank for rank, word in words.items() if word.has_new_rows):
        return Decision(Move.STORE_ROWS, min(loaders), loaders)
    behind = frozenset(rank for rank, word in words.items() if word.buffers not in (None, lead.buffers))
    if behind and lead.buffers is not None:
        return Decision(Move.SEND_BUFFERS, leader, behind)
    callers = frozenset(rank for rank, word in words.items() if not word.is_new)
    if decision := _decide_on_optimizers(words, callers):
        return decision
    if callers and all(words[rank].errand for rank in callers):
        return Decision(Move.RUN_ERRAND, min(callers), callers)
    return Decision(Move.PART, leader)
