"""Several cards, their settings and their faults. These tests run in the Soft-RoCE guest.

Two hosts are two sets of cards. Each card of one is cabled to a card of the other, on a subnet of their own:

    a0 198.51.100.1 --- 198.51.100.2 b1
    a1  203.0.113.1 --- 203.0.113.2  b0

The card `bare` has no IP address and no cable.
"""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from rig import BUILD, PACELINE, PROBE
from training import TrainingTest

CABLES = (("a0", "b1", "198.51.100"), ("a1", "b0", "203.0.113"))
CARDS = ("a0", "a1", "b0", "b1", "bare")
RDMA_CM = Path("/dev/infiniband/rdma_cm")
LOCAL_WRITE, REMOTE_WRITE, RELAXED_ORDERING = 1, 2, 1 << 20


def run(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


def packets_sent():
    return {card["ifname"]: card["sent_pkts"] for card in json.loads(run("rdma -j statistic show link"))}


def sent_since(before):
    return {card: count - before[card] for card, count in packets_sent().items() if count > before[card]}


def environment(looks_like=None, **settings):
    variables = {f"PACELINE_RDMA_{name.upper()}": str(value) for name, value in settings.items()}
    if looks_like is not None:
        variables |= {"LD_PRELOAD": str(BUILD / "tests/libverbs_disguise.so"), "VERBS_LOOK_LIKE": looks_like}
    return os.environ | variables


@pytest.fixture(scope="module", autouse=True)
def cards():
    assert "RDMA_ADDR" in os.environ, "this changes the host's interfaces, so it runs only in scripts/rdma-guest"
    # Packets from our own addresses must get in, and a card must answer only for its own.
    run("sysctl -w net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.arp_ignore=1")
    run("ip link add bare mtu 4200 type dummy")
    for one, other, subnet in CABLES:
        run(f"ip link add {one} mtu 4200 type veth peer name {other} mtu 4200")
        run(f"ip address add {subnet}.1/24 dev {one} && ip address add {subnet}.2/24 dev {other}")
    run(" && ".join(f"ip link set {card} up && rdma link add {card} type rxe netdev {card}" for card in CARDS))
    yield
    run(" && ".join(f"rdma link delete {card}" for card in CARDS))
    run("ip link delete a0 && ip link delete a1 && ip link delete bare")


class CardsTest(TrainingTest):
    def start_probes(self, worker_environment, shard_environment, *arguments, shards=1):
        servers = self.start(PROBE, "rdma", "servers", 1, shards, env=shard_environment)
        address = servers.stdout.readline().strip()
        command = (PROBE, "rdma", arguments[0], address, *arguments[1:])
        return self.start(*command, env=worker_environment, stdin=subprocess.PIPE), servers

    def exchange(self, worker_environment, shard_environment, **how):
        """Two steps on a table of 8 chunks. Returns the worker's standard error."""
        worker, servers = self.start_probes(worker_environment, shard_environment, "traffic", 65536, 8, 2, **how)
        output, errors = self.finish(worker)
        assert output == "2\n"
        self.finish(servers)
        return errors

    def train_briefly(self, *settings):
        summary = self.train("train.epochs=0.5", "cluster.transport=rdma", *settings)[0]
        assert summary["transport"] == "rdma"
        assert summary["test_accuracy"] > 0.9

    def assert_traffic_class_both_ways(self, side, rdma_cm):
        # rdma_cm's own packets go to queue pair 1.
        wanted = "udp dst port 4791 and udp[12:4] & 0xffffff != 1"
        capture = self.start("tcpdump", "-Zroot", "-ia0", "-nvt", "-s96", "-c100", "--immediate-mode", wanted)
        self.read_until(capture.stderr, "listening on")
        settings = {"worker": {"cards": "a0"}, "shard": {"cards": "b1"}}
        settings[side]["traffic_class"] = 106
        self.exchange(*(environment(rdma_cm=rdma_cm, **each) for each in settings.values()))
        packets = re.findall(r"tos (0x\w+).*\n +([\d.]+)\.\d+ >", self.finish(capture)[0])
        assert len(packets) == 100
        assert set(packets) == {("0x6a", "198.51.100.1"), ("0x6a", "198.51.100.2")}

    def assert_forks_do_no_harm(self, looks_like):
        settings = environment(looks_like, cards="rxe0")
        worker, servers = self.start_probes(settings, settings, "fork")
        assert self.finish(worker)[0] == "30 30\n"
        self.finish(servers)


class TestCards(CardsTest):
    def test_a_job_sends_half_of_its_packets_through_each_of_two_cards(self):
        before = packets_sent()
        self.train_briefly(
            "rdma.cards=a0,a1", "cluster.workers=1", "cluster.shard_threads=2", "cluster.chunk_bytes=32768"
        )
        sent = sent_since(before)
        print(f" packets sent: {sent} ", end="")
        assert sent.keys() == {"a0", "a1"}
        assert 0.4 <= sent["a0"] / sum(sent.values()) <= 0.6

    def test_a_job_trains_with_no_ip_address_and_no_rdma_cm(self):
        self.cleanups.callback(RDMA_CM.rename(RDMA_CM.with_name("hidden")).rename, RDMA_CM)
        before = packets_sent()
        self.train_briefly("rdma.cards=bare")
        assert sent_since(before).keys() == {"bare"}

    def test_only_cards_on_one_subnet_are_paired(self):
        before = packets_sent()
        self.exchange(environment(cards="a0,a1"), environment(cards="b0,b1"), shards=2)
        sent = sent_since(before)
        assert min(sent["a0"], sent["a1"]) > 100, sent

        before = packets_sent()
        log = self.exchange(environment(cards="a0,a1") | {"PROBE_LOG": "1"}, environment(cards="b0"))
        assert "(from a1:1 (203.0.113.1) to b0:1 (203.0.113.2))" in log, "no other pair may have been tried"
        assert sent_since(before).keys() == {"a1", "b0"}

    def test_the_shards_traffic_class_is_on_the_packets_of_both_sides(self):
        self.assert_traffic_class_both_ways("shard", rdma_cm=0)

    def test_a_worker_survives_forks_after_registration(self):
        self.assert_forks_do_no_harm(None)

    def test_a_port_that_goes_down_fails_its_links_before_the_silence_timeout(self):
        settings = environment(cards="bare")
        worker, servers = self.start_probes(settings, settings, "bursts", 65536, 1, 1)
        assert worker.stdout.readline() == "1\n"
        self.cleanups.callback(run, "ip link set bare up")
        run("ip link set bare down")
        started = time.monotonic()
        assert "RDMA port bare:1 went down" in self.finish(servers, 1)[1]
        assert time.monotonic() - started < 5

    def test_the_doctor_tries_each_port(self):
        self.cleanups.callback(run, "ip link set bare up")
        run("ip link set bare down")
        output = self.finish(self.start(PACELINE, "doctor", env=environment(cards="rxe0,a0,bare")))[0]
        assert re.search(r"rdma +works +through rxe0:1 \(192.0.2.1\), a0:1 \(198.51.100.1\)", output)
        assert re.search(r"a0:1 +works +RoCE v2, 10 Gbit/s, MTU 4096, GID 1 \(198.51.100.1\), no NUMA node", output)
        assert re.search(r"rxe0:1 +works +RoCE v2, 2.5 Gbit/s", output)
        assert re.search(r"bare:1 +no +it is down", output)
        assert re.search(r"fork +works +the kernel copies pinned pages", output)
        assert "cards = rxe0,a0,bare" in output


class TestFurtherCases(CardsTest):
    """`make test-rdma-long` runs these."""

    @pytest.mark.parametrize(("side", "rdma_cm"), [("worker", 0), ("shard", 1)])
    def test_one_sides_traffic_class_is_on_the_packets_of_both(self, side, rdma_cm):
        self.assert_traffic_class_both_ways(side, rdma_cm)

    @pytest.mark.parametrize("looks_like", ["old-kernel", "old-library"])
    def test_a_worker_survives_forks_on_an_old_host(self, looks_like):
        self.assert_forks_do_no_harm(looks_like)

    def test_cards_with_no_route_between_them_are_named(self):
        settings = {"PROBE_JOIN_S": "2"}
        worker, _ = self.start_probes(
            environment(cards="a0") | settings, environment(cards="b0"), "traffic", 4096, 1, 1
        )
        assert "no rdma, as from a0:1 (198.51.100.1) to b0:1 (203.0.113.2), " in self.finish(worker, 1)[1]

    @pytest.mark.parametrize(("looks_like", "is_kept_from_children"), [("", False), ("old-kernel", True)])
    def test_registered_memory_is_kept_from_children_only_on_an_old_kernel(self, looks_like, is_kept_from_children):
        settings = environment(looks_like, cards="rxe0")
        worker, _ = self.start_probes(settings, settings, "bursts", 65536, 3, 1)
        assert worker.stdout.readline() == "1\n"
        mappings = re.findall(
            r"memfd:paceline.*\nSize: +192 kB(?s:.*?)VmFlags:(.*)", Path(f"/proc/{worker.pid}/smaps").read_text()
        )
        assert [" dc" in flags for flags in mappings] == [is_kept_from_children] * 2

    @pytest.mark.parametrize(("setting", "flag"), [("", RELAXED_ORDERING), ("false", 0)])
    def test_payloads_have_relaxed_ordering_and_a_links_receives_do_not(self, setting, flag):
        settings = environment("", cards="rxe0", relaxed_ordering=setting)
        errors = self.exchange(settings | {"VERBS_SHOW_FLAGS": "1"}, settings)
        flags = {int(word) for word in re.findall(r"access (\d+)", errors)}
        assert flags == {LOCAL_WRITE, flag, flag | LOCAL_WRITE | REMOTE_WRITE}

    def test_efa_is_an_error_for_rdma(self):
        launcher = self.start_training("cluster.transport=rdma", "rdma.cards=rxe0", env=environment("efa"))[0]
        assert "rxe0:1 has no reliable connections, like all EFA" in self.error_line(launcher, 2)
