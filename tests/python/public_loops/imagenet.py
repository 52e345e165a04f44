"""After PyTorch's ImageNet example, on fake data: the optimizer is made after wrapping, and a run can be resumed."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

CLASSES, BATCH = 4, 8


class Residual(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


def network():
    """It has no ReLU or max pooling, at whose ties a difference in the last bit would grow."""

    def block(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU()

    return nn.Sequential(*block(3), Residual(*block(8)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES))


def fake_images(seed, count):
    """Noise, in the colour of its class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    colours = torch.cat([torch.eye(3), -torch.ones(1, 3)])
    return TensorDataset(torch.randn(count, 3, 6, 6, generator=generator) + colours[labels, :, None, None], labels)


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def add(self, value, count):
        self.total += value * count
        self.count += count

    def all_reduce(self, device):
        both = torch.tensor([self.total, self.count], device=device)
        dist.all_reduce(both)
        self.total, self.count = both.tolist()


def train(model, loader, optimizer, device):
    model.train()
    for images, labels in loader:
        scores = model(images.to(device, non_blocking=True))
        loss = nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def validate(model, images, device):
    meter = Meter()

    @torch.no_grad()
    def measure(loader):
        for batch, labels in loader:
            meter.add(nn.functional.cross_entropy(model(batch.to(device)), labels.to(device)).item(), len(batch))

    model.eval()
    sampler = DistributedSampler(images, shuffle=False, drop_last=True)
    measure(DataLoader(images, BATCH, sampler=sampler))
    meter.all_reduce(device)
    measure(DataLoader(Subset(images, range(len(sampler) * dist.get_world_size(), len(images))), BATCH))
    return meter.total / meter.count


def main(wrap, device, epochs=3, save=None, resume=None):
    torch.manual_seed(dist.get_rank())
    model = wrap(network().to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)
    first_epoch = 0
    if resume:
        saved = torch.load(resume, map_location=device)
        first_epoch = saved["epoch"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])

    images, held_out = fake_images(0, 170), fake_images(1, 41)
    sampler = DistributedSampler(images)
    loader = DataLoader(images, BATCH, sampler=sampler, num_workers=1, multiprocessing_context="fork")
    losses = [validate(model, held_out, device)]
    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        train(model, loader, optimizer, device)
        losses.append(validate(model, held_out, device))
        scheduler.step()
        if save and dist.get_rank() == 0:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            torch.save({"epoch": epoch + 1} | {name: part.state_dict() for name, part in parts.items()}, save)
    dist.barrier()
    return model.module, losses
