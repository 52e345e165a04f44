"""The modes in which a worker pushes the change that its optimizer made."""

import math
import time

import pytest
import torch
from networks import adamw, alone, assert_all_equal, assert_close, batch, loss_of, mlp, normalised, prepared, sgd, train
from ranks import apart, hear, results, tell, wait_for
from torch import nn

pytestmark = pytest.mark.wrapper

MODES = ["bsp", "ssp", "dssp", "asp", "switch", "local-sgd", "diloco", "streaming-diloco", "gossip"]


@pytest.mark.parametrize("consistency", MODES)
def test_all_begin_from_rank_0s_model_learn_and_end_alike(consistency):
    def run(rank):
        model, optimizer = prepared(normalised(rank), sgd, consistency, switch_latest=200)
        assert_close(model.state_dict(), normalised(0).state_dict(), 0)
        for step in range(45):
            inputs, labels = batch(rank, step, 16)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs + rank / 4), labels).backward()  # Each sees other data.
            optimizer.step()
        statistics = model.module[2].running_mean.clone()
        model.job.sync()
        assert model.job.samples == 3 * 45 * 16
        assert rank != 0 or torch.equal(model.module[2].running_mean, statistics)
        inputs, labels = batch(9, 9, 500)
        assert (model.eval()(inputs).argmax(1) == labels).float().mean() > 0.6
        return model.state_dict()

    assert_all_equal(results(run, 3))


@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_asp_with_one_worker_and_no_correction_is_plain_training(optimizer):
    (state,) = results(lambda _: train(*prepared(mlp(), optimizer, "asp", correction="none"), [0], range(50)), 1)
    assert_close(state, alone([0], range(50), optimizer))


@pytest.mark.parametrize(("optimizer", "last_scale"), [(sgd, 1 / 3), (adamw, 1 / math.sqrt(3))])
def test_a_single_push_is_the_optimizers_change_scaled(optimizer, last_scale):
    script = [0, 1, 2, 0, 0, 2, 1, 1, 0] + [1] * 110 + [2, 1]

    def run(rank):
        model, own = prepared(mlp(), optimizer, "asp", look_ahead=0)
        for turn in (turn for turn, taker in enumerate(script) if taker == rank):
            if turn > 0:
                hear(f"turn-{turn - 1}")
            train(model, own, [rank], [turn])
            tell(f"turn-{turn}")
        model.job.sync()
        assert own.param_groups[0]["weight_decay"] == own.defaults["weight_decay"]
        assert not own.param_groups[0].get("nesterov")
        return model.state_dict()

    def plain():
        copies = [mlp() for _ in range(3)]
        optimizers = [optimizer(copy) for copy in copies]
        expected = mlp().state_dict()
        for turn, rank in enumerate(script):
            scale = 1 / 3 + (last_scale - 1 / 3) * min(script[: turn + 1].count(rank) / 100, 1)
            # Nesterov's step for SGD; for AdamW, the decay of a third of a round.
            settings = {"nesterov": True} if optimizer is sgd else {"weight_decay": 0.1 / 3 / scale}
            optimizers[rank].param_groups[0].update(settings)
            before = {name: value.clone() for name, value in copies[rank].state_dict().items()}
            for name, value in train(copies[rank], optimizers[rank], [rank], [turn]).items():
                expected[name] += scale * (value - before[name])
            copies[rank].load_state_dict(expected)
        return expected

    assert_close(results(run, 3)[0], apart(plain))


@pytest.mark.parametrize(("optimizer", "push_scale"), [(adamw, None), (sgd, None), (sgd, 1)])
def test_once_the_others_have_left_a_push_is_scaled_for_one_worker(optimizer, push_scale):
    def run(rank):
        model, own = prepared(mlp(), optimizer, "asp", correction="none", push_scale=push_scale, shards=1)
        if rank > 0:
            return model.job.close()
        wait_for(lambda: model.job._session.worker.live_workers == 1)
        return train(model, own, [0], range(5))

    assert_close(results(run, 3)[0], alone([0], range(5), optimizer))


