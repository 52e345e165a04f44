"""One rank of compare_collectives.py: times each collective on gloo and on Paceline in turn, from Python."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import paceline.torch  # noqa: F401

_ROUNDS = 7
_SECONDS_A_ROUND = 0.04


def calls_on(group: dist.ProcessGroup, size_bytes: int) -> dict[str, Callable[[], object]]:
    """Each rank's largest tensor has that size, or a little less."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole, other = (torch.zeros(size_bytes // 4 // ranks * ranks) for _ in range(2))
    part, parts = torch.zeros(len(whole) // ranks), list(whole.chunk(ranks))
    at_root = parts if rank == 0 else None

    def round_trip() -> None:
        if rank == 0:
            dist.send(whole, 1, group)
        if rank < 2:
            dist.recv(whole, 1 - rank, group)
        if rank == 1:
            dist.send(whole, 0, group)

    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "reduce": lambda: dist.reduce(whole, 0, group=group),
        "all_gather": lambda: dist.all_gather_single(whole, part, group),
        "gather": lambda: dist.gather(part, at_root, 0, group),
        "scatter": lambda: dist.scatter(part, at_root, 0, group),
        "reduce_scatter": lambda: dist.reduce_scatter_single(part, whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "send, recv": round_trip,
        "barrier": lambda: dist.barrier(group),
    }


def seconds_of(call: Callable[[], object], count: int) -> float:
    """Of one call, on the slowest rank."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        call()
    seconds = torch.tensor((time.perf_counter() - began) / count, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    groups = {
        "gloo": dist.new_group(),
        "shm": dist.new_group(backend="paceline", pg_options={"transport": "shm"}),
        "tcp": dist.new_group(backend="paceline", pg_options={"transport": "tcp"}),
    }
    for at, size_bytes in enumerate(map(int, sys.argv[1:])):
        calls = {side: calls_on(group, size_bytes) for side, group in groups.items()}
        for name in calls["gloo"]:
            if name == "barrier" and at > 0:
                continue
            first = {side: min(seconds_of(each[name], 3) for _ in range(2)) for side, each in calls.items()}
            counts = {side: max(3, int(_SECONDS_A_ROUND / seconds)) for side, seconds in first.items()}
            rounds = [{side: seconds_of(calls[side][name], counts[side]) for side in groups} for _ in range(_ROUNDS)]
            medians = {side: statistics.median(each[side] for each in rounds) for side in groups}
            if dist.get_rank() == 0:
                print(json.dumps({"call": name, "bytes": size_bytes, **medians}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
