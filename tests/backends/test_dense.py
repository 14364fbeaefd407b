import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    CPU,
    PaperLayer,
    assert_matches,
    fit_networks,
    make_fit_specs,
    run_plain_loop,
)
from support import (
    RINGS,
    SMALL_MNIST,
    make_cell,
)
from torch import nn

from initlab.backends.batches import SplitDataModule
from initlab.backends.dense.backend import build_dense_stack
from initlab.backends.dense.conversion import LayerSpec
from initlab.backends.dense.layers import DenseStack
from initlab.backends.dense.matmul import multiply_matrices
from initlab.backends.model_factory import ModelFactory
from initlab.backends.population import Population
from initlab.backends.scoring import ScoreAccumulator
from initlab.backends.sparse import SparseInputs, tile_weight, untile_weight
from initlab.backends.streams import Stream
from initlab.backends.training import train_populations
from initlab.config.files import list_options
from initlab.core.dataset import Inputs, LoadedDataset, Split
from initlab.core.losses import LOSSES
from initlab.core.specs import FitSpec, TrialSpec
from initlab.core.tasks import CLASSIFICATION
from initlab.data.encoding import encode_split
from initlab.graph.activations import ACTIVATIONS, compute_tanh

MODULES = {
    "relu": nn.ReLU,
    "swish": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "linear": nn.Identity,
}


@pytest.fixture(params=["sparse", "dense"])
def first_layer(request, monkeypatch):
    """Run a test with both the sparse and the dense first layer."""
    monkeypatch.setattr(
        "initlab.backends.batches.MAX_SPARSE_DENSITY", 2 * (request.param == "sparse")
    )
    monkeypatch.setattr("initlab.backends.batches.MIN_SPARSE_INPUTS", 0)


def test_config_options_match_registries():
    assert list_options("activation") == sorted(ACTIVATIONS) and list_options("loss") == sorted(
        LOSSES
    )


def build_authors_population(cell, data, weights, biases):
    weights = [torch.tensor(np.array(weight))[None] for weight in weights]
    biases = [torch.tensor([[float(bias)]], dtype=torch.float64) for bias in biases]
    layer_specs = [LayerSpec(activation) for activation in cell.config.layer_activations]
    stack = DenseStack(weights, biases, layer_specs, True, data.is_sparse)
    trial = TrialSpec(cell, 0, data.splits[0], model_seed=0, initializer_seed=0, search_seed=0)
    return Population(stack, data, CLASSIFICATION, [FitSpec(trial, 0.045, None)], Stream())


def score_population(population):
    for run in population.data.test_dataloader():
        population.test_group(run)
    return float(population.test_scores.compute_by_name()["amse"])


@pytest.mark.reference
@pytest.mark.parametrize(
    ("activation", "tolerance"), [("relu", 1e-8), ("swish", 1e-14), ("tanh", 1e-14)]
)
def test_five_updates_match_authors_program(reference, first_layer, activation, tolerance):
    """The author's ReLU derivative passes through float32, hence its wider tolerance."""
    steps = json.loads((reference / "reference/five_steps.json").read_text())
    case = steps["cases"][activation]
    x, y = (np.array(steps[f"train_{k}"] + steps[f"test_{k}"]) for k in ("x", "labels"))
    sizes = "dataset.batch_size=10", "trainer.max_steps=5"
    cell = make_cell("trainer.precision=64", f"activation={activation}", *sizes)
    dataset = LoadedDataset(CLASSIFICATION, lambda _: Inputs(x), y, list("abc"))
    split = Split(0, "reference", np.arange(50), np.arange(0), np.arange(50, 60))
    cell = replace(cell, dataset=dataset, splits=(split,))
    data = SplitDataModule(cell, [split], CPU)
    population = build_authors_population(
        cell, data, case["before"]["weights"], case["before"]["bias"]
    )
    population.run_steps(next(data.train_dataloader()).batches)
    after, layers = case["after"], population.stack.layers
    for layer, weight, bias in zip(layers, after["weights"], after["bias"], strict=True):
        actual = untile_weight(layer.weight) if layer.weight.ndim == 4 else layer.weight
        np.testing.assert_allclose(actual[0], weight, rtol=0, atol=tolerance)
        assert float(layer.bias) == pytest.approx(bias, abs=tolerance)
    assert score_population(population) == pytest.approx(case["test_amse"], abs=tolerance)


