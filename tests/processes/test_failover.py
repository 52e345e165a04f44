"""A shard or the coordinator is lost, or comes or goes, and no bit changes."""

import os
import re
from signal import SIGINT, SIGKILL, SIGSTOP

from rig import PACELINE, TRANSPORTS
from striking import COORDINATOR, EXACT, SLOWLY, StrikingTest
from training import model_of, pids_of, summary_of


class TestOnEveryTransport(StrikingTest):
    """The guest runs these too."""

    def test_three_blows_in_a_row_change_no_bit(self):
        schedules = [
            [(SIGKILL, "shard", 1), (SIGKILL, *COORDINATOR), (SIGKILL, "shard", 0)],
            [(SIGSTOP, *COORDINATOR), (SIGSTOP, "shard", 2), (SIGSTOP, "shard", 0)],
        ]
        self.assert_no_bit_changes(schedules, *SLOWLY, at_once=2 * len(TRANSPORTS) if "tcp" in TRANSPORTS else 1)


class TestFailover(StrikingTest):
    def test_status_join_and_the_report_follow_the_new_coordinator(self):
        launcher, out = self.start_under_way("cluster.shards=2")
        self.strike(out, [(SIGKILL, *COORDINATOR), (SIGKILL, "shard", 1)])
        assert re.search("shards lost: 1\ncoordinators lost: 1", self.status(out))
        late = self.start(PACELINE, "join", out)
        self.wait_for(lambda: ("worker", 2) in pids_of(out))
        launcher.terminate()
        log = self.finish(launcher, 143)[1]
        self.finish(late)
        assert re.search(r"lost the coordinator .* is now at .* after \d\.\d\d s, and no update is lost", log), log
        assert re.search(r"lost shard 1\b.* its backup takes over, and no update is lost", log), log
        page = (out / "report.html").read_text()
        assert all(words in page for words in ("lost the coordinator", "lost shard 1", "after a stall of"))

    def test_a_shard_of_several_threads_is_lost_whole(self):
        schedules = [[(SIGKILL, "shard", 1), (SIGKILL, *COORDINATOR)]]
        self.assert_no_bit_changes(schedules, "straggler.base_ms=15", "cluster.shard_threads=2", at_once=2)

    def test_a_job_whose_processes_all_die_at_once_starts_again(self):
        launcher, out = self.start_under_way("cluster.shards=2", "train.epochs=8")
        for number in (SIGSTOP, SIGKILL):
            for pid in pids_of(out).values():
                os.kill(pid, number)
        assert "starting again from the beginning" in self.finish(launcher)[1]
        assert summary_of(out)["samples_redone"] > 0

    def test_a_ring_outlives_its_coordinator(self):
        job = ("consistency.mode=allreduce", "cluster.workers=3", "train.epochs=6")
        launcher, out = self.start_under_way(*job, "straggler.base_ms=20")
        self.strike(out, [(SIGKILL, *COORDINATOR)])
        self.finish(launcher)
        assert (model_of(out), summary_of(out)["coordinators_lost"]) == (self.train(*job)[1], 1)

    def test_a_shard_joins_takes_its_share_and_hands_it_back(self):
        expected = self.train(*EXACT)[1]
        launcher, out = self.start_under_way(*EXACT, "cluster.shards=1", "straggler.base_ms=25")
        late = self.start(PACELINE, "join", out, "--role", "shard")
        self.read_until(launcher.stdout, "reaches shard 0, shard 1")
        assert pids_of(out)["shard", 1] == late.pid
        late.send_signal(SIGINT)
        assert "left the job" in self.finish(late, 130)[0]
        self.wait_for(lambda: ("shard", 1) not in pids_of(out))
        assert self.finish(launcher)[1] == ""
        assert (model_of(out), summary_of(out)["shards_lost"]) == (expected, 0)
