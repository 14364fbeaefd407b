"""What only a real GPU can show. `test_replay.py` has the tests of graph replay."""

import copy
import os
import warnings

import pytest
import torch
import user_training as user
from oracle import fit_networks
from support import SMALL_MNIST, make_cell
from torch import nn

import initlab
from initlab.backends.context import DeviceContext
from initlab.backends.device import select_device
from initlab.graph.tracing import trace_layers

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def test_gpu_matches_cpu_on_paper_networks():
    cell = make_cell(*SMALL_MNIST, "trainer.precision=64")
    contexts = None, DeviceContext(select_device("gpu").device)
    cpu, gpu = (
        [r.test_scores["amse"] for r in fit_networks(cell, [0.045] * 4, c)] for c in contexts
    )
    assert gpu == pytest.approx(cpu, rel=1e-8)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_convolutions_are_reproducible_without_warnings(dropout, capsys):
    settings = {"networks": 3, "optimizer.lr": 0.1, "trainer.max_steps": 60}
    settings |= {"model.dropout": dropout, "model.norm": "batch"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        first, second = (
            initlab.compare("he", "mnist", model="cnn", settings=settings).networks
            for _ in range(2)
        )
    assert first.equals(second) and "model=" not in capsys.readouterr().err
    assert torch.backends.cudnn.allow_tf32 and not torch.are_deterministic_algorithms_enabled()


def test_operation_without_a_deterministic_kernel_still_trains(capsys):
    def build_model():
        pooling = nn.AdaptiveAvgPool2d(3)
        return nn.Sequential(nn.Conv2d(1, 2, 3), pooling, nn.Flatten(), nn.Linear(18, 10))

    settings = {"networks": 2, "optimizer.lr": 0.1, "trainer.max_steps": 10}
    assert len(initlab.compare("he", "mnist", model=build_model, settings=settings).networks) == 2
    assert "varies from run to run" in capsys.readouterr().err


def test_users_training_code_runs_on_the_gpu():
    class Classifier(user.Classifier):
        def on_train_start(self):
            assert self.device.type == "cuda"

    def train_model(model):
        return model.cuda()(batch).square().mean()

    settings = {"networks": 2, "optimizer.lr": None}
    data, lightning_settings = user.ClassifierData(), settings | {"trainer.max_steps": 5}
    result = initlab.compare("lsuv", data, model=Classifier, settings=lightning_settings)
    assert result.networks.val_loss.notna().all()
    batch = torch.randn(8, 4, device="cuda")
    for build_model in (lambda: nn.Linear(4, 4), lambda: nn.Linear(4, 4, device="cuda")):
        result = initlab.compare(
            "lsuv", model=build_model, train_fn=train_model, batch=batch, settings=settings
        )
        assert result.networks.val_loss.notna().all()


def test_cpu_accelerator_uses_several_workers_after_cuda_was_used():
    torch.ones(1, device="cuda")
    result = initlab.compare(
        "he",
        model=lambda: nn.Linear(4, 4),
        train_fn=lambda model: {"val_loss": torch.cuda.is_available(), "pid": os.getpid()},
        batch=torch.ones(1, 4),
        settings={"networks": 4, "trainer.accelerator": "cpu"},
    )
    assert result.networks.pid.nunique() > 1 and not result.networks.val_loss.any()
    settings = {"networks": 4, "trainer.accelerator": "cpu", "trainer.max_steps": 5}
    assert len(initlab.compare("he", settings=settings).networks) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_model_on_the_gpu_gets_the_weights_of_the_cpu(dtype):
    model, batch = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(4, 5, 16)
    gpu_model, gpu_batch = copy.deepcopy(model).to("cuda", dtype), batch.to("cuda", dtype)
    layers, gpu_layers = (
        [(x.name, x.activation, x.residual) for x in trace_layers(*arguments).layers]
        for arguments in ((model, batch), (gpu_model, gpu_batch))
    )
    assert gpu_layers == layers
    for arguments in ((model, "gpt2", batch), (gpu_model, "gpt2", gpu_batch)):
        torch.manual_seed(0)
        initlab.initialize(*arguments)
    for actual, expected in zip(gpu_model.parameters(), model.parameters(), strict=True):
        assert torch.equal(actual.cpu(), expected.to(dtype))
    initlab.initialize(gpu_model, "lsuv", gpu_batch)
    assert all(parameter.isfinite().all() for parameter in gpu_model.parameters())
