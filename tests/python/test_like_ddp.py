"""Under bsp, whatever a script does comes out as under DistributedDataParallel, or in one process."""

import contextlib
import copy
import io

import numpy as np
import pytest
import torch
from networks import (
    Transformer,
    adamw,
    alone,
    alone_on,
    assert_all_equal,
    assert_close,
    batch,
    beside_ddp,
    device_type,
    drawn_on_cpu,
    loss_of,
    mlp,
    normalised,
    prepared,
    sgd,
    train,
)
from ranks import apart, results
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline.torch

pytestmark = pytest.mark.wrapper


def held_to_ddp(build, optimizer, script, size=2, tolerance=1e-5, **ddp_settings):
    """`script(model, optimizer, rank)` trains. Rank 0 is compared, since DDP leaves the others their own buffers."""

    def run(rank):
        def state(model, optimizer):
            script(model, optimizer, rank)
            return model.module.state_dict()

        return beside_ddp(lambda: build(rank), optimizer, state, **ddp_settings)

    pairs = results(run, size)
    assert_close(*pairs[0], tolerance)
    assert_all_equal([ours for ours, _ in pairs])
    assert any(not torch.equal(value, pairs[0][0][name]) for name, value in build(0).state_dict().items())


def steps(count):
    return lambda model, optimizer, rank: train(model, optimizer, [rank], range(count))


@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize("build", [normalised, Transformer])
def test_a_hundred_steps_give_ddps_weights(build, optimizer):
    held_to_ddp(build, optimizer, steps(100))


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_three_workers_train_as_one_process_does_and_count_all_samples(transport):
    def run(rank):
        model, optimizer = prepared(mlp(rank), transport=transport)
        state = train(model, optimizer, [rank], range(20))
        torch.distributed.barrier()  # The script's own group still works.
        job = model.job
        assert (job.rank, job.place, job.workers, job.samples, job.steps) == (rank, rank, 3, 480, 20)
        assert job.average(torch.tensor(float(rank)), weight=rank) == 5 / 3
        return state

    for state in results(run, 3):
        assert_close(state, alone(range(3), range(20)))


def test_clipping_sees_the_whole_mean_gradient_even_across_a_sync():
    def script(model, optimizer, rank):
        for step in range(10):
            optimizer.zero_grad(set_to_none=step % 3 == 0)
            loss_of(model, rank, step).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            if hasattr(model, "job"):
                model.job.average(0)
            optimizer.step()

    held_to_ddp(mlp, sgd, script, size=3)