@pytest.mark.reference
def test_authors_trained_network_scores_published_amse(reference, first_layer):
    saved = np.load(reference / "reference/trained_mnist_tanh.npz")
    cell = make_cell("trainer.precision=64", "activation=tanh")
    weights = [saved[f"weight_{i}"] for i in range(3)]
    population = build_authors_population(
        cell, SplitDataModule(cell, cell.splits, CPU), weights, saved["bias"]
    )
    assert score_population(population) == pytest.approx(float(saved["test_amse"]), abs=1e-12)


def create_reference_builder(config):
    """Return a function that puts a model's parameters into independently written layers."""

    def rebuild_model(model):
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        pairs = zip(linears, (MODULES[name]() for name in config.layer_activations), strict=True)
        layer = PaperLayer if config.model.name == "paper" else nn.Sequential
        return nn.Sequential(nn.Flatten(), *(layer(*pair) for pair in pairs))

    return rebuild_model


FAIR = "protocol=fair optimizer.lr=0.3 trainer.max_steps=33"


@pytest.mark.parametrize(
    "overrides",
    [
        "model=paper activation=swish",
        "model=paper activation=relu optimizer=momentum",
        "model=standard activation=relu model.output=linear init=default",
        "model=standard activation=tanh optimizer=momentum optimizer.weight_decay=0.01",
        "model=standard activation=gelu optimizer=adam trainer.max_epochs=2",
        "model=standard model.hidden=[9,8,7] activation.layers=[leaky_relu,linear,sigmoid]",
        "model=standard model.hidden=[] model.output=sigmoid dataset.batch_size=64",
        FAIR,
        f"{FAIR} optimizer=adamw optimizer.lr=0.03 optimizer.weight_decay=0.5",
        f"{FAIR} optimizer=momentum optimizer.schedule=cosine trainer.select=last",
    ],
)
@pytest.mark.parametrize(
    "factors", [[1] * 6, [1, 0.5, 0.5, 1, 0.25, 1]], ids=["one rate", "several"]
)
def test_population_matches_autograd(first_layer, overrides, factors):
    cell = make_cell(*SMALL_MNIST, "trainer.precision=64", *overrides.split())
    learning_rates = [cell.config.optimizer.lr * factor for factor in factors]
    results = fit_networks(cell, learning_rates)
    for network in (0, 4):
        expected = run_plain_loop(
            cell,
            network,
            learning_rates[network],
            rebuild_model=create_reference_builder(cell.config),
        )
        assert_matches(results[network], expected)


def test_best_validation_checkpoint_is_scored():
    cell = make_cell(
        *RINGS, "trainer.precision=64", "optimizer=adam", "optimizer.lr=0.05", "dataset.folds=3"
    )
    results = fit_networks(cell, [0.05] * 4)
    # They overfit at different steps.
    assert len({result.selected_step for result in results} - {500}) > 1
    for network in range(4):
        assert_matches(results[network], run_plain_loop(cell, network, 0.05), 1e-6)


def train_modified_population(cell, modify_networks):
    factory = ModelFactory(cell, cell.splits[0])
    fit_specs = make_fit_specs(cell, [0.01] * 6)
    splits = dict.fromkeys(fit_spec.trial.split for fit_spec in fit_specs)
    data = SplitDataModule(cell, list(splits), CPU)
    networks = [
        [
            p.detach().clone()
            for p in factory.create_initialized_model(seed, seed, None).parameters()
        ]
        for seed in range(6)
    ]
    modify_networks(networks)
    tensors = list(map(torch.stack, zip(*networks, strict=True)))
    stack = build_dense_stack(cell, tensors[::2], tensors[1::2], data)
    population = Population(stack, data, CLASSIFICATION, fit_specs, Stream())
    return networks, list(train_populations([population]).values())


