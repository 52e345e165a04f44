"""The trainer on NVIDIA's kernels, whose bits are not the CPU's. The GPU bundle runs these."""

import os
import re
import signal

import pytest
from rig import PACELINE
from training import TrainingTest, model_of, pids_of, summary_of

pytestmark = pytest.mark.skipif("PACELINE_NEEDS_GPU" not in os.environ, reason="it needs a GPU")


class TestOnAGpu(TrainingTest):
    def command(self, *settings, **how):
        return super().command("model.device=cuda", *settings, **how)

    @pytest.fixture(autouse=True)
    def visible_gpus(self, isolation, monkeypatch):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def train(self, *settings):
        """Workers that share a GPU warn of that."""
        launcher, out = self.start_training(*settings)
        self.finish(launcher)
        return summary_of(out), model_of(out), out

    @pytest.mark.parametrize("model", ["cnn", "resnet20"])
    def test_bsp_repeats_its_bits_on_every_transport_and_shard_count(self, model):
        summary, first, _ = self.train(f"model.name={model}", "cluster.transport=shm", "cluster.shards=1")
        assert (summary["device"], summary["gpu_path"]) == ("cuda", "staging")
        assert self.train(f"model.name={model}", "cluster.transport=tcp", "cluster.shards=3")[1] == first

    def test_fp32_trains_and_predicts_as_the_cpu_does(self):
        job = ("model.name=cnn", "model.precision=fp32", "train.epochs=0.5")
        on_gpu, _, out = self.train(*job)
        assert on_gpu["test_loss"] == pytest.approx(self.train(*job, "model.device=cpu")[0]["test_loss"], rel=1e-3)
        command = (PACELINE, "predict", out, self.data, "--device")
        on_cpu, on_gpu = (self.finish(self.start(*command, name))[0] for name in ("cpu", "cuda"))
        assert re.sub(r"\d\.\d+", "", on_gpu) == re.sub(r"\d\.\d+", "", on_cpu)

    @pytest.mark.parametrize(
        "setting",
        [
            *(f"consistency.mode={mode}" for mode in ("ssp", "allreduce", "diloco", "streaming-diloco", "gossip")),
            "cluster.compression=bf16",
        ],
    )
    def test_it_learns(self, setting):
        assert self.train(setting, "train.epochs=6")[0]["test_accuracy"] > 0.95

    def test_a_stopped_job_goes_on_to_the_same_bits(self):
        job = ("model.name=resnet20", "train.epochs=6", "straggler.base_ms=5")
        launcher, out = self.start_under_way(*job)
        launcher.terminate()
        self.finish(launcher, 143)
        self.finish(self.start_training(*job, out=out, resume=True)[0])
        assert model_of(out) == self.train(*job)[1]

    @pytest.mark.parametrize("mode", ["bsp", "allreduce"])
    def test_a_worker_dies_and_another_joins(self, mode):
        launcher, out = self.start_under_way(f"consistency.mode={mode}", "cluster.workers=3")
        os.kill(pids_of(out)["worker", 1], signal.SIGKILL)
        self.read_until(launcher.stderr, "goes on")
        joiner = self.start(PACELINE, "join", out)
        self.read_until(joiner.stdout, "worker 3 computes on GPU")
        self.wait_for(lambda: joiner.pid in pids_of(out).values())
        self.wait_for_epochs(out)
        launcher.terminate()
        assert re.findall(r"test accuracy ([\d.]+)%", self.finish(launcher, 143)[0])[-1] == "100.00"
