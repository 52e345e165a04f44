"""Streaming DiLoCo and gossip, under prepare() and in the table API."""

import copy
import gc
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import adamw, assert_all_equal, assert_close, loss_of, mlp, prepared, sgd, train
from ranks import apart, die, hear, results, tell, wait_for

import paceline

pytestmark = pytest.mark.wrapper

FRAGMENTS = [["2.weight", "2.bias", "4.weight", "4.bias"], ["0.weight", "0.bias"]]


def streamed_by_hand(workers, steps, interval, rate, momentum):
    """The fragments take turns of `interval` steps, and all that is left goes at the end."""
    models = [mlp() for _ in range(workers)]
    optimizers, states = [adamw(model) for model in models], [model.state_dict() for model in models]
    shared = copy.deepcopy(states[0])
    buffers = {name: torch.zeros_like(value) for name, value in shared.items()}
    sent = {}

    def merge():
        for name in list(sent):
            for state, before in zip(states, sent.pop(name), strict=True):
                state[name] += shared[name] - before

    def send(names):
        for name in names:
            sent[name] = [state[name].clone() for state in states]
            change = shared[name] - sum(sent[name]) / workers
            buffers[name] = momentum * buffers[name] + change
            shared[name] -= rate * (change + momentum * buffers[name])

    for step in range(steps):
        for rank in range(workers):
            train(models[rank], optimizers[rank], [rank], [step])
        if (step + 1) % interval == 0:
            merge()
            send(FRAGMENTS[step // interval % 2])
    merge()
    send(shared)
    return shared


@pytest.mark.parametrize("steps", [13, 15])
def test_streaming_diloco_follows_its_formulas(steps):
    def run(rank):
        settings = {"local_steps": 6, "fragments": 2, "outer_lr": 0.7, "outer_momentum": 0.6}
        model, optimizer = prepared(mlp(), adamw, "streaming-diloco", **settings)
        train(model, optimizer, [rank], range(steps))
        model.job.sync()
        assert model.job.samples == 2 * 8 * steps
        return model.state_dict()

    for state in results(run, 2):
        assert_close(state, apart(lambda: streamed_by_hand(2, steps, 3, 0.7, 0.6)))


def test_steps_go_on_while_a_fragment_waits_for_a_late_worker():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "streaming-diloco", local_steps=8, fragments=2)
        if rank == 1:
            hear("seven steps")
        train(model, optimizer, [rank], range(7))
        tell("seven steps")
        model.job.sync()
        return model.state_dict()

    assert_all_equal(results(run, 2))


@pytest.mark.parametrize("compression", ["none", "int4"])
def test_a_resume_between_two_fragments_goes_on_as_the_job_that_saved(compression):
    def run(rank, resumes):
        model, optimizer = prepared(
            mlp(resumes), adamw, "streaming-diloco", compression=compression, shards=1 + resumes
        )
        if resumes:
            assert model.job.resume("job.ckpt")
        else:
            train(model, optimizer, [rank], range(25))
            model.job.save("job.ckpt")
        train(model, optimizer, [rank], range(25, 50))
        model.job.sync()
        return model.state_dict(), model.job.samples

    assert_all_equal([*results(lambda rank: run(rank, 0), 2), *results(lambda rank: run(rank, 1), 2)])


@pytest.mark.parametrize("consistency", ["streaming-diloco", "gossip"])
def test_a_worker_that_replaces_a_dead_one_starts_from_the_jobs_weights(consistency):
    def run(rank):
        address = {"coordinator": hear("address")} if rank == 3 else {}
        model, optimizer = prepared(mlp(rank), adamw, consistency, **address)
        job = model.job
        if rank == 3:
            assert loss_of(model.module, 9, 0) < loss_of(mlp(), 9, 0) - 0.2
            tell("joined")
        else:
            train(model, optimizer, [rank], range(43))
        if rank == 1:
            die()
        if rank == 0:
            wait_for(lambda: train(model, optimizer, [0], [job.steps]) and job.workers == 2)
            tell("address", job.coordinator)
        wait_for(lambda: train(model, optimizer, [rank], [job.steps]) and Path("joined").exists())
        train(model, optimizer, [rank], range(7))
        job.sync()
        assert job.workers == 3
        return model.state_dict()

    assert_all_equal([state for state in results(run, 3, outsiders=1) if state])


@pytest.mark.parametrize("how", ["dropped", "at exit"])
def test_a_worker_that_ends_with_a_fragment_under_way_leaves_in_good_order(how):
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "streaming-diloco")
        train(model, optimizer, [rank], range(30 if rank == 0 else 5))
        if rank == 0:
            model.job.sync()
            return model.job.stats()["workers_lost"], model.job.workers
        if how == "at exit":
            model.job._session.lifetime.leave(at_exit=True)
        del model, optimizer
        gc.collect()
        return None

    assert results(run, 2)[0] == (0, 1)


