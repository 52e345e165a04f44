"""A script for real hosts and devices, which trains under DDP on our backend:  backend_job.py STORE RANK SIZE"""

import copy
import logging
import os
import sys

import torch
import torch.distributed as dist

import paceline.torch  # noqa: F401

logging.basicConfig(level=logging.INFO, format="%(message)s")
rank, size = map(int, sys.argv[2:])
dist.init_process_group("paceline", f"file://{sys.argv[1]}", rank=rank, world_size=size)
torch.manual_seed(0)
alone, inputs = torch.nn.Linear(2000, 100), torch.randn(4 * size, 2000)
model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
before = alone.weight.detach().clone()
for each, batch in ((alone, inputs), (model, inputs.chunk(size)[rank])):
    for _ in range(5):
        each.zero_grad()
        (each(batch) - 1).square().mean().backward()
        for parameter in each.parameters():
            parameter.data -= 0.1 * parameter.grad
weight = model.module.weight.detach()
learnt = bool((weight - alone.weight).abs().max() < 1e-5 < (weight - before).abs().max())
os.write(1, f"{rank} of {size}, learnt: {learnt}, {weight.double().sum().item()!r}\n".encode())
dist.destroy_process_group()
