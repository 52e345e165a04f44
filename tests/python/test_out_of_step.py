"""Ranks that do not make the same steps or calls. Each script ends, or is refused by name."""

import math
import time

import pytest
import torch
import torch.distributed as dist
from networks import assert_all_equal, device_type, loss_of, mlp, prepared, sgd, train
from ranks import outcomes, results, wait_for
from torch.distributed.algorithms.join import Join

import paceline

pytestmark = pytest.mark.wrapper


def assert_refused(errors, words):
    """A rank in a collective of gloo's learns only that its peer has gone."""
    assert all(isinstance(error, RuntimeError) for error in errors), errors
    assert any(isinstance(error, paceline.InputError) and words in str(error) for error in errors), errors


def test_steps_that_one_ranks_scaler_skips_end_its_clocks():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "ssp", staleness=1)
        scaler = torch.amp.GradScaler(device_type(), 4)
        for step in range(12):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, rank, step) * (math.inf if rank == 1 and step % 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            wait_for(
                dist.all_reduce(torch.ones(1), async_op=True).is_completed
            )  # As under NCCL, no thread waits in it.
        return model.job.steps

    assert results(run, 2) == [12, 6]


@pytest.mark.parametrize("consistency", ["ssp", "local-sgd", "streaming-diloco"])
def test_when_stale_a_rank_may_skip_batches_between_the_scripts_collectives(consistency):
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, consistency, staleness=1, local_steps=3 if consistency != "ssp" else 1)
        for step in range(12):
            if rank == 0 or step not in (3, 4, 5, 7):
                train(model, optimizer, [rank], [step])
            dist.all_reduce(torch.ones(1))
        model.job.sync()
        return model.state_dict(), model.job.samples

    first, second = results(run, 2)
    assert_all_equal([(first[0], 160), second])


@pytest.mark.parametrize("is_after_a_pass", [False, True])
def test_when_stale_one_ranks_edit_between_the_scripts_collectives_reaches_the_job(is_after_a_pass):
    def run(rank):
        model, optimizer = prepared(mlp(), lambda model: torch.optim.SGD(model.parameters(), 0), "ssp")
        for step in range(4):
            if (rank, step) == (0, 2):
                dist.recv(torch.ones(1, device="cpu"), 1)  # So that rank 1 is past its step.
                model.module[4].bias.data.fill_(3)
            train(model, optimizer, [rank], [step])
            if (rank, step) == (1, 2):
                dist.send(torch.ones(1, device="cpu"), 0)
            if is_after_a_pass:
                loss_of(model, rank, step)
            dist.barrier()
        return model.module[4].bias.tolist()

    assert results(run, 2) == [[3] * 5] * 2


def test_under_bsp_a_rank_that_skips_a_batch_before_a_collective_is_named():
    def run(rank):
        model, optimizer = prepared(mlp())
        for step in range(4):
            if (rank, step) != (1, 2):
                train(model, optimizer, [rank], [step])
            dist.all_reduce(torch.ones(1))

    assert_refused(outcomes(run, 2), "rank 1 waits in a collective of the script's")


def test_under_bsp_a_rank_that_skips_only_its_step_gets_the_leaders_state(caplog):
    def run(rank):
        model, optimizer = prepared(mlp())
        for step in range(6):
            optimizer.zero_grad()
            loss_of(model, rank, step).backward()
            if (rank, step) != (1, 2):
                optimizer.step()
            dist.all_reduce(torch.ones(1))
        assert ("had not taken the leader's steps" in caplog.text) == (rank == 1)
        return model.state_dict()

    assert_all_equal(results(run, 2))


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
def test_a_call_that_only_rank_0_makes_before_a_barrier_is_named(consistency):
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, consistency)
        train(model, optimizer, [rank], range(2))
        if rank == 0:
            model.job.save("file")
        dist.barrier()

    assert_refused(outcomes(run, 2), "only some workers called job.save()")


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
def test_a_call_that_only_rank_0_makes_while_the_others_train_on_is_named(consistency):
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, consistency)
        for _ in range(2):
            train(model, optimizer, [rank], range(5))
            if rank == 0:
                model.job.save("file")
        model.job.close()

    assert "only some workers called job.save()" in str(outcomes(run, 2)[0])


def test_a_buffer_that_changes_on_some_ranks_between_two_passes_and_a_collective():
    def run(rank):
        module = mlp()
        module.register_buffer("highest", torch.zeros(()))
        model, optimizer = prepared(module)
        for step in range(3):
            optimizer.zero_grad()
            first = loss_of(model, rank, step)
            module.highest += rank
            second = loss_of(model, rank, step)
            assert module.highest == 0
            dist.barrier()
            (first + second).backward()
            optimizer.step()
        return model.state_dict()

    assert_all_equal(results(run, 2))


def test_a_buffer_that_rank_0_alone_writes_late_is_shared_from_the_next_step_on(caplog):
    def run(rank):
        module = mlp()
        module.register_buffer("best", torch.zeros(()))
        model, optimizer = prepared(module)
        seen = []
        for step in range(8):
            if rank == 0 and step >= 5:
                module.best.fill_(step)
            optimizer.zero_grad()
            loss = loss_of(model, rank, step)
            seen.append(module.best.item())
            dist.barrier()
            loss.backward()
            optimizer.step()
        return seen[5:], "a buffer has changed" in caplog.text

    assert results(run, 2) == [([5, 6, 7], True), ([0, 6, 7], False)]


def two_models(rank, consistency, joins):
    pairs = [prepared(mlp(seed), sgd, consistency, staleness=1) for seed in (0, 1)]
    with Join([model for model, _ in pairs], enable=joins):
        for step in range(3 + 4 * rank):
            for model, optimizer in pairs:
                train(model, optimizer, [rank], [step])
    for model, _ in pairs:
        model.job.sync()
    return [(model.state_dict(), model.job.samples) for model, _ in pairs]


@pytest.mark.parametrize(
    ("consistency", "joins"),
    [("bsp", True), ("ssp", True), ("local-sgd", True), ("ssp", False), ("streaming-diloco", True), ("gossip", True)],
)
def test_two_models_may_have_unequal_steps(consistency, joins):
    first, second = results(lambda rank: two_models(rank, consistency, joins), 2)
    assert_all_equal([first, second])
    assert [samples for _, samples in first] == [80, 80]


def test_under_bsp_two_models_with_unequal_steps_and_no_join_are_named_on_all_ranks():
    for error in outcomes(lambda rank: two_models(rank, "bsp", False), 2):
        assert isinstance(error, paceline.InputError) and "waits for another model" in str(error)


def test_a_rank_that_is_only_slow_before_a_collective_is_waited_for():
    def run(rank):
        model, optimizer = prepared(mlp())
        pair = dist.new_group([1, 2])
        train(model, optimizer, [rank], [0])
        if rank == 2:
            time.sleep(8)
        if rank > 0:
            dist.all_reduce(torch.ones(1), group=pair)
        return train(model, optimizer, [rank], [1])

    assert_all_equal(results(run, 3))


def test_ranks_may_close_their_job_on_either_side_of_a_barrier():
    def run(rank):
        model, optimizer = prepared(mlp())
        state = train(model, optimizer, [rank], [0])
        for call in (model.job.close, dist.barrier)[:: 1 - 2 * rank]:
            call()
        return state

    assert_all_equal(results(run, 2))
