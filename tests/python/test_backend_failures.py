"""The torch.distributed backend never hangs: each fault is an error that names the calls and the ranks."""

import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import die, hear, outcomes, results, tell

import paceline.torch


def run(function, size):
    return results(function, size, backend="paceline")


def error_of(call):
    with pytest.raises(paceline.Error) as caught:
        call()
    return str(caught.value)


MISTAKES = {
    "size": (lambda: dist.all_reduce(torch.ones(998)), "all_reduce(float32 of shape (998,), SUM)"),
    "shape": (lambda: dist.all_reduce(torch.ones(10, 100)), "all_reduce(float32 of shape (10, 100), SUM)"),
    "large": (lambda: dist.all_reduce(torch.ones(10**7)), "all_reduce(float32 of shape (10000000,), SUM)"),
    "type": (lambda: dist.all_reduce(torch.ones(1000).int()), "all_reduce(int32 of shape (1000,), SUM)"),
    "op": (lambda: dist.all_reduce(torch.ones(1000), dist.ReduceOp.MAX), "all_reduce(float32 of shape (1000,), MAX)"),
    "root that only sends": (
        lambda: dist.broadcast(torch.ones(1000), 0),
        "broadcast(float32 of shape (1000,), root 0)",
    ),
    "barrier": (dist.barrier, "barrier()"),
}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_every_rank_hears_of_both_calls_at_the_call_that_differs(mistake, transport, monkeypatch):
    monkeypatch.setenv("PACELINE_TRANSPORT", transport)
    call, text = MISTAKES[mistake]

    def script(rank):
        dist.all_reduce(before := torch.ones(3_000_000))  # A slower rank may still be in this.
        assert (before == 3).all()
        return error_of(call if rank == 0 else lambda: dist.all_reduce(torch.ones(1000))), error_of(dist.barrier)

    theirs = re.escape("all_reduce(float32 of shape (1000,), SUM)")
    for at_call, at_barrier in run(script, 3):
        assert re.match(f"rank 0 calls {re.escape(text)} where rank [12] calls {theirs}", at_call)
        assert at_barrier == at_call


def test_errors_name_global_ranks_and_leave_other_groups_whole():
    def script(rank):
        pair = dist.new_group([1, 2])
        error = rank and error_of(lambda: dist.broadcast(torch.ones(2), rank, pair))
        dist.barrier()
        return error

    calls = [f"rank {rank} calls broadcast(float32 of shape (2,), root {rank})" for rank in (1, 2)]
    assert all(" where ".join(calls) in error for error in run(script, 3)[1:])


def test_splits_and_messages_that_do_not_fit_are_errors():
    def script(rank):
        groups = [dist.new_group() for _ in range(2)]
        splits = [[1, 1], [1, 1]] if rank == 0 else [[2, 1], [1, 1]]

        def exchange():
            dist.all_to_all_single(torch.ones(sum(splits[0])), torch.ones(2), *splits, groups[0])
            dist.barrier(groups[0])

        call = dist.recv if rank else dist.send
        return error_of(exchange), error_of(lambda: call(torch.ones(5000 + rank), 1 - rank, groups[1], 4))

    for of_splits, of_message in run(script, 2):
        assert "in all_to_all(float32), rank 1 expects 8 bytes from rank 0, which sends 4" in of_splits
        assert of_message.startswith(
            "rank 0 calls send(float32 of shape (5000,), to rank 1, tag 4) where "
            "rank 1 calls recv(float32 of shape (5001,), from rank 0, tag 4)"
        )


def test_bad_arguments_are_refused_and_the_group_goes_on():
    def script(_):
        group, one = dist.group.WORLD, torch.ones(4)
        refusals = {
            "does not have": lambda: dist.all_reduce(one, dist.ReduceOp.BAND),
            "with 8 elements": lambda: group.all_gather_single(torch.ones(7), one),
            "one tensor for each": lambda: dist.all_gather([one.clone()], one),
            "cannot split 3 rows": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "no rank 2": lambda: group.send([one], 2, 0),
            "only all_reduce takes a sparse": lambda: dist.broadcast(one.to_sparse(), 0),
            "no memory of its own": lambda: dist.all_reduce(torch.ones(4, device="meta")),
            "must be a dict with some of": lambda: dist.new_group(pg_options={"speed": 3}),
            "rdma.retry_count is": lambda: dist.new_group(pg_options={"rdma": {"retry_count": 8}}),
        }
        for text, call in refusals.items():
            with pytest.raises(paceline.InputError, match=text):
                call()
        dist.all_reduce(one)
        assert one.tolist() == [2] * 4

    run(script, 2)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("how", ["killed", "killed in a call", "returns"])
