"""Measures a shard's memory under endless ids, incremental checkpoints, prefetching and subscribers.

Usage: study_embeddings.py [memory] [checkpoints] [prefetch] [subscribers]; the third needs root.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from alternations import BENCH, REPEATS, Comparison, output_of, print_table
from hosts import switched_hosts

import paceline

SERVE = (sys.executable, "-m", "paceline", "serve", "--workers=1")
TORCHRUN = (sys.executable, "-B", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
MIB = 1 << 20
PUSHED_IDS, IDS_IN_A_CLOCK, COUNTER_BYTES = 100_000_000, 20_000, 64 * MIB
SAVED_ROWS, SAVED_WIDTH = 2_000_000, 64
ROUND_TRIP_MS, MEGABITS = 5, 10_000


@contextlib.contextmanager
def served(*command: object) -> Iterator[tuple[int, str]]:
    """The process with the coordinator and the shard, and its address."""
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.pid, process.stdout.readline().split()[-1] if process.stdout else ""
        finally:
            process.kill()


def memory_of(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def ids_at(clock: int) -> np.ndarray:
    """One new id in a hundred comes again in the next two clocks."""
    new = np.arange(clock * IDS_IN_A_CLOCK, (clock + 1) * IDS_IN_A_CLOCK)
    return np.concatenate([new, *(new[::100] - back * IDS_IN_A_CLOCK for back in (1, 2))])


def memory_row(width: int, admit_after: int, expire_after: int) -> list[str]:
    with served(*SERVE) as (pid, address), paceline.Worker(coordinator=address, rank=0) as worker:
        idle = memory_of(pid, "VmRSS")
        table = worker.sparse(
            "t",
            width,
            paceline.AdaGrad(),
            admit_after=admit_after,
            expire_after=expire_after,
            counter_bytes=COUNTER_BYTES,
        )
        gradients = np.ones((len(ids_at(0)), width), np.float32)
        clocks, peaks = PUSHED_IDS // IDS_IN_A_CLOCK, []
        for clock in range(clocks):
            table.inc_rows(ids_at(clock), gradients)
            table.clock()
            if (clock + 1) % (clocks // 4) == 0:
                peaks.append(memory_of(pid, "VmHWM"))
        live = len(table.rows()[0])
    state, counter = live * 2 * width * 4, COUNTER_BYTES * (admit_after > 1)
    ratios = [f"{(peaks[-1] - counter - less) / state:.2f}" for less in (0, idle)]
    settings = [str(each) for each in (width, admit_after, expire_after)]
    return [*settings, ", ".join(f"{peak / MIB:.0f}" for peak in peaks), f"{live:,}", f"{state / MIB:.0f}", *ratios]


def study_memory() -> None:
    head = [
        "Width",
        "`admit_after`",
        "`expire_after`",
        "Peak after each quarter, MiB",
        "Live rows",
        "With their state, MiB",
    ]
    rows = [memory_row(*case) for case in ((64, 3, 2000), (64, 1, 50), (16, 1, 200))]
    print_table([*head, "(Peak less the counter) ÷ that", "Less the idle process too"], rows)


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def study_checkpoints() -> None:
    """In each turn 1% of the rows change, and 1% expire."""
    comparison, draws = Comparison(), np.random.default_rng(0)
    hundredths = draws.permutation(SAVED_ROWS).reshape(100, -1)
    seconds: dict[str, list[float]] = {"full": [], "chain": []}
    sizes: dict[str, list[float]] = {"full": [], "chain": []}

    def declare(worker: paceline.Worker) -> paceline.SparseTable:
        return worker.sparse("t", SAVED_WIDTH, paceline.AdaGrad(), expire_after=len(hundredths))

    def push(keys: np.ndarray) -> None:
        table.inc_rows(keys, draws.standard_normal((len(keys), SAVED_WIDTH), np.float32))
        table.clock()

    with tempfile.TemporaryDirectory(dir=BENCH.parent / "build") as name:
        folders = {kind: Path(name) / kind for kind in seconds}
        with paceline.Worker() as worker:
            table = declare(worker)
            for keys in hundredths:
                push(keys)
            worker.save(folders["chain"], incremental=True)
            for _ in range(REPEATS):
                push(draws.choice(hundredths[REPEATS:].ravel(), hundredths.shape[1], replace=False))
                for kind, folder in folders.items():
                    before, start = bytes_in(folder) if kind == "chain" else 0, time.monotonic()
                    worker.save(folder, sharded=True, incremental=kind == "chain")
                    seconds[kind].append(time.monotonic() - start)
                    sizes[kind].append(bytes_in(folder) - before)
        restored = []
        for folder in folders.values():
            with paceline.Worker() as worker:
                table = declare(worker)
                worker.resume(folder)
                keys = hundredths[-1]  # Its result depends on the rule's state too.
                table.inc_rows(keys, np.ones((len(keys), SAVED_WIDTH)))
                table.clock()
                restored.append(table.rows())
    is_same = all(
        np.array_equal(one.view(np.uint32), other.view(np.uint32)) for one, other in zip(*restored, strict=True)
    )
    rows = [
        [
            title,
            *(f"{statistics.median(each) / unit:.3g}" for each in figures.values()),
            comparison.ratio(figures["chain"], figures["full"], "{:.1%}".format),
        ]
        for title, figures, unit in (("MB", sizes, 1e6), ("Seconds", seconds, 1))
    ]
    print_table(["", "Full", "Incremental", "Ratio"], rows)
    print(f"Both restore {len(restored[0][0]):,} rows, with {'the same' if is_same else 'DIFFERENT'} bits.\n")


def study_prefetch() -> None:
    comparison, rows = Comparison(), []
    with switched_hosts(2, MEGABITS, ROUND_TRIP_MS) as (server, host):
        for consistency in ("bsp", "ssp"):
            with served(*server.command(*SERVE, "--transport=tcp", f"--address={server.address}:0")) as (_, address):
                command = host.command(sys.executable, "-B", BENCH / "peers/dlrm_prefetch.py", address, consistency)
                turns = json.loads(output_of(*command))
            waits, steps = ({way: [turn[at] for turn in turns[way]] for way in turns} for at in (0, 1))
            for way in turns:
                saved = [before - now for before, now in zip(steps[way], steps["prefetched"], strict=True)]
                left = comparison.ratio(waits["prefetched"], waits[way], "{:.0%}".format)
                gains = (
                    [left, comparison.ratio(saved, waits[way], "{:.0%}".format)] if way != "prefetched" else ["", ""]
                )
                rows.append(
                    [
                        f"`{consistency}`",
                        way,
                        *(f"{statistics.median(each[way]) * 1e3:.1f}" for each in (waits, steps)),
                        *gains,
                    ]
                )
    print_table(["Mode", "Lookups", "Wait for rows, ms", "Step, ms", "Left by prefetching", "Step's gain ÷ wait"], rows)


def study_subscribers() -> None:
    comparison, rows = Comparison(), []
    for job, workers in (("dlrm", 1), ("dlrm", 2), ("dense", 1), ("dense", 2)):
        result = json.loads(
            output_of(*TORCHRUN, f"--nproc-per-node={workers}", BENCH / "peers/subscribed_train.py", job).splitlines()[
                -1
            ]
        )
        speeds = [comparison.ratio(result[phase], result["absent"], "{:.3f}".format) for phase in ("reading", "frozen")]
        rows.append([job, str(workers), *speeds, f"{max(result['lags']):.2f}"])
    print_table(["Job", "Workers", "Speed, reading ÷ absent", "Frozen ÷ absent", "Most behind, s"], rows)
    print(comparison.verdict())


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    parts = {
        "memory": study_memory,
        "checkpoints": study_checkpoints,
        "prefetch": study_prefetch,
        "subscribers": study_subscribers,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
