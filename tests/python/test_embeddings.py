"""Embeddings whose rows lie on the shards, held to PyTorch's own."""

import copy
import io
import math
import shutil
from pathlib import Path

import pytest
import torch
from networks import assert_close, device_type, drawn_on_cpu
from ranks import apart, die, hear, outcomes, results, tell
from torch import nn

import paceline
import paceline.torch

pytestmark = pytest.mark.wrapper

SAMPLES = Path(__file__).parents[1] / "samples"
IDS = 40


@drawn_on_cpu
class Recommender(nn.Module):
    def __init__(self, rule=None):
        """With no rule, it is PyTorch's own."""
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(7, 1)
        kinds = paceline.torch if rule else nn
        own = {"rule": rule} if rule else {}
        self.user = kinds.Embedding(IDS, 3, padding_idx=2, **own)
        self.history = kinds.EmbeddingBag(IDS, 4, mode="sum", **own)

    def forward(self, users, items, offsets, weights):
        return self.head(torch.cat([self.user(users), self.history(items, offsets, weights)], 1))


def loss_on(model, rank, step):
    draws = torch.Generator().manual_seed(100 * step + rank)
    offsets = torch.tensor([0, 0, 3, 5, 9, 10, 14, 18])
    users, items = (torch.randint(IDS, (n,), generator=draws, device="cpu").to(offsets.device) for n in (8, 20))
    weights = torch.rand(20, generator=draws, device="cpu").to(offsets.device)
    return (model(users, items, offsets, weights).flatten() - (users % 3)).square().mean()


def prepared(rule, consistency="bsp", **options):
    model = Recommender(rule)
    return paceline.torch.prepare(model, torch.optim.SGD(model.parameters(), 0.05), consistency, **options)


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_on(model, rank, step).backward()
        optimizer.step()


@torch.no_grad()
def everything(model):
    ids = torch.arange(IDS)
    return {
        **model.head.state_dict(prefix="head."),
        "user.weight": model.user(ids),
        "history.weight": model.history(ids[:, None]),
    }


@pytest.mark.parametrize(
    ("rule", "peer"), [(paceline.Sgd(0.3), torch.optim.SGD), (paceline.AdaGrad(0.3), torch.optim.Adagrad)]
)
def test_under_bsp_embeddings_train_as_pytorchs_own_do(rule, peer):
    def run(rank):
        model, optimizer = prepared(rule)
        start = copy.deepcopy(everything(model))
        train(model, optimizer, rank, range(30))
        return start, everything(model)

    (start, end), (_, other_end) = results(run, 2)

    def plain():
        reference = Recommender()
        reference.load_state_dict(start)
        optimizers = (
            torch.optim.SGD(reference.head.parameters(), 0.05),
            peer([reference.user.weight, reference.history.weight], 0.3),
        )
        for step in range(30):
            reference.zero_grad()
            ((loss_on(reference, 0, step) + loss_on(reference, 1, step)) / 2).backward()
            for optimizer in optimizers:
                optimizer.step()
        return reference.state_dict()

    assert_close([end, other_end], [apart(plain)] * 2)


def test_embeddings_are_saved_and_resumed_with_their_rules_state():
    def run(steps, file):
        def work(_):
            model, optimizer = prepared(paceline.Adam(0.1))
            model.job.resume(file)
            train(model, optimizer, 0, range(model.job.steps, steps))
            model.job.save(file, sharded=file.endswith("folder"))
            return everything(model), len(model.user.rows()[0])

        return work

    whole, count = results(run(12, "whole"), 1)[0]
    assert 20 < count < IDS
    for file in ("halves", "folder"):
        results(run(6, file), 2)
    shutil.copy(SAMPLES / "torch-v2.ckpt", "version 2")  # What those wrote.
    shutil.copy(SAMPLES / "torch-v5.ckpt", "version 5")
    shutil.copytree(SAMPLES / "torch-sharded-v5", "stored folder")
    for file in ("halves", "folder", "version 2", "version 5", "stored folder"):
        assert_close(results(run(12, file), 3)[2][0], whole)


