"""Hugging Face's Accelerate on Paceline. See docs/trainers.md."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

import accelerate
import torch

from paceline._errors import InputError
from paceline._launchers import rank_and_size
from paceline.torch import Job, Model, prepare
from paceline.torch._trainers import is_open, is_stale, stats_to_log, take_options

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):
    """It takes the options of paceline.torch.prepare() too, and wraps models with that in place of DDP."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = take_options(kwargs)
        super().__init__(*args, **kwargs)
        self._take(options)

    @classmethod
    def _adopt(cls, stock: accelerate.Accelerator, options: Mapping[str, Any]) -> Self:
        """For Transformers, which makes its own."""
        stock.__class__ = cls
        adopted: Self = stock
        adopted._take(options)
        return adopted

    def _take(self, options: Mapping[str, Any]) -> None:
        kind, parallelism = self.distributed_type, getattr(self, "parallelism_config", None)
        if not (kind in ("NO", "MULTI_CPU") or self.multi_device) or (parallelism and parallelism.total_size > 1):
            raise InputError(
                "Paceline stands in for DDP, but this run is set up for DeepSpeed, FSDP or another kind of parallelism; "
                "for a sharded model, call paceline.torch.prepare(group=...) in a loop of your own"
            )
        if (size := rank_and_size()[1]) != self.num_processes:
            raise InputError(
                f"{size} ranks were started, but Accelerate sees {self.num_processes}, so they would not share the "
                "data; without GPUs, give Accelerator cpu=True, or TrainingArguments use_cpu=True"
            )
        self._options, self._jobs = dict(options), list[Job]()
        if is_stale(options) and self.dataloader_config.dispatch_batches is None:  # That is a broadcast in each step.
            self.dataloader_config.dispatch_batches = False

    @property
    def job(self) -> Job:
        """Of the model that was prepared first."""
        if not self._jobs:
            raise InputError("there is no job until prepare() has been given a model to train")
        return self._jobs[0]

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        if not isinstance(model, Model):
            model = super().prepare_model(model, device_placement, evaluation_mode=True)
            if evaluation_mode or not any(each.requires_grad for each in model.parameters()):
                return model
            ddp = self.ddp_handler
            inherited = {"broadcast_buffers": ddp.broadcast_buffers is not False} if ddp else {}
            if self.multi_device:
                inherited["device_ids"] = [self.device]  # type: ignore[assignment]
            model, _ = prepare(model, **inherited | self._options)
            if ddp:
                ddp.register_comm_hook(model)
        if model.job not in self._jobs:
            self._jobs.append(model.job)
        return model

    def unwrap_model(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.nn.Module:
        return super().unwrap_model(model.module if isinstance(model, Model) else model, *args, **kwargs)

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: torch.nn.Module) -> Iterator[None]:
        if isinstance(model, Model):
            model.job._steps.arm(True)
        yield

    def _sync(self) -> None:
        for job in filter(is_open, self._jobs) if is_stale(self._options) else ():
            job.sync()

    def wait_for_everyone(self) -> None:
        """Afterwards all ranks have the same weights, with every step in them."""
        self._sync()
        super().wait_for_everyone()

    def end_training(self) -> None:
        self._sync()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._jobs = []
        return super().free_memory(*objects)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log({**(stats_to_log(self.job) if self._jobs else {}), **values}, *args, **kwargs)
