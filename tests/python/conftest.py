import os
import subprocess
import sys

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the wrapper's tests keep tensors")


def pytest_configure(config):
    if config.getoption("device") == "cuda":
        # In another process, since ranks are forked and CUDA does not survive that.
        check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        if subprocess.run([sys.executable, "-c", check]).returncode != 0:
            raise pytest.UsageError("--device cuda needs a GPU that PyTorch can use")


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """It is the default device of each forked rank."""
    is_wrappers = request.node.get_closest_marker("wrapper") is not None
    monkeypatch.setenv("TEST_DEVICE", request.config.getoption("device") if is_wrappers else "cpu")
    if not is_wrappers:
        return
    tests, backward = os.getpid(), torch.autograd.backward

    def only_in_a_rank(*args, **kwargs):
        assert os.getpid() != tests, "beside a GPU, no rank could be forked after this; use ranks.apart()"
        return backward(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "backward", only_in_a_rank)


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """The tests may themselves run under a launcher, with the user's secret, or beside a GPU."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI", "PACELINE_", "MASTER_")) or name.endswith(("RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PACELINE_SECRET", "the-secret-of-the-tests")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