@pytest.mark.parametrize("consistency", ["bsp", "ssp", "asp"])
def test_with_rows_on_rank_0_the_job_outlives_a_worker_and_takes_a_newcomer(consistency):
    def run(rank):
        options = {"coordinator": hear("address")} if rank == 3 else {"shards": 1}
        model, optimizer = prepared(paceline.AdaGrad(0.3), consistency, **options)
        step = 0
        while step < 150 or not Path("joined").exists():
            if (rank, step) == (1, 5):
                tell("address", model.job.coordinator)
                die()
            train(model, optimizer, rank, [step := step + 1])
            if rank == 3:
                tell("joined")
        model.job.sync()
        with torch.no_grad():
            return everything(model), float(sum(loss_on(model, 9, step) for step in range(20)) / 20)

    first, dead, *rest = results(run, 3, 1)
    assert dead is None and first[1] < 0.05
    for other, _ in rest:
        assert_close(other, first[0])


def test_embeddings_start_unalike_and_a_full_one_lets_the_step_end():
    def run():
        rule = paceline.Sgd(0.1)
        pair = [paceline.torch.Embedding(None, 2, rule=rule, shard_bytes=limit) for limit in (60, 0)]
        layers = nn.ModuleList([*pair, nn.Linear(1, 1)])
        _, optimizer = paceline.torch.prepare(layers, torch.optim.SGD(layers.parameters(), 0.1))
        first, second = (embedding(torch.tensor([-5, 2**40])) for embedding in pair)
        assert (first != second).all()
        (first + second).sum().backward()
        with pytest.raises(paceline.InputError, match="1 new rows were left out"):
            optimizer.step()
        torch.testing.assert_close(pair[1](torch.tensor([-5, 2**40])), second - 0.1)

    apart(run)


def cleared(model, optimizer, loss):
    for step in range(6):
        loss(step + 50).backward()
        (optimizer, model)[step % 2].zero_grad(set_to_none=step < 3)
        torch.autograd.grad(loss(step + 60), [each for each in model.parameters() if each.requires_grad])
        loss(step).backward()
        loss(step + 70).backward()
        optimizer.step()
        optimizer.zero_grad()


def frozen_for_a_while(model, optimizer, loss):
    for step in range(6):
        model.user.requires_grad_(step not in (2, 3))
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


def scheduled(model, optimizer, loss):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (0.1, 1, 0, 0.5, 2, 1, 1)[step])
    for step in range(6):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
        scheduler.step()


def scaled(model, optimizer, loss):
    scaler = torch.amp.GradScaler(device_type(), 1024, growth_interval=2)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(loss(step) * (math.inf if step == 3 else 1)).backward()
        if step == 4:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()


def clipped(model, optimizer, loss):
    def closure():
        optimizer.zero_grad()
        loss(step).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1

    for step in range(6):  # noqa: B007
        optimizer.step(closure)


def reloaded(model, optimizer, loss):
    start = copy.deepcopy(model.state_dict())
    for step in range(6):
        if step == 3:
            model.load_state_dict({name: value + (value != 0) / 4 for name, value in start.items()})
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


