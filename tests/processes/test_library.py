"""Programs on the library, against `paceline serve`."""

import itertools
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

from rig import PACELINE, PROBE, TRANSPORTS, ProcessTest

PROMISED_S = 5


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def memory_kib(process):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


class TestOnEveryTransport(ProcessTest):
    def test_a_forked_child_changes_and_ends_nothing(self):
        for transport in TRANSPORTS:
            servers, address = self.serve(f"--transport={transport}")
            assert self.finish(self.start(PROBE, transport, "fork", address))[0] == "30 30\n"
            self.finish(servers)

    def test_a_paused_shard_holds_a_thousand_small_pushes_back(self):
        """A receiver that is not ready would fail a verbs link, since it is allowed no retry."""
        for transport in TRANSPORTS:
            servers, address = self.serve(f"--transport={transport}")
            worker = self.start(PROBE, transport, "flood", address, stdin=subprocess.PIPE)
            print(file=worker.stdin, flush=True)
            assert worker.stdout.readline() == "1\n"
            before = [memory_kib(process) for process in (servers, worker)]
            servers.send_signal(signal.SIGSTOP)
            print(file=worker.stdin, flush=True)
            time.sleep(2)
            assert memory_kib(worker) - before[1] < 256
            servers.send_signal(signal.SIGCONT)
            assert worker.stdout.readline() == "2\n"
            assert memory_kib(servers) - before[0] < 256
            self.finish(worker)
            self.finish(servers)

    def test_tables_of_no_and_one_element_are_saved_and_restored(self):
        for transport, floats in itertools.product(TRANSPORTS, (0, 1)):
            servers, address = self.serve(f"--transport={transport}")
            output = self.finish(self.start(PROBE, transport, "keep", address, floats, "file"))[0]
            assert output.split() == [str(floats)] * 3
            self.finish(servers)


class TestLibrary(ProcessTest):
    def test_two_hundred_tiny_jobs_in_a_row_on_one_port_leave_nothing(self):
        address = free_address()
        shared_before = set(Path("/dev/shm").glob("*paceline*"))
        for transport in itertools.islice(itertools.cycle(TRANSPORTS), 200):
            with self.serve("--address", address)[0] as servers:
                assert self.finish(self.start(PROBE, transport, "traffic", address, 4, 1, 1))[0] == "1\n"
                assert servers.wait(PROMISED_S) == 0
        assert set(Path("/dev/shm").glob("*paceline*")) == shared_before
        assert [path.name for path in self.scratch.rglob("*") if path.is_file()] == ["secret"]

    def test_a_program_that_never_closes_ends_its_job(self):
        servers, address = self.serve()
        self.finish(self.start(PROBE, "auto", "abandon", address))
        servers.wait(PROMISED_S)
        assert re.search("error: lost worker 0 .* that leaves 0 of the 1 needed", self.finish(servers, 1)[1])

    def test_ctrl_c_in_a_blocked_pull_ends_everything(self):
        servers, address = self.serve("--workers=2")
        worker = self.start(PROBE, "auto", "blocked", address)
        self.read_until(worker.stdout, "pulling")
        self.wait_for(lambda: "waiting" in self.finish(self.start(PACELINE, "status", address))[0])
        worker.send_signal(signal.SIGINT)
        assert (worker.wait(PROMISED_S), servers.wait(PROMISED_S)) == (-signal.SIGINT, 1)

    def roles(self, *arguments):
        address = free_address()
        return {
            "coordinator": (PACELINE, "serve", "--address", address, "--local-shards=0", *arguments),
            "shard 0": (PACELINE, "serve", "--coordinator", address, "--shard=0"),
            "worker 0": (PROBE, "auto", "traffic", address, 4, 1, 1),
        }

    def test_the_roles_may_start_in_any_order_seconds_apart(self):
        orders = list(itertools.permutations(self.roles()))
        jobs = [self.roles() for _ in orders]
        processes = []
        for turn in range(3):
            time.sleep(1.5 * (turn > 0))
            processes += [self.start(*roles[order[turn]]) for roles, order in zip(jobs, orders, strict=True)]
        for process in processes:
            self.finish(process)

    def test_the_timeout_lists_who_is_missing(self):
        roles = self.roles("--join-seconds=3", "--workers=2")
        for process in [self.start(*roles[name]) for name in ("coordinator", "worker 0")]:
            assert "worker 1, shard 0 did not join within 3 s" in self.finish(process, 1)[1]

    def test_a_shard_that_dies_under_pushes_is_named_to_the_worker(self):
        roles = self.roles()
        address = roles["worker 0"][3]
        coordinator, shard = self.start(*roles["coordinator"]), self.start(*roles["shard 0"])
        worker = self.start(PROBE, "auto", "traffic", address, 65536, 16, 10**9)
        self.read_until(coordinator.stdout, "listens")
        self.wait_for(lambda: re.search(r" [1-9]\d* +\d+%", self.finish(self.start(PACELINE, "status", address))[0]))
        shard.kill()
        for process in (worker, coordinator):
            process.wait(PROMISED_S)
            assert "lost shard 0" in self.finish(process, 1)[1]
