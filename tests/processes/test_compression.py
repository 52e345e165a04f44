"""Compressed jobs as real processes."""

import os
import signal

import pytest
from rig import TRANSPORTS
from training import TrainingTest, model_of, pids_of, summary_of

# Top-k spares the 1,796 floats of the small tensors.
SHARES = {"bf16": 0.5, "fp16": 0.5, "top-k": 0.0208, "int8": 8.25 / 32, "int4": 4.25 / 32}


class TestOnEveryTransport(TrainingTest):
    def test_top_k_gives_the_bits_of_tcp(self):
        job = ("cluster.compression=top-k", "model.hidden=[256, 64]", "train.epochs=0.5")
        expected = self.train(*job, "cluster.transport=tcp")[1]
        for transport in TRANSPORTS:
            assert self.train(*job, f"cluster.transport={transport}", "cluster.shards=2")[1] == expected


class TestCompression(TrainingTest):
    def test_each_codec_trains_in_each_mode_and_pushes_its_share_of_the_bytes(self):
        plain = self.train()[0]
        for codec, share in SHARES.items():
            for mode in ("bsp", "ssp", "switch", "k-async", "local-sgd") if codec == "top-k" else ("bsp", "asp"):
                job = (f"cluster.compression={codec}", f"consistency.mode={mode}", "consistency.switch_latest=0.5")
                summary = self.train(*job, "train.epochs=4")[0]
                assert summary["test_accuracy"] > 0.95, (codec, mode)
                if mode == "bsp":
                    assert summary["bytes_pushed"] / plain["bytes_pushed"] / 2 == pytest.approx(share, abs=0.002), codec

    def test_a_job_that_is_stopped_and_resumed_ends_with_the_same_bits(self):
        for codec in SHARES:
            job = (f"cluster.compression={codec}", "train.epochs=6", "checkpoint.every_seconds=0.05")
            launcher, out = self.start_under_way(*job)
            launcher.terminate()
            self.finish(launcher, 143)
            self.finish(self.start_training(*job, "cluster.shards=3", out=out, resume=True)[0])
            assert model_of(out) == self.train(*job, "checkpoint.every_seconds=0")[1], codec

    def test_it_outlives_a_worker(self):
        launcher, out = self.start_under_way("cluster.compression=top-k", "cluster.workers=3", "train.epochs=10")
        os.kill(pids_of(out)["worker", 0], signal.SIGKILL)
        self.finish(launcher)
        assert summary_of(out)["workers_lost"] == 1
        assert summary_of(out)["test_accuracy"] > 0.95

    def test_a_ring_is_refused_before_anything_starts(self):
        launcher, out = self.start_training("cluster.compression=bf16", "consistency.mode=allreduce")
        assert "mode allreduce: bf16 cannot serve a ring" in self.error_line(launcher, 2)
        assert not out.exists()
