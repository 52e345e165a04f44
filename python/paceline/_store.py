"""An exchange of texts through a torch.distributed store, which may hold the keys of an earlier attempt.

torchrun keeps its store when it starts the ranks again, and gives them no number for the attempt that all agents agree
on. So nothing is believed unless it repeats a random token that the reader has just made.
"""

import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from paceline._errors import Error

_ROUND = "round"  # Rank 0's token.
_RESULT = "result"  # Each rank's token and text.
_POLL_SECONDS = 0.005


def gather(store: Any, rank: int, size: int, timeout_seconds: float, text: str) -> list[str]:
    """Returns every rank's text. All ranks make these calls in the same order."""
    exchange = _Exchange(store, size, timeout_seconds)
    entry = [secrets.token_hex(16), text]
    return [text for _, text in (exchange.lead(entry) if rank == 0 else exchange.follow(rank, entry))]


class _Exchange:
    """A rank's key holds the round that it answers, and its entry. That changes once it has read the result."""

    def __init__(self, store: Any, size: int, timeout_seconds: float) -> None:
        self._store, self._others, self._timeout_seconds = store, range(1, size), timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds

    def lead(self, entry: list[str]) -> list[list[str]]:
        token = entry[0]
        self._set(_ROUND, token)
        entries = [entry]
        for rank in self._others:
            while not self._answers(rank, token):
                self._pause(lambda: self._absent(token))
            entries.append(self._get(rank)[1])
        self._set(_RESULT, entries)
        for rank in self._others:  # The store may end with this process, and the next round reuses the keys.
            while self._get(rank)[1] == entries[rank]:
                self._pause(lambda: rank)  # noqa: B023
        return entries

    def follow(self, rank: int, entry: list[str]) -> list[list[str]]:
        answered = None
        while entry not in (entries := self._get(_RESULT) or []):
            if (token := self._get(_ROUND)) != answered:
                self._set(rank, [token, entry])
                answered = token
            self._pause(lambda: self._absent(token) if token else 0)
        self._set(rank, [answered, None])
        return entries

    def _answers(self, rank: int, token: str) -> bool:
        return bool((self._get(rank) or [None])[0] == token)

    def _absent(self, token: str) -> int:
        return next((rank for rank in self._others if not self._answers(rank, token)), 0)

    def _pause(self, absent_rank: Callable[[], int]) -> None:
        """The store's own wait would not answer Ctrl-C."""
        if time.monotonic() > self._deadline:
            raise Error(f"rank {absent_rank()} did not join within {self._timeout_seconds:g} s; look at that process")
        time.sleep(_POLL_SECONDS)

    def _set(self, key: str | int, value: object) -> None:
        self._store.set(f"paceline/{key}", json.dumps(value))

    def _get(self, key: str | int) -> Any:
        return json.loads(self._store.get(f"paceline/{key}")) if self._store.check([f"paceline/{key}"]) else None