@pytest.mark.parametrize("quietly", [False, True])
def test_accumulation_with_a_remainder_equals_one_process(quietly):
    def script(model, optimizer, ranks):
        for step in range(11):
            ends_group = step % 4 == 3
            with model.no_sync() if quietly and not ends_group and len(ranks) == 1 else contextlib.nullcontext():
                (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
            if ends_group or step == 10:
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    expected = apart(lambda: script(reference := mlp(), sgd(reference), [0, 1]))
    for state in results(lambda rank: script(*prepared(mlp()), [rank]), 2):
        assert_close(state, expected)


def test_no_sync_sends_nothing():
    def run(rank):
        model, _ = prepared(mlp())
        with model.no_sync():
            loss_of(model, rank, 0).backward()
        reference = mlp()
        loss_of(reference, rank, 0).backward()
        assert_close(model.module[0].weight.grad, reference[0].weight.grad, 0)

    results(run, 2)


@drawn_on_cpu
class Branches(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.trunk = mlp(seed)
        self.trunk[0].requires_grad_(False)
        self.sometimes = nn.Linear(12, 5)
        self.never = nn.Linear(12, 5)
        self.empty = nn.Parameter(torch.zeros(0))
        self.takes_branch = False

    def forward(self, inputs):
        return self.trunk(inputs) + (self.sometimes(inputs) if self.takes_branch else 0)


def test_frozen_and_unused_parameters_need_no_flag_and_do_not_move():
    def script(model, optimizer, rank):
        for step in range(12):
            model.module.takes_branch = rank == 1 and step % 3 == 1
            train(model, optimizer, [rank], [step])
            assert (model.module.sometimes.weight.grad is not None) == (step % 3 == 1)
        assert model.module.never.weight not in optimizer.state
        assert_close(model.module.never.weight, Branches(0).never.weight, 0)
        assert_close(model.module.trunk[0].weight, Branches(0).trunk[0].weight, 0)

    held_to_ddp(Branches, adamw, script, find_unused_parameters=True)


@drawn_on_cpu
class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = mlp()
        self.twice = nn.Linear(97, 97)
        self.reentrant = reentrant

    def forward(self, inputs):
        hidden = self.layers[:2](inputs)
        for part in (self.twice, self.twice, self.layers[2:]):
            hidden = part(hidden) if self.reentrant is None else checkpoint(part, hidden, use_reentrant=self.reentrant)
        return {"logits": (hidden,)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_work_with_a_layer_that_is_in_two(reentrant):
    def script(model, optimizer, ranks):
        for step in range(5):
            optimizer.zero_grad(set_to_none=False)
            for inputs, labels in (batch(rank, step) for rank in ranks):
                (nn.functional.cross_entropy(model(inputs)["logits"][0], labels) / len(ranks)).backward()
            optimizer.step()
        return model.state_dict()

    expected = apart(lambda: script(reference := Checkpointed(None), sgd(reference), [0, 1]))
    for state in results(lambda rank: script(*prepared(Checkpointed(reentrant)), [rank]), 2):
        assert_close(state, expected)


@pytest.mark.parametrize("outside", [False, True])
def test_torch_compile_works_inside_and_outside_the_wrapper(outside):
    def run(rank):
        model, optimizer = prepared(mlp() if outside else torch.compile(mlp(), backend="aot_eager"))
        compiled = torch.compile(model, backend="aot_eager") if outside else model
        state = train(compiled, optimizer, [rank], range(5))
        compiled.load_state_dict(state)
        assert model.job.samples == 80
        return {name.removeprefix("_orig_mod."): value for name, value in state.items()}

    for state in results(run, 2):
        assert_close(state, alone([0, 1], range(5)))


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_parameters_get_gradients_of_their_type(precision):
    held_to_ddp(lambda seed: mlp(seed).to(precision), sgd, steps(3), tolerance=torch.finfo(precision).eps / 2)


def test_a_gradient_penalty_and_a_closure_work():
    def script(model, optimizer, rank):
        def closure():
            optimizer.zero_grad()
            inputs = batch(rank, 0)[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
            slope.square().mean().backward()

        for _ in range(5):
            optimizer.step(closure)

    held_to_ddp(mlp, sgd, script)


def test_an_overflow_on_one_worker_makes_all_skip_the_step():
    def script(model, optimizer, rank):
        scaler = torch.amp.GradScaler(device_type(), init_scale=1024, growth_interval=3)
        for step in range(8):
            optimizer.zero_grad()
            with torch.autocast(device_type(), torch.bfloat16):
                loss = loss_of(model, rank, step)
            scaler.scale(loss * (1e38 if (rank, step) == (1, 4) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == [1024, 1024, 2048, 2048, 1024, 1024, 1024, 2048][step]

    held_to_ddp(mlp, adamw, script)


def test_schedules_groups_and_manual_changes_are_the_scripts_own():
    def groups(model):
        return torch.optim.SGD([{"params": model[0].parameters(), "lr": 0.3}, {"params": model[2:].parameters()}], 0.1)

    def script(model, optimizer, rank):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], total_steps=20)
        train(model, optimizer, [rank], range(10), scheduler)
        optimizer.param_groups[1]["weight_decay"] = 0.5
        train(model, optimizer, [rank], range(10, 19), scheduler)

    held_to_ddp(mlp, groups, script)


@pytest.mark.parametrize("counts", [(3, 9, 6), (9, 3, 6)])
def test_workers_with_unequal_numbers_of_batches_all_finish(counts):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw)
        for epoch in (0, 10):
            train(model, optimizer, [rank], range(epoch, epoch + counts[rank]))
            if epoch == 0:
                model.job.sync()
        return model.state_dict(), model.job.samples

    batches = [[(rank, step) for rank in range(3) if step % 10 < counts[rank]] for step in [*range(9), *range(10, 19)]]
    state, samples = results(run, 3)[counts.index(9)]
    assert_close(state, alone_on(batches, adamw))
    assert samples == 2 * 18 * 8


def test_the_order_of_declaring_is_no_matter():
    class Parts(nn.ModuleDict):
        def forward(self, inputs):
            return self["last"](self["first"](inputs))

    def run(rank):
        layers = mlp(rank)
        parts = [("first", layers[:2]), ("last", layers[2:])]
        model = Parts(parts if rank == 0 else reversed(parts))
        optimizer = adamw(model)
        train(model, optimizer, [0, 1], [0])  # So that there is state to hand over.
        train(*paceline.torch.prepare(model, optimizer), [rank], range(1, 5))
        return layers.state_dict()

    for state in results(run, 2):
        assert_close(state, alone([0, 1], range(5), adamw))


def test_forked_data_loaders_change_nothing():
    def run(rank):
        model, optimizer = prepared(mlp())
        for epoch in range(2):
            for step in torch.utils.data.DataLoader(range(5), None, num_workers=2, multiprocessing_context="fork"):
                train(model, optimizer, [rank], [5 * epoch + step])
        return model.state_dict()

    for state in results(run, 2):
        assert_close(state, alone([0, 1], range(10)))


@pytest.mark.parametrize("consistency", ["bsp", "asp"])
def test_the_wrapper_has_the_models_keys_and_attributes_and_can_be_copied(consistency):
    def run(_):
        model, optimizer = prepared(normalised(), sgd, consistency)
        train(model, optimizer, [0], range(2))
        assert list(model.state_dict()) == list(normalised().state_dict())
        assert model.append == model.module.append
        file = io.BytesIO()
        torch.save(model, file)
        for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            twin.load_state_dict(normalised(1).state_dict())
            train(twin, sgd(twin), [0], range(2))
            assert not hasattr(twin, "job")
        assert (model.job.steps, model.job.samples) == (2, 16)
        model.job.close()
        return train(model, optimizer, [0], range(2, 4))

    def plain():
        reference = normalised()
        optimizer = sgd(reference)
        optimizer.param_groups[0]["nesterov"] = consistency == "asp"
        train(reference, optimizer, [0], range(2))
        optimizer.param_groups[0]["nesterov"] = False
        return train(reference, optimizer, [0], range(2, 4))

    assert_close(results(run, 0, outsiders=1)[0], apart(plain))


def test_a_sync_repairs_weights_that_have_drifted_and_says_so(caplog):
    def run(rank):
        model, optimizer = prepared(mlp())
        optimizer.param_groups[0]["lr"] = np.float64(0.05)
        train(model, optimizer, [rank], range(2))
        model.module[2].weight.data[3, 4] += rank
        model.job.sync()
        assert ("had drifted" in caplog.text) == (rank == 1)
        return model.state_dict()

    assert_close(results(run, 2)[1], alone([0, 1], range(2)))


def test_slips_that_could_pass_unseen_are_warned_of(caplog):
    def run(rank):
        model, optimizer = prepared(mlp())
        train(model.module, optimizer, [rank], [0])
        assert "no call of the wrapped model" in caplog.text
        with pytest.raises(paceline.InputError, match="counts calls of the wrapped model"):
            _ = model.job.samples
        torch.distributed.barrier()
        if rank == 0:
            model.job.save("alone")
            assert "without calling job.save()" in caplog.text

    results(run, 2)
