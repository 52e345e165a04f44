"""Trains on Debian's fortunes under DDP or a Paceline mode, for the same number of samples in all.

    python text_train.py transformer asp --workers 4 --rounds 600

`transformer` learns to predict bytes from scratch. `fine-tune` teaches Google's pretrained BERT-Tiny to tell which file
a fortune is from, and needs the package transformers. Prints one JSON line, with the held-out loss along the way.
"""

import argparse
import functools
import itertools
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch._dynamo  # Or each worker's optimizer would import it, which takes seconds.
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import paceline.torch

TEXT = Path("/usr/share/games/fortunes")
PRETRAINED = "google/bert_uncased_L-2_H-128_A-2"
BATCH = 8
LENGTH = 32
HELD_OUT = 1024
WARM_UP = 0.05


def text_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.suffix)


def fixed_order(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


class Task(Protocol):
    """A sample is a row of numbers, and the network turns a batch of them into its loss."""

    lr: float
    held_out: torch.Tensor

    def network(self) -> nn.Module: ...
    def optimizer(self, network: nn.Module) -> torch.optim.Optimizer: ...
    def batches(self, rank: int, args: argparse.Namespace) -> Iterator[torch.Tensor]: ...


class ByteModel(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.places = nn.Parameter(torch.randn(LENGTH, width) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        nn.init.normal_(self.tokens.weight, std=0.1)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(batch[:, :-1]) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), batch[:, 1:].flatten())


class Transformer:
    lr = 6e-3

    def __init__(self, folder: Path) -> None:
        text = bytearray(b"".join(path.read_bytes() for path in text_files(folder)))
        pieces = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, LENGTH + 1, LENGTH + 1)
        pieces = pieces[fixed_order(len(pieces))]
        self.held_out, self._training = pieces[:HELD_OUT], pieces[HELD_OUT:]

    def network(self) -> nn.Module:
        return ByteModel()

    def optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(network.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def batches(self, rank: int, args: argparse.Namespace) -> Iterator[torch.Tensor]:
        draws = torch.Generator().manual_seed(1000 * args.seed + rank)
        while True:
            yield self._training[torch.randint(len(self._training), (BATCH,), generator=draws)]


class TopicModel(nn.Module):
    def __init__(self, encoder: nn.Module, width: int, topics: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(width, topics)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        topics, tokens = batch[:, 0], batch[:, 1:]
        hidden = self.encoder(input_ids=tokens, attention_mask=tokens != 0).last_hidden_state
        return nn.functional.cross_entropy(self.head(hidden[:, 0]), topics)


class FineTune:
    """The embeddings stay frozen. The samples lie in the order of their topics, which are of very unequal sizes."""

    lr = 1e-3

    def __init__(self, folder: Path) -> None:
        from transformers import BertModel, BertTokenizer

        files = [path.read_text(errors="replace").split("\n%\n") for path in text_files(folder)]
        topics, texts = zip(
            *((at, text) for at, texts in enumerate(files) for text in texts if text.strip()), strict=True
        )
        encode = BertTokenizer.from_pretrained(PRETRAINED)
        tokens = encode(list(texts), max_length=LENGTH, padding="max_length", truncation=True, return_tensors="pt")
        samples, order = torch.cat([torch.tensor(topics)[:, None], tokens.input_ids], 1), fixed_order(len(texts))
        self.held_out, self._training = samples[order[:HELD_OUT]], samples[order[HELD_OUT:].sort().values]
        self._encoder, self._topics = BertModel.from_pretrained(PRETRAINED, add_pooling_layer=False), len(files)
        self._encoder.embeddings.requires_grad_(False)

    def network(self) -> nn.Module:
        return TopicModel(self._encoder, self._encoder.config.hidden_size, self._topics).train()

    def optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], fused=True)

    def batches(self, rank: int, args: argparse.Namespace) -> Iterator[torch.Tensor]:
        torch.manual_seed(1000 * args.seed + rank)  # For dropout.
        sampler = paceline.torch.Sampler(self._training[:, 0], sharding=args.sharding, seed=args.seed)
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            for batch in torch.utils.data.BatchSampler(sampler, BATCH, drop_last=True):
                yield self._training[batch]


