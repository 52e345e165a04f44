"""Tables past 2 and 4 GiB. `make test-large` runs this, and needs about 18 GiB of memory and 5 GiB of disk."""

import os

import pytest
from rig import PROBE, ProcessTest


class TestLarge(ProcessTest):
    @pytest.mark.parametrize("floats", [2**29 + 5, 2**30 + 5])
    @pytest.mark.parametrize("transport", ["tcp", "shm"])
    def test_checksums_match_and_heartbeats_keep_flowing(self, transport, floats):
        impatient = os.environ | {"PROBE_SILENCE_S": "3"}
        servers = self.start(PROBE, transport, "servers", 1, 1, env=impatient)
        address = servers.stdout.readline().strip()
        worker = self.start(PROBE, transport, "keep", address, floats, "file", env=impatient)
        pushed, pulled, restored = self.finish(worker)[0].split()
        assert [pulled, restored] == [pushed, pushed]
        assert (self.scratch / "file").stat().st_size > 4 * floats
        self.finish(servers)
        (self.scratch / "file").unlink()
