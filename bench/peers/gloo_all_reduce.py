"""Gloo's all-reduce between two processes, in place, through PyTorch.

Prints "all_reduce/tcp/<bytes> <median microseconds>" lines.
"""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

ROUNDS = {256: 1000, 64 << 10: 1000, 1 << 20: 400, 16 << 20: 40, 100 << 20: 15}


def measure(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for size, rounds in ROUNDS.items():
        values = torch.zeros(size // 4)
        times = []
        for _ in range(rounds):
            values[-1] = rank + 1
            start = time.perf_counter()
            dist.all_reduce(values)
            times.append(time.perf_counter() - start)
        assert values[-1] == 3
        if rank == 0:
            print(f"all_reduce/tcp/{size} {1e6 * statistics.median(times):.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (f"{folder}/store",), nprocs=2)
