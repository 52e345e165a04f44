"""Whoever comes to a job's ports without belonging to it is turned away, while training goes on."""

import contextlib
import os
import random
import resource
import socket
import stat
from pathlib import Path

from rig import PACELINE, PROBE, TRANSPORTS
from training import TrainingTest, pids_of, processes_of

IDLE_CONNECTIONS = 1000


def endpoint(entry):
    host, port = entry["address"].rsplit(":", 1)
    return host, int(port)


class TestStrangers(TrainingTest):
    def assert_hung_up_on(self, connection):
        connection.settimeout(30)
        with contextlib.suppress(ConnectionResetError):
            while connection.recv(4096):
                pass

    def test_none_gets_in_and_training_goes_on(self):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        launcher, out = self.start_under_way(wrapper=("prlimit", "--nofile=1024"))
        processes = processes_of(out)
        doors = [processes["coordinator", 0], processes["shard", 0]]

        another_secret = os.environ | {"PACELINE_SECRET": "not the secret of this job"}
        joiner = self.start(PACELINE, "join", out, env=another_secret)
        assert "its secret is not this process's" in self.error_line(joiner, 2)
        for door in doors:
            assert (
                "secret" in self.finish(self.start(PROBE, "tcp", "abandon", door["address"], env=another_secret), 1)[1]
            )
            assert "another job" in self.finish(self.start(PROBE, "tcp", "abandon", door["address"]), 1)[1]
            noise = random.Random(0).randbytes(4096)
            for words in (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", noise, b"PACELINE\1\0\0\0" + noise):
                with socket.create_connection(endpoint(door)) as connection:
                    connection.sendall(words)
                    self.assert_hung_up_on(connection)

        idle = [
            self.cleanups.enter_context(socket.create_connection(endpoint(door))) for door in doors * IDLE_CONNECTIONS
        ]
        self.wait_for_epochs(out)
        joiner = self.start(PACELINE, "join", out)
        self.wait_for(lambda: joiner.pid in pids_of(out).values())
        for connection in idle:
            self.assert_hung_up_on(connection)
        self.wait_for_epochs(out)
        launcher.terminate()
        output, errors = self.finish(launcher, 143)
        self.finish(joiner)
        assert "saved a checkpoint" in output
        assert "turned a connection from 127.0.0.1 away" in errors
        assert len(errors.splitlines()) < 30

    def test_the_secret_needs_no_set_up_and_shows_nowhere(self):
        for transport in TRANSPORTS:
            launcher, out = self.start_under_way(f"cluster.transport={transport}")
            file = self.home / ".paceline/secret"
            assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
            seen = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in pids_of(out).values()]
            launcher.terminate()
            seen += [text.encode() for text in self.finish(launcher, 143)]
            seen += [path.read_bytes() for path in out.rglob("*") if path.is_file()]
            assert not any(file.read_bytes().strip() in content for content in seen)
        file.chmod(0o644)
        assert "chmod 600" in self.error_line(self.start_training()[0], 2)

    def test_a_job_on_one_machine_needs_no_home(self):
        self.finish(self.start_training(env=os.environ | {"HOME": str(self.scratch / "nowhere")})[0])

    def test_two_jobs_on_one_host_do_not_mix(self):
        expected = [self.train(f"train.seed={seed}")[1] for seed in range(2)]
        jobs = [self.start_training(f"train.seed={seed}", "straggler.base_ms=5") for seed in range(2)]
        for (launcher, out), model in zip(jobs, expected, strict=True):
            self.finish(launcher)
            assert (out / "model.safetensors").read_bytes() == model
