"""Trains short jobs over shardings and kinds of batch, on forms of Fashion-MNIST. Writes CSV, and prints tables.

Finished runs stay in the build folder and are not repeated, so the study can be stopped and taken up again.
"""

import argparse
import csv
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from fashion import Bytes, fashion, paceline
from numpy.typing import NDArray
from safetensors import safe_open
from scipy import stats

SEEDS = 20
VARIANCE_SEEDS = 5
WORKERS = 12
SAMPLES = 60_000  # Of every job.
SHARDINGS = ("contiguous", "random", "stratified", "distribution-aware", "hashed")
BATCHES = ("shuffled", "representative", "loss-aware")
METRICS = ("train_loss", "test_loss", "test_accuracy")
COARSE = np.array([0, 1, 0, 1, 0, 2, 0, 2, 1, 2], np.uint8)  # Tops; trousers, dresses and bags; shoes.
# Workers that share a few cores take turns far more evenly than a cluster's do, so one form delays them at random.
UNEVEN = "sorted, uneven steps"
DELAYS = ("straggler.kind=random", "straggler.delay_ms=200")

Floats = NDArray[np.floating]


def forms() -> Iterator[tuple[str, Bytes, Bytes, Bytes]]:
    """A name, the training images and labels, and the test labels."""
    (images, labels), tested = fashion("train"), fashion("t10k")[1]
    yield "as it is", images, labels, tested
    order = np.argsort(labels, kind="stable")
    for name in ("sorted", UNEVEN):
        yield name, images[order], labels[order], tested
    sizes = np.geomspace(2000, 20, 10).round().astype(int)
    kept = np.sort(np.concatenate([np.flatnonzero(labels == label)[:size] for label, size in enumerate(sizes)]))
    yield "long-tailed", images[kept], labels[kept], tested
    yield "coarse", images, COARSE[labels], COARSE[tested]


class Form:
    def __init__(self, build: Path, name: str, images: Bytes, labels: Bytes, tested: Bytes) -> None:
        self.build, self.name, self.images, self.labels = build, name, images, labels
        self.folder = build / "study-sharding" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        data = self.folder / "data.npz"
        if not data.exists():
            np.savez(data, x_train=images, y_train=labels, x_test=fashion("t10k")[0], y_test=tested)
        self.settings = (f"data.path={data}", "model.hidden=128", f"train.epochs={SAMPLES / len(labels)}")

    def train(self, workers: int, method: str, seed: int) -> Path:
        out = self.folder / f"{workers},{method},{seed}"
        alone = (f"data.batches={method}", "optimizer.lr=0.02")
        own = alone if workers == 1 else (f"data.sharding={method}", "consistency.mode=asp")
        delays = DELAYS if self.name == UNEVEN else ()
        if not (out / "summary.json").exists():
            shutil.rmtree(out, ignore_errors=True)
            job = (*self.settings, *own, *delays, f"cluster.workers={workers}", f"train.seed={seed}")
            paceline(self.build, "train", out, *job)
        return out

    def factors(self) -> list[tuple[Floats, Floats]]:
        """At the end of one run: for each layer, the inputs and slopes whose product is a sample's gradient."""
        with safe_open(self.train(WORKERS, "random", 0) / "model.safetensors", "numpy") as model:
            mean, deviation = (float(model.metadata()[key]) for key in ("input_mean", "input_std"))
            first, bias, second, last = (model.get_tensor(f"fc{n}.{p}") for n in (1, 2) for p in ("weight", "bias"))
        inputs = (self.images.reshape(-1, 784).astype(np.float32) / 255 - mean) / deviation
        hidden = np.maximum(inputs @ first.T + bias, 0)
        odds = np.exp(hidden @ second.T + last)
        slopes = odds / odds.sum(1, keepdims=True) - np.eye(len(last), dtype=np.float32)[self.labels]
        return [(inputs, slopes @ second * (hidden > 0)), (hidden, slopes)]

    def gradient_variance(self, factors: list[tuple[Floats, Floats]], sharding: str, seed: int) -> float:
        """Between the workers' mean gradients over their whole parts, summed over the weights."""
        file = self.folder / "split.csv"
        settings = (f"data.sharding={sharding}", f"cluster.workers={WORKERS}", f"train.seed={seed}")
        paceline(self.build, "split", file, *self.settings, *settings)
        owners = np.array([line.rpartition(",")[2] for line in file.read_text().splitlines()[2:]])
        parts = [np.flatnonzero(np.isin(owners, [str(worker), "all"])) for worker in range(WORKERS)]
        layers = ([slopes[part].T @ inputs[part] / len(part) for part in parts] for inputs, slopes in factors)
        return sum(float(np.var(gradients, axis=0).sum()) for gradients in layers)


def cell(values: list[float], digits: int) -> str:
    """The mean and the standard deviation, each with its 95% interval."""
    freedom, deviation = len(values) - 1, float(np.std(values, ddof=1))
    reach = stats.t.ppf(0.975, freedom) * stats.sem(values)
    low, high = deviation * np.sqrt(freedom / stats.chi2.ppf([0.975, 0.025], freedom))
    return "{:.{d}f} ± {:.{d}f}; {:.{d}f} ({:.{d}f} to {:.{d}f})".format(
        np.mean(values), reach, deviation, low, high, d=digits
    )


def study(form: Form, workers: int) -> Iterator[list[object]]:
    variances = {}
    if workers > 1:
        factors = form.factors()
        for method in SHARDINGS:
            variances[method] = np.mean([form.gradient_variance(factors, method, s) for s in range(VARIANCE_SEEDS)])
    methods = BATCHES if workers == 1 else SHARDINGS
    # Seed by seed, so that a drift in the machine's timing meets all methods alike.
    runs = {(method, seed): form.train(workers, method, seed) for seed in range(SEEDS) for method in methods}
    for method in methods:
        summaries = [json.loads((runs[method, seed] / "summary.json").read_text()) for seed in range(SEEDS)]
        train_loss, test_loss, accuracy = ([summary[metric] for summary in summaries] for metric in METRICS)
        cells = [
            form.name,
            f"`{method}`",
            cell(train_loss, 4),
            cell(test_loss, 4),
            cell([100 * a for a in accuracy], 2),
        ]
        variance = f"{variances[method] / variances['random']:.2f}" if variances else ""
        print("|", " | ".join([*cells, variance]), "|", flush=True)
        for seed, summary in enumerate(summaries):
            yield [form.name, workers, method, seed, *(f"{summary[metric]:.4f}" for metric in METRICS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("csv", type=Path)
    arguments = parser.parse_args()
    print("A cell is: mean ± 95% interval; standard deviation (its 95% interval)\n")
    print("| Data | Method | Training loss | Test loss | Test accuracy, % | Gradient variance ÷ `random`'s |")
    print("|---" * 6 + "|")
    sets = [Form(arguments.build, *form) for form in forms()]
    cases = [(form, WORKERS) for form in sets] + [(form, 1) for form in sets if "sorted" not in form.name]
    rows = [row for form, workers in cases for row in study(form, workers)]
    with arguments.csv.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([["data", "workers", "method", "seed", *METRICS], *rows])


if __name__ == "__main__":
    main()
