import os

import pytest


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
