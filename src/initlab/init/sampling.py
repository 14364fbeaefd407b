"""Fill the layers of a graph by a formula or a per-weight function."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from initlab.core.errors import require
from initlab.graph.layers import LayerNode
from initlab.graph.weights import Weight
from initlab.initializers import Formula


@dataclass(frozen=True)
class WeightSampler:
    """Samples on the CPU in float32, so that values do not depend on the device or dtype."""

    function: Any
    arguments: dict[str, Any]
    context_names: Sequence[str]
    weights: Mapping[str, Weight]
    layer_numbers: Mapping[LayerNode, int]  # From 1. An embedding has none.
    is_builtin: bool  # A built-in function fills its tensor in place, so it needs no checks.

    def fill_layers(self, layers: Sequence[LayerNode], selected_names: set[str]) -> None:
        biases: dict[str, Tensor] = {}
        for name, group in groupby(layers, lambda layer: layer.weight_name):
            parts = list(group)
            bias_name, bias = parts[0].bias_name, None
            if name not in selected_names and bias_name not in selected_names:
                continue
            if bias_name:
                bias = _allocate_tensor(self.weights[bias_name].read().shape).zero_()
                bias = biases.setdefault(bias_name, bias)
            weight = self.weights[name]
            values = self._sample_weight(weight, parts, bias)
            if weight.parameters[-1].is_complex():  # Each component gets half of the variance.
                imaginary_values = self._sample_weight(weight, parts, bias)
                values = torch.complex(values, imaginary_values) / math.sqrt(2)
            if name in selected_names:
                weight.write(values)
        for bias_name in biases.keys() & selected_names:
            self.weights[bias_name].write(biases[bias_name])

    def _sample_weight(self, weight: Weight, parts: list[LayerNode], bias: Tensor | None) -> Tensor:
        layout, shape = parts[0].layout, weight.read().shape
        values = _allocate_tensor(layout.get_standard_shape(shape))
        for layer in parts:
            part_bias = bias
            if bias is not None and layer.bias_part.count > 1:
                part_bias = layer.bias_part.select(bias, -1).squeeze(-2)
            for blocks in layer.part.select(values, 1):  # One matrix of a stack at a time.
                matrix = self._sample_matrix(blocks.flatten(0, 1), weight, layer, part_bias)
                if matrix.data_ptr() != blocks.data_ptr():
                    blocks.copy_(matrix.unflatten(0, blocks.shape[:2]))
        return layout.convert_from_standard(values, shape)

    def _sample_matrix(
        self, matrix: Tensor, weight: Weight, layer: LayerNode, bias: Tensor | None
    ) -> Tensor:
        layer_number, depth = self.layer_numbers.get(layer, 0), len(self.layer_numbers)
        if isinstance(self.function, Formula):
            return self.function(
                matrix, groups=layer.layout.groups, layer=layer_number, depth=depth
            )
        context = {
            "activation": layer.activation,
            "activation_function": layer.activation_function,
            "bias": bias,
            "layer": layer_number,
            "depth": depth,
            "name": weight.name,
            "node": layer,
        }
        keywords = {name: context[name] for name in self.context_names} | self.arguments
        if self.is_builtin:
            return self.function(matrix, **keywords)

        # The function may fill the tensor in place, assign to its `.data`, or return new values.
        values = torch.full_like(matrix, torch.nan)
        vars(values).update(vars(weight.parameters[-1]))
        returned_value = self.function(values, **keywords)
        if isinstance(returned_value, Tensor | np.ndarray) and returned_value.shape == matrix.shape:
            values = torch.as_tensor(returned_value)
        require(values.shape == matrix.shape, "the initialiser changed the shape of its weight")
        require(
            not values.isnan().any(),
            f"the initialiser left weights of layer {layer_number} unset. Fill the whole tensor in "
            "place, as tensor.normal_() or tensor.copy_(new) do, or return new weights of its "
            "shape. To receive submodules instead, name the parameter `module`.",
        )
        return values


def _allocate_tensor(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
