"""The report and the trace of a script, and the README's."""

import json
import re
import sys
from pathlib import Path

import pytest
from test_launchers import TORCHRUN, run

import paceline

README = Path(__file__).parents[2] / "README.md"

SLOW_RANK = """
import time, torch, paceline.torch
model = torch.nn.Linear(4, 1)
model, optimizer = paceline.torch.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), out="run", trace=True)
model.job.record("<rate>", "0.1 \\ud800")
for step in range(20):
    time.sleep(0.05 * model.job.rank)
    optimizer.zero_grad()
    loss = model(torch.ones(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    model.job.record("loss", loss)
model.job.report(loss)
model.job.save("saved.ckpt")
"""

LOCKSTEP = """
import time, torch, torch.distributed as dist, paceline.torch
dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
model, optimizer = paceline.torch.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), "asp", out="run")
for step in range(20):
    time.sleep(0.03 * (step % 2 == model.job.rank))
    optimizer.zero_grad()
    loss = model(torch.ones(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    {}
dist.destroy_process_group()
"""


def test_the_readme_trains(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1])
    losses = re.findall(r"\d\.\d{3}", run("env", "-C", tmp_path, *TORCHRUN, script).stdout)
    assert losses == ["0.000", "0.000"]
    assert "ssp with a bound of 3" in (tmp_path / "runs/first/report.html").read_text()


def test_a_script_that_just_ends_leaves_both_and_the_command_rebuilds_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SLOW_RANK)
    run(*TORCHRUN, "train.py")
    page = Path("run/report.html").read_text()
    for text in (
        "Worker 1 held the others back.",
        "loss, against samples",
        "reported loss",
        "checkpoint saved.ckpt",
        "&#60;rate&#62;",
    ):
        assert text in page
    names = {event["name"] for event in json.loads(Path("run/trace.json").read_text())["traceEvents"]}
    assert {"compute", "wait for worker 1", "chunk", "update", "loss"} <= names
    assert "Worker 1 held" in run(sys.executable, "-m", "paceline", "report", "run", "--out", "again.html").stdout
    assert Path("again.html").read_text() == page
    assert "there is no run in" in run(sys.executable, "-m", "paceline", "report", "none", status=2).stderr


@pytest.mark.parametrize("collective", ["dist.all_reduce(loss.detach())", "pass"])
def test_a_scripts_collectives_that_keep_stale_workers_in_lockstep_are_named(tmp_path, collective):
    (tmp_path / "train.py").write_text(LOCKSTEP.format(collective))
    run("env", "-C", tmp_path, *TORCHRUN, "train.py")
    page = (tmp_path / "run/report.html").read_text()
    assert ("own collectives kept the workers in lockstep" in page) == (collective != "pass")
    assert collective == "pass" or "Nothing held" not in page


def test_a_worker_of_tables_has_one_when_it_has_closed(tmp_path):
    with paceline.Worker(out=tmp_path) as worker:
        rows = worker.sparse("rows", 2)
        for _ in range(7):
            rows.clock()
        worker.record("error", 0.5, rows.samples)
    assert re.search(r"<td>7<td>.*last error<td>0.5", (tmp_path / "report.html").read_text(), re.DOTALL)
    with pytest.raises(paceline.InputError, match="a trace needs a folder"):
        paceline.Worker(trace=True)
