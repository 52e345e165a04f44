"""What the owner of a chunk does with a push. Each optimizer's settings mean what they do in torch.optim."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Add:
    """Adds pushes to the table as they are."""


@dataclass(frozen=True)
class Mean:
    """Stores nothing: after a round, the weights are the mean of its pushes, even if that is not finite."""


@dataclass(frozen=True)
class Sgd:
    lr: float = 1e-3
    momentum: float = 0
    weight_decay: float = 0
    nesterov: bool = False


@dataclass(frozen=True)
class _Moments:
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass(frozen=True)
class Adam(_Moments):
    weight_decay: float = 0


@dataclass(frozen=True)
class AdamW(_Moments):
    weight_decay: float = 1e-2


@dataclass(frozen=True)
class AdaGrad:
    lr: float = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10


Rule = Add | Mean | Sgd | Adam | AdamW | AdaGrad


@dataclass(frozen=True)
class Plan:
    rule: Rule
    consistency: str = "bsp"
    staleness: int = 3
    stretch: int = 12
    quorum: int = 2
    push_scale: float | None = None
    correction: str = "auto"
    compression: str = "none"
    top_k_share: float = 0.01
    look_ahead: float | None = None
    momentum_warmup_updates: int = 0
    fragments: int = 1
