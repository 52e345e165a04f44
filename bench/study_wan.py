"""Trains across slow links with a long round trip, under Paceline, DDP and torchft, and prints tables.

The parts `training` and `connection` need root. Finished runs stay in the build folder, under study-wan, and are not
repeated, so the study can be stopped and taken up again. Remove them after a change to the code.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import study_quality
from hosts import Host, switched_hosts
from study_quality import Curve, final, spread

BENCH = Path(__file__).resolve().parent
TORCHFT = BENCH.parent / "build/torchft"  # The Makefile installs it there.
WORKERS = 4
STEPS = {"small": 600, "large": 150}
PATIENCE_S = 3600


class Variant(NamedTuple):
    system: str
    settings: dict[str, Any]  # For that system's function in peers/wan_train.py.
    length: float = 1  # Of the job and its schedule.


def of_paceline(name: str) -> Variant:
    mode, _, codec = name.partition("+")
    return Variant("paceline", {"consistency": mode, "compression": codec or "none"})


GOAL = "streaming-diloco+int4"
OUTER = (1, 0.5, 30)  # As in Paceline's diloco: the rate, the momentum, and the updates over which that rises.
# Buckets of 8 MB overlap one another's round trips. PowerSGD pays three all-reduces for a bucket, so it has only one.
FP16 = Variant("ddp", {"bucket_mb": 8, "fp16": True})
POWER_SGD = Variant("ddp", {"bucket_mb": 1000, "power_sgd_rank": 4})
# DDP learns more from a step, so its quickest way to a given loss may be a shorter schedule.
VARIANTS = {
    "alone": Variant("alone", {}),
    "ddp+fp16": FP16,
    "ddp+fp16, shorter": FP16._replace(length=2 / 3),
    "ddp+powersgd": POWER_SGD,
    "ddp+powersgd, shorter": POWER_SGD._replace(length=2 / 3),
    "torchft-diloco": Variant("torchft", {"outer": OUTER}),
    "torchft-streaming": Variant("torchft", {"outer": OUTER, "fragments": 2, "delay_steps": 4, "alpha": 0.5}),
    **{name: of_paceline(name) for name in ("bsp+int4", "diloco+int4", GOAL, "streaming-diloco", "gossip")},
    # A fragment has half of those steps to travel in.
    **{
        f"{GOAL}, {steps} steps": Variant(
            "paceline", of_paceline(GOAL).settings | {"fragments": 2, "local_steps": steps}
        )
        for steps in (4, 10, 20)
    },
}
QUALITY_VARIANTS = ("ddp", "gossip", "bsp+int8", "bsp+int4", "diloco", "streaming-diloco", GOAL)


def output_of_first(commands: list[list[str]]) -> str:
    """Runs them together. If one fails it stops the others, which would wait for it."""
    with contextlib.ExitStack() as cleanup:
        output = cleanup.enter_context(tempfile.TemporaryFile("w+"))
        processes: list[subprocess.Popen[bytes]] = []
        for command in commands:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL if processes else output)
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        deadline = time.monotonic() + PATIENCE_S
        while any(process.poll() != 0 for process in processes):
            for process in processes:
                if process.poll():
                    raise subprocess.CalledProcessError(process.returncode, process.args)
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(commands[0], PATIENCE_S)
            time.sleep(0.2)
        output.seek(0)
        return output.read()


def rank_command(hosts: list[Host], rank: int, run: dict[str, object]) -> list[str]:
    variables = {
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": 29500,
        "WORLD_SIZE": len(hosts),
        "RANK": rank,
        "HOST_ADDRESS": hosts[rank].address,
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": 1,
        "PYTHONPATH": os.pathsep.join(map(str, (BENCH, TORCHFT))),
        "RUST_LOG": "error",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # Or each connection warns that its peer has no name.
    }
    # With a name of its own, so that backups are placed as on real hosts.
    named = ("unshare", "--uts", "sh", "-c", f'hostname host{rank} && exec "$@"', "sh")
    script = (sys.executable, "-B", BENCH / "peers/wan_train.py", json.dumps(run))
    return hosts[rank].command(*named, "env", *(f"{name}={value}" for name, value in variables.items()), *script)


def seconds_to(loss: float, curve: Curve) -> float:
    """Infinite if it never gets there."""
    if curve[0]["loss"] <= loss:
        return curve[0]["seconds"]
    for before, after in itertools.pairwise(curve):
        if after["loss"] <= loss:
            share = (before["loss"] - loss) / (before["loss"] - after["loss"])
            return before["seconds"] + share * (after["seconds"] - before["seconds"])
    return math.inf


def times_to(loss: float, curves: dict[str, Curve], ddps: list[str]) -> dict[str, str]:
    times = {name: seconds_to(loss, curve) for name, curve in curves.items()}
    best = min((times[name] for name in ddps), default=math.inf)
    return {
        name: "not reached" if math.isinf(each) else f"{each:.1f}" + f" ({each / best:.3f})" * math.isfinite(best)
        for name, each in times.items()
    }


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


@dataclass(frozen=True)
class Study:
    arguments: argparse.Namespace

    @property
    def folder(self) -> Path:
        return Path(self.arguments.build, "study-wan")

    def on_hosts(self, key: list[object], count: int, commands: Callable[[list[Host]], list[list[str]]]) -> Any:
        """What the first command prints, now or in an earlier run with that key."""
        megabits, round_trip_ms = self.arguments.megabits, self.arguments.round_trip_ms
        file = self.folder / f"{','.join(map(str, key))},{megabits}mbit,{round_trip_ms:g}ms.json"
        if not file.exists():
            print(f"running {file.stem}", file=sys.stderr, flush=True)
            with switched_hosts(count, megabits, round_trip_ms, self.arguments.build / "bin/delay_line") as hosts:
                figures = json.loads(output_of_first(commands(hosts)))
            file.write_text(json.dumps(figures))
        return json.loads(file.read_text())

    def variant(self, name: str) -> Variant:
        system, settings, length = VARIANTS.get(name) or of_paceline(name)
        if "power_sgd_rank" in settings and self.arguments.power_sgd_rank:
            settings = settings | {"power_sgd_rank": self.arguments.power_sgd_rank}
        return Variant(system, settings, length)

    def train(self, model: str, variant: Variant) -> Any:
        steps = round((self.arguments.steps or STEPS[model]) * variant.length)
        run = {"model_name": model, "steps": steps, "system": variant.system, "settings": variant.settings}
        key = [model, steps, variant.system, *(f"{name}={value}" for name, value in variant.settings.items())]
        return self.on_hosts(key, WORKERS, lambda hosts: [rank_command(hosts, rank, run) for rank in range(WORKERS)])

    def training_of(self, model: str) -> None:
        variants = {name: self.variant(name) for name in ("alone", *(self.arguments.variants or VARIANTS))}
        runs = {name: self.train(model, variant) for name, variant in variants.items()}
        curves = {name: run["curve"] for name, run in runs.items()}
        losses = {name: curve[-1]["loss"] for name, curve in curves.items()}
        goals = [losses[GOAL]] if GOAL in losses else []
        goals += sorted(loss for name, loss in losses.items() if name != "alone" and math.isfinite(loss))[-1:]
        ddps = [name for name, variant in variants.items() if variant.system == "ddp"]
        times = [times_to(goal, curves, ddps) for goal in goals]
        header = [f"{runs['alone']['model_bytes'] / 1e6:.1f} MB model", "Final loss", "Steps", "Step, ms"]
        header += ["Sent a step, MB", "Not waiting", "`alone`'s step ÷ its"]
        header += [f"Seconds to {goal:.3f} (÷ the best DDP's)" for goal in goals]
        rows = (
            [
                f"`{name}`",
                f"{losses[name]:.3f}",
                f"{run['steps']:.0f}",
                f"{run['step_seconds'] * 1000:.1f}",
                f"{run['step_bytes'] / 1e6:.3f}",
                "" if run["not_waiting"] is None else f"{run['not_waiting']:.0%}",
                f"{runs['alone']['step_seconds'] / run['step_seconds']:.0%}",
                *(column[name] for column in times),
            ]
            for name, run in runs.items()
        )
        print_table(header, rows)

    def training(self) -> None:
        for model in self.arguments.models:
            self.training_of(model)

    def transfer(self, role: str, codec: str = "none") -> Any:
        def commands(hosts: list[Host]) -> list[list[str]]:
            near, far = hosts
            script = (sys.executable, "-B", BENCH / "peers/wan_connection.py")
            serve = (sys.executable, "-m", "paceline", "serve", "--transport=tcp", "--replicas=1")
            other = (*script, "source", far.address) if role == "stream" else (*serve, f"--address={far.address}:7100")
            return [near.command(*script, role, far.address, codec), far.command(*other)]

        return self.on_hosts(["connection", role, codec], 2, commands)

    def connection(self) -> None:
        """The pull has no codec, since only a push reports its bytes."""
        stream, codec = self.transfer("stream"), self.arguments.codec
        runs = {"plain TCP": stream, f"`push`, {codec}": self.transfer("push", codec), "`pull`": self.transfer("pull")}
        link = f"{self.arguments.megabits} Mbit/s, a round trip of {stream['round_trip_ms']:.1f} ms"
        rates = {name: run["megabits"] for name, run in runs.items()}
        rows = (
            [name, f"{rate:.1f}", f"{rate / self.arguments.megabits:.1%}", f"{rate / stream['megabits']:.1%}"]
            for name, rate in rates.items()
        )
        print_table([link, "Payload, Mbit/s", "÷ the link's rate", "÷ plain TCP's"], rows)

    def on_loopback(self, name: str) -> list[Curve]:
        mode, _, codec = name.partition("+")
        flags = [f'--set=compression="{codec}"'] if codec else []
        flags += [f"--rounds={self.arguments.steps}"] if self.arguments.steps else []
        return study_quality.Study(self.folder).on_text("transformer", WORKERS, mode, *flags)

    def quality(self) -> None:
        cases = {name: self.on_loopback(name) for name in ("bsp", *(self.arguments.variants or QUALITY_VARIANTS))}
        rows = (
            [
                f"`{name}`",
                f"{final(curves):.3f}{spread(curves)}",
                f"{final(curves, 'samples'):,.0f}",
                "" if name == "ddp" else f"{final(curves, 'bytes_pushed') / final(cases['bsp'], 'bytes_pushed'):.4f}",
            ]
            for name, curves in cases.items()
        )
        print_table([f"{WORKERS} workers", "Final loss", "Samples", "`bytes_pushed` ÷ that of `bsp`"], rows)


def main() -> None:
    parts = {"connection": Study.connection, "quality": Study.quality, "training": Study.training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--variants", nargs="+", help=f"of {', '.join(VARIANTS)}, or any MODE[+CODEC] of Paceline's")
    parser.add_argument("--steps", type=int, help="for a short trial; a multiple of 10")
    parser.add_argument("--megabits", type=int, default=100, help="a second, each way on each host's link")
    parser.add_argument("--round-trip-ms", type=float, default=50)
    parser.add_argument("--power-sgd-rank", type=int)
    parser.add_argument("--codec", default="none", help="of the connection's push")
    arguments = parser.parse_args()
    study = Study(arguments)
    study.folder.mkdir(exist_ok=True)
    for part in arguments.parts:
        parts[part](study)


if __name__ == "__main__":
    main()
