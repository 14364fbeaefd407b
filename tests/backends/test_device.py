"""The GPU code paths, on torch's meta device."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import (
    CPU,
    fit_networks,
    make_fit_specs,
)
from support import (
    RINGS,
    SMALL_MNIST,
    make_cell,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from initlab.backends import device
from initlab.backends.batches import DeviceBatch, SplitDataModule
from initlab.backends.context import DeviceContext
from initlab.backends.model_factory import ModelFactory
from initlab.backends.population import Population
from initlab.backends.reproducibility import use_reproducible_kernels
from initlab.backends.selection import select_backend
from initlab.backends.stacked_weights import WeightPrefetcher
from initlab.backends.streams import Stream
from initlab.backends.training import PopulationModule
from initlab.core.errors import InputError

CELLS = [
    "model=paper dataset.shuffle=true trainer.max_epochs=3",
    "protocol=fair optimizer=adamw optimizer.schedule=cosine trainer.max_steps=25",
    "model=cnn model.hidden=[3] model.norm=batch trainer.max_steps=12",
    "model=residual model.hidden=[5] model.dropout=0.1 trainer.max_steps=12",
]


class DeviceOnlyMode(TorchDispatchMode):
    """Fails on any host tensor. The meta device itself fails on any synchronisation."""

    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves([args, kwargs, result]) if isinstance(t, torch.Tensor)]
        assert all(t.is_meta or t.ndim == 0 or not t.numel() for t in tensors), function
        self.operations += 1
        return result


def count_step_operations(cell, network_count):
    context = DeviceContext(torch.device("meta"))
    fit_specs = make_fit_specs(cell, np.linspace(0.1, 0.2, network_count).tolist())
    splits = list({spec.trial.split.key: spec.trial.split for spec in fit_specs}.values())
    data = SplitDataModule(cell, splits, context.device, is_gpu=True)
    stack, stack_specs = select_backend(cell, context).build_stacks(fit_specs, data, {})[0]
    population = Population(stack, data, cell.dataset.task, stack_specs, Stream())
    module = PopulationModule([population])
    with DeviceOnlyMode() as mode:
        module.on_train_start()
        for group in data.train_dataloader():
            module.training_step(group)
        module.on_train_end()
        for group in data.test_dataloader():
            module.test_step(group)
        mode.operations = 0
        population.run_step(DeviceBatch(100))
    assert population.completed_steps == cell.step_count
    return mode.operations


@pytest.mark.parametrize("overrides", CELLS)
def test_step_uses_no_host_tensors_and_does_not_grow_with_the_population(overrides):
    cell = make_cell(*SMALL_MNIST, *overrides.split())
    assert 10 < count_step_operations(cell, 2) == count_step_operations(cell, 7)


@pytest.mark.parametrize("overrides", ["init=he", "init=xavier init.gain=0.7 model.hidden=[3,50]"])
def test_direct_sampling_equals_the_initialized_module(overrides, monkeypatch):
    monkeypatch.setattr("initlab.backends.stacked_weights.MIN_WEIGHTS_PER_THREAD", 1)
    monkeypatch.setattr("initlab.core.resources.get_worker_count", lambda: 3)
    cell = make_cell(*SMALL_MNIST, *overrides.split())
    fit_specs = [replace(s, gain=cell.config.init.gain) for s in make_fit_specs(cell, [0.1] * 5)]
    prefetcher = WeightPrefetcher()
    prefetcher.start_sampling(fit_specs)
    weights = prefetcher.get_weights(fit_specs, uses_threads=True)
    assert not prefetcher.futures
    factory = ModelFactory(cell, cell.splits[0])
    for index, spec in enumerate(fit_specs):
        model = factory.create_initialized_model(0, spec.trial.initializer_seed, spec.gain)
        for actual, expected in zip(weights, list(model.parameters())[::2], strict=True):
            assert torch.equal(actual[index], expected)


@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.benchmark = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_reproducible_kernels_restore_the_users_settings(statement):
    def get_settings():
        cudnn = torch.backends.cudnn
        precisions = [x.fp32_precision for x in (torch.backends.cuda.matmul, cudnn.conv)]
        return *precisions, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    with use_reproducible_kernels(is_strict=False):  # It also undoes `statement`.
        torch.set_deterministic_debug_mode("default")
        exec(statement)
        expected = get_settings()
        with use_reproducible_kernels(is_strict=True):
            assert get_settings() == ("ieee", "ieee", False, True)
            assert torch.get_float32_matmul_precision() == "highest"
        assert get_settings() == expected


def test_gpu_without_kernels_is_not_selected(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand much more")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    selected = device.select_device("auto")
    assert selected.device == CPU and selected.description.startswith("CPU, because")
    assert selected.description.endswith("is available")
    with pytest.raises(InputError, match="no kernel image"):
        device.select_device("gpu")


def test_population_size_scales_with_free_gpu_memory(monkeypatch):
    monkeypatch.setattr(device, "MAX_GPU_PARAMETERS", 10**12)

    def get_size(free, *overrides):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 10**11))
        for name in ("memory_reserved", "memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda _: 0)
        return device.compute_gpu_population_size(make_cell(*overrides), torch.device("cuda"))

    default_size = get_size(8e9)
    assert get_size(16e9) == pytest.approx(2 * default_size, abs=1)
    assert get_size(8e9, "trainer.precision=64") == pytest.approx(default_size / 2, abs=1)
    assert get_size(8e9, "optimizer=adam") < get_size(8e9, "optimizer=momentum") < default_size
    assert default_size * 4 * (2 * 33_360 + 500 * 90) < 8e9


def test_out_of_memory_frees_the_population_and_halves_its_size(monkeypatch):
    cell = make_cell(*RINGS, "trainer.max_steps=10")
    expected = fit_networks(cell, [0.1] * 10)
    finish_training, sizes, failed_weights = Population.finish_training, [], []

    def finish_with_memory_limit(population):
        assert not any(reference() is not None for reference in failed_weights)
        sizes.append(population.network_count)
        if population.network_count > 3:
            failed_weights.append(weakref.ref(population.stack.parameters[0]))
            raise torch.OutOfMemoryError
        finish_training(population)

    monkeypatch.setattr(Population, "finish_training", finish_with_memory_limit)
    amse = [
        [result.test_scores["amse"] for result in results]
        for results in (expected, fit_networks(cell, [0.1] * 10))
    ]
    np.testing.assert_allclose(*amse, rtol=1e-5)
    assert sizes == [10, 5, 2, 2, 2, 2, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it is no dry run")
def test_gpu_check_has_a_dry_run(monkeypatch, capsys):
    from bench import gpu

    monkeypatch.setattr("initlab.core.resources.get_worker_count", lambda: 1)
    gpu.benchmark_gpu(repeats=1)
    assert capsys.readouterr().out.count("as fast") == 4
