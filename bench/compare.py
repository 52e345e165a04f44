"""Runs Paceline and its peers in turn, several times, and prints tables of medians and ratios in Markdown.

`make compare` runs it, with a Python that has PyTorch.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

BENCH = Path(__file__).resolve().parent
SIZES = {256: "256 B", 64 << 10: "64 KiB", 1 << 20: "1 MiB", 16 << 20: "16 MiB", 100 << 20: "100 MiB"}
TRANSPORTS = ("tcp", "shm")
# Both sides train for this many epochs.
EPOCHS = {"mlp": 3, "cnn": 1}
TRAININGS = {
    "`mlp`": ("mlp", []),
    "`mlp`, held to TCP": ("mlp", ["cluster.transport=tcp"]),
    "`mlp`, mode `allreduce`": ("mlp", ["consistency.mode=allreduce"]),
    "`cnn`": ("cnn", []),
}
PEERS = {
    "push_pull": {"floor": "Floor", "floor reno": "Floor with Reno"},
    "all_reduce": {"mpi": "Open MPI", "mpi reno": "Open MPI with Reno", "gloo": "gloo with Reno"},
}
GROWTHS = {
    "100 MiB to 1 GiB, 2 workers": ((2, 100 << 20), (2, 1 << 30)),
    "4 to 40 workers, 16 MiB": ((4, 16 << 20), (40, 16 << 20)),
}

# We use Reno within a host, which is faster there than BBR. This runs a peer where Reno is the default.
RENO_SETUP = 'ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control && exec "$@"'
WITH_RENO = ("unshare", "--map-root-user", "--net", "sh", "-c", RENO_SETUP, "sh")

# Who measured it, what was measured, and the figure.
Figures = Iterator[tuple[str, str, float]]


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, timeout=1800, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def peer(name: str, *command: object) -> Figures:
    for line in output_of(*command).splitlines():
        case, figure = line.split()
        yield name, case, float(figure)


def ours(build: Path, cases: str, seconds: float = 0.15) -> Figures:
    flags = (f"--benchmark_filter=^({cases})", "--benchmark_format=json", f"--benchmark_min_time={seconds}")
    for case in json.loads(output_of(build / "bin/paceline-bench", *flags))["benchmarks"]:
        name = "/".join(case["name"].split("/")[:3])
        yield "ours", name, case["p50_us"]
        yield "memory", name, case["memory_mib"]


def ours_at_each_size(build: Path, family: str) -> Figures:
    """For about as many rounds as the peers make."""
    yield from ours(build, f"{family}/(256|65536|1048576|16777216)$")
    yield from ours(build, f"{family}/104857600$", seconds=0.5)


def measure_wire(build: Path) -> Figures:
    yield from peer("floor", build / "floor")
    yield from ours_at_each_size(build, "push_pull/(tcp|shm)")
    yield from peer("floor reno", *WITH_RENO, build / "floor")
    mpirun = ("mpirun", "--allow-run-as-root", "-n", 2, "--mca", "pml", "ob1", "--mca", "btl_tcp_if_include", "lo")
    over_tcp = (*mpirun, "--mca", "btl", "self,tcp", build / "mpi_all_reduce", "tcp")
    yield from peer("mpi", *over_tcp)
    yield from ours_at_each_size(build, "all_reduce/tcp")
    yield from peer("mpi reno", *WITH_RENO, *over_tcp)
    yield from ours_at_each_size(build, "all_reduce/shm")
    yield from peer("mpi", *mpirun, "--mca", "btl", "self,vader", build / "mpi_all_reduce", "shm")
    yield from peer("gloo", *WITH_RENO, sys.executable, BENCH / "peers/gloo_all_reduce.py")


def measure_training(build: Path) -> Figures:
    for model, epochs in EPOCHS.items():
        lines = output_of(
            *WITH_RENO, sys.executable, BENCH / "peers/ddp_train.py", "--model", model, "--epochs", epochs
        )
        yield (
            "ddp",
            model,
            statistics.harmonic_mean(json.loads(line)["samples_per_second"] for line in lines.splitlines()),
        )
        for name, (trained, settings) in TRAININGS.items():
            if trained != model:
                continue
            with tempfile.TemporaryDirectory() as out:
                flags = [f"--set={setting}" for setting in ("model.device=cpu", f"train.epochs={epochs}", *settings)]
                output_of(
                    build / "bin/paceline", "train", BENCH.parent / f"conf/fashion-{model}.toml", *flags, "--out", out
                )
                yield "ours", name, json.loads(Path(out, "summary.json").read_text())["samples_per_second"]


def measure_growth(build: Path) -> Figures:
    return ours(build, "fan_in/(tcp|shm)")


def shown(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def print_table(head: list[str], rows: list[list[str]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(row) + " |")
    print()


def report_wire(medians: dict[tuple[str, str], float]) -> None:
    for family, peers in PEERS.items():
        rows = []
        for transport in TRANSPORTS:
            for size, label in SIZES.items():
                time = medians["ours", f"{family}/{transport}/{size}"]
                rows.append([f"{transport}, {label}", shown(time)])
                for name in peers:
                    theirs = medians.get((name, f"{family}/{transport}/{size}"))
                    is_moot = "reno" in name and transport != "tcp"
                    rows[-1].append("" if is_moot or theirs is None else f"{shown(theirs)} (**{time / theirs:.2f}**)")
        print_table([f"`{family}`, µs", "Ours", *peers.values()], rows)


def report_training(medians: dict[tuple[str, str], float]) -> None:
    rows = []
    for name, (model, _) in TRAININGS.items():
        speed, theirs = medians["ours", name], medians["ddp", model]
        rows.append([name, shown(speed), shown(theirs), f"{speed / theirs:.2f}"])
    print_table(["Training", "Ours, samples/s", "DDP, samples/s", "Ours ÷ DDP"], rows)


def report_growth(medians: dict[tuple[str, str], float]) -> None:
    rows = []
    for transport in TRANSPORTS:
        for name, ends in GROWTHS.items():
            rows.append([f"{transport}, {name}"])
            for what in ("ours", "memory"):
                small, large = (
                    medians[what, f"fan_in/{transport}/{count}x{size}"] / count / size for count, size in ends
                )
                rows[-1].append(f"{large / small - 1:+.0%}")
    print_table(["`fan_in`", "Time for each byte pushed", "Memory for each byte pushed"], rows)


PARTS = {
    "wire": (measure_wire, report_wire),
    "training": (measure_training, report_training),
    "growth": (measure_growth, report_growth),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for compiler, name in (("c++", "floor"), ("mpicxx", "mpi_all_reduce")):
        output_of(
            compiler, "-O3", "-march=native", "-std=c++20", BENCH / f"peers/{name}.cpp", "-o", arguments.build / name
        )
    for part in arguments.parts:
        measure, report = PARTS[part]
        figures = defaultdict(list)
        for repeat in range(arguments.repeats):
            print(f"{part}: run {repeat + 1} of {arguments.repeats}", file=sys.stderr)
            for who, case, figure in measure(arguments.build):
                figures[who, case].append(figure)
        report({key: statistics.median(values) for key, values in figures.items()})


if __name__ == "__main__":
    main()
