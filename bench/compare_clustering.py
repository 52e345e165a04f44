"""Times `paceline split` beside scikit-learn, and on ten million labels:  compare_clustering.py BUILD"""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from fashion import fashion, paceline
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

SEEDS = 5
LABELS = 10_000_000


def inertia(pixels: NDArray[np.float32], clusters: NDArray[np.int64]) -> float:
    """Among the pixels themselves, so that neither side's projection judges it."""
    groups = (pixels[clusters == cluster] for cluster in np.unique(clusters))
    return sum(len(group) * float(group.var(axis=0, dtype=np.float64).sum()) for group in groups)


def compare_clusters(build: Path, file: Path) -> None:
    pixels = fashion("train")[0].reshape(-1, 784).astype(np.float32)
    paceline(build, "split", file)  # Fills the cache, as scikit-learn's side has its pixels in memory.
    rows = []
    for seed in range(SEEDS):
        start = time.perf_counter()
        points = PCA(48, random_state=seed).fit_transform(pixels)
        theirs = KMeans(20, max_iter=150, random_state=seed).fit_predict(points)
        between = time.perf_counter()
        paceline(build, "split", file, "data.sharding=distribution-aware", f"train.seed={seed}")
        times = between - start, time.perf_counter() - between
        ours = np.loadtxt(file, np.int64, delimiter=",", skiprows=2, usecols=1)
        rows.append((*times, inertia(pixels, theirs), inertia(pixels, ours)))
    their_time, our_time, their_inertia, our_inertia = map(statistics.mean, zip(*rows, strict=True))
    print(f"scikit-learn: {their_time:.2f} s; the whole command: {our_time / their_time:.2f} times that, ", end="")
    print(f"with {our_inertia / their_inertia:.3f} times the inertia")


def time_labels(build: Path, file: Path) -> None:
    labels = np.random.default_rng(0).integers(0, 1000, LABELS, np.int16)
    data = file.with_name("labels.npz")
    np.savez(data, x_train=np.zeros(LABELS, np.uint8), y_train=labels, x_test=[0], y_test=[0])
    output = paceline(build, "split", file, f"data.path={data}", "cluster.workers=12")
    print(*re.findall(r"dealt .*", output))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compare_clusters(Path(sys.argv[1]), Path(folder, "split.csv"))
        time_labels(Path(sys.argv[1]), Path(folder, "split.csv"))
