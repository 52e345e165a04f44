"""One end of a connection that study_wan.py times:  wan_connection.py source|stream|push|pull ADDRESS [CODEC].

`source` feeds `stream` over plain TCP, and the other two are a job's only worker. All but `source` print JSON.
"""

import json
import socket
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import paceline

TABLE_BYTES = 30_000_000
TURNS = 5
ECHOES = 20
PORT = 7100


def steady_megabits(transfer: Callable[[], int]) -> float:
    """A second, of the bytes that the calls return. The first call is not timed, since TCP starts slowly."""
    transfer()
    start = time.monotonic()
    return sum(transfer() for _ in range(TURNS)) * 8e-6 / (time.monotonic() - start)


def source(address: str) -> None:
    with socket.create_server((address, PORT)) as listener, listener.accept()[0] as peer:
        for _ in range(ECHOES):
            peer.sendall(peer.recv(1))
        peer.recv(1)
        for _ in range(1 + TURNS):
            peer.sendall(bytes(TABLE_BYTES))


def connect(address: str) -> socket.socket:
    for _ in range(100):
        try:
            return socket.create_connection((address, PORT))
        except ConnectionRefusedError:
            time.sleep(0.1)
    raise TimeoutError(f"nothing listens on {address}:{PORT}")


def stream(address: str) -> dict[str, float]:
    with connect(address) as peer:
        round_trips, buffer = [], bytearray(TABLE_BYTES)
        for _ in range(ECHOES):
            start = time.monotonic()
            peer.sendall(b"?")
            peer.recv(1)
            round_trips.append(time.monotonic() - start)
        peer.sendall(b"!")
        megabits = steady_megabits(lambda: peer.recv_into(buffer, TABLE_BYTES, socket.MSG_WAITALL))
    return {"megabits": megabits, "round_trip_ms": 1000 * statistics.median(round_trips)}


def table(call: str, address: str, codec: str) -> dict[str, float]:
    values = np.random.default_rng(0).standard_normal(TABLE_BYTES // 4, np.float32)
    with paceline.Worker(coordinator=f"{address}:{PORT}", rank=0, transport="tcp") as worker:
        dense = worker.dense("table", {"values": values}, compression=codec)

        def pull() -> int:
            dense.pull()
            return TABLE_BYTES

        def push() -> int:
            return dense.push({"values": values}).bytes_pushed

        return {"megabits": steady_megabits(push if call == "push" else pull)}


def main(role: str, address: str, codec: str = "none") -> None:
    if role == "source":
        source(address)
    else:
        print(json.dumps(stream(address) if role == "stream" else table(role, address, codec)))


if __name__ == "__main__":
    main(*sys.argv[1:])
