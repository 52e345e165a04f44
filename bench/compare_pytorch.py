"""Trains one PyTorch script under DDP and under Paceline, in turn, and prints tables in Markdown.

`make compare-pytorch` runs it.
"""

import argparse
import json
import statistics
import sys

from compare import BENCH, WITH_RENO, output_of

ROUNDS = 3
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
    print("| 2 workers, `bsp` | DDP, samples/s | Ours ÷ DDP |\n|---|---|---|")
    for model, epochs in EPOCHS.items():
        flags = (f"--model={model}", f"--epochs={epochs}")
        pairs = [(train(*flags)[0], train(*flags, "--wrapper=bsp")[0]) for _ in range(ROUNDS)]
        ratios = ", ".join(f"{ours / theirs:.2f}" for theirs, ours in pairs)
        print(f"| `{model}` | {statistics.median(theirs for theirs, _ in pairs):,.0f} | {ratios} |", flush=True)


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
