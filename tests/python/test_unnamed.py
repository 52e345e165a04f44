"""Schedulers, scalers and optimizers that prepare() was not given are saved, resumed and handed over all the same."""

import argparse
from pathlib import Path

import pytest
import torch
from networks import adamw, alone_on, assert_all_equal, assert_close, device_type, loss_of, mlp, prepared, sgd, train
from ranks import results
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

import paceline
import paceline.torch

pytestmark = pytest.mark.wrapper

SAMPLE = Path(__file__).parents[1] / "samples/torch-v3.ckpt"


def warm_then_cosine(optimizer):
    return SequentialLR(optimizer, [LinearLR(optimizer, 0.1, 1, 4), CosineAnnealingLR(optimizer, 20)], [4])


@pytest.mark.parametrize("made_after_resuming", [False, True])
@pytest.mark.parametrize(("consistency", "size"), [("bsp", 2), ("asp", 1)])
def test_a_resumed_run_is_the_same_run(consistency, size, made_after_resuming):
    def run(rank, until, file):
        model, first = prepared(mlp(), lambda model: adamw(model[:2]), consistency)
        if made_after_resuming:
            model.job.resume(file)
        optimizers = first, sgd(model.module[2:])
        schedulers = [warm_then_cosine(optimizer) for optimizer in optimizers]
        schedulers[0].settings = argparse.Namespace(warm_up=4)  # No safe file holds that.
        scaler = torch.amp.GradScaler(device_type(), 4, growth_interval=5)
        if not made_after_resuming:
            model.job.resume(file)
        for step in range(model.job.steps, until):
            model.zero_grad()
            scaler.scale(loss_of(model, rank, step)).backward()
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                scaler.step(optimizer)
                scheduler.step()
            scaler.update()
        model.job.save(file)
        return model.state_dict(), scaler.get_scale(), schedulers[1].last_epoch

    whole = results(lambda rank: run(rank, 16, "whole"), size)
    results(lambda rank: run(rank, 8, "halves"), size)
    assert_close(results(lambda rank: run(rank, 16, "halves"), size), whole, 1e-7)
    assert whole[0][1:] == (32, 16)


def test_a_worker_with_fewer_batches_gets_the_leaders_schedule():
    def run(rank):
        model, optimizer = prepared(mlp())
        scheduler = warm_then_cosine(optimizer)
        train(model, optimizer, [rank], range(2 + 3 * rank), scheduler)
        model.job.sync()
        return train(model, optimizer, [rank], range(5, 9), scheduler)

    batches = [[(rank, step) for rank in range(2) if rank or step not in (2, 3, 4)] for step in range(9)]
    assert_close(states := results(run, 2), [alone_on(batches, sgd, warm_then_cosine)] * 2)
    assert_all_equal(states)


def test_the_stored_sample_of_version_3_opens_and_a_second_catching_up_is_refused():
    def run(_):
        model, optimizer = prepared(torch.nn.Linear(12, 5))
        scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), torch.amp.GradScaler(device_type())
        assert model.job.resume(SAMPLE)
        assert (model.job.steps, scheduler.last_epoch, scaler.get_scale()) == (5, 5, 128)
        assert (optimizer.param_groups[0]["lr"], model.module.bias.tolist()) == (0.0125, [0, 1, 2, 3, 4])
        for _ in range(model.job.steps):
            scheduler.step()
        with pytest.raises(paceline.InputError, match="restored StepLR to step 5, and the script then stepped it on"):
            loss_of(model, 0, 0)

    results(run, 1)


@pytest.mark.parametrize("consistency", ["local-sgd", "diloco", "streaming-diloco"])
def test_with_local_steps_each_worker_gets_its_own_optimizers_back(consistency):
    def run(rank, stops, file):
        model, first = prepared(mlp(), lambda model: adamw(model[:2]), consistency, local_steps=4)
        second = sgd(model.module[2:])
        model.job.resume(file)
        for stop in stops:
            for step in range(model.job.steps, stop):
                model.zero_grad()
                loss_of(model, rank, step).backward()
                first.step()
                second.step()
            model.job.save(file)
        return model.state_dict()

    whole = results(lambda rank: run(rank, [6, 16], "whole"), 3)
    results(lambda rank: run(rank, [6], "halves"), 3)
    assert_all_equal([*whole, *results(lambda rank: run(rank, [16], "halves"), 3)])
    for size in (2, 4):
        assert_all_equal(results(lambda rank, size=size: run(rank, [20 + size], "halves"), size))


def test_the_stored_sample_of_version_4_has_each_workers_momentum():
    def run(_):
        model, optimizer = prepared(torch.nn.Linear(12, 5), sgd, "local-sgd")
        assert model.job.resume(SAMPLE.with_name("torch-v4.ckpt"))
        return optimizer.state[model.module.bias]["momentum_buffer"].tolist()

    assert results(run, 3) == [[1] * 5, [2] * 5, [1] * 5]
