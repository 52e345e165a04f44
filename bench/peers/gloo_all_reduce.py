"""Gloo's all-reduce between two processes, in place, through PyTorch.

`gloo_all_reduce.py BYTES ROUNDS` prints the median and the 99th percentile, in microseconds.
"""

import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def measure(rank: int, store: str, size: int, rounds: int) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    values = torch.zeros(size // 4)
    times = []
    for _ in range(1 + rounds):
        values[-1] = rank + 1
        start = time.perf_counter()
        dist.all_reduce(values)
        times.append(1e6 * (time.perf_counter() - start))
    assert values[-1] == 3
    times = sorted(times[1:])  # The first has touched every page.
    if rank == 0:
        print(f"{times[rounds // 2]:.3f} {times[rounds * 99 // 100]:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(measure, (f"{folder}/store", *map(int, sys.argv[1:])), 2, start_method="fork")
