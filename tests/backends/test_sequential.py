"""The dense backend matches autograd, and accepts only the modules that it implements exactly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    assert_matches,
    fit_networks,
    get_backend,
    run_plain_loop,
)
from support import (
    make_cell,
)
from torch import nn

from initlab.backends.batches import Batch
from initlab.backends.dense.backend import DenseBackend
from initlab.backends.dense.conversion import convert_sequential
from initlab.backends.dense.layers import DenseStack
from initlab.backends.dense.patches import flatten_kernels
from initlab.backends.loop import LoopBackend
from initlab.graph.activations import ACTIVATIONS

SHORT_FLOAT64 = (
    *("dataset=mnist1d", "dataset.train_rows=[0,300]", "dataset.test_rows=[4000,4200]"),
    *("trainer.precision=64", "trainer.max_steps=12", "optimizer.lr=0.05"),
)


@st.composite
def generate_networks(draw):
    """Two networks of one architecture, whose kernel, stride and padding differ by axis."""
    axes, small = draw(st.integers(1, 2)), st.integers(1, 3)
    shape = [draw(small), *(draw(st.integers(3, 9)) for _ in range(axes))]
    channels, sides, parts = shape[0], np.array(shape[1:]), []
    for _ in range(draw(small)):
        padding, stride = ([draw(st.integers(low, 3)) for _ in sides] for low in (0, 1))
        kernel = [draw(st.integers(1, int(min(side, 5)))) for side in sides]
        width, module_class = draw(small), nn.Conv1d if axes == 1 else nn.Conv2d
        parts.append((module_class, channels, width, kernel, stride, padding))
        parts.append((ACTIVATIONS[draw(st.sampled_from(sorted(ACTIVATIONS)))].module_class,))
        channels, sides = width, (sides + 2 * np.array(padding) - kernel) // stride + 1
    parts.append((nn.Flatten,))
    if draw(st.booleans()):
        parts.append((nn.Linear, channels * int(sides.prod()), 2))
    torch.manual_seed(draw(st.integers(0, 99)))
    models = [
        nn.Sequential(*(module_class(*arguments) for module_class, *arguments in parts)).double()
        for _ in range(2)
    ]
    return models, torch.randn(draw(st.integers(1, 5)), *shape).double()


@given(generate_networks())
def test_outputs_and_gradients_match_autograd(example):
    models, x = example
    layer_specs = convert_sequential(models[0], x)
    stacked = [torch.stack(p).detach() for p in zip(*(m.parameters() for m in models), strict=True)]
    stack = DenseStack(stacked[::2], stacked[1::2], layer_specs, False, False)
    for inputs in (x.cos(), x):  # The first pass leaves stale values in the buffers.
        outputs = stack.forward(Batch(inputs, torch.zeros(1, len(x))), True).clone()
        gradient = torch.randn_like(outputs)
        stack.backward(gradient.clone())
    for index, model in enumerate(models):
        (expected := model(x)).backward(gradient[index].T)
        torch.testing.assert_close(outputs[index].T, expected)
        for stacked_parameter, parameter in zip(stack.parameters, model.parameters(), strict=True):
            expected_gradient = (
                flatten_kernels(parameter.grad[None]) if parameter.ndim > 2 else parameter.grad
            )
            torch.testing.assert_close(
                stacked_parameter.grad[index].flatten(), expected_gradient.flatten()
            )


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * x.relu()


def build_hooked_layers():
    module = nn.ReLU()
    module.register_forward_hook(lambda module, given, output: 2 * output)
    return [module]


def build_masked_layers():
    module = nn.Conv1d(4, 4, 1)
    module.weight.register_hook(torch.zeros_like)
    return [module]


@pytest.mark.parametrize(
    ("build_middle_layers", "is_dense"),
    [
        (lambda: [nn.ReLU(inplace=True)], True),
        (lambda: [nn.Sequential(shared := nn.Tanh(), nn.Conv1d(4, 4, 3, padding=1)), shared], True),
        (lambda: [nn.Flatten(), nn.Linear(16, 16), nn.GELU(), nn.Unflatten(1, (4, 4))], True),
        (lambda: [nn.Flatten(), nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 1, 3, 1, 1)], True),
        (lambda: [nn.Conv1d(4, 4, 3, padding=1) for _ in range(3)], True),  # one window, shared
        (lambda: [nn.LeakyReLU(0.2)], False),
        (lambda: [nn.GELU("tanh")], False),
        (lambda: [nn.ReLU6()], False),
        (lambda: [nn.ReLU(), nn.Tanh()], False),
        (lambda: [Doubled()], False),
        (build_hooked_layers, False),
        (build_masked_layers, False),
        (lambda: [nn.Linear(4, 4)], False),
        (lambda: [nn.Conv1d(4, 4, 1, bias=False)], False),
        (lambda: [nn.Conv1d(4, 4, 1).requires_grad_(False)], False),
        (lambda: [nn.Conv1d(4, 4, 1)] * 2, False),
        (lambda: [nn.Conv1d(4, 4, 1, groups=2)], False),
        (lambda: [nn.Conv1d(4, 4, 3, padding=2, dilation=2)], False),
        (lambda: [nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular")], False),
        (lambda: [nn.Conv1d(4, 4, 3, padding="same")], False),
    ],
)
def test_sequential_matches_plain_loop_on_either_backend(build_middle_layers, is_dense):
    def build_model():  # Its config name, paper, must not select the paper's bias rule.
        return nn.Sequential(
            nn.Conv1d(1, 4, 10, 10), *build_middle_layers(), nn.Flatten(), nn.Linear(16, 10)
        )

    cell = make_cell(*SHORT_FLOAT64, model__target=build_model, model__name="paper")
    backends = [get_backend(cell, torch.device(name)) for name in ("cpu", "cuda")]
    assert [isinstance(backend, DenseBackend) for backend in backends] == [is_dense, False]
    learning_rates = [0.05, 0.1]
    for network, result in enumerate(fit_networks(cell, learning_rates)):
        assert_matches(result, run_plain_loop(cell, network, learning_rates[network]), 1e-7)


def test_layer_statistics_match_module_hooks():
    cell = make_cell(*SHORT_FLOAT64, "model=cnn")
    assert cell.traits.supports_dense_backend
    dense_results = fit_networks(cell, [0.05] * 2)
    cell = replace(cell, traits=replace(cell.traits, supports_dense_backend=False))
    for actual, expected in zip(dense_results, fit_networks(cell, [0.05] * 2), strict=True):
        for name in ("spread", "gradient", "dead"):
            np.testing.assert_allclose(
                actual.layer_statistics[name], expected.layer_statistics[name], rtol=1e-9
            )


def test_diverging_network_does_not_affect_next_network():
    cell = make_cell(*SHORT_FLOAT64, "model=cnn", "trainer.select=last", "loss=mse")
    diverged_result, result = fit_networks(cell, [1e30, 0.001])
    assert not np.isfinite(diverged_result.test_scores["amse"])
    assert_matches(result, run_plain_loop(cell, 1, 0.001), 1e-7)


def test_large_convolutions_use_loop_backend():
    cell = make_cell("dataset=mnist", "model=cnn", "model.hidden=[32,4]")
    assert cell.traits.supports_vmap and isinstance(get_backend(cell), LoopBackend)
