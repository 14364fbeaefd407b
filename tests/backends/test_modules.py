from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import (
    assert_matches,
    fit_networks,
    run_plain_loop,
)
from support import (
    SMALL_MNIST,
    make_cell,
    make_config,
    read_study,
    train_cells,
)
from torch import nn

from initlab.runner.planning import plan_cells

SHORT_FLOAT64 = ("trainer.precision=64", "trainer.max_steps=12", "optimizer.lr=0.05")
SMALL_MNIST1D = ("dataset=mnist1d", "dataset.train_rows=[0,300]", "dataset.test_rows=[4000,4100]")


def make_token_data():
    x = np.random.default_rng(0).integers(0, 12, (200, 6))
    return {"dataset__in_memory": [x, (x[:, 0] > 5) * 1]}


class MixedLayers(nn.Module):
    """An embedding, a recurrent layer, attention, norms, dropout, a lazy layer, tied and frozen
    weights, and a branch on the data."""

    def __init__(self, outputs):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(12, 8), nn.GRU(8, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)
        self.first, self.tied, self.frozen = (nn.Linear(8, 8) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.end = nn.Sequential(nn.LayerNorm(8), nn.Dropout(0.2), nn.Flatten(), nn.LazyLinear(5))
        self.head = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, outputs))

    def forward(self, x):
        h = self.gru(self.embedding(x))[0]
        h = self.tied(self.first(h + self.attention(h, h, h)[0]).tanh())
        return self.head(self.end(self.frozen(h) if x.sum() % 2 else h))


