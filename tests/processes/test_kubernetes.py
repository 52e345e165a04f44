"""The manifests in conf/kubernetes, on real pods. `make test-kubernetes` runs this on scripts/kubernetes-node.

That has no registry, so a pod gets this machine's programs by hostPath, in place of the Dockerfile's image.
"""

import json
import os
import re
import secrets
import subprocess
from pathlib import Path

import pytest
from rig import BUILD, SOURCE, ProcessTest
from training import metrics_of, processes_of, summary_of

MANIFESTS = SOURCE / "conf/kubernetes"
PYTHON = SOURCE / "build/pytorch/bin/python"
TRAINER, SCRIPT = "paceline-train", "paceline-pytorch"
# Long enough for a replacement, which Kubernetes starts after 10 s.
TRAINING = ["--set=train.epochs=6", "--set=straggler.base_ms=20", "--set=model.hidden=[64]"]


def kubectl(*words, text=None, check=True):
    done = subprocess.run(["kubectl", *words], input=text, text=True, capture_output=True)
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout


def objects_in(name):
    text = kubectl("create", "--dry-run=client", "--output=json", f"--filename={MANIFESTS / name}")
    return [json.loads(each) for each in re.findall(r"(?ms)^\{.*?^\}", text)]


class TestKubernetes(ProcessTest):
    @pytest.fixture(autouse=True)
    def cluster(self, isolation):
        self.runs = self.scratch / "runs"
        self.runs.mkdir()
        self.runs.chmod(0o777)
        self.cleanups.callback(self.remove_all)
        kubectl(
            "create", "-f-", text=(MANIFESTS / "secret.yaml").read_text().replace("CHANGE-ME", secrets.token_hex(32))
        )
        claim = objects_in("volume.yaml")[0]["spec"]
        volume = {"accessModes": claim["accessModes"], "capacity": claim["resources"]["requests"]}
        volume["hostPath"] = {"path": str(self.runs)}
        self.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "runs"}, "spec": volume})
        kubectl("create", f"--filename={MANIFESTS / 'volume.yaml'}")

    def remove_all(self):
        print(kubectl("logs", "--selector=job-name", "--prefix", "--tail=12", check=False))
        kubectl("delete", "job,secret", "--all")
        kubectl("delete", "pod", "--all", "--grace-period=1")
        kubectl("delete", "service", TRAINER, SCRIPT, "--ignore-not-found")
        kubectl("delete", "pvc,pv", "--all")

    def create(self, description):
        kubectl("create", "-f-", text=json.dumps(description))

    def start_job(self, manifest, folder, arguments, change=lambda job: None):
        service, job = objects_in(manifest)
        pod = job["spec"]["template"]["spec"]
        container = pod["containers"][0]
        container |= {"image": os.environ["NODE_IMAGE"], "workingDir": str(folder), "args": arguments}
        path = f"{BUILD / 'bin'}:{PYTHON.parent}:/usr/bin:/bin"
        container["env"] += [{"name": "PATH", "value": path}, {"name": "OMP_NUM_THREADS", "value": "1"}]
        pythons = PYTHON.resolve().parents[1]
        for number, shared in enumerate(sorted({"/usr", str(SOURCE), str(pythons), "/etc/alternatives"})):
            pod["volumes"].append({"name": f"host-{number}", "hostPath": {"path": shared}})
            container["volumeMounts"].append({"name": f"host-{number}", "mountPath": shared, "readOnly": True})
        change(job["spec"])
        self.create(service)
        self.create(job)

    def pod(self, job, index):
        """The name of the one that runs, or nothing."""
        selector = f"--selector=job-name={job},batch.kubernetes.io/job-completion-index={index}"
        return kubectl("get", "pod", selector, "--field-selector=status.phase!=Failed", "--output=name").strip()

    def log(self, job, index):
        return kubectl("logs", name, check=False) if (name := self.pod(job, index)) else ""

    def await_success(self, job):
        def conditions():
            return kubectl("get", "job", job, "--output=jsonpath={.status.conditions[*].type}").split()

        self.wait_for(lambda: {"Complete", "Failed"} & set(conditions()), 600)
        assert "Complete" in conditions()

    def failures(self, job):
        return int(kubectl("get", "job", job, "--output=jsonpath={.status.failed}") or 0)

    @pytest.mark.parametrize(("index", "how"), [(0, "terminated"), (1, "terminated"), (2, "terminated"), (0, "killed")])
    def test_the_trainer_outlives_a_deleted_pod(self, index, how):
        self.start_job("train.yaml", SOURCE, TRAINING)
        out = self.runs / "first"
        self.wait_for((out / "metrics.jsonl").exists)
        victim = self.pod(TRAINER, index)
        if how == "killed":  # A container's first process takes SIGKILL only from outside.
            listed = subprocess.check_output(["pgrep", "--exact", "paceline"], text=True).split()
            mark = f"JOB_COMPLETION_INDEX={index}\0".encode()
            (pid,) = (pid for pid in listed if mark in Path(f"/proc/{pid}/environ").read_bytes())
            os.kill(int(pid), 9)
        kubectl("delete", victim)
        self.await_success(TRAINER)
        summary = summary_of(out)
        print({key: summary[key] for key in ("test_accuracy", "workers_lost", "shards_lost", "longest_stall_seconds")})
        assert "joins the running job" in self.log(TRAINER, index)
        assert self.failures(TRAINER) == 1
        assert processes_of(out)["worker", 3]["host"] == f"{TRAINER}-{index}"
        assert [line["epoch"] for line in metrics_of(out)] == list(range(1, 7))
        assert summary["test_accuracy"] > 0.86
        assert summary["encrypted"]
        assert summary["samples_redone"] == 0
        assert summary["workers_lost"] == (how == "killed")
        assert summary["coordinators_lost"] == (index == 0)

    @pytest.mark.parametrize("index", [0, 1, 2])
    def test_a_script_outlives_a_deleted_pod(self, index):
        self.start_job("pytorch.yaml", SOURCE / "examples", ["30"])
        self.wait_for((self.runs / "mnist/checkpoint").exists)
        kubectl("delete", self.pod(SCRIPT, index))
        self.await_success(SCRIPT)
        logs = [self.log(SCRIPT, each) for each in range(3)]
        assert "joins the running job" in logs[index]
        assert self.failures(SCRIPT) == 1
        (accuracy,) = {re.search(r"test accuracy (.*)%", log)[1] for log in logs}
        assert float(accuracy) > 86
        workers = re.findall(r"with (\d) workers", logs[index - 1])
        assert "2" in workers
        assert workers[-1] == "3"

    def suspend_and_resume(self, job):
        kubectl("patch", "job", job, '--patch={"spec": {"suspend": true}}')
        self.wait_for(lambda: not kubectl("get", "pod", "--output=name"))
        kubectl("patch", "job", job, '--patch={"spec": {"suspend": false}}')
        self.await_success(job)

    def test_a_suspended_trainer_saves_and_goes_on(self):
        self.start_job("train.yaml", SOURCE, [*TRAINING, "--set=train.epochs=2", "--set=checkpoint.every_seconds=0"])
        self.wait_for((self.runs / "first/metrics.jsonl").exists)
        self.suspend_and_resume(TRAINER)
        assert int(re.search(r"resuming at (\d+) samples", self.log(TRAINER, 0))[1]) > 60_000

    def test_a_suspended_script_saves_and_goes_on(self):
        self.start_job("pytorch.yaml", SOURCE / "examples", ["6"])
        self.wait_for((self.runs / "mnist/checkpoint").exists)
        first = self.start("kubectl", "logs", "--follow", self.pod(SCRIPT, 0))
        self.suspend_and_resume(SCRIPT)
        log = self.finish(first)[0]
        assert "asked to save and stop" in log
        saved = int(re.findall(r"saved at (\d+)", log.partition("asked to save")[2])[-1])
        assert int(re.search(r"saved at (\d+)", self.log(SCRIPT, 0))[1]) > saved > 60_000

    def test_a_table_of_200_mb_needs_no_room_in_dev_shm(self):
        def one_pod(job):
            job |= {"completions": 1, "parallelism": 1, "backoffLimitPerIndex": 0}
            container = job["template"]["spec"]["containers"][0]
            container["env"] = [each for each in container["env"] if each["name"] != "WORLD_SIZE"]
            container["command"] = ["sh", "-c", 'df -k /dev/shm && "$@"', "-", "paceline", "train"]

        settings = ("model.hidden=[64000]", "cluster.transport=shm", "train.epochs=0.005", "optimizer.lr=0.001")
        arguments = ["conf/fashion-mlp.toml", "--out=/runs/large", *(f"--set={each}" for each in settings)]
        self.start_job("train.yaml", SOURCE, arguments, one_pod)
        self.await_success(TRAINER)
        assert re.search(r"shm +65536 ", self.log(TRAINER, 0))
        assert (self.runs / "large/model.safetensors").stat().st_size > 200e6
        assert summary_of(self.runs / "large")["transport"] == "shm"