@pytest.mark.parametrize(
    ("consistency", "settings", "momentum"),
    [
        ("local-sgd", {}, lambda _: 0),
        ("diloco", {}, lambda update: 0.5 * min(update / 30, 1)),
        ("diloco", {"outer_lr": 0.7, "outer_momentum": 0.9}, lambda _: 0.9),
    ],
)
def test_local_steps_push_the_mean_change(consistency, settings, momentum):
    length = 10 if settings else 130

    def run(rank):
        model, optimizer = prepared(mlp(), adamw, consistency, local_steps=4, **settings)
        train(model, optimizer, [rank], range(length))
        model.job.sync()  # It pushes the last two.
        return model.state_dict()

    def plain():
        shared, copies = mlp(), [mlp(), mlp()]
        optimizers = [adamw(copy) for copy in copies]
        outer = torch.optim.SGD(shared.parameters(), settings.get("outer_lr", 1), 0.5, nesterov=True)
        for update, first in enumerate(range(0, length, 4), 1):
            outer.param_groups[0]["momentum"], steps = momentum(update), range(first, min(first + 4, length))
            for rank, copy in enumerate(copies):
                copy.load_state_dict(shared.state_dict())
                train(copy, optimizers[rank], [rank], steps)
            for weight, *theirs in zip(shared.parameters(), *(copy.parameters() for copy in copies), strict=True):
                weight.grad = (weight - sum(theirs) / 2).detach()
            outer.step()
        return shared.state_dict()

    assert_close(results(run, 2)[1], apart(plain))


def test_ssp_lets_a_worker_lead_by_its_bound_and_no_more():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "ssp", staleness=2)
        if rank == 1:
            hear("did-1")
            time.sleep(0.3)
            tell("started")
        for step in range(4):
            train(model, optimizer, [rank], [step])
            if rank == 0:
                tell(f"did-{step}")
                assert step < 2 or hear("started") == ""
                assert step < 2 or model.job.samples > 8 * (step + 1)

    results(run, 2)


def test_fast_and_slow_workers_share_one_schedule_and_end_together():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "asp")
        job = model.job
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: max(0, 1 - job.samples / 800))
        while job.samples < 800:
            if rank == 1 and job.steps == 1:
                hear("done")
            train(model, optimizer, [rank], [job.steps], scheduler)
        tell(f"done{rank or ''}")
        job.sync()
        return job.steps, job.samples, optimizer.param_groups[0]["lr"]

    (fast, samples, rate), (slow, *same) = results(run, 2)
    assert slow <= 2
    assert [samples, rate] == same == [8 * (fast + slow), 0]


def test_parameters_stay_in_place_or_may_be_moved_and_other_precisions_follow():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "ssp", staleness=0)
        places = [parameter.data_ptr() for parameter in model.parameters()]
        train(model, optimizer, [rank], range(3))
        assert places == [parameter.data_ptr() for parameter in model.parameters()]
        model.module[0].weight.data = model.module[0].weight.data.clone()
        moved = train(model, optimizer, [rank], range(3, 6))
        model.job.sync()

        half, optimizer = prepared(mlp().bfloat16(), sgd, "ssp", staleness=0)
        train(half, optimizer, [rank], range(6))
        half.job.sync()
        assert_close({name: value.float() for name, value in half.state_dict().items()}, moved, 0.01)
        assert (moved["0.weight"] - mlp()[0].weight).abs().max() > 0.02
        return moved, half.state_dict()

    assert_all_equal(results(run, 2))


def test_a_nan_is_refused_and_leaves_weights_and_moments_finite():
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "asp")
        for step in range(4):
            optimizer.zero_grad()
            (loss_of(model, rank, step) * (math.nan if (rank, step) == (1, 1) else 1)).backward()
            optimizer.step()
            moments = [value for state in optimizer.state.values() for value in state.values()]
            assert all(value.isfinite().all() for value in (*model.parameters(), *moments))

    results(run, 2)


@pytest.mark.parametrize("loaders", [(0, 1), (1,)])
def test_loading_weights_after_prepare_gives_them_to_the_job(loaders):
    def run(rank):
        model, optimizer = prepared(mlp(), lambda model: torch.optim.SGD(model.parameters(), 0), "asp")
        if rank in loaders:
            model.load_state_dict(mlp(7).state_dict())
        wait_for(lambda: torch.equal(train(model, optimizer, [rank], [0])["4.bias"], mlp(7)[4].bias))
        model.job.sync()
        return model.state_dict()

    assert_all_equal([mlp(7).state_dict(), *results(run, 2)])


