"""PyTorch ranks that sum on their host first, between network namespaces. `make test-cluster` runs this, as root."""

import os
import sys

import pytest
from pytorch import PYTHON
from rig import SOURCE, ProcessTest

sys.path.append(str(SOURCE / "bench"))
from hosts import switched_hosts
from study_hosts import measure

# A step's gradient is one number for each rank, in a place of its own, so the weights tell whose have counted.
DYING_SCRIPT = """if True:
    import os, sys, torch, paceline.torch
    network = torch.nn.Linear(6, 50_000, bias=False)
    torch.nn.init.zeros_(network.weight)
    model, optimizer = paceline.torch.prepare(network, torch.optim.SGD(network.parameters(), 1))
    rank = model.job.rank
    for step in range(8):
        optimizer.zero_grad()
        loss = model(torch.eye(6)[rank]).sum()
        if (rank, step) == (int(sys.argv[1]), 3):
            os.kill(os.getpid(), 9)
        loss.backward()
        optimizer.step()
    for bound in (network.weight.amin(0), network.weight.amax(0)):
        print(*(round(value * -30, 3) for value in bound.tolist()))
"""


class TestHostReduce(ProcessTest):
    @pytest.fixture(autouse=True)
    def network(self, isolation):
        self.hosts = self.cleanups.enter_context(switched_hosts(2, 1000))

    @pytest.mark.parametrize("variant", ["prepare", "backend"])
    def test_a_third_of_the_bytes_cross_with_the_same_bits_in_every_run(self, variant):
        flat, first, second = (measure(self.hosts, name, PYTHON) for name in (f"{variant}-flat", variant, variant))
        assert flat.copies > 3 * first.copies > 3
        assert first.digest == second.digest

    @pytest.mark.parametrize("victim", [0, 4])
    def test_no_survivors_gradient_is_lost_with_a_rank(self, victim):
        launch = {"MASTER_ADDR": self.hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "6"}
        ranks = [
            self.start(
                *self.hosts[rank // 3].command(PYTHON, "-c", DYING_SCRIPT, victim),
                env=os.environ | launch | {"RANK": str(rank)},
            )
            for rank in range(6)
        ]
        self.finish(ranks.pop(victim), -9)
        line = " ".join("15.0" if rank == victim else "45.0" for rank in range(6)) + "\n"  # 3/6, and 5/5 more.
        assert [self.finish(rank)[0] for rank in ranks] == [2 * line] * 5
