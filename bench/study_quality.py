"""Holds the stale modes' loss against synchronous training, on three tasks. Writes CSV, and prints tables and verdicts.

Finished runs stay in the build folder and are not repeated, so the study can be stopped and taken up again.
"""

import argparse
import csv
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runs import JOB, lines_of, summary_of, train_here, words_for
from scipy import stats
from text_train import curve_of

SEEDS = 3
SHARDING_SEEDS = 8
WORKERS = (4, 8, 16)
ROUNDS = {"transformer": {4: 600, 8: 400, 16: 300}, "fine-tune": {4: 200, 8: 200, 16: 100}}
STALE_MODES = ("ssp", "asp", "switch")
HARD_CNN = ("train.epochs=1", "train.batch=16", "optimizer.warmup_epochs=0.05", "data.validation=0.05")
CNN_OPTIMIZERS = {"cnn": ("optimizer.name=adamw", "optimizer.lr=0.003"), "cnn, SGD": ("optimizer.lr=0.1",)}
SLOWDOWN = 3  # Of DDP's step, by the straggler.
AS_GOOD = 0.02  # In nats.
NEARLY_AS_FAST = 1.25

Curve = list[dict[str, float]]  # Of samples, seconds and loss.
Rows = list[list[object]]


def final(curves: Sequence[Curve], measure: str = "loss") -> float:
    return statistics.mean(curve[-1][measure] for curve in curves)


def spread(curves: Sequence[Curve]) -> str:
    return f" ± {statistics.stdev(curve[-1]['loss'] for curve in curves):.3f}" if len(curves) > 1 else ""


def rows_of(part: str, workers: int, cases: dict[str, list[Curve]]) -> Rows:
    return [
        [part, workers, case, point["samples"], f"{point['seconds']:.4g}", f"{point['loss']:.4g}"]
        for case, curves in cases.items()
        for point in curves[0]
    ]


