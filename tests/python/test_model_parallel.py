"""PyTorch's kinds of parallelism on our backend, alone and under prepare(group=), against one process."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import apart, hear, results, tell
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import paceline.torch

STEPS, BATCH, MOST_NORM = 6, 16, 0.5
loss_of = nn.functional.mse_loss


def network():
    """Its last layer leaves one rank of FSDP2 an empty part."""
    torch.manual_seed(0)
    layers = nn.Linear(7, 8), nn.LayerNorm(8), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 5), nn.Linear(5, 1)
    return nn.Sequential(*layers)


def batch(step, replica=0, replicas=1):
    rows = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step)).chunk(replicas)[replica]
    return rows[:, :7].contiguous(), rows[:, 7:].contiguous()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights_of(model):
    return {name: whole(each.detach()).clone() for name, each in model.named_parameters()}


def clip(model):
    """PyTorch's own refuses a mix of sharded and plain gradients."""
    norm = torch.stack([whole(each.grad).norm() for each in model.parameters()]).norm().item()
    for parameter in model.parameters():
        parameter.grad.mul_(min(1, MOST_NORM / norm))


def train(model, optimizer, replica=0, replicas=1, clips=False, steps=range(STEPS)):
    for step in steps:
        inputs, targets = batch(step, replica, replicas)
        optimizer.zero_grad()
        loss_of(model(inputs), targets).backward()
        if clips:
            clip(model)
        optimizer.step()


def alone(clips=False):
    def script():
        train(model := network(), sgd(model), clips=clips)
        return weights_of(model)

    return apart(script)


def assert_close(parts, want, names=None):
    assert {name for each in parts for name in each} == set(names or want)
    for weights in parts:
        torch.testing.assert_close(weights, {name: want[name] for name in weights}, rtol=0, atol=1e-5)


def with_fsdp(model, mesh):
    for layer in (model[2], model[4]):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_fsdp_inside(model, mesh):
    """FSDP2 makes the first layer's gradients at the very end, and its root is not the model."""
    return Scaled(with_fsdp(model, mesh))


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return self.inner(inputs) * 1

    def named_parameters(self, *args, **kwargs):
        return self.inner.named_parameters(*args, **kwargs)


def with_tensor_parallelism(model, mesh):
    return parallelize_module(model, mesh, {"2": ColwiseParallel(), "4": RowwiseParallel()})


def grid():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("across", "inside"))


def stage_of(mesh):
    return network()[:3] if mesh["inside"].get_local_rank() == 0 else network()[3:]


def train_stage(model, optimizer, mesh, kind=ScheduleGPipe, around=contextlib.nullcontext, infers_shapes=True):
    inside, across = mesh["inside"], mesh["across"]
    at, rows = inside.get_local_rank(), BATCH // across.size() // 4
    tensors = torch.ones(rows, 7), torch.ones(rows, 12, requires_grad=True), torch.ones(rows, 1, requires_grad=True)
    shapes = () if infers_shapes else tensors[at : at + 2]
    stage = PipelineStage(model, at, 2, torch.device("cpu"), *shapes, group=inside.get_group())
    schedule = kind(stage, 4, loss_of)
    for step in range(STEPS):
        inputs, targets = batch(step, across.get_local_rank(), across.size())
        optimizer.zero_grad()
        with around():
            schedule.step(inputs) if stage.is_first else schedule.step(target=targets)
        optimizer.step()


def run(function, size):
    return results(function, size, backend="paceline")


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "hsdp", "tensor parallelism"])
def test_pytorchs_own_parallelism_gives_one_processs_weights(kind):
    def script(rank):
        if kind == "tensor parallelism":
            model, share = with_tensor_parallelism(network(), init_device_mesh("cpu", (4,))), (0, 1)
        elif kind == "ddp":
            model, share = nn.parallel.DistributedDataParallel(network()), (rank, 4)
        else:
            model, share = with_fsdp(network(), grid() if kind == "hsdp" else init_device_mesh("cpu", (4,))), (rank, 4)
        train(model, sgd(model), *share)
        return weights_of(getattr(model, "module", model))

    assert_close(run(script, 4), alone())


