"""Graph replay against a plain loop: through a fake graph, and on a GPU if there is one."""

import random
from functools import partial

import pytest
import torch
from fake_graph import FakeGpuContext
from oracle import assert_matches, fit_networks, run_plain_loop
from support import RINGS, make_cell
from torch import nn
from torch.nn import functional

from initlab.backends.context import DeviceContext
from initlab.backends.device import select_device
from initlab.backends.population import Population
from initlab.backends.selection import select_backend

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LEARNING_RATES = [0.01, 0.03, 0.02]
# The 128 training rows give batches of 50, 50 and 28, or with shuffling of 43, 43 and 42.
TRAINING = (*RINGS, "dataset.batch_size=50", "trainer.max_steps=20", "trainer.precision=64")


class Variant(nn.Module):
    """A small model with one behaviour that matters to graph capture."""

    def __init__(self, inputs, outputs, kind):
        super().__init__()
        self.kind, self.call_count = kind, 0
        self.first, self.head = nn.Linear(inputs, 16), nn.Linear(16, outputs)
        self.register_buffer("running_mean", torch.zeros(16))
        if kind == "conv_batch_norm":
            self.inner = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        elif kind == "lstm":
            self.inner = nn.LSTM(4, 4, batch_first=True)
        elif kind == "attention":
            self.inner = nn.TransformerEncoderLayer(8, 2, 8, 0.1, batch_first=True)

    def forward(self, x):
        h = self.first(x).relu()
        match self.kind:
            case "dropout":
                h = functional.dropout(h, 0.3, self.training)
            case "conv_batch_norm":
                h = self.inner(h.view(-1, 1, 4, 4)).mean(1).flatten(1)
            case "lstm":
                h = self.inner(h.view(-1, 4, 4))[0].flatten(1)
            case "attention":
                h = self.inner(h.view(-1, 2, 8)).flatten(1)
            case "branch_on_data":
                h = h / 2 if h.mean() > 0.1 else h
            case "boolean_mask":
                h = h - h[h > 0].mean()
            case "python_counter":
                self.call_count += self.training
                h = h * min(1, self.call_count / 20)
            case "late_counter":  # The first steps give no sign of it.
                self.call_count += self.training
                h = h * (1 + (self.call_count > 15))
            case "host_random":
                h = h * (1 + torch.rand(()).item())
            case "python_random":
                h = h * (1 + (self.training and random.random() < 0.1))
            case "rebound_buffer":
                if self.training:
                    self.running_mean = 0.9 * self.running_mean + 0.1 * h.detach().mean(0)
                h = h - self.running_mean
        return self.head(h)


@pytest.fixture(params=["fake", pytest.param("gpu", marks=[pytest.mark.gpu, needs_gpu])])
def context(request, monkeypatch):
    if request.param == "gpu":
        return DeviceContext(select_device("gpu").device)
    # The fake graph records only ATen operations, and cannot replay oneDNN's LSTM.
    monkeypatch.setattr("initlab.backends.dense.layers.multiply_matrices", torch.matmul)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    return FakeGpuContext()


def train_and_compare(cell, context, monkeypatch):
    """Return the number of steps that ran in Python."""
    calls, run_step = [], Population.run_step
    monkeypatch.setattr(Population, "run_step", lambda *a: calls.append(run_step(*a)))
    results = fit_networks(cell, LEARNING_RATES, context)
    for index, lr in enumerate(LEARNING_RATES):
        assert_matches(results[index], run_plain_loop(cell, index, lr, device=context.device), 1e-6)
    return len(calls)


def make_variant_cell(kind, *overrides):
    return make_cell(*TRAINING, *overrides, model__target=partial(Variant, kind=kind))


@pytest.mark.parametrize(
    "training",
    [
        "optimizer=momentum dataset.shuffle=false",
        "optimizer=adam optimizer.schedule=cosine",
    ],
)
@pytest.mark.parametrize(
    ("model", "backend_name", "graph_count"),
    [
        ("model=standard", "DenseBackend", 2),
        ("model=residual model.hidden=[5] model.norm=layer", "VmapBackend", 2),
        ("model.dropout=0.2 model.hidden=[5]", "LoopBackend", 6),
    ],
)
def test_replay_equals_plain_loop(context, monkeypatch, training, model, backend_name, graph_count):
    cell = make_cell(*TRAINING, *model.split(), *training.split())
    assert type(select_backend(cell, context)).__name__ == backend_name
    # For each graph: the first step, two checked steps, and the capture.
    assert train_and_compare(cell, context, monkeypatch) == 4 * graph_count
    assert not context.logged_messages


@pytest.mark.parametrize("kind", ["plain", "dropout", "conv_batch_norm", "lstm", "attention"])
def test_ordinary_module_is_replayed(context, monkeypatch, kind):
    train_and_compare(make_variant_cell(kind, "optimizer=momentum"), context, monkeypatch)
    assert not context.logged_messages


@pytest.mark.parametrize(
    "kind",
    [
        *("branch_on_data", "boolean_mask", "python_counter", "late_counter", "host_random"),
        *("python_random", "rebound_buffer"),
    ],
)
def test_module_that_cannot_be_replayed_falls_back(context, monkeypatch, kind):
    train_and_compare(make_variant_cell(kind), context, monkeypatch)
    (message,) = context.logged_messages
    assert "without CUDA graphs" in message and "\n" not in message


@pytest.mark.parametrize("kind", ["python_counter", "rebound_buffer"])
def test_comparison_of_values_alone_detects_a_wrong_replay(context, monkeypatch, kind):
    monkeypatch.setattr(Population, "hash_host_state", lambda _: "")
    train_and_compare(make_variant_cell(kind), context, monkeypatch)
    assert "differ from eager steps" in next(iter(context.logged_messages))


def test_graphs_can_be_turned_off(context, monkeypatch):
    cell = make_variant_cell("dropout", "trainer.cuda_graphs=false")
    assert train_and_compare(cell, context, monkeypatch) == 20 * len(LEARNING_RATES)
    assert cell.key == make_variant_cell("dropout").key
