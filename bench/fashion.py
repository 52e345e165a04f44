"""Fashion-MNIST in NumPy, and `paceline` on it, for the studies of sharding."""

import gzip
import subprocess
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from runs import JOB

Bytes = NDArray[np.uint8]
FOLDER = Path("/usr/share/datasets/fashion-mnist")


def fashion(part: str) -> tuple[Bytes, Bytes]:
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels


def paceline(build: Path, command: str, out: Path, *settings: str) -> str:
    words = [build / "bin/paceline", command, JOB, *[f"--set={setting}" for setting in settings], "--out", out]
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return done.stdout
