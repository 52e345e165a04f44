"""What TLS adds to a step of `paceline train`, between hosts on a fast link. It needs root, and prints a table."""

import statistics
import sys
import tempfile
from pathlib import Path

from hosts import switched_hosts, train_across
from runs import JOB, summary_of, words_for

MEGABITS = 10_000
REPEATS = 5
EPOCHS = {"cnn": 0.5, "mlp": 1}


def main(build: Path) -> None:
    print("| Model | Samples/s, in clear | Encrypted | Added to a step | Its range |\n" + "|---" * 5 + "|")
    with switched_hosts(3, MEGABITS) as hosts, tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        for model, epochs in EPOCHS.items():
            speeds: dict[str, list[float]] = {"off": [], "auto": []}
            for encryption in list(speeds) * REPEATS:
                settings = (f"train.epochs={epochs}", "cluster.workers=2", "cluster.shards=1")
                job = JOB.with_name(f"fashion-{model}.toml")
                train_across(hosts, words_for(build, out, *settings, f"cluster.encryption={encryption}", job=job))
                summary = summary_of(out)
                if summary["encrypted"] != (encryption == "auto"):
                    raise RuntimeError(f"with encryption at {encryption}, the summary says {summary['encrypted']}")
                speeds[encryption].append(summary["samples_per_second"])
            costs = [clear / encrypted - 1 for clear, encrypted in zip(*speeds.values(), strict=True)]
            print(
                f"| `{model}`",
                *(f"{statistics.median(each):,.0f}" for each in speeds.values()),
                f"{statistics.median(costs):.0%} | {min(costs):.0%} to {max(costs):.0%} |",
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
