"""Real launchers, and the examples."""

import contextlib
import difflib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from networks import alone, assert_close, mlp, prepared, train
from ranks import PATIENCE_S, hear, results, servers, tell

EXAMPLES = Path(__file__).parents[2] / "examples"
JOB = Path(__file__).with_name("job.py")
TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


def run(*command, status=0):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=5 * PATIENCE_S)
    assert result.returncode == status, result.stderr
    return result


def test_torchrun_needs_no_process_group():
    first, second = sorted(run(*TORCHRUN, JOB, "ssp").stdout.splitlines())
    assert first.startswith("0 of 2, learnt: True")
    assert second == "1" + first[1:]


def test_with_no_launcher_a_script_trains_alone_and_says_so():
    result = run(sys.executable, JOB)
    assert result.stdout.startswith("0 of 1, learnt: True")
    assert "trains as one worker" in result.stderr


@pytest.mark.parametrize("names_address", [False, True])
def test_sruns_variables_are_enough_for_two_jobs_in_a_script(names_address):
    def script(rank):
        os.environ.update(HOME=str(Path.cwd()), SLURM_STEP_ID="0", SLURM_PROCID=str(rank), SLURM_NTASKS="2")
        os.environ.update(SLURM_STEP_NUM_NODES="1")
        if rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            tell("port", str(port))
        options = {"address": f"127.0.0.1:{hear('port')}"} if names_address else {}
        jobs = [prepared(mlp(), **options), prepared(mlp())]
        assert not names_address or jobs[0][0].job.coordinator == options["address"]
        return [train(*job, [rank], range(3)) for job in jobs]

    assert_close(results(script, 0, outsiders=2), [[alone([0, 1], range(3))] * 2] * 2)
    assert not list(Path(".paceline").glob("coordinator-*"))


def test_the_twin_differs_from_the_ddp_script_in_three_lines_and_trains():
    scripts = [(EXAMPLES / name).read_text().splitlines() for name in ("ddp_mnist.py", "paceline_mnist.py")]
    changes = difflib.SequenceMatcher(None, *scripts).get_opcodes()
    assert 0 < sum(max(j - i, n - m) for kind, i, j, m, n in changes if kind != "equal") <= 3
    assert float(re.findall(r"accuracy ([\d.]+)%", run(*TORCHRUN, EXAMPLES / "paceline_mnist.py", 1).stdout)[0]) > 78


@pytest.mark.parametrize("status", [0, 3])
def test_a_rank_waits_at_exit_for_those_who_need_its_shard_unless_it_fails(status):
    script = f"""
import pathlib, sys, time, numpy, paceline
worker = paceline.Worker()
table = worker.dense("t", {{"w": numpy.zeros(5000)}})
if worker.rank == 1:
    sys.exit({status})
while not pathlib.Path("go").exists():
    time.sleep(0.01)
print(table.push_pull().incomplete)
"""
    step = os.environ | {
        "HOME": str(Path.cwd()),
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
    }
    command = [sys.executable, "-c", script]
    first, second = (
        subprocess.Popen(command, env=step | {"SLURM_PROCID": rank}, stdout=subprocess.PIPE, text=True) for rank in "01"
    )
    try:
        with pytest.raises(subprocess.TimeoutExpired) if status == 0 else contextlib.nullcontext():
            second.wait(PATIENCE_S if status else 3)
        tell("go")
        assert first.communicate(timeout=PATIENCE_S)[0] == "False\n"
        assert (first.returncode, second.wait(PATIENCE_S)) == (0, status)
    finally:
        first.kill()
        second.kill()


def test_serve_and_status_explain_mistakes_and_end_on_a_signal():
    command = (sys.executable, "-m", "paceline")
    assert "1 to 4096 workers" in run(*command, "serve", "--workers=0", status=2).stderr
    assert "need each other" in run(*command, "serve", "--shard=0", status=2).stderr
    with servers("--workers=3", "--shards=2", "--local-shards=1") as (process, address):
        assert "worker 0, worker 1, worker 2" in run(*command, "status", address).stdout
        assert "the port is busy" in run(*command, "serve", "--address", address, status=2).stderr
        process.terminate()
        assert process.wait(5) == 143
    assert "cannot reach the coordinator" in run(*command, "status", address, status=1).stderr


def test_the_wheel_brings_its_libraries_and_needs_no_pytorch():
    script = """
import sys, numpy, paceline
with paceline.Worker(transport="tcp") as worker:
    worker.all_reduce(numpy.ones(3))
assert "torch" not in sys.modules
print(paceline.__path__[0], open("/proc/self/maps").read())
"""
    package, *maps = run(sys.executable, "-c", script).stdout.split()
    libraries = {word for word in maps if re.search(r"/lib(fmt|hwy|xxhash|boost|ibverbs|cuda|torch)", word)}
    assert libraries
    assert {str(Path(library).parent) for library in libraries} == {f"{package}.libs"}
