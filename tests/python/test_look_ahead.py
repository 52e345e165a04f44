"""Stale workers take their gradients at a prediction, and a script saves and evaluates only the stored weights."""

import copy
import gc
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import adamw, assert_close, batch, loss_of, mlp, prepared, sgd, train
from ranks import apart, die, hear, results, tell, wait_for
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

import paceline
import paceline.torch

pytestmark = pytest.mark.wrapper

STEPS = 4


def flat(state):
    return parameters_to_vector(state.values() if isinstance(state, dict) else state.parameters()).detach().clone()


def put(values, model):
    for parameter, part in zip(
        model.parameters(), values.split([each.numel() for each in model.parameters()]), strict=True
    ):
        parameter.data.copy_(part.view_as(parameter))


def plain(steps=STEPS, ahead=2, optimizer=adamw):
    """The stored weights and the last read, when one of two workers steps and its changes count whole."""
    model = mlp()
    own, stored = optimizer(model), flat(model)
    if optimizer is adamw:
        own.param_groups[0]["weight_decay"] /= 2
    for step in range(steps):
        read = flat(model)
        change = flat(train(model, own, [0], [step])) - read
        stored += change
        nn.utils.vector_to_parameters(stored + ahead * change, model.parameters())
    return stored, flat(model)


def beside_an_idle_rank(script, optimizer=adamw, **settings):
    Path("done").unlink(missing_ok=True)

    def run(rank):
        model, own = prepared(mlp(), optimizer, "asp", push_scale=1, **settings)
        try:
            return script(model, own) if rank == 0 else hear("done")
        finally:
            tell("done")

    return results(run, 2)[0]


def steps(model, optimizer, numbers=range(STEPS)):
    for step in numbers:
        optimizer.zero_grad()
        loss_of(model, 0, step).backward()
        optimizer.step()


def seen_by_a_pass(model, call, mode=torch.no_grad):
    seen = []
    hook = model.module[0].register_forward_pre_hook(lambda *_: seen.append(flat(model)))
    with mode():
        call(batch(0, 0)[0])
    hook.remove()
    return seen[0]


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    assert b"_weight_uses" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def after(call):
    return lambda model: (call(model), flat(model))[1]


USES = {
    "the wrapper's state_dict": lambda model: flat(model.state_dict()),
    "the module's state_dict": lambda model: flat(model.module.state_dict()),
    "a layer's state_dict": after(lambda model: model.module[2].state_dict()),
    "a copy of the wrapper": lambda model: flat(copy.deepcopy(model)),
    "a copy of the module": lambda model: flat(copy.deepcopy(model.module)),
    "a pickle": lambda model: flat(reloaded(model.module)),
    "a layer's pickle": after(lambda model: pickle.dumps(model.module[0])),
    "eval": after(lambda model: model.eval()),
    "the module's eval": after(lambda model: model.module.eval()),
    "a layer's eval": after(lambda model: model.module[2].eval()),
    "a pass without gradients": lambda model: seen_by_a_pass(model, model),
    "the module's in inference mode": lambda model: seen_by_a_pass(model, model.module, torch.inference_mode),
}
if hasattr(torch.jit, "script"):
    USES["TorchScript"] = lambda model: flat(torch.jit.script(model.module))


def test_every_use_gets_the_stored_weights_and_the_next_batch_the_prediction_again():
    def script(model, optimizer):
        seen = {}
        for step, (name, use) in enumerate(USES.items()):
            steps(model.train(), optimizer, [step])
            seen[name] = flat(model), use(model)
        return seen

    expected = apart(lambda: [plain(count + 1) for count in range(len(USES))])
    for (name, got), (stored, read) in zip(beside_an_idle_rank(script).items(), expected, strict=True):
        assert (stored - read).abs().max() > 1e-3
        assert_close({name: got}, {name: (read, stored)})


