"""Runs `paceline train` on a small made-up data set."""

import gzip
import itertools
import json
import random
import struct

import pytest
from rig import PACELINE, SOURCE, ProcessTest, is_alive

JOB = SOURCE / "conf/fashion-mlp.toml"
TRAIN_SAMPLES = 640


def write_dataset(folder):
    """8x8 images of noise, in which the class is the bright quarter."""
    folder.mkdir()
    noise = random.Random(0)
    for split, count in (("train", TRAIN_SAMPLES), ("t10k", 101)):
        labels = [sample % 4 for sample in range(count)]
        pixels = bytes(noise.randrange(150) + (100 if at // 16 == label else 0) for label in labels for at in range(64))
        images = struct.pack(">4I", 0x803, count, 8, 8) + pixels
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + bytes(labels))


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def model_of(out):
    return (out / "model.safetensors").read_bytes()


def metrics_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def processes_of(out):
    """By role and rank; empty while there is no list."""
    try:
        return {(entry["role"], entry["rank"]): entry for entry in json.loads((out / "processes.json").read_text())}
    except FileNotFoundError:
        return {}


def pids_of(out):
    return {key: entry["pid"] for key, entry in processes_of(out).items()}


class TrainingTest(ProcessTest):
    @pytest.fixture(autouse=True)
    def made_up_data(self, isolation):
        self.data = self.scratch / "data"
        write_dataset(self.data)
        self.run_numbers = itertools.count()

    def command(self, *settings, out=None, resume=False):
        """Returns the words of `paceline train`, and the run's folder."""
        out = out or self.scratch / f"run {next(self.run_numbers)}"
        settings = (f"data.path={self.data}", "train.epochs=2", "train.batch=16", *settings)
        words = [word for setting in settings for word in ("--set", setting)]
        return [PACELINE, "train", JOB, *words, "--out", out, *["--resume"] * resume], out

    def start_training(self, *settings, wrapper=(), out=None, resume=False, **how):
        """Returns the launcher and the run's folder."""
        words, out = self.command(*settings, out=out, resume=resume)
        return self.start(*wrapper, *words, **how), out

    def start_under_way(self, *settings, **how):
        """Returns the launcher and the run's folder once an epoch is done. Unless told, the job is endless."""
        launcher, out = self.start_training("train.epochs=100000", "straggler.base_ms=5", *settings, **how)
        self.wait_for(lambda: (out / "metrics.jsonl").exists() or launcher.poll() is not None)
        if launcher.poll() is not None:
            pytest.fail(launcher.stderr.read())
        return launcher, out

    def wait_for_epochs(self, out, count=2):
        """Until so many more are done."""
        path = out / "metrics.jsonl"
        wanted = path.read_text().count("\n") + count
        self.wait_for(lambda: path.read_text().count("\n") >= wanted)

    def assert_gone(self, pids):
        assert [pid for pid in pids if is_alive(pid)] == []

    def train(self, *settings):
        """Returns the run's summary and its model's bytes."""
        launcher, out = self.start_training(*settings)
        assert self.finish(launcher)[1] == ""
        return summary_of(out), model_of(out)

    def error_line(self, launcher, status):
        errors = self.finish(launcher, status)[1]
        assert len(errors.splitlines()) == 1, errors
        return errors
