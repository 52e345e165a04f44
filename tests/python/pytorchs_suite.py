"""Runs the backend tests that PyTorch's wheel ships, on gloo and on Paceline, and compares them.

Usage: pytorchs_suite.py [PART_OF_A_NAME]
"""

import importlib
import multiprocessing
import os
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch._dynamo

import paceline.torch  # noqa: F401

FORK = multiprocessing.get_context("fork")


class AlsoGloo(str):
    """Some tests build their model only for the backends that they know."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def outcomes_on(backend, part_of_name):
    """By name: passed, skipped, or the failure's text."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("barrier", "test_dir"):
            Path(folder, name).mkdir()
        os.chdir(folder)
        os.environ.update(
            TEMP_DIR=folder, WORLD_SIZE="3", INIT_METHOD=f"file://{folder}/store", GLOO_SOCKET_IFNAME="lo"
        )
        os.environ["BACKEND"] = "gloo"  # Which tests are skipped is decided on import, by the backend's name.
        suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
        suite.BACKEND = AlsoGloo(backend)

        class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
            def setUp(self):
                super().setUp()
                self._start_processes(FORK.Process)  # Spawned, each would import PyTorch again.

            def run_test(self, *args):
                assert torch.distributed.group.WORLD.name() == backend
                super().run_test(*args)

        outcomes = {}
        for name in unittest.defaultTestLoader.getTestCaseNames(Tests):
            if part_of_name in name:
                Tests(name).run(result := unittest.TestResult())
                faults = [text for _, text in result.errors + result.failures]
                outcomes[name] = faults[0] if faults else "skipped" if result.skipped else "passed"
        return outcomes


def main():
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    part_of_name = sys.argv[1] if len(sys.argv) > 1 else ""
    with ProcessPoolExecutor(2, FORK) as pool:
        gloo, ours = pool.map(outcomes_on, ["gloo", "paceline"], [part_of_name] * 2)
    expected = {name for name, outcome in gloo.items() if outcome == "passed"}
    failed = {name for name in expected if ours[name] != "passed"}
    for name in sorted(failed):
        print(f"FAILED {name}\n{ours[name]}")
    for name in sorted(gloo.keys() - expected):
        if gloo[name] != "skipped":
            print(f"{name} fails on gloo, and {'passes' if ours[name] == 'passed' else 'fails'} on paceline")
    print(f"Of {len(gloo)} tests, {len(expected)} pass on gloo, and {len(expected - failed)} of those on paceline.")
    return int(not expected or bool(failed))


if __name__ == "__main__":
    sys.exit(main())
