"""`python -m paceline status` on a run folder."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from ranks import PATIENCE_S, servers

import paceline

SAMPLE = Path(__file__).parents[1] / "samples/coordinator-v1.json"


def status(place, expected=0):
    command = [sys.executable, "-m", "paceline", "status", place]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == expected, result.stderr
    return result.stderr if expected else result.stdout


def test_each_job_in_a_folder_is_shown_until_it_ends():
    with paceline.Worker(out="run", job="first") as first:
        with paceline.Worker(out="run") as second:
            shown = status("run")
            assert first.coordinator in shown and second.coordinator in shown and f" {os.getpid()} " in shown
        shown = status("run")
        assert first.coordinator in shown and second.coordinator not in shown
    assert "the run in run has finished" in status("run", 2)


def test_servers_that_wait_and_servers_that_were_killed():
    with servers("--workers=2", "--out=run") as (_, address):
        shown = status("run")
        assert address in shown and "the job waits for worker 0, worker 1" in shown
    assert "the run in run was stopped" in status("run", 1)


def test_the_folder_of_paceline_train():
    Path("run/events").mkdir(parents=True)
    Path("run/job.toml").touch()
    assert "has not started" in status("run", 1)
    with servers("--job=name") as (_, address):
        entry = {"role": "coordinator", "rank": 0, "host": socket.gethostname(), "address": address, "job": "name"}
        Path("run/processes.json").write_text(json.dumps([entry]))
        assert address in status("run")
    Path("run/summary.json").touch()
    assert "has finished" in status("run", 2)


def test_folders_that_lead_nowhere():
    assert "there is no run in typo" in status("typo", 2)
    assert "there is no run in ." in status(".", 2)
    Path("run/events").mkdir(parents=True)
    shutil.copy(SAMPLE, "run")
    assert "that job runs on elsewhere.invalid and listens on loopback" in status("run", 2)
    Path("run", SAMPLE.name).write_text("{")
    assert "names no coordinator" in status("run", 2)
