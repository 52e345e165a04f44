"""Jobs that are dropped and never closed."""

import gc
import logging
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from ranks import PATIENCE_S, hear, proc_entries, results, tell, wait_for

import paceline
from paceline import _session


def resources():
    counts = [proc_entries(kind) for kind in ("fd", "task")]
    return np.array([*counts, Path("/proc/self/maps").read_text().count("memfd:paceline")])


def test_dropped_workers_free_their_descriptors_threads_and_memory():
    def run(_):
        before = resources()
        for _ in range(5):
            worker = paceline.Worker()
            worker.dense("dense", {"w": np.zeros(5000)}).push_pull()
            worker.sparse("sparse", 1).clock()
        del worker
        wait_for(lambda: (resources() <= before).all())

    results(run, 2)


def test_a_table_keeps_its_worker_and_a_dropped_workers_shard_serves_on():
    def run(rank):
        table = paceline.Worker().dense("t", {"w": np.zeros(9000)})
        gc.collect()
        table.push_pull({"w": np.ones(9000)})
        if rank == 0:
            del table
            return hear("done")
        steps = [table.push_pull({"w": np.ones(9000)}).incomplete for _ in range(3)]
        tell("done")
        return steps, set(table.weights["w"].tolist())

    assert results(run, 2) == ["", ([False] * 3, {5})]


@pytest.mark.parametrize("closes", [False, True])
def test_a_session_in_a_cycle_frees_its_model_while_the_others_go_on(closes):
    class Model:
        def __init__(self, calls):
            self.session = _session.Session({})
            self.session.before_leaving = lambda at_exit: calls.append((at_exit, self.session.worker.members()))

    def run(rank):
        calls, before = [], resources()
        model = Model(calls)
        if rank == 1:
            wait_for(lambda: [worker.rank for worker in model.session.status()] == [1])
            hear("freed")
            return model.session.close()
        if closes:
            model.session.close_in_background()
        model = weakref.ref(model)
        gc.collect()
        assert model() is None
        tell("freed")
        wait_for(lambda: (resources() <= before).all())
        return calls

    assert results(run, 2)[0] == ([(False, [0, 1])] if closes else [])


@pytest.mark.parametrize("status", [0, 3])
def test_exit_waits_for_those_who_need_a_dropped_workers_shard_unless_it_fails(status):
    script = f"""
import pathlib, sys, time, numpy, paceline
table = paceline.Worker().dense("t", {{"w": numpy.zeros(5000)}})
if sys.argv[1] == "1":
    del table
while not pathlib.Path("go" + sys.argv[1]).exists():
    time.sleep(0.01)
    if sys.argv[1] == "0":
        table.push_pull()
        pathlib.Path("go1").touch()
sys.exit({status} if sys.argv[1] == "1" else 0)
"""
    step = os.environ | {"HOME": str(Path.cwd()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    step["SLURM_STEP_NUM_NODES"] = "1"
    first, second = (
        subprocess.Popen([sys.executable, "-c", script, rank], env=step | {"SLURM_PROCID": rank}) for rank in "01"
    )
    try:
        hear("go1")
        if status:
            second.wait(PATIENCE_S)
        else:
            with pytest.raises(subprocess.TimeoutExpired):
                second.wait(2)
        tell("go0")
        assert (first.wait(PATIENCE_S), second.wait(PATIENCE_S)) == (0, status)
    finally:
        first.kill()
        second.kill()


def test_a_clean_exit_from_a_with_block_leaves_the_job_running():
    def run(rank):
        with pytest.raises(SystemExit), paceline.Worker() as worker:
            table = worker.dense("t", {"w": np.zeros(1)})
            for _ in range(3 * rank):
                table.push_pull({"w": [1]})
            sys.exit(0)
        return table.weights["w"].tolist()

    assert results(run, 2) == [[0], [3]]


def test_a_second_thread_sees_who_waits_and_logs_nothing(caplog):
    def run(rank):
        session = _session.Session({"out": "run"})
        if rank == 1:
            hear("seen")
            return session.worker.cut(b"")

        def watch():
            wait_for(lambda: session.status()[0].activity == _session.AT_CUT)
            seen.extend((worker.rank, worker.activity, worker.clock) for worker in session.status())
            tell("seen")

        seen, watcher = [], threading.Thread(target=watch)
        with caplog.at_level(logging.INFO):
            watcher.start()
            session.worker.cut(b"")
            watcher.join()
        session.leave()
        return seen, caplog.messages, session.status(), list(Path("run/events").glob("client*"))

    assert results(run, 2)[0] == ([(0, _session.AT_CUT, 0), (1, _session.BETWEEN_STEPS, 0)], [], [], [])
