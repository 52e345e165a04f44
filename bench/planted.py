"""Made-up problems whose answers are known:  planted.py FOLDER  writes the two that conf/ trains on."""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def write_text(path: Path, text: str) -> None:
    path.write_bytes(gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode())


def plant_ratings(path: Path, users: int, items: int, rank: int, count: int, noise: float) -> NDArray[np.float64]:
    """Returns the whole matrix without its noise. It has a mean of 3 and a deviation of 1."""
    random = np.random.default_rng(0)
    truth: NDArray[np.float64] = 3 + random.normal(size=(users, rank)) @ random.normal(size=(rank, items)) / rank**0.5
    user, item = np.divmod(np.sort(random.choice(users * items, count, replace=False)), items)
    rows = zip(user, item, truth[user, item] + random.normal(0, noise, count), strict=True)
    write_text(path, "user,item,rating\n" + "".join(f"{u},{i},{rating:.2f}\n" for u, i, rating in rows))
    return truth


def plant_topics(path: Path, documents: int, words: int, topics: int, length: int) -> NDArray[np.float64]:
    """Returns each topic's chance of each word. Word n is written wn."""
    random = np.random.default_rng(0)
    truth = random.dirichlet(np.full(words, 0.05), topics)
    mixtures = random.dirichlet(np.full(topics, 0.1), documents) @ truth
    write_text(path, "".join(" ".join(f"w{n}" for n in random.choice(words, length, p=p)) + "\n" for p in mixtures))
    return truth


def plant_regression(path: Path, samples: int, features: int, per_sample: int) -> None:
    """As LIBSVM. A twentieth of the features matter."""
    random = np.random.default_rng(0)
    weights = random.normal(0, 2, features) * (random.random(features) < 0.05)
    lines = []
    for _ in range(samples):
        chosen = np.sort(random.choice(features, per_sample, replace=False))
        values = random.uniform(0.5, 2, per_sample).round(1)
        cells = " ".join(f"{index + 1}:{value}" for index, value in zip(chosen, values, strict=True))
        lines.append(f"{5 + values @ weights[chosen] + random.normal(0, 0.3):.2f} {cells}\n")
    write_text(path, "".join(lines))


if __name__ == "__main__":
    plant_ratings(Path(sys.argv[1]) / "ratings.csv.gz", 200, 150, 4, 12_000, 0.1)
    plant_regression(Path(sys.argv[1]) / "regression.svm.gz", 1000, 500, 12)
