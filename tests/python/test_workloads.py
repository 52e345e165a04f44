"""The sparse workloads find what was planted, or what scikit-learn does."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy
from safetensors.numpy import load_file
from sklearn import datasets, linear_model
from test_data_files import SOURCE, paceline

sys.path.append(str(SOURCE / "bench"))
from planted import plant_ratings, plant_topics

MODES = ("bsp", "ssp", "asp")


def train(job, *settings, out="run"):
    """Returns the summary and the model."""
    settings = ("cluster.workers=3", "cluster.shards=2", *settings)
    paceline("train", SOURCE / f"conf/{job}.toml", *(f"--set={setting}" for setting in settings), f"--out={out}")
    return json.loads(Path(out, "summary.json").read_text()), load_file(f"{out}/model.safetensors")


def lines_of(name):
    return Path("run", name).read_text().splitlines()


@pytest.mark.parametrize("mode", MODES)
def test_factorisation_recovers_a_planted_matrix_to_its_noise_level(mode):
    noise = 0.1
    truth = plant_ratings(Path("ratings.csv"), 300, 200, 4, 40_000, noise)
    summary, model = train("mf-planted", "data.path=ratings.csv", f"consistency.mode={mode}")
    assert lines_of("users.txt") == [str(user) for user in range(300)]
    guess = (
        model["mean"]
        + model["user_bias"][:, None]
        + model["item_bias"]
        + model["user_factors"] @ model["item_factors"].T
    )
    error, test_error = np.sqrt(np.mean((guess - truth) ** 2)), summary["test_loss"] ** 0.5
    print(f"{mode}: {error:.4f} from the planted matrix, and {test_error:.4f} from held-out ratings")
    assert error < noise / 2
    assert noise * 0.95 < test_error < noise * 1.1


def test_a_matrix_from_scipy_gives_the_bits_of_its_table():
    plant_ratings(Path("ratings.csv"), 30, 20, 2, 500, 0.1)
    table = pd.read_csv("ratings.csv")
    scipy.io.mmwrite("ratings.mtx", scipy.sparse.coo_array((table["rating"], (table["user"], table["item"]))))
    table.sample(frac=1, random_state=0)[["rating", "item", "user"]].to_csv("shuffled.csv", sep=";", decimal=",")
    first, *rest = (
        train("mf-planted", f"data.path={name}", "consistency.mode=bsp", "train.epochs=2", out=f"run of {name}")[1]
        for name in ("ratings.csv", "ratings.mtx", "shuffled.csv")
    )
    for model in rest:
        np.testing.assert_equal(model, first)


@pytest.mark.parametrize("mode", MODES)
def test_lda_recovers_planted_topics(mode):
    truth = plant_topics(Path("texts.txt"), 1500, 300, 6, 60)
    settings = ("model.topics=6", "model.beta=0.05", "data.min_count=1", "train.batch=32", f"consistency.mode={mode}")
    # In any mode, about one chain in five sticks with two topics merged. A user keeps the lowest objective too.
    chains = [
        train("lda-fortunes", "data.path=texts.txt", *settings, f"train.seed={seed}", out=f"run{seed or ''}")
        for seed in range(5)
    ]
    _, model = min(chains, key=lambda chain: chain[0]["objective"])
    found = np.zeros_like(truth)
    found[:, [int(word[1:]) for word in lines_of("words.txt")]] = model["topic_word"]
    distances = np.abs(truth[:, None] - found / found.sum(1, keepdims=True)).sum(2) / 2
    worst = distances[scipy.optimize.linear_sum_assignment(distances)].max()
    print(f"{mode}: the worst topic is {worst:.3f} from the planted one, in total variation")
    assert worst < 0.05
    assert {line.split()[3] for line in lines_of("topics.txt")} <= {f"w{n}" for n in np.argsort(-truth)[:, :3].flat}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("data", ["sparse", "diabetes"])
def test_lasso_reaches_scikit_learns_objective(mode, data):
    if data == "sparse":
        path, penalty, epochs = SOURCE / "conf/data/regression.svm.gz", 0.01, 60
        x, y = datasets.load_svmlight_file(str(path))
        x = x.toarray()
    else:  # Its features are alike, and far from 0.
        path, penalty, epochs = "diabetes.csv", 5, 600
        x, y = datasets.load_diabetes(return_X_y=True, as_frame=True, scaled=False)
        x.assign(target=y).to_csv(path)
    settings = (f"model.penalty={penalty}", f"train.epochs={epochs}", f"consistency.mode={mode}")
    summary, model = train("lasso-planted", f"data.path={path}", *settings)

    def objective(weights, bias):
        return np.mean((y - x @ weights - bias) ** 2) / 2 + penalty * np.abs(weights).sum()

    peer = linear_model.Lasso(penalty, tol=1e-10, max_iter=100_000).fit(x, y)
    ours = objective(model["weight"][0].astype(float), model["bias"][0])
    print(f"{data}, {mode}: {ours / objective(peer.coef_, peer.intercept_):.7f} times scikit-learn's objective")
    assert ours == pytest.approx(objective(peer.coef_, peer.intercept_), rel=1e-3)
    assert summary["objective"] == pytest.approx(ours, rel=1e-5)
