import numpy as np
import pyarrow as pa
import pytest
import torch
from ranks import results
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline.torch import Sampler

BLOBS = np.repeat(np.arange(4), [120, 60, 40, 20])
LABELS = BLOBS // 2
FEATURES = (np.eye(4)[BLOBS].repeat(3, axis=1) + np.random.default_rng(0).normal(0, 0.05, (240, 12))).astype("f4")


def parts(*arrays, workers=4, **settings):
    return [list(Sampler(*arrays, num_replicas=workers, rank=rank, **settings)) for rank in range(workers)]


@pytest.mark.parametrize("sharding", ["contiguous", "modulo", "random", "stratified", "hashed", "distribution-aware"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_parts_have_the_length_of_pytorchs_and_cover_the_data(sharding, drop_last):
    dealt = parts(LABELS, FEATURES, workers=7, sharding=sharding, drop_last=drop_last)
    assert {len(part) for part in dealt} == {len(DistributedSampler(LABELS, 7, 0, drop_last=drop_last))}
    assert len(set(np.ravel(dealt))) == (238 if drop_last else 240)


def test_each_part_has_its_share_of_the_classes_or_of_the_hidden_clusters():
    assert all(list(np.bincount(LABELS[part])) == [45, 15] for part in parts(LABELS))
    for dealt in (parts(LABELS, FEATURES, sharding="distribution-aware"), parts(None, FEATURES, clusters=4)):
        assert all(list(np.bincount(BLOBS[part])) == [30, 15, 10, 5] for part in dealt)


def test_all_kinds_of_array_give_one_split():
    texts = np.array(["cat", "dog"])[LABELS]
    for labels in (list(LABELS), torch.tensor(LABELS), texts, pa.chunked_array([texts[:9], texts[9:]])):
        assert parts(labels) == parts(LABELS)
    table = pa.table({str(at): column for at, column in enumerate(FEATURES.T)})
    lists = pa.FixedSizeListArray.from_arrays(FEATURES.ravel(), 12)
    for features in (torch.tensor(FEATURES, requires_grad=True), np.asfortranarray(FEATURES, ">f8"), table, lists):
        assert parts(None, features) == parts(None, FEATURES)


def test_an_epoch_has_its_own_order_and_repeats_itself():
    sampler = Sampler(LABELS, num_replicas=2, rank=1)
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    assert sorted(sampler) == sorted(first)


def test_representative_batches_hold_every_subclass_in_proportion():
    for batch in DataLoader(BLOBS, 12, sampler=Sampler(LABELS, FEATURES, batches="representative")):
        assert batch.bincount().tolist() == [6, 3, 2, 1]


def test_loss_aware_batches_favour_high_losses_and_stay_unbiased():
    sampler = Sampler(LABELS, batches="loss-aware")
    loader = DataLoader(1 + 8.0 * LABELS, 16, sampler=sampler, num_workers=1)
    means = [(losses.mean(), sampler.weigh(losses)) for _ in range(6) for losses in loader]
    assert np.mean(means[15:], axis=0) == pytest.approx([5, 3], abs=0.05)


def test_rank_and_size_come_from_the_group_the_launcher_or_the_job(monkeypatch):
    def as_rank(_):
        network = torch.nn.Linear(2, 2)
        job = paceline.torch.prepare(network, torch.optim.SGD(network.parameters(), 0.1))[0].job
        found = [list(Sampler(LABELS)), list(Sampler(LABELS, job=job))]
        job.close()
        return found

    assert results(as_rank, 2) == [[part, part] for part in parts(LABELS, workers=2)]
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert list(Sampler(LABELS)) == parts(LABELS)[2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "needs labels or features"),
        ({"labels": [1.0, np.nan]}, "label of sample 1 is missing"),
        ({"labels": pa.array(["a", None])}, "label of sample 1 is missing"),
        ({"labels": np.eye(3)}, "a sample has one"),
        ({"labels": torch.utils.data.TensorDataset(torch.ones(3))}, "not a data set"),
        ({"features": [[1.0], [np.inf]]}, "features of sample 1"),
        ({"features": pa.array([[1.0], [1.0, 2.0]])}, "differ in length"),
        ({"labels": LABELS, "features": FEATURES[1:]}, "240 labels, but features has 239"),
        ({"labels": LABELS, "sharding": "hashed"}, "hashed needs features"),
        ({"labels": LABELS, "batches": "sorted"}, "batches must be one of"),
        ({"labels": [0, 1], "num_replicas": 3, "rank": 0}, "too few for 3 workers"),
        ({"labels": LABELS, "num_replicas": 2, "rank": 2}, "rank is 2"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    with pytest.raises(paceline.InputError, match=words):
        Sampler(**arguments)
