"""Encryption and NAT between hosts, which are network namespaces. `make test-cluster` runs this, as root."""

import os
import struct
import sys

import pytest
from pytorch import SCRIPT, assert_trained_alike
from rig import PACELINE, PROBE, SOURCE
from training import TrainingTest, model_of, pids_of, processes_of, summary_of

sys.path.append(str(SOURCE / "bench"))
from hosts import Host, run, switched_hosts


def last_bias_of(out):
    """Whole numbers of the final weights, which the shard's last reply has carried."""
    model = model_of(out)
    (header_bytes,) = struct.unpack_from("<Q", model)
    return model[8 + header_bytes :][1024 : 1024 + 32]


class TestPrivateLinks(TrainingTest):
    @pytest.fixture(autouse=True)
    def network(self, isolation):
        self.hosts = self.cleanups.enter_context(switched_hosts(3, 10_000))

    def start_tasks(self, hosts, *settings):
        words, out = self.command(f"cluster.coordinator={self.hosts[0].address}:7100", *settings)
        step = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": str(len(hosts))}
        return [
            self.start(*host.command(*words), env=os.environ | step | {"SLURM_PROCID": str(task)})
            for task, host in enumerate(hosts)
        ], out

    def firewall(self, host, rules):
        file = self.scratch / "rules"
        file.write_text(rules)
        run(" ".join(host.command("nft", "-f", file)))

    def behind_nat(self, gateway, forwards=""):
        """A host on a private network, which only `gateway` has a route to. All have the same address there."""
        inside = Host(f"{gateway.namespace}-inside", "10.0.0.2")
        run(f"ip netns add {inside.namespace}")
        self.cleanups.callback(run, f"ip netns delete {inside.namespace}")
        run(f"ip -n {gateway.namespace} link add inside up type veth peer name eth0 netns {inside.namespace}")
        run(f"ip -n {gateway.namespace} address add 10.0.0.1/24 dev inside")
        for words in ("address add 10.0.0.2/24 dev eth0", "link set eth0 up", "link set lo up"):
            run(f"ip -n {inside.namespace} {words}")
        run(f"ip -n {inside.namespace} route add default via 10.0.0.1")
        self.finish(self.start(*gateway.command("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")))
        self.firewall(
            gateway,
            f"""table ip nat {{
                chain inward {{ type nat hook prerouting priority -100; {forwards}
                }}
                chain outward {{ type nat hook postrouting priority 100; ip saddr 10.0.0.2 masquerade random
                }}
            }}""",
        )
        return inside

    def captured_while(self, action):
        file = self.scratch / "capture"
        words = ("tcpdump", "-i", "eth0", "-Z", "root", "-B", "200000", "--immediate-mode", "-w", file)
        capture = self.start(*self.hosts[0].command(*words))
        self.read_until(capture.stderr, "listening on")
        result = action()
        capture.terminate()
        assert "\n0 packets dropped by kernel" in self.finish(capture)[1]
        return file.read_bytes(), result

    @pytest.mark.parametrize("settings", [(), ("cluster.encryption=off",)])
    def test_a_capture_shows_a_jobs_weights_only_with_encryption_off(self, settings):
        def train():
            tasks, out = self.start_tasks(self.hosts, "train.epochs=0.2", *settings)
            for task in tasks:
                self.finish(task)
            return out

        packets, out = self.captured_while(train)
        assert len(packets) > 8 * len(model_of(out))
        assert (last_bias_of(out) in packets, b"fc1.weight" in packets) == (bool(settings), bool(settings))
        assert summary_of(out)["encrypted"] == (not settings)
        assert model_of(out) == self.train("train.epochs=0.2")[1]

    @pytest.mark.parametrize("encryption", ["auto", "off"])
    def test_a_capture_shows_a_scripts_gradient_only_with_encryption_off(self, encryption):
        script = f"""if True:
            import numpy, paceline
            with paceline.Worker(coordinator="{self.hosts[0].address}:7100", rank=0) as worker:
                table = worker.dense("t", {{"w": numpy.ones(10_000)}}, paceline.Add())
                table.push_pull({{"w": numpy.full(10_000, 0.7310586)}})"""
        self.setenv("PACELINE_ENCRYPTION", encryption)
        words = ("serve", "--address", f"{self.hosts[0].address}:7100", "--encryption", encryption)
        servers = self.start(*self.hosts[0].command(PACELINE, *words))
        packets, _ = self.captured_while(
            lambda: self.finish(self.start(*self.hosts[1].command(SCRIPT[0], "-c", script)))
        )
        self.finish(servers)
        assert len(packets) > 80_000
        assert (struct.pack("<f", 0.7310586) in packets) == (encryption == "off")

    def test_a_changed_byte_fails_one_link_and_the_job_goes_on(self):
        tasks, out = self.start_tasks(self.hosts, "train.epochs=100000", "straggler.base_ms=5")
        self.wait_for((out / "metrics.jsonl").exists)
        # Within one host's memory, veth checks no checksum.
        rule = "meta length > 3000 limit rate 1/day burst 1 packets @th,8000,32 set 0x12345678"
        self.firewall(self.hosts[2], f"table ip t {{ chain c {{ type filter hook output priority 0; {rule}; }}; }}")
        assert "was changed on the way" in self.finish(tasks[2], 1)[1]
        self.wait_for_epochs(out)
        tasks[0].terminate()
        self.finish(tasks[0], 143)

    def test_workers_behind_nat_train_to_the_same_bits(self):
        tasks, out = self.start_tasks([self.hosts[0], *map(self.behind_nat, self.hosts[1:])])
        for task in tasks:
            self.finish(task)
        assert model_of(out) == self.train()[1]

    def test_workers_behind_nat_outlive_the_coordinator(self):
        inside = self.behind_nat(self.hosts[2])
        hosts = [self.hosts[0], self.hosts[1], inside, inside, inside]
        settings = ("cluster.workers=3", "cluster.shards=2", "train.epochs=100000", "straggler.base_ms=5")
        tasks, out = self.start_tasks(hosts, *settings)
        self.wait_for((out / "metrics.jsonl").exists)
        tasks[0].kill()
        self.wait_for(lambda: pids_of(out).get(("coordinator", 0)) == tasks[1].pid or tasks[1].poll() is not None)
        self.wait_for_epochs(out)
        assert [task.poll() for task in tasks[1:]] == [None] * 4
        assert processes_of(out)["worker", 0]["address"] == self.hosts[2].address

    def start_servers_behind(self, gateway, *flags):
        forwards = f"ip daddr {gateway.address} tcp dport 9100 dnat to 10.0.0.2:7200"
        shard = self.behind_nat(gateway, forwards).command(PACELINE, "serve", "--shard", 0, *flags)
        address = f"{self.hosts[0].address}:7100"
        words = ("serve", "--address", address, "--local-shards", 0)
        servers = [self.start(*self.hosts[0].command(PACELINE, *words))]
        servers.append(self.start(*shard, "--coordinator", address, "--address", "10.0.0.2:7200"))
        return servers, self.start(*self.hosts[2].command(PROBE, "tcp", "traffic", address, 4096, 4, 3))

    def test_a_shard_behind_a_forwarded_port_advertises_that(self):
        servers, worker = self.start_servers_behind(self.hosts[1], "--advertise", f"{self.hosts[1].address}:9100")
        for process in (worker, *servers):
            self.finish(process)

    def test_one_that_does_not_is_named_with_the_remedy(self):
        errors = self.finish(self.start_servers_behind(self.hosts[1])[1], 1)[1]
        assert "cannot reach shard 0 (10.0.0.2:7200)" in errors and "PACELINE_ADVERTISE" in errors

    def test_a_pytorch_job_trains_with_every_rank_behind_nat(self):
        ranks = []
        for rank, gateway in enumerate(self.hosts[:2]):
            inside = self.behind_nat(gateway, f"ip daddr {gateway.address} tcp dport 7300-7310 dnat to 10.0.0.2")
            launch = {"MASTER_ADDR": self.hosts[0].address, "MASTER_PORT": "7310", "WORLD_SIZE": "2", "RANK": str(rank)}
            advertised = {"PACELINE_ADVERTISE": f"{gateway.address}:7300"}
            ranks.append(self.start(*inside.command(*SCRIPT), env=os.environ | launch | advertised))
        assert_trained_alike("".join(self.finish(rank)[0] for rank in ranks), [0, 1])
