"""paceline.lightning.Strategy beside Lightning's DDP."""

import itertools
import shutil
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from launched import assert_all_close, launched, take_turns, weights_of
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline.lightning

STOCK = None


def loader(count, **settings):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, inputs[:, :1] * inputs[:, 1:2] + inputs[:, 2:3]), 4, **settings)


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(6, 16), nn.Tanh()), nn.Linear(16, 1)

    def loss_on(self, batch):
        return nn.functional.mse_loss(self.head(self.body(batch[0])).float(), batch[1])

    def training_step(self, batch, _):
        self.log("loss", loss := self.loss_on(batch), sync_dist=True, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss_on(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-4)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 40), "interval": "step"}
        ]


class ByHand(Regression):
    """Two optimizers take turns within a batch, as a GAN's do."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, _):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss_on(batch))
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.05, momentum=0.5) for each in (self.body, self.head)]


def fit(options, kind=Regression, checkpoint=None, plugins=list, **settings):
    is_stock = options is STOCK
    strategy = (
        DDPStrategy(find_unused_parameters=kind is ByHand) if is_stock else paceline.lightning.Strategy(**options)
    )
    defaults = {"max_epochs": 3, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, plugins=plugins(), **defaults | settings)
    trainer.fit(module := kind(), loader(80, shuffle=True), loader(24), ckpt_path=checkpoint)
    return trainer, module


def with_scaler():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**19))]


CASES = {
    "accumulation and clipping": {"accumulate_grad_batches": 4, "gradient_clip_val": 0.5},
    "bf16": {"precision": "bf16-mixed"},
    "a loss scaler that skips steps": {"plugins": with_scaler},
    "manual optimization": {"kind": ByHand},
}


@pytest.mark.parametrize("case", CASES)
def test_bsp_ends_as_lightnings_ddp_does_also_when_resumed(case):
    def run(options, **settings):
        def script(_):
            trainer, module = fit(
                options, callbacks=[ModelCheckpoint("out", "{epoch}", save_top_k=-1)], **CASES[case], **settings
            )
            return weights_of(module) | {"val_loss": trainer.callback_metrics["val_loss"]}

        return launched(script, 2)

    want = run(STOCK)[0]
    shutil.rmtree("out")
    assert_all_close(run({}), want)
    assert_all_close(run({}, checkpoint="out/epoch=0.ckpt"), want)


@pytest.mark.parametrize(("kind", "plugins"), [(Regression, list), (Regression, with_scaler), (ByHand, list)])
def test_stale_ranks_run_ahead_while_they_log_and_watch_the_clock_and_end_alike(kind, plugins):
    def script(_):
        turns = LambdaCallback(on_train_batch_start=lambda trainer, *_: take_turns(trainer.fit_loop.total_batch_idx))
        callbacks = [
            turns,
            ModelCheckpoint("out", "best", "val_loss"),
            ModelCheckpoint("timed", train_time_interval=timedelta(hours=1)),
        ]
        settings = {"logger": CSVLogger("logs", version=0), "log_every_n_steps": 1, "max_time": {"hours": 1}}
        trainer, module = fit({"consistency": "ssp"}, kind, None, plugins, callbacks=callbacks, **settings)
        assert trainer.callback_metrics["paceline/samples"] > 200
        weights, best = weights_of(module), callbacks[1].best_model_score.item()
        again = trainer.validate(module, loader(24), "out/best.ckpt", verbose=False)[0]["val_loss"]
        assert again == pytest.approx(best, abs=1e-6) and best < kind().loss_on(loader(24).dataset[:]) * 0.8
        return weights

    first, second = launched(script, 2)
    assert_all_close([second], first, atol=0)
    assert "paceline/wait_fraction" in Path("logs/lightning_logs/version_0/metrics.csv").read_text()


def test_stale_ranks_save_and_stop_by_the_clock_at_the_same_step():
    def script(rank):
        slow = LambdaCallback(on_train_batch_start=lambda *_: time.sleep(0.02))
        timed = ModelCheckpoint("out", "{step}", train_time_interval=timedelta(seconds=0.3), save_top_k=-1)
        trainer, _ = fit({"consistency": "ssp"}, callbacks=[slow, timed], max_epochs=-1, max_time={"seconds": 2})
        return trainer.global_step

    first, second = launched(script, 2)
    saved = sorted(int(each.stem.removeprefix("step=")) for each in Path("out").iterdir())
    assert first == second and saved and all(later - earlier > 1 for earlier, later in itertools.pairwise(saved))


def test_a_checkpoint_that_one_rank_alone_sees_fails_all():
    launched(lambda _: fit({}, callbacks=[ModelCheckpoint("out", save_last=True)], max_epochs=1) and None, 2)

    def script(rank):
        callback = ModelCheckpoint("out", save_last=True)
        if rank == 1:
            callback._find_last_checkpoints = lambda _: set()
        with pytest.raises(paceline.InputError, match=r"rank 0 would resume from last\.ckpt, but rank 1 from no"):
            fit({}, callbacks=[callback], checkpoint="last")

    launched(script, 2)


def test_an_error_in_one_ranks_step_ends_all():
    def script(rank):
        def fail(trainer, *_):
            if rank == 1 and trainer.global_step == 3:
                raise ZeroDivisionError

        with pytest.raises(ZeroDivisionError if rank else RuntimeError):
            fit({"consistency": "ssp"}, callbacks=[LambdaCallback(on_train_batch_start=fail)])

    launched(script, 2)


def test_an_unknown_option_is_refused():
    with pytest.raises(paceline.InputError, match="there is no option 'stalenes'"):
        paceline.lightning.Strategy(stalenes=3)


def test_stale_ranks_agree_on_a_checkpoint_that_a_steps_metric_names():
    def script(_):
        best = ModelCheckpoint("out", "{step}-{loss_step:.4f}", "loss_step", every_n_train_steps=5)
        fit({"consistency": "ssp"}, callbacks=[best])
        with pytest.raises(paceline.InputError, match="give it in batches"):
            fit({"consistency": "ssp"}, val_check_interval=timedelta(seconds=1))
        return best.best_model_path

    first, second = launched(script, 2)
    assert first == second and Path(first).exists()
