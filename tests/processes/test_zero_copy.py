"""Valgrind's DHAT as an outside witness: what further steps add to a process's copies and allocations."""

import json
import re

import pytest
from rig import PROBE, TRANSPORTS, ProcessTest

CHUNK_BYTES = 65536
STEPS = 20
# These allocate by the clock, whatever is sent: a role's tick, and Highway timing itself as it loads.
BY_THE_CLOCK = re.compile("Role::set_tick|TimerResolution")


def total_in(report):
    profile = json.loads(report.read_text())
    places = [
        place for place in profile["pps"] if not any(BY_THE_CLOCK.search(profile["ftbl"][i]) for i in place["fs"])
    ]
    return sum(place["tb"] for place in places), sum(place["tbk"] for place in places)


class TestZeroCopy(ProcessTest):
    def totals(self, mode, transport, chunks, steps, chunk_bytes=CHUNK_BYTES):
        """Returns (bytes, blocks) for the shard's process and for the worker's."""
        self.setenv("PROBE_SILENCE_S", "60")  # Valgrind is slow.
        valgrind = ["valgrind", "--tool=dhat", f"--mode={mode}", "--dhat-out-file=dhat.%p", PROBE, transport]
        servers = self.start(*valgrind, "servers", 1, 1)
        worker = self.start(*valgrind, "traffic", servers.stdout.readline().strip(), chunk_bytes, chunks, steps)
        assert int(self.finish(worker)[0]) == steps
        self.finish(servers)
        return [total_in(self.scratch / f"dhat.{process.pid}") for process in (servers, worker)]

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_a_payload_is_copied_by_the_transport_alone(self, transport):
        chunks = 16
        few, many = (self.totals("copy", transport, chunks, steps) for steps in (2, 2 + STEPS))
        shard, worker = ((b[0] - a[0]) / (STEPS * chunks * CHUNK_BYTES) for a, b in zip(few, many, strict=True))
        print(f"{transport}: copies of the table a step: shard {shard:.4f}, worker {worker:.4f}")
        # On shared memory the shard's memcpy into the worker's weights is the transport.
        assert shard == pytest.approx((1 if transport == "shm" else 0), abs=0.01)
        assert worker == pytest.approx(0, abs=0.01)

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_nothing_is_allocated_for_a_chunk(self, transport):
        def for_further_steps(chunks):
            few, many = (self.totals("heap", transport, chunks, steps, chunk_bytes=4096) for steps in (2, 2 + STEPS))
            return sum(b[1] - a[1] for a, b in zip(few, many, strict=True))

        per_chunk = (for_further_steps(1025) - for_further_steps(1)) / (1024 * STEPS)
        print(f"{transport}: allocations a chunk: {per_chunk:.4f}")
        # Each tick also wakes a wait, and a longer run has more of them.
        assert per_chunk < 0.1
