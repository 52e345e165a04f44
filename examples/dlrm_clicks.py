"""A small DLRM learns from an endless stream of clicks, while another process answers queries with it.

    torchrun --nproc-per-node 2 FILE train [STEPS]
    python FILE serve

Start both in one folder. The trainer saves to `clicks-checkpoint` there, and goes on from that if it is started again.
"""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import paceline
import paceline.torch

FIELDS, NUMBERS, WIDTH = 8, 13, 32  # Of a sample: its ids and its numbers. Each id has a row of that width.
IDS = 1_000_000  # In each field.
BATCH = 1024  # Of one worker.
ROW_RATE, DENSE_RATE, FIRST_SPREAD = 0.05, 0.002, 0.01
SAVE_EVERY = 500
ADDRESS = Path("clicks-address")


class Batch(NamedTuple):
    numbers: torch.Tensor
    ids: torch.Tensor  # A row for each field.
    clicked: torch.Tensor


def clicks(seed: tuple[int, ...], size: int = BATCH) -> Batch:
    """Ids follow Zipf's law. Each has hidden tastes, which decide the clicks alone and in pairs."""
    draws = np.random.default_rng(seed)
    ids = draws.zipf(1.15, (FIELDS, size)) % IDS
    numbers = draws.standard_normal((size, NUMBERS))
    own, shared = (np.sin(ids * step + np.arange(FIELDS)[:, None]) for step in (12.9898, 78.233))
    odds = 0.5 * own.sum(0) + (shared[::2] * shared[1::2]).sum(0) + 0.5 * numbers[:, 0] * numbers[:, 1] - 1
    clicked = draws.logistic(size=size) < odds
    return Batch(torch.from_numpy(numbers).float(), torch.from_numpy(ids), torch.from_numpy(clicked).float())


class Interactions(nn.Module):
    """All of a DLRM but its embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs = torch.triu_indices(FIELDS + 1, FIELDS + 1, 1)
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, WIDTH), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(WIDTH + self.pairs.shape[1], 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, numbers: torch.Tensor, rows: Iterable[torch.Tensor]) -> torch.Tensor:
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *rows], 1)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        odds: torch.Tensor = self.top(torch.cat([dense, products], 1))
        return odds.squeeze(1)


class Dlrm(nn.Module):
    """One table serves all fields, since any 64-bit number can be an id."""

    def __init__(self, admit_after: int = 2, expire_after: int | None = 100_000) -> None:
        super().__init__()
        self.rows = paceline.torch.Embedding(
            None,
            WIDTH,
            rule=paceline.AdaGrad(lr=ROW_RATE),
            initial=paceline.Uniform(-FIRST_SPREAD, FIRST_SPREAD),
            admit_after=admit_after,
            expire_after=expire_after,
        )
        self.field_starts = torch.arange(FIELDS)[:, None] << 48
        self.interactions = Interactions()

    def prefetch(self, ids: torch.Tensor) -> None:
        self.rows.prefetch(ids + self.field_starts)

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        odds: torch.Tensor = self.interactions(numbers, self.rows(ids + self.field_starts).unbind())
        return odds


@torch.no_grad()
def auc(model: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], batch: Batch) -> float:
    """The chance that a click is ranked above a sample without one."""
    ranks = model(batch.numbers, batch.ids).argsort().argsort().double()
    positives = batch.clicked.sum().item()
    return float((ranks[batch.clicked > 0].mean() - (positives - 1) / 2) / (len(ranks) - positives))


def train_on(batches: Iterable[Batch], model: paceline.torch.Model, optimizer: torch.optim.Optimizer) -> None:
    """The last batch is only prefetched."""
    for batch, upcoming in pairwise(batches):
        model.module.prefetch(upcoming.ids)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch.numbers, batch.ids), batch.clicked).backward()
        optimizer.step()


def train(steps: int = 3000) -> None:
    torch.manual_seed(0)
    dlrm = Dlrm()
    model, optimizer = paceline.torch.prepare(dlrm, torch.optim.Adam(dlrm.parameters(), DENSE_RATE), "ssp")
    job = model.job
    job.resume("clicks-checkpoint")
    if job.rank == 0:
        ADDRESS.write_text(job.coordinator)
    for first in range(job.steps, steps, SAVE_EVERY):
        last = min(first + SAVE_EVERY, steps)
        train_on((clicks((job.rank, step)) for step in range(first, last + 1)), model, optimizer)
        job.save("clicks-checkpoint", incremental=True)
        if job.rank == 0:
            print(f"step {last}: saved, with an AUC of {auc(model, clicks((2**32,), 20_000)):.3f}", flush=True)
    if job.rank == 0:
        ADDRESS.unlink()


def serve() -> None:
    while not (ADDRESS.exists() and (address := ADDRESS.read_text())):
        time.sleep(0.1)
    model, queries = Dlrm(), clicks((2**32,), 2000)
    try:
        with paceline.torch.Subscriber(address, model) as job:
            while True:
                job.pull()
                print(
                    f"version {job.version}: answered 2000 queries, with an AUC of {auc(model, queries):.3f}",
                    flush=True,
                )
                time.sleep(1)
    except paceline.Error as error:
        if ADDRESS.exists():
            sys.exit(str(error))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train", *steps]:
            train(*map(int, steps))
        case ["serve"]:
            serve()
        case _:
            sys.exit(__doc__)
