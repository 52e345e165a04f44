"""prepare() and the backend on the strict GPU, whose work runs as late as it may and whose host waits are counted."""

import ast
import contextlib
from pathlib import Path

import pytest
import strict_device
import strict_torch
import torch
from gpu_scripts import STEPS, communicate, train
from ranks import outcomes, results
from strict_device import GPU

import paceline

pytestmark = pytest.mark.skipif(not strict_device.LIBRARY.exists(), reason="it needs the CMake target strict_cuda")

TABLE_WAITS = {"a layer's backward pass", "the download of a gradient", "a copy of the weights"}
STEP_WAITS = {"Home.catch_up", *TABLE_WAITS}
BACKEND_WAITS = {"SideStreams.download", "Download.wait", "SideStreams.upload", "follow_uploads", "_Future.wait"}
CUT_WAIT = "Shared.wait_for_gpu"  # Of no step. test_streams.py has it.
TURNS = 12
JOBS = [("bsp", 2), ("ssp", 1)]  # A stale job repeats its bits only alone.


def on_strict_gpu(script):
    """Each rank then returns the script's result, and the host's waits within each context that the script is given."""

    def run(rank):
        strict_torch.install()
        waits = []

        @contextlib.contextmanager
        def counting():
            strict_device.host_waits.clear()
            yield
            waits.append(strict_device.host_waits.copy())

        return script(rank, counting), waits

    return run


def training(consistency, on_side_stream=True):
    return on_strict_gpu(lambda rank, counting: train(rank, GPU, consistency, counting, on_side_stream))


def communicate_often(rank, device, *calling):
    """Now and then the strict GPU runs a stream early, which would hide a dropped wait."""
    return {(turn, name): seen for turn in range(TURNS) for name, seen in communicate(rank, device, *calling).items()}


COMMUNICATION = on_strict_gpu(lambda rank, counting: communicate_often(rank, GPU, counting))


def are_same(got, expected):
    pairs = list(zip(got, expected, strict=True))
    return all(torch.equal(ours[name], theirs[name]) for (ours, _), theirs in pairs for name in theirs)


@pytest.fixture
def named_waits(tmp_path, monkeypatch):
    monkeypatch.setenv("STRICT_GPU_LOG", str(log := tmp_path / "strict.log"))
    lines = lambda: log.read_text().splitlines()  # noqa: E731
    return lambda: {line.removeprefix("waits for ") for line in lines() if line.startswith("waits for ")}


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_step_of_bsp_gets_the_bits_of_the_cpu_with_no_host_wait_but_the_last(on_side_stream):
    got = results(training("bsp", on_side_stream), 2)
    assert are_same(got, results(lambda rank: train(rank, "cpu", "bsp"), 2))
    assert [waits for _, waits in got] == [[["Shared.finish"]] * STEPS] * 2


@pytest.mark.parametrize("consistency", ["ssp", "asp"])
def test_a_stale_step_also_waits_once_to_look_for_edits(consistency):
    assert are_same(results(training(consistency), 1), results(lambda rank: train(rank, "cpu", consistency), 1))
    assert [waits for _, waits in results(training(consistency), 2)] == [[["differing", "Shared.finish"]] * STEPS] * 2


def test_an_asynchronous_call_gets_the_bits_of_the_cpu_with_no_host_wait(named_waits):
    got = results(COMMUNICATION, 2, backend="paceline")
    assert are_same(got, results(lambda rank: communicate_often(rank, "cpu"), 2, backend="paceline"))
    assert [waits for _, waits in got] == [[[]] * 5 * TURNS] * 2
    assert named_waits() - {"a blocking copy"} == BACKEND_WAITS


@pytest.mark.parametrize("wait", sorted(STEP_WAITS))
@pytest.mark.parametrize(("consistency", "size"), JOBS)
def test_a_step_goes_wrong_without_each_wait(consistency, size, wait, monkeypatch, named_waits):
    expected = results(lambda rank: train(rank, "cpu", consistency), size)
    monkeypatch.setenv("STRICT_GPU_IGNORES", wait)
    got = outcomes(training(consistency), size)
    assert wait in named_waits()
    assert any(isinstance(each, paceline.Error) for each in got) or not are_same(got, expected)


@pytest.mark.parametrize("wait", sorted(BACKEND_WAITS))
def test_a_call_goes_wrong_without_each_wait(wait, monkeypatch):
    expected = results(lambda rank: communicate_often(rank, "cpu"), 2, backend="paceline")
    monkeypatch.setenv("STRICT_GPU_IGNORES", wait)
    assert not are_same(results(COMMUNICATION, 2, backend="paceline"), expected)


def test_those_are_all_the_waits_in_the_package():
    found = set()

    def visit(node, scope):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (
            "wait_stream",
            "wait_event",
            "synchronize",
        ):
            found.add(".".join(scope))
        for child in ast.iter_child_nodes(node):
            visit(child, [*scope, child.name] if isinstance(child, ast.ClassDef | ast.FunctionDef) else scope)

    for file in Path(paceline.__file__).parent.rglob("*.py"):
        visit(ast.parse(file.read_text()), [])
    assert found | {"_Future.wait"} == {*STEP_WAITS, *BACKEND_WAITS, CUT_WAIT} - TABLE_WAITS
