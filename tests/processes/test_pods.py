"""`paceline train` with the variables of Kubernetes, and a mock resolver. test_kubernetes.py has real pods."""

import os
import re
import shutil

import pytest
from rig import BUILD, PACELINE, free_port
from striking import StrikingTest
from training import metrics_of, model_of, pids_of, summary_of

COLOCATED = ("cluster.workers=3", "cluster.shards=3", "cluster.colocate=true", "cluster.transport=tcp")
ENDLESS = ("train.epochs=100000", "straggler.base_ms=5")
INDEXED = ["job-0.job.test", "job-1.job.test", "job-2.job.test"]
PYTORCH_JOB = ["job-master-0.test", "job-worker-0.test", "job-worker-1.test"]


def indexed_job(pod):
    return {"JOB_COMPLETION_INDEX": str(pod), "WORLD_SIZE": "3", "MASTER_ADDR": INDEXED[0]}


def pytorch_job(pod):
    return {"RANK": str(pod), "WORLD_SIZE": "3", "MASTER_ADDR": PYTORCH_JOB[0], "MASTER_PORT": "23456"}


def train_job(pod):
    return {"PET_NODE_RANK": str(pod), "PET_NNODES": "3", "PET_MASTER_ADDR": INDEXED[0]}


class TestPods(StrikingTest):
    @pytest.fixture(autouse=True)
    def cluster(self, made_up_data):
        self.setenv("PACELINE_SECRET", "the-secret-of-the-tests")
        self.out, self.names = self.scratch / "run", self.scratch / "names"
        self.names.mkdir()
        self.variables = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "PACELINE_POD_PORT": str(free_port(3)),
            "LD_PRELOAD": str(BUILD / "tests/libmock_resolver.so"),
            "RESOLVER_FOLDER": str(self.names),
        }

    def resolve(self, names=INDEXED, to="127.0.0.1"):
        for name in names:
            (self.names / name).write_text(to)

    def pod(self, index, *settings, kind=indexed_job, **variables):
        environment = os.environ | self.variables | kind(index) | variables
        return self.start_training(*settings, out=self.out, resume=True, env=environment)[0]

    def pods(self, *settings, **how):
        return [self.pod(index, *settings, **how) for index in range(3)]

    def pods_under_way(self, *settings):
        self.resolve()
        pods = self.pods(*settings)
        self.wait_for((self.out / "metrics.jsonl").exists)
        self.await_whole(pods)
        return pods

    def await_whole(self, pods):
        self.wait_for(lambda: set(pids_of(self.out).values()) == {pod.pid for pod in pods})
        self.wait_for(lambda: (status := self.status(self.out)) and "without a backup" not in status)
        self.wait_for_epochs(self.out, 1)

    def test_each_kind_of_job_trains_to_the_bits_of_one_machine(self):
        expected = self.train(*COLOCATED)[1]
        for kind, names in ((indexed_job, INDEXED), (pytorch_job, PYTORCH_JOB), (train_job, INDEXED)):
            self.resolve(names)
            for pod in self.pods(*COLOCATED, kind=kind):
                self.finish(pod)
            assert model_of(self.out) == expected
            assert "has finished" in self.finish(self.pod(1, *COLOCATED, kind=kind))[0]
            shutil.rmtree(self.out)

    def test_a_finished_run_of_other_settings_is_resumed_or_refused(self):
        self.resolve()
        for setting, status in (("train.epochs=1", 0), ("train.epochs=2", 0), ("model.hidden=[8]", 2)):
            for pod in self.pods(*COLOCATED, setting):
                assert ("cannot resume" in self.finish(pod, status)[1]) == (status == 2)
        assert summary_of(self.out)["epoch"] == 2

    def test_replacements_rejoin_whoever_has_the_coordinator(self):
        pods = self.pods_under_way(*COLOCATED, *ENDLESS)
        pods[0].terminate()
        assert "the job goes on without it" in self.finish(pods[0], 143)[0]
        for index in range(3):
            pods[index].kill()
            pods[index].wait()
            pods[index] = self.pod(index, *COLOCATED, *ENDLESS)
            self.read_until(pods[index].stdout, "joins the running job")
            self.wait_for(lambda pod=pods[index]: list(pids_of(self.out).values()).count(pod.pid) >= 2)
            self.await_whole(pods)
        assert sorted(rank for role, rank in pids_of(self.out) if role == "worker") == [3, 4, 5]
        assert "workers lost: 2" in self.status(self.out)  # The first had left in good order.

    @pytest.mark.parametrize("going", [(0, 1, 2), (1, 2)])
    def test_pods_that_terminate_together_save_and_go_on_to_the_same_bits(self, going):
        settings = (*COLOCATED, "train.epochs=40")
        pods = self.pods_under_way(*settings, "straggler.base_ms=30")
        for index in going:
            pods[index].terminate()
        output = "".join(self.finish(pod, 143 if index in going else 1)[0] for index, pod in enumerate(pods))
        assert "saved a checkpoint" in output
        assert "resuming at" in [self.finish(pod)[0] for pod in self.pods(*settings)][0]  # noqa: RUF015
        assert model_of(self.out) == self.train(*settings)[1]
        assert [line["epoch"] for line in metrics_of(self.out)] == list(range(1, 41))
        assert summary_of(self.out)["samples_redone"] == 0

    def test_the_pod_with_the_only_shard_has_the_job_saved(self):
        pods = self.pods_under_way(*ENDLESS)
        pods[0].terminate()
        assert "so the job saves and stops" in self.finish(pods[0], 143)[0]
        assert "saved a checkpoint" in "".join(self.finish(pod, 1)[0] for pod in pods[1:])

    def test_names_are_looked_up_again_until_the_deadline(self):
        lonely = self.pod(1, *COLOCATED, "cluster.join_seconds=1")
        assert re.search(r"found no job in 1 s: .*job-0\.job\.test", self.error_line(lonely, 1))
        pods = self.pods(*COLOCATED, *ENDLESS)
        assert INDEXED[0] in self.read_until(pods[1].stderr, "still looking")  # After 30 s.
        self.resolve()
        self.wait_for((self.out / "metrics.jsonl").exists)
        self.await_whole(pods)

        pods[2].kill()
        pods[2].wait()
        self.resolve(to="127.0.0.1 1")
        pods[2] = self.pod(2, *COLOCATED, *ENDLESS)
        self.wait_for_epochs(self.out, 10)
        assert pods[2].pid not in pids_of(self.out).values()
        self.resolve()
        self.await_whole(pods)

    def test_mistakes_are_named(self):
        self.resolve()
        assert "MASTER_ADDR must be the first" in self.error_line(self.pod(1, MASTER_ADDR="job.test"), 2)
        assert "this is pod 3 of 3" in self.error_line(self.pod(3), 2)
        assert "started 3 tasks, but the job needs 5" in self.error_line(self.pod(0, "cluster.workers=4"), 2)
        for pod in (self.pod(0), self.pod(1, PACELINE_SECRET="another-secret-of-the-tests")):
            assert "secret" in self.error_line(pod, 2)

    def test_an_indexed_job_of_separate_runs_stays_that(self):
        variables = os.environ | self.variables | {"JOB_COMPLETION_INDEX": "1"}
        launcher, out = self.start_training(env=variables)
        self.finish(launcher)
        assert self.finish(self.start(PACELINE, "eval", out))[0].startswith("accuracy")
