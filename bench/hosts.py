"""Hosts with slow links, as network namespaces of this machine. It needs root."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PATIENCE_S = 600
DELAY_LINE = Path(__file__).resolve().parents[1] / "build/release/bin/delay_line"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: object) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def link_bytes(self) -> tuple[int, int]:
        """Sent and received so far."""
        (link,) = json.loads(subprocess.check_output(self.command("ip", "-json", "-stats", "link", "show", "eth0")))
        return link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"]


def run(line: str) -> None:
    subprocess.run(line.split(), check=True)


@contextlib.contextmanager
def delayed_cables(program: Path, switch: str, count: int, delay_ms: float) -> Iterator[None]:
    """Joins the new devices port0 and host0, port1 and host1, and so on, in the switch's namespace."""
    devices = [f"{end}{index}" for index in range(count) for end in ("port", "host")]
    # At an ordinary priority it would wait for a core behind busy workers, which adds to the delay.
    command = ["ip", "netns", "exec", switch, "chrt", "--fifo", "1", str(program), f"{delay_ms * 1000:.0f}", *devices]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            raise subprocess.CalledProcessError(process.wait(), command)
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def switched_hosts(
    count: int, megabits: int, round_trip_ms: float = 0, delay_line: Path = DELAY_LINE
) -> Iterator[list[Host]]:
    """Each host has one link to a switch, limited in both directions. None can reach anything else."""
    prefix = f"paceline-{os.getpid()}"
    switch = f"{prefix}-switch"
    hosts = [Host(f"{prefix}-{index}", f"198.18.0.{index + 1}") for index in range(count)]
    # With a bucket smaller than one of the kernel's 64 KiB packets, a fast link falls well short of its rate.
    limit = f"root tbf rate {megabits}mbit burst {32 if megabits <= 100 else 128}kb latency {max(10, round_trip_ms)}ms"
    with contextlib.ExitStack() as cleanup:
        for namespace in (switch, *(host.namespace for host in hosts)):
            run(f"ip netns add {namespace}")
            cleanup.callback(run, f"ip netns delete {namespace}")
        run(f"ip -n {switch} link add switch up type bridge")
        if round_trip_ms:  # A round trip crosses two cables twice.
            cleanup.enter_context(delayed_cables(delay_line, switch, count, round_trip_ms / 4))
        for index, host in enumerate(hosts):
            port, far_end = f"port{index} up master switch", f"name eth0 netns {host.namespace}"
            if round_trip_ms:
                run(f"ip -n {switch} link set {port}")
                run(f"ip -n {switch} link set host{index} {far_end}")
            else:
                run(f"ip -n {switch} link add {port} type veth peer {far_end}")
            run(f"ip -n {host.namespace} address add {host.address}/24 dev eth0")
            run(f"ip -n {host.namespace} link set eth0 up")
            run(f"ip -n {host.namespace} link set lo up")
            run(f"tc -n {switch} qdisc add dev port{index} {limit}")
            run(f"tc -n {host.namespace} qdisc add dev eth0 {limit}")
        yield hosts


def train_across(hosts: list[Host], words: list[object]) -> None:
    """Runs `paceline train` over TCP with a task on each host, as srun would."""
    settings = (f"cluster.coordinator={hosts[0].address}:7100", "cluster.transport=tcp", "cluster.shard_threads=1")
    with contextlib.ExitStack() as cleanup:
        tasks = []
        for task, host in enumerate(hosts):
            step = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": str(len(hosts)), "SLURM_PROCID": str(task)}
            command = host.command(*words, *(f"--set={setting}" for setting in settings))
            tasks.append(subprocess.Popen(command, env=os.environ | step, stdout=subprocess.DEVNULL))
            cleanup.callback(tasks[-1].kill)
        for process in tasks:
            if process.wait(PATIENCE_S) != 0:
                raise subprocess.CalledProcessError(process.returncode, process.args)
