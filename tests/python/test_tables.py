"""The table API."""

import gc
import itertools
import math
import time

import numpy as np
import pytest
import torch
from ranks import die, outcomes, proc_entries, results

import paceline


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (paceline.Sgd(0.1, 0.9, 0.01, True), lambda w: torch.optim.SGD(w, 0.1, 0.9, weight_decay=0.01, nesterov=True)),
        (paceline.Adam(0.1, (0.8, 0.9), 0.01, 0.2), lambda w: torch.optim.Adam(w, 0.1, (0.8, 0.9), 0.01, 0.2)),
        (paceline.AdamW(0.1), lambda w: torch.optim.AdamW(w, 0.1)),
        (paceline.AdaGrad(0.1, 0.2, 0.3, 0.4), lambda w: torch.optim.Adagrad(w, 0.1, 0.2, 0.3, 0.4)),
    ],
)
def test_each_rule_is_pytorchs_whether_arrays_are_numpys_or_pytorchs(rule, reference):
    def run(rank):
        own = torch.tensor if rank == 0 else np.array
        with paceline.Worker() as worker:
            tensors = [("w", own([[1.0, 2, 3], [4, 5, 6 + rank]]).T), ("unused", own(7.0)), ("empty", own([]))]
            table = worker.dense("t", dict(tensors[:: 1 - 2 * rank]), rule)
            for _ in range(5):
                table.push_pull({"w": table.weights["w"] * (1 + rank)}, samples=1 + 2 * rank)
            assert (worker.rank, worker.workers, table.clock, table.samples) == (rank, 2, 5, 20)
        weights = table.weights
        del table, worker
        gc.collect()
        assert isinstance(weights["w"], torch.Tensor if rank == 0 else np.ndarray)
        return weights["w"].tolist(), weights["unused"].tolist()

    weight = torch.tensor([[1.0, 4], [2, 5], [3, 6]], requires_grad=True)
    optimizer = reference([weight])
    for _ in range(5):
        weight.grad = 1.75 * weight.detach()
        optimizer.step()
    for got, unused in results(run, 2):
        torch.testing.assert_close(torch.tensor(got), weight.detach())
        assert unused == 7


def test_push_pull_and_the_clock_keep_ssps_bound_in_place():
    def run(rank):
        with paceline.Worker() as worker:
            table = worker.dense("counts", {"by_worker": np.zeros(2)}, paceline.Add(), "ssp", staleness=1)
            counts = table.weights["by_worker"]
            table.gradients["by_worker"][rank] = 1
            for clock in range(1, 30):
                table.push()
                assert table.pull().staleness <= 1
                assert counts[rank] == clock == table.clock
                assert abs(counts[1 - rank] - clock) <= 1
            table.push(samples=0)
            worker.sync()
            return counts.tolist(), table.clock

    assert results(run, 2) == [([29, 29], 30)] * 2


def test_all_reduce_writes_the_mean_in_place():
    def run(rank):
        with paceline.Worker() as worker:
            arrays = [np.full(100_000, rank, np.float64)[::2], torch.full((2, 3), rank, dtype=torch.bfloat16)]
            for array in arrays * 2:
                worker.all_reduce(array)
            return [(float(array.min()), float(array.max())) for array in arrays]

    assert results(run, 3) == [[(1, 1)] * 2] * 3


def test_all_reduce_is_called_again_after_a_loss_beside_other_tables():
    def run(rank):
        with paceline.Worker(shards=1) as worker:
            table, means, retries = worker.dense("t", {"w": np.zeros(3)}), [], 0
            for step, size in itertools.product(range(3), (5, 100_000)):
                if (rank, step) == (2, 1):
                    time.sleep(0.2)  # So that all have its last round.
                    die()
                array = np.full(size, float(rank))
                try:
                    worker.all_reduce(array)
                except paceline.Error as error:
                    retries += "call it again" in str(error)
                    worker.all_reduce(array)
                means.append(array.mean())
                table.push_pull({"w": np.ones(3)})
            return means, retries, table.weights["w"][0]

    assert results(run, 3) == [([1, 1, 0.5, 0.5, 0.5, 0.5], 1, 2 * 3 + 4 * 2)] * 2 + [None]


def test_eight_workers_push_30000_as_fp16_and_one_pushes_nan():
    def run(rank):
        gradient = torch.full((3000,), math.nan if rank == 5 else 30_000, dtype=torch.float16)
        with paceline.Worker() as worker:
            plain = worker.dense("sgd", {"w": torch.zeros(3000)}, paceline.Sgd(lr=1))
            adam = worker.dense("adam", {"w": torch.zeros(3000)}, paceline.Adam(lr=1))
            assert (plain.push_pull({"w": gradient}).chunks_refused > 0) == (rank == 5)
            adam.push_pull({"w": gradient})
            adam.push_pull({"w": gradient.nan_to_num(30_000)})
            return plain.weights["w"].clone(), adam.weights["w"].clone()

    for weights in results(run, 8):
        torch.testing.assert_close(weights, (torch.full((3000,), -30_000.0), torch.full((3000,), -2.0)))


def test_a_lost_ranks_chunks_are_kept():
    def run(rank):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": np.full(9000, 100)}, paceline.Add())
            table.gradients["w"][:] = 1
            table.push_pull()
            worker.sync()
            if rank == 1:
                die()
            assert not table.push_pull().incomplete
            return table.weights["w"].min(), worker.workers

    assert results(run, 3) == [(105, 2), None, (105, 2)]


def test_another_shape_names_the_tensor_and_both_workers():
    for error in outcomes(lambda rank: bool(paceline.Worker().dense("t", {"w": np.zeros(3 + rank)})), 2):
        assert "tensor 'w' of table 't' has shape [3] and depth 0 on worker 0, but has shape [4]" in str(error)


def test_a_mistake_is_explained_and_spoils_nothing():
    def run(_):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": np.zeros(2), "b": np.zeros(1)})
            for complaint, mistake in {
                "no tensor 'x'": lambda: table.push_pull({"x": [1, 2]}),
                r"has shape \(2,\), not \(3,\)": lambda: table.push_pull({"w": [1, 2, 3]}),
                "lacks tensor 'b'": lambda: table.push({"w": [1, 2]}),
                "samples is -1": lambda: table.push(samples=-1),
                "already a table called 't'": lambda: worker.dense("t", {}),
                "holds NaN": lambda: worker.dense("u", {"w": [math.nan]}),
                "holds complex": lambda: worker.dense("u", {"w": [1j]}),
                "no mode 'fast'": lambda: worker.dense("u", {}, consistency="fast"),
                "the rule is 'sgd'": lambda: worker.dense("u", {}, "sgd"),
                "lr is -1": lambda: worker.dense("u", {}, paceline.Sgd(-1)),
                "array of floats": lambda: worker.all_reduce(np.arange(3)),
                "read-only": lambda: table.weights["w"].fill(1),
            }.items():
                with pytest.raises(ValueError, match=complaint):
                    mistake()
            table.push_pull({"w": [1, 2]})
            return table.weights["w"].tolist(), table.clock

    assert results(run, 1) == [([1, 2], 1)]


def test_many_jobs_in_a_row_leave_no_descriptor_or_thread():
    def run(_):
        counts = []
        for _ in range(20):
            with paceline.Worker() as worker:
                worker.dense("t", {"w": np.zeros(5000)}).push_pull()
            del worker
            gc.collect()
            counts.append([proc_entries(kind) for kind in ("fd", "task")])
        return counts

    for counts in results(run, 2):
        assert np.subtract(counts[-1], counts[2]).max() <= 2  # The group opens a file now and then; a leak is 17.
