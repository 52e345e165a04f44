"""Runs the three sparse workloads on slow links, under BSP, several bounds and ASP. Writes CSV, and prints a table.

It needs root. Finished runs stay in the build folder and are not repeated.
"""

import argparse
import csv
import itertools
import math
import shutil
import statistics
from pathlib import Path

from hosts import Host, switched_hosts, train_across
from planted import plant_ratings, plant_regression
from runs import lines_of, summary_of

WORKERS = 4
SHARDS = 2
MEGABITS = 100
CONF = Path(__file__).parents[1] / "conf"
WORKLOADS = {
    "mf": ("mf-planted", "model.rank=8", "train.batch=1024", "train.epochs=8", "optimizer.schedule=constant"),
    "lda": ("lda-fortunes", "train.batch=128", "train.epochs=12"),
    "lasso": ("lasso-planted", "train.batch=25", "train.epochs=10", "model.penalty=0.001"),
}
DATA = {"mf": "ratings.csv", "lasso": "regression.svm"}
STRAGGLERS = {"no straggler": (), "a rotating straggler": ("straggler.kind=rotating", "straggler.delay_ms=100")}
CASES = ("bsp", "ssp 1", "ssp 4", "ssp 16", "asp")


def train(program: Path, hosts: list[Host], workload: str, settings: list[str], out: Path) -> None:
    job, *own = WORKLOADS[workload]
    own += [f"data.path={out.parent / DATA[workload]}"] if workload in DATA else []
    own += [f"cluster.workers={WORKERS}", f"cluster.shards={SHARDS}", *settings]
    shutil.rmtree(out, ignore_errors=True)
    train_across(hosts, [program, "train", CONF / f"{job}.toml", *(f"--set={each}" for each in own), "--out", out])


def seconds_to(target: float, out: Path) -> float:
    """Between two evaluations, the objective is taken to fall in a line."""
    lines = lines_of(out / "metrics.jsonl")
    for before, after in itertools.pairwise([lines[0], *lines]):
        if after["objective"] <= target:
            fall = before["objective"] - after["objective"]
            spare = (target - after["objective"]) / fall if fall else 0
            return float(after["train_seconds"] - spare * (after["train_seconds"] - before["train_seconds"]))
    return math.inf


def speed_ups(runs: dict[str, list[Path]]) -> list[str]:
    """To the objective that BSP has half way through its run with the same seed."""
    targets = [(lines := lines_of(out / "metrics.jsonl"))[len(lines) // 2 - 1]["objective"] for out in runs["bsp"]]
    times = {case: list(map(seconds_to, targets, outs)) for case, outs in runs.items()}
    ratios = [statistics.median(a / b for a, b in zip(times["bsp"], times[case], strict=True)) for case in CASES[1:]]
    return [f"{statistics.median(times['bsp']):.1f} s", *(f"{ratio:.2f}" if ratio else "never" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    folder = arguments.build.resolve() / "study-ssp"
    folder.mkdir(exist_ok=True)
    plant_ratings(folder / DATA["mf"], 2000, 1000, 8, 250_000, 0.1)
    plant_regression(folder / DATA["lasso"], 20_000, 4000, 20)

    rows: list[list[object]] = [["workload", "straggler", "case", "clocks", "seconds", "objective", "wait_fraction"]]
    print(f"| Workload | Straggler | {' | '.join(CASES)} |\n{'|---' * (2 + len(CASES))}|")
    with switched_hosts(WORKERS + SHARDS, MEGABITS) as hosts:
        for workload, (straggler, delays) in itertools.product(WORKLOADS, STRAGGLERS.items()):
            runs: dict[str, list[Path]] = {case: [] for case in CASES}
            for seed, case in itertools.product(range(arguments.seeds), CASES):
                mode, _, bound = case.partition(" ")
                settings = [
                    *delays,
                    f"consistency.mode={mode}",
                    f"consistency.staleness={bound or 0}",
                    f"train.seed={seed}",
                ]
                runs[case].append(out := folder / f"{workload}, {straggler}, {case}, seed {seed}")
                if not summary_of(out):
                    train(arguments.build / "bin/paceline", hosts, workload, settings, out)
            print(f"| `{workload}` | {straggler} | {' | '.join(speed_ups(runs))} |", flush=True)
            for case, (out, *_) in runs.items():
                waiting = round(summary_of(out)["wait_fraction"], 3)
                for line in lines_of(out / "metrics.jsonl"):
                    point = line["clocks"], round(line["train_seconds"], 2), f"{line['objective']:.6g}"
                    rows.append([workload, straggler, case, *point, waiting])
    with arguments.csv.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
