"""A PyTorch job on real verbs. `make test-rdma-slow` runs this in the guest, where an import takes minutes."""

import os

from pytorch import BACKEND_SCRIPT, SCRIPT, assert_trained_alike
from rig import ProcessTest


class TestOverRdma(ProcessTest):
    def test_it_trains_and_outlives_a_rank(self):
        step = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "3", "PACELINE_TRANSPORT": "rdma", "OMP_NUM_THREADS": "1"}
        ranks = [self.start(*SCRIPT, "bsp", 1, env=os.environ | step | {"SLURM_PROCID": str(n)}) for n in range(3)]
        (first, log), _, (last, _) = (rank.communicate() for rank in ranks)
        assert [rank.returncode for rank in ranks] == [0, -9, 0], log
        assert "worker 0 reaches shard 0, shard 1, shard 2 over rdma" in log
        assert_trained_alike(first + last, [0, 2])

    def test_ddp_trains_on_the_backend(self):
        variables = os.environ | {"PACELINE_TRANSPORT": "rdma", "OMP_NUM_THREADS": "1"}
        ranks = [self.start(*BACKEND_SCRIPT, self.scratch / "store", rank, 2, env=variables) for rank in range(2)]
        (first, log), (second, other_log) = (rank.communicate() for rank in ranks)
        assert [rank.returncode for rank in ranks] == [0, 0], log + other_log
        assert "rank 0 reaches rank 1 over rdma" in log
        assert_trained_alike(first + second, [0, 1])
