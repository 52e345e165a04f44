"""The sparse workloads as real processes. tests/python/test_workloads.py sees that their results are good."""

import json
import os
import random
import re
import signal
import struct
from collections import Counter
from pathlib import Path

import pytest
from rig import PACELINE, SOURCE, TRANSPORTS
from training import TrainingTest, metrics_of, model_of, pids_of, summary_of

LDA = ("model.name=lda", "model.topics=4")
MF = ("model.name=mf", f"data.path={SOURCE}/conf/data/ratings.csv.gz", "train.batch=256")
LASSO = ("model.name=lasso", f"data.path={SOURCE}/conf/data/regression.svm.gz", "model.penalty=0.01")


def matrices_of(out):
    model = model_of(out)
    start = 8 + int.from_bytes(model[:8], "little")
    for name, entry in json.loads(model[8:start]).items():
        if name != "__metadata__":
            part = model[start:][slice(*entry["data_offsets"])]
            yield name, list(struct.iter_unpack(f"<{entry['shape'][-1]}f", part))


class WorkloadTest(TrainingTest):
    @pytest.fixture(autouse=True)
    def texts(self, made_up_data):
        draws = random.Random(0)
        self.documents = [[f"w{draws.randrange(40) + 20 * (n % 4)}" for _ in range(1 + n % 30)] for n in range(300)]
        self.data = self.scratch / "texts.txt"
        self.data.write_text("".join(" ".join(words) + "\n" for words in self.documents))

    def assert_conserved(self, out):
        """The topics' words come from the shared counts, and the documents' topics from the workers' own rows."""
        counts = dict(matrices_of(out))
        by_word, by_document = counts["topic_word"], counts["document_topic"]
        totals = zip((out / "words.txt").read_text().split(), map(sum, zip(*by_word, strict=True)), strict=True)
        assert dict(totals) == Counter(word for words in self.documents for word in words)
        assert min(map(min, by_word)) >= 0
        assert list(map(sum, by_document)) == list(map(len, self.documents))
        assert list(map(sum, by_word)) == list(map(sum, zip(*by_document, strict=True)))


class TestOnEveryTransport(WorkloadTest):
    def test_bsp_gives_the_bits_of_tcp_and_ssp_conserves_the_counts(self):
        expected = self.train(*LDA, "cluster.transport=tcp")[1]
        for transport in TRANSPORTS:
            job = (*LDA, f"cluster.transport={transport}", "cluster.shards=2", "cluster.chunk_bytes=4096")
            summary, model = self.train(*job)
            assert summary["transport"] == transport
            assert model == expected
            launcher, out = self.start_training(*job, "consistency.mode=ssp", "cluster.cache_bytes=2000")
            assert re.search(r"topic 3 \(.*%\): w\d+ w\d+", self.finish(launcher)[0])
            self.assert_conserved(out)


class TestWorkloads(WorkloadTest):
    def test_the_job_files_lower_their_objectives(self):
        self.assert_job_file_lowers_its_objective("mf-planted")
        self.assert_job_file_lowers_its_objective("lasso-planted")

    @pytest.mark.skipif(
        not Path("/usr/share/games/fortunes").is_dir(), reason="Debian's package fortunes is not installed"
    )
    def test_the_job_file_for_fortunes_does_too(self):
        self.assert_job_file_lowers_its_objective("lda-fortunes")

    def assert_job_file_lowers_its_objective(self, name):
        out = self.scratch / name
        job = (SOURCE / f"conf/{name}.toml", "--set", "train.epochs=5", "--out", out)
        assert self.finish(self.start(PACELINE, "train", *job))[1] == ""
        objectives = [line["objective"] for line in metrics_of(out)]
        assert objectives[4] < 0.97 * objectives[0], name
        assert summary_of(out)["objective"] == objectives[4]
        assert "this command is for networks" in self.error_line(self.start(PACELINE, "eval", out), 2)

    def test_the_counts_are_conserved_through_deaths_joins_and_resharding(self):
        for mode in ("bsp", "ssp", "asp"):
            job = (*LDA, f"consistency.mode={mode}", "train.batch=8")
            launcher, out = self.start_under_way(*job, "cluster.workers=3", "cluster.shards=2")
            late = self.start(PACELINE, "join", out)
            self.wait_for(lambda out=out: ("worker", 3) in pids_of(out))
            for victim in (1, 0):
                self.wait_for_epochs(out)
                os.kill(pids_of(out)["worker", victim], signal.SIGKILL)
            self.wait_for_epochs(out)
            launcher.terminate()
            self.finish(launcher, 143)
            self.finish(late)
            epochs = len(metrics_of(out)) + 2
            self.finish(
                self.start_training(*job, f"train.epochs={epochs}", "cluster.shards=3", out=out, resume=True)[0]
            )
            assert [line["epoch"] for line in metrics_of(out)] == list(range(1, epochs + 1))
            assert summary_of(out)["workers_lost"] == 2
            self.assert_conserved(out)

    def test_a_job_that_loses_a_worker_ends_as_one_that_does_not(self):
        job = ("train.epochs=30", "cluster.workers=3", "consistency.mode=ssp")
        for workload in (LDA, LASSO):
            launcher, out = self.start_under_way(*job, *workload)
            os.kill(pids_of(out)["worker", 1], signal.SIGKILL)
            self.finish(launcher)
            assert summary_of(out)["workers_lost"] == 1
            if workload == LDA:
                self.assert_conserved(out)
            else:
                assert summary_of(out)["objective"] / self.train(*job, *LASSO)[0]["objective"] == pytest.approx(
                    1, abs=5e-4
                )

    def test_a_killed_shard_changes_no_bit_under_bsp(self):
        for workload, replicas in ((LDA, 1), (MF, 1), (LDA, 2), (MF, 2)):
            job = (*workload, "train.epochs=12")
            launcher, out = self.start_under_way(
                *job, "cluster.shards=2", f"cluster.replicas={replicas}", "checkpoint.every_seconds=0.05"
            )
            self.wait_for(lambda out=out: list(out.glob("checkpoints/*.ckpt")))
            os.kill(pids_of(out)["shard", 1], signal.SIGKILL)
            assert ("again from the checkpoint" in self.finish(launcher)[1]) == (replicas == 1)
            assert model_of(out) == self.train(*job)[1], workload

    def test_what_cannot_work_is_refused(self):
        launcher, out = self.start_training(*LDA)
        self.finish(launcher)
        for settings, cause in (
            ((*LDA, "model.topics=5"), "the model is 4 topics for 300 documents .* but 5 topics"),
            (MF, "model.name is lda there, but mf"),
            ((*LDA, "consistency.mode=allreduce"), "lda takes the consistency.mode bsp, ssp or asp"),
            ((*MF, "optimizer.name=adam"), "mf is trained by sgd"),
            ((*LASSO, "data.path=absent"), "data.path: .*absent"),
        ):
            assert re.search(cause, self.error_line(self.start_training(*settings, out=out, resume=True)[0], 2))
        errors = self.finish(self.start_training(*MF, "optimizer.lr=10")[0], 1)[1]
        assert re.search("error: training diverged .* lower optimizer.lr", errors)