@pytest.mark.parametrize("script", [cleared, frozen_for_a_while, scheduled, scaled, clipped, reloaded])
@pytest.mark.parametrize(("consistency", "size", "fused"), [("bsp", 2, False), ("bsp", 1, True), ("ssp", 1, False)])
def test_a_scripts_habits_reach_the_rows_as_they_reach_pytorchs(script, consistency, size, fused):
    def run(rank):
        module, reference = Recommender(paceline.Sgd(0.05)), Recommender()
        optimizer = torch.optim.SGD(module.parameters(), 0.05, fused=fused)
        model, _ = paceline.torch.prepare(module, optimizer, consistency)
        reference.load_state_dict(start := model.state_dict())
        if script is clipped and size > 1:
            with pytest.raises(paceline.InputError, match="no worker knows the norm of its mean"):
                script(model, optimizer, lambda step: loss_on(model, rank, step))
            return assert_close(model.state_dict(), start, 0)
        script(model, optimizer, lambda step: loss_on(model, rank, step))

        def mean_loss(step):
            return sum(loss_on(reference, each, step) for each in range(size)) / size

        script(reference, torch.optim.SGD(reference.parameters(), 0.05), mean_loss)
        assert_close(everything(model), reference.state_dict())
        assert (reference.user.weight.cpu() - start["user.weight"].cpu()).abs().max() > 1e-4

    results(run, size)


@pytest.mark.parametrize("count", [IDS, None])
@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
def test_a_model_of_embeddings_alone_trains_and_is_used_after_its_job_and_elsewhere(consistency, count):
    def build():
        return paceline.torch.Embedding(count, 3, rule=paceline.Sgd(0.4))

    def run(rank):
        layer, ids = build(), torch.arange(IDS)
        model, optimizer = paceline.torch.prepare(layer, torch.optim.Adam(layer.parameters()), consistency)
        for _ in range(40):
            optimizer.zero_grad()
            (model(ids[rank:30:2]) - 1).square().sum().backward()
            optimizer.step()
        model.job.sync()
        with torch.no_grad():
            rows, twin = model(ids), copy.deepcopy(model)
            assert_close(rows[:30], torch.ones(30, 3))
            torch.save(model.state_dict(), file := io.BytesIO())
            model.job.close()
            assert_close([model(ids), twin(ids)], [rows, rows], 0)
            if count:
                assert type(layer.to_torch()) is nn.Embedding and torch.equal(layer.to_torch()(ids), rows)
        with pytest.raises(paceline.InputError, match="in no job, so it cannot be trained"):
            model(ids).sum().backward()
        return file.getvalue(), rows

    def elsewhere():
        state, ids = torch.load(io.BytesIO(saved)), torch.arange(IDS)
        fresh = [build(), *([nn.Embedding(IDS, 3)] if count else [])]
        for layer in fresh:
            layer.load_state_dict(state)
        seen = [layer(ids).detach() for layer in fresh]
        return [*seen, paceline.torch.prepare(fresh[0])[0](ids).detach()]

    saved, rows = results(run, 2)[1]
    assert_close(apart(elsewhere), [rows] * (3 if count else 2), 0)


def test_rows_that_one_rank_swaps_out_and_back_change_nothing():
    def run(rank, swaps):
        model, optimizer = prepared(paceline.Adam(0.1))
        train(model, optimizer, rank, range(3))
        if swaps and rank == 0:
            own = copy.deepcopy(model.state_dict())
            model.load_state_dict({name: value * 0 for name, value in own.items()})
            assert not everything(model)["history.weight"].any()
            model.load_state_dict(own)
        train(model, optimizer, rank, range(3, 6))
        return everything(model)

    assert_close(results(lambda rank: run(rank, True), 2), results(lambda rank: run(rank, False), 2), 0)


def test_what_embeddings_cannot_do_is_refused():
    def run():
        rule = paceline.Sgd(0.1)
        with pytest.raises(paceline.InputError, match="only from prepare"):
            loss_on(Recommender(rule), 0, 0)
        with pytest.raises(paceline.InputError, match="'history' lies on the shards, which needs bsp, ssp or asp"):
            prepared(rule, "switch")
        model, optimizer = prepared(rule)
        with pytest.raises(paceline.InputError, match="from 0 to 40, but there are 40"):
            model.user(torch.tensor([0, IDS]))
        with pytest.raises(RuntimeError, match="cannot load the embedding 'user': it has 3 rows"):
            model.load_state_dict(model.state_dict() | {"user.weight": torch.zeros(3, 3)})
        loss_on(model, 0, 0).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        with pytest.raises(paceline.InputError, match="set or clamped the gradient of 'history'"):
            optimizer.step()
        assert model.user.bfloat16()(torch.tensor([[1]])).dtype == torch.bfloat16

    apart(run)


