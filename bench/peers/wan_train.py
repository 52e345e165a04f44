"""One rank of study_wan.py:  wan_train.py JSON, with bench/ on the module path. Rank 0 prints its figures as JSON."""

import argparse
import contextlib
import json
import os
import statistics
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from text_train import BATCH, TEXT, ByteModel, Transformer, evaluate, fit
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import paceline.torch

LOCAL_STEPS = 10
LIGHTHOUSE_PORT = 29510
PATIENCE = timedelta(minutes=10)


class LargeTransformer(Transformer):
    lr = 1e-3

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.held_out = self.held_out[:256]  # Or evaluating its curve would take longer than training.

    def network(self) -> nn.Module:
        return ByteModel(width=384, depth=4)


@contextlib.contextmanager
def alone(network: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[nn.Module]:
    yield network


@contextlib.contextmanager
def under_ddp(
    network: nn.Module, optimizer: torch.optim.Optimizer, bucket_mb: float, fp16: bool = False, power_sgd_rank: int = 0
) -> Iterator[nn.Module]:
    model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)
    if fp16:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if power_sgd_rank:  # Error feedback and warm start are on by default, and allow no earlier start.
        state = powerSGD_hook.PowerSGDState(None, power_sgd_rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield model


def fragments_of(network: nn.Module, count: int) -> list[nn.Module]:
    """Neighbouring parameters, in about equal shares."""
    fragments = [nn.ParameterList() for _ in range(count)]
    total, before = sum(each.numel() for each in network.parameters()), 0
    for parameter in network.parameters():
        fragments[before * count // total].append(parameter)
        before += parameter.numel()
    return list(fragments)


def outer_optimizer(fragment: nn.Module, lr: float, momentum: float, warm_up_updates: int) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(fragment.parameters(), lr, momentum, nesterov=True)
    updates = 0

    def warm_up(*_: object) -> None:
        nonlocal updates
        updates += 1
        optimizer.param_groups[0]["momentum"] = momentum * min(1, updates / warm_up_updates)

    optimizer.register_step_pre_hook(warm_up)
    return optimizer


@contextlib.contextmanager
def under_torchft(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    outer: tuple[float, float, int],
    fragments: int = 1,
    delay_steps: int = 0,
    alpha: float = 0,
) -> Iterator[nn.Module]:
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    rank, size, address = dist.get_rank(), dist.get_world_size(), os.environ["HOST_ADDRESS"]
    with contextlib.ExitStack() as cleanup:
        if rank == 0:
            cleanup.callback(LighthouseServer(f"{address}:{LIGHTHOUSE_PORT}", size, quorum_tick_ms=10).shutdown)
        dist.barrier()
        store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(PATIENCE),
            load_state_dict=network.load_state_dict,
            state_dict=network.state_dict,
            min_replica_size=size,
            use_async_quorum=False,
            timeout=PATIENCE,
            rank=0,
            world_size=1,
            store_addr=address,
            store_port=store.port,
            lighthouse_addr=f"http://{os.environ['MASTER_ADDR']}:{LIGHTHOUSE_PORT}",
            replica_id=str(rank),
            hostname=address,
            init_sync=False,  # All ranks have the same seed.
        )
        cleanup.callback(manager.shutdown)
        manager.start_quorum()  # The first one connects the ranks, which is part of the set-up.
        parts = fragments_of(network, fragments)
        with DiLoCo(
            manager,
            parts,
            optimizer,
            [outer_optimizer(part, *outer) for part in parts],
            LOCAL_STEPS,
            use_bucketization=True,  # Or each parameter pays the round trips of an all-reduce.
            fragment_sync_delay=delay_steps,
            fragment_update_alpha=alpha,
        ):
            yield network
        # It goes on after a failed all-reduce, which would pass for a fast run.
        if manager.current_step() != (due := next(iter(optimizer.state.values()))["step"] * fragments // LOCAL_STEPS):
            raise RuntimeError(f"torchft committed {manager.current_step()} of {due:.0f} updates")


@contextlib.contextmanager
def under_paceline(network: nn.Module, optimizer: torch.optim.Optimizer, **options: Any) -> Iterator[nn.Module]:
    model, _ = paceline.torch.prepare(network, optimizer, **options)
    yield model
    model.job.close()


MODELS = {"small": Transformer, "large": LargeTransformer}
SYSTEMS: dict[str, Any] = {"alone": alone, "ddp": under_ddp, "torchft": under_torchft, "paceline": under_paceline}


def sent_bytes() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def wait_seconds(model: Any) -> float:
    return float(model.job.stats()["wait_seconds"]) if hasattr(model, "job") else 0


def main(model_name: str, steps: int, system: str, settings: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=PATIENCE)
    rank, workers = dist.get_rank(), dist.get_world_size()
    # A point for each round of local steps, so that every DiLoCo is evaluated just after an update.
    args = argparse.Namespace(workers=workers, rounds=steps, points=steps // LOCAL_STEPS, seed=0, lr=None, delay_ms=0)
    args.follows_job = False  # So that every variant has the same rate at the same step.
    task = MODELS[model_name](TEXT)
    torch.manual_seed(args.seed)
    network = task.network()
    optimizer = task.optimizer(network)
    with SYSTEMS[system](network, optimizer, **settings) as model:
        dist.barrier()
        sent, waited = sent_bytes(), wait_seconds(model)
        copies = fit(rank, task, args, network, model, optimizer)
        last = copies[-1].point
        spans: list[Any] = [None] * workers
        dist.all_gather_object(spans, (last["seconds"], wait_seconds(model) - waited))
        sent = sent_bytes() - sent  # Only now, since the others may have been reading from this host.
    dist.destroy_process_group()
    if rank == 0:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        steps_taken = last["samples"] / (workers * BATCH)
        not_waiting = statistics.mean(1 - waited / seconds for seconds, waited in spans)
        figures = {
            "curve": evaluate(task, network, copies),
            "steps": steps_taken,
            "step_seconds": max(seconds for seconds, _ in spans) / steps_taken,
            "step_bytes": sent / steps_taken,
            "not_waiting": not_waiting if system == "paceline" else None,
            "model_bytes": sum(each.nbytes for each in network.parameters()),
        }
        print(json.dumps(figures))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
