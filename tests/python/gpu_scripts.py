"""Scripts that run on the strict GPU, on a real one and on the CPU, and what they return there."""

import contextlib

import torch
import torch.distributed as dist
from networks import batch, prepared
from torch import nn

WARM_UP_STEPS = 4  # The first three share buffers in rounds of their own.
STEPS = 3


class Network(nn.Module):
    """It is declared backwards, and has statistics, a constant buffer, 16-bit layers and one that only rank 0 uses."""

    def __init__(self, rank):
        super().__init__()
        torch.manual_seed(0)
        self.rank = rank
        self.head = nn.Linear(61, 5)
        self.rare = nn.Linear(61, 61)
        self.middle = nn.Linear(97, 61).bfloat16()
        self.norm = nn.BatchNorm1d(97)
        self.first = nn.Linear(12, 97, bias=False)
        self.register_buffer("gains", torch.rand(12))

    def forward(self, inputs):
        hidden = self.middle(self.norm(self.first(inputs * self.gains)).tanh().bfloat16()).float().tanh()
        return self.head(self.rare(hidden) if self.rank == 0 else hidden)


def sgd(model):
    """As on a GPU. The CPU's default rounds bf16 otherwise."""
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01, foreach=True)


def train(rank, device, consistency, steady=contextlib.nullcontext, on_side_stream=False):
    """The last steps are each within `steady()`."""
    with torch.device("cpu"):
        module, batches = Network(rank), [batch(rank, step)[0] for step in range(WARM_UP_STEPS + STEPS)]
    batches = [each.to(device) for each in batches]
    model, optimizer = prepared(module.to(device), sgd, consistency)
    if side := torch.cuda.Stream() if on_side_stream else None:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side) if side else contextlib.nullcontext():
        for step, inputs in enumerate(batches):
            with steady() if step >= WARM_UP_STEPS else contextlib.nullcontext():
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
        return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def communicate(rank, device, calling=contextlib.nullcontext):
    """Among two ranks. Each kind of asynchronous call is made within `calling()`, just after its tensor is written."""
    ramp, peer = torch.arange(600.0, device="cpu").reshape(20, 30).to(device), 1 - rank
    seen = {}

    with calling():
        summed = ramp + rank
        work = dist.all_reduce(summed, async_op=True)
    work.wait()
    seen["all_reduce"] = summed.cpu()

    with calling():
        strided = (ramp * (rank + 2)).bfloat16().t()
        future = dist.all_reduce(strided, dist._make_nccl_premul_sum(0.5), async_op=True).get_future()
    seen["future"] = future.wait()[0].cpu()

    with calling():
        early = ramp - rank
        dist.all_reduce(early, async_op=True)
    dist.barrier()
    seen["a later call"] = early.cpu()

    with calling():
        landing = ramp * 3
        before = landing.clone()
        work = dist.irecv(landing, 0) if rank == 1 else dist.isend(ramp * 5, 1)
    with torch.cuda.stream(torch.cuda.Stream()) if landing.is_cuda else contextlib.nullcontext():
        work.wait()
        seen["on another stream"] = landing.cpu()
    seen["before"], seen["received"] = before.cpu(), landing.cpu()

    with calling():
        sends = [dist.isend(ramp + 7, peer), dist.isend(torch.ones(20, 30, device="cpu"), peer)]
    for name in ("first message", "second message"):
        dist.recv(message := torch.empty(20, 30, device="cpu"), peer)
        seen[name] = message
    for work in sends:
        work.wait()

    blocking = ramp + 10 * rank
    dist.broadcast(blocking, 1)
    return seen | {"broadcast": blocking.cpu()}