def test_rows_follow_a_written_state_dict_and_a_new_optimizers_own_schedule():
    def run():
        layer, ids = paceline.torch.Embedding(3, 2, rule=paceline.Sgd(0.1)), torch.arange(3)
        model, _ = paceline.torch.prepare(layer, torch.optim.SGD(layer.parameters(), 0.001))
        model.state_dict()["weight"].fill_(7)
        model(ids).sum().backward()
        torch.optim.SGD(layer.parameters(), 0.5).step()
        assert_close(model(ids).detach(), torch.full([3, 2], 6.9))

    apart(run)


def test_rows_that_would_be_lost_or_left_out_of_an_average_are_refused(monkeypatch):
    def run():
        model, optimizer = prepared(paceline.Sgd(0.1))
        average = torch.optim.swa_utils.AveragedModel(model.module)
        train(model, optimizer, 0, range(2))
        average.update_parameters(model.module)
        with pytest.raises(paceline.InputError, match="average the entries of state_dict"):
            loss_on(average, 0, 0)
        with pytest.raises(paceline.InputError, match="stayed on the shards of a job that has ended"):
            paceline.torch.prepare(model.module, optimizer)

    monkeypatch.setattr(paceline.torch._embeddings, "_MOST_KEPT_SHARE", 0)
    apart(run)


def test_under_bsp_clipping_is_refused_before_it_bites_and_one_ranks_skipped_step_is_named():
    def run(rank):
        model, optimizer = prepared(paceline.Sgd(0.1))
        loss_on(model, rank, 0).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        with pytest.raises(paceline.InputError, match="no worker knows the norm of its mean"):
            optimizer.step()
        model, optimizer = prepared(paceline.Sgd(0.1), silence_seconds=3)
        if rank == 1:
            loss_on(model, rank, 0).backward()
        train(model, optimizer, rank, range(3))

    for error in outcomes(run, 2):
        assert isinstance(error, paceline.InputError) and "all ranks must skip the same steps" in str(error)


@pytest.mark.parametrize("resumes", [False, True])
def test_a_second_job_goes_on_at_the_lowered_rate_and_with_the_rules_state(resumes):
    rule = paceline.Sgd(0.3) if resumes else paceline.AdaGrad(0.3)

    def run(rank, is_split):
        model, optimizer = prepared(rule)
        optimizer.param_groups[0]["lr"] /= 10
        train(model, optimizer, rank, range(3))
        module = model.module
        if is_split and resumes:
            weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            module = Recommender(rule)
            optimizer = torch.optim.SGD(module.parameters(), 0.05)
            module.load_state_dict(weights)
            optimizer.load_state_dict(state)
        if is_split:
            model, _ = paceline.torch.prepare(module, optimizer)
        train(model, optimizer, rank, range(3, 6))
        return everything(model.module)

    assert_close(results(lambda rank: run(rank, True), 2), results(lambda rank: run(rank, False), 2))


@pytest.mark.parametrize("has_first", [False, True])
def test_a_later_optimizer_of_the_dense_parameters_steps_the_rows_too(has_first):
    def run(rank):
        module = Recommender(paceline.Sgd(0.3))
        model, _ = paceline.torch.prepare(module, torch.optim.SGD(module.head.parameters(), 1) if has_first else None)
        optimizer, scaler = torch.optim.SGD(module.head.parameters(), 0.05), torch.amp.GradScaler(device_type(), 64)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_on(model, rank, step)).backward()
            scaler.step(optimizer)
            scaler.update()
        return everything(module)

    def plain(rank):
        model, optimizer = prepared(paceline.Sgd(0.3))
        train(model, optimizer, rank, range(3))
        return everything(model.module)

    assert_close(results(run, 2), results(plain, 2))
