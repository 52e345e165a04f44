"""What the tests of real processes share. CTest says where the build is, and which transports it has."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("PACELINE_BUILD", SOURCE / "build/release"))
TRANSPORTS = os.environ.get("PACELINE_TRANSPORTS", "tcp shm").split()
PROBE = BUILD / "tests/probe"
PATIENCE_S = 240


class ProcessTest(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="paceline-test-")))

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
