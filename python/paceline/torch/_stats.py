"""What a worker counts of its own exchanges, for job.stats()."""

import time

from paceline import _core


class Stats:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self.wait_seconds = 0.0
        self.own_samples = 0
        self._exchanges = 0
        self._bytes_pushed = 0
        self._chunks_refused = 0
        self._staleness = 0
        self._staleness_sum = 0
        self._max_staleness = 0

    def add(self, result: _core.StepResult) -> None:
        self._exchanges += 1
        self._bytes_pushed += result.bytes_pushed
        self._chunks_refused += result.chunks_refused
        self._staleness = result.staleness
        self._staleness_sum += self._staleness
        self._max_staleness = max(self._max_staleness, self._staleness)

    def numbers(self) -> dict[str, float]:
        seconds = time.monotonic() - self._began
        return {
            "seconds": seconds,
            "own_samples_per_second": self.own_samples / seconds,
            "wait_seconds": self.wait_seconds,
            "wait_fraction": self.wait_seconds / seconds,
            "staleness": self._staleness,
            "mean_staleness": self._staleness_sum / max(self._exchanges, 1),
            "max_staleness": self._max_staleness,
            "bytes_pushed": self._bytes_pushed,
            "chunks_refused": self._chunks_refused,
        }
