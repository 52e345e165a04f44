"""The wrapper changes nothing about a model that a script could see, while its job lasts and afterwards."""

import copy
import gc
import io
import os
import pickle
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch
from networks import alone, assert_all_equal, assert_close, batch, drawn_on_cpu, loss_of, mlp, prepared, sgd, train
from ranks import results, wait_for
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

import paceline
import paceline.torch

pytestmark = pytest.mark.wrapper


@drawn_on_cpu
class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale, self.temperature = mlp(), nn.Parameter(torch.ones(1)), 1.0
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, inputs):
        return self.layers(inputs) * self.scale / self.temperature


def test_names_and_attributes_are_the_models():
    def run(_):
        model, _ = prepared(module := Tempered())
        for listing in ("named_parameters", "named_buffers", "named_modules", "named_children"):
            assert list(getattr(model, listing)()) == list(getattr(module, listing)())
        assert model.get_parameter("scale") is model.get_parameter("module.scale") is module.scale
        model.temperature *= 0.5
        model.seen = torch.ones(1)
        assert (module.temperature, module.seen.item()) == (0.5, 1)
        weights = dict(model.named_parameters()) | {"scale": torch.zeros(1)}
        assert not torch.func.functional_call(model, weights, batch(0, 0)[0]).any()
        state = {name: value + 1 for name, value in module.state_dict().items()}
        for holder, prefix in ((model, ""), (nn.Sequential(model), "0.")):
            for ddps in ("module.", ""):
                module.scale.data.zero_()
                holder.load_state_dict({prefix + ddps + name: value for name, value in state.items()})
                assert_close(module.state_dict(), state, 0)

    results(run, 1)


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
def test_a_pickled_module_or_optimizer_holds_nothing_of_ours(consistency):
    def run(_):
        model, optimizer = prepared(mlp(), sgd, consistency)
        train(model, optimizer, [0], range(2))
        torch.save([model.module, model.state_dict()], file := io.BytesIO())
        assert b"paceline" not in file.getvalue() + pickle.dumps(optimizer)

    results(run, 1)


def test_pytorchs_own_tools_take_the_wrapper_for_the_model():
    def run(rank):
        model, optimizer = prepared(mlp())
        model, calls = nn.SyncBatchNorm.convert_sync_batchnorm(model), []
        train(model, optimizer, [rank], range(2))
        weights, state = copy.deepcopy(get_state_dict(model, optimizer))
        train(model, optimizer, [rank], [9])
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        model.register_state_dict_pre_hook(lambda *_: calls.append("save"))
        model.register_load_state_dict_post_hook(lambda *_: calls.append("load"))
        model.load_state_dict(tree_map(torch.clone, model.state_dict()))
        assert calls == ["save", "load"]
        return train(model, optimizer, [rank], range(2, 4))

    assert_close(results(run, 2), [alone([0, 1], range(4))] * 2)


def test_a_state_dict_answers_to_ddps_keys_and_may_be_given_them():
    def run(_):
        model, _ = prepared(mlp())
        state = copy.deepcopy(model.state_dict())
        assert state.pop("module.4.bias").shape == (5,) and "module.4.weight" in state.keys()  # noqa: SIM118
        del state["module.4.weight"]
        for key in list(state):
            state[f"module.{key}"] = state[key]
            del state[key]
        assert (
            str(state.keys()) == "odict_keys(['module.0.weight', 'module.0.bias', 'module.2.weight', 'module.2.bias'])"
        )
        assert model.load_state_dict(state, strict=False).missing_keys == ["4.weight", "4.bias"]

    results(run, 1)


def test_a_child_that_is_replaced_among_the_wrappers_own_is_the_models():
    def run(_):
        model, _ = prepared(mlp())
        model._modules["1"] = nn.ReLU()
        loss_of(model, 0, 0)
        assert isinstance(model.module[1], nn.ReLU)

    results(run, 1)


def test_a_copy_of_the_wrapper_is_trained_only_once_it_is_prepared():
    def run(rank):
        twin = copy.deepcopy(prepared(mlp())[0])
        with pytest.raises(paceline.InputError, match="trains a copy or pickle of the wrapper"):
            train(twin, sgd(twin), [rank], [0])
        loss_of(twin, rank, 0)
        return train(*prepared(twin.module), [rank], range(3))

    assert_close(results(run, 2), [alone([0, 1], range(3))] * 2)


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.005})
        for parameter in model.parameters():
            self.state[parameter]["master"] = parameter.detach().float() + 1e-4


def test_an_optimizer_keeps_its_objects_and_its_precision_as_it_takes_rank_0s_state():
    def run(rank):
        module = mlp(rank).bfloat16()
        optimizer = MasterWeights(module)
        groups, group, state = optimizer.param_groups, optimizer.param_groups[0], optimizer.state
        paceline.torch.prepare(module, optimizer)
        assert optimizer.param_groups is groups and groups[0] is group and optimizer.state is state
        return state[module[0].bias]["master"]

    assert_close(results(run, 2), [mlp()[0].bias.detach().bfloat16().float() + 1e-4] * 2, 0)


