"""Whatever happens to a job, it ends, says why, and leaves no process."""

import json
import os
import signal
import time
from pathlib import Path

from rig import PATIENCE_S, TRANSPORTS
from training import TrainingTest

VICTIMS = {("worker", 1): "worker 1", ("shard", 0): "shard 0", ("coordinator", 0): "the coordinator"}
PROMISED_S = 15


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Failures(TrainingTest):
    def wait_for(self, condition, limit_s=PATIENCE_S):
        deadline = time.monotonic() + limit_s
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)

    def start_endless(self, *settings, **how):
        """Returns the launcher and the pids by role and rank, once training is under way."""
        launcher, out = self.start_training("train.epochs=1000", "straggler.base_ms=5", *settings, **how)
        self.wait_for((out / "metrics.jsonl").exists)
        processes = json.loads((out / "processes.json").read_text())
        return launcher, {(process["role"], process["rank"]): process["pid"] for process in processes}

    def strike_each_role(self, number):
        struck = []
        for transport in TRANSPORTS:
            for victim, name in VICTIMS.items():
                launcher, pids = self.start_endless(f"cluster.transport={transport}")
                os.kill(pids[victim], number)
                struck.append((launcher, pids, name, time.monotonic()))
        for launcher, pids, name, when in struck:
            launcher.wait(max(0, when + PROMISED_S - time.monotonic()))
            self.assertRegex(self.error_line(launcher, 1), f"error: (lost )?{name} ")
            self.assertFalse(any(map(is_alive, pids.values())))

    def test_a_killed_process_ends_the_job_by_name(self):
        self.strike_each_role(signal.SIGKILL)

    def test_a_frozen_process_ends_the_job_by_name(self):
        self.strike_each_role(signal.SIGSTOP)

    def test_ctrl_c_leaves_nothing(self):
        launcher, pids = self.start_endless(start_new_session=True)
        os.killpg(launcher.pid, signal.SIGINT)
        self.assertIn("stopped by signal 2", self.error_line(launcher, 130))
        self.assertFalse(any(map(is_alive, pids.values())))

    def test_killing_the_launcher_leaves_nothing_even_of_a_frozen_process(self):
        for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
            launcher, pids = self.start_endless()
            os.kill(pids["worker", 0], signal.SIGSTOP)
            launcher.send_signal(number)
            self.finish(launcher, status)
            self.wait_for(lambda pids=pids: not any(map(is_alive, pids.values())), PROMISED_S)

    def test_divergence_ends_the_job_with_advice(self):
        for mode in ("bsp", "asp"):
            launcher, out = self.start_training("optimizer.lr=1e6", f"consistency.mode={mode}")
            self.assertRegex(self.finish(launcher, 1)[1], "error: training diverged to NaN .* lower optimizer.lr")
            self.assertFalse((out / "model.safetensors").exists())
