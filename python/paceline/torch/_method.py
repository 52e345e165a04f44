import math
from dataclasses import dataclass, replace
from itertools import pairwise

from paceline import _core
from paceline._errors import InputError
from paceline._plans import Mean, Plan, Sgd

_LOCAL_MODES = ("local-sgd", "diloco")
_MODES = ("bsp", "ssp", "dssp", "asp", "switch", *_LOCAL_MODES)


@dataclass(frozen=True)
class Method:
    """The settings of prepare() that all workers must share, and what follows from them."""

    consistency: str
    staleness: int
    local_steps: int | None
    push_scale: float | None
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
        for name in ("local_steps", "switch_window"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 1):
                raise InputError(f"{name} is {value!r}, but must be a whole number of at least 1")
        for name in ("switch_threshold", "switch_earliest", "switch_latest"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, (int, float)) and value >= 0):
                raise InputError(f"{name} is {value!r}, but must be a number of at least 0")
        _core.check_plan(replace(self.pushing_plan, push_scale=self.push_scale))

    @property
    def steps_per_push(self) -> int:
        return self.local_steps or (10 if self.consistency in _LOCAL_MODES else 1)

    @property
    def averages_first(self) -> bool:
        return self.consistency == "switch" or (self.consistency == "bsp" and self.steps_per_push == 1)

    @property
    def has_state_on_shards(self) -> bool:
        """Beyond the weights: a codec's residuals, or DiLoCo's outer momentum."""
        return self.compression != "none" or self.consistency == "diloco"

    @property
    def first_plan(self) -> Plan:
        return replace(self.pushing_plan, rule=Mean(), consistency="bsp") if self.averages_first else self.pushing_plan

    @property
    def pushing_plan(self) -> Plan:
        """The shards take a change for a gradient, and scale a single one by 1/P."""
        rule = Sgd(lr=0.7, momentum=0.9, nesterov=True) if self.consistency == "diloco" else Sgd(lr=1)
        mode = {"switch": "asp", "local-sgd": "bsp", "diloco": "bsp"}.get(self.consistency, self.consistency)
        return Plan(rule, mode, self.staleness, compression=self.compression, top_k_share=self.top_k_share)

    def require_fit_for_scaler(self) -> None:
        if self.compression == "top-k" and self.averages_first:
            raise InputError("top-k would keep gradients past a change of the loss scaler's scale; use bf16 or fp16")

    def reason_to_switch(self, samples: int, losses: list[float]) -> str:
        """Empty if there is none."""
        if self.consistency != "switch":
            return ""
        if self.switch_latest is not None and samples >= self.switch_latest:
            return f"the job has reached switch_latest, {self.switch_latest} samples"
        if len(losses) <= self.switch_window or samples < self.switch_earliest:
            return ""
        pairs = pairwise(losses[-self.switch_window - 1 :])
        changes = [0 if new == old else abs((new - old) / old) if old else math.inf for old, new in pairs]
        change = sum(changes) / self.switch_window
        if not change <= self.switch_threshold:
            return ""
        return f"the loss has settled: its last {self.switch_window} changes averaged {change:.1%}"
