"""Any rank may die, and nothing that was acknowledged is lost."""

import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import adamw, assert_all_equal, mlp, prepared, train
from ranks import die, hear, outcomes, results, tell, wait_for_backups

import paceline
import paceline.torch

ONES = {"w": np.ones(300_000, np.float32)}


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize(("mode", "victim"), [("bsp", 0), ("bsp", 2), ("ssp", 1), ("asp", 0)])
def test_tables_count_every_push_once(mode, victim, transport):
    def run(rank):
        with paceline.Worker(transport=transport) as worker:
            scale = None if mode == "bsp" else 1.0
            dense = worker.dense("t", {"w": 0 * ONES["w"]}, paceline.Add(), mode, push_scale=scale)
            rows, keys = worker.sparse("rows", 4, paceline.Add(), mode), np.arange(500)
            for step in range(40):
                if (rank, step) == (victim, 25):
                    die()
                dense.push(ONES)
                rows.inc_rows(keys, np.ones((500, 4), np.float32))
                rows.clock()
            worker.sync()
            return set(dense.weights["w"].tolist()), set(rows.read_rows(keys).ravel().tolist())

    assert results(run, 3) == [None if rank == victim else ({105}, {105}) for rank in range(3)]


@pytest.mark.parametrize(("mode", "rounds"), [("bsp", 30), ("allreduce", 29)])
def test_the_rules_state_outlives_a_rank(mode, rounds):
    def run(rank):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": 0 * ONES["w"]}, paceline.AdaGrad(lr=1.0), mode)
            for step in range(30):
                if (rank, step) == (0, 20):
                    time.sleep(0.2)
                    die()
                table.push_pull(ONES)
            return table.weights["w"].copy()

    for weights in results(run, 3)[1:]:
        assert np.allclose(weights, -sum(k**-0.5 for k in range(1, rounds + 1)), rtol=1e-5)


def test_a_frozen_rank_that_wakes_writes_to_nobodys_weights():
    def run(rank):
        with paceline.Worker(transport="shm", silence_seconds=1) as worker:
            table = worker.dense("t", {"w": np.zeros(1 << 24, np.float32)}, paceline.Add(), "asp", push_scale=1.0)
            if rank == 2:
                tell("victim", str(os.getpid()))
                hear("checked")
                return None
            victim = int(hear("victim"))
            table.gradients["w"][:] = 1
            for step in range(6):
                if (rank, step) == (0, 2):
                    threading.Timer(0.02, os.kill, (victim, signal.SIGSTOP)).start()
                table.push_pull()
            tell(f"pushed {rank}")
            hear(f"pushed {1 - rank}")
            worker.sync()
            os.kill(victim, signal.SIGCONT)
            time.sleep(1)
            tell("checked" if rank == 0 else "also checked")
            return set(np.unique(table.weights["w"]).tolist())

    *survivors, frozen = outcomes(run, 3)
    assert survivors == [{12}, {12}]
    assert "evicted" in str(frozen)


@pytest.mark.wrapper
def test_a_model_with_embeddings_outlives_rank_0_with_no_row_lost():
    def run(rank):
        module = torch.nn.Sequential(paceline.torch.Embedding(3000, 2, rule=paceline.Sgd(1)), torch.nn.Linear(2, 1))
        model, optimizer = paceline.torch.prepare(module, torch.optim.SGD(module.parameters(), 0), "ssp")
        everything = torch.arange(3000)
        with torch.no_grad():
            before = module[0](everything)
        for step in range(30):
            if (rank, step) == (0, 20):
                die()
            optimizer.zero_grad()
            model(torch.arange(10) + 1000 * rank + 10 * step).sum().backward()
            optimizer.step()
        model.job.sync()
        with torch.no_grad():
            changed = (module[0](everything) != before).any(1)
        return changed.nonzero().flatten().tolist(), model.job.workers

    touched = [*range(200), *range(1000, 1300), *range(2000, 2300)]
    assert results(run, 3) == [None, (touched, 2), (touched, 2)]


