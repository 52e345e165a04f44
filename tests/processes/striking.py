"""Kills and freezes the processes of a run, one after another."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from rig import PACELINE, TRANSPORTS, is_alive
from training import TrainingTest, metrics_of, model_of, pids_of, summary_of

# A job whose bits depend on every update and on the rule's state, and that has nothing to go back to.
EXACT = ("cluster.shards=3", "optimizer.name=adam", "optimizer.lr=0.001", "checkpoint.every_seconds=0")
EXACT += ("train.epochs=12", "model.hidden=[64, 32]", "cluster.chunk_bytes=4096")
COORDINATOR = ("coordinator", 0)
SLOWLY = ("straggler.base_ms=40",)


class StrikingTest(TrainingTest):
    inside = ()  # The words that run a command in the job's network.

    def status(self, out):
        """Empty during an election."""
        return self.start(*self.inside, PACELINE, "status", out).communicate()[0]

    def strike(self, out, blows):
        """Each is a signal, a role and a rank, and comes once the backups are whole. A frozen one wakes later."""
        for number, role, rank in blows:
            self.wait_for(lambda: (status := self.status(out)) and "without a backup" not in status)
            victim = pids_of(out)[role, rank]
            os.kill(victim, number)
            self.wait_for(lambda victim=victim: victim not in pids_of(out).values())
            if number == signal.SIGSTOP:
                self.wait_for_epochs(out, 1)
                os.kill(victim, signal.SIGCONT)
            self.wait_for(lambda victim=victim: not is_alive(victim))

    def assert_no_bit_changes(self, schedules, *settings, at_once):
        expected = self.train(*EXACT, "cluster.transport=tcp")[1]

        def run(transport, blows):
            launcher, out = self.start_under_way(*EXACT, *settings, f"cluster.transport={transport}")
            self.strike(out, blows)
            self.finish(launcher)
            summary = summary_of(out)
            assert model_of(out) == expected, (transport, blows)
            assert [line["epoch"] for line in metrics_of(out)] == list(range(1, 13))
            assert summary["samples_redone"] == summary["workers_lost"] == 0
            assert summary["shards_lost"] + summary["coordinators_lost"] >= len(blows)
            assert (summary["longest_stall_seconds"] > 0) == (summary["shards_lost"] > 0)

        with ThreadPoolExecutor(at_once) as pool:
            for job in [pool.submit(run, transport, blows) for transport in TRANSPORTS for blows in schedules]:
                job.result()