@pytest.mark.parametrize("workers", [3, 5])
def test_gossip_has_no_shard_and_a_sync_gives_the_mean_of_all_steps(workers):
    """The gradient does not depend on the weights, so the mean is known however the exchanges fall."""

    def run(rank):
        model, optimizer = prepared(mlp(), lambda each: torch.optim.SGD(each.parameters(), 0.01), "gossip")
        command = [sys.executable, "-m", "paceline", "status", model.job.coordinator]
        assert rank != 0 or "shard 0" not in subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for _ in range(10 + 3 * rank):
            optimizer.zero_grad()
            (0 * model(torch.zeros(4, 12)).sum() + (rank + 1) * sum(map(torch.sum, model.parameters()))).backward()
            optimizer.step()
        model.job.sync()
        assert model.job.samples == 4 * sum(10 + 3 * each for each in range(workers))
        return model.state_dict()

    moved = 0.01 * sum((10 + 3 * rank) * (rank + 1) for rank in range(workers)) / workers
    states = results(run, workers)
    assert_all_equal(states)
    assert_close(states[0], {name: value - moved for name, value in mlp().state_dict().items()})


def test_a_checkpoint_of_gossip_has_the_mean_and_each_workers_optimizer():
    def run(rank, resumes):
        model, optimizer = prepared(mlp(resumes), adamw, "gossip")
        if not (resumes and model.job.resume("job.ckpt")):
            train(model, optimizer, [rank], range(9 + rank))
            model.job.save("job.ckpt")
        return model.state_dict(), optimizer.state_dict()["state"], model.job.samples

    assert_close(results(lambda rank: run(rank, 0), 3), results(lambda rank: run(rank, 1), 3), 0)


def test_the_table_api_exchanges_a_fragment_while_a_block_runs():
    def run(rank):
        with paceline.Worker() as worker:
            table = worker.dense("t", {name: np.zeros(5000) for name in "abc"}, fragments=3)
            assert table.fragments == [["c"], ["b"], ["a"]]
            with (
                pytest.raises(paceline.InputError, match=r"fragment 0 has the tensors \['c'\]"),
                table.exchanging(0, {}),
            ):
                pass
            if rank == 1:
                hear("under way")
            with table.exchanging(1, {"b": np.full(5000, rank + 1)}):
                tell("under way")
                wait_for(lambda: table.weights["b"].all())
                with pytest.raises(paceline.InputError, match="under way"):
                    table.push_pull({"a": np.ones(5000)})
            return [float(table.weights[name].mean()) for name in "abc"]

    assert results(run, 2) == [[0, 3, 0]] * 2


def test_the_table_api_gossips():
    def run(rank):
        with paceline.Worker(shards=0) as worker:
            table = worker.dense("t", {"a": np.zeros(100_000)}, consistency="gossip", staleness=0)
            table.push_pull({"a": np.full(100_000, rank)})
            wait_for(lambda: table.push_pull(samples=0) and np.allclose(table.weights["a"], 3, atol=1e-5))
            worker.sync()
            return table.samples

    assert results(run, 3) == [3] * 3


def test_a_nan_under_streaming_costs_its_worker_a_few_steps_and_no_more():
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "streaming-diloco")
        for step in range(30):
            optimizer.zero_grad()
            (loss_of(model, rank, step) * (np.nan if (rank, step) == (1, 4) else 1)).backward()
            optimizer.step()
        assert loss_of(model.module, 9, 0) < loss_of(mlp(), 9, 0)
        model.job.sync()

    results(run, 2)


def test_a_pause_with_a_fragment_under_way_is_no_stall():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "streaming-diloco", wait_seconds=1)
        train(model, optimizer, [rank], range(3))
        time.sleep(3)
        train(model, optimizer, [rank], range(3))
        model.job.sync()
        return model.job.workers

    assert results(run, 2) == [2, 2]


def test_a_cut_waits_for_the_end_of_a_block():
    def run(_):
        with paceline.Worker() as worker:
            table, other = (worker.dense(name, {"a": np.zeros(3)}) for name in ("first", "last"))
            with table.exchanging(0, {"a": np.ones(3)}):
                worker._worker.call_cut()  # As a newcomer does.
                other.push_pull({"a": np.ones(3)})
            other.push_pull({"a": np.ones(3)})
            return table.weights["a"][0], other.weights["a"][0]

    assert results(run, 2) == [(2, 4)] * 2
