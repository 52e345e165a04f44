"""A parameter server for distributed training. `paceline.torch.prepare` stands in for DistributedDataParallel."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from paceline._core import ClockResult, StepResult
from paceline._errors import Error, InputError
from paceline._plans import AdaGrad, Adam, AdamW, Add, Mean, Sgd
from paceline._sparse import Normal, SparseTable, Uniform
from paceline._subscriber import Subscriber
from paceline._worker import Table, Worker

if TYPE_CHECKING:
    from paceline import accelerate as accelerate
    from paceline import lightning as lightning
    from paceline import spark as spark
    from paceline import torch as torch
    from paceline import transformers as transformers

__all__ = [
    "AdaGrad",
    "Adam",
    "AdamW",
    "Add",
    "ClockResult",
    "Error",
    "InputError",
    "Mean",
    "Normal",
    "Sgd",
    "SparseTable",
    "StepResult",
    "Subscriber",
    "Table",
    "Uniform",
    "Worker",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "transformers", "accelerate", "lightning", "spark"):
        return importlib.import_module(f"paceline.{name}")
    raise AttributeError(f"module 'paceline' has no attribute '{name}'")
