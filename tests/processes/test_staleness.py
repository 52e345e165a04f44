"""The SSP bound, checked from outside on real processes whose updates encode their worker and clock."""

import itertools

from rig import PROBE, TRANSPORTS, ProcessTest

WORKERS = 3
STEPS = 25


class Staleness(ProcessTest):
    def reads(self, transport, kind, bound):
        servers = self.start(PROBE, transport, "servers", WORKERS, 2)
        address = servers.stdout.readline().strip()
        workers = [self.start(PROBE, transport, kind, address, rank, WORKERS, bound, STEPS) for rank in range(WORKERS)]
        for reader, worker in enumerate(workers):
            output, hits = self.finish(worker)
            if kind == "rows":
                self.assertTrue(0 < int(hits) < 3 * STEPS, hits)
            for line in output.splitlines():
                clock, *held = map(int, line.split())
                yield reader, clock, held
        self.finish(servers)

    def test_every_read_is_within_the_bound_and_some_are_at_it(self):
        for transport, kind in itertools.product(TRANSPORTS, ("stamps", "rows")):
            for bound in (0, 1, 3):
                with self.subTest(transport=transport, kind=kind, bound=bound):
                    lags = []
                    for reader, clock, held in self.reads(transport, kind, bound):
                        for writer in range(WORKERS):
                            stamps = held[writer * STEPS : (writer + 1) * STEPS]
                            count = sum(stamps)
                            self.assertEqual(stamps, [1] * count + [0] * (STEPS - count))
                            self.assertLessEqual(abs(clock - count), 0 if writer == reader else bound)
                            lags.append(clock - count)
                    self.assertEqual(len(lags), WORKERS * STEPS * 3 * WORKERS)
                    self.assertEqual(max(lags), bound)
