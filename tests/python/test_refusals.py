"""What is not supported is refused by name."""

import os

import pytest
import torch
from networks import loss_of, mlp, prepared, sgd, train
from ranks import outcomes, results
from torch import nn

import paceline
import paceline.torch


def sharing_memory():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("model", "settings", "complaint"),
    [
        (mlp().double(), {}, "'0.weight' is torch.float64"),
        (mlp().to("meta"), {}, "'0.weight' is a sparse, quantized, meta or sharded tensor"),
        (nn.Sequential(nn.LazyLinear(3)), {}, "'0.weight' belongs to a lazy module"),
        (nn.Sequential(nn.Embedding(3, 3, sparse=True)), {}, "'0' has sparse gradients"),
        (mlp().requires_grad_(False), {}, "no parameter that requires a gradient"),
        (nn.DataParallel(mlp()), {}, "already wrapped in DataParallel"),
        (sharing_memory(), {"consistency": "asp"}, "'0.weight' and '1.weight' share memory"),
        (mlp(), {"consistency": "k-sync"}, "'k-sync' is not supported; choose from bsp, ssp"),
        (mlp(), {"consistency": "ssp", "staleness": -1}, "staleness cannot be -1"),
        (mlp(), {"local_steps": 0}, "local_steps is 0"),
        (mlp(), {"consistency": "asp", "push_scale": float("nan")}, "push_scale is nan"),
        (mlp(), {"correction": "dutta"}, "'dutta' is not supported"),
        (mlp(), {"switch_threshold": float("nan")}, "switch_threshold is nan"),
        (mlp(), {"state": {"epoch": 3}}, r"state\['epoch'\] needs the methods"),
        (mlp(), {"find_unused_parameters": True}, "no option 'find_unused_parameters'"),
        (mlp(), {"transport": "udp"}, "no transport 'udp'"),
        (mlp(), {"interface": "nowhere0"}, "nowhere0"),
        (mlp(), {"wait_seconds": "long"}, "wait_seconds cannot be 'long'"),
    ],
)
def test_before_anything_starts(model, settings, complaint):
    with pytest.raises(paceline.InputError, match=complaint):
        paceline.torch.prepare(model, sgd(model), **settings)


def test_an_optimizer_of_other_parameters():
    with pytest.raises(paceline.InputError, match=r"parameter of shape \(97, 12\) that is not the model's"):
        paceline.torch.prepare(mlp(), sgd(mlp()))


@pytest.mark.parametrize(
    ("model", "settings", "complaint"),
    [
        (nn.Sequential(nn.Linear(12, 7)), {}, "'0.weight' is trained torch.float32 of shape (97, 12) on worker 0, but"),
        (mlp().append(nn.PReLU()), {}, "parameter '5.weight' is missing on worker 0, but trained"),
        (mlp(), {"consistency": "asp"}, "consistency is 'bsp' on worker 0, but 'asp' on worker 2"),
    ],
)
def test_a_worker_that_differs_is_named_on_all(model, settings, complaint):
    for error in outcomes(lambda rank: bool(prepared(model, **settings) if rank == 2 else prepared(mlp())), 3):
        assert isinstance(error, paceline.InputError)
        assert complaint in str(error)
        assert "on worker 2" in str(error)


def test_workers_that_make_different_calls():
    def run(rank):
        job = prepared(mlp())[0].job
        job.sync() if rank == 0 else job.average(1)

    assert {str(error) for error in outcomes(run, 2)} == {
        "some workers call job.average() where others call job.sync()"
    }


def test_what_changes_after_prepare():
    def run(_):
        module = mlp()
        module[0].bias.requires_grad_(False)
        module.register_buffer("seen", torch.zeros(2))
        model, optimizer = prepared(module)
        module[0].bias.requires_grad_(True)
        with pytest.raises(paceline.InputError, match=r"'0\.bias' was frozen at prepare"):
            loss_of(model, 0, 0)
        module[0].bias.requires_grad_(False)
        train(model, optimizer, [0], [0])

        if (child := os.fork()) == 0:
            try:
                model.job.sync()
            except paceline.InputError as error:
                os._exit(7 if "forked" in str(error) else 1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        module.seen = torch.zeros(3)
        train(model, optimizer, [0], [0])

    assert "buffer 'seen' has changed its size" in str(outcomes(run, 1)[0])


def test_a_call_after_close():
    def run(_):
        job = prepared(mlp())[0].job
        job.close()
        job.close()
        with pytest.raises(paceline.InputError, match=r"job\.save\(\) was called after job\.close"):
            job.save("file")

    results(run, 1)
