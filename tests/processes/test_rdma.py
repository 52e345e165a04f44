"""Real verbs. `make test-rdma` runs this in the Soft-RoCE guest, where a skip is a failure."""

import json
import os

from rig import BUILD
from training import PACELINE, TrainingTest

SHORT = ("train.epochs=0.5", "cluster.shards=2")
RNR_COUNTERS = ("rcvd_rnr_err", "send_rnr_err", "retry_rnr_exceeded_err")


class Rdma(TrainingTest):
    def counters(self):
        return json.loads(self.finish(self.start("rdma", "-j", "statistic", "show", "link", "rxe0/1"))[0])[0]

    def assert_traffic_and_no_retries(self, before):
        after = self.counters()
        self.assertGreater(after["rdma_sends"], before["rdma_sends"] + 100)
        self.assertEqual([after[name] for name in RNR_COUNTERS], [0, 0, 0])

    def test_the_conformance_suite_passes(self):
        before = self.counters()
        suite = self.start(BUILD / "tests/transport_tests", "--gtest_filter=*/verbs", "--gtest_output=json:suite.json")
        output = suite.communicate()[0]
        self.assertEqual(suite.returncode, 0, output)
        tests = json.loads((self.scratch / "suite.json").read_text())["testsuites"][0]["testsuite"]
        self.assertEqual({test["result"] for test in tests}, {"COMPLETED"}, output)
        self.assert_traffic_and_no_retries(before)

    def test_every_mode_trains_and_bsp_equals_tcp_bit_for_bit(self):
        before = self.counters()
        models = {}
        for mode in ("bsp", "ssp", "asp"):
            summary, models[mode] = self.train(
                *SHORT,
                "cluster.transport=rdma",
                f"cluster.address={os.environ['RDMA_ADDR']}",
                f"consistency.mode={mode}",
            )
            self.assertEqual(summary["transport"], "rdma")
            self.assertGreater(summary["test_accuracy"], 0.9, mode)
        self.assert_traffic_and_no_retries(before)
        self.assertTrue(self.train(*SHORT, "cluster.transport=tcp")[1] == models["bsp"])

    def test_a_low_locked_memory_limit_is_explained(self):
        without_the_privilege = ("setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock")
        for limit in (64 << 10, 1 << 20):
            wrapper = ("prlimit", f"--memlock={limit}", *without_the_privilege)
            errors = self.finish(
                self.start_training("cluster.transport=rdma", wrapper=wrapper)[0], 2 if limit < 1e5 else 1
            )[1]
            self.assertRegex(
                errors, f"error: .* bytes would pass the locked-memory limit of {limit} bytes; .*ulimit -l"
            )

    def test_the_doctor_finds_the_device(self):
        self.assertRegex(self.finish(self.start(PACELINE, "doctor"))[0], "rdma +works +through rxe0 at ")
