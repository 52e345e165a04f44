"""Trains one PyTorch script under DDP and under Paceline, in turn, and prints tables in Markdown.

`make compare-pytorch` runs it.
"""

import argparse
import json
import statistics
import sys
from functools import partial

from alternations import BENCH, REPEATS, WITH_RENO, Comparison, alternate, output_of, print_table, shown_median

SEEDS = 5
EPOCHS = {"mlp": 2, "cnn": 1}
OPTIMIZERS = {"SGD": ("--lr=0.05",), "AdamW": ("--adamw", "--lr=0.001")}
STRAGGLING_EPOCHS = 3


def train(*flags: str) -> tuple[float, float]:
    """Returns samples a second, and the last test accuracy in percent."""
    output = output_of(*WITH_RENO, sys.executable, BENCH / "peers/ddp_train.py", *flags)
    lines = [json.loads(line) for line in output.splitlines()]
    return statistics.harmonic_mean(line["samples_per_second"] for line in lines), 100 * lines[-1]["test_accuracy"]


def compare_speed() -> None:
    comparison, rows = Comparison(), []
    for model, epochs in EPOCHS.items():
        script = partial(train, f"--model={model}", f"--epochs={epochs}")
        turns = alternate({"ours": partial(script, "--wrapper=bsp"), "ddp": script}, REPEATS)
        ours, theirs = ([speed for speed, _ in side] for side in turns.values())
        rows.append([f"`{model}`", shown_median(ours), shown_median(theirs), comparison.ratio(ours, theirs)])
    print_table(["2 workers, `bsp`", "Ours, samples/s", "DDP, samples/s", "Ours ÷ DDP"], rows)
    print(comparison.verdict())


def compare_under_a_straggler() -> None:
    """A delay changes no bit under DDP, so only its first seed has one."""
    print("| 4 workers, a rotating delay of 50 ms | DDP, % | `ssp`, % | Speed ÷ DDP's |\n|---|---|---|---|")
    for name, settings in OPTIMIZERS.items():
        theirs, ours = [], []
        for seed in range(SEEDS):
            flags = ("--workers=4", f"--epochs={STRAGGLING_EPOCHS}", "--cosine", f"--seed={seed}", *settings)
            theirs.append(train(*flags, f"--delay-ms={0 if seed else 50}"))
            ours.append(train(*flags, "--delay-ms=50", "--wrapper=ssp"))
        accuracies = [[accuracy for _, accuracy in side] for side in (theirs, ours)]
        cells = " | ".join(f"{statistics.mean(side):.2f} ± {statistics.stdev(side):.2f}" for side in accuracies)
        print(f"| {name} | {cells} | {statistics.mean(speed for speed, _ in ours) / theirs[0][0]:.2f} |", flush=True)


if __name__ == "__main__":
    parts = {"speed": compare_speed, "straggler": compare_under_a_straggler}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()
