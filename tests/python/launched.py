"""Ranks with the variables that torchrun gives, for libraries that read those."""

import os
import time

import torch
import torch.distributed as dist
from ranks import hear, results, tell


def launched(function, size, backend="gloo"):
    def script(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="tests", GROUP_RANK="0")
        return function(rank)

    return results(script, size, backend=backend)


def weights_of(model):
    return {name: each.detach().clone() for name, each in model.state_dict().items()}


def assert_all_close(everyones, want, atol=1e-5):
    torch.testing.assert_close(list(everyones), [want] * len(everyones), rtol=0, atol=atol)


def take_turns(step):
    """Called as each step begins. Rank 1 and then rank 0 wait until the other is two steps ahead."""
    for slow, begin in ((1, 2), (0, 6)):
        if dist.get_rank() == slow and step == begin:
            hear(f"ahead-of-{slow}")
        if dist.get_rank() != slow and step == begin + 2:
            tell(f"ahead-of-{slow}")
    time.sleep(0.002 * dist.get_rank())