TASKS: dict[str, Callable[[Path], Task]] = {"transformer": Transformer, "fine-tune": FineTune}


@functools.cache
def load(task: str, folder: Path) -> Task:
    return TASKS[task](folder)


class Copy(NamedTuple):
    point: dict[str, float]  # Of the curve, without its loss.
    weights: dict[str, torch.Tensor]


def copy_of(network: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each.detach().clone() for name, each in network.state_dict().items()}


def fit(
    rank: int, task: Task, args: argparse.Namespace, network: nn.Module, model: Any, optimizer: torch.optim.Optimizer
) -> list[Copy]:
    """`model` is the network in its wrapper. Rank 0 copies the weights as it goes, and every rank does at the end."""
    job = getattr(model, "job", None)
    copies: list[Copy] = []
    total, start = args.rounds * args.workers * BATCH, time.monotonic()

    def copy(samples: int) -> None:
        pushed = job.stats()["bytes_pushed"] if job else 0
        point = {"samples": samples, "seconds": time.monotonic() - start, "bytes_pushed": pushed}
        copies.append(Copy(point, copy_of(network)))

    for step, batch in enumerate(task.batches(rank, args)):
        samples = job.samples if job and args.follows_job else step * args.workers * BATCH
        if (done := samples / total) >= 1:
            break
        if rank == 0 and done * args.points >= len(copies) + 1:
            copy(samples)
        factor = min((done + 1e-3) / WARM_UP, (1 + math.cos(math.pi * done)) / 2)
        optimizer.param_groups[0]["lr"] = (args.lr or task.lr) * factor
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        time.sleep(args.delay_ms / 1000 * (step % args.workers == rank))
        optimizer.step()
    if job:
        job.sync()
    copy(job.samples if job else total)
    return copies


def evaluate(task: Task, network: nn.Module, copies: list[Copy]) -> list[dict[str, float]]:
    curve = []
    for point, weights in copies:
        network.eval().load_state_dict(weights)
        with torch.no_grad():
            curve.append(point | {"loss": network(task.held_out).item()})
    return curve


def train(rank: int, task: Task, args: argparse.Namespace, folder: Path) -> None:
    """Rank 0 copies the weights as it goes, and evaluates them once the clock has stopped."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=args.workers)
    torch.manual_seed(args.seed)
    network = task.network()
    optimizer = task.optimizer(network)
    options = {name: json.loads(value) for name, value in (each.split("=") for each in args.set)}
    model: Any = (
        nn.parallel.DistributedDataParallel(network)
        if args.mode == "ddp"
        else paceline.torch.prepare(network, optimizer, args.mode, **options)[0]
    )
    copies = fit(rank, task, args, network, model, optimizer)
    if args.mode != "ddp":
        model.job.close()
    dist.destroy_process_group()
    if rank == 0:
        (folder / "curve").write_text(json.dumps(evaluate(task, network, copies)))


def curve_of(words: list[str]) -> str:
    """Trains as that command line says, in processes of its own. Returns JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("mode", help="ddp, or a consistency of Paceline's")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=600, help="the length, in synchronous steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--delay-ms", type=float, default=0, help="at step c, for worker c mod P")
    parser.add_argument("--text", type=Path, default=TEXT, help="a folder of text files whose names have no dot")
    parser.add_argument("--sharding", default="stratified", help="for fine-tune")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=JSON", help="an option of prepare()")
    parser.add_argument("--points", type=int, default=20, help="of the curve")
    parser.set_defaults(follows_job=True)  # The schedule and the length go by its samples, and not by own steps.
    args = parser.parse_args(words)
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not outlive the fork.
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(train, (load(args.task, args.text), args, Path(folder)), args.workers, start_method="fork")
        return Path(folder, "curve").read_text()


if __name__ == "__main__":
    print(curve_of(sys.argv[1:]))
