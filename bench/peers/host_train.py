"""One rank of study_hosts.py:  host_train.py VARIANT. Rank 0 prints its figures as JSON."""

import hashlib
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import paceline.torch

WARM_STEPS, STEPS = 3, 10


def link_bytes() -> int:
    return sum(int(Path(f"/sys/class/net/eth0/statistics/{way}_bytes").read_text()) for way in ("tx", "rx"))


def main(variant: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    reduces = not variant.endswith("flat")
    if variant.startswith("backend"):
        dist.init_process_group("paceline", pg_options={"host_reduce": reduces})
    else:
        dist.init_process_group("gloo")
    network = torch.nn.Sequential(torch.nn.Linear(784, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256))
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9)
    model: torch.nn.Module
    if variant.startswith("prepare"):
        model, _ = paceline.torch.prepare(network, optimizer, host_reduce=reduces)
    else:
        model = torch.nn.parallel.DistributedDataParallel(network)
    torch.manual_seed(dist.get_rank())
    for step in range(WARM_STEPS + STEPS):
        if step == WARM_STEPS:
            dist.barrier()
            before, began = link_bytes(), time.monotonic()
        inputs = torch.randn(16, 784)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :256]).square().mean().backward()
        optimizer.step()
    dist.barrier()
    weights = torch.nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
    copies = (link_bytes() - before) / 2 / STEPS / weights.nbytes
    if dist.get_rank() == 0:
        print(json.dumps([copies, (time.monotonic() - began) / STEPS, hashlib.sha256(weights).hexdigest()]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
