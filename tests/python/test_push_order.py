"""Under bsp, gradients leave in the order that the leader's backward pass was seen to finish them."""

import time

import pytest
import torch
from networks import assert_all_equal, assert_close, drawn_on_cpu, prepared, sgd, train
from ranks import die, hear, results, tell, wait_for
from torch import nn

pytestmark = pytest.mark.wrapper
WIDTH = 800  # A layer has more chunks than a window over TCP.


@drawn_on_cpu
class Branches(nn.Module):
    """Its branches run in the order of `turns`, and so finish their gradients in the opposite one."""

    def __init__(self, turns):
        super().__init__()
        torch.manual_seed(0)
        self.turns, self.between = turns, None
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(12, WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, 5))
            for _ in range(2)
        )

    def forward(self, inputs):
        first, second = (self.branches[turn](inputs) for turn in self.turns)
        if self.between:
            first.register_hook(self.between)
        return first + second


def test_a_mean_comes_back_during_the_pass_though_its_layer_was_declared_first():
    def run(rank):
        model, optimizer = prepared(Branches([1, 0]))
        shared = model.job._steps.member.shared
        mean = shared.incoming[shared.places["branches.0.1.weight"]]
        for step in range(0, 4, 2):
            model.module.between = None
            train(model, optimizer, [rank], [step])
            before = mean.clone()

            def await_mean(_, before=before):
                wait_for(lambda: not torch.equal(mean, before))

            model.module.between = await_mean
            train(model, optimizer, [rank], [step + 1])
            model.job.sync()
        return model.state_dict()

    assert_all_equal(results(run, 2))


def test_ranks_whose_passes_differ_in_order_get_the_bits_of_the_declared_one():
    def trained(turns_of):
        def run(rank):
            model, optimizer = prepared(Branches(None), transport="tcp", wait_seconds=20)
            for step in range(5):
                model.module.turns = turns_of(rank, step)
                train(model, optimizer, [rank], [step])
            return model.state_dict()

        return results(run, 2)

    mixed = trained(lambda rank, step: [1, 0] if (rank + step // 2) % 2 == 0 else [0, 1])
    assert_close(mixed, trained(lambda *_: [0, 1]), 0)


def test_a_newcomer_and_the_survivors_of_the_leader_agree_on_the_order():
    def run(rank):
        options = {"coordinator": hear("address")} if rank == 2 else {}
        model, optimizer = prepared(Branches([1, 0]), sgd, transport="tcp", wait_seconds=20, **options)
        job, together = model.job, 0
        while together < 6:
            if (rank, job.steps) == (0, 2):
                tell("address", job.coordinator)
            if (rank, together) == (0, 3):
                die()
            time.sleep(0.05 if together == 0 else 0)
            train(model, optimizer, [rank], [job.steps])
            together += together > 0 or job.workers == 3
        return model.state_dict()

    assert_all_equal(results(run, 2, outsiders=1)[1:])
