"""Across hosts, which are network namespaces. `make test-cluster` runs this, as root."""

import os
import re
import sys

import pytest
from pytorch import BACKEND_SCRIPT, SCRIPT, assert_trained_alike
from rig import PACELINE, SOURCE
from test_mpirun import mpirun
from training import TrainingTest, model_of, pids_of, processes_of, summary_of

sys.path.append(str(SOURCE / "bench"))
from hosts import run, switched_hosts

PROMISED_S = 15


class TestHosts(TrainingTest):
    @pytest.fixture(autouse=True)
    def network(self, isolation):
        self.hosts = self.cleanups.enter_context(switched_hosts(3, 10_000))
        for host in self.hosts:  # The same bridge on each, and listed first.
            run(f"ip -n {host.namespace} link add docker0 index 900 up type bridge")
            run(f"ip -n {host.namespace} address add 172.17.0.1/16 dev docker0")
            run(f"ip -n {host.namespace} link set eth0 down")
            run(f"ip -n {host.namespace} link set eth0 netns {host.namespace} index 901 up")

    def start_on(self, places, words, wrappers=None):
        """Under mpirun, with task i on host places[i]."""
        command = list(mpirun(1)[:-2])
        for place in places:
            command += ["-n", 1, *self.hosts[place].command(*(wrappers or {}).get(place, ()), *words), ":"]
        return self.start(*command[:-1])

    def start_by_hand(self, places, words):
        """As srun would, which spares the survivors."""
        step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": str(len(places))}
        return [
            self.start(*self.hosts[place].command(*words), env=os.environ | step | {"SLURM_PROCID": str(task)})
            for task, place in enumerate(places)
        ]

    def addresses_in(self, out, role):
        return [entry["address"].rsplit(":", 1)[0] for key, entry in processes_of(out).items() if key[0] == role]

    def test_rank_0_is_found_on_another_host_past_a_bridge_that_all_have(self):
        words, out = self.command()
        output = self.finish(self.start_on([0, 1, 1], words))[0]
        assert f"is worker 0, and reaches the coordinator at {self.hosts[0].address}:" in output
        assert self.addresses_in(out, "shard") == [self.hosts[0].address]
        assert summary_of(out)["transport"] == "tcp"
        assert model_of(out) == self.train()[1]

    def test_shards_are_spread_over_the_hosts_however_tasks_are_dealt(self):
        for places in ([0, 0, 1, 1], [0, 1, 0, 1]):
            words, out = self.command("cluster.shards=2", "cluster.interface=eth0")
            self.finish(self.start_on(places, words))
            assert self.addresses_in(out, "shard") == [host.address for host in self.hosts[:2]]

    def test_a_name_that_its_own_host_resolves_to_loopback_works_without_a_shared_home(self):
        wrappers = {}
        for place, address in enumerate(("127.0.1.1", self.hosts[0].address)):
            names = self.scratch / f"hosts-{place}"
            names.write_text(f"127.0.0.1 localhost\n{address} head\n")
            wrappers[place] = ("sh", "-c", f'mount --bind {names} /etc/hosts && HOME=/nowhere exec "$@"', "sh")
        self.setenv("PACELINE_SECRET", "known to every task")
        words, out = self.command("cluster.coordinator=head:7100", "cluster.shards=3")
        self.finish(self.start_on([0, 0, 1, 0, 1], words, wrappers))  # `ip netns exec` keeps mounts private.
        assert self.addresses_in(out, "shard") == [self.hosts[place].address for place in (0, 1, 0)]

    def test_ipv6_alone_is_enough(self):
        for index, host in enumerate(self.hosts):
            run(f"ip -n {host.namespace} address flush dev eth0")
            run(f"ip -n {host.namespace} address add fd00::{index + 1}/64 dev eth0 nodad")
        for mode, places in (("bsp", [0, 1, 2]), ("allreduce", [0, 1])):
            words, out = self.command(f"consistency.mode={mode}")
            assert "the coordinator at [fd00::1]:" in self.finish(self.start_on(places, words))[0]
            assert summary_of(out)["test_accuracy"] > 0.95

    def test_a_worker_behind_a_cut_link_is_evicted_and_another_joins_from_afar(self):
        words, out = self.command("train.epochs=100000", "straggler.base_ms=5")
        tasks = self.start_by_hand([0, 1, 2], words)
        self.wait_for((out / "metrics.jsonl").exists)
        run(f"ip -n {self.hosts[2].namespace} link set eth0 down")
        self.wait_for(lambda: ("worker", 1) not in pids_of(out) and tasks[2].poll() is not None, PROMISED_S)
        assert "silent for 10 s" in self.finish(tasks[2], 1)[1]
        self.wait_for_epochs(out)

        joiner = self.start(*self.hosts[1].command(PACELINE, "join", out))
        self.wait_for(lambda: ("worker", 2) in pids_of(out) or joiner.poll() is not None)
        self.wait_for_epochs(out)
        tasks[0].terminate()
        self.finish(tasks[0], 143)
        assert "saved a checkpoint" in self.finish(tasks[1])[0]
        self.finish(joiner)

    def test_a_missing_task_and_an_unknown_interface_are_named(self):
        tasks = self.start_by_hand([0, 1, 2], self.command("cluster.join_seconds=3")[0])
        tasks[2].kill()
        for task in tasks[:2]:
            assert "task 2 did not join within 3 s" in self.finish(task, 1)[1]
        run(f"ip -n {self.hosts[1].namespace} link set eth0 down")
        run(f"ip -n {self.hosts[1].namespace} link set eth0 name eth1 up")
        for task in self.start_by_hand([0, 1, 2], self.command("cluster.interface=eth0")[0]):
            assert re.search("cluster.interface: .* has no interface called eth0", self.finish(task, 2)[1])

    def test_a_run_folder_that_a_host_does_not_see_is_named(self):
        apart = self.scratch / "apart"
        apart.mkdir()
        wrappers = {1: ("sh", "-c", f'mount -t tmpfs none {apart} && exec "$@"', "sh")}
        words = self.command(out=apart / "run")[0]
        assert "does not see the run folder" in self.finish(self.start_on([0, 1, 1], words, wrappers), 2)[1]

    def test_the_doctor_tests_the_links_between_hosts(self):
        output = self.finish(self.start_on([0, 1, 2], (PACELINE, "doctor")))[0]
        assert "worker 2 reaches shard 0, shard 1 over tcp: no shm, as the peer is on another host" in output
        assert "the links between all 3 tasks work" in output

    def test_a_pytorch_job_under_mpirun_or_torchruns_variables_spans_hosts(self):
        assert_trained_alike(self.finish(self.start_on((0, 1), SCRIPT))[0], [0, 1])

        launch = {"MASTER_ADDR": self.hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "3"}
        ranks = [
            self.start(*self.hosts[place].command(*SCRIPT, "bsp", 1), env=os.environ | launch | {"RANK": str(rank)})
            for rank, place in enumerate((0, 0, 1))
        ]
        assert_trained_alike(self.finish(ranks[0])[0] + self.finish(ranks[2])[0], [0, 2])

    def test_the_backend_spans_hosts_past_a_bridge_and_an_address_that_swallows_packets(self):
        first = self.hosts[0].namespace
        run(f"ip -n {first} link add unrouted index 800 up type bridge")
        run(f"ip -n {first} address add 192.168.77.1/24 dev unrouted")
        run(f"ip -n {self.hosts[1].namespace} route add 192.168.77.0/24 dev docker0")
        ranks = [
            self.start(*self.hosts[place].command(*BACKEND_SCRIPT, self.scratch / "store", rank, 3))
            for rank, place in enumerate((0, 0, 1))
        ]
        outputs, logs = zip(*map(self.finish, ranks), strict=True)
        assert "rank 1 reaches rank 0 over shm" in logs[1] and "rank 1 reaches rank 2 over tcp" in logs[1]
        assert_trained_alike("".join(outputs), [0, 1, 2])
