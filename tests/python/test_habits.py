"""Scripts that are drawn from the habits of DDP's users do the same under prepare(), or are refused by name.

DRAWS=1000 pytest tests/python/test_habits.py -k drawn                  # Many seeds.
FIRST_DRAW=17 DRAWS=1 pytest tests/python/test_habits.py -k drawn       # One seed.
HABITS=ClipNorm,Closure DRAWS=8 pytest tests/python/test_habits.py -k drawn     # These habits, whatever the seed.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from habits import DRAWS_PER_DEAL, HABITS, OPTIMIZERS, STALE_MODES, draw
from ranks import started, tell, wait_for
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

import paceline.torch

pytestmark = pytest.mark.wrapper

TOLERANCE = 1e-5
HANG_S = 60  # A draw takes a fraction of a second, but the first one may have to start CUDA.


class Plain(nn.Module, Joinable):
    """Plain PyTorch, with as much of DDP's interface as the scripts need. None of it does anything."""

    join_device = property(lambda self: self.device)
    join_process_group = property(lambda _: dist.group.WORLD)

    def __init__(self, module):
        super().__init__()
        Joinable.__init__(self)
        self.module = module
        self.device = next(module.parameters()).device
        self.require_backward_grad_sync = True

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def no_sync(self):
        return contextlib.nullcontext()

    def join(self, **_):
        return contextlib.nullcontext()

    def join_hook(self, **_):
        return JoinHook()

    def register_comm_hook(self, state, hook):
        pass

    @property
    def temperature(self):
        return self.module.temperature

    @temperature.setter
    def temperature(self, value):
        self.module.temperature = value


def under_ddp(drawn):
    script = drawn.script(lambda module, _, **flags: DistributedDataParallel(module, **flags))
    script.run()
    script.observe("weights at the end", list(script.net.parameters()))
    shared = torch.cat([p.detach().flatten() for name, p in script.net.named_parameters() if name not in script.own])
    of_rank_zero = shared.clone()
    dist.broadcast(of_rank_zero, 0)
    assert torch.equal(shared, of_rank_zero), "the test is wrong: under DDP, these habits make the ranks differ"
    return script.observed


def under_plain_pytorch(drawn):
    script = drawn.script(lambda module, _, **flags: Plain(module))
    script.run()
    script.observe("weights at the end", list(script.net.parameters()))
    return script.observed


def under_paceline(drawn, consistency="bsp", **options):
    jobs = []

    def wrap(module, optimizer, **flags):
        arguments = [module] if optimizer is None else [module, optimizer]
        model, _ = paceline.torch.prepare(*arguments, consistency=consistency, **options, **flags)
        jobs.append(model.job)
        return model

    script = drawn.script(wrap)
    script.run()
    if consistency != "bsp":
        script.model.job.sync()  # What the worker has trained must also be what the job has.
    for job in jobs:
        job.close()
    script.observe("weights at the end", list(script.net.parameters()))
    return script.observed


def under_a_stale_mode(drawn):
    options = {"local-sgd": {"local_steps": 3}, "switch": {"switch_latest": 48}}.get(drawn.stale_mode, {})
    if "momentum" in OPTIMIZERS[drawn.optimizer][1] or drawn.seed % 2:
        options["correction"] = "none"  # The default takes Nesterov's step on purpose.
    return under_paceline(drawn, drawn.stale_mode, **options)


def assert_same(got, expected):
    assert list(got) == list(expected), f"only one run observed {sorted(set(got) ^ set(expected))}"
    for name in expected:
        for ours, theirs in zip(got[name], expected[name], strict=True):
            assert ours.shape == theirs.shape, f"{name}: the shape is {ours.shape}, not {theirs.shape}"
            difference = (ours - theirs).abs().max().item()
            assert difference <= TOLERANCE, f"{name}: differs by {difference:.2g}"


def run_draws(draws, reference, candidate, folder, rank):
    """Writes a file for each draw that it begins, and stops at the first that goes wrong, with a file that says why."""
    torch.backends.cudnn.enabled = False  # It rounds to TF32, and its recurrent layers have no second derivative.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, (folder / f"{rank}.stack").open("w"), chain=True)  # Says where, and dies.
    for index, drawn in enumerate(draws):
        (folder / f"{index}.begun").touch()
        signal.alarm(HANG_S)
        try:
            expected = reference(drawn)
            assert_same(candidate(drawn), expected)
            dist.barrier()
        except Exception as error:
            words = [habit.refusal for habit in drawn.habits if habit.refusal]
            is_allowed = isinstance(error, paceline.InputError) and any(each in str(error) for each in words)
            tell(folder / f"{rank}.stopped", "" if is_allowed else f"rank {rank}: {traceback.format_exc(-6)}")
            return


