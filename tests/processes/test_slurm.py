"""Under a real Slurm of one node, in a network namespace of its own. `make test-cluster` runs this, as root."""

import os
import signal
import subprocess

import pytest
from pytorch import SCRIPT, assert_trained_alike
from rig import PACELINE, PATIENCE_S, SOURCE, is_alive
from striking import EXACT, SLOWLY, StrikingTest
from training import JOB, model_of, pids_of, summary_of

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm resolves no name on a host that has only loopback.
SET_UP = """
hostname localhost && ip link set lo up && ip link add one up type veth peer name other &&
ip address add 198.18.0.1/24 dev one && echo ready && exec sleep 3600
"""


class TestSlurm(StrikingTest):
    @pytest.fixture(autouse=True)
    def cluster(self, isolation):
        state = self.scratch / "slurm"
        state.mkdir()
        (state / "slurm.conf").write_text(SETTINGS.format(state))
        self.setenv("SLURM_CONF", str(state / "slurm.conf"))
        host = self.start("unshare", "--net", "--uts", "sh", "-c", SET_UP)
        self.read_until(host.stdout, "ready")
        self.inside = ("nsenter", f"--target={host.pid}", "--net", "--uts")
        for daemon in ("slurmctld", "slurmd"):
            self.start(*self.inside, daemon, "-D", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.wait_for(lambda: self.start(*self.inside, "sinfo", "-ho", "%t").communicate()[0] == "idle\n")

    def srun(self, tasks):
        return (*self.inside, "srun", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", f"--ntasks={tasks}")

    def test_srun_trains_to_the_same_bits_and_outlives_a_worker(self):
        launcher, out = self.start_training(wrapper=self.srun(3))
        assert "task 2 is worker 1" in self.finish(launcher)[0]
        assert model_of(out) == self.train()[1]

        launcher, out = self.start_under_way("train.epochs=20", wrapper=self.srun(3))
        os.kill(pids_of(out)["worker", 1], signal.SIGKILL)
        launcher.communicate()
        assert summary_of(out)["workers_lost"] == 1
        assert "all 3 tasks work" in self.finish(self.start(*self.srun(3), PACELINE, "doctor"))[0]

    def test_a_pytorch_job_outlives_a_killed_rank(self):
        for victim in (0, 1):
            output, log = self.start(*self.srun(3), *SCRIPT, "ssp", victim).communicate()
            assert_trained_alike(output, sorted({0, 1, 2} - {victim}))
            assert "its backup takes over, and no update is lost" in log

    def test_three_blows_in_a_row_change_no_bit(self):
        expected = self.train(*EXACT)[1]
        for number in (signal.SIGKILL, signal.SIGSTOP):
            launcher, out = self.start_under_way(*EXACT, *SLOWLY, wrapper=self.srun(5))
            self.strike(out, [(number, "coordinator", 0), (number, "shard", 2), (number, "shard", 1)])
            launcher.communicate(timeout=PATIENCE_S)
            assert model_of(out) == expected
            summary = summary_of(out)
            assert (summary["shards_lost"], summary["samples_redone"]) == (3, 0)
            assert summary["coordinators_lost"] >= 1
            assert (out / "report.html").exists()

    def test_a_dead_shard_without_a_backup_ends_every_task_with_the_command_that_resumes(self):
        launcher, out = self.start_under_way("cluster.shards=2", "cluster.replicas=1", wrapper=self.srun(4))
        os.kill(pids_of(out)["shard", 1], signal.SIGKILL)
        errors = launcher.communicate(timeout=15)[1].splitlines()
        assert len([line for line in errors if "lost shard 1" in line and line.endswith("--resume")]) == 3, errors

    def test_the_shipped_script_saves_when_cancelled_and_resumes(self):
        out = self.scratch / "run"
        job = ("train.epochs=30", "train.batch=16", f"data.path={self.data}", "straggler.base_ms=5")
        sbatch = (*self.inside, "sbatch", "--nodes=1", "--ntasks-per-node=3", "--cpus-per-task=1", "--parsable")
        script = (SOURCE / "conf/train.sbatch", JOB, out, *(f"--set={setting}" for setting in job))
        self.setenv("PATH", f"{PACELINE.parent}:{os.environ['PATH']}")
        number = self.finish(self.start(*sbatch, *script))[0].strip()
        self.wait_for((out / "metrics.jsonl").exists)
        pids = pids_of(out).values()
        self.finish(self.start(*self.inside, "scancel", number))
        self.wait_for(lambda: not any(map(is_alive, pids)))
        assert (len(list(out.glob("checkpoints/*.ckpt"))), (out / "summary.json").exists()) == (1, False)

        self.finish(self.start(*sbatch, "--wait", *script))
        assert model_of(out) == self.train("train.epochs=30")[1]