@pytest.mark.parametrize("kind", [ScheduleGPipe, Schedule1F1B])
def test_a_pipeline_gives_one_processs_weights(kind):
    def script(_):
        train_stage(model := stage_of(mesh := grid()), sgd(model), mesh, kind)
        return weights_of(model)

    assert_close(run(script, 2), alone())


def sharded_job(shard, consistency, make_optimizer=sgd, **options):
    """Returns the model, its optimizer, and this rank's share of the data."""
    mesh = grid()
    model = shard(network(), mesh["inside"])
    model, optimizer = paceline.torch.prepare(
        model, make_optimizer(model), consistency, group=mesh["across"], **options
    )
    whole_batch = shard is with_tensor_parallelism
    return model, optimizer, (mesh["across"].get_local_rank(), 2) if whole_batch else (dist.get_rank(), 4)


@pytest.mark.parametrize("shard", [with_fsdp, with_fsdp_inside, with_tensor_parallelism])
def test_bsp_across_sharded_replicas_gives_one_processs_weights_with_clipping(shard):
    def script(_):
        model, optimizer, share = sharded_job(shard, "bsp")
        train(model, optimizer, *share, clips=True)
        return weights_of(model.module)

    assert_close(run(script, 4), alone(clips=True))


@pytest.mark.parametrize("backend", ["paceline", "gloo"])
@pytest.mark.parametrize("averages_once", [False, True])
def test_bsp_across_pipelines_gives_one_processs_weights(averages_once, backend):
    def script(_):
        mesh = grid()
        model, optimizer = paceline.torch.prepare(model := stage_of(mesh), sgd(model), group=mesh.get_group("across"))
        train_stage(model, optimizer, mesh, Schedule1F1B, model.no_sync if averages_once else contextlib.nullcontext)
        assert (model.job.workers, model.job.steps) == (2, STEPS)
        return weights_of(model)

    assert_close(results(script, 4, backend=backend), alone())


@pytest.mark.parametrize("kind", ["pipeline", with_fsdp, with_tensor_parallelism])
@pytest.mark.parametrize("consistency", ["local-sgd", "diloco", "streaming-diloco"])
def test_local_steps_across_split_replicas_equal_those_across_whole_ones(kind, consistency):
    # Each part would be cut into other fragments than the whole.
    settings = {"local_steps": 3, "fragments": 1 if consistency == "streaming-diloco" else None}

    def jobs_weights(model):
        if consistency == "streaming-diloco":  # Until then, each replica has steps of its own.
            model.job.sync()
        return weights_of(model)

    def whole_replicas(rank):
        model, optimizer = paceline.torch.prepare(model := network(), sgd(model), consistency, **settings)
        train(model, optimizer, rank, 2)
        return jobs_weights(model)

    def script(_):
        if kind == "pipeline":
            model = stage_of(mesh := grid())
            model, optimizer = paceline.torch.prepare(model, sgd(model), consistency, group=mesh["across"], **settings)
            train_stage(model, optimizer, mesh, infers_shapes=False)  # That pass would count as samples.
        else:
            model, optimizer, share = sharded_job(kind, consistency, **settings)
            train(model, optimizer, *share)
        return jobs_weights(model)

    assert_close(run(script, 4), run(whole_replicas, 2)[0])


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.02, foreach=False)


@pytest.mark.parametrize("shard", [with_fsdp, with_tensor_parallelism])
@pytest.mark.parametrize("consistency", ["ssp", "dssp", "asp", "switch", "gossip"])
def test_stale_replicas_learn_and_their_ranks_keep_the_same_whole_parameters(shard, consistency):
    def script(rank):
        options = {"switch_latest": 2 * BATCH} if consistency == "switch" else {}
        model, optimizer, share = sharded_job(shard, consistency, adam, **options)

        def loss():
            with torch.no_grad():
                return loss_of(model(batch(0)[0]), batch(0)[1]).item()

        first, norms = loss(), []
        for step in range(60):
            train(model, optimizer, *share, steps=[0])
            norms.append(whole(model.module[1].weight.detach()).clone())
            time.sleep(0.004 * ((step + rank) % 3))
            if step % 4 == 0:  # With no bound, a replica that ends ten steps late forgets the other's half.
                dist.barrier()
        loss()
        model.job.sync()
        last = loss()
        assert last < first / 5
        assert model.job.consistency == ("asp" if consistency == "switch" else consistency)
        return torch.stack(norms), last, {name: whole(each) for name, each in model.state_dict().items()}

    norms, losses, weights = zip(*run(script, 4), strict=True)
    assert torch.equal(norms[0], norms[1]) and torch.equal(norms[2], norms[3]) and len(set(losses)) == 1
    torch.testing.assert_close(weights[1:], weights[:1] * 3, rtol=0, atol=0)


