"""A script for real launchers, which starts no process group:  job.py [CONSISTENCY [RANK_THAT_DIES]]"""

import logging
import os
import sys

import torch

import paceline.torch

logging.basicConfig(level=logging.INFO, format="%(message)s")
network = torch.nn.Linear(4000, 2)
model, optimizer = paceline.torch.prepare(network, torch.optim.SGD(network.parameters(), 1e-3), *sys.argv[1:2])
job = model.job
for step in range(20):
    if step == 10 and sys.argv[2:] == [str(job.rank)]:
        os.kill(os.getpid(), 9)
    optimizer.zero_grad()
    loss = (model(torch.eye(4, 4000) * 10 + 0.1) - 5).square().mean()
    loss.backward()
    optimizer.step()
learnt = job.average(loss) < 10
os.write(1, f"{job.rank} of {job.workers}, learnt: {learnt}, {network.weight.double().sum().item()!r}\n".encode())
