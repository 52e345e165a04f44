"""Whatever happens to a job, it goes on or it ends, says why, and leaves no process."""

import os
import re
import shlex
import signal
import struct
import time

from rig import TRANSPORTS, is_alive
from training import TrainingTest, metrics_of, model_of, pids_of, summary_of

PROMISED_S = 15
MODES = ("bsp", "ssp", "asp", "allreduce")


class FailureTest(TrainingTest):
    def stop(self, launcher):
        """Returns its standard error."""
        launcher.terminate()
        return self.finish(launcher, 143)[1]


class TestOnEveryTransport(FailureTest):
    """The guest runs these too, so they keep few processes going at a time, and have little arithmetic."""

    def command(self, *settings, **how):
        return super().command("model.hidden=[64, 32]", "cluster.chunk_bytes=4096", *settings, **how)

    def start_jobs(self, *settings):
        return [self.start_under_way(f"cluster.transport={transport}", *settings) for transport in TRANSPORTS]

    def test_the_rest_go_on_without_a_killed_worker(self):
        for mode in MODES:
            for launcher, out in self.start_jobs(f"consistency.mode={mode}", "cluster.workers=3"):
                pids = pids_of(out)
                os.kill(pids.pop(("worker", 1)), signal.SIGKILL)
                assert re.search("lost worker 1 .* with 2 of its workers", self.read_until(launcher.stderr, "goes on"))
                self.wait_for_epochs(out)
                assert pids_of(out) == pids
                self.stop(launcher)
                self.assert_gone(pids.values())

    def test_a_frozen_worker_is_evicted_and_stays_out_when_it_is_continued(self):
        jobs = self.start_jobs("cluster.workers=3") + self.start_jobs("cluster.workers=3", "consistency.mode=allreduce")
        victims = [pids_of(out)["worker", 0] for _, out in jobs]
        for victim in victims:
            os.kill(victim, signal.SIGSTOP)
        self.wait_for(lambda: not any(("worker", 0) in pids_of(out) for _, out in jobs), PROMISED_S)
        for victim, (launcher, out) in zip(victims, jobs, strict=True):
            self.wait_for_epochs(out)
            os.kill(victim, signal.SIGCONT)
            self.wait_for(lambda victim=victim: not is_alive(victim), PROMISED_S)
            self.wait_for_epochs(out)
            assert re.search("lost worker 0 .* silent for 10 s; the job goes on", self.stop(launcher))
            epochs = [line["epoch"] for line in metrics_of(out)]
            assert epochs == list(range(1, len(epochs) + 1))

    def test_without_a_backup_a_lost_shard_has_the_job_go_back_to_a_checkpoint(self):
        job = ("train.epochs=6", "cluster.shards=2", "cluster.replicas=1", "optimizer.name=adam", "optimizer.lr=0.001")
        expected = self.train(*job, "cluster.transport=tcp")[1]
        for number, how in ((signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "stopped by a signal")):
            jobs = []
            for transport in TRANSPORTS:
                settings = (f"cluster.transport={transport}", "straggler.base_ms=20", "checkpoint.every_seconds=0.1")
                launcher, out = self.start_under_way(*job, *settings)
                self.wait_for(lambda out=out: list(out.glob("checkpoints/*.ckpt")))
                jobs.append((launcher, out, pids_of(out)))
                os.kill(jobs[-1][2]["shard", 1], number)
            for launcher, out, pids in jobs:
                told = re.search(
                    rf"(?s)shard 1 \(pid \d+\) was {how}.*again from the checkpoint at \d+ samples, so about (\d+) sa",
                    self.finish(launcher)[1],
                )
                assert (summary_of(out)["shards_lost"], summary_of(out)["samples_redone"]) == (1, int(told[1]))
                assert model_of(out) == expected
                assert [line["epoch"] for line in metrics_of(out)] == [1, 2, 3, 4, 5, 6]
                self.assert_gone(pids.values())


