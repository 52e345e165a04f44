"""Subscribers, as processes beside a job."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import die, hear, outcomes, results, servers, tell, wait_for
from torch import nn

import paceline
import paceline.torch

KEYS = np.arange(300)
SHAPES = {"a": (400, 500), "b": (3,), "c": (100_000,)}


def push_until(name, worker, consistency):
    """Each push of rank r adds 4096 ** r to every number of the dense table, until the file `name` exists."""
    rows = worker.sparse("rows", 700, consistency=consistency, dtype=np.int32)
    dense = worker.dense(
        "dense",
        {key: np.zeros(shape, np.float32) for key, shape in SHAPES.items()},
        paceline.Add(),
        consistency,
        look_ahead=0,
    )
    while not Path(name).exists() and dense.clock < 4000:
        rows.inc_rows(KEYS, np.ones((len(KEYS), 700), np.int32))
        rows.clock()
        dense.push_pull({key: np.full(shape, 4096**worker.rank, np.float32) for key, shape in SHAPES.items()})
    worker.sync()


@pytest.mark.parametrize("consistency", ["bsp", "asp"])
def test_it_never_sees_a_torn_row_or_two_versions_and_learns_of_the_end(consistency):
    def run(rank):
        if rank < 2:
            with paceline.Worker() as worker:
                tell("address", worker.coordinator) if rank == 0 else None
                push_until("enough", worker, consistency)
                return hear("checked")
        seen = set()
        with (
            paceline.Subscriber(hear("address"), "rows") as rows,
            paceline.Subscriber(hear("address"), "dense") as dense,
        ):
            assert (rows.width, dense.shapes) == (700, SHAPES)
            while len(seen) < 30:
                values = rows.read_rows(KEYS)
                assert (values == values[:, :1]).all()
                assert (values == 2 * rows.version).all() if consistency == "bsp" else values.min() >= 2 * rows.version
                weights = dense.pull()
                total = dense.clocks[0] + 4096 * dense.clocks[1]
                assert all((each == total).all() and not each.flags.writeable for each in weights.values())
                seen.add(total)
            tell("enough")
            wait_for(lambda: dense.pull() is dense.pull())
            tell("checked")
            with pytest.raises(paceline.Error, match="has ended"):
                wait_for(lambda: dense.pull() is None)
        with pytest.raises(paceline.InputError, match="is closed"):
            rows.read_rows([1])
        return None

    results(run, 2, outsiders=1)


def test_it_follows_the_death_of_the_coordinator_and_a_shard_and_a_frozen_one_holds_nobody():
    def run(rank):
        if rank == 3:
            with paceline.Subscriber(hear("address"), "rows") as rows:
                assert rows.read_rows([1, 2, 3, 4]).tolist() == [[3]] * 4
                tell("reader", str(os.getpid()))
                hear("trained")
                values = rows.read_rows(torch.arange(50))
                tell("read")
                return values.unique().tolist(), rows.version
        with paceline.Worker(shards=3) as worker:
            table = worker.sparse("rows", 1)
            table.inc_rows(np.arange(50), np.ones((50, 1)))
            table.clock()
            if rank == 0:
                tell("address", worker.coordinator)
                hear("reader")
                die()
            reader = int(hear("reader"))
            os.kill(reader, signal.SIGSTOP)
            for _ in range(100):
                table.inc_rows(np.arange(50), np.ones((50, 1)))
                table.clock()
            worker.sync()
            os.kill(reader, signal.SIGCONT)
            tell("trained") if rank == 1 else None
            return hear("read")

    assert outcomes(run, 3, outsiders=1) == [None, "", "", ([203], 101)]


def test_it_waits_for_a_job_to_start_and_names_what_is_wrong():
    with servers("--workers", 1) as (_, address):

        def train():
            time.sleep(0.3)
            with paceline.Worker(coordinator=address, rank=0) as worker:
                table = worker.sparse("rows", 2, initial=paceline.Normal())
                first.append(table.read_rows([[5, -1]]))
                table.clock()
                done.wait()

        first, done = [], threading.Event()
        trainer = threading.Thread(target=train)
        trainer.start()
        try:
            with paceline.Subscriber(address, "rows") as rows:
                assert np.array_equal(rows.read_rows([[5, -1]]), wait_for(lambda: first)[0])
                assert rows.read_rows([]).shape == (0, 2)
                for call, cause in (
                    (rows.pull, "is sparse"),
                    (lambda: rows.read_rows([0.5]), "whole numbers"),
                    (lambda: rows.read_rows(np.arange(2**20 + 1)), "the limit is 1048576"),
                    (lambda: paceline.Subscriber(address, "row"), r'no table .row.; it has \["rows"\]'),
                    (lambda: paceline.Subscriber(address, "rows", job="other"), "another job"),
                    (lambda: paceline.Subscriber(address, "rows", rank=1), "no option 'rank'"),
                ):
                    with pytest.raises(paceline.InputError, match=cause):
                        call()
                assert rows.read_rows([1]).shape == (1, 2)
        finally:
            done.set()
            trainer.join()


def test_it_does_not_take_a_later_job_at_the_same_address_for_its_own():
    def run_job(address):
        worker = paceline.Worker(coordinator=address, rank=0)
        return worker, worker.sparse("rows", 1)

    with servers("--workers", 1) as (server, address):
        worker, _ = run_job(address)
        rows = paceline.Subscriber(address, "rows")
        worker.close()
        server.wait()
    with (
        servers("--workers", 1, "--address", address),
        run_job(address)[0],
        pytest.raises(paceline.Error, match="has ended"),
    ):
        rows.read_rows([1])


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = paceline.torch.Embedding(None, 12, rule=paceline.AdaGrad(0.1))
        self.mix = nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
        self.head = nn.Linear(3, 1)

    def forward(self, ids):
        return self.head(self.mix(self.items(ids).view(-1, 3, 2, 2)).flatten(1))


@pytest.mark.parametrize("consistency", ["ssp", "bsp"])
def test_a_model_answers_as_the_trained_one_does_or_is_refused(consistency):
    ids = torch.arange(20) * 10**12

    def run(rank):
        torch.manual_seed(rank)
        model = Ranker()
        if rank == 1:
            address = hear("address")
            try:
                with paceline.Subscriber(address, "items") as items:
                    rows = items.read_rows(ids)
                if consistency == "bsp":
                    with pytest.raises(paceline.InputError, match=r"only averages.*train with ssp or asp"):
                        paceline.torch.Subscriber(address, model)
                    return [rows]
                for other, cause in (
                    (nn.Sequential(nn.BatchNorm1d(2)), "buffer '0.running_mean'"),
                    (nn.Linear(1, 1), "lacks"),
                ):
                    with pytest.raises(paceline.InputError, match=cause):
                        paceline.torch.Subscriber(address, other)
                model.mix.to(memory_format=torch.contiguous_format)
                with paceline.torch.Subscriber(address, model) as job, torch.no_grad():
                    assert (job.pull(), job.version) == (False, 5)
                    with pytest.raises(paceline.InputError, match="load a checkpoint"):
                        model.state_dict()
                    with pytest.raises(RuntimeError, match="close its subscriber"):
                        model.load_state_dict({"items.ids": ids}, strict=False)
                    with pytest.raises(paceline.InputError, match="already has a subscriber"):
                        paceline.torch.Subscriber(address, model)
                    return [rows, model(ids)]
            finally:
                tell("done")
        prepared, optimizer = paceline.torch.prepare(model, torch.optim.SGD(model.parameters(), 0.1), consistency)
        for _ in range(5):
            optimizer.zero_grad()
            prepared(ids[:10]).square().mean().backward()
            optimizer.step()
        tell("address", prepared.job.coordinator)
        hear("done")
        with torch.no_grad():
            return [model.items(ids), prepared(ids)]

    trained, served = results(run, 1, outsiders=1)
    torch.testing.assert_close(served, trained[: len(served)])