@dataclass(frozen=True)
class Study:
    build: Path

    def on_text(self, task: str, workers: int, mode: str, *flags: str, seeds: int = SEEDS) -> list[Curve]:
        curves, is_timed = [], any(flag.startswith("--delay-ms") for flag in flags)
        for seed in range(seeds):
            words = [task, mode, f"--workers={workers}", f"--rounds={ROUNDS[task][workers]}", f"--seed={seed}", *flags]
            file = self.build / "study-quality" / f"{','.join(words)}.json"
            if not file.exists():
                file.parent.mkdir(exist_ok=True)
                file.write_text(curve_of(words if seed == 0 or is_timed else [*words, "--points=1"]))
            curves.append(json.loads(file.read_text()))
        return curves

    def on_images(self, task: str, workers: int, mode: str, *more: str) -> list[Curve]:
        """With the trainer, whose bsp stands for DDP."""
        curves = []
        for seed in range(SEEDS):
            own = (f"cluster.workers={workers}", f"consistency.mode={mode}", f"train.seed={seed}", *more)
            out = self.build / "study-quality" / ",".join((task, *own))
            if not summary_of(out):
                settings = (*HARD_CNN, *CNN_OPTIMIZERS[task], *own)
                train_here(words_for(self.build, out, *settings, job=JOB.with_name("fashion-cnn.toml")))
            lines = lines_of(out / "metrics.jsonl")
            curves.append(
                [{"samples": x["samples"], "seconds": x["train_seconds"], "loss": x["test_loss"]} for x in lines]
            )
        return curves

    def cases_of(self, task: str, workers: int) -> dict[str, list[Curve]]:
        """The first is synchronous."""
        if task == "cnn":
            return {mode: self.on_images(task, workers, mode) for mode in ("bsp", *STALE_MODES)}
        run = partial(self.on_text, task, workers)
        cases = {mode: run(mode) for mode in ("ddp", *STALE_MODES)}
        if task == "transformer":
            plain = ("--set=look_ahead=0", f"--set=push_scale={workers**-0.5:.4f}")
            cases["asp, plain"] = run("asp", *plain, seeds=1)
            cases |= {mode: run(mode, seeds=SEEDS if workers == WORKERS[0] else 1) for mode in ("local-sgd", "diloco")}
        return cases

    def quality(self, task: str) -> Rows:
        results = {workers: self.cases_of(task, workers) for workers in WORKERS}
        print(f"\n| {task} | " + " | ".join(f"{workers} workers" for workers in WORKERS) + " |\n" + "|---" * 4 + "|")
        first, *_ = results[WORKERS[0]]
        for case in results[WORKERS[0]]:
            cells = (f"{final(cases[case]):.3f}{spread(cases[case])}" for cases in results.values())
            print(f"| `{case}` | {' | '.join(cells)} |")
        for mode in STALE_MODES:
            gaps = {workers: final(cases[mode]) - final(cases[first]) for workers, cases in results.items()}
            behind = [f"{gap:.3f} behind at {workers}" for workers, gap in gaps.items() if not gap <= AS_GOOD]
            print(f"{mode} keeps the synchronous loss: {'no, ' + ', '.join(behind) if behind else 'yes'}", flush=True)
        has_curves = task in ROUNDS  # The trainer evaluates only once in an epoch.
        return [row for workers, cases in results.items() for row in rows_of(task, workers, cases) if has_curves]

    def with_sgd(self) -> Rows:
        run = partial(self.on_images, "cnn, SGD", WORKERS[-1])
        cases = {"bsp": run("bsp"), "asp": run("asp"), "asp, 0.5 ahead": run("asp", "consistency.look_ahead=0.5")}
        print(f"\n| cnn with SGD, {WORKERS[-1]} workers | Loss | Seconds |\n|---|---|---|")
        for case, curves in cases.items():
            print(f"| `{case}` | {final(curves):.3f}{spread(curves)} | {final(curves, 'seconds'):.1f} |", flush=True)
        return []

    def straggler(self) -> Rows:
        """The others compute during a delay, so a first run finds how long it must be."""
        workers = WORKERS[0]
        run, rounds = partial(self.on_text, "transformer", workers), ROUNDS["transformer"][workers]
        step_ms = 1000 * final(run("ddp", "--delay-ms=0", seeds=1), "seconds") / rounds
        guess = round((SLOWDOWN - 1) * step_ms)
        trial_ms = 1000 * final(run("ddp", f"--delay-ms={guess}", "--rounds=100", seeds=1), "seconds") / 100
        delay_ms = round(guess + SLOWDOWN * step_ms - trial_ms)
        cases = {mode: run(mode, f"--delay-ms={delay_ms}") for mode in ("ddp", *STALE_MODES)}
        ddps = final(cases["ddp"], "seconds")
        print(f"\nA delay of {delay_ms} ms takes DDP's step from {step_ms:.1f} to {1000 * ddps / rounds:.1f} ms.")
        print("\n| Mode | Loss | Seconds | Time to DDP's final loss ÷ DDP's |\n|---|---|---|---|")
        for mode, curves in cases.items():
            times = [
                next((point["seconds"] for point in curve if point["loss"] <= goal[-1]["loss"]), math.inf)
                for curve, goal in zip(curves, cases["ddp"], strict=True)
            ]
            share = statistics.mean(times) / ddps
            print(f"| `{mode}` | {final(curves):.3f}{spread(curves)} | {final(curves, 'seconds'):.1f} | {share:.2f} |")
        ratio = final(cases["switch"], "seconds") / final(cases["asp"], "seconds")
        print(f"switch is nearly as fast as asp: {'yes' if ratio <= NEARLY_AS_FAST else 'no'}, {ratio:.2f} of its time")
        return rows_of("straggler", workers, cases)

    def sharding(self) -> Rows:
        """A one-sided F-test says whether the final loss varies less from seed to seed."""
        run = partial(self.on_text, "fine-tune", WORKERS[1], "asp", seeds=SHARDING_SEEDS)
        cases = {"stratified": run(), **{each: run(f"--sharding={each}") for each in ("random", "contiguous")}}
        variances = {case: statistics.variance(curve[-1]["loss"] for curve in curves) for case, curves in cases.items()}
        print("\n| Sharding | Loss | Variance ÷ stratified's | p | Stratified is steadier |\n" + "|---" * 5 + "|")
        for case, curves in cases.items():
            ratio = variances[case] / variances["stratified"]
            chance = stats.f.sf(ratio, SHARDING_SEEDS - 1, SHARDING_SEEDS - 1)
            verdict = "yes" if chance < 0.05 else "not shown"
            print(f"| `{case}` | {final(curves):.3f}{spread(curves)} | {ratio:.1f} | {chance:.2f} | {verdict} |")
        return []


def main() -> None:
    parts: dict[str, Callable[[Study], Rows]] = {
        **{task: partial(Study.quality, task=task) for task in ("transformer", "fine-tune", "cnn")},
        "straggler": Study.straggler,
        "sgd": Study.with_sgd,
        "sharding": Study.sharding,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    rows = [row for part in arguments.parts for row in parts[part](Study(arguments.build))]
    header = ["part", "workers", "case", "samples", "seconds", "loss"]
    with arguments.csv.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


if __name__ == "__main__":
    main()