class TestFailures(FailureTest):
    def test_a_job_that_loses_its_leader_still_finishes_and_counts_the_loss(self):
        for mode in MODES:
            launcher, out = self.start_under_way(f"consistency.mode={mode}", "cluster.workers=4", "train.epochs=20")
            os.kill(pids_of(out)["worker", 0], signal.SIGTERM if mode == "ssp" else signal.SIGKILL)
            self.finish(launcher)
            summary = summary_of(out)
            assert (summary["workers_lost"], summary["epoch"]) == (1, 20), mode
            assert summary["test_accuracy"] > 0.95
            assert [line["epoch"] for line in metrics_of(out)] == list(range(1, 21))

    def test_too_few_workers_end_the_job_and_its_command_resumes_it(self):
        launcher, out = self.start_under_way("cluster.min_workers=2", "train.epochs=20")
        os.kill(pids_of(out)["worker", 1], signal.SIGKILL)
        error = self.finish(launcher, 1)[1].splitlines()[-1]
        assert re.search("error: lost worker 1 .* that leaves 1 of the 2 needed", error)
        steps = [line for line in (out / "events/worker-0.jsonl").read_text().splitlines() if '"event":"step"' in line]
        output = self.finish(self.start(*shlex.split(error.partition("run: ")[2])))[0]
        samples = int(re.search(r"resuming at (\d+) samples", output)[1])
        assert 16 * len(steps) + 320 <= samples < 32 * len(steps)
        checkpoint = (out / f"checkpoints/samples-{samples:016}.ckpt").read_bytes()
        assert struct.pack("<Q5sQQ", 5, b"model", len(steps), samples) in checkpoint  # The table's clock.
        assert summary_of(out)["epoch"] == 20

    def test_a_shard_that_dies_before_any_checkpoint_has_the_job_start_again(self):
        expected = self.train("train.epochs=8")[1]
        for victim, layout in ((("shard", 0), "false"), (("worker", 0), "true")):
            launcher, out = self.start_under_way("train.epochs=8", f"cluster.colocate={layout}")
            os.kill(pids_of(out)[victim], signal.SIGKILL)
            assert "starting again from the beginning" in self.finish(launcher)[1]
            assert model_of(out) == expected

    def test_a_shard_that_always_dies_is_given_up_on(self):
        launcher, out = self.start_under_way()
        victims = set()
        while launcher.poll() is None:
            if (victim := pids_of(out)["shard", 0]) not in victims:
                victims.add(victim)
                os.kill(victim, signal.SIGKILL)
            time.sleep(0.02)
        assert re.search("error: (lost )?shard 0 .* after 5 restarts .* --resume", self.finish(launcher, 1)[1])
        assert len(victims) == 6

    def test_a_stuck_worker_is_named_and_then_evicted_but_a_slow_one_is_not(self):
        job = ("straggler.kind=fixed", "cluster.wait_seconds=4", "train.epochs=0.1")
        stuck, stuck_out = self.start_training(*job, "straggler.delay_ms=3600000")
        slow, slow_out = self.start_training(*job, "straggler.delay_ms=3000")
        assert re.search("(?s)worker 0 .* no progress .* will be evicted at 4 s.*goes on with 1", self.finish(stuck)[1])
        self.finish(slow)
        assert [summary_of(out)["workers_lost"] for out in (stuck_out, slow_out)] == [1, 0]

    def test_suspending_the_whole_job_evicts_nobody(self):
        launcher, out = self.start_under_way("cluster.wait_seconds=5", start_new_session=True)
        pids = pids_of(out)
        os.killpg(launcher.pid, signal.SIGSTOP)
        time.sleep(12)
        os.killpg(launcher.pid, signal.SIGCONT)
        self.wait_for_epochs(out, 10)
        assert pids_of(out) == pids
        assert len(self.stop(launcher).splitlines()) == 1

    def test_stopping_the_launcher_leaves_nothing_even_of_a_frozen_process(self):
        for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
            launcher, out = self.start_under_way()
            pids = pids_of(out)
            os.kill(pids["worker", 0], signal.SIGSTOP)
            launcher.send_signal(number)
            assert launcher.wait(PROMISED_S) == status
            self.wait_for(lambda pids=pids: not any(map(is_alive, pids.values())), PROMISED_S)

    def test_divergence_ends_the_job_with_advice(self):
        for mode in ("bsp", "asp"):
            launcher, out = self.start_training("optimizer.lr=1e6", f"consistency.mode={mode}")
            assert re.search("error: training diverged to NaN .* lower optimizer.lr", self.finish(launcher, 1)[1])
            assert not (out / "model.safetensors").exists()
