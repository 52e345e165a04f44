"""Checkpoints stream: in bounded memory, and if they are sharded, from every owner at once."""

import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import die, hear, outcomes, results, tell

import paceline
import paceline.torch

ROWS, WIDTH, BATCH = 1 << 20, 256, 1 << 13  # 1 GiB.


def peak_mib(restart=False):
    if restart:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.parametrize("sharded", [False, True])
def test_a_gibibyte_is_saved_in_bounded_memory_while_another_worker_rewrites_it(sharded):
    def run(rank):
        with paceline.Worker() as worker:
            first_table, table = (worker.sparse(name, WIDTH, consistency="asp", cache_bytes=0) for name in "ab")

            def add_one():
                for first in reversed(range(0, ROWS, BATCH)):  # Against the order in which a save takes them.
                    table.inc_rows(np.arange(first, first + BATCH)[::-1], np.ones((BATCH, WIDTH), np.float32))
                    table.clock()

            if rank == 1:
                for first in range(0, ROWS, BATCH):
                    table.inc_rows(np.arange(first, first + BATCH), np.ones((BATCH, WIDTH), np.float32))
                    table.clock()
                    first_table.inc_rows(np.arange(first, first + BATCH // 2), np.ones((BATCH // 2, WIDTH), np.float32))
                    first_table.clock()
            worker.sync()
            before = peak_mib(restart=True)
            worker.save("saved", sharded, wait=False)
            if rank == 1:
                add_one()
            worker.sync()
            assert worker.resume("saved")
            rise = peak_mib() - before
            assert (table.read_rows(np.arange(0, ROWS, 997)) == 1).all()
            return rise

    rises = results(run, 2)
    print("peak memory rose by", rises, "MiB")
    assert max(rises) < 256


def test_a_models_embeddings_are_saved_and_resumed_in_bounded_memory():
    def run(_):
        model, optimizer = paceline.torch.prepare(
            module := torch.nn.Sequential(paceline.torch.Embedding(ROWS, WIDTH, rule=paceline.Sgd(1))),
            torch.optim.SGD(module.parameters(), 1),
        )
        for first in range(0, ROWS // 2, BATCH):
            optimizer.zero_grad()
            model(torch.arange(first, first + BATCH)).sum().backward()
            optimizer.step()
        before = peak_mib(restart=True)
        model.job.save("saved")
        assert model.job.resume("saved")
        return peak_mib() - before

    assert results(run, 1)[0] < 128
    assert Path("saved").stat().st_size > ROWS // 2 * WIDTH * 4
    assert torch.load("saved", weights_only=True)["embeddings"] == {"0": {"width": WIDTH}}


def count_on(clocks, **options):
    def run(_):
        with paceline.Worker(**options) as worker:
            table = worker.sparse("t", 1, dtype=np.int32)
            worker.resume("saved")
            for _ in range(clocks):
                table.inc_rows(np.arange(100), np.ones((100, 1), np.int32))
                table.clock()
            worker.save("saved", sharded=True)
            return set(table.rows()[1].flat)

    return run


def test_a_folder_resumes_on_any_number_of_shards_and_keeps_only_its_last_parts():
    Path("saved").mkdir()
    assert results(lambda _: paceline.Worker().resume("saved"), 1) == [False]
    Path("saved/.index.ckpt.0123456789abcdef.part").write_text("of a first save that was killed")
    Path("saved/part.0123456789abcdef.shard-0").write_text("half")
    Path("saved/notes.txt").write_text("the user's")
    assert results(count_on(1), 3)[0] == {3}
    assert results(count_on(2), 2)[0] == {7}
    assert sorted(file.suffix for file in Path("saved").iterdir()) == [".ckpt", ".shard-0", ".shard-1", ".txt"]
    next(Path("saved").glob("*.shard-1")).unlink()
    for error in outcomes(count_on(0), 2):
        assert isinstance(error, paceline.InputError) and "shard-1: No such file" in str(error)


def test_a_kill_during_a_sharded_save_of_a_model_leaves_the_last_one():
    def run(_):
        module = torch.nn.Sequential(paceline.torch.Embedding(4, 1, rule=paceline.Sgd(1)))
        model, optimizer = paceline.torch.prepare(module, torch.optim.SGD(module.parameters(), 1))
        if model.job.resume("saved"):
            return model(torch.tensor([1])).item() - float(hear("row")), model.job.steps
        for step in range(2):
            optimizer.zero_grad()
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
            if step == 0:
                with torch.no_grad():
                    tell("row", repr(model(torch.tensor([1])).item()))
            else:
                paceline._core.Draft.commit = lambda _: die()
            model.job.save("saved", sharded=True)

    assert results(run, 1) == [None]
    assert len(list(Path("saved").glob("part.*"))) == 2
    assert results(run, 2) == [(0, 1)] * 2


def test_a_rank_may_die_as_soon_as_save_has_returned():
    def run(rank):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": np.zeros(1 << 24)}, paceline.Sgd(1, 0.5), "allreduce")
            if worker.resume("saved"):
                return table.weights["w"].max()
            table.push_pull({"w": np.ones(1 << 24)})
            worker.save("saved")
            die() if rank == 1 else None

    outcomes(run, 2)
    assert results(run, 1) == [-1]


def test_a_copy_by_torch_save_lacks_the_rows_and_is_refused():
    def run(_):
        module = torch.nn.Sequential(paceline.torch.Embedding(4, 1, rule=paceline.Sgd(1)))
        model, _ = paceline.torch.prepare(module, torch.optim.SGD(module.parameters(), 1))
        model.job.save("saved")
        torch.save(torch.load("saved"), "copy")
        with pytest.raises(paceline.InputError, match="lacks the rows of '0'"):
            model.job.resume("copy")

    results(run, 1)


def test_a_compressed_job_is_saved_though_a_worker_dies_with_its_residual():
    def run(rank):
        module = torch.nn.Linear(1500, 1500)
        model, optimizer = paceline.torch.prepare(
            module, torch.optim.SGD(module.parameters(), 0.1), compression="top-k", shards=1
        )
        model(torch.ones(1, 1500)).sum().backward()
        optimizer.step()
        if rank == 2:  # Just after the cut at which the leader takes the residuals.
            cut, cuts = paceline._core.Worker.cut, []
            paceline._core.Worker.cut = lambda *args: (cut(*args), cuts.append(1), len(cuts) < 2 or die())
        model.job.save("saved")
        return model.job.workers

    assert results(run, 3) == [2, 2, None]


def slow_down(owner, name):
    """Long enough for another rank to raise its error and end, if nothing holds it."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (time.sleep(0.3), method(*arguments), time.sleep(0.3))[1])


@pytest.mark.parametrize(("paths", "cause"), [("aa", "cannot resume from a"), ("ab", "must make the same calls")])
def test_a_slow_worker_hears_why_a_call_failed_although_the_others_take_their_rows_with_them(paths, cause):
    def run(rank):
        with paceline.Worker() as worker:
            worker.sparse("t", 1)
            if rank == 0:
                slow_down(paceline._cuts.Cuts, "brought")
            worker.resume(paths[rank])

    Path("a").write_text("no checkpoint")
    for error in outcomes(run, 2):
        assert isinstance(error, paceline.InputError) and cause in str(error)


@pytest.mark.parametrize(("call", "path"), [("resume", "a"), ("save", "a/b")])
def test_so_does_a_slow_rank_of_a_model(call, path):
    def run(rank):
        module = torch.nn.Sequential(paceline.torch.Embedding(4, 1, rule=paceline.Sgd(1)))
        model, _ = paceline.torch.prepare(module, torch.optim.SGD(module.parameters(), 1))
        if rank == 0:
            slow_down(paceline.torch._member.Member, "_run")
        try:
            getattr(model.job, call)(path)
        except paceline.Error as error:
            return str(error) if rank == 0 else (tell("cause", str(error)), die())

    Path("a").write_text("no checkpoint")
    assert outcomes(run, 2) == [hear("cause"), None]
    assert path in hear("cause")
