"""`paceline join` and `paceline status`."""

import os
import re
import signal
from pathlib import Path

from rig import PACELINE, TRANSPORTS
from training import TrainingTest, pids_of, processes_of, summary_of


class TestJoining(TrainingTest):
    def join(self, out):
        joiner = self.start(PACELINE, "join", out)
        self.wait_for(lambda: joiner.pid in pids_of(out).values())
        return joiner

    def status(self, place):
        return self.finish(self.start(PACELINE, "status", place))[0]

    def test_a_late_worker_takes_steps_and_leaves_in_every_mode(self):
        for turn, mode in enumerate(("bsp", "ssp", "asp", "allreduce")):
            transport = TRANSPORTS[turn % len(TRANSPORTS)]
            launcher, out = self.start_under_way(f"consistency.mode={mode}", f"cluster.transport={transport}")
            joiner = self.join(out)
            self.wait_for_epochs(out)
            joiner.send_signal(signal.SIGINT)
            assert "left the job" in self.finish(joiner, 130)[0]
            assert '"event":"step"' in (out / "events/worker-2.jsonl").read_text()
            self.wait_for_epochs(out)
            launcher.terminate()
            output, errors = self.finish(launcher, 143)
            assert re.search("worker 2 .* joins; the job has 3 workers", output)
            assert len(errors.splitlines()) == 1, errors

    def test_the_memory_of_a_worker_that_left_is_released(self):
        out = self.start_under_way("cluster.shard_threads=1")[1]
        maps = Path(f"/proc/{pids_of(out)['shard', 0]}/maps")
        joiner = self.join(out)
        self.wait_for_epochs(out)

        def files_in(maps):
            return {line.split()[4] for line in maps.read_text().splitlines() if "memfd:paceline" in line}

        others = [files_in(Path(f"/proc/{pids_of(out)['worker', rank]}/maps")) for rank in (0, 1)]
        its_own = files_in(Path(f"/proc/{joiner.pid}/maps")).difference(*others)
        assert bool(its_own & files_in(maps)) == ("shm" in TRANSPORTS)
        joiner.send_signal(signal.SIGINT)
        self.finish(joiner, 130)
        self.wait_for(lambda: not its_own & files_in(maps), 20)

    def test_a_late_worker_can_finish_the_job_alone(self):
        launcher, out = self.start_under_way("cluster.workers=1", "train.epochs=15")
        joiner = self.join(out)
        self.wait_for_epochs(out)
        os.kill(pids_of(out)["worker", 0], signal.SIGKILL)
        assert "done: test accuracy" in self.finish(joiner)[0]
        self.finish(launcher)
        assert (summary_of(out)["epoch"], summary_of(out)["workers_lost"]) == (15, 1)
        assert "has finished" in self.error_line(self.start(PACELINE, "join", out), 2)

    def test_a_late_worker_that_does_not_fit_harms_nobody(self):
        launcher, out = self.start_under_way()
        for setting, cause in (("model.name=cnn", "tensor 'fc3.weight'"), ("data.path=/nowhere", "/nowhere")):
            assert cause in self.error_line(self.start(PACELINE, "join", out, "--set", setting), 2)
        self.wait_for_epochs(out)
        launcher.terminate()
        self.error_line(launcher, 143)
        assert "cannot reach the coordinator" in self.error_line(self.start(PACELINE, "join", out), 1)

    def test_status_shows_who_waits_for_whom(self):
        out = self.start_training("straggler.kind=fixed", "straggler.delay_ms=600000")[1]
        processes = self.wait_for(lambda: processes_of(out))
        self.wait_for(lambda: "waiting for 2 s" in self.status(out))
        output = self.status(processes["coordinator", 0]["address"])
        assert re.search(rf"worker 0 .* {processes['worker', 0]['pid']} .* 0 +0 +\d+% +computing for \d+ s", output)
        assert re.search(r"worker 1 .* (9\d|100)% +waiting for \d+ s", output)
        assert processes["shard", 0]["address"] in output
