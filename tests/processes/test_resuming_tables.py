"""A run on a table is resumed after the table has changed, or from an earlier release's files."""

import json
import shutil

import pytest
from rig import PACELINE, SOURCE
from training import TrainingTest, metrics_of, model_of, summary_of

JOB = ("data.label=kind", "model.hidden=[3]", "optimizer.schedule=constant")
SAMPLES = SOURCE / "tests/samples"


def people(count, order=(0, 1, 2, 3), towns=("Ulm", "Pisa", "NA")):
    """The stored samples were trained on these."""
    rows = [
        (row + 1, towns[row % 3], row * 37 % 100, ("no", "No", "yes")[row * 37 % 100 // 34]) for row in range(count)
    ]
    return "".join(",".join(str(row[at]) for at in order) + "\n" for row in [("row", "town", "age", "kind"), *rows])


class TestResumingTables(TrainingTest):
    def run_on(self, text, *settings, out=None, status=0):
        (self.scratch / "people.csv").write_text(text)
        launcher, out = self.start_training("data.path=people.csv", *JOB, *settings, out=out, resume=out is not None)
        return out, *self.finish(launcher, status)

    def stored_run(self, name):
        out = self.scratch / name
        shutil.copytree(SAMPLES / name, out / "checkpoints")
        (out / "events").mkdir()
        shutil.copy(SAMPLES / "job-v1.toml", out / "job.toml")
        return out

    def test_columns_that_changed_places_give_the_same_bits(self):
        whole = self.run_on(people(80), "train.epochs=4")[0]
        out = self.run_on(people(80), "train.epochs=2")[0]
        self.run_on(people(80, order=(3, 2, 0, 1)), "train.epochs=4", out=out)
        assert model_of(out) == model_of(whole)

    def test_added_rows_are_trained_on_and_eval_keeps_the_held_out_ones(self):
        out = self.run_on(people(80))[0]
        before = json.loads((out / "data.json").read_text())
        assert "40 more samples" in self.run_on(people(120), "train.epochs=3", out=out)[1]
        after = json.loads((out / "data.json").read_text())
        assert [after[key] for key in ("held_for_test", "normalisation")] == [
            before["held_for_test"],
            before["normalisation"],
        ]
        scored = json.loads(self.finish(self.start(PACELINE, "eval", out, "--json"))[0])
        assert (scored["samples"], scored["loss"]) == (16, pytest.approx(summary_of(out)["test_loss"], abs=1e-5))

        files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        assert "20 of the run's 120 samples" in self.run_on(people(100), "train.epochs=4", out=out, status=2)[2]
        assert files == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    def test_the_defaults_learn_a_table_and_a_resumed_run_keeps_its_optimizer(self):
        (self.scratch / "people.csv").write_text(people(300))
        (self.scratch / "job.toml").write_text("[data]\npath = 'people.csv'\nlabel = 'kind'\n")

        def train(out, *words):
            return self.finish(self.start(PACELINE, "train", "job.toml", "--out", out, *words))[0]

        assert "the optimizer is adamw at a rate of 0.001" in train("plain")
        assert summary_of(self.scratch / "plain")["test_accuracy"] > 0.9
        assert "the optimizer is sgd" in train("tuned", "--set=optimizer.lr=0.01")
        train("tuned", "--resume", "--set=train.epochs=11")
        assert "name = 'sgd'" in (self.scratch / "tuned/job.toml").read_text().replace('"', "'")

    def test_a_worker_cannot_join_with_other_data(self):
        (self.scratch / "people.csv").write_text(people(80))
        _, out = self.start_under_way("data.path=people.csv", *JOB)
        (self.scratch / "people.csv").write_text(people(81))
        assert "has grown since the job started" in self.error_line(self.start(PACELINE, "join", out), 2)

    def test_a_checkpoint_without_a_record_keeps_the_rules_of_its_release(self):
        """Its inputs include the rows' numbers, and `no` and `No` are two classes."""
        out, text = self.stored_run("table-run-v1"), people(80, towns=(1, 2, 3))
        assert "too old to have a record" in self.run_on(text, "train.epochs=3", out=out)[2]
        assert self.run_on(text, "train.epochs=4", out=out)[2] == ""
        record = json.loads((out / "data.json").read_text())
        assert (record["classes"], len(record["layout"]["columns"])) == (["No", "no", "yes"], 3)
        assert metrics_of(out)[-1]["test_loss"] == pytest.approx(1.005929, abs=1e-5)

    def test_the_stored_checkpoint_with_a_record_and_parts_resumes(self):
        job = ("consistency.mode=diloco", "consistency.local_steps=2", "train.epochs=4")
        out = self.stored_run("table-run-v2")
        assert "resuming at 128" in self.run_on(people(80, order=(1, 0, 3, 2)), *job, out=out)[1]
        whole = self.run_on(people(80), *job)[0]
        assert summary_of(out)["test_loss"] == pytest.approx(summary_of(whole)["test_loss"], abs=1e-5)
