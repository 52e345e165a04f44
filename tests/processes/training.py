"""Runs `paceline train` on a small made-up data set."""

import gzip
import itertools
import json
import random
import struct

from rig import BUILD, SOURCE, ProcessTest

PACELINE = BUILD / "bin/paceline"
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


class TrainingTest(ProcessTest):
    def setUp(self):
        super().setUp()
        self.data = self.scratch / "data"
        write_dataset(self.data)
        self.run_numbers = itertools.count()

    def start_training(self, *settings, wrapper=(), **how):
        """Returns the launcher and the run's folder."""
        out = self.scratch / f"run {next(self.run_numbers)}"
        settings = (f"data.path={self.data}", "train.epochs=2", "train.batch=16", *settings)
        words = [word for setting in settings for word in ("--set", setting)]
        return self.start(*wrapper, PACELINE, "train", JOB, *words, "--out", out, **how), out

    def train(self, *settings):
        """Returns the run's summary and its model's bytes."""
        launcher, out = self.start_training(*settings)
        self.assertEqual(self.finish(launcher)[1], "")
        return json.loads((out / "summary.json").read_text()), (out / "model.safetensors").read_bytes()

    def error_line(self, launcher, status):
        errors = self.finish(launcher, status)[1]
        self.assertEqual(len(errors.splitlines()), 1, errors)
        return errors
