"""What a lost worker and a checkpoint cost. Prints tables in Markdown."""

import argparse
import itertools
import json
import os
import random
import signal
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

from runs import JOB, lines_of, summary_of

SEEDS = range(3)
# With images of this side, `mlp` has just over 100 MiB of weights.
SIDE = 226
CHECKPOINTS = 5
INTERVAL_S = 10


def start(program: Path, out: Path, *settings: str) -> subprocess.Popen[bytes]:
    flags = [f"--set={setting}" for setting in settings]
    command = [str(program), "train", str(JOB), *flags, "--out", str(out)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def step_starts(log: Path) -> list[float]:
    """In seconds of Unix time."""
    head, *events = lines_of(log)
    return [(head["unix_us"] + event["at_us"]) / 1e6 for event in events if event["event"] == "step"]


def train_four(program: Path, mode: str, seed: int, kills: bool) -> tuple[float, float]:
    """Returns the accuracy, and the longest time between two steps of a survivor around the kill."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        launcher = start(program, out, "cluster.workers=4", f"consistency.mode={mode}", f"train.seed={seed}")
        while kills and len(lines_of(out / "metrics.jsonl")) < 5 and launcher.poll() is None:
            time.sleep(0.05)
        struck_at = time.time()
        if kills:
            workers = [entry for entry in json.loads((out / "processes.json").read_text()) if entry["role"] == "worker"]
            os.kill(workers[1]["pid"], signal.SIGKILL)
        launcher.wait()
        summary = summary_of(out)
        assert summary["workers_lost"] == kills
        gaps = [
            after - before
            for rank in (0, 2, 3)
            for before, after in itertools.pairwise(step_starts(out / f"events/worker-{rank}.jsonl"))
            if after > struck_at and before < struck_at + 0.25
        ]
        return 100 * summary["test_accuracy"], max(gaps, default=0)


def study_kills(program: Path) -> None:
    print("| Mode | Undisturbed, % | One of four killed, % | Longest stall, ms |\n|---|---|---|---|")
    for mode in ("bsp", "ssp", "asp", "allreduce"):
        whole, struck = ([train_four(program, mode, seed, kills) for seed in SEEDS] for kills in (False, True))
        cells = [", ".join(f"{accuracy:.2f}" for accuracy, _ in runs) for runs in (whole, struck)]
        print(f"| `{mode}` | {cells[0]} | {cells[1]} | {1000 * max(stall for _, stall in struck):.0f} |", flush=True)


def write_large_images(folder: Path) -> None:
    for split, count in (("train", 4096), ("t10k", 2)):
        pixels = random.Random(0).randbytes(count * SIDE * SIDE)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, count, SIDE, SIDE) + pixels)
        labels = bytes(sample % 10 for sample in range(count))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)


def steps_per_second(program: Path, data: Path, every_seconds: int) -> float:
    """Over a window that holds CHECKPOINTS saves from start to end, if there are any."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        settings = (f"data.path={data}", "train.epochs=1e6", "optimizer.lr=1e-4", "checkpoint.keep=100")
        launcher = start(program, out, *settings, f"checkpoint.every_seconds={every_seconds}")
        time.sleep((CHECKPOINTS + 0.9) * INTERVAL_S)
        saved = len(list(out.glob("checkpoints/*.ckpt")))
        launcher.terminate()
        launcher.wait()
        assert saved == (CHECKPOINTS if every_seconds else 0), saved
        starts = step_starts(out / "events/worker-0.jsonl")
        begin = starts[0] + INTERVAL_S / 2
        window = [moment for moment in starts if begin <= moment <= begin + CHECKPOINTS * INTERVAL_S]
        return (len(window) - 1) / (window[-1] - window[0])


def study_checkpoints(program: Path, repeats: int) -> None:
    print("| Steps a second, without | With checkpoints | Cost |\n|---|---|---|")
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        write_large_images(Path(folder))
        for _ in range(repeats):
            without, saving = (steps_per_second(program, Path(folder), seconds) for seconds in (0, INTERVAL_S))
            costs.append(1 - saving / without)
            print(f"| {without:.2f} | {saving:.2f} | {costs[-1]:.1%} |", flush=True)
    print(f"\nmedian cost: {statistics.median(costs):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--parts", nargs="+", choices=("kills", "checkpoints"), default=("kills", "checkpoints"))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if "kills" in arguments.parts:
        study_kills(arguments.build / "bin/paceline")
    if "checkpoints" in arguments.parts:
        study_checkpoints(arguments.build / "bin/paceline", arguments.repeats)


if __name__ == "__main__":
    main()
