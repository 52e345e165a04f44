"""Workers that die, workers that come late, and checkpoints."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from networks import (
    adamw,
    alone,
    alone_on,
    assert_all_equal,
    assert_close,
    loss_of,
    mlp,
    normalised,
    prepared,
    sgd,
    train,
)
from ranks import die, hear, outcomes, results, servers, started, take_device, tell, wait_for, wait_for_backups

import paceline
import paceline.torch
from paceline.torch._files import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.wrapper

SAMPLE = Path(__file__).parents[1] / "samples/torch-v1.ckpt"


def scheduled(model, consistency="bsp", **settings):
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 15, 70], 0.5)
    return *paceline.torch.prepare(model, optimizer, consistency, state={"lr": scheduler}, **settings), scheduler


def test_under_bsp_the_rest_go_on_as_if_the_dead_had_left():
    def run(rank):
        model, optimizer = prepared(mlp())
        for step in range(12):
            if (rank, step) in ((1, 4), (3, 8)):
                time.sleep(0.2)  # So that all have its last round.
                if rank == 3:
                    wait_for_backups(model.job, 1)
                die()
            train(model, optimizer, [rank], [step])
        return model.state_dict(), model.job.workers, model.job.place, model.job.samples

    ranks = ([0, 1, 2, 3], [0, 2, 3], [0, 2])
    expected = alone_on([[(rank, step) for rank in ranks[step // 4]] for step in range(12)])
    for place, (state, *counts) in enumerate(results(run, 4)[::2]):
        assert_close(state, expected)
        assert counts == [2, place, 8 * 4 * 9]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
@pytest.mark.parametrize("consistency", ["bsp", "ssp", "switch", "diloco", "streaming-diloco", "gossip"])
def test_a_death_at_any_moment_leaves_the_rest_alike_and_learning(consistency, seed):
    def run(rank):
        transport = ("shm", "tcp")[seed % 2]
        model, optimizer, scheduler = scheduled(
            normalised(), consistency, switch_latest=320, transport=transport, shards=4
        )
        for step in range(60):
            if (rank, step) == (2, 30):
                wait_for_backups(model.job, 1)
            if (rank, step - seed % 5) in ((1, 8), (2, 30)):
                threading.Timer(0.004 * (seed % 7) * rank, die).start()
            if (rank, step) in ((1, 24), (2, 50)):
                die()
            train(model, optimizer, [rank], [step], scheduler)
        alike_unasked = {name: value.clone() for name, value in model.state_dict().items()}
        assert model.job.average(loss_of(model.module, rank, 0).item()) < loss_of(normalised(), rank, 0) - 0.3
        assert model.job.workers == 2
        return alike_unasked, model.state_dict()

    (first, last), _, _, (other_first, other_last) = results(run, 4)
    assert_all_equal([last, other_last])
    if consistency == "bsp":  # One may have taken a step more, in the round that the death fell into.
        assert_close(first["8.weight"], other_first["8.weight"], 0.01)


def test_a_frozen_worker_is_left_behind_and_told_so():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "ssp", silence_seconds=2)
        train(model, optimizer, [rank], range(5))
        if rank == 1:
            tell("frozen", str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        train(model, optimizer, [rank], range(20))
        model.job.sync()
        os.kill(int(hear("frozen")), signal.SIGCONT) if rank == 0 else None
        return model.job.workers

    first, frozen, last = outcomes(run, 3)
    assert (first, last) == (2, 2)
    assert isinstance(frozen, paceline.Error)
    assert "evicted" in str(frozen)


@pytest.mark.parametrize("failing", [0, 1])
def test_the_job_outlives_an_exception_on_any_rank(failing):
    def run(rank):
        model, optimizer = prepared(mlp())
        train(model, optimizer, [rank], range(3))
        if rank == failing:
            raise KeyError("no such thing")
        train(model, optimizer, [rank], range(3))
        return model.job.workers

    assert outcomes(run, 2)[1 - failing] == 1


@pytest.mark.parametrize("in_thread", [False, True])
def test_ctrl_c_ends_a_wait_which_lets_other_threads_run(in_thread):
    def run(rank):
        model, optimizer = prepared(mlp())
        train(model, optimizer, [rank], [0])  # A GPU's first step is slow, and the signal is to come in the wait.
        if rank == 0:
            hear("interrupted")
            return
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

        def step():
            take_device()  # Each thread has a default of its own.
            with pytest.raises(KeyboardInterrupt):
                train(model, optimizer, [rank], [1])
            tell("interrupted")

        if not in_thread:
            return step()
        threading.Thread(target=step).start()  # As the thread that runs a GPU's backward pass.
        with pytest.raises(KeyboardInterrupt):
            time.sleep(60)
        hear("interrupted")

    results(run, 2)


@pytest.mark.parametrize("tracks_scheduler", [False, True])
def test_under_bsp_a_newcomer_steps_with_the_others_state_and_settings(tracks_scheduler):
    def run(rank):
        options = {"coordinator": hear("address")} if rank == 2 else {}
        model, optimizer, scheduler = scheduled(mlp(rank), **options) if tracks_scheduler else (None,) * 3
        if not tracks_scheduler:
            model, optimizer = prepared(mlp(rank), adamw, **options)
            scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 15, 70], 0.5)
        job = model.job
        assert job.resume("absent.ckpt") == (rank == 2)
        entry, together = job.steps, 0
        while together < 20:
            if (rank, job.steps) == (0, 7):
                tell("address", job.coordinator)
            time.sleep(0.02 if job.workers == 2 else 0)
            train(model, optimizer, [rank], [job.steps], scheduler)
            together += job.workers == 3
        return model.state_dict(), entry

    states, (*_, entry) = zip(*results(run, 2, outsiders=1), strict=True)
    assert_all_equal(states)
    batches = [[(rank, step) for rank in range(2 + (step >= entry))] for step in range(entry + 20)]
    assert_close(
        states[0], alone_on(batches, adamw, lambda own: torch.optim.lr_scheduler.MultiStepLR(own, [5, 15, 70], 0.5))
    )


@pytest.mark.parametrize("consistency", ["ssp", "switch"])
def test_when_stale_a_newcomer_gets_the_weights_buffers_and_moments(consistency):
    def run(rank):
        options = {"coordinator": hear("address")} if rank == 2 else {}
        model, optimizer, _ = scheduled(normalised(rank), consistency, switch_latest=50, **options)
        if rank == 2:
            assert model.job.consistency in ("ssp", "asp")
            assert model.job.samples >= 80
            assert min(state["step"] for state in optimizer.state.values()) >= 10
            assert model.module[2].num_batches_tracked >= 10
            weights = model.module[8].weight.detach().clone()
            model.load_state_dict(normalised(5).state_dict())  # As its script may, which must not reset the job.
            optimizer.param_groups[0]["lr"] = 0
            hear("seen-0"), hear("seen-1")
            assert_close(train(model, optimizer, [rank], [0])["8.weight"], weights, 0)
            return weights
        while model.job.workers == 2:
            train(model, optimizer, [rank], [model.job.steps])
            if (rank, model.job.steps) == (0, 10):
                tell("address", model.job.coordinator)
        tell(f"seen-{rank}")
        return model.module[8].weight.detach().clone()

    assert_all_equal(results(run, 2, outsiders=1))


@pytest.mark.parametrize(
    ("optimizer", "complaint"),
    [
        (adamw, "the running job has another optimizer"),
        (lambda model: torch.optim.RMSprop(model.parameters()), "is SGD with 1 group(s) on worker 0, but RMSprop"),
    ],
)
def test_a_newcomer_with_other_settings_is_refused_and_the_job_goes_on(optimizer, complaint):
    def run(rank):
        if rank == 1:
            try:
                prepared(mlp(), optimizer, coordinator=hear("address"))
            finally:
                tell("refused")
        model, own = prepared(mlp())
        tell("address", model.job.coordinator)
        wait_for(lambda: train(model, own, [0], [0]) and Path("refused").exists())
        model.job.sync()
        return model.job.workers

    workers, error = outcomes(run, 1, outsiders=1)
    assert workers == 1
    assert complaint in str(error)


@pytest.mark.parametrize(("consistency", "size"), [("bsp", 2), ("asp", 1), ("switch", 1), ("diloco", 1)])
def test_a_hundred_adam_steps_equal_fifty_and_fifty_on_other_shards(consistency, size):
    def run(rank, until, shards):
        model, optimizer, scheduler = scheduled(normalised(until), consistency, shards=shards, switch_latest=80)
        if not model.job.resume("job.ckpt"):
            model.load_state_dict(normalised().state_dict())
        train(model, optimizer, [rank], range(model.job.steps, until), scheduler)
        model.job.save("job.ckpt")
        return model.state_dict(), model.job.samples

    whole = results(lambda rank: run(rank, 100, size), size)
    Path("job.ckpt").unlink()
    results(lambda rank: run(rank, 50, size), size)
    assert_all_equal([*whole, *results(lambda rank: run(rank, 100, 1), size)])
    assert whole[0][1] == 800 * size


def test_a_job_resumes_with_more_workers_and_another_mode():
    def first(_):
        model, optimizer = prepared(mlp(), adamw)
        train(model, optimizer, [0], range(5))
        model.job.save("deep/job.ckpt")

    def second(rank):
        model, optimizer = prepared(mlp(9), adamw, "ssp")
        assert model.job.resume("deep/job.ckpt" if rank == 0 else "not/shared")
        assert (model.job.samples, {int(state["step"]) for state in optimizer.state.values()}) == (40, {5})
        return model.state_dict()

    results(first, 1)
    assert_all_equal([alone([0], range(5), adamw), *results(second, 3)])


def test_a_kill_during_a_save_leaves_the_last_checkpoint():
    def run(_):
        model, optimizer = prepared(mlp())
        if model.job.resume("job.ckpt"):
            return model.state_dict()
        train(model, optimizer, [0], range(3))
        model.job.save("job.ckpt")
        train(model, optimizer, [0], range(3))
        paceline._core.Draft.commit = lambda _: die()
        model.job.save("job.ckpt")

    assert results(run, 1) == [None]
    assert_close(results(run, 1)[0], alone([0], range(3)), 0)


def test_a_bad_file_is_reported_on_every_worker_and_changes_nothing():
    def run(rank):
        model, optimizer = prepared(mlp())
        model.job.save("good")
        if rank == 0:
            whole = Path("good").read_bytes()
            Path("short").write_bytes(whole[:-100])
            Path("flipped").write_bytes(whole[:20000] + bytes([whole[20000] ^ 1]) + whole[20001:])
            Path("empty").touch()
            torch.save(model.state_dict(), "plain")
            good = torch.load("good", "cpu")
            torch.save(good | {"version": good["version"] + 1}, "later")
            shutil.copy(SAMPLE, "other")
        complaints = {"short": "damaged", "flipped": "checksum", "empty": "damaged", "plain": "load_state_dict"}
        complaints |= {"later": "later release", "other": "parameter '0.bias' is", ".": "directory"}
        for name, complaint in complaints.items():
            with pytest.raises(paceline.InputError, match=f"cannot resume from {name}: .*{complaint}"):
                model.job.resume(name)
        with pytest.raises(paceline.Error, match="cannot write good/below"):
            model.job.save("good/below")
        return train(model, optimizer, [rank], range(3))

    assert_close(results(run, 2)[1], alone([0, 1], range(3)))


def test_the_stored_sample_of_version_1_opens():
    def run(_):
        model, optimizer, scheduler = scheduled(torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(1)))
        assert model.job.resume(SAMPLE)
        assert (model.job.steps, model.job.samples, scheduler.last_epoch) == (6, 24, 6)
        assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.0015, 4)
        assert (model.module[0].weight.tolist(), model.module[1].num_batches_tracked) == ([[1.5, -2.25]], 6)

    results(run, 1)


def test_a_job_runs_against_serve_which_status_shows():
    with servers("--workers", 2, "--shards", 2) as (process, address):

        def run(rank):
            model, optimizer = prepared(mlp(), coordinator=address, rank=rank)
            train(model, optimizer, [rank], range(4))
            tell(f"trained-{rank}")
            hear("shown")
            torch.testing.assert_close(model.state_dict(), alone([0, 1], range(4)))

        with started(run, 0, outsiders=2) as (workers, _):
            hear("trained-0")
            shown = subprocess.check_output([sys.executable, "-m", "paceline", "status", address], text=True)
            tell("shown")
            assert process.wait(60) == 0
            assert wait_for(lambda: all(worker.exitcode == 0 for worker in workers))
    assert [line.split()[0] for line in shown.splitlines()] == ["role", "coordinator", *["shard"] * 2, *["worker"] * 2]


def test_two_writers_of_a_file_do_not_mix_and_a_killed_ones_draft_goes(monkeypatch):
    def write(number):
        write_checkpoint(Path("a[1].pt"), {"state": {"number": number}, "unnamed": {}})

    def write_another_first(draft):
        monkeypatch.setattr(paceline._core.Draft, "commit", commit)
        write(2)
        seen.append(read_checkpoint(Path("a[1].pt"))["state"])
        commit(draft)

    commit, seen = paceline._core.Draft.commit, []
    Path(".a[1].pt.0123456789abcdef.part").write_text("half")
    monkeypatch.setattr(paceline._core.Draft, "commit", write_another_first)
    write(1)
    assert seen == [{"number": 2}]
    assert (read_checkpoint(Path("a[1].pt"))["state"], [*Path().iterdir()]) == ({"number": 1}, [Path("a[1].pt")])