@pytest.mark.parametrize("end", ["sync", "close", "drop", "save"])
def test_a_job_ends_with_the_stored_weights_in_a_plain_module(end):
    def run(rank):
        network = mlp()
        attributes = [set(vars(each)) for each in network.modules()]
        model, optimizer = prepared(network, adamw, "asp", push_scale=1, shards=1)
        if rank == 0:
            steps(model, optimizer)
        if end == "drop" and rank == 0:
            del model, optimizer
            gc.collect()
            wait_for(lambda: torch.allclose(flat(network).cpu(), stored, atol=1e-5, rtol=0))
            network.eval()
            tell("done")
        elif end in ("close", "drop"):
            model.job._session.leave() if rank == 0 else hear("done")
            tell("done")
        else:
            model.job.sync() if end == "sync" else model.job.save("saved")
        assert [set(vars(each)) for each in network.modules()] == attributes
        assert not network._forward_pre_hooks
        return flat(network)

    stored, _ = apart(plain)
    assert_close(results(run, 2)[0], stored)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), 0.001)


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize(
    ("optimizer", "settings", "ahead"),
    [
        (adamw, {"look_ahead": 0}, 0),
        (adamw, {"look_ahead": 0.5}, 0.5),
        (adamw, {"correction": "none"}, 0),
        (rmsprop, {}, 0),
        (plain_sgd, {}, 0),
        (plain_sgd, {"look_ahead": 3}, 3),
    ],
)
def test_by_default_it_is_for_adaptive_optimizers_with_momentum(optimizer, settings, ahead):
    got = beside_an_idle_rank(lambda model, own: (steps(model, own), flat(model))[1], optimizer, **settings)
    assert_close(got, apart(lambda: plain(ahead=ahead, optimizer=optimizer))[1])


def test_one_worker_reads_no_prediction():
    def run(_):
        model, optimizer = prepared(mlp(), adamw, "asp", look_ahead=2)
        steps(model, optimizer)
        return flat(model), flat(train(reference := mlp(), adamw(reference), [0], range(STEPS)))

    assert_close(*results(run, 1)[0])


def test_a_teachers_pass_and_a_checkpointed_one_are_parts_of_the_step():
    def script(model, optimizer):
        steps(model, optimizer)
        read, inputs = flat(model), batch(0, 0)[0].requires_grad_()
        loss = checkpoint(model, inputs, use_reentrant=True).sum() + model(inputs).sum()
        assert torch.equal(seen_by_a_pass(model, model), read)
        loss.backward()

    beside_an_idle_rank(script)


def test_a_save_between_the_passes_or_before_the_step_changes_no_gradient():
    def script(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = loss_of(model, 0, step)
            saved = flat(model.state_dict())
            loss.backward()
            assert torch.equal(flat(model.state_dict()), saved)
            optimizer.step()
        return saved, flat(model)

    saved, read = beside_an_idle_rank(script)
    assert_close(saved, apart(lambda: plain(STEPS - 1))[0])
    assert torch.equal(read, beside_an_idle_rank(lambda model, own: (steps(model, own), flat(model))[1]))


def test_backups_and_swapped_weights_around_an_evaluation_are_no_edits():
    def script(model, optimizer):
        for step in range(STEPS):
            steps(model.train(), optimizer, [step])
            backup = [parameter.detach().clone() for parameter in model.parameters()]
            swapped = list(model.parameters())[: 2 * step]
            for parameter in swapped:
                parameter.data.fill_(1)
            model.eval()
            assert all((parameter == 1).all() for parameter in swapped)
            for parameter, old in zip(model.parameters(), backup, strict=True):
                parameter.data.copy_(old)
        steps(model.train(), optimizer, [STEPS])  # An edit would wait here for the idle rank.
        return flat(model.state_dict())

    assert_close(beside_an_idle_rank(script), apart(lambda: plain(STEPS + 1))[0])


@pytest.mark.parametrize("swaps", [False, True])
def test_a_backup_of_the_prediction_that_is_put_back_is_not_saved(swaps):
    def script(model, optimizer):
        steps(model, optimizer)
        backup = flat(model)
        if swaps:
            put(torch.ones_like(backup), model)
        model.eval()
        assert (flat(model.state_dict()) == 1).all() == swaps
        put(backup, model)
        return flat(model.state_dict())

    assert_close(beside_an_idle_rank(script), apart(plain)[0])


def test_a_backup_takes_back_other_weights_that_the_job_has_saved():
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "asp", push_scale=1)
        if rank == 0:
            steps(model, optimizer)
            backup = flat(model)
            put(torch.ones_like(flat(model.eval())), model)
        model.job.save("average")
        assert (flat(model) == 1).all()
        if rank == 0:
            put(backup, model)
        model.job.sync()
        return flat(model)

    assert_close(results(run, 2)[1], apart(plain)[0])


