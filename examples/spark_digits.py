"""Trains on a Spark DataFrame of scikit-learn's digits:  spark-submit --master 'local[3]' FILE"""

import pyarrow
import torch
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from torch import nn

import paceline.spark
import paceline.torch


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def tensors(rows: pyarrow.Table) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(rows["pixels"].to_pylist()) / 16, torch.tensor(rows["digit"].to_pylist())


def train(rows: pyarrow.Table) -> dict[str, torch.Tensor]:
    """Runs in each task, on its share of the rows."""
    images, labels = tensors(rows)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    prepared, optimizer = paceline.torch.prepare(model, optimizer, consistency="ssp")
    while prepared.job.samples < 30_000:
        batch = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(prepared(images[batch]), labels[batch]).backward()
        optimizer.step()
    prepared.job.sync()
    return dict(model.state_dict())


def main() -> None:
    spark = SparkSession.builder.appName("digits").getOrCreate()
    pixels, digits = load_digits(return_X_y=True)
    frame = spark.createDataFrame(zip(pixels.tolist(), digits.tolist(), strict=True), "pixels array<double>, digit int")
    training, testing = frame.randomSplit([0.8, 0.2], seed=0)

    model = network()
    model.load_state_dict(paceline.spark.run(train, workers=3, data=training)[0])
    images, labels = tensors(pyarrow.Table.from_pylist([row.asDict() for row in testing.collect()]))
    print(f"test accuracy {(model(images).argmax(1) == labels).float().mean():.2%}")


if __name__ == "__main__":
    main()