@pytest.mark.wrapper
def test_a_newcomer_finds_the_new_coordinator_and_the_job_outlives_a_second_death():
    def run(rank):
        options = {"coordinator": hear("address")} if rank == 3 else {}
        model, optimizer = prepared(mlp(rank), adamw, **options)
        job, together = model.job, 0
        while together < 20:
            if (rank, together) == (1, 10):
                wait_for_backups(job, 1)
            if (rank, job.steps) == (0, 5) or (rank, together) == (1, 10):
                die()
            if (rank, job.steps) == (2, 15):
                tell("address", job.coordinator)
            time.sleep(0.02)
            train(model, optimizer, [rank], [job.steps])
            together += rank == 3 or together > 0 or (job.steps > 15 and job.workers == 3)
        job.sync()
        return model.state_dict()

    assert_all_equal(results(run, 3, outsiders=1)[2:])


def test_with_one_replica_a_death_ends_the_job_by_name():
    def run(rank):
        with paceline.Worker(replicas=1) as worker:
            table = worker.dense("t", {"w": ONES["w"]}, paceline.Add(), "bsp")
            for step in range(10):
                if (rank, step) == (2, 5):
                    die()
                table.push(ONES)

    for error in outcomes(run, 3)[:2]:
        assert "no other process has its part of the tables" in str(error)


def test_empty_parts_resume_on_any_number_of_shards():
    def run(_):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": np.arange(6.0)}, paceline.Adam(0.1))
            rows = worker.sparse("rows", 2, paceline.Adam(0.1))
            if not worker.resume("saved"):
                table.push_pull({"w": np.arange(6.0)})
                worker.save("saved", sharded=True)
            table.push_pull({"w": np.ones(6)}, samples=int(worker.rank == 0))
            return table.weights["w"].tobytes(), len(rows.rows()[0])

    assert len({result for size in (4, 1, 3, 8) for result in results(run, size)}) == 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("PACELINE_KILLS", 4)) // 2))
def test_two_kills_at_random_moments_leave_the_ledger_right(seed):
    """A rank's nth push adds 1 to every 256th value from 64 * rank + n, and to that row."""
    chance = random.Random(seed)
    mode, transport = chance.choice(["bsp", "ssp", "asp"]), chance.choice(["tcp", "shm"])
    deaths = dict(zip(chance.sample(range(4), 2), (chance.randrange(2, 12), chance.randrange(30, 40)), strict=True))
    delay = chance.uniform(0, 0.01)

    def run(rank):
        with paceline.Worker(transport=transport) as worker, Path(f"ledger {rank}").open("wb", 0) as ledger:
            scale = None if mode == "bsp" else 1.0
            dense = worker.dense("t", {"w": np.zeros((4096, 256), np.float32)}, paceline.Add(), mode, push_scale=scale)
            rows = worker.sparse("rows", 1, paceline.Add(), mode)
            for step in range(64):
                if step == deaths.get(rank):
                    if step >= 30:
                        wait_for_backups(worker, 1)
                    threading.Timer(delay, die).start()
                if step == deaths.get(rank, 64) + 15:
                    die()
                dense.gradients["w"][:] = np.arange(256) == 64 * rank + step
                dense.push_pull()
                rows.inc_rows(np.array([64 * rank + step]), np.ones((1, 1), np.float32))
                rows.clock()
                ledger.write(b".")
            worker.sync()
            return np.vstack([dense.weights["w"], rows.read_rows(np.arange(256)).T])

    ends = [end for end in results(run, 4) if end is not None]
    assert len(ends) == 2
    for end, rank in itertools.product(ends, range(4)):
        count, own = Path(f"ledger {rank}").stat().st_size, end[:, 64 * rank : 64 * rank + 64]
        assert (own[:, :count] == 1).all() and np.isin(own[:, count:][:, :1], (0, 1)).all()
        assert not own[:, count + 1 :].any()