def test_a_frozen_teacher_may_be_wrapped_too_and_follow_its_student():
    def run(_):
        student, optimizer = prepared(mlp(), sgd, "ssp")
        teacher = paceline.torch.prepare(mlp(), None, "ssp")[0].requires_grad_(False)
        for step in range(5):
            teacher(batch(0, step)[0])
            train(student, optimizer, [0], [step])
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.data.copy_(new)
        assert_close(teacher.state_dict(), student.state_dict(), 0)

    results(run, 1)


def test_wrapped_again_in_ddp_it_trains_alike_under_bsp_and_is_refused_when_stale():
    def run(rank):
        with pytest.raises(paceline.InputError, match="being wrapped in DistributedDataParallel"):
            DistributedDataParallel(prepared(mlp(), sgd, "ssp")[0])
        model, optimizer = prepared(mlp())
        train(DistributedDataParallel(model), optimizer, [rank], range(5))
        return model.state_dict()

    assert_close(results(run, 2), [alone([0, 1], range(5))] * 2)


@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_a_cache_stays_each_ranks_own_and_a_buffer_may_grow(broadcast_buffers):
    def run(rank):
        module = Tempered()
        module.register_buffer("cache", torch.zeros(2), persistent=False)
        model, optimizer = prepared(module, broadcast_buffers=broadcast_buffers)
        with torch.inference_mode():
            module.cache = torch.ones(3 + rank)
        module.seen = torch.full([5000], 1.0 + rank)
        train(model, optimizer, [rank], range(3))
        unasked = module.seen[0].item()
        model.job.sync()
        return len(module.cache), unasked, module.seen[0].item()

    assert results(run, 2) == [(3, 1, 1), (4, 1 if broadcast_buffers else 2, 1)]


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
def test_a_forked_child_keeps_the_weights_and_gradients_of_its_moment(consistency):
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, consistency)
        if next(model.parameters()).is_cuda:  # No child can use a GPU's memory.
            model, optimizer = prepared(mlp().cpu(), sgd, consistency)
        with torch.device("cpu"):
            train(model, optimizer, [rank], range(2))
            bias = model.module[4].bias
            at_fork, (reading, writing) = (bias.tolist(), bias.grad.tolist()), os.pipe()
            if (child := os.fork()) == 0:
                os.read(reading, 1)
                os._exit((bias.tolist(), bias.grad.tolist()) != at_fork)
            train(model, optimizer, [rank], range(5))
        os.write(writing, b".")
        return os.waitpid(child, 0)[1]

    assert results(run, 2) == [0, 0]


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
@pytest.mark.parametrize("keeps_module", [False, True])
def test_a_job_that_is_dropped_or_replaced_frees_what_it_held(consistency, keeps_module):
    def run(rank):
        def files():
            return len(list(Path("/proc/self/fd").iterdir()))

        module, modules, most = mlp(), weakref.WeakSet(), None
        for _ in range(5):
            modules.add(module := module if keeps_module else mlp())
            model, optimizer = prepared(module, sgd, consistency)
            train(model, optimizer, [rank], range(2))
            most = most or files()
        wait_for(lambda: gc.collect() >= 0 and files() <= most and len(modules) == 1)
        old = model
        prepared(module)
        with pytest.raises(paceline.InputError, match="call the new wrapper"):
            loss_of(old, rank, 0)

    results(run, 2)


@pytest.mark.parametrize("is_alike", [True, False])
def test_a_frozen_base_is_not_copied_and_travels_only_if_it_differs(is_alike):
    def run(rank):
        module = mlp()
        torch.manual_seed(0 if is_alike else rank)
        module.base = nn.Parameter(torch.rand(2000, 4000).t(), requires_grad=False)  # 32 MB.
        module.base.data = module.base.data.contiguous()
        module.odd = nn.Parameter(torch.rand(3, 5).t().half(), requires_grad=False)
        sums = []
        original = paceline._core.Worker.send
        paceline._core.Worker.send = lambda *args: sums.append(1) or original(*args)
        tracemalloc.start()
        prepared(module)
        assert tracemalloc.get_traced_memory()[1] < 8e6
        assert (len(sums) > 60) == (rank == 0 and not is_alike)
        return module.base[::7], module.odd

    assert_all_equal(results(run, 2))


def test_stats_are_numbers_about_the_job():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "ssp", staleness=2)
        train(model, optimizer, [rank], range(10))
        model.job.sync()
        model.job.close()
        return model.job.stats()

    for stats in results(run, 2):
        assert {type(value) for value in stats.values()} == {int, float}
        assert [stats[name] for name in ("workers", "workers_lost", "steps", "samples")] == [2, 0, 10, 160]
        assert stats["bytes_pushed"] >= 10 * 4 * sum(each.numel() for each in mlp().parameters())
        assert stats["mean_staleness"] <= stats["max_staleness"] <= 2
        assert 0 < stats["wait_fraction"] < 1
        assert stats["own_samples_per_second"] * stats["seconds"] == pytest.approx(80)


def test_a_model_whose_job_has_failed_can_be_prepared_again():
    def run(rank):
        model, optimizer = prepared(mlp())
        with pytest.raises(paceline.InputError, match="some workers call"):
            model.job.sync() if rank == 0 else model.job.average(1)
        return train(*paceline.torch.prepare(model.module, optimizer), [rank], range(3))

    assert_close(results(run, 2), [alone([0, 1], range(3))] * 2)
