"""A build without PACELINE_LINUX. `make test PRESET=posix` runs this."""

import re
import subprocess

from rig import PACELINE
from training import TrainingTest, model_of, summary_of

LINUX_ONLY = (
    r"epoll_\w+|eventfd\w*|timerfd_\w+|memfd_create|prctl|sched_[gs]etaffinity|dup3|pipe2|accept4|posix_fadvise\w*"
)


class TestPosix(TrainingTest):
    def test_it_calls_nothing_that_only_linux_has(self):
        called = subprocess.check_output(["nm", "--dynamic", "--undefined-only", PACELINE], text=True)
        assert " U socket" in called
        assert re.findall(rf" U ({LINUX_ONLY})\b", called) == []

    def test_it_trains_without_proc_and_sys(self):
        hiding = 'mount -t tmpfs none /proc && mount -t tmpfs none /sys && exec "$@"'
        launcher, out = self.start_training(wrapper=("unshare", "--map-root-user", "--mount", "sh", "-c", hiding, "-"))
        self.finish(launcher)
        assert summary_of(out)["transport"] == "tcp"
        assert model_of(out) == self.train()[1]
