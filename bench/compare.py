"""Runs Paceline and its peers in turn, several times, and prints tables of medians and ratios in Markdown.

`make compare` runs it, with a Python that has PyTorch.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from alternations import BENCH, REPEATS, WITH_RENO, Comparison, alternate, output_of, print_table, shown_median

SIZES = {256: "256 B", 4 << 10: "4 KiB", 64 << 10: "64 KiB", 1 << 20: "1 MiB", 16 << 20: "16 MiB", 100 << 20: "100 MiB"}
TRANSPORTS = ("tcp", "shm")
# Of each side in each turn, about.
SECONDS = 0.3
# Both sides train for this many epochs.
EPOCHS = {"mlp": 3, "cnn": 1}
TRAININGS: dict[str, dict[str, list[str]]] = {
    "mlp": {"": [], ", held to TCP": ["cluster.transport=tcp"], ", mode `allreduce`": ["consistency.mode=allreduce"]},
    "cnn": {"": []},
}
GROWTHS = {
    "100 MiB to 1 GiB, 2 workers": ((2, 100 << 20), (2, 1 << 30)),
    "4 to 40 workers, 16 MiB": ((4, 16 << 20), (40, 16 << 20)),
}
MPIRUN = ("mpirun", "--allow-run-as-root", "-n", 2, "--mca", "pml", "ob1", "--mca", "btl_tcp_if_include", "lo")
# The client tries once, so it waits until the server listens.
UCX_PAIR = (
    'ucx_perftest >/dev/null & until [ -n "$(ss -Hltn)" ]; do kill -0 $! || exit; done; ucx_perftest 127.0.0.1 "$@"'
)


class Times(NamedTuple):
    median_us: float
    p99_us: float


@dataclass
class Run:
    build: Path
    repeats: int
    sizes: dict[int, str]
    comparison: Comparison

    def case(self, name: str, seconds: float = SECONDS) -> dict[str, Any]:
        flags = (f"--benchmark_filter=^{name}(/|$)", "--benchmark_format=json", f"--benchmark_min_time={seconds}")
        (case,) = json.loads(output_of(self.build / "bin/paceline-bench", *flags))["benchmarks"]
        return dict(case)

    def ours(self, name: str) -> Times:
        case = self.case(name)
        return Times(case["p50_us"], case["p99_us"])

    def floor(self, test: str, size: int) -> Times:
        return peer(self.build / "floor", test, size, rounds_for(size))

    def versus(self, ours: list[Times], theirs: list[Times]) -> list[str]:
        ratio = self.comparison.ratio((turn.median_us for turn in ours), (turn.median_us for turn in theirs))
        return [shown_times(theirs), ratio]


def rounds_for(size: int) -> int:
    """As many as take SECONDS over TCP, which is taken to need 10 µs and then move 3 GB a second."""
    return max(10, round(SECONDS / (10e-6 + size / 3e9)))


def peer(*command: object) -> Times:
    return Times(*map(float, output_of(*WITH_RENO, *command).split()))


def shown_times(turns: list[Times]) -> str:
    return ", ".join(shown_median(column) for column in zip(*turns, strict=True))


def compare_push_pull(run: Run) -> None:
    rows = []
    for transport in TRANSPORTS:
        for size, label in run.sizes.items():
            ours = partial(run.ours, f"push_pull/{transport}/{size}")
            times = alternate({"ours": ours, "floor": partial(run.floor, transport, size)}, run.repeats)
            rows.append([f"{transport}, {label}", shown_times(times["ours"]), *run.versus(*times.values())])
    print_table(["`push_pull`, µs", "Ours", "Floor", "Ours ÷ floor"], rows)


def compare_all_reduce(run: Run) -> None:
    rows = []
    for transport, layer in zip(TRANSPORTS, ("tcp", "vader"), strict=True):
        for size, label in run.sizes.items():
            mpi = (*MPIRUN, "--mca", "btl", f"self,{layer}", run.build / "mpi_all_reduce", size, rounds_for(size))
            sides = {"mpi": partial(peer, *mpi), "ours": partial(run.ours, f"all_reduce/{transport}/{size}")}
            if transport == "tcp":
                gloo = (sys.executable, BENCH / "peers/gloo_all_reduce.py", size, min(rounds_for(size), 1000))
                sides["gloo"] = partial(peer, *gloo)
            times = alternate(sides, run.repeats)
            of_gloo = run.versus(times["ours"], times["gloo"])[1] if "gloo" in times else ""
            of_mpi = run.versus(times["ours"], times["mpi"])
            rows.append([f"{transport}, {label}", shown_times(times["ours"]), *of_mpi, of_gloo])
    print_table(["`all_reduce`, µs", "Ours", "Open MPI", "Ours ÷ Open MPI", "Ours ÷ gloo"], rows)


def ucx_round_trip_us(transport: str, size: int) -> float:
    """It prints half of one."""
    settings = ("env", f"UCX_TLS={'sm' if transport == 'shm' else transport}", "UCX_NET_DEVICES=lo")
    flags = ("-t", "tag_lat", "-s", size, "-n", rounds_for(size), "-w", 100, "-f", "-v")
    names, figures = output_of(*WITH_RENO, *settings, "sh", "-c", UCX_PAIR, "sh", *flags).splitlines()[-2:]
    return 2 * float(dict(zip(names.split(","), figures.split(","), strict=True))["50.0_percentile_lat"])


def compare_links(run: Run) -> None:
    rows = []
    for transport in TRANSPORTS:
        for size in (size for size in run.sizes if size <= 64 << 10):
            ours = partial(run.ours, f"link_ping_pong/{transport}/{size}")
            sides: dict[str, Callable[[], Any]] = {"ours": ours, "ucx": partial(ucx_round_trip_us, transport, size)}
            times = alternate(sides, run.repeats)
            ratio = run.comparison.ratio((turn.median_us for turn in times["ours"]), times["ucx"])
            rows.append([f"{transport}, {SIZES[size]}", shown_times(times["ours"]), shown_median(times["ucx"]), ratio])
    print_table(["`link_ping_pong`, µs", "Ours", "UCX", "Ours ÷ UCX"], rows)


def compare_bandwidth(run: Run) -> None:
    """A round moves its size twice, and the limit once."""
    size, rows = max(run.sizes), []
    for transport, limit in zip(TRANSPORTS, ("loopback", "memcpy"), strict=True):
        sides = {"ours": partial(run.ours, f"push_pull/{transport}/{size}"), "limit": partial(run.floor, limit, size)}
        times = alternate(sides, run.repeats)
        ours, theirs = (
            [ways * size / turn.median_us / 1e3 for turn in times[name]]
            for name, ways in zip(sides, (2, 1), strict=True)
        )
        rows.append(
            [transport, shown_median(ours), f"{limit}, {shown_median(theirs)}", run.comparison.ratio(ours, theirs)]
        )
    print_table([f"`push_pull` of {SIZES[size]}, GB/s", "Ours, both ways", "Beside", "Ratio"], rows)


def ddp_speed(model: str) -> float:
    lines = output_of(
        *WITH_RENO, sys.executable, BENCH / "peers/ddp_train.py", "--model", model, "--epochs", EPOCHS[model]
    )
    return float(statistics.harmonic_mean(json.loads(line)["samples_per_second"] for line in lines.splitlines()))


def our_speed(build: Path, model: str, settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--set={setting}" for setting in ("model.device=cpu", f"train.epochs={EPOCHS[model]}", *settings)]
        output_of(build / "bin/paceline", "train", BENCH.parent / f"conf/fashion-{model}.toml", *flags, "--out", out)
        return float(json.loads(Path(out, "summary.json").read_text())["samples_per_second"])


def compare_training(run: Run) -> None:
    rows = []
    for model, variants in TRAININGS.items():
        ours = {
            f"`{model}`{name}": partial(our_speed, run.build, model, settings) for name, settings in variants.items()
        }
        speeds = alternate({"ddp": partial(ddp_speed, model), **ours}, run.repeats)
        theirs = speeds.pop("ddp")
        for name, speed in speeds.items():
            rows.append([name, shown_median(speed), shown_median(theirs), run.comparison.ratio(speed, theirs)])
    print_table(["Training", "Ours, samples/s", "DDP, samples/s", "Ours ÷ DDP"], rows)


def compare_growth(run: Run) -> None:
    rows = []
    for transport in TRANSPORTS:
        for name, ends in GROWTHS.items():
            sides = {f"{count}x{size}": partial(run.case, f"fan_in/{transport}/{count}x{size}") for count, size in ends}
            turns = alternate(sides, run.repeats).values()
            small, large = (
                {what: [case[what] / count / size for case in cases] for what in ("p50_us", "memory_mib")}
                for cases, (count, size) in zip(turns, ends, strict=True)
            )
            time = run.comparison.ratio(large["p50_us"], small["p50_us"], lambda ratio: f"{ratio - 1:+.0%}")
            memory = statistics.median(large["memory_mib"]) / statistics.median(small["memory_mib"]) - 1
            rates = ", ".join(shown_median(1e-3 / each for each in end["p50_us"]) for end in (small, large))
            rows.append([f"{transport}, {name}", rates, time, f"{memory:+.0%}"])
    print_table(["`fan_in`", "GB/s pushed", "Time for each byte", "Memory for each byte"], rows)


PARTS = {
    "push_pull": compare_push_pull,
    "all_reduce": compare_all_reduce,
    "links": compare_links,
    "bandwidth": compare_bandwidth,
    "training": compare_training,
    "growth": compare_growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sizes", nargs="+", type=int, choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()
    for compiler, name in (("c++", "floor"), ("mpicxx", "mpi_all_reduce")):
        output_of(
            compiler, "-O3", "-march=native", "-std=c++20", BENCH / f"peers/{name}.cpp", "-o", arguments.build / name
        )
    run = Run(arguments.build, arguments.repeats, {size: SIZES[size] for size in arguments.sizes}, Comparison())
    for part in arguments.parts:
        PARTS[part](run)
    print(run.comparison.verdict())


if __name__ == "__main__":
    main()
