"""Valgrind as an outside witness: what further steps add to a process's copies, allocations and system calls."""

import collections
import json
import re

import pytest
from rig import PROBE, TRANSPORTS, ProcessTest

CHUNK_BYTES = 65536
STEPS = 20
# These allocate by the clock, whatever is sent: a role's tick, and Highway timing itself as it loads.
BY_THE_CLOCK = re.compile("Role::set_tick|TimerResolution")
# How often these are called depends on how long the loop waits.
WAITING = re.compile("clock_gettime|epoll_.*|pread64|timerfd_settime")
SYSTEM_CALL = re.compile(r"\) sys_(\w+).*?--> (?:\[pre-\w+\] )?(Success|Failure)", re.DOTALL)


def calls_in(log):
    """Those that succeeded, so no read that found nothing."""
    calls = SYSTEM_CALL.findall(log.read_text(errors="replace"))
    return collections.Counter(name for name, result in calls if result == "Success" and not WAITING.fullmatch(name))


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


@pytest.mark.parametrize("mode", ["bsp", "allreduce"])
class TestSmallSteps(ProcessTest):
    FURTHER_STEPS = 2000

    def reports(self, flags, transport, mode):
        """Returns those of a short and of a long run, for each process that steps or serves."""
        self.setenv("PROBE_SILENCE_S", "36000")  # So that there is no heartbeat.
        probe = ["valgrind", *flags, PROBE, transport]
        count, shards = (1, 1) if mode == "bsp" else (2, 0)
        runs = []
        for steps in (10, 10 + self.FURTHER_STEPS):
            servers = self.start(*(probe if shards else probe[-2:]), "servers", count, shards)
            address = servers.stdout.readline().strip()
            workers = [self.start(*probe, "rounds", address, rank, count, mode, steps) for rank in range(count)]
            assert [int(self.finish(worker)[0]) for worker in workers] == [count * steps] * count
            self.finish(servers)
            runs.append([self.scratch / f"report.{process.pid}" for process in workers + [servers] * shards])
        return zip(*runs, strict=True)

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_nothing_is_allocated(self, transport, mode):
        for few, many in self.reports(["--tool=dhat", "--dhat-out-file=report.%p"], transport, mode):
            each = (total_in(many)[1] - total_in(few)[1]) / self.FURTHER_STEPS
            print(f"{transport}, {mode}: allocations a step: {each:.3f}")
            assert each < 0.1

    def test_over_tcp_it_is_one_send_and_one_read(self, mode):
        for few, many in self.reports(["--tool=none", "--trace-syscalls=yes", "--log-file=report.%p"], "tcp", mode):
            each = {name: count / self.FURTHER_STEPS for name, count in (calls_in(many) - calls_in(few)).items()}
            print(f"{mode}: system calls a step: {each}")
            assert each.pop("sendto") == pytest.approx(1, abs=0.02)
            assert 0.5 <= each.pop("recvfrom") < 1.02  # A read may find the messages of two steps.
            assert sum(each.values()) < 0.02
