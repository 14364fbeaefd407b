"""Train any `nn.Module` with autograd, separately. On a GPU, the networks run concurrently."""

from collections.abc import Sequence
from itertools import compress, count

import torch
from torch import Tensor, nn

from initlab.backends.batches import Batch, SplitDataModule
from initlab.backends.builtin import BuiltinBackend, StackedFits
from initlab.backends.host_state import hash_host_state
from initlab.backends.model_factory import ModelFactory
from initlab.backends.stack import NetworkStack
from initlab.core.losses import Loss
from initlab.core.results import Failure
from initlab.core.specs import CellSpec, FitSpec
from initlab.diagnostics.layer_statistics import measure_module_layers
from initlab.graph.layers import LayerNode

MAX_CONCURRENT_NETWORKS = 32  # torch has this many streams for each device.


class LoopBackend(BuiltinBackend):
    def get_max_population_size(self, cell: CellSpec) -> int:
        if not self.context.uses_graphs(cell):
            return 1
        return min(MAX_CONCURRENT_NETWORKS, super().get_max_population_size(cell))

    def build_stacks(
        self, fit_specs: Sequence[FitSpec], data: SplitDataModule, failures: dict[FitSpec, Failure]
    ) -> list[StackedFits]:
        factory = ModelFactory(fit_specs[0].trial.cell, data.splits[0])
        stacks: list[StackedFits] = []
        for fit_spec, model in self.initialize_models(fit_specs, failures):
            layers = factory.list_trainable_layers(model)
            if fit_spec.trial.cell.traits.supports_channels_last and not data.is_gpu:
                set_memory_format(model, torch.channels_last)
            stacks.append((SingleNetwork(model.to(data.device, data.dtype), layers), [fit_spec]))
        return stacks


class SingleNetwork:
    """A `NetworkStack` of one module."""

    def __init__(self, model: nn.Module, layers: Sequence[LayerNode] = ()) -> None:
        self.layers = layers  # Those that `measure_layers` reports.
        self.model = model.train()
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self.seen_tensors: list[Tensor] = []

    @property
    def buffers(self) -> list[Tensor]:
        return list(self.model.buffers())

    def forward(self, batch: Batch, is_training: bool) -> Tensor:
        if self.model.training != is_training:
            self.model.train(is_training)
        with torch.set_grad_enabled(is_training):
            self.outputs = self.call_model(batch).mT
        return self.outputs.detach()

    def call_model(self, batch: Batch) -> Tensor:
        """Return the outputs as [networks, rows, outputs]."""
        inputs = copy_inputs(batch)
        return self.model(inputs).reshape(1, len(inputs), -1)

    def backward(self, output_gradient: Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        self.outputs.backward(output_gradient)
        del self.outputs  # Its autograd graph belongs to the stream of this pass.

    def align_to(self, values: Tensor, tensor: Tensor) -> Tensor:
        return values.view(())

    def measure_layers(self, batch: Batch, loss: Loss, is_traced: Sequence[bool]) -> Tensor:
        statistics = batch.targets.new_full((len(is_traced), len(self.layers), 3), torch.nan)
        assert isinstance(batch.inputs, Tensor)
        for index in compress(count(), is_traced):
            inputs, targets = batch.inputs, batch.targets
            if not batch.is_shared:
                inputs, targets = inputs[index], targets[index]
            model = self.load_network(index)
            self.load_rng_state(index)
            statistics[index] = measure_module_layers(model, self.layers, inputs, targets, loss)
        return statistics

    def load_network(self, index: int) -> nn.Module:
        """Return a module with the current values of network `index`."""
        return self.model

    def load_rng_state(self, index: int) -> None:
        """Copy the generator of network `index` to the global one, which a single network uses."""

    def export_network(self, model: nn.Module) -> nn.Module:
        return set_memory_format(self.load_network(0), torch.contiguous_format)

    def hash_host_state(self) -> str:
        return hash_host_state(self.model, self.parameters[0].device, self.seen_tensors)


def set_memory_format(model: nn.Module, memory_format: torch.memory_format) -> nn.Module:
    """A convolution's output follows the memory format of its weight."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=memory_format)  # type: ignore[call-overload]
    return model


def copy_inputs(batch: Batch) -> Tensor:
    """Return a copy, because batches are cached and a model may modify its input in place."""
    assert isinstance(batch.inputs, Tensor)
    return batch.inputs.clone()


def record_behavior(stack: NetworkStack, inputs: Tensor) -> list[Tensor]:
    """Return the training outputs, the evaluation outputs after that pass, and the gradients."""
    batch = Batch(inputs, targets=torch.empty(1, len(inputs)))  # The targets are not used.
    train_outputs = stack.forward(batch, is_training=True)
    output_gradient = torch.arange(train_outputs[0].numel()).cos().view(train_outputs.shape[1:])
    stack.backward(output_gradient.expand_as(train_outputs))
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in stack.parameters]
    return [train_outputs, stack.forward(batch, is_training=False), *gradients]


def matches_up_to_rounding(reference: Tensor, other: Tensor) -> bool:
    """Compare two results of `record_behavior`. NaN matches nothing."""
    return bool((reference - other).norm() <= 1e-3 * reference.norm() + 1e-5)
