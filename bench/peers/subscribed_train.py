"""Trains under torchrun and `ssp`, while in turn a subscriber is absent, reads, and is frozen in the middle of that.

It prints, as JSON, the steps a second of each turn, and how many seconds behind the job each read was as it returned.

Usage: subscribed_train.py dlrm|dense
"""

import bisect
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import dlrm_clicks as example

import paceline.torch

TURNS = 15
PHASES = ("absent", "reading", "frozen")
STEPS = {"dlrm": 120, "dense": 40}  # Of a phase.
READS_PER_SECOND = {"dlrm": 5, "dense": 1.5}  # Each takes the dense weights, and the DLRM's then answers 100 queries.


def make_model(job: str) -> nn.Module:
    return example.Dlrm() if job == "dlrm" else nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))


def subscribe(job: str, pipe: Connection) -> None:
    """From each address that it is sent until the next message, which it answers with its reads' times and versions."""
    model, queries = make_model(job), example.clicks((2**32,), 100)
    while address := pipe.recv():
        with paceline.torch.Subscriber(address, model) as subscriber, torch.no_grad():
            pipe.send("connected")
            reads, pause = [], pipe.recv()
            while not pipe.poll(pause):
                subscriber.pull()
                reads.append((time.monotonic(), subscriber.version))
                if job == "dlrm":
                    model(queries.numbers, queries.ids)
            pipe.recv()
        pipe.send(reads)


def make_step(job: str) -> tuple[paceline.torch.Model, Callable[[int], None]]:
    module = make_model(job)
    model, optimizer = paceline.torch.prepare(module, torch.optim.Adam(module.parameters(), 1e-4), "ssp")
    batches, inputs = [example.clicks((dist.get_rank(), step)) for step in range(100)], torch.randn(64, 1024)

    def step(at: int) -> None:
        if job == "dlrm":
            return example.train_on([batches[(at + ahead) % len(batches)] for ahead in (0, 1)], model, optimizer)
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        return None

    return model, step


def main(job: str) -> None:
    pipe, theirs = multiprocessing.Pipe()
    reader = multiprocessing.get_context("spawn").Process(target=subscribe, args=(job, theirs), daemon=True)
    leads = os.environ["RANK"] == "0"
    if leads:
        reader.start()
    dist.init_process_group("gloo")
    model, step = make_step(job)
    result: dict[str, list[float]] = {name: [] for name in (*PHASES, "lags")}
    ends: list[float] = []  # Of this worker's steps.
    for phase in ("reading", *(each for turn in range(TURNS) for each in PHASES[:: -1 if turn % 2 else 1])):
        with contextlib.ExitStack() as ending:
            if leads and phase != "absent":
                pipe.send(model.job.coordinator)
                pipe.recv()
                pipe.send(1 / READS_PER_SECOND[job] if phase == "reading" else 0)
            if leads and phase == "frozen" and reader.pid:
                time.sleep(0.05)
                os.kill(reader.pid, signal.SIGSTOP)
                ending.callback(os.kill, reader.pid, signal.SIGCONT)
            model.job.sync()
            start = time.monotonic()
            for _ in range(STEPS[job]):
                step(len(ends))
                ends.append(time.monotonic())
            model.job.sync()
            result[phase].append(STEPS[job] / (time.monotonic() - start))
        if leads and phase != "absent":
            pipe.send("stop")
            reads = pipe.recv()
            lags = [at - ends[version] if version < bisect.bisect(ends, at) else 0 for at, version in reads]
            result["lags"] += lags if phase == "reading" else []
    del result["reading"][0]  # It warmed up.
    if leads:
        pipe.send("")
        print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
