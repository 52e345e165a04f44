"""Prints how many times as fast as gloo each collective of the torch.distributed backend is, on one host.

Usage: compare_collectives.py [RANKS]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

SIZES = {"256 B": 256, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}


def main() -> None:
    ranks = sys.argv[1] if len(sys.argv) > 1 else "2"
    script = Path(__file__).parent / "peers/collectives.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", str(script), *map(str, SIZES.values())]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    rows = [json.loads(line) for line in lines]
    print(f"| {ranks} ranks: shared memory, TCP | {' | '.join(SIZES)} |\n|---{'|---' * len(SIZES)}|")
    for call in dict.fromkeys(row["call"] for row in rows):
        of_call = [row for row in rows if row["call"] == call]
        cells = [f"{row['gloo'] / row['shm']:.2f}, {row['gloo'] / row['tcp']:.2f}" for row in of_call]
        print(f"| `{call}` | {' | '.join(cells)} |")
    for side in ("gloo", "shm", "tcp"):
        times = [f"{row[side] * 1e6:,.0f}" for row in rows if row["call"] == "all_reduce"]
        print(f"| `all_reduce` on {side}, µs | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
