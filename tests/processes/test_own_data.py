"""From a user's table to a model and its answers, and the ways to deal data."""

import csv
import json
import random
import re
import struct

import pytest
from rig import PACELINE
from training import JOB, TRAIN_SAMPLES, TrainingTest, model_of, summary_of

KINDS = ("=cmd()", "a, b", "plain")


class TestOwnData(TrainingTest):
    def write_table(self, rows=600, name="table.csv"):
        """Sorted by kind, which the small column tells and the large one does not."""
        noise = random.Random(0)
        with (self.scratch / name).open("w", newline="") as file:
            kinds = (3 * row // rows for row in range(rows))
            lines = [(noise.gauss(1e6, 1e5), KINDS[kind], noise.gauss(kind, 0.1) / 1000) for kind in kinds]
            csv.writer(file).writerows([("large", "kind", "small"), *lines])
        return self.scratch / name

    def paceline(self, *words, status=0):
        return self.finish(self.start(PACELINE, *words), status)

    def trained(self, *settings):
        launcher, out = self.start_training(*settings)
        return out, *self.finish(launcher)

    def test_a_table_is_learnt_scored_and_predicted(self):
        table = self.write_table()
        out, output, _ = self.trained(f"data.path={table}", "model.hidden=[7, 5]", "train.epochs=8")
        assert output.count("120 of the 600 samples are held out") == 1
        model = model_of(out)
        header = json.loads(model[8 : 8 + int.from_bytes(model[:8], "little")])
        assert [header[f"fc{layer}.weight"]["shape"] for layer in (1, 2, 3)] == [[7, 2], [5, 7], [3, 5]]

        own = json.loads(self.paceline("eval", out, "--json")[0])
        assert own["accuracy"] > 0.95
        assert own["accuracy"] == summary_of(out)["test_accuracy"]
        assert own["loss"] == pytest.approx(summary_of(out)["test_loss"], abs=5e-6)
        assert [(row["class"], row["samples"]) for row in own["classes"]] == [(kind, 40) for kind in KINDS]
        assert re.search(r"% +200  a, b\n", self.paceline("eval", out / "model.safetensors", table)[0])

        (self.scratch / "new.csv").write_text("Small;large\n0,002;900000\n0;1000000\n0,001;1100000\n")
        printed = self.paceline("predict", out, "new.csv")[0]
        rows = [(row["sample"], row["prediction"]) for row in csv.DictReader(printed.splitlines())]
        assert rows == [("0", "plain"), ("1", "'=cmd()"), ("2", "a, b")]
        for _ in range(2):
            self.paceline("predict", out, "new.csv", "--out", "answers.csv")
        assert (self.scratch / "answers.csv").read_text() == printed

        (self.scratch / "few.csv").write_text("large,other\n1,2\n")
        (self.scratch / "odd.csv").write_text("large,small,kind\n1,2,new\n")
        for words, cause in (
            (("predict", out, "new.csv", "--out", "new.csv"), "never overwritten"),
            (("predict", out, "few.csv"), "few.csv has no column 'small'"),
            (("predict", out, self.data), "are 8x8x1, but those of the training data are 2 values"),
            (("eval", out, "new.csv"), "no column of labels"),
            (("eval", out, "odd.csv"), "has the label 'new'"),
            (("eval", table), "no model in the safetensors format"),
            (("eval", self.data), "has no model.safetensors"),
        ):
            assert cause in self.paceline(*words, status=2)[1]

    def test_eval_repeats_the_summary_for_every_model(self):
        for model in ("cnn", "resnet20"):
            out = self.trained(f"model.name={model}", "train.epochs=0.3")[0]
            found = json.loads(self.paceline("eval", out, self.data, "--json")[0])
            assert found["loss"] == pytest.approx(summary_of(out)["test_loss"], abs=5e-5)

    def test_a_saved_split_trains_as_its_sharding_does_with_any_number_of_workers(self):
        for sharding in ("contiguous", "stratified", "hashed", "distribution-aware"):
            shown = self.paceline("split", JOB, f"--set=data.path={self.data}", f"--set=data.sharding={sharding}")[0]
            assert f"dealt {TRAIN_SAMPLES} samples to 2 workers" in shown
            assert ("by cluster" in shown) == (sharding in ("hashed", "distribution-aware"))
            if sharding == "stratified":
                assert re.search(r"\n +1 +320 +0\.0% 80 80 80 80\n", shown)
                continue
            for workers in (2, 3):
                job = (f"cluster.workers={workers}", "train.epochs=0.5")
                assert (
                    self.train(*job, "data.sharding=split.csv")[1] == self.train(*job, f"data.sharding={sharding}")[1]
                )

    def test_skewed_parts_and_too_few_samples_are_named(self):
        table = f"data.path={self.write_table()}"
        assert "badly skewed: 67% of worker" in self.trained(table, "data.sharding=contiguous", "cluster.workers=3")[2]
        assert self.trained(table, "data.sharding=random", "cluster.workers=3")[2] == ""
        launcher, _ = self.start_training(f"data.path={self.write_table(6)}", "cluster.workers=6")
        assert "table.csv has 5 training samples, which are too few for 6" in self.error_line(launcher, 2)

    def test_each_kind_of_batch_learns_and_repeats_itself(self):
        models = set()
        for batches in ("shuffled", "representative", "loss-aware"):
            summary, model = self.train(f"data.batches={batches}")
            assert summary["test_accuracy"] > 0.95
            assert self.train(f"data.batches={batches}")[1] == model
            models.add(model)
        assert len(models) == 3

    def test_large_data_is_converted_once_and_again_when_it_or_the_cache_changes(self):
        def train_on_noise(seed=None):
            if seed is not None:
                pixels = random.Random(seed).randbytes(20000 * 64)
                (self.data / "train-images-idx3-ubyte.gz").write_bytes(struct.pack(">4I", 0x803, 20000, 8, 8) + pixels)
            out, output, _ = self.trained("train.epochs=0.01")
            return output.count("converting"), model_of(out)

        (self.data / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 20000) + b"\0\1\2\3" * 5000)
        conversions, model = train_on_noise(0)
        assert conversions == 1
        assert train_on_noise() == (0, model)
        (cached,) = (self.home / ".cache/paceline").iterdir()
        cached.write_bytes(cached.read_bytes()[:-9])
        assert train_on_noise() == (1, model)
        assert train_on_noise(1)[1] != model
        assert len(list(cached.parent.iterdir())) == 1
