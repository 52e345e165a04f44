"""Scripts that change their weights or optimizer after prepare(), with several workers."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from networks import adamw, alone, assert_all_equal, assert_close, loss_of, mlp, prepared, sgd, train
from ranks import hear, results, tell

import paceline.torch

pytestmark = pytest.mark.wrapper

STALE_MODES = ["ssp", "asp", "local-sgd", "diloco", "streaming-diloco", "gossip"]


def still(model):
    return torch.optim.Adam(model.parameters(), 0)


@pytest.mark.parametrize("consistency", STALE_MODES)
@pytest.mark.parametrize("editors", [(0, 1, 2), (1,)])
def test_an_edit_counts_once_and_whole_though_the_ranks_reach_it_apart(consistency, editors):
    def edit(layers):
        layers[0].weight.data.mul_(0.5)
        layers[4].bias.data[2] = 7

    def run(rank):
        model, optimizer = prepared(mlp(), still, consistency)
        for step in range(25):
            time.sleep(0.02 * (rank == 2 and step < 6))
            if step == 6 and rank in editors:
                edit(model.module)
            train(model, optimizer, [rank], [step])
        model.job.sync()
        return model.state_dict()

    edit(expected := mlp())
    assert_all_equal([expected.state_dict(), *results(run, 3)])


@pytest.mark.parametrize("consistency", ["ssp", "asp"])
def test_an_edit_in_every_step_counts_once_for_all_ranks_whatever_the_optimizer(consistency):
    def run(rank):
        model, optimizer = prepared(mlp(), still, consistency)
        for step in range(40):
            model.module[0].bias.data.add_(0.01)
            train(model, optimizer, [rank], [step])
        model.job.sync()
        return model.module[0].bias - mlp()[0].bias

    assert_close(results(run, 4)[0].detach(), torch.full([97], 0.4), 1e-5)


@pytest.mark.parametrize("consistency", ["bsp", "ssp", "local-sgd"])
@pytest.mark.parametrize("swappers", [(0,), (0, 1)])
def test_weights_that_are_swapped_in_to_be_evaluated_stay_the_ranks_own(consistency, swappers):
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, consistency)
        train(model, optimizer, [rank], range(3))
        own = copy.deepcopy(model.state_dict())
        if rank in swappers:
            model.module.load_state_dict(mlp(5).state_dict())
        with torch.inference_mode():
            model.job.average(1)
            model.job.report(1)
        assert torch.equal(model.module[0].weight, mlp(5)[0].weight) == (rank in swappers)
        if rank in swappers:
            model.module.load_state_dict(own)
        train(model, optimizer, [rank], range(3, 6))
        model.job.sync()
        return model.state_dict()

    assert_close(results(run, 2)[1], alone([0, 1], range(6)), 1e-5 if consistency == "bsp" else 0.05)


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
def test_weights_that_only_rank_0_loads_reach_the_others_unasked(consistency):
    def run(rank):
        model, optimizer = prepared(mlp(), still, consistency)
        train(model, optimizer, [rank], range(2))
        if rank == 0:
            model.module.load_state_dict(mlp(5).state_dict())
        return train(model, optimizer, [rank], range(12))

    assert_all_equal([mlp(5).state_dict(), *results(run, 2)])


def new_optimizer(model, rank):
    train(model, sgd(model), [rank], range(2))
    train(model, adamw(model), [rank], range(2, 60))


def two_optimizers(model, rank):
    optimizers = adamw(model.module[:2]), sgd(model.module[2:])
    for step in range(60):
        model.zero_grad()
        loss_of(model, rank, step).backward()
        for optimizer in optimizers:
            optimizer.step()


def by_hand(model, rank):
    for step in range(60):
        model.zero_grad()
        loss_of(model, rank, step).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.2)


@pytest.mark.parametrize("script", [new_optimizer, two_optimizers, by_hand])
def test_when_stale_any_way_of_updating_trains_the_jobs_weights(script):
    def run(rank):
        model, _ = paceline.torch.prepare(mlp(), consistency="ssp")
        script(model, rank)
        assert model.job.samples > 8 * 110
        model.job.sync()
        assert model.job.steps == 60
        assert sum(loss_of(model.module, 9, step) for step in range(20)) / 20 < 0.8
        return model.state_dict()

    assert_all_equal(results(run, 2))


class Counters(torch.nn.Module):
    """Under SGD at a rate of 1, each step of a rank adds 1 to that rank's number."""

    def __init__(self):
        super().__init__()
        self.numbers = torch.nn.Parameter(torch.full([2], 100.0))

    def forward(self, rank):
        return -self.numbers[rank]


