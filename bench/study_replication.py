"""What backups cost `paceline train` with 4 workers, on links that are the limit. It needs root, and prints a table."""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from hosts import Host, switched_hosts, train_across
from runs import summary_of, words_for

MEGABITS = 200
WORKERS = 4
REPEATS = 3
# The shards, whether they are in the workers' processes, the codec, and the epochs of a run.
LAYOUTS = ((4, True, "none", 0.2), (4, False, "none", 0.2), (4, True, "top-k", 1))


class Run(NamedTuple):
    samples_per_second: float
    bytes_per_sample: float  # On the busiest link, in its busier direction, with the job's start and end.


def measure(hosts: list[Host], words: list[object], out: Path) -> Run:
    before = [count for host in hosts for count in host.link_bytes()]
    train_across(hosts, words)
    after = [count for host in hosts for count in host.link_bytes()]
    summary = summary_of(out)
    busiest = max(end - start for start, end in zip(before, after, strict=True))
    return Run(summary["samples_per_second"], busiest / summary["samples"])


def main(build: Path) -> None:
    print("| Shards | Codec | Mode | Samples/s, one copy and two | Cost | Busiest link, bytes a sample | Of its rate |")
    print("|---" * 7 + "|")
    for shards, is_colocated, codec, epochs in LAYOUTS:
        for mode in ("bsp", "asp"):
            runs: dict[int, list[Run]] = {1: [], 2: []}
            job = [f"cluster.workers={WORKERS}", f"cluster.shards={shards}", f"consistency.mode={mode}"]
            job += [
                f"train.epochs={epochs}",
                f"cluster.compression={codec}",
                f"cluster.colocate={str(is_colocated).lower()}",
            ]
            with (
                switched_hosts(WORKERS + (0 if is_colocated else shards), MEGABITS) as hosts,
                tempfile.TemporaryDirectory() as folder,
            ):
                out = Path(folder) / "run"
                for replicas in (1, 2) * REPEATS:
                    words = words_for(build, out, *job, f"cluster.replicas={replicas}")
                    runs[replicas].append(measure(hosts, words, out))
            one, two = (Run(*map(statistics.median, zip(*each, strict=True))) for each in runs.values())
            shares = (run.samples_per_second * run.bytes_per_sample * 8e-6 / MEGABITS for run in (one, two))
            where = "beside the workers" if is_colocated else "on hosts of their own"
            print(
                f"| {shards}, {where} | `{codec}` | `{mode}`",
                f"{one.samples_per_second:,.0f} and {two.samples_per_second:,.0f}",
                f"{1 - two.samples_per_second / one.samples_per_second:.0%}",
                f"{one.bytes_per_sample:,.0f} and {two.bytes_per_sample:,.0f}",
                " and ".join(f"{share:.0%}" for share in shares) + " |",
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
