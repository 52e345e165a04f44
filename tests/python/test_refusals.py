"""What is not supported is refused by name."""

import copy
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from networks import assert_close, loss_of, mlp, prepared, sgd, train
from ranks import outcomes, results
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import paceline
import paceline.torch

pytestmark = pytest.mark.wrapper


def wrapped():
    """Without the constructor's look for GPUs."""
    model = nn.DataParallel.__new__(nn.DataParallel)
    nn.Module.__init__(model)
    model.module = mlp()
    return model


def sharing_memory():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("model", "settings", "complaint"),
    [
        (mlp().double(), {}, "'0.weight' is torch.float64"),
        (mlp().to("meta"), {}, "'0.weight' is a sparse, quantized or meta tensor"),
        (nn.Sequential(nn.LazyLinear(3)), {}, "'0.weight' belongs to a lazy module"),
        (nn.Sequential(nn.Embedding(3, 3, sparse=True)), {}, "'0' has sparse gradients"),
        (mlp().requires_grad_(False), {}, "no parameter that requires a gradient"),
        (wrapped(), {}, "already wrapped in DataParallel"),
        (sharing_memory(), {"consistency": "asp"}, "'0.weight' and '1.weight' share memory"),
        (mlp(), {"consistency": "k-sync"}, "'k-sync' is not supported; choose from bsp, ssp"),
        (mlp(), {"consistency": "ssp", "staleness": -1}, "staleness cannot be -1"),
        (mlp(), {"local_steps": 0}, "local_steps is 0"),
        (mlp(), {"consistency": "asp", "push_scale": float("nan")}, "push_scale is nan"),
        (mlp(), {"consistency": "asp", "look_ahead": -1}, "look_ahead is -1"),
        (mlp(), {"consistency": "asp", "look_ahead": "far"}, "look_ahead"),
        (mlp(), {"consistency": "asp", "outer_momentum": 0.5}, "for the consistency diloco"),
        (mlp(), {"consistency": "diloco", "fragments": 2}, "for the consistency streaming-diloco"),
        (mlp(), {"consistency": "streaming-diloco", "fragments": 11}, "each needs a step to travel in"),
        (mlp(), {"consistency": "gossip", "compression": "int8"}, "int8 cannot serve gossip"),
        (mlp(), {"consistency": "diloco", "outer_momentum": 1}, "momentum is 1"),
        (mlp(), {"correction": "dutta"}, "'dutta' is not supported"),
        (mlp(), {"switch_threshold": float("nan")}, "switch_threshold is nan"),
        (mlp(), {"state": {"epoch": 3}}, r"state\['epoch'\] needs the methods"),
        (mlp(), {"find_unused": True}, "no option 'find_unused'"),
        (mlp(), {"device_ids": [0, 1]}, "several devices"),
        (nn.Sequential(wrapped()), {}, "already wrapped in DataParallel"),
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
    def run(rank):
        prepared(model.to(torch.get_default_device()), **settings) if rank == 2 else prepared(mlp())

    for error in outcomes(run, 3):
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

    results(run, 1)


def new_head(model):
    model.module[4] = nn.Linear(61, 5)
    return sgd(model.module[4])


def assigned(model):
    model.load_state_dict(mlp(1).state_dict(), assign=True)
    return sgd(model)


def with_an_outsider(model):
    return torch.optim.SGD([*model.parameters(), nn.Parameter(torch.zeros(7))], 0.1)


def widened(model):
    model.module[4].bias.data = torch.zeros(1)
    return sgd(model)


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (new_head, r"'4\.weight' was added to the model or replaced"),
        (assigned, r"'0\.weight' was added to the model or replaced"),
        (with_an_outsider, r"shape \(7,\) that is not the model's"),
        (widened, r"'4\.bias' has become torch\.float32 of shape \(1,\)"),
        (lambda model: sgd(model.double()), r"'0\.weight' has become torch\.float64"),
    ],
)
def test_parameters_that_the_job_does_not_know_are_never_stepped(change, complaint, consistency):
    def run(_):
        model, _ = prepared(mlp(), sgd, consistency)
        optimizer = change(model)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(paceline.InputError, match=complaint):
            train(model, optimizer, [0], [0])
        assert_close(model.state_dict(), before, 0)

    results(run, 1)


def test_when_stale_optimizers_that_would_never_see_the_jobs_weights():
    def run(rank):
        model, _ = paceline.torch.prepare(mlp(), None, "asp")
        masters = [nn.Parameter(parameter.detach().clone()) for parameter in model.parameters()]
        optimizer = torch.optim.SGD(masters, 0.1)
        with pytest.raises(paceline.InputError, match="such as master weights"):
            for step in range(3):
                loss_of(model, rank, step).backward()
                for master, parameter in zip(masters, model.parameters(), strict=True):
                    master.grad, parameter.grad = parameter.grad, None
                optimizer.step()
                nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(masters).detach(), model.parameters())
        with pytest.raises(paceline.InputError, match="ZeroRedundancyOptimizer needs the same gradient"):
            ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step()
        dist.barrier()  # A worker that is left alone has nothing to refuse.

    results(run, 2)


def test_a_file_that_could_hold_only_one_ranks_own_parameters():
    def run(_):
        module = mlp()
        module[0].bias._ddp_ignored = True
        with pytest.raises(paceline.InputError, match=r"'0\.bias' is marked as each rank's own"):
            prepared(module)[0].job.save("file")

    results(run, 1)


def test_a_resume_is_refused_on_all_ranks_even_if_only_the_first_sees_the_file():
    def run(rank):
        module = mlp()
        module[0].bias._ddp_ignored = True
        job = prepared(module)[0].job
        Path("file-0").touch()
        with pytest.raises(paceline.InputError, match=r"'0\.bias' is marked as each rank's own"):
            job.resume(f"file-{rank}")
        job.sync()

    results(run, 2)


def test_state_that_cannot_travel_is_refused_on_rank_0_too():
    class Counter:
        def state_dict(self):
            return {"count": range(3)}

        def load_state_dict(self, state):
            pass

    for error in outcomes(lambda _: prepared(mlp(), state={"counter": Counter()}) and None, 2):
        assert isinstance(error, paceline.InputError) and "must be tensors and plain values" in str(error)


def test_a_call_after_close():
    def run(_):
        job = prepared(mlp())[0].job
        job.close()
        job.close()
        with pytest.raises(paceline.InputError, match=r"job\.save\(\) was called after job\.close"):
            job.save("file")

    results(run, 1)


def test_a_step_within_the_backward_pass():
    def run(_):
        model, optimizer = prepared(mlp())
        model.module[4].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with pytest.raises(paceline.InputError, match=r"steps within backward\(\)"):
            loss_of(model, 0, 0).backward()

    results(run, 1)
