"""Trains the DLRM of examples/dlrm_clicks.py with three ways to look its rows up, in turn.

It prints, as JSON, the seconds that a step of each turn waited for rows, and that it took.

Usage: dlrm_prefetch.py COORDINATOR CONSISTENCY
"""

import itertools
import json
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import dlrm_clicks as example

import paceline.torch

TURNS, STEPS = 5, 100
WAYS = ("one by one", "shared", "prefetched")


def main(coordinator: str, consistency: str) -> None:
    dlrm = example.Dlrm()
    optimizer = torch.optim.Adam(dlrm.parameters(), example.DENSE_RATE)
    model, _ = paceline.torch.prepare(dlrm, optimizer, consistency, coordinator=coordinator, rank=0, transport="tcp")
    steps = itertools.count()
    turns: dict[str, list[tuple[float, float]]] = {way: [] for way in WAYS}
    for way in WAYS * TURNS:
        batches = [example.clicks((0, next(steps))) for _ in range(STEPS + 1)]
        waited, start = 0.0, time.monotonic()
        for batch, upcoming in itertools.pairwise(batches):
            if way == "prefetched":
                dlrm.prefetch(upcoming.ids)
            for field, ids in zip(dlrm.fields, batch.ids, strict=True) if way == "shared" else ():
                field.prefetch(ids, step="current")
            optimizer.zero_grad()
            waited -= model.job.stats()["wait_seconds"]  # In a forward pass, that is only for rows.
            odds = model(batch.numbers, batch.ids)
            waited += model.job.stats()["wait_seconds"]
            torch.nn.functional.binary_cross_entropy_with_logits(odds, batch.clicked).backward()
            optimizer.step()
        turns[way].append((waited / STEPS, (time.monotonic() - start) / STEPS))
    print(json.dumps(turns))


if __name__ == "__main__":
    main(*sys.argv[1:])
