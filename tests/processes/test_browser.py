"""The report in Chromium. `make test-browser` runs this, and leaves a picture of each page in the build folder."""

import os
import re
import signal
import statistics

import pytest
from browser import Browser
from rig import BUILD, PACELINE
from test_report import STRAGGLER, slices_of
from training import TrainingTest, pids_of, summary_of

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'<!--"


class TestPage(TrainingTest):
    @pytest.fixture(autouse=True)
    def chromium(self, isolation):
        self.browser = Browser(self)

    def look_at(self, file, name):
        """Returns the browser, once the page has shown that it loads nothing and fits a phone and a laptop."""
        browser = self.browser
        for width in (380, 1200):
            browser.open(file, width)
            assert browser.value("document.documentElement.scrollWidth") == width
            methods = [event.get("method") for event in browser.events]
            assert (methods.count("Network.requestWillBeSent"), methods.count("Log.entryAdded")) == (1, 0)
        for x, y, right, bottom in browser.each(
            "polyline, rect, .flag", "(b => [b.x, b.y, b.x + b.width, b.y + b.height])(e.getBBox())"
        ):
            assert 51 < x <= right < 463 and 11 < y <= bottom < 193, (x, y, right, bottom)
        (BUILD / "pages").mkdir(exist_ok=True)
        browser.save_picture(BUILD / f"pages/{name}.png")
        return browser

    def finished(self, *settings, **how):
        launcher, out = self.start_training(*settings, **how)
        self.finish(launcher)
        return out

    def test_a_fixed_straggler_is_named_and_its_bar_is_all_compute(self):
        out = self.finished(*STRAGGLER, "cluster.shards=2", "train.epochs=3")
        browser = self.look_at(out / "report.html", "straggler")
        assert browser.each("#verdict h2") == ["Worker 0 held the others back."]
        waits = browser.each(".bar .waiting", "e.offsetWidth / e.parentNode.offsetWidth")
        assert [wait > 0.5 for wait in waits] == [False, True, True]
        charts = browser.each("svg", "e.ariaLabel")
        for name in ("train loss", "test accuracy"):
            assert {f"{name}, against seconds", f"{name}, against samples"} <= set(charts)
        assert browser.each("#staleness rect") == [f"{summary_of(out)['samples'] // 16} reads"]
        received_mb = sum(float(text.removesuffix(" MB")) for text in browser.each("#shards td:nth-child(4)"))
        assert received_mb == pytest.approx(summary_of(out)["bytes_pushed"] / 1e6, abs=2)

    def test_a_switch_is_marked_and_two_runs_stand_side_by_side(self):
        job = ("cluster.workers=3", "straggler.kind=rotating", "straggler.delay_ms=20", "train.epochs=10")
        switched = self.finished(*job, "consistency.mode=switch", out=self.scratch / "switch")
        browser = self.look_at(switched / "report.html", "switch")
        assert "it switched from allreduce to asp" in browser.each("#verdict")[0]
        assert summary_of(switched)["switch_reason"] in browser.each("#marks")[0]
        assert len(browser.each("#curves figure:first-child .flag.change")) == 1
        assert len(browser.each("#staleness rect")) > 1

        self.finish(self.start(PACELINE, "report", self.finished(*job, out=self.scratch / "bsp"), switched))
        browser = self.look_at(self.scratch / "comparison.html", "comparison")
        assert browser.each("#verdict h3") == ["bsp", "switch"]
        assert browser.each("#verdict h2")[0] == "The workers took turns at being the slowest."
        assert len(set(browser.each("#curves figure:first-child polyline", "getComputedStyle(e).stroke"))) == 2

    def test_a_lost_worker_and_the_checkpoints_are_marked(self):
        launcher, out = self.start_under_way("cluster.workers=3", "train.epochs=40", "checkpoint.every_seconds=1")
        self.wait_for_epochs(out, 12)
        os.kill(pids_of(out)["worker", 1], signal.SIGKILL)
        self.finish(launcher)
        browser = self.look_at(out / "report.html", "loss")
        assert "It lost worker 1." in browser.each("#verdict p")
        assert browser.each("#workers tbody th") == ["0", "1 (lost)", "2"]
        assert len(browser.each("#curves figure:first-child .flag.loss")) == 1
        assert len(browser.each("#curves figure:first-child .flag.checkpoint")) > 1

    def test_markup_in_a_run_class_or_host_name_is_text(self):
        label = MARKUP.replace('"', '""')
        rows = [f'{row % 2},{row},"{label if row % 2 else "</td><script>"}"' for row in range(200)]
        (self.scratch / "table.csv").write_text("\n".join(["x,y,label", *rows]))
        renaming = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
        on_host = ("unshare", "--map-root-user", "--uts", "python3", "-c", renaming, f"host{MARKUP}")
        out = self.finished(*STRAGGLER, "data.path=table.csv", wrapper=on_host, out=self.scratch / f"run{MARKUP}")
        self.finish(self.start(PACELINE, "report", out, self.finished()))
        for page in (self.scratch / "comparison.html", out / "report.html"):
            browser = self.look_at(page, "markup")
            assert browser.each("img, script, [onerror]") == []
            for text in (f"run{MARKUP}", f"on host{MARKUP}", f"</td><script>, {MARKUP}"):
                assert text in browser.value("document.body.innerText")
        assert browser.value("document.title") == f"Paceline: run{MARKUP}"


def step_ends_of(out, worker):
    """By clock. A step whose weights are back before its pass ends has no slice of communication."""
    slices = [each for (role, _), named in slices_of(out).items() if role == worker for each in named]
    return {at["clock"]: end for _, end, at in sorted(slices, key=lambda each: each[1]) if "clock" in at}


class TestClocks(TrainingTest):
    def test_a_host_whose_clock_is_hours_off_is_aligned_in_the_trace(self):
        launcher, out = self.start_under_way("log.trace=true", "model.hidden=[8]")
        joiner = self.start("faketime", "--exclude-monotonic", "-f", "-5h", PACELINE, "join", out)
        self.wait_for(lambda: ("worker", 2) in pids_of(out))
        self.wait_for_epochs(out, 10)
        launcher.terminate()
        self.finish(launcher, 143)
        self.finish(joiner)
        assert re.search(r'"offset_us":(17999|18000)\d{6}}', (out / "events/worker-2.jsonl").read_text())
        ends = step_ends_of(out, "worker 0"), step_ends_of(out, "worker 2")
        assert statistics.median(abs(ends[0][clock] - end) for clock, end in ends[1].items()) < 2500
