"""What the tests of real processes share. CTest says where the build is, and which transports it has."""

import contextlib
import os
import random
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("PACELINE_BUILD", SOURCE / "build/release"))
TRANSPORTS = os.environ.get("PACELINE_TRANSPORTS", "tcp shm").split()
PACELINE = BUILD / "bin/paceline"
PROBE = BUILD / "tests/probe"
PATIENCE_S = 240


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def free_port(count=1):
    """The first of so many in a row, below those that the system hands out by itself."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


class ProcessTest:
    @pytest.fixture(autouse=True)
    def isolation(self, monkeypatch):
        """Gives the test a folder and a home. What it leaves in `cleanups` is done before they go."""
        with contextlib.ExitStack() as self.cleanups:
            self.scratch = Path(self.cleanups.enter_context(tempfile.TemporaryDirectory(prefix="paceline-test-")))
            self.home = self.scratch / "home"
            self.home.mkdir()
            self.setenv = monkeypatch.setenv
            self.setenv("HOME", str(self.home))
            # The tests may themselves run under a launcher, with the user's secret, or beside a GPU.
            for name in list(os.environ):
                if name.startswith(("SLURM_", "OMPI_")):
                    monkeypatch.delenv(name)
            for name in ("XDG_CACHE_HOME", "PACELINE_CACHE", "PACELINE_SECRET", "CUDA_VISIBLE_DEVICES"):
                self.setenv(name, "")
            # With either of these, pytest would spend minutes on a full diff of two models that differ.
            for name in ("CI", "BUILD_NUMBER"):
                monkeypatch.delenv(name, raising=False)
            yield

    def wait_for(self, condition, limit_s=PATIENCE_S):
        """Returns its first true value."""
        deadline = time.monotonic() + limit_s
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return value

    def read_until(self, stream, words):
        """Returns the first line that holds them."""
        before = ""
        while words not in (line := stream.readline()):
            assert line, f"no '{words}' in: {before}"
            before += line
        return line

    def serve(self, *arguments, **how):
        """Returns the process of `paceline serve`, and its address."""
        servers = self.start(PACELINE, "serve", *arguments, **how)
        return servers, self.read_until(servers.stdout, "listens on").split()[-1]

    def start(self, *command, **settings):
        """Starts a process that ends with the test, if not before."""
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.scratch, **settings}
        process = self.cleanups.enter_context(subprocess.Popen([str(word) for word in command], text=True, **settings))
        self.cleanups.callback(process.kill)
        return process

    def finish(self, process, status=0):
        """Returns its standard output and its standard error."""
        output, errors = process.communicate(timeout=PATIENCE_S)
        assert process.returncode == status, errors
        return output, errors
