"""Hugging Face's Trainer on Paceline. See docs/reference/trainers.md."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.data_loader import SeedableRandomSampler
from transformers.trainer_utils import get_last_checkpoint

from paceline._errors import InputError
from paceline.accelerate import Accelerator
from paceline.torch import Job, Model
from paceline.torch._trainers import is_open, is_stale, require_same_checkpoint, stats_to_log, take_options

__all__ = ["Trainer"]

_STATE_FILES = ("trainer_state.json", "optimizer.pt", "scheduler.pt")  # Trainer goes on without any that it lacks.


class Trainer(transformers.Trainer):
    """It takes the options of paceline.torch.prepare() too. To combine it with another subclass, name it first."""

    model_wrapped: Any
    _globalstep_last_logged: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._paceline_options = take_options(kwargs)
        self._is_stale = is_stale(self._paceline_options)
        self._resumes = self._averages_tokens = False
        self._last_job: Job | None = None
        self._uncounted_tokens = 0  # This rank's since the last sync, which so far stand for every rank's.
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1:
            raise InputError(f"this one process would use {self.args.n_gpu} GPUs; start a rank for each, with torchrun")
        if self.args.device.type == "cpu":  # Transformers 4 calls it cpu:0, to which it then cannot load a checkpoint.
            self.args._setup_devices = torch.device("cpu")

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        Accelerator._adopt(self.accelerator, self._paceline_options)
        if self._is_stale and self._counts_tokens:
            self.accelerator.gather = self._gather_or_estimate

    @property
    def job(self) -> Job:
        """Each train() has one, and closes it."""
        job = self.model_wrapped.job if isinstance(self.model_wrapped, Model) else self._last_job
        if not isinstance(job, Job):
            raise InputError("there is no job until train() has begun")
        return job

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = Path(self.args.output_dir).is_dir() and get_last_checkpoint(self.args.output_dir)
        files = [name for name in _STATE_FILES if folder and Path(str(folder), name).is_file()]
        require_same_checkpoint(f"{Path(str(folder)).name} with {files}" if folder else "no checkpoint")
        self._resumes = bool(folder)
        self._averages_tokens = self.args.average_tokens_across_devices
        with self._averaging_tokens(self._averages_tokens and not self._is_stale):
            result = super().train(folder or resume_from_checkpoint, *args, **kwargs)
        self._sync()
        self._last_job, self.model_wrapped = self.job, self.model
        self._last_job.close()
        return result

    def get_train_dataloader(self) -> Any:
        with self.accelerator._for_training(lambda _: True):
            loader = super().get_train_dataloader()
        # Accelerate 1.12 goes back to the first epoch's order when it skips the batches that a checkpoint has seen.
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if self._resumes and isinstance(sampler, SeedableRandomSampler):
            sampler.set_epoch = lambda epoch: setattr(sampler, "epoch", epoch or sampler.epoch)
        return loader

    @contextlib.contextmanager
    def _averaging_tokens(self, averages: bool) -> Iterator[None]:
        """That is a collective for each batch. The script may use its arguments again, so they are put back."""
        before, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, averages
        try:
            yield
        finally:
            self.args.average_tokens_across_devices = before

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        averages = self._averages_tokens if self.is_in_train else self.args.average_tokens_across_devices
        with self._averaging_tokens(averages):
            return super().evaluation_loop(*args, **kwargs)

    def _sync(self) -> None:
        if not (self._is_stale and is_open(self.job)):
            return
        self.job.sync()
        if self._counts_tokens:
            own, self._uncounted_tokens = self._uncounted_tokens, 0
            everyones = self.accelerator.gather(torch.tensor([own], device=self.args.device))
            self.state.num_input_tokens_seen += int((everyones - own).sum())

    @property
    def _counts_tokens(self) -> bool:
        return self.args.include_num_input_tokens_seen not in ("no", False)

    def _gather_or_estimate(self, tensor: Any) -> Any:
        """Trainer gathers each batch's count of tokens, in the middle of its loop."""
        if id(sys._getframe(1).f_locals.get("input_tokens")) != id(tensor):
            return Accelerator.gather(self.accelerator, tensor)
        self._uncounted_tokens += int(tensor)
        return tensor * self.args.world_size

    def _maybe_log_save_evaluate(self, tr_loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        control = self.control
        if control.should_evaluate or control.should_save or control.should_training_stop:
            self._sync()
        elif self._is_stale and control.should_log and self.state.global_step > self._globalstep_last_logged:
            self._log_own_loss(tr_loss, grad_norm, kwargs.get("learning_rate"), start_time=args[4])
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _log_own_loss(self, total: torch.Tensor, grad_norm: Any, rate: float | None, start_time: float) -> None:
        """Trainer would gather every rank's."""
        steps = self.state.global_step - self._globalstep_last_logged
        self._globalstep_last_logged += steps
        self._total_loss_scalar += total.item()
        logs = {"loss": total.item() / steps} | ({} if grad_norm is None else {"grad_norm": float(grad_norm)})
        total.zero_()
        self.log(logs | {"learning_rate": self._get_learning_rate() if rate is None else rate}, start_time)

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics: dict[str, float] = super()._evaluate(*args, **kwargs)
        may_switch = self._paceline_options.get("consistency") == "switch" and self.job.consistency == "bsp"
        if may_switch and "eval_loss" in metrics:
            self.job.report(metrics["eval_loss"])
        return metrics

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and isinstance(self.model_wrapped, Model):
            logs.update(stats_to_log(self.job))
        super().log(logs, *args, **kwargs)
