"""Trains on Debian's dataset-fashion-mnist. Start it with: torchrun --nproc-per-node 2 FILE [EPOCHS]"""

import gzip
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import paceline.torch


def load(split: str) -> TensorDataset:
    def read(name: str, header: int) -> torch.Tensor:
        with gzip.open(f"/usr/share/datasets/fashion-mnist/{split}-{name}-ubyte.gz") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8, offset=header)

    return TensorDataset(read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long())


def main(epochs: int) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data, (test_images, test_labels) = load("train"), load("t10k").tensors
    sampler: DistributedSampler[int] = DistributedSampler(data)
    model: nn.Module = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model, optimizer = paceline.torch.prepare(model, optimizer, consistency="ssp", staleness=3)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(data, batch_size=128, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            with torch.no_grad():
                accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
            print(f"epoch {epoch + 1}: test accuracy {accuracy:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
