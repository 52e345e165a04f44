"""Trains conf/fashion-mlp.toml with each codec: for accuracy on this machine, and for speed on slow links.

It needs root, and prints tables. Finished runs stay in the build folder and are not repeated.
"""

import argparse
import contextlib
import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hosts import switched_hosts, train_across
from runs import summary_of, train_here, words_for

CODECS = ("none", "bf16", "fp16", "top-k")
SEEDS = 5
# A speed in Mbit/s or a transport within this machine, and how many runs of how many epochs.
LINKS: dict[int | str, tuple[int, float]] = {
    100: (1, 0.1),
    1000: (SEEDS, 0.25),
    10_000: (2, 0.25),
    "tcp": (2, 0.5),
    "shm": (2, 0.5),
}


def compare_accuracy(build: Path, folder: Path) -> None:
    """Under BSP, neither the link nor the machine's load changes a bit."""
    print("| Codec | Test accuracy, % | `bytes_pushed` ÷ that of `none` |\n|---|---|---|")
    for codec in CODECS:
        outs = [folder / f"{codec}, seed {seed}" for seed in range(SEEDS)]
        settings = [(out, f"cluster.compression={codec}", f"train.seed={seed}") for seed, out in enumerate(outs)]
        with ThreadPoolExecutor(SEEDS) as pool:
            list(pool.map(train_here, [words_for(build, *each) for each in settings if not summary_of(each[0])]))
        accuracies = [100 * summary_of(out)["test_accuracy"] for out in outs]
        share = summary_of(outs[0])["bytes_pushed"] / summary_of(folder / "none, seed 0")["bytes_pushed"]
        print(
            f"| `{codec}` | {statistics.mean(accuracies):.2f} ± {statistics.stdev(accuracies):.2f} | {share:.4f} |",
            flush=True,
        )


def compare_speed(build: Path, folder: Path) -> None:
    print(f"| Link | `none`, samples/s | {' | '.join(f'`{codec}`' for codec in CODECS[1:])} |\n{'|---' * 5}|")
    for link, (seeds, epochs) in LINKS.items():
        speeds: dict[str, list[float]] = {codec: [] for codec in CODECS}
        with contextlib.ExitStack() as cleanup:
            hosts = cleanup.enter_context(switched_hosts(3, link)) if isinstance(link, int) else []
            for seed, codec in itertools.product(range(seeds), CODECS):
                if not summary_of(out := folder / f"{codec}, link {link}, seed {seed}"):
                    words = words_for(
                        build, out, f"cluster.compression={codec}", f"train.epochs={epochs}", f"train.seed={seed}"
                    )
                    train_across(hosts, words) if hosts else train_here([*words, f"--set=cluster.transport={link}"])
                speeds[codec].append(summary_of(out)["samples_per_second"])
        plain, *rest = map(statistics.mean, speeds.values())
        name = f"{link:,} Mbit/s" if hosts else f"`{link}` within the machine"
        print(f"| {name} | {plain:,.0f} | {' | '.join(f'{speed / plain:.2f}' for speed in rest)} |", flush=True)


if __name__ == "__main__":
    parts = {"accuracy": compare_accuracy, "speed": compare_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.build, arguments.build.resolve() / "study-compression")
