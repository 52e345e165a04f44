"""One rank of a job with a model of 100 MiB, under torchft or Paceline. It prints the time at which each step counted.

Usage: failover_train.py torchft|bsp|ssp VICTIM STEP DELAY, with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set.
"""

import os
import signal
import sys
import threading
import time
from typing import Any

import torch

STEPS = 30


def under_torchft(module: torch.nn.Module, optimizer: torch.optim.Optimizer, rank: int) -> tuple[Any, Any, Any]:
    import torchft

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load_state_dict=module.load_state_dict,
        state_dict=module.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(rank),
    )
    manager.kept_store = store
    return torchft.DistributedDataParallel(manager, module), torchft.Optimizer(manager, optimizer), manager.current_step


def under_paceline(module: torch.nn.Module, optimizer: torch.optim.Optimizer, mode: str) -> tuple[Any, Any, Any]:
    import paceline.torch

    model, _ = paceline.torch.prepare(module, optimizer, consistency=mode)
    return model, optimizer, lambda: int(model.job.stats()["steps"])


def main(system: str, victim: int, fatal_step: int, delay_s: float) -> None:
    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(25)))
    sgd = torch.optim.SGD(module.parameters(), lr=1e-3)
    model, optimizer, steps = (
        under_torchft(module, sgd, rank) if system == "torchft" else under_paceline(module, sgd, system)
    )
    while (before := steps()) < STEPS:
        if rank == victim and before == fatal_step:
            killer = threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGKILL))
            killer.start() if delay_s else killer.run()
        optimizer.zero_grad()
        model(torch.randn(4, 1024)).square().mean().backward()
        optimizer.step()
        if steps() > before:
            print(steps(), time.monotonic(), flush=True)
    if system == "torchft":
        os._exit(0)  # Its threads would keep the process.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
