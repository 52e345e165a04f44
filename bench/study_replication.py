"""What backups cost `paceline train` with 4 workers, on links that are the limit. It needs root, and prints a table."""

import statistics
import sys
import tempfile
from pathlib import Path

from hosts import switched_hosts, train_across
from runs import summary_of, words_for

MEGABITS = 200
WORKERS = 4
REPEATS = 3
# The shards, whether they are in the workers' processes, the codec, and the epochs of a run.
LAYOUTS = ((4, True, "none", 0.2), (4, False, "none", 0.2), (4, True, "top-k", 1))


def main(build: Path) -> None:
    print("| Shards | Codec | Mode | One copy, samples/s | Two | Cost |\n|---|---|---|---|---|---|")
    for shards, is_colocated, codec, epochs in LAYOUTS:
        for mode in ("bsp", "asp"):
            speeds: dict[int, list[float]] = {1: [], 2: []}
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
                for replicas in (1, 2) * REPEATS:
                    out = Path(folder) / "run"
                    train_across(hosts, words_for(build, out, *job, f"cluster.replicas={replicas}"))
                    speeds[replicas].append(summary_of(out)["samples_per_second"])
            one, two = map(statistics.median, speeds.values())
            where = "beside the workers" if is_colocated else "on hosts of their own"
            print(
                f"| {shards}, {where} | `{codec}` | `{mode}` | {one:,.0f} | {two:,.0f} | {1 - two / one:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
