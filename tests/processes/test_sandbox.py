"""Limits that a container or a batch system sets."""

import ctypes
import errno
import os
import platform
import resource
import signal
import struct

from training import TrainingTest, pids_of, summary_of

MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}


def refuse_memfd_create():
    """With a seccomp filter, which children inherit."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    as_error, allow = 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, MEMFD_CREATE[platform.machine()]),
        (give, 0, 0, as_error | errno.EPERM),
        (give, 0, 0, allow),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, seccomp, with_filter = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, with_filter, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0) == 0


class TestSandbox(TrainingTest):
    def test_without_memfd_create_tcp_works_and_shm_is_refused_by_name(self):
        expected = self.train()[1]
        for settings in (["cluster.transport=tcp"], ["cluster.transport=auto"]):
            launcher, out = self.start_training(*settings, preexec_fn=refuse_memfd_create)
            self.finish(launcher)
            assert (summary_of(out)["transport"], (out / "model.safetensors").read_bytes()) == ("tcp", expected)
        launcher, _ = self.start_training("cluster.transport=shm", preexec_fn=refuse_memfd_create)
        assert "memfd_create: Operation not permitted" in self.error_line(launcher, 2)

    def test_a_process_at_its_limit_of_cpu_time_has_the_job_saved(self):
        launcher, out = self.start_under_way("straggler.base_ms=0", "checkpoint.every_seconds=0")
        resource.prlimit(pids_of(out)["worker", 1], resource.RLIMIT_CPU, (1, resource.RLIM_INFINITY))
        output, errors = self.finish(launcher, 128 + signal.SIGXCPU)
        assert "CPU time limit exceeded" in errors
        assert "saved a checkpoint at" in output

    def test_only_the_cores_that_it_may_use_count(self):
        launcher, out = self.start_training(preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
        self.finish(launcher)
        assert '"cores":1,' in (out / "events/worker-0.jsonl").read_text()
