"""Times a step of ResNet-50 or of a transformer of GPT-2's size, with no communication, under DDP and under Paceline.

The GPU bundle runs it. The data are random, and the ranks share one GPU, so DDP uses gloo. Before that, one rank has
the GPU to itself, alone and under prepare(). On the CPU the models are much smaller, which only tries the script.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from dataclasses import dataclass

import torch
import torch._dynamo  # Or each rank's optimizer would import it, which takes seconds.
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import paceline.torch

RANKS = 2
ROUNDS = 3
WARM_UP_STEPS = 2
TIMED_STEPS = 6
MODES = ("bsp", "ssp", "bsp/1", "ssp/1")  # The last two have one replica.
LOSS_TOLERANCE = 0.02  # A GPU's kernels do not add in a fixed order.


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    inputs: torch.Tensor
    targets: torch.Tensor


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(),
            convolution(width, width, 3, stride),
            nn.ReLU(),
            convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(images) + self.shortcut(images))


class Transformer(nn.Module):
    def __init__(self, words: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(words, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states = nn.functional.embedding(tokens, self.words) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for layer in self.layers:
            states = layer(states, mask, is_causal=True)
        return nn.functional.linear(self.norm(states), self.words).flatten(0, 1)


def resnet(small: bool) -> Workload:
    width, pixels, batch = (8, 64, 4) if small else (64, 224, 32)
    layers = [convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    return Workload(model, optimizer, torch.randn(batch, 3, pixels, pixels), torch.randint(1000, (batch,)))


def transformer(small: bool) -> Workload:
    words, length, width, depth, batch = (1000, 32, 128, 2, 4) if small else (50257, 512, 768, 12, 8)
    model = Transformer(words, length, width, depth)
    tokens = torch.randint(words, (batch, length + 1))
    return Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-4), tokens[:, :-1], tokens[:, 1:].flatten())


WORKLOADS = {"resnet": resnet, "transformer": transformer}


def measure(name: str, device: str, mode: str) -> tuple[float, float, int]:
    """Returns the slowest rank's seconds a step, this rank's last loss, and the number of parameters."""
    torch.manual_seed(dist.get_rank())
    with torch.device(device):
        work = WORKLOADS[name](device == "cpu")
    model = work.model
    if mode == "ddp":
        model = nn.parallel.DistributedDataParallel(work.model, gradient_as_bucket_view=True)
    elif mode in MODES:
        model = paceline.torch.prepare(work.model, work.optimizer, mode[:3], replicas=1 if "/" in mode else 2)[0]

    def train(steps: int) -> float:
        for _ in range(steps):
            work.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(work.inputs), work.targets)
            loss.backward()
            work.optimizer.step()
        last = float(loss.item())  # This waits for the GPU.
        dist.barrier()
        return last

    train(WARM_UP_STEPS)
    start = time.perf_counter()
    last_loss = train(TIMED_STEPS)
    seconds = (time.perf_counter() - start) / TIMED_STEPS
    if mode in MODES:
        model.job.close()
    return seconds, last_loss, sum(parameter.numel() for parameter in work.model.parameters())


def join(rank: int, ranks: int, device: str, store: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU")
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)


def compare_one_rank(rank: int, name: str, device: str, store: str) -> None:
    join(rank, 1, device, store)
    pairs = [[measure(name, device, mode)[:2] for mode in ("alone", "bsp")] for _ in range(ROUNDS)]
    for (_, own_loss), (_, loss) in pairs:
        if not math.isclose(loss, own_loss, rel_tol=LOSS_TOLERANCE):
            raise SystemExit(f"one rank ends with a loss of {loss} under bsp, and of {own_loss} alone")
    alone, prepared = (statistics.median(seconds for seconds, _ in runs) for runs in zip(*pairs, strict=True))
    print(
        f"{name}, one rank on {device}: {1000 * alone:.1f} ms a step alone, and {1000 * prepared:.1f} under prepare() "
        f"({prepared / alone - 1:+.1%})",
        flush=True,
    )
    dist.destroy_process_group()


def compare(rank: int, name: str, device: str, store: str) -> None:
    join(rank, RANKS, device, store)

    def show(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    ratios: dict[str, list[float]] = {mode: [] for mode in ("alone", *MODES)}
    for _ in range(ROUNDS):
        ddp_seconds, ddp_loss, parameters = measure(name, device, "ddp")
        show(f"ddp   {1000 * ddp_seconds:8.1f} ms a step, loss {ddp_loss:.4f}")
        for mode in ratios:
            seconds, loss, _ = measure(name, device, mode)
            show(f"{mode:5} {1000 * seconds:8.1f} ms a step, loss {loss:.4f}")
            if not math.isfinite(loss) or (
                mode[:3] == "bsp" and not math.isclose(loss, ddp_loss, rel_tol=LOSS_TOLERANCE)
            ):
                raise SystemExit(f"rank {rank} ends with a loss of {loss} under {mode}, and of {ddp_loss} under DDP")
            ratios[mode].append(ddp_seconds / seconds)
    medians = ", ".join(f"{mode} {statistics.median(ratios[mode]):.2f}" for mode in ratios)
    show(f"{name}, {parameters / 1e6:.1f} M parameters, {RANKS} ranks on {device}; speed over DDP's: {medians}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        for work, ranks in ((compare_one_rank, 1), (compare, RANKS)):
            settings = (arguments.model, arguments.device, f"{folder}/store-{ranks}")
            mp.start_processes(work, settings, ranks, start_method="fork")
