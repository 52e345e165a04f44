"""Trains on scikit-learn's digits with Lightning, under bounded staleness. Lightning starts the ranks itself.

python lightning_digits.py
"""

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import paceline.lightning


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        self.log("loss", loss := nn.functional.cross_entropy(self.network(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch: list[torch.Tensor], _: int) -> None:
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


if __name__ == "__main__":
    pl.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    samples = TensorDataset(torch.tensor(images).float() / 16, torch.tensor(labels))
    training, held_out = random_split(samples, [1437, 360])
    strategy = paceline.lightning.Strategy(consistency="ssp")
    trainer = pl.Trainer(devices=2, strategy=strategy, max_epochs=8, default_root_dir="runs/lightning")
    trainer.fit(Classifier(), DataLoader(training, 16, shuffle=True), DataLoader(held_out, 64))
    trainer.print(f"accuracy: {trainer.callback_metrics['accuracy']:.1%}")