def test_an_optimizer_whose_step_calls_its_bases_pushes_once():
    class Shifting(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data += 0.01

    def shifting(model):
        sgd(model)  # PyTorch gives a class its hooks when it is first used.
        return Shifting(model.parameters(), 0.1)

    (state,) = results(lambda _: train(*prepared(mlp(), shifting, "asp"), [0], range(5)), 1)
    assert_close(state, alone([0], range(5), shifting))


def test_switch_is_bsp_until_the_reported_loss_settles():
    losses = [4, 2, 1, 0.99, 0.98, 0.5, 9]

    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "switch", switch_window=2)
        modes = []
        for step, loss in enumerate(losses):
            train(model, optimizer, [rank], [step])
            assert model.job.report(loss * 2 * rank) == loss
            modes.append(model.job.consistency)
            if step == 4:
                assert_close(model.state_dict(), alone([0, 1], range(5), adamw))
        assert modes == ["bsp"] * 4 + ["asp"] * 3
        assert model.job.samples == 16 * len(losses)
        assert {int(state["step"]) for state in optimizer.state.values()} == {len(losses)}
        if rank == 0:
            train(model, optimizer, [rank], range(5))  # Under bsp it could not.
            tell("alone")
        hear("alone")

    results(run, 2)


@pytest.mark.parametrize(
    ("settings", "reports", "synchronous_steps"),
    [({}, False, 100), ({"switch_latest": 80}, False, 5), ({"switch_earliest": 1680}, False, 105), ({}, True, 110)],
)
def test_switch_needs_no_reported_loss_but_waits_for_those_of_a_script_that_has_one(
    settings, reports, synchronous_steps
):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "switch", **settings)
        modes = []
        for step in range(110):
            train(model, optimizer, [rank], [step])
            modes.append(model.job.consistency)
            if reports and step == 99:
                model.job.report(1)
        assert modes == ["bsp"] * synchronous_steps + ["asp"] * (110 - synchronous_steps)

    results(run, 2)


def test_a_first_report_after_such_a_switch_is_told_that_it_is_too_late(caplog):
    def run(rank):
        model, optimizer = prepared(mlp(), adamw, "switch")
        train(model, optimizer, [rank], range(101))
        assert "too late" not in caplog.text
        model.job.report(1)
        assert "too late to decide the switch" in caplog.text

    results(run, 2)


def test_changes_between_steps_are_pushed_too():
    def script(model, optimizer):
        layers = getattr(model, "module", model)
        second = torch.optim.SGD(layers[0].parameters(), 0.1)
        for step in range(10):
            second.zero_grad()
            with torch.no_grad():
                layers[4].weight.clamp_(-0.05, 0.05)
            if step == 5:
                layers[2].load_state_dict(mlp(3)[2].state_dict())
            train(model, optimizer, [0], [step])
            second.step()
        return model.state_dict()

    def first(model):
        return sgd(model[2:])

    (state,) = results(lambda _: script(*prepared(mlp(), first, "asp", correction="none")), 1)
    assert_close(state, apart(lambda: script(reference := mlp(), first(reference))))


def test_weights_that_one_rank_swaps_out_and_back_call_no_sync():
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, "asp")
        if rank == 0:
            own = {name: value.clone() for name, value in model.state_dict().items()}
            model.load_state_dict(mlp(5).state_dict())
            model.load_state_dict(own)
            train(model, optimizer, [rank], [0])
            tell("stepped")
        hear("stepped")

    results(run, 2)


def test_a_step_that_raises_does_not_stop_later_pushes():
    def run(_):
        model, optimizer = prepared(mlp(), sgd, "asp")
        hook = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(model, optimizer, [0], [0])
        hook.remove()
        train(model, optimizer, [0], range(3))
        return model.job.steps, model.job.samples, optimizer.param_groups[0]["nesterov"]

    assert results(run, 1) == [(3, 32, False)]