def test_layer_statistics_match_definitions(first_layer):
    cell = make_cell(
        *SMALL_MNIST, "model.output=linear", "trainer.precision=64", "model.hidden=[10]"
    )

    def deactivate_four_units(networks):
        networks[1][0].abs_()[:4].neg_()

    networks, results = train_modified_population(cell, deactivate_four_units)
    w, data = networks[1][0].double().requires_grad_(), encode_split(cell.dataset, cell.splits[0])
    hidden = torch.relu(torch.tensor(data.inputs.numbers[:100]).flatten(1).double() / 255 @ w.T)
    error = hidden @ networks[1][2].double().T - torch.eye(10)[data.targets[:100].tolist()]
    error.square().sum(1).mean().backward()
    before = {
        name: results[1].layer_statistics[name][0, 0] for name in ("spread", "gradient", "dead")
    }
    spread = hidden.std(correction=0).item()
    assert before == pytest.approx(
        {"spread": spread, "gradient": w.grad.norm().item(), "dead": 0.4}
    )
    assert results[1].layer_statistics["gradient"][1, 0] != before["gradient"]


@pytest.mark.parametrize("extra", ["optimizer=sgd", "optimizer=momentum", "optimizer=adam", FAIR])
def test_nan_in_one_network_does_not_affect_others(first_layer, extra):
    cell = make_cell(*SMALL_MNIST, *extra.split())
    a = train_modified_population(cell, lambda networks: None)[1]
    b = train_modified_population(cell, lambda networks: networks[2][0].fill_(torch.nan))[1]
    assert np.isnan(b[2].test_scores["amse"]) and b[2].test_scores["accuracy"] == 0
    for index in (0, 1, 3, 4, 5):
        np.testing.assert_equal(vars(a[index]), vars(b[index]))


@given(*[st.integers(1, maximum) for maximum in (7, 70, 30, 9)], st.floats(0, 1))
def test_sparse_products_equal_dense_products(networks, units, features, rows, density):
    torch.manual_seed(0)
    x = (torch.randn(rows, features) * (torch.rand(rows, features) < density)).T
    weight, delta = torch.randn(networks, units, features), torch.randn(networks, units, rows)
    torch.testing.assert_close(SparseInputs(x).multiply_weight(tile_weight(weight)), weight @ x)
    torch.testing.assert_close(
        untile_weight(SparseInputs(x).compute_weight_gradient(delta)), delta @ x.T
    )


@pytest.mark.filterwarnings("error")
@given(*[st.integers(1, 50)] * 4, st.booleans(), st.sampled_from([1, 1e30]))
def test_numpy_kernels_match_torch_and_overflow_silently(networks, m, k, n, shared, scale):
    torch.manual_seed(0)
    a, b = torch.rand(networks, k, m).mT * scale, torch.rand(networks, k, n) * scale
    b = b[0] if shared else b
    torch.testing.assert_close(multiply_matrices(a, b), a @ b)
    torch.testing.assert_close(compute_tanh(a - 0.5), torch.tanh(a - 0.5))


def test_scores_accumulate_in_float64_over_unequal_batches():
    scores = ScoreAccumulator(CLASSIFICATION.metrics, 3, LOSSES["mse"])
    targets = torch.tensor([[1.0, 0, 0], [0, 1, 1]])
    tied = torch.zeros(2, 3)
    outputs = torch.stack([torch.tensor([[1.0, 1, 0], [0, 0, 0.5]]), targets * 2.0**100, tied])
    for rows in (slice(0, 1), slice(1, 3)):
        scores.update(outputs[..., rows], targets[:, rows])
    amse = [0.75, 2.0**200, 1]
    assert scores.compute().tolist() == [amse, [2 / 3, 1, 1 / 3], amse]
