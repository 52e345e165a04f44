"""paceline.accelerate.Accelerator beside the stock one."""

import copy
import os
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.local_sgd import LocalSGD
from launched import assert_all_close, launched, take_turns, weights_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline.accelerate

STOCK = None


def accelerator_of(options, **settings):
    kind = accelerate.Accelerator if options is STOCK else paceline.accelerate.Accelerator
    return kind(cpu=True, **settings, **options or {})


def samples(count):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs[:, :1] * inputs[:, 1:2] + inputs[:, 2:3], torch.arange(count))


def prepared(accelerator):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 40)
    return accelerator.prepare(model, optimizer, scheduler, DataLoader(samples(80), 4, shuffle=True))


def train(accelerator, model, optimizer, scheduler, batches, after_batch=lambda: None):
    seen = []
    for inputs, targets, ids in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := nn.functional.mse_loss(model(inputs), targets))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        seen.append((ids.tolist(), scheduler.get_last_lr()))
        accelerator.log({"loss": loss.item()}, step=len(seen))
        after_batch()
    return seen


@pytest.mark.parametrize("precision", ["no", "bf16", "a loss scaler"])
def test_bsp_ends_as_stock_accelerate_does_also_when_resumed_within_an_epoch(precision):
    def run(options, resumes=False):
        def script(_):
            data = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
            settings = {"gradient_accumulation_steps": 4, "dataloader_config": data}
            accelerator = accelerator_of(options, mixed_precision="no" if precision == "no" else "bf16", **settings)
            if precision == "a loss scaler":  # Accelerate makes one only for a GPU.
                accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            *parts, loader = prepared(accelerator)
            batches, seen = iter(range(1, 99)), []
            if resumes:
                accelerator.load_state("state")
            for epoch in range(resumes, 3):
                rest = accelerator.skip_first_batches(loader, 4) if resumes and epoch == 1 else loader
                loader.set_epoch(epoch), rest.set_epoch(epoch)
                seen += train(
                    accelerator, *parts, rest, lambda: resumes or next(batches) != 14 or accelerator.save_state("state")
                )
            accelerator.wait_for_everyone()
            model = accelerator.unwrap_model(parts[0])
            assert type(model) is nn.Sequential
            return dict(model.named_parameters()), seen[-16:]

        return launched(script, 2)

    stock, unbroken, resumed = run(STOCK), run({}), run({}, resumes=True)
    assert [each[1] for each in resumed] == [each[1] for each in unbroken] == [each[1] for each in stock]
    assert_all_close([each[0] for each in resumed + unbroken], stock[0][0])


def test_stale_ranks_run_ahead_log_the_jobs_numbers_and_are_alike_once_they_have_waited():
    def script(_):
        accelerator = accelerator_of({"consistency": "ssp"}, log_with="tensorboard", project_dir="logs")
        accelerator.init_trackers("run")
        model, *parts, loader = prepared(accelerator)
        before, steps = weights_of(model), iter(range(1, 99))
        train(accelerator, model, *parts, loader, lambda: take_turns(next(steps)))
        accelerator.free_memory()
        accelerator.wait_for_everyone()
        assert accelerator.job.samples == 80 and not torch.equal(before["0.weight"], model.module[0].weight)
        after = weights_of(model)
        accelerator.end_training()
        return after

    first, second = launched(script, 2)
    assert_all_close([second], first, atol=0)
    assert any(b"paceline/samples" in file.read_bytes() for file in Path("logs").rglob("events.out.*"))


def test_evaluation_counts_each_sample_once():
    def script(_):
        model, *_ = prepared(accelerator := accelerator_of({"consistency": "ssp"}))
        model.eval()
        loaders = [accelerator.prepare(DataLoader(samples(count), 8)) for count in (22, 24)]
        with torch.no_grad():
            gathered = [[accelerator.gather_for_metrics((model(x), ids)) for x, _, ids in each] for each in loaders]
        return [torch.cat([ids for _, ids in each]).tolist() for each in gathered]

    assert launched(script, 3) == [[list(range(22)), list(range(24))]] * 3


def test_a_backward_pass_can_be_told_to_average():
    def script(rank):
        model, *_ = prepared(accelerator := accelerator_of({}))
        with accelerator.no_sync(model):
            loss = model(torch.randn(4, 6) + rank).square().sum()
        with accelerator.trigger_sync_in_backward(model):
            accelerator.backward(loss)
        return copy.deepcopy([each.grad for each in model.parameters()])

    first, second = launched(script, 2)
    assert_all_close([second], first, atol=0)


def test_ranks_that_accelerate_does_not_see_are_refused():
    def script(_):
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        with pytest.raises(paceline.InputError, match="2 ranks were started, but Accelerate sees 1"):
            paceline.accelerate.Accelerator()

    launched(script, 2)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


def test_a_stream_for_training_lets_ranks_run_ahead_and_one_for_evaluation_has_no_padding():
    def script(_):
        accelerator, steps = accelerator_of({"consistency": "ssp"}), iter(range(1, 99))
        optimizer = torch.optim.SGD((model := nn.Linear(6, 1)).parameters(), 0.1)
        parts = model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer)
        *parts, training, held_out = accelerator.prepare(*parts, DataLoader(Stream(80), 4), DataLoader(Stream(9), 4))
        train(accelerator, *parts, training, lambda: take_turns(next(steps)))
        model.eval()
        assert torch.cat([accelerator.gather_for_metrics(ids) for *_, ids in held_out]).tolist() == list(range(9))
        with pytest.raises(paceline.InputError, match="its padding would count"):
            [accelerator.gather_for_metrics(ids) for *_, ids in training]

    launched(script, 2)


def test_a_compiled_wrapper_is_unwrapped_and_accelerates_local_sgd_is_refused():
    def script(_):
        model, *_ = prepared(accelerator := accelerator_of({}))
        assert accelerator.unwrap_model(torch.compile(model), keep_torch_compile=False) is model.module
        with pytest.raises(paceline.InputError, match="use consistency='local-sgd'"), LocalSGD(accelerator, model, 2):
            pass

    launched(script, 2)
