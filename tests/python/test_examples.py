"""The examples of the trainers and of a pipeline, as a user starts them. `make test-package` has the pretrained one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


@pytest.mark.parametrize(("name", "ranks"), [("accelerate", 2), ("pipeline", 4), ("lightning", None)])
def test_it_learns_the_digits(name, ranks):
    launcher = (*TORCHRUN, f"--nproc-per-node={ranks}") if ranks else ()
    run = subprocess.run([sys.executable, *launcher, EXAMPLES / f"{name}_digits.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert float(re.findall(r": ([\d.]+)%", run.stdout)[-1]) > 90
