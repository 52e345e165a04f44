"""GPUDirect between the strict GPU and Soft-RoCE. `make test-rdma-long` runs this in the guest."""

import json
import os
import re

from rig import BUILD, PACELINE
from strict_gpu import RDMA_WAIT, TRIAL_WAITS, StrictGpuTest, result_of

CNN = ("model.name=cnn", "train.epochs=0.25")
CARD = {"LD_PRELOAD": BUILD / "tests/strict/libpaceline_cuda.so"}


class TestGpuDirect(StrictGpuTest):
    def test_cnn_gets_the_bits_of_the_cpu_by_each_path(self):
        expected = result_of(*self.train(*CNN))
        job = (*CNN, "cluster.transport=rdma", f"cluster.address={os.environ['RDMA_ADDR']}")
        for card_has, path, why in (
            ("dma-buf peermem", "dma-buf", "\n"),
            ("peermem", "nvidia-peermem", r" \(dma-buf: cannot register"),
            ("", "staging", r" \(dma-buf: cannot register.*; nvidia-peermem: cannot register"),
        ):
            summary, model, output = self.train_on_gpu(*job, STRICT_CARD_HAS=card_has, **CARD)
            assert summary["gpu_path"] == path
            assert re.search(f"worker 1 moves table 'model' to and from its GPU by {path}{why}", output)
            assert result_of(summary, model) == expected, path
            assert (RDMA_WAIT in self.waits()) == (path != "staging")
        for wait in (RDMA_WAIT, "a layer's backward pass"):
            self.assert_spoilt_without(wait, expected, *job, STRICT_CARD_HAS="dma-buf", **CARD)

    def test_a_failed_trial_or_the_switch_leaves_staging_and_says_why(self):
        job = ("train.epochs=0.25", "cluster.workers=1")
        expected = result_of(*self.train(*job))
        job += ("cluster.transport=rdma", f"cluster.address={os.environ['RDMA_ADDR']}")
        wrong = "GPUDirect failed its trial transfer: what the card {} the GPU has a wrong checksum"
        read, written = wrong.format("read from"), wrong.format("wrote to")
        for variables, why in (
            ({"STRICT_CARD_MISSES": "reads"}, read),
            ({"STRICT_CARD_MISSES": "writes"}, written),
            *(
                ({"STRICT_GPU_IGNORES": wait}, why)
                for wait, why in zip(TRIAL_WAITS, (read, written, written), strict=True)
            ),
            ({"PACELINE_GPU_DIRECT": 0}, "PACELINE_GPU_DIRECT is 0"),
        ):
            summary, model, output = self.train_on_gpu(*job, STRICT_CARD_HAS="dma-buf", **variables, **CARD)
            assert f"to and from its GPU by staging ({why}" in output, variables
            assert (summary["gpu_path"], result_of(summary, model)) == ("staging", expected)

    def test_the_doctor_reports_the_trial(self):
        for misses, line in (
            ("", "ok     dma-buf passed its trial"),
            ("writes", "FAILED worker 0 moves table"),
        ):
            environment = self.strict(STRICT_CARD_HAS="dma-buf", STRICT_CARD_MISSES=misses, **CARD)
            doctor = self.start(PACELINE, "doctor", "--gpu", env=environment)
            self.read_until(doctor.stdout, line)
            doctor.kill()

    def test_a_lost_shard_changes_no_bit(self):
        job = ("cluster.transport=rdma", f"cluster.address={os.environ['RDMA_ADDR']}")
        self.assert_outlives_a_shard(*job, STRICT_CARD_HAS="dma-buf", **CARD)

    def test_a_table_takes_the_next_path_when_the_gpu_refuses_one(self):
        for refused, path in (("", "dma-buf"), ("export", "nvidia-peermem"), ("rdma", "staging")):
            environment = self.strict(STRICT_GPU_REFUSES=refused, STRICT_CARD_HAS="dma-buf peermem", **CARD)
            words = (BUILD / "tests/gpu_tests", "--gtest_filter=*/rdma", "--gtest_output=json:suite.json")
            suite = self.start(*words, env=environment)
            output = suite.communicate()[0]
            assert suite.returncode == 0, output
            tests = json.loads((self.scratch / "suite.json").read_text())["testsuites"][0]["testsuite"]
            assert [test["result"] for test in tests] == ["COMPLETED"] * 3
            assert [test.get("path") for test in tests] == [path, None, None]
