"""Children that a rank makes by fork(), as a DataLoader does."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks import PATIENCE_S, die, hear, results, tell

import paceline


def sockets_of(process):
    links = [os.path.realpath(entry) for entry in Path(f"/proc/{process}/fd").iterdir()]
    return {Path(link).name for link in links if "socket:" in link}


@contextlib.contextmanager
def orphan_killed():
    try:
        yield
    finally:
        if Path("child").exists():
            os.kill(int(hear("child")), signal.SIGKILL)


def fork_a_sleeper():
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, b".")
        while True:
            signal.pause()
    tell("child", str(child))
    os.read(reading, 1)
    return child


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_killed_rank_is_noticed_though_its_child_lives(transport):
    def run(rank):
        before = sockets_of("self")
        with paceline.Worker(transport=transport, silence_seconds=10 * PATIENCE_S) as worker:
            table = worker.dense("t", {"w": np.zeros(9000)})
            table.push_pull()
            worker.sync()
            if rank == 1:
                tell("kept", str(len(sockets_of(fork_a_sleeper()) - before)))
                die()
            assert not table.push_pull().incomplete
            return worker.workers

    with orphan_killed():
        assert results(run, 2) == [1, None]
        assert hear("kept") == "0"


def test_the_port_is_free_again_though_a_child_lives():
    with orphan_killed():
        with paceline.Worker() as worker:
            fork_a_sleeper()
        socket.create_server(("127.0.0.1", int(worker.coordinator.split(":")[1]))).close()


def test_a_child_runs_a_job_of_its_own_and_its_exit_leaves_the_parents_alone():
    script = """
import os, sys, numpy, paceline
with paceline.Worker(out="run") as worker:
    table = worker.dense("t", {"w": numpy.zeros(1)})
    for step in range(5):
        table.push_pull({"w": [1]})
        if (child := os.fork()) == 0:
            own = paceline.Worker().dense("t", {"w": numpy.zeros(1)})
            own.push_pull({"w": [7]})
            worker.close()
            sys.exit(int(own.weights["w"][0]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert table.weights["w"][0] == 5
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE_S)
    events = map(json.loads, Path("run/events/worker-0.jsonl").read_text().splitlines())
    assert [event["clock"] for event in events if event.get("event") == "step"] == [0, 1, 2, 3, 4]
