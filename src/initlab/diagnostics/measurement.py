"""Everything that a diagnosis needs from one forward and backward pass, as plain numbers."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from initlab.core.errors import InputError, format_error
from initlab.diagnostics.layer_statistics import (
    MIN_ACTIVE_SLOPE,
    TracedPass,
    compute_activation_stds,
    compute_activations,
    isolate_parameters,
    promote_precision,
    trace_pass,
)
from initlab.diagnostics.objective import Objective
from initlab.graph.execution import Batch, preserve_rng_state
from initlab.graph.layers import LayerNode
from initlab.graph.operations import Operation
from initlab.graph.tracing import TracedLayer, build_graph

MAX_DEAD_OUTPUT = 0.2  # An inactive unit with a larger output is saturated instead.
ZERO_LAYER_STEP = 0.01
GRADIENT_TOLERANCE = 1e-4  # Relative. Equal gradients may be summed in different orders.


@dataclass(frozen=True)
class LayerMeasurement:
    """A value is NaN where it is undefined."""

    node: LayerNode
    is_trainable: bool
    weight_std: float
    weight_rms: float
    gradient_norm: float  # NaN if the loss does not depend differentiably on the weight.
    input_std: float = math.nan  # NaN if the layer reads the batch itself.
    activation_std: float = math.nan
    dead_fraction: float = math.nan
    saturated_fraction: float = math.nan
    distinct_fraction: float = 1.0  # Of its units, by their weights and their gradients.
    reaches_loss: bool = False  # The prediction is computed from its output.
    # Whether a zero weight, which itself receives a gradient, runs before or after the layer.
    follows_zero_weight: bool = False
    precedes_zero_weight: bool = False

    @property
    def label(self) -> str:
        """Its name in a message. The layers of an `nn.Sequential` have numbers as names."""
        name = self.node.name
        return f"layer {name}" if name[:1].isdigit() else name

    @property
    def sensitivity(self) -> float:
        """The loss's response to a relative change of the weights. Rescaling does not affect it."""
        return self.gradient_norm * self.weight_rms


@dataclass(frozen=True)
class ModelMeasurement:
    layers: list[LayerMeasurement]  # The embeddings, and then the layers that ran, in order.
    has_trainable_weights: bool
    output_rms: float  # NaN if the model returns only its loss.
    loss: float
    baseline_loss: float  # NaN if it is unknown.
    uniform_loss_ratio: float  # Against random labels, relative to uniform predictions.
    stepped_layers: list[LayerMeasurement] | None = None  # After a zero output layer's first step.

    @property
    def gradient_layers(self) -> list[LayerMeasurement]:
        return self.stepped_layers or self.layers


def measure_model(model: nn.Module, batch: Batch, objective: Objective) -> ModelMeasurement:
    """A zero output layer hides all other gradients, so it is measured again after a small step."""
    measurement, traced_pass = _measure_pass(model, batch, objective)
    zero_names = {
        layer.node.weight_name
        for layer in measurement.layers
        if layer.node.is_output and not layer.weight_rms and 0 < layer.gradient_norm < math.inf
    }
    if not zero_names:
        return measurement
    with isolate_parameters(model):
        for name in zero_names:
            gradient = traced_pass.gradients[name]
            step = gradient / gradient.abs().max() * -ZERO_LAYER_STEP
            traced_pass.tracer.weights[name].parameters[-1].data.copy_(step)
        del traced_pass
        stepped_measurement, _ = _measure_pass(model, batch, objective)
    return replace(measurement, stepped_layers=stepped_measurement.layers)


def _measure_pass(
    model: nn.Module, batch: Batch, objective: Objective
) -> tuple[ModelMeasurement, TracedPass]:
    with torch.inference_mode(False), preserve_rng_state():
        torch.default_generator.manual_seed(0)
        try:
            traced_pass = trace_pass(model, batch, objective.compute_loss)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the model fails on the batch: {format_error(error)}. A batch is a tensor, a "
                "tuple of positional arguments or a dict of keyword arguments."
            ) from error
        with torch.no_grad():
            return _summarize_pass(traced_pass, objective), traced_pass


