"""What an embedding needs to train for long: admission, expiry, incremental checkpoints and prefetching."""

import shutil
from pathlib import Path

import pytest
import torch
from ranks import results
from torch import nn

import paceline
import paceline.torch

SAMPLES = Path(__file__).parents[1] / "samples"


class Clicks(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.users = paceline.torch.Embedding(None, 4, rule=paceline.Adam(0.1), **settings)
        self.tags = paceline.torch.EmbeddingBag(None, 4, rule=paceline.AdaGrad(0.1), **settings)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.users(ids[:, 0]) * self.tags(ids[:, 1:]))


def prepared(consistency="bsp", **settings):
    model = Clicks(**settings)
    return paceline.torch.prepare(model, torch.optim.Adam(model.parameters(), 0.01), consistency)


def batch(rank, step):
    """The ids drift, so that old ones expire."""
    return torch.randint(40, (16, 3), generator=torch.Generator().manual_seed(100 * step + rank)) + 4 * step


def train(model, optimizer, rank, steps, prefetches=False):
    for step in steps:
        if prefetches:
            model.module.users.prefetch(batch(rank, step + 1)[:, 0])
            model.module.tags.prefetch(batch(rank, step + 1)[:, 1:])
        optimizer.zero_grad()
        model(batch(rank, step)).square().mean().backward()
        optimizer.step()


def assert_same(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def test_a_job_resumed_from_a_chain_ends_with_the_bits_of_one_that_went_on():
    def run(resumes):
        def rank_of(rank):
            model, optimizer = prepared(admit_after=2, expire_after=5)
            assert model.job.resume("saved") == resumes
            for step in range(model.job.steps, 12):
                train(model, optimizer, rank, [step])
                if step >= 9:
                    model.job.save("saved", incremental=True)
            train(model, optimizer, rank, range(12, 15))
            model.job.sync()
            return dict(model.state_dict())

        return results(rank_of, 2)[0]

    whole = run(resumes=False)
    assert len({part.name.split(".")[1] for part in Path("saved").glob("part.*")}) == 3
    assert_same(run(resumes=True), whole)
    recent = torch.cat([batch(rank, step)[:, 0] for rank in range(2) for step in range(10, 15)])
    assert 10 < len(whole["users.ids"]) < len(recent.unique())
    assert torch.isin(whole["users.ids"], recent).all()


def test_the_stored_chain_resumes_to_the_bits_of_a_new_run_and_a_missing_link_is_named():
    def run(rank):
        model, optimizer = prepared(admit_after=2, expire_after=5)
        if not model.job.resume("saved"):
            train(model, optimizer, 0, range(8))
        train(model, optimizer, 0, range(8, 10))
        return dict(model.state_dict())

    (afresh,) = results(run, 1)
    shutil.copytree(SAMPLES / "torch-chain-v5", "saved")
    torch.testing.assert_close(results(run, 1)[0], afresh)
    gone = next(Path("saved").glob("part.*"))
    gone.unlink()
    with pytest.raises(paceline.InputError, match=rf"link \d of the 2 .* {gone.name}"):
        results(run, 1)


@pytest.mark.parametrize(("consistency", "workers"), [("bsp", 2), ("ssp", 1)])
def test_prefetching_changes_no_bit_and_leaves_no_row_to_fetch(consistency, workers):
    def run(prefetches):
        def rank_of(rank):
            model, optimizer = prepared(consistency)
            train(model, optimizer, rank, range(8), prefetches)
            with torch.no_grad():
                model(batch(rank, 8))
            fetched = model.module.users._table.rows.clock(0).rows_fetched
            model.job.sync()
            return dict(model.state_dict()), fetched

        return results(rank_of, workers)[0]

    (with_it, fetched), (without, fetched_without) = run(True), run(False)
    assert_same(with_it, without)
    assert fetched == 0 < fetched_without


def test_ages_and_counts_outlast_a_load_and_a_second_prepare():
    def run(is_interrupted):
        model, optimizer = prepared(admit_after=2, expire_after=4)
        for step in range(12):
            train(model, optimizer, 0, [step])
            if is_interrupted and step % 2 == 0:
                state = {name: each.clone() for name, each in model.state_dict().items()}
                state["users.rows"] += 1
                model.load_state_dict(state)
                model.job.sync()
            elif is_interrupted:
                model.job.close()
                model, optimizer = paceline.torch.prepare(model.module, optimizer)
        return model.state_dict()["users.ids"].tolist()

    assert results(lambda _: run(True), 1) == results(lambda _: run(False), 1)


def test_a_frozen_embedding_whose_rows_would_expire_is_refused():
    def run(rank):
        model = Clicks(expire_after=100)
        model.tags.requires_grad_(False)
        train(*paceline.torch.prepare(model, torch.optim.Adam(model.parameters())), 0, [0])

    with pytest.raises(paceline.InputError, match="'tags' is frozen, so all of its rows would expire"):
        results(run, 1)
