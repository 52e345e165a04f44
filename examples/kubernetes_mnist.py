"""Trains on Debian's dataset-fashion-mnist, on pods that come and go:  python FILE FOLDER [EPOCHS]

conf/kubernetes/pytorch.yaml starts it. It has no process group, since a replacement could not join that.
"""

import gzip
import logging
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline.torch


def read(name: str, header: int) -> torch.Tensor:
    with gzip.open(f"/usr/share/datasets/fashion-mnist/{name}-ubyte.gz") as file:
        return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8, offset=header)


def main(folder: Path, epochs: float) -> None:
    checkpoint, done = folder / "checkpoint", folder / "done"
    if done.exists():  # This pod replaces one that was deleted at the very end.
        return
    folder.mkdir(parents=True, exist_ok=True)
    data = TensorDataset(read("train-images-idx3", 16).view(-1, 784), read("train-labels-idx1", 8).long())
    model: nn.Module = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    prepared, optimizer = paceline.torch.prepare(model, optimizer)
    job = prepared.job
    job.resume(checkpoint)
    sampler = paceline.torch.Sampler(data.tensors[1], job=job)

    while job.samples < epochs * len(data):
        sampler.set_epoch(epoch := job.samples // len(data))
        end = min(epoch + 1, epochs) * len(data)
        for images, labels in DataLoader(data, batch_size=64, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(prepared(images / 255), labels).backward()
            optimizer.step()
            if job.samples >= end or job.asked_to_stop:
                break
        if job.samples >= end or job.asked_to_stop:
            job.save(checkpoint)
            print(f"saved at {job.samples} samples, with {job.workers} workers", flush=True)
        if job.asked_to_stop:
            sys.exit(143)  # Kubernetes replaces only a pod that has failed.

    with torch.no_grad():
        guesses = model(read("t10k-images-idx3", 16).view(-1, 784) / 255).argmax(1)
    print(f"test accuracy {(guesses == read('t10k-labels-idx1', 8)).float().mean():.2%}")
    done.touch()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(Path(sys.argv[1]), float(sys.argv[2]) if len(sys.argv) > 2 else 10)
