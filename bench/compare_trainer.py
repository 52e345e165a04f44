"""Fine-tunes with stock Trainer and with Paceline's under `ssp`, on 4 workers with a rotating straggler."""

import json
import statistics
import sys

from alternations import BENCH, output_of

SEEDS = 3
DELAYS_MS = (50, 100)
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def train(mode: str, delay_ms: int, seed: int) -> dict[str, float]:
    command = (sys.executable, *TORCHRUN, "--nproc-per-node=4", BENCH / "peers/trainer_train.py", mode)
    output = output_of("env", "GLOO_SOCKET_IFNAME=lo", *command, f"--delay-ms={delay_ms}", f"--seed={seed}")
    result: dict[str, float] = json.loads(output.splitlines()[-1])
    return result


def main() -> None:
    print("| Delay | Stock, s | `ssp`, s | Speed ÷ stock's | Stock's loss | `ssp`'s loss |\n|---|---|---|---|---|---|")
    for delay_ms in DELAYS_MS:
        stock, ours = zip(
            *((train("stock", delay_ms, seed), train("ssp", delay_ms, seed)) for seed in range(SEEDS)), strict=True
        )
        seconds = [f"{statistics.mean(run['seconds'] for run in side):.1f}" for side in (stock, ours)]
        ratios = ", ".join(f"{theirs['seconds'] / run['seconds']:.2f}" for theirs, run in zip(stock, ours, strict=True))
        losses = [", ".join(f"{run['loss']:.3f}" for run in side) for side in (stock, ours)]
        print(f"| {delay_ms} ms | {' | '.join([*seconds, ratios, *losses])} |", flush=True)


if __name__ == "__main__":
    main()
