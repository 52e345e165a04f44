"""What the tests share that run a PyTorch script, with the Python that `make python` sets up."""

import os
import re
from pathlib import Path

from rig import SOURCE

PYTHON = Path(os.environ.get("PACELINE_PYTHON", SOURCE / "build/pytorch/bin/python"))
SCRIPT = (PYTHON, SOURCE / "tests/python/job.py")
BACKEND_SCRIPT = (PYTHON, SOURCE / "tests/python/backend_job.py")


def assert_trained_alike(output, ranks):
    lines = re.findall(r"^(\d+) of (\d+), learnt: True, (\S+)$", output, re.MULTILINE)
    assert sorted(int(rank) for rank, *_ in lines) == ranks, output
    assert {(int(workers), weights) for _, workers, weights in lines} == {(len(ranks), lines[0][2])}