def test_beside_an_edited_number_the_stored_ones_are_saved():
    def script(model, optimizer):
        steps(model, optimizer)
        read = flat(model)
        model.module[0].weight.data[0, 0] = read[0] = 7
        saved = flat(model.state_dict())
        model.job._steps.look_ahead.show_prediction()
        assert torch.equal(flat(model), read)
        return saved

    stored, _ = apart(plain)
    stored[0] = 7
    assert_close(beside_an_idle_rank(script), stored)


@pytest.mark.parametrize("use", ["eval", "pass"])
def test_a_module_that_was_compiled_before_prepare_is_watched_too(use):
    def run(rank):
        network = mlp()
        model, optimizer = prepared(torch.compile(network, backend="eager"), adamw, "asp", push_scale=1)
        if rank == 1:
            return hear("done")
        steps(model, optimizer)
        with torch.no_grad():
            network.eval() if use == "eval" else network(batch(0, 0)[0])
        tell("done")
        return flat(network)

    assert_close(results(run, 2)[0], apart(plain)[0])


def test_a_mask_after_each_step_turns_it_off_and_says_so(caplog):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "ssp", staleness=1)
        weight = model.module[2].weight
        for step in range(200):
            steps(model, optimizer, [step])
            largest = float(weight.data[::2].abs().max())
            weight.data[::2] = 0
        assert caplog.text.count("edits '2.weight' in every step") == 1
        assert not model.state_dict()["2.weight"][::2].any()
        model.job.sync()
        return largest

    assert max(results(run, 2)) < 0.1


@pytest.mark.parametrize("constraint", ["mask", "unit rows", "none"])
def test_a_constraint_within_the_optimizers_step_stays_stable(constraint, caplog):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "ssp", staleness=1)
        weight = model.module[2].weight.data

        def constrain(*_):
            if constraint == "mask" and model.job.steps > 20:
                weight[::2] = 0
            elif constraint == "unit rows":
                weight.div_(weight.norm(dim=1, keepdim=True))

        optimizer.register_step_post_hook(constrain)
        steps(model, optimizer, range(150))
        model.job.sync()
        assert caplog.text.count("mask or project '2.weight'") == (constraint != "none")
        assert constraint != "mask" or weight[::2].abs().max() < 1e-3
        assert constraint != "unit rows" or (weight.norm(dim=1) - 1).abs().max() < 0.02

    results(run, 4)


def test_steps_that_are_not_pushed_yet_stay_when_the_stored_weights_are_read():
    def script(uses):
        def run(model, optimizer):
            for step in range(6):
                steps(model, optimizer, [step])
                if step == 2:
                    before, saved = flat(model), uses and flat(model.state_dict())
                    assert not uses or (before - saved).abs().max() > 1e-3
            return flat(model.state_dict())

        return run

    settings = {"local_steps": 2, "look_ahead": 1}
    with_use = beside_an_idle_rank(script(True), sgd, **settings)
    assert_close(with_use, beside_an_idle_rank(script(False), sgd, **settings))


def test_a_script_can_still_save_when_its_job_has_failed(caplog):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "asp", replicas=1)
        if rank == 0:
            hear("stepped")
            die()
        steps(model, optimizer)
        read = flat(model)
        tell("stepped")
        with pytest.raises(paceline.Error):
            wait_for(lambda: model.job._member.shared.table.push(0) is None)
        assert torch.equal(flat(model.state_dict()), read)
        assert "keeps its last look-ahead" in caplog.text

    results(run, 2)


@pytest.mark.parametrize("compression", ["bf16", "top-k"])
def test_with_a_codec_the_stored_weights_come_whole(compression):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "asp", compression=compression)
        if rank == 0:
            steps(model, optimizer, range(3))
            model.state_dict()
            steps(model, optimizer, range(3, 6))
        read, saved = flat(model), flat(model.state_dict())
        model.job.sync()
        assert rank == 1 or (torch.equal(saved, flat(model)) and not torch.equal(read, saved))

    results(run, 2)


def test_a_table_reads_ahead_and_its_stored_weights_on_demand():
    def run(rank):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": np.zeros(3)}, paceline.Sgd(lr=2), "asp", look_ahead=3)
            if rank == 0:
                assert table.push_pull({"w": np.ones(3)}).looked_ahead
                assert table.weights["w"].tolist() == [-4] * 3
                assert not table.pull_stored().looked_ahead
                assert table.weights["w"].tolist() == [-1] * 3
            worker.sync()
            with pytest.raises(paceline.InputError, match="the rule Add"):
                worker.dense("counts", {"w": np.zeros(3)}, consistency="asp", look_ahead=1)

    results(run, 2)
