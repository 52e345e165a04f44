"""Trains the DLRM of examples/dlrm_clicks.py under torchrun, and prints its speed and AUC as JSON.

Usage: dlrm_train.py torchrec|bsp|ssp STEPS SEED [REPLICAS]
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import dlrm_clicks as example

import paceline.torch
from paceline._core import initial_rows
from paceline.torch._embeddings import spec_in_job

WARM_UP_STEPS = 50
TEST_SAMPLES = 200_000
_Model = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_Train = Callable[[list[example.Batch]], None]


def with_paceline(consistency: str, replicas: int) -> tuple[_Model, _Train]:
    """Every id gets a row and keeps it, as under TorchRec."""
    dlrm = example.Dlrm(admit_after=1, expire_after=None)
    optimizer = torch.optim.Adam(dlrm.parameters(), example.DENSE_RATE)
    model, _ = paceline.torch.prepare(dlrm, optimizer, consistency, replicas=replicas)

    def train(batches: list[example.Batch]) -> None:
        example.train_on(batches, model, optimizer)
        model.job.sync()

    return model, train


def with_torchrec() -> tuple[_Model, _Train]:
    """Its planner shards the tables, and AdaGrad is fused into their backward pass."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward

    names = [f"field{at}" for at in range(example.FIELDS)]

    ours = example.Dlrm()
    spec = spec_in_job("rows", ours.rows)

    @torch.no_grad()
    def draw_rows(field: int, weight: torch.Tensor) -> torch.Tensor:
        """As Paceline does, since the AUC depends more on the first rows than on who trains them."""
        if weight.is_meta or weight.numel() == 0:  # The other rank has this table.
            return weight
        keys = (torch.arange(example.IDS) + ours.field_starts[field]).numpy().view(np.uint64)
        return weight.copy_(torch.from_numpy(initial_rows(spec, keys)).view_as(weight))

    class Dlrm(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            tables = [
                torchrec.EmbeddingBagConfig(
                    example.IDS, example.WIDTH, name, feature_names=[name], init_fn=partial(draw_rows, at)
                )
                for at, name in enumerate(names)
            ]
            self.embeddings: Any = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
            self.interactions = ours.interactions

        def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            lengths = torch.ones(ids.numel(), dtype=torch.int32)
            pooled = self.embeddings(torchrec.KeyedJaggedTensor.from_lengths_sync(names, ids.flatten(), lengths))
            rows = pooled.to_dict()  # They come in the order of the ranks.
            odds: torch.Tensor = self.interactions(numbers, [rows[name] for name in names])
            return odds

    dlrm = Dlrm()
    _apply_optimizer_in_backward(
        torch.optim.Adagrad, dlrm.embeddings.parameters(), {"lr": example.ROW_RATE, "eps": 1e-10}
    )
    model = torchrec.distributed.DistributedModelParallel(dlrm, device=torch.device("cpu"))
    optimizer = torch.optim.Adam(dlrm.interactions.parameters(), example.DENSE_RATE)

    def train(batches: list[example.Batch]) -> None:
        for batch in batches[:-1]:
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(batch.numbers, batch.ids), batch.clicked).backward()
            optimizer.step()
        dist.barrier()

    return model, train


def main(variant: str, steps: int, seed: int, replicas: int = 0) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(seed)
    batches = [example.clicks((dist.get_rank(), step, seed)) for step in range(steps + 1)]
    model, train = with_torchrec() if variant == "torchrec" else with_paceline(variant, replicas)
    train(batches[: WARM_UP_STEPS + 1])
    start = time.monotonic()
    train(batches[WARM_UP_STEPS:])
    samples_per_second = (steps - WARM_UP_STEPS) * example.BATCH * dist.get_world_size() / (time.monotonic() - start)
    auc = example.auc(model, example.clicks((2**32,), TEST_SAMPLES))
    if dist.get_rank() == 0:
        print(json.dumps({"samples_per_second": samples_per_second, "auc": auc}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
