"""What crosses a slow link between 2 hosts of 4 ranks, with and without host_reduce. It needs root."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from hosts import PATIENCE_S, Host, switched_hosts

MEGABITS = 200
RANKS_PER_HOST = 4
REPEATS = 3
VARIANTS = {
    "gloo": "DDP on gloo",
    "prepare-flat": "`prepare()`, `host_reduce=False`",
    "prepare": "`prepare()`",
    "backend-flat": "DDP on the backend, `host_reduce` off",
    "backend": "DDP on the backend",
}


class Run(NamedTuple):
    copies: float  # Of the model that cross the link in a step, each way.
    step_seconds: float
    digest: str


def measure(hosts: list[Host], variant: str, python: object = sys.executable) -> Run:
    size = RANKS_PER_HOST * len(hosts)
    launch = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": str(size)}
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(size):
            # With a name of its own, so that backups are placed as on real hosts.
            named = ("unshare", "--uts", "sh", "-c", f'hostname host{rank // RANKS_PER_HOST} && exec "$@"', "sh")
            script = Path(__file__).parent / "peers/host_train.py"
            command = hosts[rank // RANKS_PER_HOST].command(*named, python, "-B", script, variant)
            environment = os.environ | launch | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "eth0"}
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)))
            cleanup.callback(ranks[-1].kill)
        output = ranks[0].communicate(timeout=PATIENCE_S)[0]
        for process in ranks:
            if process.wait(PATIENCE_S) != 0:
                raise subprocess.CalledProcessError(process.returncode, process.args)
    return Run(*json.loads(output))


def main() -> None:
    runs: dict[str, list[Run]] = {variant: [] for variant in VARIANTS}
    with switched_hosts(2, MEGABITS) as hosts:
        for variant in list(VARIANTS) * REPEATS:
            runs[variant].append(measure(hosts, variant))
    print("| | Copies of the model each way | Step, ms | Speed ÷ gloo's | Same bits in all runs |\n" + "|---" * 5 + "|")
    seconds = {variant: statistics.median(run.step_seconds for run in each) for variant, each in runs.items()}
    for variant, each in runs.items():
        print(
            f"| {VARIANTS[variant]} | {statistics.median(run.copies for run in each):.2f}",
            f"{seconds[variant] * 1000:.0f} | {seconds['gloo'] / seconds[variant]:.2f}",
            f"{'yes' if len({run.digest for run in each}) == 1 else 'no'} |",
            sep=" | ",
        )


if __name__ == "__main__":
    main()
