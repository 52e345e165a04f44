"""Trains the DLRM of examples/dlrm_clicks.py with a table for each field, and three ways to look rows up in turn.

It prints, as JSON, the seconds that a step of each turn waited for rows, and that it took.

Usage: dlrm_prefetch.py COORDINATOR CONSISTENCY
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Literal

import torch

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import dlrm_clicks as example

import paceline.torch

TURNS, STEPS = 5, 100
WAYS = ("one by one", "shared", "prefetched")


class Dlrm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        initial = paceline.Uniform(-example.FIRST_SPREAD, example.FIRST_SPREAD)
        self.fields = [
            paceline.torch.Embedding(None, example.WIDTH, rule=paceline.AdaGrad(example.ROW_RATE), initial=initial)
            for _ in range(example.FIELDS)
        ]
        self.embeddings = torch.nn.ModuleList(self.fields)
        self.interactions = example.Interactions()

    def prefetch(self, ids: torch.Tensor, step: Literal["next", "current"]) -> None:
        for field, own in zip(self.fields, ids, strict=True):
            field.prefetch(own, step)

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        odds: torch.Tensor = self.interactions(
            numbers, [field(own) for field, own in zip(self.fields, ids, strict=True)]
        )
        return odds


def main(coordinator: str, consistency: str) -> None:
    dlrm = Dlrm()
    optimizer = torch.optim.Adam(dlrm.parameters(), example.DENSE_RATE)
    model, _ = paceline.torch.prepare(dlrm, optimizer, consistency, coordinator=coordinator, rank=0, transport="tcp")
    steps = itertools.count()
    turns: dict[str, list[tuple[float, float]]] = {way: [] for way in WAYS}
    for way in WAYS * TURNS:
        batches = [example.clicks((0, next(steps))) for _ in range(STEPS + 1)]
        waited, start = 0.0, time.monotonic()
        for batch, upcoming in itertools.pairwise(batches):
            if way == "prefetched":
                dlrm.prefetch(upcoming.ids, "next")
            if way == "shared":
                dlrm.prefetch(batch.ids, "current")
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
