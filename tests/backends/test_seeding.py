import numpy as np
import pytest
import torch
from scipy import stats
from support import (
    SMALL_MNIST,
    make_cell,
    read_csv,
    read_study,
    train_cells,
)
from torch import nn

from initlab.analysis.statistics import apply_holm_correction, compute_mann_whitney_p
from initlab.backends.model_factory import ModelFactory
from initlab.config.identity import compute_base_seed

FORMULA = ("init=formula", "formula.name=mine", "formula.scale='10*n/n**1.85'")


def train_scores(*overrides):
    return train_cells(make_cell(*overrides))[0].scores["amse"]


def initialize_network(*overrides, network=0):
    cell = make_cell(*SMALL_MNIST, *overrides)
    factory = ModelFactory(cell, cell.splits[0])
    seed = compute_base_seed(cell.settings) + network
    return factory.create_initialized_model(seed, seed, cell.config.init.gain), factory.sample_batch


def get_initial_weights(*overrides, network=0):
    layers = initialize_network(*overrides, network=network)[0].modules()
    return [layer.weight.detach() for layer in layers if isinstance(layer, nn.Linear)]


def test_network_is_equal_alone_and_in_population_of_2000():
    tiny = ("dataset.train_rows=[0,300]", "dataset.test_rows=[300,400]", "model.hidden=[8]")
    alone = make_cell(*tiny)
    population_scores = train_scores(*tiny, "networks=2000")
    assert train_cells(alone, indices=[3])[0].scores["amse"] == pytest.approx(
        [population_scores[3]], rel=1e-5
    )
    assert len(set(population_scores)) > 1990


@pytest.mark.parametrize("max_elements", [100_000, 10**9])
def test_cells_in_one_population_equal_cells_trained_separately(max_elements, monkeypatch):
    """Covers populations of one or two networks, and one large population as on a GPU."""
    cells = [
        make_cell(*SMALL_MNIST, "networks=7", f"init={name}") for name in ("he", "lsuv", "nox")
    ]
    separate_records = [train_cells(cell)[0] for cell in cells]
    monkeypatch.setattr("initlab.backends.builtin.MAX_CPU_MLP_ELEMENTS", max_elements)
    monkeypatch.setattr(
        "initlab.core.resources.get_worker_count", lambda: 1 if max_elements > 10**6 else 3
    )
    monkeypatch.setattr("initlab.backends.batches.MAX_CACHED_BYTES", 0)
    for alone, together in zip(separate_records, train_cells(*cells), strict=True):
        assert together.network_indices.tolist() == list(range(7))
        assert together.scores["amse"] == pytest.approx(alone.scores["amse"], rel=1e-3)


@pytest.mark.parametrize("change", ["init=self_root", "activation=tanh", "seed=1", "init.gain=2"])
def test_cells_are_independent_samples(change):
    for i, j in ((0, 0), (0, 1), (1, 0)):
        a, b = get_initial_weights(network=i)[0], get_initial_weights(change, network=j)[0]
        assert abs(stats.pearsonr(a.flatten(), b.flatten()).statistic) < 0.03


def test_each_dataset_has_separate_seed():
    settings = make_cell().settings
    assert compute_base_seed(settings) != compute_base_seed(settings | {"dataset": "fashion_mnist"})


@pytest.mark.parametrize(
    "change", ["optimizer.lr=0.01", "trainer.precision=64", "loss=cross_entropy"]
)
def test_other_settings_do_not_change_initial_weights(change):
    assert torch.equal(get_initial_weights()[0], get_initial_weights(change)[0])


def test_gain_scales_any_initializer():
    weight = get_initial_weights("init=orthogonal", "init.gain=3")[0]
    torch.testing.assert_close(weight @ weight.T, 9 * torch.eye(40), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["paper", "cnn", "residual"])
def test_lsuv_gives_every_layer_unit_std(model):
    network, sample = initialize_network("init=lsuv", "activation=tanh", f"model={model}")
    stds = []
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(lambda _, __, z: stds.append(z.std().item()))
    network(sample)
    assert len(stds) >= 3 and stds == pytest.approx([1] * len(stds), rel=1e-4)


def test_kumar_uses_each_layer_activation():
    shape = "model.output=linear", "activation.layers=[swish,sigmoid]", "model.hidden=[400,400]"
    variances = [float(w.var() * w.shape[-1]) for w in get_initial_weights("init=kumar", *shape)]
    assert variances == pytest.approx([4, 12.8, 1], rel=0.05)


def test_plutonian_formula_matches_builtin_in_distribution():
    actual, expected = (
        train_scores(*init, "activation=swish", "networks=60")
        for init in (FORMULA, ["init=plutonian"])
    )
    assert not set(actual) & set(expected)
    assert compute_mann_whitney_p(actual, expected) > 0.01


@pytest.mark.reference
def test_grid_reproduces_published_results(train, reference):
    """At 200 networks a cell. docs/paper.md says what happens at 20, and why."""
    train("experiment=paper", "networks=200", "study=grid")
    rows = read_csv(reference / "reference/published_amse.csv")
    p = []
    for name, cell in read_study("grid").items():
        expected = [
            r["amse"] for r in rows if f"{r['dataset']} {r['activation']} {r['init']}" == name
        ]
        assert len(expected) == 20
        p.append(compute_mann_whitney_p(cell.scores["amse"], np.array(expected, float)))
    assert len(p) == 15 and apply_holm_correction(p).min() > 0.01