def _summarize_pass(traced_pass: TracedPass, objective: Objective) -> ModelMeasurement:
    tracer, graph = traced_pass.tracer, build_graph(traced_pass.tracer)
    outputs = objective.list_used_outputs(traced_pass.outputs)
    ancestors = _collect_ancestors([tracer.get_operation(output) for output in outputs])
    zero_indices = _list_zero_weight_operations(traced_pass)

    layers = []
    for node in (*graph.embeddings, *graph.layers):
        traced_layer = traced_pass.layers.get((node.weight_name, node.part))
        if traced_layer is None and node not in graph.embeddings:
            continue
        weight = tracer.weights[node.weight_name]
        values = promote_precision(node.select_values(weight.read()))
        gradient_norm = traced_pass.compute_gradient_norm(node)
        mean, rms = float(values.mean().abs()), float(values.norm()) / math.sqrt(values.numel())
        index = traced_layer.operation.index if traced_layer else -1
        fields = {}
        if traced_layer:
            fields = _measure_activations(traced_layer)
            fields["distinct_fraction"] = _measure_distinct_units(traced_pass, node, values)
        layers.append(
            LayerMeasurement(
                node,
                weight.is_trainable,
                weight_std=math.sqrt(max(0, rms**2 - mean**2)),
                weight_rms=rms,
                gradient_norm=math.nan if gradient_norm is None else _get_scale(gradient_norm),
                reaches_loss=bool(traced_layer and traced_layer.operation in ancestors),
                follows_zero_weight=any(other < index for other in zero_indices),
                precedes_zero_weight=any(other > index for other in zero_indices),
                **fields,
            )
        )

    prediction = promote_precision(outputs[0].detach()).real
    uniform_loss_ratio = math.nan
    if prediction.ndim > 1 and prediction.shape[-1] > 1:
        losses = prediction.logsumexp(-1) - prediction.mean(-1)
        uniform_loss_ratio = float(losses.mean()) / math.log(prediction.shape[-1])
    output_rms = _get_scale(prediction.norm()) / math.sqrt(max(1, prediction.numel()))
    return ModelMeasurement(
        layers,
        any(weight.is_trainable for weight in tracer.weights.values()),
        output_rms if prediction.ndim else math.nan,
        float(traced_pass.loss),
        objective.compute_baseline_loss(traced_pass.outputs),
        uniform_loss_ratio,
    )


def _measure_activations(layer: TracedLayer) -> dict[str, float]:
    values, slopes = compute_activations(layer)
    if not values.numel():  # An expert that received no row.
        return {}
    fields = {"activation_std": _get_scale(compute_activation_stds(values)[0])}
    parents = [parent for parent in layer.operation.parents if parent.name != "input"]
    if parents and parents[0].output is not None and parents[0].output.numel() > 1:
        fields["input_std"] = _get_scale(promote_precision(parents[0].output).std())
    if layer.activation and layer.activation.function and not slopes[0, 0, 0].isnan():
        is_flat = slopes.abs() < MIN_ACTIVE_SLOPE
        if layer.activation.name == "sigmoid":  # Its largest slope is 1/4, and it has no dead side.
            is_dead = torch.zeros_like(is_flat)
            is_flat = slopes < MIN_ACTIVE_SLOPE / 4
        else:
            is_dead = is_flat & (values.abs() < MAX_DEAD_OUTPUT)
        fields["dead_fraction"] = float(is_dead.all(2).float().mean())
        fields["saturated_fraction"] = float((is_flat & ~is_dead).float().mean())
    return fields


def _measure_distinct_units(traced_pass: TracedPass, node: LayerNode, weights: Tensor) -> float:
    """Compare the units by a fixed projection of their weights, and then of their gradients."""

    def project_units(values: Tensor) -> Tensor:
        rows = values.flatten(0, 2).flatten(1).real
        return rows @ torch.arange(1, rows.shape[1] + 1, device=rows.device).to(rows).square().cos()

    keys = project_units(weights)
    gradient = traced_pass.gradients.get(node.weight_name)
    if len(keys.unique()) > len(keys) / 2 or gradient is None:
        return 1.0
    gradient_keys = project_units(promote_precision(node.select_values(gradient.to_dense())))
    step = GRADIENT_TOLERANCE * gradient_keys.abs().max().clamp(min=1e-30)
    pairs = torch.stack([keys, (gradient_keys / step).round().nan_to_num()], 1)
    return len(pairs.unique(dim=0)) / len(keys)


def _list_zero_weight_operations(traced_pass: TracedPass) -> list[int]:
    """Such a weight, as a zero head or a zero gate, blocks the signal only until the first step."""
    indices = []
    for operation in traced_pass.tracer.operations:
        names = list(operation.layouts)
        if not names and operation.name not in ("add", "sub"):
            names = [name for name in operation.parameter_names if "bias" not in name]
        for name in names:
            gradient = traced_pass.gradients.get(name)
            values = traced_pass.tracer.weights[name].read()
            if gradient is not None and _is_zero(values) and not _is_zero(gradient.to_dense()):
                indices.append(operation.index)
    return indices


def _is_zero(values: Tensor) -> bool:
    return not values[(0,) * values.ndim] and not values.any()


def _collect_ancestors(operations: list[Operation | None]) -> set[Operation]:
    ancestors: set[Operation] = set()
    pending = list(filter(None, operations))
    while pending:
        operation = pending.pop()
        if operation not in ancestors:
            ancestors.add(operation)
            pending += operation.parents
    return ancestors


def _get_scale(value: Tensor) -> float:
    """A scale that overflowed is infinite, so that NaN means only that it is undefined."""
    return math.inf if value.isnan() else float(value)
