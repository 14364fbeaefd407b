"""Layer-sequential unit-variance initialisation (Mishkin and Matas, 2016)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from initlab.graph.execution import Batch, isolate_model
from initlab.graph.layers import LayerNode
from initlab.graph.operations import Operation
from initlab.graph.operators import ProductOperand
from initlab.graph.tracer import Tracer
from initlab.graph.weights import Weight


def scale_to_unit_variance_(
    model: nn.Module, batch: Batch, weights: Mapping[str, Weight], layers: Sequence[LayerNode]
) -> None:
    """In one training-mode pass, scale each of `layers` so that its output has std 1 on `batch`."""
    with isolate_model(model, is_training=True):
        _Calibrator(weights, layers).run_model(model, batch)


class _Calibrator(Tracer):
    """Rescales each weight at its first use, so that later layers receive the rescaled output."""

    def __init__(self, weights: Mapping[str, Weight], layers: Sequence[LayerNode]) -> None:
        super().__init__(weights)
        self.pending_layers: dict[str, list[LayerNode]] = {}
        for layer in layers:
            # A spectral norm cancels the scale. Scaling a tied embedding would undo earlier steps.
            if not layer.is_embedding and not weights[layer.weight_name].has_spectral_norm:
                self.pending_layers.setdefault(layer.weight_name, []).append(layer)

    def revise_product(
        self,
        operation: Operation,
        operands: list[ProductOperand],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Tensor,
    ) -> Tensor:
        for operand in operands:
            names = {source.weight.name for source in self.get_sources(operand.tensor)}
            # In a sum or product of several weights, no single one determines the output's scale.
            if len(names) != 1 or not self.pending_layers.get(name := names.pop()):
                continue
            previous_values = operand.tensor.clone()
            divisors = self._rescale_layers(self.weights[name], operand.tensor, output)
            arguments = list(args)
            arguments[operand.index] = previous_values / divisors
            return operation.function(*arguments, **kwargs)
        return output

    def _rescale_layers(self, weight: Weight, operand: Tensor, output: Tensor) -> Tensor:
        """Return the divisor of `operand`, with one value for each output if it has parts."""
        pending_layers = self.pending_layers[weight.name]
        layout, part_count = pending_layers[0].layout, pending_layers[0].part.count
        values = weight.read()
        if part_count == 1:
            pending_layers.clear()
            divisor = _compute_std(output)
            weight.write(values / divisor)
            return divisor

        # Cross-attention multiplies by the query's rows and by the other rows separately.
        operand_part_count = max(1, part_count * operand.numel() // values.numel())
        standard_values = layout.convert_to_standard(values).clone()
        divisors = output.new_ones(output.shape[-1])
        for index, layer in enumerate(pending_layers[:operand_part_count]):
            output_part = replace(layer.part, index=index, count=operand_part_count)
            divisor = _compute_std(output_part.select(output, -1))
            output_part.select(divisors, 0).fill_(divisor)
            layer.part.select(standard_values, 1).div_(divisor)
        del pending_layers[:operand_part_count]
        weight.write(layout.convert_from_standard(standard_values, values.shape))
        return divisors


def _compute_std(output: Tensor) -> Tensor:
    """Return 1 for a constant output, which no scale can change."""
    std = output.std()
    return std.where(std > 0, 1)