def counted(script, consistency, optimizer=lambda model: torch.optim.SGD(model.parameters(), 1)):
    """The job's numbers after `script(model, rank, steps)` on two ranks. A push counts half."""

    def run(rank):
        def steps(count):
            for _ in range(count):
                own.zero_grad()
                model(rank).backward()
                own.step()

        model, own = prepared(Counters(), optimizer, consistency)
        model = script(model, rank, steps) or model
        model.job.sync()
        return model.numbers.tolist()

    return pytest.approx(results(run, 2)[1], abs=1e-3)


def test_a_small_edit_keeps_the_steps_that_the_edited_copy_had_not_seen():
    def script(model, _, steps):
        for _ in range(3):
            steps(9)
            model.numbers.data.add_(0.25)

    assert counted(script, "local-sgd") == [114.25] * 2


@pytest.mark.parametrize("consistency", ["local-sgd", "asp"])
def test_weights_that_are_swapped_in_to_be_saved_cost_no_steps(consistency):
    def script(model, rank, steps):
        steps(9)
        own = model.numbers.detach().clone()
        model.numbers.data.fill_(103)
        model.job.save("average")
        model.numbers.data.copy_(own)
        steps(1)

    assert counted(script, consistency) == [105] * 2
    assert torch.load("average", "cpu")["parameters"]["numbers"].tolist() == [103] * 2


def test_an_edit_at_the_end_of_unequal_epochs_counts_once():
    def script(model, rank, steps):
        steps(5 + 5 * rank)
        model.numbers.data.mul_(0.5)
        steps(10 - 5 * rank)

    assert counted(script, "ssp", still) == [50] * 2


def test_preparing_again_starts_from_all_workers_steps():
    def script(model, rank, steps):
        if rank == 1:
            hear("done")
        steps(10)
        tell("done") if rank == 0 else None
        return prepared(model.module, sgd, "asp")[0]

    assert counted(script, "asp") == [105] * 2


class WithMasterWeights(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.clone())
            parameter.copy_(master.sub_(parameter.grad))


def test_weights_that_an_optimizer_keeps_follow_the_jobs():
    assert counted(lambda *given: given[2](20), "ssp", lambda model: WithMasterWeights(model.parameters())) == [110] * 2


def in_turn(rank, steps, order):
    for turn in order:
        steps(4 if turn == rank else 0)
        dist.barrier()


@pytest.mark.parametrize(
    ("consistency", "order", "expected"),
    [
        ("asp", [1, 0], [103, 103]),
        ("asp", [0, 1], [103, 101]),  # The file lacks rank 1's first steps.
        ("local-sgd", [1, 0], [100 + 6 * 6 / 11, 100 + 4 * 5 / 11 + 2]),  # A round of 6 and 5 samples, and one alone.
    ],
)
def test_all_may_load_what_rank_0_has_just_saved(consistency, order, expected):
    def script(model, rank, steps):
        in_turn(rank, steps, order)
        if rank == 0:
            torch.save(model.state_dict(), "file")
        dist.barrier()
        model.module.load_state_dict(torch.load("file"))
        steps(2)

    assert counted(script, consistency) == expected


def test_weights_that_each_rank_rolls_back_to_are_stored_as_they_were():
    def script(model, _, steps):
        steps(12)
        best = copy.deepcopy(model.state_dict())
        steps(7)
        model.load_state_dict(best)

    assert counted(script, "local-sgd") == [107, 105]  # Rank 0's: the mean of ten steps, and two of its own.


@pytest.mark.parametrize("consistency", ["asp", "local-sgd"])
@pytest.mark.parametrize("call", ["average", "save"])
def test_a_backup_from_before_a_sync_may_be_swapped_back(consistency, call):
    def script(model, rank, steps):
        for _ in range(4):
            in_turn(rank, steps, [0, 1])
            backup = model.numbers.detach().clone()
            model.job.average(1)
            model.numbers.data.fill_(99)
            model.job.average(1) if call == "average" else model.job.save("file")
            model.numbers.data.copy_(backup)
        steps(2)

    assert counted(script, consistency) == [109] * 2


def test_an_edit_does_not_wait_for_a_rank_whose_shorter_epoch_has_ended_and_counts_once():
    def script(model, rank, steps):
        steps(2)
        if rank == 1:
            model.numbers.data.add_(0.25)
            steps(2)
        dist.barrier()
        if rank == 0:
            model.numbers.data.add_(0.25)
            steps(2)

    assert counted(script, "asp") == [102.25, 102.25]


def test_an_edit_that_only_reorders_numbers_is_no_backup():
    def script(model, rank, steps):
        steps(2 + 2 * rank)
        model.job.sync()
        model.job.sync()
        model.numbers.data.copy_(model.numbers.data.flip(0))

    assert counted(script, "asp") == [102, 101]


def test_updates_by_hand_are_steps_though_they_keep_the_weights_sum():
    def script(model, rank, _):
        for _ in range(10):
            model(rank).backward()
            model.numbers.data += torch.tensor([1, -1]) * (1 + 2 * rank)
        model.job.sync()
        assert model.job.steps == 10

    assert counted(script, "asp") == [120, 80]
