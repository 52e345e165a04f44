"""A training function, for Spark and for torchrun:  script.py FILE"""

import os
import sys

import torch

import paceline.torch


def train():
    torch.set_num_threads(1)
    torch.manual_seed(int(os.environ["RANK"]))
    network = torch.nn.Sequential(torch.nn.Linear(20, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))
    model, optimizer = paceline.torch.prepare(network, torch.optim.AdamW(network.parameters(), 0.01))
    for inputs in torch.randn(50, 16, 20):
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
    return dict(network.state_dict())


if __name__ == "__main__":
    torch.save(train(), f"{sys.argv[1]}-{os.environ['RANK']}")
