"""Runs jobs on the strict GPU of tests/gpu/strict_gpu.hpp."""

import os
import signal

import pytest
from rig import BUILD
from training import TrainingTest, model_of, pids_of, summary_of

MODULES = f"{BUILD}/tests/strict:{BUILD}/lib/paceline"
RDMA_WAIT = "the writes of an RDMA card"
TRIAL_WAITS = (
    "the upload for a trial transfer",
    "the write of a trial transfer",
    "the download after a trial transfer",
)


class StrictGpuTest(TrainingTest):
    @pytest.fixture(autouse=True)
    def strict_log(self, isolation):
        self.log = self.scratch / "strict.log"

    def strict(self, **variables):
        """The environment of a process, with a fresh log."""
        self.log.write_text("")
        ours = {"PACELINE_MODULE_DIR": MODULES, "STRICT_GPU_LOG": self.log, "STRICT_GPU_COUNT": 2} | variables
        return os.environ | {name: str(value) for name, value in ours.items()}

    def train_on_gpu(self, *settings, **variables):
        """Returns the run's summary, its model's bytes and its output."""
        launcher, out = self.start_training("model.device=cuda", *settings, env=self.strict(**variables))
        output, errors = self.finish(launcher)
        return summary_of(out), model_of(out), output + errors

    def assert_spoilt_without(self, wait, expected, *settings, **variables):
        environment = self.strict(STRICT_GPU_IGNORES=wait, **variables)
        launcher, out = self.start_training("model.device=cuda", *settings, env=environment)
        launcher.communicate()
        assert wait in self.waits()
        assert launcher.returncode != 0 or result_of(summary_of(out), model_of(out)) != expected, wait

    def waits(self):
        return {line.removeprefix("waits for ") for line in self.log.read_text().splitlines() if "waits for" in line}

    def assert_outlives_a_shard(self, *settings, **variables):
        job = ("train.epochs=3", "cluster.shards=2", "model.hidden=[64, 32]", "cluster.chunk_bytes=4096")
        expected = self.train_on_gpu(*job, "cluster.transport=tcp")[1]
        slowly = ("model.device=cuda", "straggler.base_ms=20")
        launcher, out = self.start_under_way(*job, *slowly, *settings, env=self.strict(**variables))
        os.kill(pids_of(out)["shard", 1], signal.SIGKILL)
        self.finish(launcher)
        assert (model_of(out), summary_of(out)["shards_lost"], summary_of(out)["samples_redone"]) == (expected, 1, 0)


def result_of(summary, model, *_):
    return summary["train_loss"], summary["test_loss"], model
