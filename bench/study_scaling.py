"""Times a round on slow links, for shards on hosts of their own and for the ring, and writes CSV. It needs root."""

import argparse
import contextlib
import csv
import subprocess
import sys
from pathlib import Path

from hosts import PATIENCE_S, Host, switched_hosts

MEGABITS = 100


def formula_seconds(workers: int, shards: int, size: int) -> float:
    """What the busiest link must carry each way, over its bandwidth."""
    copies = workers + (shards > 1)  # One goes to a backup.
    busiest = size * max(1, copies / shards) if shards else 2 * size * (workers - 1) / workers
    return busiest * 8 / (MEGABITS * 1e6)


def round_seconds(program: Path, hosts: list[Host], workers: int, shards: int, size: int, rounds: int) -> float:
    with contextlib.ExitStack() as cleanup:

        def start(host: Host, task: str, address: str, rank: int) -> subprocess.Popen[str]:
            order = f"--order={task} tcp {address} {rank} {workers} {shards} {size} 1 {rounds}"
            process = cleanup.enter_context(
                subprocess.Popen(host.command(program, order), stdout=subprocess.PIPE, text=True)
            )
            cleanup.callback(process.kill)
            return process

        coordinator = start(hosts[0], "coordinator", hosts[0].address, 0)
        assert coordinator.stdout is not None
        address = coordinator.stdout.readline().strip()
        roles = [start(hosts[rank], "worker", address, rank) for rank in range(workers)]
        roles += [start(hosts[workers + rank], "shard", address, rank) for rank in range(shards)]
        seconds = roles[0].communicate(timeout=PATIENCE_S)[0]
        if any(process.wait(PATIENCE_S) != 0 for process in (coordinator, *roles)):
            sys.exit(f"the job with {workers} workers and {shards} shards failed")
        return float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--bytes", type=int, default=8 << 20)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 6, 8])
    parser.add_argument("--routes", nargs="+", default=["1 shard", "P/2 shards", "P shards", "ring"])
    arguments = parser.parse_args()
    rows = [["route", "workers", "shards", "bytes", "seconds", "formula_seconds"]]
    with switched_hosts(2 * max(arguments.workers), MEGABITS) as hosts:
        for workers in arguments.workers:
            for route in arguments.routes:
                shards = {"1 shard": 1, "P/2 shards": workers // 2, "P shards": workers, "ring": 0}[route]
                formula = formula_seconds(workers, shards, arguments.bytes)
                rounds = max(2, round(4 / formula))
                seconds = round_seconds(
                    arguments.build / "bin/paceline-bench", hosts, workers, shards, arguments.bytes, rounds
                )
                print(
                    f"{workers} workers, {route}: {seconds:.3f} s, {seconds / formula:.3f} times the formula",
                    flush=True,
                )
                rows.append([route, workers, str(shards), arguments.bytes, f"{seconds:.4f}", f"{formula:.4f}"])
    with arguments.csv.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
