"""The gradient of an embedding's rows, which waits on the worker until the optimizer's step."""

import math

import torch

from paceline._errors import InputError

_SECOND_SHARE = 2.0**-12  # Of the norm, in the second number: too small to count in a norm, but a clamp shows in it.
_Rows = tuple[torch.Tensor, torch.Tensor]  # Ids, and a row for each.


class RowGradient:
    """The embedding's parameter stands for it: that parameter's .grad holds its norm.

    So zero_grad(), a loss scaler and clipping see it, and whatever they do to that .grad is then done to the rows.
    """

    def __init__(self, name: str, norm: torch.nn.Parameter) -> None:
        self._name, self.norm = name, norm
        self._offered: dict[int, list[_Rows]] = {}  # By backward pass. torch.autograd.grad() adds none of them.
        self._sum: _Rows | None = None
        self._written: list[float] | None = None  # The parameter's .grad, as we last saw it.
        self._scale_since_mean: float | None = None  # Only while that is a mean over several workers.
        self._version = 0  # Of that mean.
        self._hooks = []
        if norm.requires_grad:
            self._hooks = [
                norm.register_hook(lambda _: self.follow_script()),
                norm.register_post_accumulate_grad_hook(self._accumulate),
            ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def offer(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        self._offered.setdefault(torch._C._current_graph_task_id(), []).append((ids, rows.detach().float()))

    def _accumulate(self, norm: torch.Tensor) -> None:
        parts = self._offered.pop(torch._C._current_graph_task_id(), []) + ([self._sum] if self._sum else [])
        if len(parts) > 1:
            ids, places = torch.unique(torch.cat([ids for ids, _ in parts]), return_inverse=True)
            rows = torch.cat([rows for _, rows in parts])
            parts = [(ids, rows.new_zeros(len(ids), rows.shape[1]).index_add_(0, places, rows))]
        self._sum = parts[0] if parts else None
        size = float(torch.linalg.vector_norm(self._sum[1], dtype=torch.float64)) if self._sum else 0.0
        norm.grad = norm.new_tensor([size, size * _SECOND_SHARE])
        self.record_norm(1)

    def record_norm(self, workers: int) -> None:
        self._written = None if self.norm.grad is None else self.norm.grad.tolist()
        self._scale_since_mean = 1 if workers > 1 else None
        self._version = 0 if self.norm.grad is None else self.norm.grad._version

    def follow_script(self) -> None:
        now, before = None if self.norm.grad is None else self.norm.grad.tolist(), self._written
        self._written = now
        if now == before:
            return
        if now is None or not any(now):
            self._sum = self._scale_since_mean = None
            return
        if not all(map(math.isfinite, now)):
            return
        factor = now[0] / before[0] if before and before[0] else math.nan
        if not math.isclose(now[1], now[0] * _SECOND_SHARE, rel_tol=1e-4, abs_tol=1e-35) or math.isnan(factor):
            raise InputError(
                f"the script set or clamped the gradient of '{self._name}', whose rows can only be scaled or cleared; "
                "leave its parameter out of that"
            )
        self._sum = self._sum and (self._sum[0], self._sum[1] * factor)
        self._scale_since_mean = self._scale_since_mean and self._scale_since_mean * factor

    def take(self, loss_scale: float | None, is_unscaled: bool) -> _Rows | None:
        """At a step. Clipping is refused as soon as it shows, and not only on the day that it first bites."""
        self.follow_script()
        total, scale = self._sum, self._scale_since_mean
        is_touched = loss_scale is None and self.norm.grad is not None and self.norm.grad._version != self._version
        divided_by, divisor = (loss_scale or 1, 1) if is_unscaled else (1, loss_scale or 1)
        self.norm.grad = None
        self._offered, self._sum, self._written, self._scale_since_mean = {}, None, None, None
        if scale is not None and (is_touched or not math.isclose(scale * divided_by, 1, rel_tol=1e-5)):
            raise InputError(
                f"the script clipped or scaled the gradient of '{self._name}', but under bsp no worker knows the norm "
                "of its mean; leave its parameter out of that, or scale the loss instead"
            )
        return total and (total[0], total[1] if divisor == 1 else total[1] / divisor)
