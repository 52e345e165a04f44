"""Trains on scikit-learn's digits with Hugging Face's Accelerate, under bounded staleness.

torchrun --nproc-per-node 2 accelerate_digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import paceline.accelerate

accelerator = paceline.accelerate.Accelerator(cpu=not torch.cuda.is_available(), consistency="ssp")

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
training, held_out = random_split(TensorDataset(torch.tensor(images).float() / 16, torch.tensor(labels)), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
model, optimizer, training, held_out = accelerator.prepare(
    model, optimizer, DataLoader(training, 16, shuffle=True), DataLoader(held_out, 64)
)

for epoch in range(8):
    model.train()
    for inputs, targets in training:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(inputs), targets))
        optimizer.step()

    accelerator.wait_for_everyone()  # All then evaluate the same weights.
    model.eval()
    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(inputs).argmax(1) == targets) for inputs, targets in held_out]
    accelerator.print(f"epoch {epoch}: {torch.cat(hits).float().mean():.1%}")
accelerator.end_training()
