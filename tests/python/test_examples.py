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


def test_the_dlrm_learns_while_a_second_process_answers_queries_and_goes_on_from_its_checkpoint():
    script = EXAMPLES / "dlrm_clicks.py"

    def train(steps):
        command = [sys.executable, *TORCHRUN, "--nproc-per-node=2", script, "train", str(steps)]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return [(int(step), float(auc)) for step, auc in re.findall(r"step (\d+): .* ([\d.]+)", run.stdout)]

    with subprocess.Popen([sys.executable, script, "serve"], stdout=subprocess.PIPE, text=True) as server:
        try:
            ((_, trained),) = train(250)
            answers = [float(auc) for auc in re.findall(r"AUC of ([\d.]+)", server.communicate(timeout=60)[0])]
        finally:
            server.kill()
    assert server.returncode == 0
    assert min(trained, answers[-1]) > 0.65
    ((step, resumed),) = train(251)
    assert step == 251
    assert resumed == pytest.approx(trained, abs=0.01)
