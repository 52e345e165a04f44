"""Trains the DLRM of examples/dlrm_clicks.py on 2 workers, with TorchRec and with Paceline, in turn."""

import functools
import itertools
import json
import statistics
import sys
from collections.abc import Iterator

from alternations import BENCH, REPEATS, WITH_RENO, Comparison, alternate, output_of, print_table, shown_median

STEPS = 2000
VARIANTS = {"torchrec": "TorchRec", "bsp": "`bsp`", "ssp": "`ssp`", "bsp 1": "`bsp`, `replicas=1`"}
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def train(variant: str, seeds: Iterator[int]) -> dict[str, float]:
    mode, *replicas = variant.split()
    command = (sys.executable, "-B", *TORCHRUN, BENCH / "peers/dlrm_train.py", mode, STEPS, next(seeds), *replicas)
    result: dict[str, float] = json.loads(
        output_of(*WITH_RENO, "env", "GLOO_SOCKET_IFNAME=lo", *command).splitlines()[-1]
    )
    return result


def main() -> None:
    comparison = Comparison()
    runs = alternate({name: functools.partial(train, name, itertools.count()) for name in VARIANTS}, REPEATS)
    speeds, aucs = ({name: [run[key] for run in runs[name]] for name in runs} for key in ("samples_per_second", "auc"))
    rows = []
    for name, title in VARIANTS.items():
        gaps = [ours - theirs for ours, theirs in zip(aucs[name], aucs["torchrec"], strict=True)]
        against = [
            comparison.ratio(speeds[name], speeds["torchrec"]),
            f"{statistics.mean(gaps):+.4f} ({min(gaps):+.4f} to {max(gaps):+.4f})",
        ]
        ratio, gap = against if name != "torchrec" else ("", "")
        rows.append([title, shown_median(speeds[name]), ratio, f"{statistics.mean(aucs[name]):.4f}", gap])
    print_table(["", "Samples/s", "÷ TorchRec's", "AUC", "Less TorchRec's"], rows)
    print(comparison.verdict())


if __name__ == "__main__":
    main()
