"""Habits under the table API that would give a wrong result or a hang, and are refused."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import outcomes, results

import paceline


def assert_all_refused(errors, *phrases):
    for error in errors:
        assert isinstance(error, paceline.InputError), error
        assert all(phrase in str(error) for phrase in phrases), error


def step_an_optimizer(weights):
    parameter = torch.nn.Parameter(weights)
    parameter.grad = torch.ones_like(weights)
    torch.optim.SGD([parameter], 1).step()


@pytest.mark.parametrize("then", ["push_pull", "pull", "save"])
@pytest.mark.parametrize(
    "write",
    [lambda w: w[777].add_(1), step_an_optimizer, lambda w: w.data.mul_(2), lambda w: w.numpy().fill(0)],
    ids=["element", "optimizer", "data", "numpy"],
)
def test_a_write_to_the_weights(write, then):
    with paceline.Worker() as worker:
        table = worker.dense("t", {"w": torch.ones(5000)})
        table.push_pull({"w": table.weights["w"].clone().mul_(2)})
        assert set(table.weights["w"].tolist()) == {3}
        write(table.weights["w"])
        for _ in range(2):
            with pytest.raises(paceline.InputError, match="wrote to the weights of tensor 'w' in table 't'"):
                worker.save("file") if then == "save" else getattr(table, then)()
        assert table.clock == 1


@pytest.mark.parametrize("second", ["dense", "sparse", "all_reduce"])
def test_tables_in_another_order(second):
    def run(rank):
        with paceline.Worker(silence_seconds=2) as worker:
            if second == "all_reduce":
                worker.all_reduce(np.ones(1))
            calls = [worker.sparse("a", 1).clock, worker.dense("b", {"w": np.ones(1)}).push_pull]
            if second != "dense":
                calls[1] = worker.sparse("c", 1).clock if second == "sparse" else lambda: worker.all_reduce(np.ones(1))
            for call in calls[:: 1 - 2 * rank]:
                call()

    assert_all_refused(outcomes(run, 2), "workers 0, 1 wait for each other", "in the same order")


def test_a_slow_worker_and_an_order_that_all_share_are_no_deadlock():
    def run(rank):
        with paceline.Worker(silence_seconds=2) as worker:
            tables = [worker.sparse(name, 1) for name in "ab"]
            time.sleep(8 * (rank == 2))
            for table in tables[::-1]:
                table.inc(0, 0, 1)
                table.clock()
            return [table.rows()[1].tolist() for table in tables]

    assert results(run, 3) == [[[[3]], [[3]]]] * 3


@pytest.mark.parametrize("consistency", ["ssp", "asp"])
def test_rows_that_would_lack_updates(consistency):
    def run(_):
        with paceline.Worker() as worker:
            table = worker.sparse("t", 1, consistency=consistency)
            for _ in range(2):
                table.inc(0, 0, 1)
                with pytest.raises(paceline.InputError, match=r"call clock\(\) first"):
                    table.rows()
                table.clock()
                with pytest.raises(paceline.InputError, match=r"call sync\(\) first"):
                    table.rows()
                worker.sync()
                rows = table.rows()[1].tolist()
                worker.sync()
            return rows

    assert results(run, 2) == [[[4]]] * 2


@pytest.mark.parametrize(
    "calls",
    [
        ("save('a')", "sync()"),
        ("sync()", "save('a')"),
        ("save('a')", "save('b')"),
        ("resume('a')", "sync()"),
        ("save('a')", "resume('a')"),
    ],
)
def test_workers_that_meet_in_different_calls(calls):
    def run(rank):
        with paceline.Worker() as worker:
            worker.dense("t", {"w": np.ones(1)})
            with pytest.raises(paceline.InputError) as refusal:
                eval(f"worker.{calls[rank]}")
            worker.sync()
            return str(refusal.value).split(";")[0]

    assert results(run, 2) == [f"worker 0 called {calls[0]} while worker 1 called {calls[1]}"] * 2
    assert not list(Path().glob("[ab]"))


def test_a_table_that_is_declared_after_resume():
    with paceline.Worker() as worker:
        worker.dense("first", {"w": np.ones(1)})
        worker.sparse("second", 1)
        worker.all_reduce(np.ones(1))
        worker.save("file")
    with paceline.Worker() as worker:
        worker.dense("first", {"w": np.ones(1)})
        assert worker.resume("file")
        worker.all_reduce(np.ones(1))
        worker.sparse("new", 1)
        with pytest.raises(paceline.InputError, match="table 'second' is in the checkpoint"):
            worker.sparse("second", 1)
