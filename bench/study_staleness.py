"""Trains conf/fashion-mlp.toml over modes, bounds, stragglers and corrections. Writes CSV, and prints tables.

Finished runs stay in the build folder and are not repeated, so the study can be stopped and taken up again.
"""

import argparse
import csv
import json
import statistics
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runs import lines_of, summary_of, train_here, words_for

SEEDS = 5
BATCH = 64
ROTATING = ("cluster.workers=4", "straggler.kind=rotating", "straggler.delay_ms=50")
SLOW = ("cluster.workers=4", "straggler.kind=fixed", "straggler.base_ms=10", "straggler.delay_ms=20")
ADAMW = ("optimizer.name=adamw", "optimizer.lr=0.001")
CORRECTIONS = ("none", "scaled", "dutta", "dynsgd", "dc-asgd")


@dataclass(frozen=True)
class Case:
    name: str
    mode: str
    settings: tuple[str, ...] = ()
    seeds: int = SEEDS


def bounded(staleness: int, seeds: int) -> Case:
    return Case(f"ssp {staleness}", "ssp", (f"consistency.staleness={staleness}",), seeds)


def corrected(correction: str) -> Case:
    return Case(f"asp with {correction}", "asp", (f"consistency.correction={correction}",))


# What a part's cases share, and the cases. The first is the one that speeds are held against.
PARTS = {
    "rotating": (ROTATING, [Case("bsp", "bsp"), bounded(1, 1), bounded(4, SEEDS), Case("asp", "asp", seeds=1)]),
    "switch": ((*ROTATING, "data.validation=0.05"), [Case(mode, mode) for mode in ("allreduce", "switch", "asp")]),
    "slow": (SLOW, [Case("bsp", "bsp"), Case("asp", "asp")]),
    "crowd": (("cluster.workers=16",), [Case("bsp", "bsp"), Case("asp", "asp"), *map(corrected, CORRECTIONS)]),
    "crowd-adamw": (("cluster.workers=16", *ADAMW), [Case("bsp", "bsp"), Case("asp", "asp"), corrected("none")]),
    "others": (
        ROTATING,
        [
            Case(mode, mode, seeds=1)
            for mode in ("bsp", "dssp", "k-sync", "k-batch-sync", "k-async", "k-batch-async", "local-sgd", "diloco")
        ],
    ),
}


def is_timed(case: Case, seed: int) -> bool:
    """A delay changes no bit of a synchronous run, so only its first seed has one."""
    return seed == 0 or case.mode not in ("bsp", "allreduce")


def train(build: Path, shared: tuple[str, ...], case: Case, seed: int) -> Path:
    settings = [setting for setting in shared if is_timed(case, seed) or not setting.startswith("straggler")]
    settings += [f"consistency.mode={case.mode}", *case.settings, f"train.seed={seed}"]
    out = build / "study-staleness" / ",".join(setting.split(".", 1)[1] for setting in settings)
    if not summary_of(out):
        train_here(words_for(build, out, *settings))
    return out


def steps_of(run: Path) -> list[list[Any]]:
    logs = [lines_of(log)[1:] for log in sorted(run.glob("events/worker-*.jsonl"))]
    return [[event for event in log if event["event"] == "step"] for log in logs]


def forecast_over_measured(build: Path, run: Path) -> float:
    """The simulator replays the run's passes, and is told nothing of its waits. Memory stands in for the links."""
    summary = summary_of(run)
    clocks = round(summary["samples"] / BATCH / len(steps_of(run)))
    command = [
        str(build / "bin/paceline"),
        "simulate",
        f"--from={run}",
        f"--clocks={clocks}",
        "--link-gbit=40",
        "--json",
    ]
    forecast = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(forecast["steps_per_second"] * BATCH / summary["samples_per_second"])


def share_of_summed_speed(run: Path) -> float:
    """The job's speed over what its workers' passes would give with no wait at all."""
    summed = sum(
        1e6 * sum(s["samples"] for s in steps) / sum(s["compute_us"] for s in steps) for steps in steps_of(run)
    )
    return float(summary_of(run)["samples_per_second"] / summed)


def measures_of(run: Path) -> list[tuple[str, float, float]]:
    """What the plots show, as (measure, x, y)."""
    summary = summary_of(run)
    lags = Counter(step["staleness"] for steps in steps_of(run) for step in steps)
    waiting = summary["train_seconds"] * summary["wait_fraction"]
    return [
        *[("accuracy", line["train_seconds"], line["test_accuracy"]) for line in lines_of(run / "metrics.jsonl")],
        ("computing and waiting", summary["train_seconds"] - waiting, waiting),
        *[("staleness", lag, count / lags.total()) for lag, count in sorted(lags.items())],
    ]


def study(build: Path, part: str) -> list[list[str]]:
    shared, cases = PARTS[part]
    print(f"\n| {part} | Seeds | Accuracy, % | Seconds | Speed | Of the summed speed | Forecast ÷ measured |")
    print("|---" * 7 + "|")
    rows = []
    base_seconds = 0.0
    for case in cases:
        runs = [train(build, shared, case, seed) for seed in range(case.seeds)]
        timed = [run for seed, run in enumerate(runs) if is_timed(case, seed)]
        accuracies = [100 * summary_of(run)["test_accuracy"] for run in runs]
        seconds = statistics.mean(summary_of(run)["train_seconds"] for run in timed)
        base_seconds = base_seconds or seconds
        spread = f" ± {statistics.stdev(accuracies):.2f}" if len(runs) > 1 else ""
        print(
            f"| `{case.name}` | {len(runs)} | {statistics.mean(accuracies):.2f}{spread} | {seconds:.1f} "
            f"| {base_seconds / seconds:.2f} | {statistics.mean(map(share_of_summed_speed, timed)):.0%} "
            f"| {forecast_over_measured(build, runs[0]):.2f} |",
            flush=True,
        )
        if part in ("rotating", "switch"):
            rows += [[part, case.name, measure, f"{x:.4g}", f"{y:.4g}"] for measure, x, y in measures_of(runs[0])]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    rows = [row for part in arguments.parts for row in study(arguments.build, part)]
    if not rows:
        return
    with arguments.csv.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([["part", "case", "measure", "x", "y"], *rows])


if __name__ == "__main__":
    main()
