"""Times saves of a sparse table whose 4 shards each have a slow link, and a newcomer's entry. It needs root.

Usage: study_checkpoints.py
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hosts import PATIENCE_S, switched_hosts

import paceline

MEGABITS = 200
SHARDS = 4
ROWS, WIDTH = 1 << 16, 256  # 64 MiB.
MODEL_FLOATS = 16 << 20
TURNS = 3


def time_saves(coordinator: str, folder: str) -> None:
    with paceline.Worker(coordinator=coordinator, rank=0, transport="tcp") as worker:
        table = worker.sparse("rows", WIDTH)
        table.inc_rows(np.arange(ROWS), np.ones((ROWS, WIDTH), np.float32))
        table.clock()
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for sharded in (False, True) * TURNS:
            start = time.monotonic()
            worker.save(Path(folder) / str(sharded), sharded)
            seconds[sharded].append(time.monotonic() - start)
    single, parts = (float(np.median(each)) for each in seconds.values())
    print(f"one file: {single:.2f} s; sharded: {parts:.2f} s; {single / parts:.1f} times as fast")


def time_entry(coordinator: str, rank: str) -> None:
    """Rank 1 is given rank 0's model, as a newcomer is."""
    import torch

    import paceline.torch

    module = torch.nn.Linear(MODEL_FLOATS, 1)
    optimizer = torch.optim.SGD(module.parameters(), 1)
    Path(f"ready-{rank}").touch()
    while len(list(Path().glob("ready-*"))) < 2:
        time.sleep(0.01)
    start = time.monotonic()
    model, _ = paceline.torch.prepare(module, optimizer, coordinator=coordinator, rank=int(rank), transport="tcp")
    seconds, at_link_speed = time.monotonic() - start, MODEL_FLOATS * 32 / (MEGABITS * 1e6)
    if rank == "1":
        print(
            f"prepare(): {seconds:.2f} s, in which the link could carry the model {seconds / at_link_speed:.2f} times"
        )
    model.job.close()


def run_job(workers: list[list[str]]) -> None:
    with switched_hosts(len(workers) + SHARDS, MEGABITS) as hosts, contextlib.ExitStack() as cleanup:
        coordinator, folder = f"{hosts[0].address}:7100", cleanup.enter_context(tempfile.TemporaryDirectory())
        serve = ["-m", "paceline", "serve", "--transport=tcp", f"--shards={SHARDS}"]
        commands = [
            hosts[0].command(
                sys.executable, *serve, f"--workers={len(workers)}", "--local-shards=0", f"--address={coordinator}"
            )
        ]
        for shard, host in enumerate(hosts[len(workers) :]):
            commands.append(host.command(sys.executable, *serve, f"--shard={shard}", f"--coordinator={coordinator}"))
        for host, (task, argument) in zip(hosts, workers, strict=False):
            commands.append(host.command(sys.executable, "-B", Path(__file__).resolve(), task, coordinator, argument))
        processes = []
        for command in commands:
            output = subprocess.DEVNULL if "serve" in command else None
            processes.append(
                subprocess.Popen(command, cwd=folder, stdout=output, env=os.environ | {"OMP_NUM_THREADS": "1"})
            )
            cleanup.callback(processes[-1].kill)
        for process in reversed(processes):
            if process.wait(PATIENCE_S) != 0:
                raise subprocess.CalledProcessError(process.returncode, process.args)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"save": time_saves, "enter": time_entry}[sys.argv[1]](*sys.argv[2:])
    else:
        run_job([["save", "."]])
        run_job([["enter", "0"], ["enter", "1"]])
