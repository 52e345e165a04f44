"""PyTorch Lightning on Paceline. See docs/reference/trainers.md."""

import collections
import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.strategies import DDPStrategy

from paceline._errors import InputError
from paceline.torch import Job, Model, prepare
from paceline.torch._trainers import is_open, is_stale, require_same_checkpoint, stats_to_log, take_options

__all__ = ["Strategy"]

# The methods that ask for rank 0's decision after each batch, and what they are told while it is on its way.
_USUAL_DECISIONS = {Timer._check_time_remaining.__code__: False, ModelCheckpoint.on_train_batch_end.__code__: True}


def _do_nothing() -> None:
    pass


def _metrics_of_rank_0(callback: ModelCheckpoint, trainer: pl.Trainer) -> dict[str, torch.Tensor]:
    """All ranks must name and rank a checkpoint alike, and a step's metrics are each rank's own."""
    own = type(callback)._monitor_candidates(callback, trainer)
    shared = trainer.strategy.broadcast({name: value.cpu() for name, value in own.items()})
    return {name: value.to(own.get(name, value).device) for name, value in shared.items()}


class Strategy(DDPStrategy):
    """It takes the options of paceline.torch.prepare() too, and wraps the module with that in place of DDP."""

    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = take_options(kwargs)
        super().__init__(*args, **kwargs)
        if unknown := sorted(self._ddp_kwargs):
            raise InputError(f"there is no option '{unknown[0]}'; docs/reference/pytorch.md lists the options")
        self._is_stale = is_stale(self._options)
        self._is_training = False
        self._decisions: dict[int, collections.deque[tuple[dist.Work, torch.Tensor]]] = {}

    @property
    def job(self) -> Job:
        if not isinstance(self.model, Model):
            raise InputError("there is a job only while fit() runs")
        job: Job = self.model.job
        return job

    def setup(self, trainer: pl.Trainer) -> None:
        require_same_checkpoint(Path(trainer.ckpt_path).name if trainer.ckpt_path else "no checkpoint")
        if self._is_stale and getattr(trainer, "_val_check_time_interval", None) is not None:
            raise InputError("stale ranks would reach a val_check_interval of time at other steps; give it in batches")
        super().setup(trainer)
        if self._is_stale:
            # Each rank still stops on its own SIGTERM, which launchers send to all.
            trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _do_nothing
            for callback in trainer.checkpoint_callbacks:
                if isinstance(callback, ModelCheckpoint):
                    callback._monitor_candidates = functools.partial(_metrics_of_rank_0, callback)

    def _setup_model(self, model: torch.nn.Module) -> torch.nn.Module:
        return prepare(model, **{"device_ids": self.determine_ddp_device_ids()} | self._options)[0]

    def _register_ddp_hooks(self) -> None:
        if self._ddp_comm_hook is not None:
            self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync() if isinstance(self.model, Model) else contextlib.nullcontext():
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.lightning_module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        # Its backward passes and steps come within the call, so the job must hear of the pass before them.
        self.model._after_pass(self.model._before_pass(args, kwargs), None)
        with self.precision_plugin.train_step_context():
            return self.lightning_module.training_step(*args, **kwargs)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        if isinstance(self.model, Model) and not self.lightning_module.automatic_optimization:
            self.job._steps.arm(self.model.require_backward_grad_sync)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._is_training = True
        if self.lightning_module.trainer._logger_connector.should_update_logs:
            self.lightning_module.log_dict(stats_to_log(self.job), on_step=True, on_epoch=False, batch_size=1)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """When stale, what a training step logs with `sync_dist` is this rank's own, until its epoch's total."""
        caller = sys._getframe(1)
        is_logged = caller.f_code.co_name == "update" and caller.f_globals["__name__"].endswith(
            "logger_connector.result"
        )
        if self._is_stale and is_logged and self.lightning_module.trainer.training:
            return tensor * self.world_size if reduce_op == "sum" else tensor
        return super().reduce(tensor, group, reduce_op)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """When stale, a decision by the clock counts a few batches later, by when it has arrived."""
        caller = sys._getframe(1)
        usual = _USUAL_DECISIONS.get(caller.f_code)
        if usual is None or not (self._is_stale and self._is_training):
            return super().broadcast(obj, src)
        on_its_way = self._decisions.setdefault(id(caller.f_locals["self"]), collections.deque())
        decision = torch.tensor(obj, device=self.root_device)
        on_its_way.append((dist.broadcast(decision, src, async_op=True), decision))
        if len(on_its_way) <= self._options.get("staleness", 3) + 1:
            return usual
        work, decision = on_its_way.popleft()
        work.wait()
        if bool(decision) != usual:  # Those behind it say the same.
            self._drop_decisions(on_its_way)
        return bool(decision)

    @staticmethod
    def _drop_decisions(on_their_way: collections.deque[tuple[dist.Work, torch.Tensor]]) -> None:
        while on_their_way:
            on_their_way.popleft()[0].wait()

    def _sync(self) -> None:
        if self._is_stale and isinstance(self.model, Model) and is_open(self.job):
            self.job.sync()

    def on_validation_start(self) -> None:
        self._sync()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._sync()
        return super().lightning_module_state_dict()  # type: ignore[no-any-return]

    def on_train_end(self) -> None:
        self._sync()
        self._is_training = False
        while self._decisions:
            self._drop_decisions(self._decisions.popitem()[1])

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(self.model, Model):
            self.job._steps.halt(exception)

    def teardown(self) -> None:
        if isinstance(self.model, Model):
            self.job.close()
            self.model = self.lightning_module
        super().teardown()
