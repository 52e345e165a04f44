"""Times batched pulls and pushes of random rows over TCP, beside Redis's MGET and MSET of the same rows.

Redis gets every advantage: its commands are written beforehand and pipelined, and its replies are not parsed.
"""

import argparse
import contextlib
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from alternations import REPEATS, Comparison, print_table, shown_median
from numpy.typing import NDArray

import paceline

WIDTH = 64
ROW_BYTES = 4 * WIDTH
BATCH = 4096
KEYS_PER_COMMAND = 256
BATCHES_PER_ROUND = 200
Keys = NDArray[np.uint64]


@contextlib.contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process: subprocess.Popen[str], words: str) -> str:
    assert process.stdout is not None
    return next(line for line in process.stdout if words in line)


def peak_bytes(process: subprocess.Popen[str]) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


class Redis:
    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reply = memoryview(bytearray(2 * BATCH * ROW_BYTES))

    @staticmethod
    def commands(keys: Keys, rows: NDArray[np.float32] | None = None) -> tuple[bytes, int]:
        """MSET with rows, and else MGET; and the size of the replies."""

        def strings(values: NDArray[np.generic]) -> NDArray[np.uint8]:
            data = values.reshape(len(keys), -1).view(np.uint8)
            head, tail = (np.frombuffer(text * len(keys), np.uint8) for text in (b"$%d\r\n" % data.shape[1], b"\r\n"))
            return np.hstack([head.reshape(len(keys), -1), data, tail.reshape(len(keys), -1)])

        words = strings(keys) if rows is None else np.hstack([strings(keys), strings(rows)])
        name, words_each = (b"MGET", 1) if rows is None else (b"MSET", 2)
        parts = np.split(words, range(KEYS_PER_COMMAND, len(keys), KEYS_PER_COMMAND))
        text = b"".join(b"*%d\r\n$4\r\n%s\r\n%s" % (1 + words_each * len(part), name, part.tobytes()) for part in parts)
        if rows is not None:
            return text, len(b"+OK\r\n") * len(parts)
        return text, sum(len(b"*%d\r\n" % len(part)) + len(part) * (ROW_BYTES + len(b"$256\r\n\r\n")) for part in parts)

    def exchange(self, text: bytes, reply_bytes: int) -> memoryview:
        self._socket.sendall(text)
        if self._socket.recv_into(self._reply, reply_bytes, socket.MSG_WAITALL) != reply_bytes:
            sys.exit("Redis hung up")
        return self._reply[:reply_bytes]


@contextlib.contextmanager
def redis_server() -> Iterator[tuple[subprocess.Popen[str], Redis]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as folder,
        running("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder) as process,
    ):
        read_until(process, "Ready to accept")
        yield process, Redis(port)


@contextlib.contextmanager
def paceline_server() -> Iterator[tuple[subprocess.Popen[str], paceline.Worker]]:
    with running(sys.executable, "-m", "paceline", "serve", "--transport", "tcp") as process:
        address = read_until(process, "listens on").split()[-1]
        with paceline.Worker(coordinator=address, rank=0, transport="tcp") as worker:
            yield process, worker


def push(table: paceline.SparseTable, keys: Keys, rows: NDArray[np.float32]) -> None:
    table.inc_rows(keys, rows)
    table.clock()


def rows_per_second(action: Callable[[int], object]) -> float:
    start = time.perf_counter()
    for batch in range(BATCHES_PER_ROUND):
        action(batch)
    return BATCH * BATCHES_PER_ROUND / (time.perf_counter() - start)


def time_round(
    table: paceline.SparseTable, redis: Redis, batches: list[Keys], rows: NDArray[np.float32]
) -> list[float]:
    gets, sets = ([Redis.commands(keys, given) for keys in batches] for given in (None, rows))

    def pull(batch: int) -> None:
        table.read_rows(batches[batch])

    return [
        rows_per_second(pull),
        rows_per_second(lambda batch: redis.exchange(*gets[batch])),
        rows_per_second(lambda batch: push(table, batches[batch], rows)),
        rows_per_second(lambda batch: redis.exchange(*sets[batch])),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=REPEATS)
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    keys = random.integers(2**64, size=arguments.rows, dtype=np.uint64)
    rows = random.random((BATCH, WIDTH), np.float32)
    pieces = np.split(keys, range(BATCH, len(keys), BATCH))

    comparison, table_rows = Comparison(), []
    with redis_server() as (peer, redis):
        for piece in pieces:
            redis.exchange(*Redis.commands(piece, rows[: len(piece)]))
        assert bytes(redis.exchange(*Redis.commands(keys[1:2])))[-2 - ROW_BYTES : -2] == rows[1].tobytes()
        for rule, arrays, cache_mib in ((paceline.Add(), 1, 0), (paceline.Add(), 1, 64), (paceline.Adam(), 3, 0)):
            with paceline_server() as (shard, worker):
                table = worker.sparse("t", WIDTH, rule, "ssp", cache_bytes=cache_mib << 20)
                for piece in pieces:
                    push(table, piece, rows[: len(piece)])
                assert arrays > 1 or (table.read_row(keys[1]) == rows[1]).all()
                rounds = [
                    time_round(table, redis, [random.choice(keys, BATCH) for _ in range(BATCHES_PER_ROUND)], rows)
                    for _ in range(arguments.rounds)
                ]
                pulls, gets, pushes, sets = zip(*rounds, strict=True)
                cells = [f"`{type(rule).__name__}`", f"{cache_mib} MiB"]
                for ours, theirs in ((pulls, gets), (pushes, sets)):
                    cells += [shown_median(ours), comparison.ratio(ours, theirs)]
                table_rows.append([*cells, f"{peak_bytes(shard) / (arrays * len(keys) * ROW_BYTES):.2f}"])
        head = ["Rule", "Cache", "Pull, rows/s", "÷ MGET", "Push, rows/s", "÷ MSET", "Memory ÷ rows and state"]
        print_table(head, table_rows)
        print(f"Redis took {peak_bytes(peer) / (len(keys) * ROW_BYTES):.2f} times the rows' memory.")
    print(comparison.verdict())


if __name__ == "__main__":
    main()