def test_a_replica_runs_ahead_of_another_within_the_bound():
    def script(rank):
        model, optimizer, share = sharded_job(with_fsdp, "ssp", staleness=3)
        if rank >= 2:
            hear("ahead")
        train(model, optimizer, *share, steps=range(3))
        if rank == 0:
            tell("ahead")
        model.job.sync()
        return model.job.steps

    assert run(script, 4) == [3] * 4


@pytest.mark.parametrize("consistency", ["bsp", "local-sgd"])
def test_a_distributed_checkpoint_resumes_sharded_replicas(consistency, tmp_path):
    options = {"local_steps": 3} if consistency != "bsp" else {}

    def script(steps, loads):
        def ranks(_):
            # Each replica's momentum is its own with local steps, and the checkpoint has one.
            make = adam if consistency == "bsp" else lambda model: torch.optim.SGD(model.parameters(), 0.1)
            model, optimizer, share = sharded_job(with_fsdp, consistency, make, **options)

            def state():
                return dict(zip(("model", "optimizer"), get_state_dict(model.module, optimizer), strict=True))

            if loads:
                dcp.load(loaded := state(), checkpoint_id=tmp_path / "checkpoint")
                parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
                set_state_dict(model.module, optimizer, **parts)
            train(model, optimizer, *share, steps=steps)
            model.job.sync()
            dcp.save(state(), checkpoint_id=tmp_path / "checkpoint")
            return weights_of(model)

        return run(ranks, 4)

    want = script(range(6), loads=False)[0]
    script(range(3), loads=False)
    assert_close(script(range(3, 6), loads=True), want)


def test_the_first_replica_gives_the_others_its_sharded_optimizer_state():
    def script(rank):
        mesh = grid()
        optimizer = adam(model := with_fsdp(network(), mesh["inside"]))
        train(model, optimizer, rank, 4, steps=[0])
        model, optimizer = paceline.torch.prepare(model, optimizer, group=mesh["across"])
        train(model, optimizer, rank, 4)
        return weights_of(model)

    first, *others = run(script, 4)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def test_what_would_mix_different_parts_is_refused(tmp_path):
    def script(rank):
        mesh, diagonals = grid(), [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])]
        cases = [
            ("which are also the job's workers", mesh["inside"], {}),
            ("which are also the job's workers", mesh, {"group": mesh["across"]}),
            (r"at \[\d\] of its mesh on worker 0, but", mesh["inside"], {"group": diagonals[rank in (1, 2)]}),
            ("must be a process group with this rank", mesh["inside"], {"group": mesh}),
            ("starts its own coordinator", mesh["inside"], {"group": mesh["across"], "coordinator": "127.0.0.1:1"}),
        ]
        for text, sharded_over, options in cases:
            with pytest.raises(paceline.InputError, match=text):
                paceline.torch.prepare(with_fsdp(network(), sharded_over), **options)
        model, _ = paceline.torch.prepare(stage_of(mesh), process_group=mesh.get_group("across"), out=tmp_path / "run")
        for call in (model.job.save, model.job.resume):
            with pytest.raises(paceline.InputError, match=r"use torch\.distributed\.checkpoint"):
                call(tmp_path / "job.ckpt")

    run(script, 4)
    assert sorted(each.parent.name for each in tmp_path.glob("run/*/report.html")) == ["group-0", "group-1"]
