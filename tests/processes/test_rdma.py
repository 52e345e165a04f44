"""Real verbs. `make test-rdma` runs this in the Soft-RoCE guest, where a skip is a failure."""

import json
import os
import re
import struct
import subprocess

from rig import BUILD, PROBE
from training import TrainingTest

SHORT = ("train.epochs=0.5", "cluster.shards=2")
RNR_COUNTERS = ("rcvd_rnr_err", "send_rnr_err", "retry_rnr_exceeded_err")
VERBS_CALLS = struct.Struct("5q")  # Work requests, those inline, those signalled, doorbells, and registrations.


class TestRdma(TrainingTest):
    def counters(self):
        return json.loads(self.finish(self.start("rdma", "-j", "statistic", "show", "link", "rxe0/1"))[0])[0]

    def assert_traffic_and_no_retries(self, before):
        after = self.counters()
        assert after["rdma_sends"] > before["rdma_sends"] + 100
        assert [after[name] for name in RNR_COUNTERS] == [0, 0, 0]

    def test_the_conformance_suite_passes(self):
        before = self.counters()
        suite = self.start(BUILD / "tests/transport_tests", "--gtest_filter=*/verbs", "--gtest_output=json:suite.json")
        output = suite.communicate()[0]
        assert suite.returncode == 0, output
        tests = json.loads((self.scratch / "suite.json").read_text())["testsuites"][0]["testsuite"]
        assert {test["result"] for test in tests} == {"COMPLETED"}, output
        self.assert_traffic_and_no_retries(before)

    def test_a_communicators_collectives_pass(self):
        before = self.counters()
        output = self.finish(self.start(BUILD / "tests/api_tests", "--gtest_filter=Communicator.*"))[0]
        assert "[  PASSED  ] 2 tests" in output
        self.assert_traffic_and_no_retries(before)

    def test_every_mode_trains_and_bsp_equals_tcp_bit_for_bit(self):
        before = self.counters()
        models = {}
        for mode in ("bsp", "ssp", "asp", "allreduce"):
            summary, models[mode] = self.train(
                *SHORT,
                "cluster.transport=rdma",
                f"cluster.address={os.environ['RDMA_ADDR']}",
                f"consistency.mode={mode}",
            )
            assert summary["transport"] == "rdma"
            assert summary["test_accuracy"] > 0.9, mode
        self.assert_traffic_and_no_retries(before)
        assert self.train(*SHORT, "cluster.transport=tcp")[1] == models["bsp"]

    def start_counted(self, counts, *arguments):
        """Starts a probe that counts its verbs calls in the file `counts`, and is too patient to send a heartbeat."""
        counts.write_bytes(bytes(VERBS_CALLS.size))
        counter = {"LD_PRELOAD": str(BUILD / "tests/libverbs_counter.so"), "VERBS_COUNTS": str(counts)}
        environment = os.environ | counter | {"PROBE_SILENCE_S": "36000"}
        return self.start(PROBE, "rdma", *arguments, env=environment, stdin=subprocess.PIPE)

    def count_verbs_calls(self, chunk_bytes, chunks, steps):
        """Returns the shard's and the worker's, for each step."""
        files = [self.scratch / role for role in ("shard", "worker")]
        servers = self.start_counted(files[0], "servers", 1, 1)
        worker = self.start_counted(files[1], "bursts", servers.stdout.readline().strip(), chunk_bytes, chunks, steps)
        # The first burst is left out, since the credits of the start's messages merge in one run and not in the next.
        assert worker.stdout.readline() == f"{steps}\n"
        before = [VERBS_CALLS.unpack(file.read_bytes()) for file in files]
        print(file=worker.stdin, flush=True)
        assert worker.stdout.readline() == f"{2 * steps}\n"
        after = [VERBS_CALLS.unpack(file.read_bytes()) for file in files]
        self.finish(worker)
        self.finish(servers)
        assert all(counts[-1] > 0 for counts in before)
        counts = [[(b - a) / steps for a, b in zip(*side, strict=True)] for side in zip(before, after, strict=True)]
        print(f"{chunks} x {chunk_bytes} B: {counts}")
        return counts

    def test_a_small_push_pull_is_one_inline_request_each_way_and_one_in_16_is_signalled(self):
        assert self.count_verbs_calls(256, 1, 480) == [[1, 1, 1 / 16, 1, 0]] * 2

    def test_a_chunk_takes_two_work_requests_a_window_one_doorbell_and_nothing_is_registered(self):
        shard, worker = self.count_verbs_calls(65536, 24, 20)
        for requests, inlined, signalled, doorbells, registrations in (shard, worker):
            assert (requests, inlined, registrations) == (48, 24, 0)
            assert signalled <= doorbells <= 24
        assert worker[3] <= 1 + 24 - 8  # The other chunks leave as their credits come.

    def test_a_low_locked_memory_limit_is_explained(self):
        without_the_privilege = ("setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock")
        for limit in (64 << 10, 1 << 20):
            wrapper = ("prlimit", f"--memlock={limit}", *without_the_privilege)
            errors = self.finish(self.start_training("cluster.transport=rdma", wrapper=wrapper)[0], 2)[1]
            assert re.search(
                f"error: .* bytes would pass the locked-memory limit of {limit} bytes; .*ulimit -l", errors
            )

        servers, address = self.serve("--transport=rdma")
        wrapper = ("prlimit", f"--memlock={8 << 20}", *without_the_privilege)
        errors = self.finish(self.start(*wrapper, PROBE, "rdma", "traffic", address, 1 << 18, 64, 1), 1)[1]
        assert re.search(f"{16 << 20} more bytes would pass the locked-memory limit of {8 << 20} bytes; ", errors)
        assert "locked-memory limit" in self.finish(servers, 2)[1]