def failures_in(draws, size, reference, candidate):
    """One set of ranks runs many draws. After a failure or a refusal they may be out of step, so a new set goes on."""
    failures = []
    while draws:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with started(functools.partial(run_draws, draws, reference, candidate, folder), size) as (processes, _):
                wait_for((folder / "0.begun").exists)
                while not any(folder.glob("*.stopped")) and not any(process.exitcode for process in processes):
                    if all(process.exitcode == 0 for process in processes):
                        break
                    time.sleep(0.05)
                codes = [process.exitcode for process in processes]
                reasons = [file.read_text() for file in folder.glob("*.stopped")]
            if any(codes) and not reasons:
                stacks = [file.read_text() for file in folder.glob("*.stack")]
                reasons = [f"a rank hung or crashed; the exit codes are {codes}\n", *stacks]
            index = max(int(file.stem) for file in folder.glob("*.begun"))
        if any(reasons):
            mode = f"{size} ranks" if size > 1 else draws[index].stale_mode
            failures.append(f"{draws[index]}, {mode}\n{''.join(reasons)}")
        draws = draws[index + 1 :]
    return failures


def drawn_scripts():
    first, count = int(os.environ.get("FIRST_DRAW", 0)), int(os.environ.get("DRAWS", DRAWS_PER_DEAL))
    habits = [HABITS[name] for name in os.environ.get("HABITS", "").split(",") if name]
    return [draw(seed, habits) for seed in range(first, first + count)]


def report(failures, draws):
    summary = [f"{len(failures)} of {len(draws)} scripts went wrong:", *(text.splitlines()[0] for text in failures)]
    return "\n".join([*summary, "", *failures[:20]])


def test_drawn_scripts_do_under_bsp_what_they_do_under_ddp():
    draws, failures = drawn_scripts(), []
    for size in (2, 3):
        failures += failures_in([each for each in draws if each.ranks == size], size, under_ddp, under_paceline)
    if failures:
        pytest.fail(report(failures, draws), pytrace=False)


def test_drawn_scripts_do_on_one_stale_worker_what_they_do_in_plain_pytorch():
    draws = drawn_scripts()
    if failures := failures_in(draws, 1, under_plain_pytorch, under_a_stale_mode):
        pytest.fail(report(failures, draws), pytrace=False)


def test_rare_pairs_of_habits():
    by_hand = draw(270, [HABITS["AverageGradientsByHand"], HABITS["SaliencyOnRankZero"]])
    assert failures_in([by_hand], by_hand.ranks, under_ddp, under_paceline) == []
    noisy = draw(313, [HABITS[name] for name in ("AbandonABackward", "PruneWithTorch", "NoiseOnEachRanksWeights")])
    twice = draw(651, [HABITS[name] for name in ("TwoOptimizers", "VectorToParameters", "NoiseOnEachRanksWeights")])
    for each in (noisy, twice):
        assert failures_in([each], each.ranks, under_ddp, under_paceline) == []
    beside = draw(245, [HABITS["UpdateByHand"], HABITS["TrainACopyOnRankZero"]])
    assert failures_in([beside], 1, under_plain_pytorch, under_a_stale_mode) == []
    kept = draw(421, [HABITS["KeepGradientsWithoutCloning"]])
    assert (
        failures_in(
            [kept],
            1,
            under_plain_pytorch,
            lambda drawn: under_paceline(drawn, "switch", switch_latest=48, correction="none"),
        )
        == []
    )


def test_the_default_seeds_have_every_habit_and_every_mode():
    draws = [draw(seed) for seed in range(DRAWS_PER_DEAL)]
    assert {len(each.habits) for each in draws} <= {2, 3, 4, 5}
    served = [each for each in draws if not any(habit.refusal for habit in each.habits)]
    assert {habit for each in draws for habit in each.habits} == set(HABITS.values())
    assert {habit for each in served for habit in each.habits} == {h for h in HABITS.values() if not h.refusal}
    assert {each.stale_mode for each in served} == set(STALE_MODES)


def test_a_wrapper_that_averages_nothing_or_refuses_everything_is_caught():
    def refuse(_):
        raise paceline.InputError("float64 is refused")

    draws = [draw(0, [HABITS["ClipNorm"]]), draw(1, [HABITS["Float64"]])]
    assert ["differs by" in text for text in failures_in(draws, 2, under_ddp, under_plain_pytorch)] == [True, True]
    assert [text[:16] for text in failures_in(draws, 2, under_ddp, refuse)] == ["seed 0: ClipNorm"]
