"""The PyTorch peer: trains a reference model on Fashion-MNIST, alone, under DDP on gloo, or with Paceline.

    python ddp_train.py --model mlp --workers 2 --epochs 3

Data sits in memory as tensors and each worker has one thread, so PyTorch is at its best.
Prints one JSON line per epoch; `seconds` counts training only, not evaluation.
"""

import argparse
import gzip
import json
import math
import os
import tempfile
import time

import numpy as np
import torch
import torch._dynamo  # Or each worker's optimizer would import it, which takes seconds.
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

DATA = "/usr/share/datasets/fashion-mnist"


def load(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> np.ndarray:
        with gzip.open(f"{DATA}/{split}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = torch.tensor(read("images-idx3", 16)).reshape(-1, 1, 28, 28) / 255
    return (images - 0.2860) / 0.3530, torch.tensor(read("labels-idx1", 8)).long()


def build(name: str) -> nn.Module:
    if name == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
        )
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(3136, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)


def wrap(model: nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> nn.Module:
    if args.wrapper != "ddp":
        import paceline.torch

        return paceline.torch.prepare(model, optimizer, args.wrapper, staleness=4, transport=args.transport)[0]
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if args.workers > 1 else model


def require_equal_weights(model: nn.Module) -> None:
    ours = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    first = ours.clone()
    dist.broadcast(first, 0)
    if not torch.equal(ours, first):
        raise SystemExit(f"rank {dist.get_rank()} ends with other weights than rank 0")


def train(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    images, labels = load("train")
    test_images, test_labels = load("t10k")
    model = build(args.model)
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, fused=True)
    if args.adamw:
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    if args.workers > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=args.workers)
    parallel = wrap(model, optimizer, args)
    steps = len(images) // (args.batch * args.workers)

    for epoch in range(1, args.epochs + 1):
        mine = torch.randperm(len(images))[rank :: args.workers]
        start = time.perf_counter()
        for step in range(steps):
            clock = (epoch - 1) * steps + step
            if args.cosine:
                optimizer.param_groups[0]["lr"] = args.lr * (1 + math.cos(math.pi * clock / (args.epochs * steps))) / 2
            if args.delay_ms and clock % args.workers == rank:
                time.sleep(args.delay_ms / 1000)
            batch = mine[step * args.batch : (step + 1) * args.batch]
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(images[batch]), labels[batch]).backward()
            optimizer.step()
        if args.wrapper not in ("ddp", "bsp"):
            parallel.job.sync()  # So that the time is the slowest worker's.
        seconds = time.perf_counter() - start
        if rank == 0:
            with torch.no_grad():
                guesses = torch.cat([model(part).argmax(1) for part in test_images.split(500)])
            print(
                json.dumps(
                    {
                        "epoch": epoch,
                        "seconds": round(seconds, 3),
                        "samples_per_second": round(steps * args.batch * args.workers / seconds),
                        "test_accuracy": round((guesses == test_labels).float().mean().item(), 4),
                    }
                ),
                flush=True,
            )
        if args.workers > 1:
            dist.barrier()
    if args.workers > 1:
        require_equal_weights(model)
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "cnn"], default="mlp")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=64, help="per worker")
    parser.add_argument("--lr", type=float, default=0.02)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wrapper", default="ddp", help="or a consistency of Paceline's")
    parser.add_argument("--transport", default="auto", help="Paceline's")
    parser.add_argument("--adamw", action="store_true")
    parser.add_argument("--cosine", action="store_true")
    parser.add_argument("--delay-ms", type=float, default=0, help="at step c, for worker c mod P")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(train, (arguments, f"{folder}/store"), arguments.workers, start_method="fork")
