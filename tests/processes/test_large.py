"""Tables past 2 and 4 GiB. `make test-large` runs this, and needs about 18 GiB of memory and 5 GiB of disk."""

import os

from rig import PROBE, ProcessTest


class Large(ProcessTest):
    def test_checksums_match_and_heartbeats_keep_flowing(self):
        impatient = os.environ | {"PROBE_SILENCE_S": "3"}
        for transport in ("tcp", "shm"):
            for floats in (2**29 + 5, 2**30 + 5):
                with self.subTest(transport=transport, floats=floats):
                    servers = self.start(PROBE, transport, "servers", 1, 1, env=impatient)
                    address = servers.stdout.readline().strip()
                    worker = self.start(PROBE, transport, "keep", address, floats, "file", env=impatient)
                    pushed, pulled, restored = self.finish(worker)[0].split()
                    self.assertEqual([pulled, restored], [pushed, pushed])
                    self.assertGreater((self.scratch / "file").stat().st_size, 4 * floats)
                    self.finish(servers)
                    (self.scratch / "file").unlink()
