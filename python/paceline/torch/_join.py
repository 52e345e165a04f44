"""Takes part in PyTorch's Join, by which ranks with fewer batches stand by for the others."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from paceline.torch._member import Call
from paceline.torch._steps import Steps


def announce_pass(model: Joinable, averages: bool) -> None:
    """To the ranks that have joined, without waiting for them."""
    Join.notify_join_context(model)
    flag = torch.full((1,), float(averages), device=model.join_device)
    dist.all_reduce(flag, group=model.join_process_group, async_op=True)


class StandBy(JoinHook):
    def __init__(self, model: Joinable, steps: Steps, counts: bool) -> None:
        self._model, self._steps, self._counts = model, steps, counts

    def main_hook(self) -> None:
        flag = torch.zeros(1, device=self._model.join_device)
        dist.all_reduce(flag, group=self._model.join_process_group)
        if flag.item():
            self._steps.skip_batch(self._counts)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._steps.make_call(Call("join"))
