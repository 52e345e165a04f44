"""Trains on scikit-learn's digits, on the CPU. Each replica is a pipeline of two stages, with `ssp` across replicas.

torchrun --nproc-per-node 4 pipeline_digits.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import paceline.torch

STEPS, BATCH, MICROBATCHES, HELD_OUT = 300, 16, 4, 352

dist.init_process_group("paceline")
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("replicas", "stages"))
replica, place = mesh.get_coordinate()

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(labels))
images, labels = images[order].float() / 16, labels[order]
part = nn.Linear(128, 10) if place else nn.Sequential(nn.Linear(64, 128), nn.ReLU())

# Each stage forms a job with the same stage of the other replicas.
optimizer = torch.optim.AdamW(part.parameters(), 3e-3)
part, optimizer = paceline.torch.prepare(part, optimizer, "ssp", group=mesh["replicas"])
stage = PipelineStage(part, place, 2, torch.device("cpu"), group=mesh.get_group("stages"))
schedule = Schedule1F1B(stage, MICROBATCHES, nn.functional.cross_entropy)

draws = torch.Generator().manual_seed(replica)  # A replica's stages draw the same samples, and take the same steps.
for _ in range(STEPS):
    batch = torch.randint(HELD_OUT, len(labels), (BATCH,), generator=draws)
    optimizer.zero_grad()
    schedule.step(images[batch]) if stage.is_first else schedule.step(target=labels[batch])
    optimizer.step()

part.job.sync()
with torch.no_grad():
    if stage.is_first:
        dist.send(part(images[:HELD_OUT]), dist.get_rank() + 1)
    else:
        dist.recv(hidden := torch.empty(HELD_OUT, 128), dist.get_rank() - 1)
        print(f"replica {replica}: {(part(hidden).argmax(1) == labels[:HELD_OUT]).float().mean():.1%}")
dist.destroy_process_group()
