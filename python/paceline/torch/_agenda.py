"""Decides what the workers do next at a meeting, from what each brought to the last cut. It does no I/O.

All decide alike, so a newcomer can enter at any cut, and a move that a lost process left undone is made again.
"""

import dataclasses
import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    era: int = 0
    steps: int = 0
    lineage: int = 0
    weights: int = 0  # A checksum, as is the next.
    buffers: int = 0
    pushes: bool = False  # The table holds weights, and not means of gradients.
    has_new_weights: bool = False  # For that table.
    wants_switch: bool = False
    is_repairing: bool = False  # It came out of a round, which it must finish.
    is_new: bool = True  # It entered at this meeting, so it can know of no errand.
    errand: str = ""  # The call of Job that brought it here.
    value: float = 0
    weight: float = 0
    outcome: str = ""  # Of the errand, from the worker that ran it.

    def encode(self) -> bytes:
        return json.dumps(dataclasses.astuple(self)).encode()

    @staticmethod
    def decode(data: bytes) -> "Word":
        return Word(*json.loads(data)) if data else Word()


class Move(enum.Enum):
    SEND_ALL = enum.auto()
    SWITCH = enum.auto()
    STORE_WEIGHTS = enum.auto()
    SEND_BUFFERS = enum.auto()
    RUN_ERRAND = enum.auto()
    PART = enum.auto()


@dataclass(frozen=True)
class Decision:
    move: Move
    leader: int
    concerned: frozenset[int] = frozenset()


def decide(words: Mapping[int, Word]) -> Decision:
    def merit(rank: int) -> tuple[int, ...]:
        word = words[rank]
        return word.era, word.has_new_weights, 0 if word.pushes else word.steps, -rank

    def standing(word: Word) -> tuple[int, ...]:
        return (word.era, True) if word.pushes else (word.era, False, word.steps, word.lineage, word.weights)

    leader = max(words, key=merit)
    lead = words[leader]
    if behind := frozenset(rank for rank, word in words.items() if standing(word) != standing(lead)):
        return Decision(Move.SEND_ALL, leader, behind)
    if lead.wants_switch and not any(word.is_repairing for word in words.values()):
        return Decision(Move.SWITCH, leader)
    if lead.has_new_weights:
        return Decision(Move.STORE_WEIGHTS, leader)
    if behind := frozenset(rank for rank, word in words.items() if word.buffers != lead.buffers):
        return Decision(Move.SEND_BUFFERS, leader, behind)
    callers = frozenset(rank for rank, word in words.items() if not word.is_new)
    if callers and all(words[rank].errand for rank in callers):
        return Decision(Move.RUN_ERRAND, min(callers), callers)
    return Decision(Move.PART, leader)
