"""The SSP bound, checked from outside on real processes whose updates encode their worker and clock."""

import pytest
from rig import PROBE, TRANSPORTS, ProcessTest

WORKERS = 3
STEPS = 25


class TestStaleness(ProcessTest):
    def reads(self, transport, kind, bound):
        servers = self.start(PROBE, transport, "servers", WORKERS, 2)
        address = servers.stdout.readline().strip()
        workers = [self.start(PROBE, transport, kind, address, rank, WORKERS, bound, STEPS) for rank in range(WORKERS)]
        for reader, worker in enumerate(workers):
            output, hits = self.finish(worker)
            if kind == "rows":
                assert 0 < int(hits) < 3 * STEPS, hits
            for line in output.splitlines():
                clock, *held = map(int, line.split())
                yield reader, clock, held
        self.finish(servers)

    @pytest.mark.parametrize("bound", [0, 1, 3])
    @pytest.mark.parametrize("kind", ["stamps", "rows"])
    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_every_read_is_within_the_bound_and_some_are_at_it(self, transport, kind, bound):
        lags = []
        for reader, clock, held in self.reads(transport, kind, bound):
            for writer in range(WORKERS):
                stamps = held[writer * STEPS : (writer + 1) * STEPS]
                count = sum(stamps)
                assert stamps == [1] * count + [0] * (STEPS - count)
                assert abs(clock - count) <= (0 if writer == reader else bound)
                lags.append(clock - count)
        assert len(lags) == WORKERS * STEPS * 3 * WORKERS
        assert max(lags) == bound
