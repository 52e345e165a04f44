"""report.html and trace.json as files. test_browser.py looks at the page."""

import collections
import itertools
import json
import os
import signal
import time

from rig import PACELINE
from training import TrainingTest, pids_of, summary_of

STRAGGLER = ("cluster.workers=3", "straggler.kind=fixed", "straggler.delay_ms=50", "train.epochs=1")


def slices_of(out):
    """By the role's name and the slice's: the start, the end and the arguments of each."""
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    names = {
        event["pid"]: event["args"]["name"].split(" on ")[0] for event in events if event["name"] == "process_name"
    }
    starts = {event["id2"]["local"]: event for event in events if event["ph"] == "b"}
    slices = collections.defaultdict(list)
    for event in events:
        if event["ph"] in "Xe":
            start = starts[event["id2"]["local"]] if event["ph"] == "e" else event
            slices[names[event["pid"]], event["name"]].append(
                (start["ts"], event["ts"] + event.get("dur", 0), start["args"])
            )
    return slices


class TestReport(TrainingTest):
    def run_with(self, *settings, flags=()):
        words, out = self.command(*settings)
        return out, self.finish(self.start(*words, *flags))[0]

    def report(self, *words):
        return self.start(PACELINE, "report", *words)

    def test_the_verdict_names_a_straggler_in_every_mode_that_waits_for_one(self):
        for mode in ("bsp", "ssp", "allreduce"):
            out, output = self.run_with(*STRAGGLER, f"consistency.mode={mode}", "consistency.staleness=1")
            assert "Worker 0 held the others back." in output
            assert "Worker 0 held the others back." in (out / "report.html").read_text()
        assert "held the others" not in self.run_with(*STRAGGLER, "consistency.mode=asp", "straggler.base_ms=20")[1]

    def test_it_is_rebuilt_the_same_and_overwrites_nothing_else(self):
        out, _ = self.run_with()
        page = (out / "report.html").read_bytes()
        (out / "report.html").unlink()
        self.finish(self.report(f"{out}/"))
        assert (out / "report.html").read_bytes() == page
        assert "never overwritten" in self.error_line(self.report(out, "--out", out / "job.toml"), 2)
        assert "there is no run in" in self.error_line(self.report(out, self.data), 2)
        assert "1 to 10 runs" in self.error_line(self.report(*[out] * 11), 2)
        assert not (self.scratch / "comparison.html").exists()

    def test_a_run_has_one_while_it_goes_when_it_is_stopped_and_when_it_fails(self):
        launcher, out = self.start_under_way()
        self.wait_for(lambda: "No step" not in self.finish(self.report(out))[0])
        launcher.send_signal(signal.SIGINT)
        self.finish(launcher, 130)
        assert "checkpoint at" in (out / "report.html").read_text()
        launcher, out = self.start_training("optimizer.lr=1e20")
        self.finish(launcher, 1)
        assert "<h2>The run failed.</h2><p>training diverged" in (out / "report.html").read_text()

    def test_a_frozen_shard_is_named_and_a_bad_line_blocks_nothing(self):
        launcher, out = self.start_under_way("train.epochs=10")
        os.kill(shard := pids_of(out)["shard", 0], signal.SIGSTOP)
        time.sleep(3)
        os.kill(shard, signal.SIGCONT)
        assert "Shard 0 held the workers back." in self.finish(launcher)[0]
        lines = (out / "events/worker-1.jsonl").read_text().splitlines(keepends=True)
        (out / "events/worker-1.jsonl").write_text("".join([*lines[:9], lines[9][:20], *lines[10:]]))
        (out / "events/stray.jsonl").write_text("not a log\n")
        output = self.finish(self.report(out))[0]
        assert "Shard 0 held the workers back." in output
        assert "could not be read, and are left out: 2." in output
        assert "Shard 0 was frozen for" in (out / "report.html").read_text()

    def test_without_events_there_is_none(self):
        out, _ = self.run_with("log.events=false")
        assert [*out.glob("report.html"), *out.glob("events/*")] == []
        assert "has no event log" in self.error_line(self.report(out), 2)
        assert "log.events" in self.error_line(self.start(*self.command("log.events=false")[0], "--trace"), 2)

    def test_in_the_trace_each_update_lies_between_the_last_pass_and_the_first_answer(self):
        out, _ = self.run_with(*STRAGGLER, "model.hidden=[8]", flags=["--trace"])
        slices = slices_of(out)
        updates = slices["shard 0", "update"]
        assert len(updates) == summary_of(out)["samples"] // 48
        for worker in ("worker 0", "worker 1", "worker 2"):
            for start, end, _ in updates:
                assert any(sent <= start and end <= back for sent, back, _ in slices[worker, "chunk"])
            track = sorted(
                each[:2] for (role, name), all in slices.items() for each in all if role == worker and name != "chunk"
            )
            for before, after in itertools.pairwise(track):
                assert before[1] == after[0]
        assert len(slices["worker 1", "wait for worker 0"]) > len(updates) / 2

    def test_a_run_of_100000_steps_has_a_small_one(self):
        job = ("cluster.workers=1", "cluster.colocate=true", "model.hidden=[]", "train.batch=1", "train.epochs=157")
        out, _ = self.run_with(*job, "optimizer.lr=0.001", "checkpoint.every_seconds=0.02")
        assert "100,480" in (out / "report.html").read_text()
        assert (out / "report.html").stat().st_size < 200_000
