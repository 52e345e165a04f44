"""Real verbs. `make test-rdma` runs this in the Soft-RoCE guest, where a skip is a failure."""

import json
import os
import re

import pytest
from rig import BUILD, PACELINE, PROBE
from training import TrainingTest

SHORT = ("train.epochs=0.5", "cluster.shards=2")
RNR_COUNTERS = ("rcvd_rnr_err", "send_rnr_err", "retry_rnr_exceeded_err")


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

    def verbs_calls(self, chunk_bytes, chunks, steps):
        """Returns (work requests, registrations) for the shard's process and for the worker's."""
        counted = os.environ | {"LD_PRELOAD": str(BUILD / "tests/libverbs_counter.so"), "PROBE_SILENCE_S": "60"}
        servers = self.start(PROBE, "rdma", "servers", 1, 1, env=counted)
        address = servers.stdout.readline().strip()
        worker = self.start(PROBE, "rdma", "traffic", address, chunk_bytes, chunks, steps, env=counted)
        return [[int(count) for count in self.finish(process)[1].split()] for process in (servers, worker)]

    def test_a_chunk_takes_two_work_requests_a_small_message_one_and_nothing_is_registered(self):
        for chunk_bytes, chunks, steps, expected in ((65536, 24, 20, 2), (256, 1, 480, 1)):
            few, many = (self.verbs_calls(chunk_bytes, chunks, count) for count in (1, 1 + steps))
            for role, before, after in zip(("shard", "worker"), few, many, strict=True):
                requests = (after[0] - before[0]) / (chunks * steps)
                print(f"{role}: {requests:.3f} work requests for each {chunk_bytes} bytes, {after[1]} registrations")
                assert requests == pytest.approx(expected, abs=0.01)  # A heartbeat may fall within a run.
                assert before[1] > 0
                assert after[1] == before[1]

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

    def test_the_doctor_finds_the_device(self):
        assert re.search("rdma +works +through rxe0 at ", self.finish(self.start(PACELINE, "doctor"))[0])
