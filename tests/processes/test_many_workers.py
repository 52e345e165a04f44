"""`make test-large` runs this, which starts 267 processes."""

import sys

from training import TrainingTest


class TestManyWorkers(TrainingTest):
    def test_none_of_256_is_lost_beside_two_busy_loops(self):
        for _ in range(2):
            self.start(sys.executable, "-c", "import time\nend = time.time() + 300\nwhile time.time() < end: pass")
        summary = self.train("cluster.workers=256", "cluster.shards=8", "train.batch=2", "train.epochs=5")[0]
        assert summary["workers_lost"] == 0
