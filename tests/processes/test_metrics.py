"""`cluster.metrics`. test_prometheus.py has a real Prometheus."""

import os
import signal
import socket

import pytest
from rig import free_port
from scraping import metrics_at, page_at
from striking import COORDINATOR, StrikingTest
from training import pids_of

WEIGHTS = 64 * 512 + 512 + 512 * 256 + 256 + 256 * 4 + 4


class TestMetrics(StrikingTest):
    @pytest.fixture(autouse=True)
    def port(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def metrics_once(self, holds):
        return self.wait_for(lambda: (now := metrics_at(self.address)) and holds(now) and now)

    def test_the_page_shows_who_waits_and_how_stale(self):
        straggler = ("straggler.kind=fixed", "straggler.delay_ms=30", "consistency.mode=ssp", "consistency.staleness=2")
        self.start_under_way(f"cluster.metrics={self.address}", *straggler)
        now = self.metrics_once(lambda now: now.get('worker_step_seconds_count{worker="0"}', 0) > 100)
        slow, fast = ({name.partition("{")[0]: now[name] for name in now if f'"{rank}"' in name} for rank in (0, 1))
        steps = fast["worker_step_seconds_count"]
        assert now['members{role="worker"}'] == 2
        assert now['members{role="shard"}'] == 1
        assert now["samples_total"] == pytest.approx(2 * 16 * steps, rel=0.3)
        assert fast["worker_pushed_bytes_total"] == pytest.approx(4 * WEIGHTS * steps, rel=0.02)
        assert fast["worker_step_seconds_sum"] >= 0.025 * steps
        assert fast["worker_step_seconds_sum"] >= fast["worker_wait_seconds_total"] > slow["worker_wait_seconds_total"]
        assert 2 * steps >= fast["worker_staleness_clocks_sum"] > slow["worker_staleness_clocks_sum"]

    def test_it_counts_losses_and_follows_the_coordinator(self):
        _, out = self.start_under_way(f"cluster.metrics={self.address}", "cluster.shards=3", "cluster.workers=3")
        before = self.metrics_once(lambda now: "samples_total" in now)
        assert before["workers_lost_total"] == before['failovers_total{role="coordinator"}'] == 0
        self.strike(out, [(signal.SIGKILL, *COORDINATOR), (signal.SIGKILL, "shard", 2)])
        os.kill(pids_of(out)["worker", 2], signal.SIGKILL)
        now = self.metrics_once(lambda now: now["workers_lost_total"] == 1 and "samples_total" in now)
        assert now['failovers_total{role="coordinator"}'] == now['failovers_total{role="shard"}'] == 1
        assert now['members{role="worker"}'] == now['members{role="shard"}'] == 2
        assert now["samples_total"] > before["samples_total"]
        assert not [name for name in now if 'worker="2"' in name]

    def test_it_gives_nothing_else_away_and_outlasts_bad_requests(self):
        self.setenv("PACELINE_SECRET", "the-secret-of-the-tests")
        _, out = self.start_under_way(f"cluster.metrics={self.address}")
        idle = [self.cleanups.enter_context(socket.create_connection(("127.0.0.1", self.port))) for _ in range(300)]
        idle[-1].sendall(b"GET /met")
        for request, answer in (
            (b"GET /job.toml HTTP/1.1\r\n\r\n", b"HTTP/1.1 404"),
            (b"POST /metrics HTTP/1.1\r\n\r\n", b"HTTP/1.1 405"),
            (b"GET /metrics?a=b HTTP/1.0\n\n", b"HTTP/1.1 200"),
            (b"\n\n", b"HTTP/1.1 405"),
            (b"x" * 16384, b""),
        ):
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(request)
                assert connection.recv(12) == answer
        page = page_at(f"{self.address}/metrics")
        assert "paceline_members" in page
        assert not any(word in page for word in ("secret", str(self.scratch), "127.0.0.1", "train-"))
        self.wait_for_epochs(out)

    def test_it_is_off_by_default_and_a_bad_address_is_refused_before_the_run(self):
        assert "metrics are at" not in self.finish(self.start_training()[0])[0]
        with socket.create_server(("127.0.0.1", self.port)):
            launcher, out = self.start_training(f"cluster.metrics={self.address}")
            assert "cluster.metrics: cannot listen" in self.error_line(launcher, 2)
        assert not out.exists()
        assert "must be HOST:PORT" in self.error_line(self.start_training("cluster.metrics=9400")[0], 2)
