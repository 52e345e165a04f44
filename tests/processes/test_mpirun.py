"""Under Open MPI's launcher. `make test-cluster` runs this."""

import os
import re
import signal

from rig import PACELINE, is_alive
from training import TrainingTest, model_of, pids_of, processes_of, summary_of


def mpirun(tasks, *flags):
    return ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", tasks, *flags)


class TestMpirun(TrainingTest):
    def test_it_trains_to_the_same_bits_on_loopback_and_leaves_no_notice(self):
        for tasks, layout in (
            (4, "cluster.shards=2"),
            (2, "cluster.colocate=true"),
            (2, "consistency.mode=allreduce"),
            (1, "cluster.shards=1"),
        ):
            launcher, out = self.start_training(layout, wrapper=mpirun(tasks))
            self.finish(launcher)
            assert model_of(out) == self.train(layout)[1]
            assert {entry["address"].split(":")[0] for entry in processes_of(out).values()} == {"127.0.0.1"}
        assert [path.name for path in (self.home / ".paceline").iterdir()] == ["secret"]

    def test_two_at_once_do_not_mix(self):
        for launcher, _ in [self.start_training("straggler.base_ms=10", wrapper=mpirun(3)) for _ in range(2)]:
            self.finish(launcher)

    def test_bad_input_on_task_0_reaches_all(self):
        errors = self.finish(self.start_training("data.path=/nowhere", wrapper=mpirun(3))[0], 2)[1]
        assert "data.path: cannot read /nowhere: No such file" in errors
        errors = self.finish(self.start_training("cluster.coordinator=head", wrapper=mpirun(3))[0], 2)[1]
        assert "head" in errors

    def test_a_signal_saves_and_the_job_resumes(self):
        job = ("train.epochs=20",)
        launcher, out = self.start_under_way(*job, wrapper=mpirun(3))
        pids = pids_of(out).values()
        launcher.terminate()
        launcher.communicate()
        self.wait_for(lambda: not any(map(is_alive, pids)))
        assert "resuming at" in self.finish(self.start_training(*job, wrapper=mpirun(3), out=out, resume=True)[0])[0]
        assert model_of(out) == self.train(*job)[1]

    def test_survivors_live_with_recovery_enabled(self):
        launcher, out = self.start_under_way("train.epochs=20", wrapper=mpirun(3, "--enable-recovery"))
        os.kill(pids_of(out)["worker", 0], signal.SIGKILL)
        launcher.communicate()
        assert summary_of(out)["workers_lost"] == 1

    def test_the_doctor_tests_the_links(self):
        output = self.finish(self.start(*mpirun(2), PACELINE, "doctor"))[0]
        assert re.search(r"worker 1 on \S+ exchanges \d+ Mbit/s", output)
        assert "the links between all 2 tasks work" in output
