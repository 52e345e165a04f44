"""Runs the sides of a comparison in turn, and says what their ratio is and how far it can be trusted."""

import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

BENCH = Path(__file__).resolve().parent
REPEATS = 5
# We use Reno within a host, which is faster there than BBR. This runs a command where Reno is the default, in a network
# of its own.
RENO_SETUP = 'ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control && exec "$@"'
WITH_RENO = ("unshare", "--map-root-user", "--net", "sh", "-c", RENO_SETUP, "sh")
# Past these, a figure says more about the machine than about the sides.
WIDEST_INTERVAL = 1.5  # Its upper end over its lower.
MOST_STOLEN = 0.02

Result = TypeVar("Result")


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, timeout=1800, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def alternate(sides: Mapping[str, Callable[[], Result]], repeats: int) -> dict[str, list[Result]]:
    """Every other turn goes backwards, so that a drift of the machine favours no side."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in list(sides)[:: -1 if repeat % 2 else 1]:
            results[name].append(sides[name]())
    return results


def interval_of(values: Iterable[float]) -> tuple[float, float]:
    """From 5 values on, it holds the true median with 90%, whatever the distribution. Up to 7, it is their range."""
    ordered = sorted(values)
    count, left_out = len(ordered), 0
    while 2 * sum(math.comb(count, below) for below in range(left_out + 2)) / 2**count <= 0.1:
        left_out += 1
    return ordered[left_out], ordered[-1 - left_out]


def shown(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def shown_median(figures: Iterable[float]) -> str:
    return shown(statistics.median(figures))


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def _stolen_and_all_ticks() -> tuple[int, int]:
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[-1], sum(ticks)


class Comparison:
    """The ratios of one run, and the state of the machine meanwhile."""

    def __init__(self) -> None:
        self._ticks = _stolen_and_all_ticks()
        self._ratios = 0
        self._unclear = 0

    def ratio(self, ours: Iterable[float], theirs: Iterable[float], form: Callable[[float], str] | None = None) -> str:
        """Of each turn's pair: the median, and the interval."""
        form = form or "{:.2f}".format
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        low, high = interval_of(ratios)
        is_unclear = len(ratios) < REPEATS or high > WIDEST_INTERVAL * low
        self._ratios += 1
        self._unclear += is_unclear
        return f"**{form(statistics.median(ratios))}** ({form(low)} to {form(high)}){' ?' if is_unclear else ''}"

    def verdict(self) -> str:
        stolen, ticks = (now - before for now, before in zip(_stolen_and_all_ticks(), self._ticks, strict=True))
        share = stolen / max(ticks, 1)
        lines = [f"The host took {share:.1%} of the cores' time."]
        if share > MOST_STOLEN:
            lines.append("That is too noisy to tell: a side that sleeps loses more to it than one that spins.")
        if self._unclear:
            lines.append(f"The machine was too noisy to tell the {self._unclear} of {self._ratios} ratios marked ?.")
        return " ".join(lines)
