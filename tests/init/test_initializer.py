"""Users' initialisers, and the built-in ones on any module."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from subprocesses import start_script, wait_for_exit
from support import (
    CASES,
    make_cell,
    read_csv,
    read_study,
)
from torch import nn

import initlab
from initlab.backends.model_factory import ModelFactory
from initlab.backends.seeding import RandomStream, seed_generators
from initlab.config.fingerprints import are_fingerprints_close, compute_code_hash
from initlab.config.identity import compute_base_seed

TINY_MNIST = ("dataset.train_rows=[0,200]", "dataset.test_rows=[200,300]", "networks=3")
USER_CODE_OVERRIDES = (*TINY_MNIST, "study=s", "--config-dir", CASES / "user_code/conf")


@pytest.fixture
def train_user_code(train, monkeypatch):
    monkeypatch.syspath_prepend(CASES / "user_code")
    return lambda *overrides, **options: train("-m", *overrides, *USER_CODE_OVERRIDES, **options)


def test_edit_changes_identity_only_if_weights_change(analyze):
    shutil.copytree(CASES / "user_code", ".", dirs_exist_ok=True)

    def run_training():
        return wait_for_exit(
            start_script("init=with_import", *TINY_MNIST, "study=s", "-cd", "conf")
        ).out

    run_training()
    with Path("conf/user_initializers.py").open("a") as file:
        file.write("# a comment\n")
    assert "skipping 3" in run_training()
    Path("helper.py").write_text("VARIANCE = 8\n")
    assert "skip" not in run_training()
    cells = read_study("s").values()
    stds = sorted(cell.training.layers[0].histogram.std for cell in cells)
    assert stds == pytest.approx([(2 / 784) ** 0.5, (8 / 784) ** 0.5], rel=0.02)
    assert len({compute_base_seed(cell.settings) for cell in cells}) == 2
    analyze("report=false")
    assert len(read_csv("results/s/report/comparisons.csv")) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("for_modules", "name the parameter `module`"),
        ("rebinds", "in place"),
        ("unseedable", "global generators"),
    ],
)
def test_unset_or_irreproducible_weights_fail_their_cell(train_user_code, name, message):
    assert message in train_user_code(f"init=he,{name}", fails=True).err
    assert list(read_study("s")) == ["mnist relu he"]


def test_deterministic_initializer_counts_as_one_network(train_user_code, analyze):
    assert "it is one network" in train_user_code("init=he,seeded", "networks=20").out.replace(
        "\n    ", " "
    )
    assert len(read_study("s")["mnist relu seeded"]) == 1
    assert "it is one network" in " ".join(analyze("report=false").out.split())
    assert read_csv("results/s/report/comparisons.csv")[0]["verdict"] == "undecided"


def test_gain_parameter_is_passed_and_not_applied_again(train_user_code):
    train_user_code("init=with_gain")
    (cell,) = read_study("s").values()
    assert cell.training.layers[0].histogram.std == pytest.approx((4 / 784) ** 0.5, rel=0.02)


def test_equal_arguments_are_one_arm_and_tensor_method_trains(train_user_code):
    train_user_code("init=with_variance,method", "init.variance=2,2.0")
    assert sorted(read_study("s")) == ["mnist relu method", "mnist relu with_variance"]
    assert read_study("s")["mnist relu method"].training.layers[0].histogram.std == pytest.approx(
        0.1, 0.02
    )


def test_user_code_cannot_use_builtin_name(train_user_code):
    assert "has the name of a built-in" in train_user_code("init=xavier", fails=True).err
    train_user_code("init=he", "init._target_=user_initializers.with_import")
    assert list(read_study("s")) == ["mnist relu with_import"]


def test_function_is_one_arm_across_activations(train_user_code, analyze):
    train_user_code("init=with_import,he", "activation=relu,tanh", "model.hidden=[5],[6]")
    analyze("report=false")
    rows = read_csv("results/s/report/summary.csv")
    assert len(rows) == 8 and {row["init"] for row in rows} == {"he", "with_import"}


def test_rounding_does_not_change_code_hash():
    fingerprint = make_cell(*TINY_MNIST, init__target=lambda t: t.normal_()).fingerprints[
        "init.code"
    ]
    rounded, edited = ([value * (1 + error) for value in fingerprint] for error in (1e-7, 1e-3))
    code_hash = compute_code_hash(fingerprint, {})
    known = {code_hash: fingerprint}
    assert code_hash == compute_code_hash(rounded, known) != compute_code_hash(edited, known)
    assert not are_fingerprints_close(fingerprint, fingerprint[:-2])


def build_mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))


def rebind_data(tensor):
    tensor.data = tensor.new_full(tensor.shape, 0.5)


@pytest.mark.parametrize(
    "initializer", [lambda t: t.fill_(0.5), rebind_data, lambda t: np.full(t.shape, 0.5)]
)
def test_function_can_fill_rebind_or_return(initializer):
    model = initlab.initialize(build_mlp(), initializer)
    assert all((layer.weight == 0.5).all() and not layer.bias.any() for layer in model[::2])


def test_function_is_reproducible_with_any_global_generator():
    def sample_from_all_generators(tensor):
        return (np.random.randn(*tensor.shape) + torch.randn_like(tensor).numpy()) * random.random()

    assert (
        make_cell(*TINY_MNIST, init__target=sample_from_all_generators).key
        == make_cell(*TINY_MNIST, init__target=sample_from_all_generators).key
    )


def test_function_receives_layer_context():
    contexts = []

    def initializer(weight, bias, layer, depth, activation):
        contexts.append((layer, depth, activation))
        weight.fill_(layer)
        return bias.fill_(0.1)

    model = initlab.initialize(build_mlp(), initializer, gain=2)
    assert contexts == [(1, 3, "tanh"), (2, 3, "relu"), (3, 3, "linear")]
    assert (model[4].weight == 6).all() and (model[4].bias == 0.1).all()
    initlab.initialize(model, initlab.Formula("normal", "depth - layer"))
    assert model[2].weight.any() and not model[4].weight.any()


def test_function_can_take_module_or_model():
    def initialize_module(module):
        if isinstance(module, nn.Linear):
            module.bias.fill_(3)

    def initialize_model(model, batch):
        model[0].bias.copy_(-model[0].weight @ batch.mean(0))

    batch = torch.rand(9, 4)
    model = initlab.initialize(
        initlab.initialize(build_mlp(), initialize_module), initialize_model, batch=batch
    )
    assert (model[2].bias == 3).all() and model[0](batch).mean(0).abs().max() < 1e-6
    with pytest.raises(initlab.InputError, match="needs batch"):
        initlab.initialize(model, initialize_model)
    with pytest.raises(AssertionError, match="set no parameter"):
        make_cell(*TINY_MNIST, init__target=lambda model: None)


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: nn.Conv2d(24, 96, 3, groups=4),
        lambda: nn.ConvTranspose2d(24, 96, 3),
        lambda: nn.ConvTranspose1d(96, 48, 5, groups=2),
    ],
)
def test_fans_match_measured_connectivity(build_layer):
    """Counted by feeding ones through a layer of ones, forwards and backwards."""
    ones = initlab.initialize(build_layer(), lambda t: t.fill_(1))
    x = torch.ones(1, ones.in_channels, *[11] * len(ones.kernel_size), requires_grad=True)
    z = ones(x)
    z.sum().backward()
    torch.manual_seed(0)
    for scale, fan in (("n", z.max()), ("m", x.grad.max())):
        layer = initlab.initialize(build_layer(), initlab.Formula("normal", scale))
        assert layer.weight.std().item() == pytest.approx(fan.item(), rel=0.03)
    layer = initlab.initialize(build_layer(), nn.init.kaiming_normal_)
    assert layer.weight.var().item() == pytest.approx(2 / z.max().item(), rel=0.06)


def test_fixup_finds_residual_branches_in_execution_order():
    class Block(nn.Module):
        def __init__(self, project):
            super().__init__()
            self.c, self.a, self.b = (nn.Linear(200, 200) for _ in range(3))  # out of order
            self.skip = nn.Linear(200, 200) if project else nn.Identity()

        def forward(self, x):
            h = self.c(self.b(self.a(x).relu()).relu())
            h += self.skip(x)
            return h

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(200, 200), *(Block(index == 0) for index in range(16)), nn.Linear(200, 3)
    )
    initlab.initialize(model, "fixup")
    stds = [
        layer.weight.std().item() for layer in (model[0], model[1].skip, model[5].a, model[5].b)
    ]
    assert stds == pytest.approx([0.1, 0.1, 0.05, 0.05], rel=0.02)  # 16 ** (-1 / 4) is a half
    assert not model[5].c.weight.any() and not model[-1].weight.any()


@pytest.mark.parametrize("name", ["he", "lsuv", "fixup", "kumar", "trunc_normal", "default"])
def test_initialize_equals_the_initializer_of_a_comparison(name):
    cell = make_cell("dataset=mnist1d", "model=residual", "activation=tanh", f"init={name}")
    factory = ModelFactory(cell, cell.splits[0])
    expected, actual = factory.create_initialized_model(7, 7, 1.5), factory.create_default_model(7)
    seed_generators(7, RandomStream.INITIALIZATION)
    initlab.initialize(actual, name, batch=factory.sample_batch, gain=1.5)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert actual.training