class Tied(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embedding, self.back = nn.Embedding(12, 8), nn.Linear(8, 12)
        self.back.weight = self.embedding.weight
        self.frozen, self.head = nn.Linear(12, 12).requires_grad_(False), nn.Linear(12, outputs)

    def forward(self, x):
        return self.head(self.frozen(self.back(self.embedding(x).mean(1))))


class HiddenState(nn.Linear):
    """`signs` is neither a parameter nor a buffer, so vmap would share the first network's."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.signs = torch.randn(inputs).sign()

    def forward(self, x):
        return super().forward(x.flatten(1).mul_(self.signs))


@pytest.mark.parametrize(
    ("overrides", "supports_vmap"),
    [
        ("model=cnn", True),
        ("model=cnn model.norm=batch optimizer=adamw optimizer.weight_decay=0.1", True),
        ("model=cnn model.norm=layer model.dropout=0.2", True),
        ("model=residual model.hidden=[8,8,6] init=fixup optimizer=momentum", True),
        ("model=residual model.norm=layer activation=gelu init=default", True),
        ("model=standard model.norm=batch loss=mse", True),
        ("model=standard model.dropout=0.3 optimizer.schedule=cosine", True),
        (f"model=cnn model.hidden=[4,4] dataset=mnist {' '.join(SMALL_MNIST)}", True),
    ],
)
def test_builtin_models_match_plain_loop(overrides, supports_vmap):
    cell = make_cell(*SMALL_MNIST1D, *SHORT_FLOAT64, *overrides.split())
    assert cell.traits.supports_vmap == supports_vmap
    learning_rates = [0.01, 0.02, 0.01]
    for network, result in enumerate(fit_networks(cell, learning_rates)):
        assert_matches(result, run_plain_loop(cell, network, learning_rates[network]), 1e-7)


@pytest.mark.parametrize(
    ("model", "supports_vmap"), [(MixedLayers, False), (Tied, True), (HiddenState, False)]
)
def test_unusual_modules_match_plain_loop(model, supports_vmap):
    cell = make_cell("dataset=arrays", *SHORT_FLOAT64, model__target=model, **make_token_data())
    assert cell.traits.supports_vmap == supports_vmap and cell.traits.uses_raw_inputs == (
        model is not HiddenState
    )
    for network, result in enumerate(fit_networks(cell, [0.05] * 2)):
        assert_matches(result, run_plain_loop(cell, network, 0.05), 1e-7)


class PoolingCnn(nn.Module):
    def __init__(self, outputs, variant):
        super().__init__()
        self.variant = variant
        self.features = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, outputs))

    def forward(self, x):
        h = nn.functional.dropout(
            self.features(x), 0.5, self.training and self.variant == "dropout"
        )
        return self.head(h.view(len(h), -1) if self.variant == "view" else h.flatten(1))


@pytest.mark.parametrize("variant", ["flatten", "view", "dropout"])
def test_channels_last_is_used_only_if_it_changes_no_result(variant):
    x = np.random.default_rng(0).normal(size=(200, 2, 6, 6))
    cell = make_cell(
        "dataset=arrays",
        *SHORT_FLOAT64,
        model__target=partial(PoolingCnn, variant=variant),
        dataset__in_memory=[x, (x[:, 0, 0, 0] > 0) * 1],
    )
    assert cell.traits.supports_channels_last == (variant == "flatten")
    for network, result in enumerate(fit_networks(cell, [0.05] * 2)):
        assert_matches(result, run_plain_loop(cell, network, 0.05), 1e-7)


class DropoutVariant(nn.Module):
    def __init__(self, inputs, outputs, variant):
        super().__init__()
        self.variant = variant
        self.first, self.head = nn.Linear(inputs, 12), nn.Linear(12, outputs)
        self.dropout = nn.Dropout(0.3, inplace=variant == "in_place")

    def forward(self, x):
        h = self.first(x.flatten(1))
        match self.variant:
            case "shared_module":
                h = self.dropout(self.first(self.dropout(x.flatten(1))))
            case "functional":
                h = nn.functional.dropout(self.dropout(h), 0.1, self.training)
            case "transposed":
                h = self.dropout(h.T).T
            case "in_place":
                self.dropout(h)
        return self.head(h.tanh())


@pytest.mark.parametrize("variant", ["shared_module", "functional", "transposed", "in_place"])
def test_dropout_is_stacked_only_if_each_network_keeps_its_masks(variant):
    model = partial(DropoutVariant, variant=variant)
    cell = make_cell(*SMALL_MNIST1D, *SHORT_FLOAT64, model__target=model)
    assert cell.traits.supports_vmap == (variant == "shared_module")
    for network, result in enumerate(fit_networks(cell, [0.05] * 3)):
        assert_matches(result, run_plain_loop(cell, network, 0.05), 1e-7)


def test_tuned_trials_with_dropout_equal_those_trained_one_at_a_time():
    cell = make_cell(*SMALL_MNIST1D, *SHORT_FLOAT64[:2], "model.dropout=0.3", "networks=3")
    unstacked_cell = replace(cell, traits=replace(cell.traits, supports_vmap=False))
    (actual,), (expected,) = train_cells(cell), train_cells(unstacked_cell)
    assert actual.scores["test_loss"] == pytest.approx(expected.scores["test_loss"], rel=1e-7)
    for name, values in expected.layer_statistics.items():
        np.testing.assert_allclose(actual.layer_statistics[name], values, rtol=1e-4)


def test_dropout_is_reproducible_alone_and_with_other_networks():
    def train_scores(networks):
        cell = make_cell(*SMALL_MNIST1D, *SHORT_FLOAT64, "model=standard", "model.dropout=0.5")
        return train_cells(cell, indices=networks)[0].scores["amse"].tolist()

    assert train_scores([2]) == train_scores(range(4))[2:3]


def test_note_names_unchanged_trainable_parameters():
    cell = make_cell(
        "dataset=arrays", *SHORT_FLOAT64, model__target=MixedLayers, **make_token_data()
    )
    _, other_names = cell.notes[0].split("% of the trainable parameters; not ")
    assert other_names.startswith("embedding.weight, ")
    assert not any(name in other_names for name in ("first", "gru", "frozen", "tied.weight"))


def test_module_layer_statistics_match_dense_backend():
    def build_equivalent_mlp(inputs, outputs):
        layers = nn.Linear(inputs, 30), nn.ReLU(inplace=True), nn.Linear(30, outputs)
        return nn.Sequential(nn.Flatten(), *layers)

    cells = (
        make_cell(*SMALL_MNIST1D, *SHORT_FLOAT64, "model.hidden=[30]"),
        make_cell(*SMALL_MNIST1D, *SHORT_FLOAT64, model__target=build_equivalent_mlp),
    )
    cells[1].settings["activation"] = "relu"  # This gives both cells the same seeds.
    (dense,), (module,) = (fit_networks(cell, [0.05]) for cell in cells)
    for name in ("spread", "gradient"):
        np.testing.assert_allclose(
            module.layer_statistics[name], dense.layer_statistics[name], rtol=1e-9
        )
    np.testing.assert_allclose(
        module.layer_statistics["dead"][:, 0], dense.layer_statistics["dead"][:, 0]
    )
    assert [layer.name for layer in train_cells(cells[1])[0].layers] == ["1", "3"]


def test_model_identity_changes_with_behavior():
    def get_key(act=torch.relu, drop=0.1, frozen=False, stop=lambda h: h):
        class Net(nn.Module):
            def __init__(self, inputs, outputs):
                super().__init__()
                self.a, self.b = nn.Linear(inputs, 8), nn.Linear(8, outputs)
                self.drop = nn.Dropout(drop)
                self.a.requires_grad_(not frozen)
                nn.init.zeros_(self.b.weight)

            def forward(self, x):
                return self.b(self.drop(stop(act(self.a(x.flatten(1))))))

        return make_cell(*SMALL_MNIST1D, model__target=Net).key

    changes = {"act": torch.tanh}, {"drop": 0.2}, {"frozen": True}, {"stop": torch.detach}
    assert len({get_key(), *(get_key(**change) for change in changes)}) == 5
    assert get_key() == get_key()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("torch.nn.Linear\nin_features: 39\nout_features: 10", ["[8, 1, 40]", "39x10"]),
        ("torch.nn.Linear\nin_features: 40\nout_features: 3", ["[8, 10]", "[8, 1, 3]"]),
        ("torch.nn.Linear", ["cannot be built", "in_features"]),
        ("builtins.dict", ["not an nn.Module"]),
    ],
)
def test_incompatible_model_fails_before_training(train, target, message):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/own.yaml").write_text(f"_target_: {target}\n")
    err = train(*SMALL_MNIST1D, "model=own", "-cd", "mine", fails=True).err
    assert all(words in err for words in message) and not Path("results").exists()


def test_yaml_model_receives_shapes_and_arguments(train):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/wide.yaml").write_text("_target_: yaml_nets.wide\nhidden: 7\n")
    Path("mine/yaml_nets.py").write_text(
        "from torch import nn\ndef wide(input_shape, outputs, hidden):\n"
        "    layers = nn.Conv1d(input_shape[0], hidden, input_shape[1]), nn.Flatten()\n"
        "    return nn.Sequential(*layers, nn.Linear(hidden, outputs))"
    )
    overrides = (*SMALL_MNIST1D, *SHORT_FLOAT64, "model=wide", "networks=2", "-cd", "mine")
    assert "no parameter called activation" in train(*overrides, "activation=tanh", fails=True).err
    train("-m", *overrides, "model.hidden=7,9", "study=s")
    widths = sorted(cell.training.layers[1].fan_in for cell in read_study("s").values())
    assert widths == [7, 9] and "skipping 2" in train(*overrides, "study=s").out


PUBLISHED = (
    *("dataset=mnist1d", "protocol=paper", "loss=cross_entropy", "init=default", "networks=4"),
    *("optimizer=adam", "optimizer.lr=0.01", "trainer.max_epochs=50"),
)


@pytest.mark.parametrize(
    ("model", "accuracy"),
    [("model.hidden=[]", 0.32), ("model.hidden=[100,100]", 0.68), ("model=cnn", 0.94)],
)
def test_mnist1d_accuracies_match_greydanus_and_kobak(model, accuracy):
    (record,) = train_cells(make_cell(*PUBLISHED, model))
    assert np.median(record.scores["accuracy"]) == pytest.approx(accuracy, abs=0.04)


def test_he_and_fixup_train_deep_networks_where_baselines_fail(train):
    for preset in ("deep_relu", "deep_residual"):
        train(f"experiment={preset}", "networks=4", f"study={preset}")
    deep, residual = (
        {c.settings["init"]: c for c in read_study(s).values()}
        for s in ("deep_relu", "deep_residual")
    )
    assert (
        deep["he"].compute_median("accuracy") > 0.25
        and deep["nox"].compute_median("accuracy") < 0.13
    )
    assert residual["fixup"].compute_median("accuracy") > 0.25 and residual["he"].diverged.all()


def swap_activation(model, to=nn.Tanh):
    model[2] = to()


def freeze_layer(model):
    model[1].requires_grad_(False)


def normalize_weight(model):
    nn.utils.parametrizations.weight_norm(model[1])


def scale_outputs(model):
    model[1].register_forward_hook(lambda module, inputs, output: output / 2)


def build_network(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))


@pytest.mark.parametrize("change", [swap_activation, freeze_layer, normalize_weight, scale_outputs])
def test_structural_change_by_initializer_is_trained(change):
    def initialize_model(model):
        nn.init.normal_(model[3].weight)
        change(model)

    he, cell = (
        make_cell(
            *SMALL_MNIST1D,
            *SHORT_FLOAT64,
            "networks=2",
            *overrides,
            model__target=build_network,
            **objects,
        )
        for overrides, objects in (
            ([], {}),
            (["init=orthogonal"], {"init__target": initialize_model}),
        )
    )
    expected = [run_plain_loop(cell, network, 0.05)["amse"] for network in range(2)]
    np.testing.assert_allclose(train_cells(he, cell)[1].scores["amse"], expected, rtol=1e-7)

    config = make_config(
        *SMALL_MNIST1D, *SHORT_FLOAT64, "init=orthogonal", init__target=initialize_model
    )
    assert (
        "more than its parameters' values"
        in plan_cells([config], {}).failed_cells[0].failure.message
    )


def test_structural_change_is_part_of_initializer_identity():
    def get_key(to):
        def initialize_model(model):
            nn.init.normal_(model[3].weight)
            swap_activation(model, to)

        return make_cell(
            *SMALL_MNIST1D,
            "init=orthogonal",
            model__target=build_network,
            init__target=initialize_model,
        ).key

    assert get_key(nn.Tanh) == get_key(nn.Tanh) != get_key(nn.Sigmoid)