def test_a_rank_that_is_gone_is_named(how, transport, monkeypatch):
    monkeypatch.setenv("PACELINE_TRANSPORT", transport)

    def script(rank):
        dist.barrier()
        if rank == 1 and how != "killed in a call":
            return die() if how == "killed" else None
        if rank == 1:
            threading.Timer(0.3, die).start()
        while True:
            dist.all_reduce(torch.zeros(3_000_000))

    for error in outcomes(script, 3, backend="paceline")[::2]:
        assert re.match(
            r"rank [02] cannot finish all_reduce\(float32 of shape \(3000000,\), SUM\): lost rank 1", str(error)
        )


def test_a_rank_that_has_ended_fails_nobody_who_does_not_need_it():
    def script(rank):
        if rank == 0:
            dist.send(torch.tensor([5]), 1)
            dist.destroy_process_group()
            return tell("gone")
        hear("gone")
        tensor = torch.zeros(1, dtype=torch.int64)
        dist.recv(tensor, rank - 1)
        if rank == 1:
            dist.send(tensor, 2)
            hear("received")
            assert "lost rank 0" in error_of(lambda: dist.recv(tensor, 0))
        tell("received")
        return tensor.item()

    assert run(script, 3) == [None, 5, 5]


def test_a_receive_from_any_rank_fails_for_a_death_and_leaves_the_group_whole():
    def script(rank):
        dist.barrier()
        if rank == 0:
            die()
        assert "lost rank 0" in error_of(lambda: dist.recv(torch.ones(1)))
        tell(f"failed-{rank}")
        hear(f"failed-{3 - rank}")
        (dist.send if rank == 1 else dist.recv)(tensor := torch.tensor([rank]), 3 - rank)
        return tensor.item()

    assert run(script, 3) == [None, 1, 1]


def test_a_frozen_rank_is_named_and_a_busy_one_is_not():
    def script(rank):
        group = dist.new_group(pg_options={"silence_seconds": 1})
        if rank == 1:
            time.sleep(2.5)
        dist.barrier(group)
        if rank == 1:
            tell("pid", str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        error = error_of(lambda: dist.barrier(group))
        os.kill(int(hear("pid")), signal.SIGKILL)
        return error

    assert re.search(r"lost rank 1 \(.*\): it has been silent for 1 s", run(script, 2)[0])


def test_a_timeout_names_the_call_and_the_rank_that_is_absent():
    def script(rank):
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 2:
            hear("late")
        error = error_of(lambda: dist.all_reduce(torch.ones(3), group=group))
        tell("late") if rank == 0 else None
        return error

    for error in run(script, 3):
        assert re.match(r"the timeout of 1 s has passed: rank [01] waits in all_reduce\(.*\) for rank 2;", error)


def test_a_waits_own_timeout_leaves_the_call_running():
    def script(rank):
        if rank == 1:
            hear("late")
        work = dist.all_reduce(tensor := torch.ones(3), async_op=True)
        if rank == 0:
            assert "for rank 1" in error_of(lambda: work.wait(timedelta(seconds=0.1)))
            tell("late")
        return work.wait() and tensor.tolist()

    assert run(script, 2) == [[2, 2, 2]] * 2


def test_an_error_reaches_futures_polls_and_ddp():
    def script(rank):
        groups = [dist.new_group() for _ in range(3)]
        with pytest.raises(RuntimeError, match="rank 0 calls all_reduce"):
            dist.all_reduce(torch.ones(2 + rank), group=groups[0], async_op=True).get_future().wait()
        work = dist.all_reduce(torch.ones(2 + rank), group=groups[1], async_op=True)
        with pytest.raises(paceline.InputError, match="rank 0 calls all_reduce"):
            while not work.is_completed():
                pass
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=groups[2])
        with pytest.raises(RuntimeError, match=r"rank 1 calls barrier\(\)"):
            dist.barrier(groups[2]) if rank else model(torch.ones(2)).sum().backward()

    run(script, 2)


def test_ctrl_c_ends_a_wait_and_tells_the_others():
    def script(rank):
        if rank == 1:
            hear("interrupted")
            return error_of(dist.barrier)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.recv(torch.ones(1), 1)
        return tell("interrupted")

    assert "rank 0 was interrupted in recv(" in run(script, 2)[1]


@pytest.mark.parametrize("fault", ["secret", "interface"])
def test_a_rank_that_cannot_connect_fails_all_at_once(fault):
    def script(rank):
        if rank == 1 and fault == "secret":
            os.environ["PACELINE_SECRET"] = "another-secret-than-the-others"
        options = {"interface": "nowhere0"} if rank == 1 and fault == "interface" else {}
        return error_of(lambda: dist.new_group(pg_options=options))

    assert all(fault in error for error in run(script, 3))


def test_a_forked_child_cannot_use_the_group_and_does_it_no_harm():
    def script(_):
        if (child := os.fork()) == 0:
            os._exit(int("forked process" not in error_of(dist.barrier)))
        assert os.waitpid(child, 0)[1] == 0
        dist.barrier()

    run(script, 2)
