"""`paceline simulate`. tests/runtime/consistency has the model's closed forms."""

import json
import re

import pytest
from rig import BUILD, PACELINE
from training import JOB, TrainingTest, summary_of

STEADY = ("--distribution=constant", "--step-ms=10", "--model-mb=0", "--latency-us=0")


class TestSimulate(TrainingTest):
    def rows(self, *words):
        output = self.finish(self.start(PACELINE, "simulate", "--json", *words))[0]
        return [json.loads(line) for line in output.splitlines()]

    def test_it_compares_modes_and_shard_counts(self):
        words = ("--workers=4096", "--clocks=5", "--mode=bsp,allreduce,Switch", "--shards=8,64")
        rows = self.rows(*words)
        expected = [("bsp", 8), ("bsp", 64), ("allreduce", 0), ("switch", 8), ("switch", 64)]
        assert [(row["mode"], row["shards"]) for row in rows] == expected
        assert rows[1]["steps_per_second"] > 4 * rows[0]["steps_per_second"]
        table = self.finish(self.start(PACELINE, "simulate", *words))[0]
        assert re.search(rf"bsp +64 +{rows[1]['steps_per_second']:.1f} ", table)

    def test_it_takes_the_jobs_straggler_local_steps_and_plugin(self):
        job = (JOB, *STEADY, "--set=straggler.kind=rotating", "--set=straggler.delay_ms=30")
        rounds, local = self.rows(*job, "--mode=bsp,local-sgd")
        assert rounds["steps_per_second"] == pytest.approx(2 / 0.04, abs=5e-8)
        assert rounds["wait_fraction"] == pytest.approx(3 / 8, abs=5e-8)
        assert local["steps_per_second"] == pytest.approx(2 / 0.025, abs=5e-8)
        plugin = (
            f"--set=consistency.plugin={BUILD}/examples/libforgetful.so",
            "--set=consistency.plugin_settings=lead=7",
        )
        (row,) = self.rows(*job, "--set=straggler.kind=fixed", *plugin)
        assert (row["mode"], row["staleness_max"]) == ("libforgetful.so", 7)

    def test_it_counts_codecs_fragments_and_gossip(self):
        """The model takes 80 ms to cross a link, and a step takes 10."""
        job = (*STEADY[:2], "--model-mb=1", "--latency-us=0", "--link-gbit=0.1", "--workers=4", "--shards=4")

        def step_ms(mode, *settings):
            (row,) = self.rows(*job, f"--mode={mode}", *(f"--set={setting}" for setting in settings))
            return 4000 / row["steps_per_second"]

        assert step_ms("bsp") == pytest.approx(10 + 80, rel=0.01)
        assert step_ms("bsp", "cluster.compression=int4") == pytest.approx(10 + 80 * 4.25 / 32, rel=0.01)
        assert step_ms("diloco") == pytest.approx(10 + 8, rel=0.01)
        assert step_ms("streaming-diloco") == pytest.approx(10, rel=0.01)
        assert step_ms("streaming-diloco", "consistency.local_steps=5") == pytest.approx(16, rel=0.01)
        assert step_ms("gossip", "consistency.staleness=20") == pytest.approx(10, rel=0.01)
        assert step_ms("gossip", "consistency.staleness=0") == pytest.approx(10 + 80, rel=0.02)

    def test_it_replays_a_runs_steps_though_a_log_is_cut_short(self):
        launcher, out = self.start_training("straggler.kind=fixed", "straggler.delay_ms=20", "train.epochs=1")
        self.finish(launcher)
        log = out / "events/worker-0.jsonl"
        slow_us = [json.loads(line).get("compute_us", 0) for line in log.read_text().splitlines()]
        with log.open("a") as file:
            file.write('{"event":"step","at_')
        (row,) = self.rows("--from", out, "--mode=asp", "--set=cluster.workers=1", "--link-gbit=1e6", "--latency-us=0")
        steps = summary_of(out)["samples"] / 32
        assert row["steps_per_second"] == pytest.approx(steps / (sum(slow_us) / 1e6), abs=0.01)
        log.write_text(log.read_text().splitlines()[0] + "\nnonsense\n")
        assert "worker-0.jsonl:2: " in self.error_line(self.start(PACELINE, "simulate", "--from", out), 2)

    def test_a_recorded_clock_of_local_steps_counts_as_several(self):
        launcher, out = self.start_training(
            "consistency.mode=local-sgd", "cluster.workers=1", "train.epochs=0.25", "straggler.base_ms=2"
        )
        self.finish(launcher)
        events = [json.loads(line) for line in (out / "events/worker-0.jsonl").read_text().splitlines()]
        (clock_us,) = [event["compute_us"] for event in events if "compute_us" in event and event["table"] == 0]
        (row,) = self.rows("--from", out, "--link-gbit=1e6", "--latency-us=0")
        assert clock_us >= 10 * 2000
        assert row["steps_per_second"] * clock_us / 1e6 == pytest.approx(10, abs=0.01)

    def test_a_stage_that_may_last_to_the_end_leaves_nothing_to_later_ones(self):
        stages = ("1.switch_threshold=0.1", "2.switch_latest=0.5", "3.mode=asp")
        (row,) = self.rows(*[f"--set=stage.{setting}" for setting in stages])
        assert row["steps_per_second"] == self.rows()[0]["steps_per_second"]

    def test_bad_input_is_named(self):
        for words, cause in (
            (["--workers=4097"], "4097 is not from 1 to 4096"),
            (["--step-ms=nan"], "nan is not from"),
            (["--mode=bps"], "bps"),
            (["--workers=4096", "--clocks=1000000"], "at most 1e+09"),
            (["--from=typo"], "there is no run in typo"),
            (["--mode=k-sync", "--set=consistency.quorum=9"], "there are 2"),
        ):
            assert cause in self.error_line(self.start(PACELINE, "simulate", *words), 2)
