"""What the event log and the trace cost conf/fashion-mlp.toml. Prints a table in Markdown."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from runs import summary_of, train_here, words_for

SETTINGS = {"Nothing": "log.events=false", "The event log": "log.events=true", "`--trace`": "log.trace=true"}


def speeds_in_a_round(build: Path, order: random.Random) -> dict[str, float]:
    speeds = {}
    for name in order.sample(list(SETTINGS), len(SETTINGS)):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "run")
            train_here(words_for(build, out, "train.epochs=1", SETTINGS[name]))
            speeds[name] = summary_of(out)["samples_per_second"]
    return speeds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    order = random.Random(0)
    rounds = [speeds_in_a_round(arguments.build, order) for _ in range(arguments.rounds)]
    print("| Recorded | Samples/s | Cost, % |\n|---|---|---|")
    for name in SETTINGS:
        costs = [100 * (1 - speeds[name] / speeds["Nothing"]) for speeds in rounds]
        cost = f"{statistics.mean(costs):.1f} ± {statistics.stdev(costs) / len(costs) ** 0.5:.1f}" if any(costs) else ""
        print(f"| {name} | {statistics.median(speeds[name] for speeds in rounds):,.0f} | {cost} |")
