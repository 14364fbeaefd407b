"""The built-in loop trains a user's model as a plain loop does, on the data as it is given."""

import example_models as models
import numpy as np
import pytest
import torch
from oracle import assert_matches, fit_networks, run_plain_loop
from support import make_cell, read_study
from torch import nn

import initlab

X = np.random.default_rng(0).normal(size=(1_200, 8))
Y = (X[:, :4] ** 2).sum(1) > 3.4
SETTINGS = {"networks": 8, "optimizer": "adam", "optimizer.lr": 0.01, "trainer.max_steps": 300}
SETTINGS |= {"trainer.select": "last"}
SHORT = {"networks": 1, "optimizer.lr": 0.1, "trainer.max_steps": 2}


@pytest.mark.parametrize(
    ("model", "learns"), [(models.ActNormMlp, True), (models.build_gradient_hook_mlp, False)]
)
def test_stateful_model_trains_as_in_a_plain_loop(model, learns):
    result = initlab.compare("default", (X, Y), model=model, settings=SETTINGS)
    loss = result.summary["median"][0]
    assert loss < 0.17 if learns else loss > 0.6  # A constant prediction has 0.69.
    overrides = "dataset=arrays", "init=default", "trainer.max_steps=10", "trainer.precision=64"
    cell = make_cell(*overrides, model__target=model, dataset__in_memory=[X, Y])
    assert_matches(fit_networks(cell, [0.1] * 2)[1], run_plain_loop(cell, 1, 0.1), 1e-6)


def build_mlp(activation_class):
    return nn.Sequential(nn.Linear(8, 32), activation_class(), nn.LayerNorm(32), nn.Linear(32, 2))


@pytest.mark.parametrize(
    "versions",
    [
        [lambda: models.LayerDrop(0.5), lambda: models.LayerDrop(0.6)],
        [lambda: build_mlp(nn.ReLU), lambda: build_mlp(nn.ReLU6)],
        [
            lambda: build_mlp(nn.ReLU)[:2] + build_mlp(nn.ReLU)[3:],
            lambda: build_mlp(nn.ReLU6)[:2] + build_mlp(nn.ReLU)[3:],
        ],
    ],
)
def test_edit_that_acts_only_later_is_trained_again(versions):
    for model, cell_count in zip([*versions, versions[0]], (1, 2, 2), strict=True):
        initlab.compare("default", (X, Y), model=model, settings=SHORT | {"study": "s"})
        assert len(read_study("s")) == cell_count


def test_probabilities_are_rejected_under_cross_entropy():
    with pytest.raises(initlab.InputError, match="Return logits"):
        initlab.compare("default", (X, Y), model=models.build_softmax_mlp, settings=SHORT)


@pytest.mark.parametrize(
    "model", [None, lambda: nn.Sequential(nn.Linear(8, 6), nn.Unflatten(1, (2, 3)))]
)
def test_several_targets_are_used_as_given(model):
    y = 100 + X[:, :6].reshape(-1, 2, 3)
    settings = SHORT | {"optimizer.lr": 1e-12}
    data = X[:1000], y[:1000], X[1000:], y[1000:]
    result = initlab.compare(lambda weight: weight.zero_(), data, model=model, settings=settings)
    assert result.networks.test_loss[0] == pytest.approx(
        (y[1000:] ** 2).sum((1, 2)).mean(), rel=1e-5
    )
    settings |= {"dataset.standardize": True, "optimizer.lr": 0.02, "trainer.max_steps": 300}
    assert initlab.compare("he", data, model=model, settings=settings).networks.test_loss[0] < 0.6


def test_dataset_with_random_transform_is_rejected():
    class NoisyDataset(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn(8), y

    with pytest.raises(initlab.InputError, match=r"random transform.*LightningModule.*train_fn"):
        initlab.compare("he", NoisyDataset(torch.tensor(X), torch.tensor(Y)))
