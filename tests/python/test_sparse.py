"""Sparse tables."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import hear, outcomes, results, tell

import paceline
import paceline.torch


def test_rows_take_any_keys_and_arrays_and_bad_batches_change_nothing():
    with paceline.Worker() as worker:
        table = worker.sparse("t", 2, consistency="ssp", dtype=np.int32, initial=7)
        table.inc_rows([2**64 - 1, 3, 3], [[1, 2], [3, 4], [10, 10]])
        table.inc(5, 1, -8)
        table.inc_rows([], [])
        for keys, rows, cause in (
            ([3], [[1, 2, 3]], r"width of 2, so the rows need shape \(1, 2\), not \(1, 3\)"),
            ([3, 4], [[1, 2], [3]], "not all of one length"),
            ([3], [[0.5, 1]], "holds integers"),
            ([3], [[2**31, 1]], "holds integers"),
            ([1.5], [[1, 1]], "keys must be whole numbers"),
        ):
            with pytest.raises(paceline.InputError, match=cause):
                table.inc_rows(keys, rows)
        assert table.read_rows([]).shape == (0, 2)
        assert table.read_rows(torch.tensor([[-1], [5]])).tolist() == [[[8, 9]], [[7, -1]]]
        assert table.clock(4).rows_fetched == 2
        assert table.read_row(5).tolist() == [7, -1]
        result = table.clock()
        assert (result.rows_cached, result.messages, table.clocks, table.samples) == (1, 1, 2, 5)
        assert [part.tolist() for part in table.rows()] == [[3, 5, 2**64 - 1], [[20, 21], [7, -1], [8, 9]]]

        full = worker.sparse("full", 1, shard_bytes=100, initial=paceline.Uniform(2, 3))
        full.inc_rows(np.arange(5), np.ones((5, 1)))
        with pytest.raises(paceline.InputError, match=r"limit of 100 bytes .* 3 new rows were left out"):
            full.clock()
        assert np.floor(full.read_rows(np.arange(5))).flatten().tolist() == [3, 3, 2, 2, 2]


def test_tables_resume_on_another_number_of_workers_and_shards():
    def run(clocks, file):
        def steps(_):
            with paceline.Worker() as worker:
                table = worker.sparse("t", 3, paceline.Adam(0.1), initial=paceline.Normal(seed=4))
                dense = worker.dense("d", {"w": np.ones(2)}, paceline.Sgd(0.5, 0.5))
                resumed = worker.resume(file)
                for _ in range(clocks):
                    keys = np.arange(table.clocks, 50, 3)
                    table.inc_rows(keys, table.read_rows(keys))
                    table.clock()
                    dense.push_pull({"w": dense.weights["w"]})
                worker.save(file)
                return resumed, table.rows()[1].tolist(), dense.weights["w"].tolist()

        return steps

    whole = results(run(8, "whole"), 1)[0]
    assert not results(run(4, "halves"), 2)[1][0]
    assert results(run(4, "halves"), 4)[3] == (True, *whole[1:])
    Path("halves").write_bytes(Path("halves").read_bytes()[:-1])
    for error in outcomes(run(1, "halves"), 2):
        assert isinstance(error, paceline.InputError) and "is damaged" in str(error)


def test_a_newcomer_falls_in_with_a_loop_over_two_tables_and_is_saved_when_rank_0_has_left():
    def run(rank):
        with paceline.Worker(**({"coordinator": hear("address")} if rank == 2 else {})) as worker:
            tables = [worker.sparse(name, 1, dtype=np.int32) for name in ("users", "items")]
            if rank == 0:
                tell("address", worker.coordinator)
            while tables[0].read_row(2)[0] < 5:
                for table in tables:
                    table.inc(worker.rank, 0, 1)
                    table.clock()
            if rank != 0:
                worker.save("tables")
            return [table.rows()[1].tolist() for table in tables]

    users, items = results(run, 2, 1)[2]
    assert users == items and users[2] == [5] and Path("tables").exists()


def test_admission_expiry_and_increments_survive_a_save_to_one_folder():
    def declare(worker):
        return worker.sparse("t", 16, initial=1, admit_after=2, expire_after=4, cache_bytes=0)

    def push(table, keys):
        table.inc_rows(keys, np.ones((len(keys), 16)))
        table.clock()

    def sizes():
        return sorted(part.stat().st_size for part in Path("saved").glob("part.*"))

    with paceline.Worker() as worker:
        table = declare(worker)
        for cause, settings in (
            ("admit_after is 0", {"admit_after": 0}),
            ("expire_after is 0", {"expire_after": 0}),
            ("expire_after cannot be -1", {"expire_after": -1}),
        ):
            with pytest.raises(paceline.InputError, match=cause):
                worker.sparse("bad", 1, **settings)
        for _ in range(2):
            push(table, np.arange(5000))
        worker.save("saved", incremental=True)
        for keys in ([1, 2], [2], [], [-7]):
            push(table, keys)
            worker.save("saved", incremental=True)
        assert len(sizes()) == 5
        assert sizes()[-2] < sizes()[-1] / 100
    with paceline.Worker() as worker:
        table = declare(worker)
        assert worker.resume("saved")
        assert table.read_rows([0, 1, 2, -7])[:, 0].tolist() == [1, 3, 4, 1]
        push(table, [-7, 0])
        assert [part.tolist() for part in table.rows()] == [[2, 2**64 - 7], [[4] * 16, [2] * 16]]
    gone = max(Path("saved").glob("part.*"), key=lambda part: part.stat().st_size)
    gone.unlink()
    with paceline.Worker() as worker, pytest.raises(paceline.InputError, match=f"link 1 of the 5 .* {gone.name}"):
        declare(worker)
        worker.resume("saved")


def test_prefetched_rows_have_the_workers_own_push():
    with paceline.Worker() as worker:
        table = worker.sparse("t", 1, consistency="asp")
        table.prefetch(torch.tensor([[1, 2]]))
        table.inc(1, 0, 5)
        table.clock()
        table.prefetch([3], clock="current")
        assert table.read_rows([1, 2, 3, 4]).tolist() == [[5], [0], [0], [0]]
        result = table.clock()
        assert (result.rows_prefetched, result.rows_fetched) == (3, 1)
        with pytest.raises(paceline.InputError, match="'next' or 'current'"):
            table.prefetch([1], clock="later")
