"""Stopping, resuming, and what can happen to the files in between."""

import gzip
import os
import re
import resource
import shutil
import signal
import struct
from pathlib import Path

import pytest
from rig import SOURCE, is_alive
from training import TrainingTest, metrics_of, model_of, pids_of, summary_of

# 200 steps.
ADAM = ("optimizer.name=adam", "optimizer.lr=0.001", "train.epochs=10")


def checkpoints_of(out):
    return sorted(out.glob("checkpoints/*.ckpt"))


class TestCheckpoints(TrainingTest):
    def resume(self, out, *settings, status=0):
        return self.finish(self.start_training(*settings, out=out, resume=True)[0], status)

    def kill_all(self, launcher, out):
        pids = pids_of(out).values()
        launcher.kill()
        self.finish(launcher, -9)
        self.wait_for(lambda: not any(map(is_alive, pids)))

    def test_no_thread_that_computes_takes_the_signal(self):
        pid = pids_of(self.start_under_way("model.threads=2", "cluster.workers=1")[1])["worker", 0]
        takers = []
        for thread in Path(f"/proc/{pid}/task").iterdir():
            blocked = int(re.search(r"SigBlk:\s*(\w+)", (thread / "status").read_text())[1], 16)
            if not blocked >> (signal.SIGTERM - 1) & 1:
                takers.append(int(thread.name))
        assert takers == [pid]

    def test_a_stopped_job_resumes_to_the_same_bits_on_another_shard_count(self):
        for mode in ("bsp", "allreduce"):
            job = (*ADAM, f"consistency.mode={mode}")
            summary, model = self.train(*job)
            for number, send in ((signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGTERM, os.killpg)):
                launcher, out = self.start_under_way(*job, start_new_session=True)
                pids = pids_of(out).values()
                send(launcher.pid, number)
                output, errors = self.finish(launcher, 128 + number)
                assert "saved a checkpoint at" in output
                assert re.search(f"^paceline: warning: stopped by signal {number} .* --resume\n$", errors)
                self.assert_gone(pids)
                assert not (out / "summary.json").exists()

                assert re.search(r"resuming at [1-9]\d+ samples", self.resume(out, *job, "cluster.shards=3")[0])
                assert model_of(out) == model
                assert [line["epoch"] for line in metrics_of(out)] == list(range(1, 11))
                for name in ("samples", "bytes_pushed", "test_loss"):
                    assert summary_of(out)[name] == summary[name]

    def test_a_finished_run_goes_on_with_other_workers_and_another_mode(self):
        launcher, out = self.start_training()
        self.finish(launcher)
        self.resume(out, "train.epochs=3", "cluster.workers=3", "consistency.mode=ssp")
        self.resume(out, "train.epochs=4", "cluster.workers=1", "consistency.mode=asp")
        metrics = metrics_of(out)
        assert [line["epoch"] for line in metrics] == [1, 2, 3, 4]
        assert metrics[2]["train_loss"] < metrics[0]["train_loss"] / 2

    def test_another_model_is_refused_by_name_and_nothing_changes(self):
        launcher, out = self.start_training()
        self.finish(launcher)
        before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        assert "model.name is mlp there, but cnn" in self.resume(out, "model.name=cnn", status=2)[1]
        assert "optimizer.name is sgd there" in self.resume(out, "optimizer.name=adam", status=2)[1]
        assert "fc1.weight is [512, 64] there, but [9, 64]" in self.resume(out, "model.hidden=[9]", status=2)[1]
        for images in self.data.glob("*images*"):
            content = bytearray(gzip.decompress(images.read_bytes()))
            count = struct.unpack_from(">I", content, 4)[0]
            struct.pack_into(">I", content, 8, 4)
            images.write_bytes(gzip.compress(content[: 16 + count * 32]))
        assert "are 4x8x1, but those of the training data are 8x8x1" in self.resume(out, status=2)[1]
        assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    def test_a_model_without_a_checkpoint_is_never_overwritten(self):
        launcher, out = self.start_training()
        self.finish(launcher)
        shutil.rmtree(out / "checkpoints")
        assert "has a model but no checkpoint" in self.resume(out, status=2)[1]
        assert summary_of(out)["epoch"] == 2

    def test_ctrl_c_saves_even_if_it_ends_the_reader_of_the_output(self):
        launcher, out = self.start_under_way("straggler.base_ms=50")
        launcher.send_signal(signal.SIGINT)
        launcher.stdout.close()
        assert (launcher.wait(), len(checkpoints_of(out))) == (130, 1)

    def test_a_run_that_is_going_cannot_be_resumed(self):
        out = self.start_under_way()[1]
        assert "is still going" in self.resume(out, status=2)[1]

    def test_a_kill_during_a_save_leaves_the_last_whole_one(self):
        expected = self.train(*ADAM)[1]
        for _ in range(20):
            launcher, out = self.start_under_way(*ADAM, "checkpoint.every_seconds=0.001", "checkpoint.keep=1")
            self.wait_for(lambda out=out: checkpoints_of(out))
            leader = pids_of(out)["worker", 0]
            while not list(out.glob("checkpoints/*.part")) and launcher.poll() is None:
                pass
            os.kill(leader, signal.SIGSTOP)
            struck = list(out.glob("checkpoints/*.part"))
            self.kill_all(launcher, out)
            if struck and struck[0].exists():
                break
        else:
            pytest.fail("no kill fell within a save")
        assert "resuming at" in self.resume(out, *ADAM, "checkpoint.keep=2")[0]
        assert model_of(out) == expected
        assert [path.suffix for path in (out / "checkpoints").iterdir()] == [".ckpt"] * 2

    def test_a_save_that_does_not_fit_is_a_warning_and_harms_no_other(self):
        expected = self.train(*ADAM)[1]
        launcher, out = self.start_under_way(*ADAM, "checkpoint.every_seconds=0.02", "straggler.base_ms=20")
        self.wait_for(lambda: checkpoints_of(out))
        resource.prlimit(pids_of(out)["worker", 0], resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        assert re.search("File too large; the earlier .* unharmed", self.read_until(launcher.stderr, "cannot write"))
        saved = checkpoints_of(out)
        self.wait_for_epochs(out, 1)
        launcher.terminate()
        assert "saved a checkpoint" not in self.finish(launcher, 143)[0]
        assert sorted((out / "checkpoints").iterdir()) == saved
        self.resume(out, *ADAM)
        assert model_of(out) == expected

    def test_a_run_whose_last_files_cannot_be_written_fails(self):
        for room, cause in ((1 << 20, "the model is written, but"), (1 << 19, "model.safetensors: File too large")):
            launcher, out = self.start_under_way(*ADAM, "train.epochs=5", "straggler.base_ms=20")
            resource.prlimit(pids_of(out)["worker", 0], resource.RLIMIT_FSIZE, (room, room))
            assert cause in self.finish(launcher, 1)[1]
            assert (out / "model.safetensors").exists() == (room == 1 << 20)
            assert [*out.glob("summary.json"), *out.rglob("*.part")] == []

    def test_a_damaged_file_is_named_and_the_one_before_is_used(self):
        launcher, out = self.start_training(*ADAM, "checkpoint.every_seconds=0.001")
        self.finish(launcher)
        expected = model_of(out)
        oldest, middle, newest = checkpoints_of(out)
        newest.write_bytes(newest.read_bytes()[:-1000])
        content = bytearray(middle.read_bytes())
        content[100_000] ^= 1
        middle.write_bytes(content)
        output, errors = self.resume(out, *ADAM)
        assert f"{newest} is damaged: it ends too soon" in errors
        assert f"{middle} is damaged: its checksum is wrong" in errors
        assert str(oldest) in output
        assert model_of(out) == expected

        for checkpoint in checkpoints_of(out):
            checkpoint.write_bytes(b"")
        for _ in range(2):
            assert "no earlier one is whole" in self.resume(out, *ADAM, status=2)[1]

    def test_the_stored_sample_resumes(self):
        out = self.scratch / "stored"
        (out / "checkpoints").mkdir(parents=True)
        (out / "events").mkdir()
        shutil.copy(SOURCE / "tests/samples/job-v1.toml", out / "job.toml")
        content = gzip.decompress((SOURCE / "tests/samples/train-v1.ckpt.gz").read_bytes())
        (out / "checkpoints/samples-0000000000000640.ckpt").write_bytes(content)
        assert "resuming at 640 samples" in self.resume(out)[0]
        first, second = metrics_of(out)
        assert (first["samples"], first["test_accuracy"], second["samples"]) == (640, 0.25, 1280)
