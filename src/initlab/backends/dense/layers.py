"""Forward and backward passes for networks of equal shape, stacked along a leading axis.

The inputs are [features, rows] if all networks share them. Every other tensor is
[networks, units, rows], or [networks, channels, positions * rows] for a convolution.

Back-propagation is explicit, because the paper's bias update is not a true gradient. The tests
compare it with autograd and with the output of the author's program.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from initlab.backends.batches import Batch
from initlab.backends.dense.conversion import LayerSpec
from initlab.backends.dense.matmul import multiply_matrices
from initlab.backends.dense.patches import PatchInputs, flatten_kernels
from initlab.backends.sparse import SparseInputs, tile_weight, untile_weight
from initlab.core.losses import Loss
from initlab.diagnostics.layer_statistics import compute_layer_statistics
from initlab.graph.activations import ACTIVATIONS

LayerInputs = Tensor | SparseInputs | PatchInputs


@dataclass(slots=True)
class ForwardState:
    """The values that one layer computed on one batch."""

    inputs: LayerInputs
    pre_activations: Tensor  # Overwritten by an in-place activation.
    activations: Tensor
    outputs: Tensor


class DenseLayer:
    """A layer with one of two bias rules.

    standard: output = activation(W x + b), with one bias for each unit.
    paper:    output = activation(W x) + b, with one scalar bias. The author's program updates it as
              if it were inside the activation. That is not the gradient of the loss, but the
              published results do not reproduce without it.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, spec: LayerSpec, uses_paper_bias: bool
    ) -> None:
        self.weight = flatten_kernels(weight).contiguous() if spec.geometry else weight
        self.bias = bias[..., None].clone()
        self.spec = spec
        self.activation = ACTIVATIONS[spec.activation or "linear"]
        self.uses_paper_bias = uses_paper_bias

    def forward(self, inputs: LayerInputs) -> ForwardState:
        if isinstance(inputs, Tensor):
            pre_activations = multiply_matrices(self.weight, inputs)
        else:
            pre_activations = inputs.multiply_weight(self.weight)
        if self.uses_paper_bias:
            activations = self.activation.forward(pre_activations)
            return ForwardState(inputs, pre_activations, activations, activations + self.bias)
        activations = self.activation.forward(pre_activations.add_(self.bias))
        return ForwardState(inputs, pre_activations, activations, activations)

    def backward(self, output_gradient: Tensor, state: ForwardState) -> Tensor:
        """Set the parameters' `.grad`, and return `delta`, the gradient of the pre-activations."""
        output_gradient = output_gradient.reshape(state.pre_activations.shape)
        delta = self.activation.backward(output_gradient, state.pre_activations, state.activations)
        if isinstance(state.inputs, Tensor):
            self.weight.grad = multiply_matrices(delta, state.inputs.mT)
        else:
            self.weight.grad = state.inputs.compute_weight_gradient(delta)
        self.bias.grad = delta.sum((1, 2) if self.uses_paper_bias else 2, keepdim=True)
        return delta


class DenseStack:
    """A `NetworkStack`. `weights` and `biases` have a network axis, then torch's layout."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        layer_specs: Sequence[LayerSpec],
        uses_paper_bias: bool,
        has_sparse_inputs: bool,
    ) -> None:
        if has_sparse_inputs:
            weights = [tile_weight(weights[0]), *weights[1:]]
        self.layers = [
            DenseLayer(weight, bias, spec, uses_paper_bias)
            for weight, bias, spec in zip(weights, biases, layer_specs, strict=True)
        ]
        self.parameters = [p for layer in self.layers for p in (layer.weight, layer.bias)]
        self.buffers: list[Tensor] = []
        self.states: list[ForwardState] = []
        self.get_patch_buffers = cache(PatchInputs)  # Layers of equal geometry share buffers.

    def forward(self, batch: Batch, is_training: bool) -> Tensor:
        row_count = batch.targets.shape[-1]
        inputs: LayerInputs = batch.inputs
        if isinstance(inputs, Tensor):
            inputs = inputs.flatten(batch.targets.ndim - 1).mT
        self.states = []
        for layer in self.layers:
            if layer.spec.geometry and isinstance(inputs, Tensor):
                buffers = self.get_patch_buffers(layer.spec.geometry, row_count, inputs.dtype)
                inputs = buffers.bind_inputs(inputs)
            state = layer.forward(inputs)
            self.states.append(state)
            inputs = outputs = state.outputs.reshape(len(state.outputs), -1, row_count)
        return outputs

    def backward(self, output_gradient: Tensor) -> None:
        gradient = output_gradient
        for layer_index in reversed(range(len(self.layers))):
            layer, state = self.layers[layer_index], self.states[layer_index]
            delta = layer.backward(gradient, state)
            if layer_index == 0:
                break
            if isinstance(state.inputs, PatchInputs):
                gradient = state.inputs.compute_input_gradient(layer.weight, delta)
            elif self.states[layer_index - 1].pre_activations.is_contiguous():
                gradient = multiply_matrices(layer.weight.mT, delta)
            else:  # The same product, in the memory layout of a sparse layer's output.
                gradient = multiply_matrices(delta.mT, layer.weight).mT

    def align_to(self, values: Tensor, tensor: Tensor) -> Tensor:
        is_tiled = tensor.ndim == 4
        return values.view(len(tensor), 1, -1, 1) if is_tiled else values.view(-1, 1, 1)

    @torch.no_grad()
    def export_network(self, model: nn.Module) -> nn.Module:
        parameters = list(model.parameters())
        for layer, weight, bias in zip(self.layers, parameters[::2], parameters[1::2], strict=True):
            values = untile_weight(layer.weight) if layer.weight.ndim == 4 else layer.weight
            channels_last = weight.movedim(1, -1)  # The inverse of `flatten_kernels`.
            channels_last.copy_(values[0].reshape(channels_last.shape))
            bias.copy_(layer.bias[0, :, 0])
        return model

    def hash_host_state(self) -> str:
        return ""

    def measure_layers(self, batch: Batch, loss: Loss, is_traced: Sequence[bool]) -> Tensor:
        _, output_gradient = loss(self.forward(batch, is_training=True), batch.targets)
        self.backward(output_gradient)
        all_statistics = []
        for layer, state in zip(self.layers, self.states, strict=True):
            assert layer.weight.grad is not None
            # Axes 1 and -1 are the unit and input axes, in either order, also of a tiled weight.
            norms = layer.weight.grad.square_().sum(1).sum(-1).sqrt().flatten()
            statistics = compute_layer_statistics(state.pre_activations, layer.activation, norms)
            if not layer.spec.activation:
                statistics[:, 2] = torch.nan  # As `measure_module_layers` reports it.
            all_statistics.append(statistics)
        return torch.stack(all_statistics, 1)
