"""Compressed tables, and PyTorch's jobs on them."""

import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import assert_all_equal, device_type, drawn_on_cpu
from ranks import die, results
from torch import nn

import paceline
import paceline.torch

pytestmark = pytest.mark.wrapper


@drawn_on_cpu
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 4))


def prepared(consistency, compression, **options):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.5)
    return paceline.torch.prepare(model, optimizer, consistency, compression=compression, **options)


def loss_on(model, rank, step):
    inputs = torch.randn(64, 40, generator=torch.Generator().manual_seed(1000 * rank + step), device="cpu")
    inputs = inputs.to(torch.get_default_device())
    return F.cross_entropy(model(inputs), inputs[:, :4].argmax(1))


def train(model, optimizer, rank, end):
    for step in range(model.job.steps, end):
        optimizer.zero_grad()
        loss_on(model, rank, step).backward()
        optimizer.step()


def test_a_table_sends_its_share_and_keeps_the_rest_for_later():
    with paceline.Worker() as worker:
        table = worker.dense("t", {"w": np.zeros(10_000)}, compression="top-k", top_k_share=0.1)
        given = np.arange(10_000) // 100
        assert table.push_pull({"w": given}).bytes_pushed == 4000
        assert table.weights["w"].nonzero()[0].tolist() == list(range(9000, 10_000))
        for _ in range(9):
            table.push_pull({"w": 0 * given})
        assert table.weights["w"].tolist() == given.tolist()
        with pytest.raises(paceline.InputError, match="no compression 'zip'; choose from none, bf16, fp16, top-k"):
            worker.dense("u", {"w": np.zeros(1)}, compression="zip")


@pytest.mark.parametrize(
    ("consistency", "compression"),
    [
        ("bsp", "bf16"),
        ("bsp", "top-k"),
        ("ssp", "fp16"),
        ("ssp", "top-k"),
        ("switch", "top-k"),
        ("bsp", "int4"),
        ("ssp", "int8"),
    ],
)
def test_a_model_learns_and_outlives_a_rank_with_its_shard(consistency, compression):
    def run(rank):
        model, optimizer = prepared(consistency, compression, switch_latest=10_000)
        train(model, optimizer, rank, 30)
        if rank == 1:
            time.sleep(0.1)
            die()
        train(model, optimizer, rank, 200)
        model.job.sync()
        with torch.no_grad():
            return model.state_dict(), float(loss_on(model.eval(), 9, 0))

    first, _, last = results(run, 3)
    assert_all_equal([first[0], last[0]])
    assert first[1] < 0.3


@pytest.mark.parametrize(("consistency", "compression"), [("bsp", "fp16"), ("bsp", "top-k"), ("local-sgd", "top-k")])
def test_a_resumed_job_ends_with_the_same_bits(consistency, compression):
    def run(end, file):
        def work(rank):
            model, optimizer = prepared(consistency, compression)
            model.job.resume(file)
            train(model, optimizer, 0 * rank if consistency == "local-sgd" else rank, end)
            model.job.save(file)
            return dict(model.module.named_parameters())

        return work

    whole = results(run(40, "whole"), 2)
    results(run(20, "halves"), 2)
    assert_all_equal([*whole, *results(run(40, "halves"), 2)])


def test_residuals_of_gradients_are_not_resumed_as_changes():
    def run(consistency, file, end):
        def work(rank):
            model, optimizer = prepared(consistency, "top-k")
            model.job.resume(file)
            train(model, optimizer, rank, end)
            model.job.save(file)
            return dict(model.module.named_parameters())

        return work

    results(run("bsp", "with", 20), 1)
    state = torch.load("with", "cpu")
    assert state.pop("residuals")["gradients"]["0.weight"]["residual/0"].any()
    torch.save(state, "without")
    assert_all_equal([results(run("local-sgd", file, 40), 1)[0] for file in ("with", "without")])


def test_top_k_refuses_a_loss_scaler_named_or_not():
    def run(_):
        scaler = torch.amp.GradScaler(device_type())
        with pytest.raises(paceline.InputError, match="past a change of the loss scaler's scale"):
            prepared("bsp", "top-k", state={"scaler": scaler})
        model, optimizer = prepared("bsp", "top-k")
        scaler.scale(loss_on(model, 0, 0)).backward()
        with pytest.raises(paceline.InputError, match="past a change of the loss scaler's scale"):
            scaler.step(optimizer)

    results(run, 1)
