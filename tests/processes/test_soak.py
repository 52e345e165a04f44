"""Random kills of real processes. `make soak` runs this."""

import collections
import contextlib
import os
import random
import signal
import time
from pathlib import Path

from rig import TRANSPORTS, is_alive
from training import TrainingTest, metrics_of, summary_of

KILLS = int(os.environ.get("PACELINE_KILLS", "200"))
EPOCHS = 12


def processes_in(out):
    """Those of the job that started with this folder among their arguments, as pid: role."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_bytes().split(b"\0")
            if bytes(out) in words and words[1] == b"role" and is_alive(path.parent.name):
                found[int(path.parent.name)] = words[2].decode()
    return found


class TestSoak(TrainingTest):
    def test_no_kill_makes_a_job_hang_or_leave_a_process(self):
        chance = random.Random(0)
        victims = collections.Counter()
        endings = collections.Counter()
        while victims.total() < KILLS:
            settings = (
                f"consistency.mode={chance.choice(('bsp', 'ssp', 'asp', 'allreduce'))}",
                f"cluster.transport={chance.choice(TRANSPORTS)}",
                f"cluster.shards={chance.randint(1, 3)}",
                f"cluster.colocate={chance.choice(('false', 'false', 'true'))}",
                "cluster.workers=4",
                f"train.epochs={EPOCHS}",
                "straggler.base_ms=3",
                "checkpoint.every_seconds=0.1",
            )
            launcher, out = self.start_training(*settings)
            struck = []
            for _ in range(chance.randint(1, 3)):
                time.sleep(chance.uniform(0, 0.5))
                if processes := processes_in(out):
                    pid = chance.choice(sorted(processes))
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                        struck.append(processes[pid])
            errors = launcher.communicate(timeout=30)[1]
            story = f"{settings}, killed {struck}: {errors}"
            assert processes_in(out) == {}, story
            victims.update(struck)
            endings[launcher.returncode] += 1
            if launcher.returncode != 0:
                # Before the job has started, there is nobody to follow a coordinator.
                assert (launcher.returncode, "coordinator" in struck) == (1, True), story
                self.finish(self.start_training(*settings, out=out, resume=True)[0])
            assert [line["epoch"] for line in metrics_of(out)] == list(range(1, EPOCHS + 1)), story
            assert summary_of(out)["test_accuracy"] > 0.95, story
        print(f"killed {dict(victims)}; jobs by exit status: {dict(endings)}")
