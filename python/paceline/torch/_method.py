import math
from dataclasses import dataclass, replace
from itertools import pairwise

from paceline import _core
from paceline._errors import InputError
from paceline._plans import Mean, Plan, Sgd

_DILOCO_MODES = ("diloco", "streaming-diloco")
_LOCAL_MODES = ("local-sgd", *_DILOCO_MODES)
_MODES = ("bsp", "ssp", "dssp", "asp", "switch", "gossip", *_LOCAL_MODES)
_FRAGMENTS = 5
_STEPS_WITHOUT_REPORT = 100  # Then a job with no other rule switches.
NO_REPORT = f"the script reported no loss in its first {_STEPS_WITHOUT_REPORT} steps"
_LOOK_AHEAD = 2
_OUTER_MOMENTUM = 0.5
_OUTER_MOMENTUM_WARMUP_UPDATES = 30


@dataclass(frozen=True)
class Method:
    """The settings of prepare() that all workers must share, and what follows from them."""

    consistency: str
    staleness: int
    local_steps: int | None
    fragments: int | None
    outer_lr: float
    outer_momentum: float | None
    push_scale: float | None
    look_ahead: float | None
    correction: str
    broadcast_buffers: bool
    switch_threshold: float
    switch_window: int
    switch_earliest: int
    switch_latest: int | None
    compression: str
    top_k_share: float

    def __post_init__(self) -> None:
        if self.consistency not in _MODES:
            raise InputError(f"the consistency {self.consistency!r} is not supported; choose from {', '.join(_MODES)}")
        if self.correction not in ("auto", "none"):
            raise InputError(f"the correction {self.correction!r} is not supported; choose from auto, none")
        for name in ("local_steps", "fragments", "switch_window"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 1):
                raise InputError(f"{name} is {value!r}, but must be a whole number of at least 1")
        for name in ("switch_threshold", "switch_earliest", "switch_latest"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, (int, float)) and value >= 0):
                raise InputError(f"{name} is {value!r}, but must be a number of at least 0")
        if (self.outer_lr, self.outer_momentum) != (1, None) and self.consistency not in _DILOCO_MODES:
            raise InputError(f"outer_lr and outer_momentum are for the consistency diloco, and not {self.consistency}")
        if self.fragments is not None and not self.streams:
            raise InputError(f"fragments is for the consistency streaming-diloco, and not {self.consistency}")
        if self.fragment_count > self.steps_per_push:
            raise InputError(
                f"fragments is {self.fragments}, but each needs a step to travel in, and local_steps is "
                f"{self.steps_per_push}"
            )
        _core.check_plan(replace(self.pushing_plan, push_scale=self.push_scale))

    @property
    def steps_per_push(self) -> int:
        return self.local_steps or (10 if self.consistency in _LOCAL_MODES else 1)

    @property
    def streams(self) -> bool:
        return self.consistency == "streaming-diloco"

    @property
    def fragment_count(self) -> int:
        return self.fragments or (min(_FRAGMENTS, self.steps_per_push) if self.streams else 1)

    @property
    def averages_first(self) -> bool:
        return self.consistency == "switch" or (self.consistency == "bsp" and self.steps_per_push == 1)

    @property
    def corrects_staleness(self) -> bool:
        """Of single pushes. Under gossip, a worker applies its own at once."""
        return self.correction == "auto" and self.steps_per_push == 1 and self.consistency != "gossip"

    @property
    def is_inexact(self) -> bool:
        """Whether two jobs that are given the same gradients may come to differ."""
        return self.consistency != "bsp" or self.steps_per_push > 1 or self.compression != "none"

    @property
    def has_state_on_shards(self) -> bool:
        """Beyond the weights: a codec's residuals, or DiLoCo's outer momentum."""
        return self.compression != "none" or self.consistency in _DILOCO_MODES

    @property
    def first_plan(self) -> Plan:
        return replace(self.pushing_plan, rule=Mean(), consistency="bsp") if self.averages_first else self.pushing_plan

    @property
    def pushing_plan(self) -> Plan:
        """The shards take a change for a gradient, and scale a single one by 1/P."""
        warms_up = self.consistency in _DILOCO_MODES and self.outer_momentum is None
        momentum = _OUTER_MOMENTUM if warms_up else self.outer_momentum or 0
        mode = (
            "bsp" if self.consistency in _LOCAL_MODES else "asp" if self.consistency == "switch" else self.consistency
        )
        usual = _LOOK_AHEAD if self.corrects_staleness else 0
        return Plan(
            Sgd(lr=self.outer_lr, momentum=momentum, nesterov=momentum != 0),
            mode,
            self.staleness,
            compression=self.compression,
            top_k_share=self.top_k_share,
            look_ahead=usual if self.look_ahead is None else self.look_ahead,
            momentum_warmup_updates=_OUTER_MOMENTUM_WARMUP_UPDATES * self.fragment_count * warms_up,
            fragments=self.fragment_count,
        )

    def require_fit_for_scaler(self) -> None:
        if self.compression == "top-k" and self.averages_first:
            raise InputError("top-k would keep gradients past a change of the loss scaler's scale; use bf16 or fp16")

    def reason_to_switch(self, steps: int, samples: int, losses: list[float]) -> str:
        """Empty if there is none."""
        if self.consistency != "switch":
            return ""
        if self.switch_latest is not None and samples >= self.switch_latest:
            return f"the job has reached switch_latest, {self.switch_latest} samples"
        if samples < self.switch_earliest:
            return ""
        if not losses and self.switch_latest is None and steps >= _STEPS_WITHOUT_REPORT:
            return NO_REPORT
        if len(losses) <= self.switch_window:
            return ""
        pairs = pairwise(losses[-self.switch_window - 1 :])
        changes = [0 if new == old else abs((new - old) / old) if old else math.inf for old, new in pairs]
        change = sum(changes) / self.switch_window
        if not change <= self.switch_threshold:
            return ""
        return f"the loss has settled: its last {self.switch_window} changes averaged {change:.1%}"
