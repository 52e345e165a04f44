"""Hugging Face's Accelerate on Paceline. See docs/reference/trainers.md."""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import accelerate
import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline._errors import InputError
from paceline._launchers import rank_and_size
from paceline.torch import Job, Model, prepare
from paceline.torch._trainers import is_open, is_stale, stats_to_log, take_options

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):
    """It takes the options of paceline.torch.prepare() too, and wraps models with that in place of DDP."""

    dataloader_config: Any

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
                "Paceline stands in for DDP, but this run is set up for DeepSpeed, FSDP or other parallelism; "
                "for a sharded model, call paceline.torch.prepare(group=...) in a loop of your own"
            )
        if (size := rank_and_size()[1]) != self.num_processes:
            raise InputError(
                f"{size} ranks were started, but Accelerate sees {self.num_processes}, so they would not share the "
                "data; without GPUs, give Accelerator cpu=True, or TrainingArguments use_cpu=True"
            )
        self._options = dict(options)
        self._references: list[weakref.ref[Job]] = []
        self._held: list[Job] = []  # Until free_memory(), so that a job does not end at another time on each rank.
        self._is_training_loader: Callable[[object], bool] = lambda _: False

    @property
    def _jobs(self) -> list[Job]:
        return [job for reference in self._references if (job := reference()) is not None and is_open(job)]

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
            inherited: dict[str, Any] = {"broadcast_buffers": ddp.broadcast_buffers is not False} if ddp else {}
            if self.multi_device:
                inherited["device_ids"] = [self.device]
            model, _ = prepare(model, **inherited | self._options)
            if ddp:
                ddp.register_comm_hook(model)
        if model.job not in self._jobs:
            self._references.append(weakref.ref(model.job))
        self._held.append(model.job)
        return model

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, torch.nn.Module) for each in args):
            return super().prepare(*args, **kwargs)
        first = next((each for each in args if isinstance(each, DataLoader)), None)
        with self._for_training(lambda loader: loader is first):
            return super().prepare(*args, **kwargs)

    @contextlib.contextmanager
    def _for_training(self, is_training_loader: Callable[[object], bool]) -> Iterator[None]:
        before, self._is_training_loader = self._is_training_loader, is_training_loader
        try:
            yield
        finally:
            self._is_training_loader = before

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Rank 0 would broadcast each batch of a stream. Only that lets an evaluation drop its padding, though."""
        settings = self.dataloader_config
        is_dispatched = settings.dispatch_batches is None and isinstance(
            getattr(data_loader, "dataset", None), IterableDataset
        )
        if not (is_dispatched and is_stale(self._options) and self._is_training_loader(data_loader)):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        self.dataloader_config = dataclasses.replace(settings, dispatch_batches=False)
        try:
            prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        finally:
            self.dataloader_config = settings
        prepared._keeps_padding = True
        return prepared

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        is_padded = getattr(self.gradient_state.active_dataloader, "_keeps_padding", False)
        if is_padded and not any(each.training for each in self._models):
            raise InputError(
                "this stream was taken for the training data, so its padding would count in the metrics; "
                "give the loader for evaluation to prepare() by itself"
            )
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals["__name__"] == "accelerate.local_sgd":
            raise InputError("Accelerate's LocalSGD would still exchange in every step; use consistency='local-sgd'")
        return super().reduce(*args, **kwargs)

    def unwrap_model(
        self, model: torch.nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> torch.nn.Module:
        if isinstance(compiled := vars(model).get("_modules", {}).get("_orig_mod"), Model):
            plain = super().unwrap_model(compiled.module, keep_fp32_wrapper, False)
            if keep_torch_compile:
                model._orig_mod = plain
            return model if keep_torch_compile else plain
        inner = model.module if isinstance(model, Model) else model
        return super().unwrap_model(inner, keep_fp32_wrapper, keep_torch_compile)

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: torch.nn.Module) -> Iterator[None]:
        if isinstance(model, Model):
            model.job._steps.arm(True)
        yield

    def _sync(self) -> None:
        for job in self._jobs if is_stale(self._options) else ():
            job.sync()

    def wait_for_everyone(self) -> None:
        """Afterwards all ranks have the same weights, with every step in them."""
        self._sync()
        super().wait_for_everyone()

    def end_training(self) -> None:
        self._sync()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._held = []
        return super().free_memory(*objects)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log({**(stats_to_log(self.job) if self._jobs else {}), **values}, *args, **kwargs)
