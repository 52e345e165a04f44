"""Every family of benchmarks runs, and so checks its result. No time is judged here."""

import contextlib
import json
import socket
import sys

from rig import BUILD, SOURCE, TRANSPORTS, ProcessTest

sys.path.append(str(SOURCE / "bench"))
from alternations import Comparison, interval_of

BENCH = BUILD / "bin/paceline-bench"
FAMILIES = ("push_pull", "all_reduce", "small_tensors", "link_ping_pong", "link_stream")


def test_an_interval_is_that_of_the_sign_test():
    assert [interval_of(range(1, count + 1)) for count in (5, 7, 8, 20)] == [(1, 5), (1, 7), (2, 7), (6, 15)]


def test_a_ratio_is_of_each_turn_and_a_wide_or_short_one_is_called_unclear():
    comparison = Comparison()
    assert comparison.ratio([2, 4, 6, 8, 11], [1, 2, 3, 5, 5]) == "**2.00** (1.60 to 2.20)"
    assert "marked ?" not in comparison.verdict()
    assert comparison.ratio([1, 1, 1, 1, 2], [1] * 5) == "**1.00** (1.00 to 2.00) ?"
    assert comparison.ratio([1], [1]).endswith("?")
    assert "too noisy to tell the 2 of 3 ratios" in comparison.verdict()


class TestBench(ProcessTest):
    def cases(self, *flags):
        quick = ("--benchmark_filter=/(256|65536|262144|1000x256)(/|$)", "--benchmark_min_time=0.001")
        output = self.finish(self.start(BENCH, *quick, "--benchmark_format=json", *flags))[0]
        return {case["name"]: case for case in json.loads(output)["benchmarks"]}

    def test_on_one_host(self):
        cases = self.cases()
        assert {name.split("/")[0] for name in cases} == {*FAMILIES, "kernel"}
        for transport in TRANSPORTS:
            for name in (f"push_pull/{transport}/256", f"all_reduce/{transport}/65536"):
                assert 0 < cases[name]["p50_us"] <= cases[name]["p99_us"]

    def test_schedulers_and_stragglers_with_a_plugin(self):
        chosen = "--benchmark_filter=^scheduler/.*/4$|^staleness/rotating/(2|plugin)/"
        cases = self.cases(chosen, f"--plugin={BUILD}/examples/libforgetful.so", "--plugin-settings=lead=1")
        assert {"scheduler/dssp/4", "scheduler/k-sync/4", "scheduler/plugin/4"} <= set(cases)
        races = {name.split("/")[2]: case["staleness_max"] for name, case in cases.items() if "rotating" in name}
        assert races == {"2": 2, "plugin": 1}

    def test_against_a_side_that_listens(self):
        flag = self.start(BENCH, "--listen", "127.0.0.1").stdout.readline().split()[-1]
        assert {(family, "tcp") for family in FAMILIES} <= {tuple(name.split("/")[:2]) for name in self.cases(flag)}

    def test_the_side_that_listens_runs_no_case_without_the_secret(self):
        listener = self.start(BENCH, "--listen", "127.0.0.1")
        flag = listener.stdout.readline().split()[-1]
        with socket.create_connection(("127.0.0.1", int(flag.rpartition(":")[2]))) as stranger:
            stranger.sendall(b"echo tcp 256 1 1 127.0.0.1".ljust(63) + b"\n")
            assert "the TLS handshake failed" in listener.stderr.readline()
            with contextlib.suppress(ConnectionResetError):
                assert b"127.0.0.1" not in stranger.makefile("rb").read()
        self.setenv("PACELINE_SECRET", "not the secret of the listener")
        assert "secret is not this process's" in self.finish(self.start(BENCH, flag), 2)[1]
