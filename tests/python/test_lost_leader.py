"""A rank is lost while it saves, resumes, or gives the others its state."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import adamw, assert_all_equal, mlp, prepared, train
from ranks import die, hear, outcomes, results, tell

import paceline
import paceline.torch
from paceline.torch import _files, _job
from paceline.torch._member import Member


def before_first(owner, name, action, applies=lambda *_: True):
    """Has `action` run once, just before a call of that function or method."""
    original, due = getattr(owner, name), [action]

    def replacement(*arguments, **options):
        if due and applies(*arguments):
            due.pop()()
        return original(*arguments, **options)

    setattr(owner, name, replacement)


def die_at(action):
    before_first(Member, "_make", die, lambda _, decision, __: decision.action.name == action)


def saved_weights(mode):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, mode)
        train(model, optimizer, [rank], range(5))
        model.job.save("saved")
        return model.state_dict()

    return results(run, 2)[0]


def resumed_steps():
    def run(_):
        model, _ = prepared(mlp(), adamw)
        assert model.job.resume("saved")
        return model.job.steps

    return results(run, 1)[0]


@pytest.mark.parametrize(
    ("mode", "moment"), [("bsp", "read"), ("bsp", "SEND_ALL"), ("ssp", "SEND_ALL"), ("ssp", "STORE_WEIGHTS")]
)
def test_the_next_rank_resumes_for_one_that_dies(mode, moment):
    def run(rank):
        model, _ = prepared(mlp(1), adamw, mode)
        if rank == 0 and moment == "read":
            before_first(_job, "read_checkpoint", die)
        elif rank == 0:
            die_at(moment)
        assert model.job.resume("saved")
        assert model.job.steps == 5
        return model.state_dict()

    expected = saved_weights(mode)
    dead, *survivors = results(run, 3)
    assert dead is None
    assert_all_equal([expected, *survivors])


@pytest.mark.parametrize("is_reading", [False, True])
def test_a_file_that_only_the_dead_rank_could_see_is_not_taken_for_absent(is_reading):
    def run(rank):
        model, _ = prepared(mlp(1), adamw)
        if rank == 0:
            before_first(_job, "read_checkpoint", die) if is_reading else die()
        return model.job.resume("saved" if rank == 0 else "on another disk")

    saved_weights("bsp")
    for error in outcomes(run, 3)[1:]:
        assert "rank 0 is lost, and rank 1 finds no such file" in str(error)


def test_nor_is_a_file_of_tables():
    def run(rank):
        with paceline.Worker() as worker:
            worker.dense("t", {"w": np.zeros(3)})
            return die() if rank == 0 else worker.resume("on another disk")

    for error in outcomes(run, 3)[1:]:
        assert "rank 0 is lost, and rank 1 finds no such file" in str(error)


@pytest.mark.parametrize("settings", [{}, {"consistency": "ssp"}, {"compression": "top-k"}, {"local_steps": 2}])
def test_the_next_rank_saves_for_one_that_dies(settings):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, **settings)
        train(model, optimizer, [rank], range(4))
        if rank == 0:
            before_first(paceline._core.Draft, "commit", die)
        model.job.save("saved")
        return model.job.workers

    assert results(run, 3) == [None, 2, 2]
    assert resumed_steps() == 4
    assert not list(Path().glob(".saved*"))


@pytest.mark.parametrize("moment", ["write_checkpoint", "commit"])
def test_a_frozen_writer_that_wakes_leaves_a_later_checkpoint_alone(moment):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, silence_seconds=2)
        if rank == 0:
            tell("victim", str(os.getpid()))
            owner = paceline._core.Draft if moment == "commit" else _job
            before_first(owner, moment, lambda: os.kill(os.getpid(), signal.SIGSTOP))
        try:
            for steps in (range(2), range(2, 5)):
                train(model, optimizer, [rank], steps)
                model.job.save("saved")
        finally:
            if rank == 1:
                os.kill(int(hear("victim")), signal.SIGCONT)

    frozen, *survivors = outcomes(run, 3)
    assert "evicted" in str(frozen)
    assert survivors == [None, None]
    assert resumed_steps() == 5


@pytest.mark.parametrize("sharded", [False, True])
def test_embeddings_are_saved_though_their_shard_dies_meanwhile(sharded):
    def run(rank):
        module = torch.nn.Sequential(paceline.torch.Embedding(300, 2, rule=paceline.Sgd(1)))
        model, optimizer = paceline.torch.prepare(module, torch.optim.SGD(module.parameters(), 1))
        if not model.job.resume("saved"):
            model(torch.arange(300)).sum().backward()
            optimizer.step()
            tell(f"pid {rank}", str(os.getpid()))
            before_first(_files, "_add_rows", lambda: os.kill(int(hear("pid 2")), signal.SIGKILL))
            model.job.save("saved", sharded)
        with torch.no_grad():
            return model(torch.arange(300)).tolist()

    *survivors, dead = results(run, 3)
    assert dead is None
    assert survivors == results(run, 2)


@pytest.mark.parametrize(("mode", "sharded"), [("bsp", False), ("bsp", True), ("allreduce", False)])
def test_tables_are_saved_though_an_owner_dies_meanwhile(mode, sharded):
    def run(rank):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": np.zeros(300_000)}, paceline.Sgd(1, 0.5), mode)
            if not worker.resume("saved"):
                table.push_pull({"w": np.ones(300_000)})
                tell(f"pid {rank}", str(os.getpid()))
                before_first(paceline._core.Pin, "save", lambda: os.kill(int(hear("pid 2")), signal.SIGKILL))
                worker.save("saved", sharded)
            table.push_pull({"w": np.ones(300_000)})
            return set(table.weights["w"].tolist())

    assert results(run, 3) == [{-2.5}, {-2.5}, None]
    assert results(run, 1) == [{-2.5}]


@pytest.mark.parametrize("resumes", [False, True])
def test_frozen_parameters_that_only_a_dead_rank_had_are_read_again_or_missed_by_name(resumes):
    def frozen(seed):
        module = mlp(seed)
        module[0].requires_grad_(False)
        return module

    def save(_):
        model, _ = prepared(frozen(7), adamw)
        model.job.save("saved")
        return model.state_dict()

    def run(rank):
        if rank == 0:
            die_at("SEND_FROZEN")
        model, _ = prepared(frozen(0 if resumes else rank), adamw)
        assert model.job.resume("saved")
        return model.state_dict()

    expected = results(save, 1)
    if resumes:
        assert_all_equal(expected + results(run, 3)[1:])
    else:
        assert all("had the frozen parameters is lost" in str(error) for error in outcomes(run, 3)[1:])


@pytest.mark.parametrize("sharded", [False, True])
def test_the_draft_of_a_lost_writer_of_tables_can_no_longer_be_committed(sharded):
    def run(rank):
        with paceline.Worker() as worker:
            worker.dense("t", {"w": np.zeros(3)})
            if rank == 0:
                before_first(paceline._core.Pin, "save", die)
            worker.save("saved", sharded)

    lost, unrelated = (paceline._core.Draft(Path(name), sharded) for name in ("saved", "saved.old"))
    results(run, 3)
    unrelated.commit()
    with pytest.raises(paceline.Error, match="No such file"):
        lost.commit()


@pytest.mark.parametrize("settings", [{"compression": "top-k"}, {"consistency": "diloco", "local_steps": 2}])
def test_the_next_writer_fetches_the_shards_state_itself(settings):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, **settings)
        train(model, optimizer, [rank], range(4))
        model.job.save("undisturbed")
        if rank == 0:
            before_first(Member, "_fetch_residuals", die)
        model.job.save("saved")

    results(run, 3)
    saved, expected = (_files.read_checkpoint(Path(name)) for name in ("saved", "undisturbed"))
    (kind,) = expected["residuals"]
    slots, expected_slots = (each["residuals"][kind]["0.weight"] for each in (saved, expected))
    assert slots
    torch.testing.assert_close(slots, {name: expected_slots[name] for name in slots}, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["ssp", "asp"])
def test_loaded_weights_that_die_with_their_rank_fail_the_job(mode):
    def run(rank):
        model, _ = prepared(mlp(), adamw, mode)
        if rank == 0:
            die_at("STORE_EDITS")
        model.load_state_dict(mlp(1).state_dict())
        model.job.sync()

    for error in outcomes(run, 3)[1:]:
        assert "rank 0 was lost while it stored what the script had loaded" in str(error)


def test_so_do_rows_that_were_loaded_before_prepare():
    def run(rank):
        module = torch.nn.Sequential(paceline.torch.Embedding(30, 2, rule=paceline.Sgd(1)))
        module.load_state_dict({"0.weight": torch.ones(30, 2)}, strict=False)
        if rank == 0:  # Once the others have the rest of its state.
            before_first(Member, "_status", lambda: (hear("1"), hear("2"), die()), lambda _: Path("sending").exists())
            before_first(Member, "_export", lambda: tell("sending"))
        before_first(Member, "_take", lambda: tell(str(rank)))
        paceline.torch.prepare(module, torch.optim.SGD(module.parameters(), 1))

    for error in outcomes(run, 3)[1:]:
        assert "rank 0 was lost before the others had its weights" in str(error)


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_table_starts_from_rank_0s_values_unless_training_is_under_way(has_trained):
    def run(rank):
        with paceline.Worker() as worker:
            first = worker.dense("first", {"w": np.zeros(3)})
            first.push_pull({"w": np.ones(3)}) if has_trained else first.pull()
            if rank == 0:
                die()
            return worker.dense("second", {"w": np.full(3, rank)}).weights["w"].tolist()

    for outcome in outcomes(run, 3)[1:]:
        assert outcome == [1, 1, 1] if has_trained else "rank 0 was lost before table 'second'" in str(outcome)
