"""Kills one of three ranks under torchft and under Paceline, and prints how long the survivors stall."""

import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from torchft.coordination import LighthouseServer

SCRIPT = Path(__file__).with_name("peers") / "failover_train.py"
RANKS = 3
REPEATS = 3
FATAL_STEP = 12
PATIENCE_S = 300
MID_STEP_S = 0.15


class Case(NamedTuple):
    system: str
    victim: int
    delay_s: float = 0  # Into a step. torchft's survivors raise in backward() if a peer dies in an all-reduce.
    transport: str = "tcp"
    heartbeat_ms: int | None = None  # After which torchft gives a rank up, if not its default.


CASES = (
    Case("torchft", 0),
    Case("torchft", 0, heartbeat_ms=500),
    Case("bsp", 0),
    Case("ssp", 0),
    Case("bsp", 0, MID_STEP_S),
    Case("bsp", 2, MID_STEP_S, "shm"),
    Case("ssp", 2, MID_STEP_S, "shm"),
)


def stall_in(output: str) -> tuple[float, float]:
    """The usual step before the kill, and by how much the longest one after it took longer."""
    ends = {int(step): float(end) for step, end in map(str.split, output.splitlines())}
    steps = [(last, ends[step] - ends[last]) for last, step in itertools.pairwise(ends) if last >= 4]
    usual = statistics.median(seconds for step, seconds in steps if step < FATAL_STEP - 3)
    return usual, max(seconds for step, seconds in steps if step >= FATAL_STEP - 3) - usual


def run(case: Case) -> tuple[float, float]:
    system, victim, delay_s, transport, heartbeat_ms = case
    with contextlib.ExitStack() as cleanup:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            shared = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        if system == "torchft":
            # Its command's defaults. This class would wait only 100 ms for a rank that is slow.
            lighthouse = LighthouseServer(
                "127.0.0.1:0", min_replicas=2, join_timeout_ms=60_000, heartbeat_timeout_ms=heartbeat_ms
            )
            cleanup.callback(lighthouse.shutdown)
            shared["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
        ranks = []
        for rank in range(RANKS):
            command = [sys.executable, str(SCRIPT), system, str(victim), str(FATAL_STEP), str(delay_s)]
            variables = os.environ | shared | {"RANK": str(rank), "PACELINE_TRANSPORT": transport}
            ranks.append(
                subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            )
            cleanup.callback(ranks[-1].kill)
        outputs = [process.communicate(timeout=PATIENCE_S)[0] for process in ranks]
    assert [process.returncode for process in ranks] == [-9 if rank == victim else 0 for rank in range(RANKS)]
    return max((stall_in(output) for rank, output in enumerate(outputs) if rank != victim), key=lambda each: each[1])


def main() -> None:
    print("| System | Killed | Usual step, s | Stall, s |\n|---|---|---|---|")
    for case in CASES:
        usual, stalls = zip(*(run(case) for _ in range(REPEATS)), strict=True)
        name = f"{case.system} over {case.transport}" + f", {case.heartbeat_ms} ms for a heartbeat" * bool(
            case.heartbeat_ms
        )
        killed = f"rank {case.victim}, {'in a step' if case.delay_s else 'between steps'}"
        figures = ", ".join(f"{stall:.2f}" for stall in stalls)
        print(f"| {name} | {killed} | {statistics.median(usual):.2f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
