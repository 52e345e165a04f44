"""Sparse tables, and embeddings beside a dense model."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import assert_close
from ranks import die, hear, outcomes, results, tell
from torch import nn

import paceline
import paceline.torch

SAMPLE = Path(__file__).parents[1] / "samples/torch-v2.ckpt"
IDS = 40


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


class Recommender(nn.Module):
    def __init__(self, rule=None):
        """With no rule, it is PyTorch's own."""
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(7, 1)
        kinds = paceline.torch if rule else nn
        own = {"rule": rule} if rule else {}
        self.user = kinds.Embedding(IDS, 3, padding_idx=2, **own)
        self.history = kinds.EmbeddingBag(IDS, 4, mode="sum", **own)

    def forward(self, users, items, offsets, weights):
        return self.head(torch.cat([self.user(users), self.history(items, offsets, weights)], 1))


def loss_on(model, rank, step):
    draws = torch.Generator().manual_seed(100 * step + rank)
    users, items = (torch.randint(IDS, (count,), generator=draws) for count in (8, 20))
    offsets, weights = torch.tensor([0, 0, 3, 5, 9, 10, 14, 18]), torch.rand(20, generator=draws)
    return (model(users, items, offsets, weights).flatten() - (users % 3)).square().mean()


def prepared(rule, consistency="bsp", **options):
    model = Recommender(rule)
    return paceline.torch.prepare(model, torch.optim.SGD(model.parameters(), 0.05), consistency, **options)


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_on(model, rank, step).backward()
        optimizer.step()


@torch.no_grad()
def everything(model):
    ids = torch.arange(IDS)
    return {
        **model.head.state_dict(prefix="head."),
        "user.weight": model.user(ids),
        "history.weight": model.history(ids[:, None]),
    }


@pytest.mark.parametrize(
    ("rule", "peer"), [(paceline.Sgd(0.3), torch.optim.SGD), (paceline.AdaGrad(0.3), torch.optim.Adagrad)]
)
def test_under_bsp_embeddings_train_as_pytorchs_own_do(rule, peer):
    def run(rank):
        model, optimizer = prepared(rule)
        start = copy.deepcopy(everything(model))
        train(model, optimizer, rank, range(30))
        return start, everything(model)

    (start, end), (_, other_end) = results(run, 2)
    reference = Recommender()
    reference.load_state_dict(start)
    optimizers = (
        torch.optim.SGD(reference.head.parameters(), 0.05),
        peer([reference.user.weight, reference.history.weight], 0.3),
    )
    for step in range(30):
        reference.zero_grad()
        ((loss_on(reference, 0, step) + loss_on(reference, 1, step)) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
    for ours in (end, other_end):
        assert_close(ours, reference.state_dict())


def test_embeddings_are_saved_and_resumed_with_their_rules_state():
    def run(steps, file):
        def work(_):
            model, optimizer = prepared(paceline.Adam(0.1))
            model.job.resume(file)
            train(model, optimizer, 0, range(model.job.steps, steps))
            model.job.save(file)
            return everything(model), len(model.user.rows()[0])

        return work

    whole, count = results(run(12, "whole"), 1)[0]
    assert 20 < count < IDS
    results(run(6, "halves"), 2)
    shutil.copy(SAMPLE, "stored")  # What that wrote.
    for file in ("halves", "stored"):
        assert_close(results(run(12, file), 3)[2][0], whole)


@pytest.mark.parametrize("consistency", ["bsp", "ssp", "asp"])
def test_with_rows_on_rank_0_the_job_outlives_a_worker_and_takes_a_newcomer(consistency):
    def run(rank):
        options = {"coordinator": hear("address")} if rank == 3 else {"shards": 1}
        model, optimizer = prepared(paceline.AdaGrad(0.3), consistency, **options)
        step = 0
        while step < 150 or not Path("joined").exists():
            if (rank, step) == (1, 5):
                tell("address", model.job.coordinator)
                die()
            train(model, optimizer, rank, [step := step + 1])
            if rank == 3:
                tell("joined")
        model.job.sync()
        with torch.no_grad():
            return everything(model), float(sum(loss_on(model, 9, step) for step in range(20)) / 20)

    first, dead, *rest = results(run, 3, 1)
    assert dead is None and first[1] < 0.05
    for other, _ in rest:
        assert_close(other, first[0])


def test_a_lost_shard_is_named_and_not_replaced():
    def run(rank):
        model, optimizer = prepared(paceline.Sgd(0.1))
        train(model, optimizer, rank, range(3))
        die() if rank == 1 else train(model, optimizer, rank, range(3))

    for error in outcomes(run, 3)[::2]:
        assert isinstance(error, paceline.Error) and "lost shard 1" in str(error) and "resume from" in str(error)


def test_embeddings_start_unalike_and_a_full_one_lets_the_step_end():
    rule = paceline.Sgd(0.1)
    pair = paceline.torch.Embedding(None, 2, rule=rule, shard_bytes=60), paceline.torch.Embedding(None, 2, rule=rule)
    layers = nn.ModuleList([*pair, nn.Linear(1, 1)])
    model, optimizer = paceline.torch.prepare(layers, torch.optim.SGD(layers.parameters(), 0.1))
    first, second = (embedding(torch.tensor([-5, 2**40])) for embedding in pair)
    assert (first != second).all()
    (first + second).sum().backward()
    with pytest.raises(paceline.InputError, match="1 new rows were left out"):
        optimizer.step()
    torch.testing.assert_close(pair[1](torch.tensor([-5, 2**40])), second - 0.1)
    model.job.close()


def test_what_embeddings_cannot_do_is_refused():
    rule = paceline.Sgd(0.1)
    with pytest.raises(paceline.InputError, match="only from prepare"):
        loss_on(Recommender(rule), 0, 0)
    with pytest.raises(paceline.InputError, match="'history' lies on the shards, which needs bsp, ssp or asp"):
        prepared(rule, "switch")
    with pytest.raises(paceline.InputError, match="loss scaler"):
        prepared(rule, state={"scaler": torch.amp.GradScaler("cpu")})
    model, _ = prepared(rule)
    with pytest.raises(paceline.InputError, match="from 0 to 40, but there are 40"):
        model.user(torch.tensor([0, IDS]))
    assert model.user.bfloat16()(torch.tensor([[1]])).dtype == torch.bfloat16
    model.job.close()
