"""What the tests of real processes share. CTest says where the build is, and which transports it has."""

import os
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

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


class ProcessTest(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="paceline-test-")))
        self.home = self.scratch / "home"
        self.home.mkdir()
        # The tests may themselves run under a launcher, with the user's secret, or beside a GPU.
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "OMPI_"))}
        ours = {
            "HOME": str(self.home),
            "XDG_CACHE_HOME": "",
            "PACELINE_CACHE": "",
            "PACELINE_SECRET": "",
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.enterContext(mock.patch.dict(os.environ, kept | ours, clear=True))

    def wait_for(self, condition, limit_s=PATIENCE_S):
        """Returns its first true value."""
        deadline = time.monotonic() + limit_s
        while not (value := condition()):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)
        return value

    def read_until(self, stream, words):
        """Returns the first line that holds them."""
        before = ""
        while words not in (line := stream.readline()):
            self.assertTrue(line, f"no '{words}' in: {before}")
            before += line
        return line

    def serve(self, *arguments, **how):
        """Returns the process of `paceline serve`, and its address."""
        servers = self.start(PACELINE, "serve", *arguments, **how)
        return servers, self.read_until(servers.stdout, "listens on").split()[-1]

    def start(self, *command, **settings):
        """Starts a process that ends with the test, if not before."""
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.scratch, **settings}
        process = self.enterContext(subprocess.Popen([str(word) for word in command], text=True, **settings))
        self.addCleanup(process.kill)
        return process

    def finish(self, process, status=0):
        """Returns its standard output and its standard error."""
        output, errors = process.communicate(timeout=PATIENCE_S)
        self.assertEqual(process.returncode, status, errors)
        return output, errors
