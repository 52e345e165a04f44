"""Local steps are interrupted, saved and resumed."""

import os
import re
import signal
import time

import pytest
from training import TrainingTest, metrics_of, model_of, pids_of

ADAM = ("optimizer.name=adam", "optimizer.lr=0.001")
JOB = ("model.hidden=[16]", "train.epochs=6")


class TestLocalSteps(TrainingTest):
    def stop_once(self, out, *settings):
        earlier = out and pids_of(out)["worker", 0]
        launcher, out = self.start_training(*settings, out=out, resume=out is not None)
        self.wait_for(lambda: pids_of(out).get(("worker", 0), earlier) != earlier)
        self.wait_for(lambda: '"train loss"' in max(out.glob("events/worker-0*"), key=os.path.getmtime).read_text())
        launcher.send_signal(signal.SIGTERM)
        assert "saved a checkpoint at" in self.finish(launcher, 143)[0]
        return out

    @pytest.mark.parametrize(
        "job",
        [
            ("consistency.mode=local-sgd",),
            ("consistency.mode=local-sgd", "consistency.local_steps=7", "cluster.workers=3", *ADAM),
            ("consistency.mode=diloco", "cluster.compression=top-k", *ADAM),
            ("consistency.mode=allreduce", "consistency.local_steps=5"),
            ("consistency.mode=streaming-diloco", "consistency.fragments=3", "cluster.compression=int4", *ADAM),
        ],
        ids=" ".join,
    )
    def test_a_stopped_run_resumes_to_the_same_bits(self, job):
        """The straggler is in the middle of its steps while the others wait to push."""
        launcher, whole = self.start_training(*JOB, *job)
        self.finish(launcher)
        launcher, out = self.start_under_way(*JOB, *job, "straggler.kind=fixed", "straggler.delay_ms=40")
        time.sleep(0.1)
        launcher.terminate()
        assert "saved a checkpoint at" in self.finish(launcher, 143)[0]
        assert self.finish(self.start_training(*JOB, *job, out=out, resume=True)[0])[1] == ""
        assert model_of(out) == model_of(whole)
        losses = [[line["train_loss"] for line in metrics_of(run)] for run in (out, whole)]
        assert losses[0] == pytest.approx(losses[1])

    def test_a_round_that_outlasts_the_grace_is_interrupted(self):
        job = ("model.hidden=[16]", "train.epochs=20", "consistency.mode=local-sgd", "consistency.local_steps=400")
        expected = self.train(*job)[1]
        out = None
        for _ in range(2):
            out = self.stop_once(out, *job, "straggler.base_ms=100")
        assert [path.name for path in sorted(out.glob("checkpoints/*"))] == [
            f"samples-{0:016}.{ending}" for ending in ("ckpt", "worker-0.local", "worker-1.local")
        ]
        self.finish(self.start_training(*job, out=out, resume=True)[0])
        assert model_of(out) == expected

    def test_a_fragment_that_outlasts_the_grace_is_merged_early(self):
        job = ("consistency.mode=streaming-diloco", "consistency.local_steps=400", "train.epochs=100")
        out = self.stop_once(None, *job, "straggler.base_ms=100")
        assert len(list(out.glob("checkpoints/*.local"))) == 2

    def test_one_streaming_worker_with_no_outer_step_loses_no_step(self):
        job = (*JOB, "cluster.workers=1", "consistency.outer_momentum=0")
        plain = self.train(*job)[0]
        streamed = self.train(*job, "consistency.mode=streaming-diloco")[0]
        assert streamed["samples"] == plain["samples"]
        assert streamed["test_loss"] == pytest.approx(plain["test_loss"], rel=1e-3)
        assert streamed["bytes_pushed"] < plain["bytes_pushed"] / 6

    def test_when_stale_the_steps_so_far_are_pushed(self):
        job = ("consistency.mode=asp", "consistency.local_steps=400", "straggler.base_ms=100", "train.epochs=100")
        (checkpoint,) = self.stop_once(None, *job).glob("checkpoints/*.ckpt")
        assert 0 < int(re.search(r"\d+", checkpoint.name)[0]) < 400 * 16

    def test_periodic_checkpoints_have_parts_and_one_that_is_gone_is_named(self):
        job = (*JOB, *ADAM, "consistency.mode=diloco", "checkpoint.every_seconds=0.001", "checkpoint.keep=2")
        launcher, out = self.start_training(*job, "straggler.base_ms=5")
        self.finish(launcher)
        expected = model_of(out)
        assert len(list(out.glob("checkpoints/*"))) == 6
        max(out.glob("checkpoints/*.ckpt")).unlink()
        self.finish(self.start_training(*job, out=out, resume=True)[0])
        assert model_of(out) == expected

        max(out.glob("checkpoints/*.local")).unlink()
        errors = self.finish(self.start_training(*job, "train.epochs=7", "cluster.workers=3", out=out, resume=True)[0])[
            1
        ]
        assert re.search("worker-1.local: No such file.* optimizer of worker 1 starts afresh\n", errors)
        assert "has fewer workers; the local optimizer of worker 2 starts afresh" in errors
        assert len(errors.splitlines()) == 2

    @pytest.mark.parametrize("mode", ["bsp", "allreduce", "switch", "streaming-diloco", "gossip"])
    def test_workers_come_and_go(self, mode):
        job = (
            f"consistency.mode={mode}",
            "consistency.local_steps=4",
            "cluster.workers=3",
            "checkpoint.every_seconds=0.1",
        )
        launcher, out = self.start_under_way(*job)
        joiner = self.start(launcher.args[0], "join", out)
        self.wait_for(lambda: joiner.pid in pids_of(out).values())
        os.kill(pids_of(out)["worker", 0], signal.SIGKILL)
        self.wait_for_epochs(out)
        joiner.send_signal(signal.SIGINT)
        self.finish(joiner, 130)
        self.wait_for_epochs(out)
        launcher.terminate()
        assert "saved a checkpoint at" in self.finish(launcher, 143)[0]
        assert metrics_of(out)[-1]["test_accuracy"] > 0.95
