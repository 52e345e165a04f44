"""Small networks, seeded batches, and the references that a job is held to."""

import functools
import multiprocessing

import torch
from ranks import apart
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline.torch


def drawn_on_cpu(build):
    """So that a seed gives the same weights on every device."""

    @functools.wraps(build, updated=())
    def on_device(*args, **kwargs):
        with torch.device("cpu"):
            model = build(*args, **kwargs)
        return model.to(torch.get_default_device())

    return on_device


def device_type():
    return torch.get_default_device().type


@drawn_on_cpu
def mlp(seed=0):
    """Large enough for every shard to own chunks of it."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(12, 97), nn.Tanh(), nn.Linear(97, 61), nn.Tanh(), nn.Linear(61, 5))


@drawn_on_cpu
def normalised(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.Tanh()]
    layers += [nn.Flatten(), nn.Linear(64, 31, bias=False), nn.BatchNorm1d(31), nn.Tanh(), nn.Linear(31, 5)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@drawn_on_cpu
class Transformer(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words = nn.Embedding(5, 16)
        self.places = nn.Parameter(torch.randn(12, 16))
        self.layers = nn.Sequential(*[nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True) for _ in "ab"])
        self.head = nn.Linear(16, 5, bias=False)
        self.head.weight = self.words.weight

    def forward(self, inputs):
        return self.head(self.layers(self.words((inputs * 2).long() % 5) + self.places)[:, -1])


def batch(rank, step, size=8):
    inputs = torch.randn(size, 12, generator=torch.Generator().manual_seed(1000 * step + rank), device="cpu")
    inputs = inputs.to(torch.get_default_device())
    return inputs, inputs[:, :5].argmax(1)


def loss_of(model, rank, step):
    inputs, labels = batch(rank, step)
    return nn.functional.cross_entropy(model(inputs.to(next(model.parameters()).dtype)), labels)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0.1)


def train(model, optimizer, ranks, steps, scheduler=None):
    """Each step is on the mean loss of the batches of `ranks`."""
    for step in steps:
        optimizer.zero_grad()
        (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def alone_on(batches, optimizer=sgd, scheduler=lambda _: None):
    """One process's weights. Each step is on the mean loss of some batches, given by their ranks and steps."""

    def run():
        model = mlp()
        own = optimizer(model)
        schedule = scheduler(own)
        for each in batches:
            own.zero_grad()
            (sum(loss_of(model, *which) for which in each) / len(each)).backward()
            own.step()
            if schedule:
                schedule.step()
        return model.state_dict()

    return run() if multiprocessing.parent_process() else apart(run)


def alone(ranks, steps, optimizer=sgd):
    return alone_on([[(rank, step) for rank in ranks] for step in steps], optimizer)


def prepared(model, optimizer=sgd, *arguments, **settings):
    return paceline.torch.prepare(model, optimizer(model), *arguments, **settings)


def beside_ddp(build, optimizer, script, **ddp_settings):
    """What `script(model, optimizer)` gives under Paceline, and under DDP."""
    theirs = DistributedDataParallel(build(), **ddp_settings)
    expected = script(theirs, optimizer(theirs.module))
    return script(*prepared(build(), optimizer)), expected


def assert_close(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


def assert_all_equal(values):
    for value in values[1:]:
        assert_close(value, values[0], 0)
