"""The activation scale, gradient norm and inactive units of each layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from initlab.core.losses import Loss
from initlab.graph.activations import Activation
from initlab.graph.execution import Batch, isolate_model
from initlab.graph.layers import LayerNode
from initlab.graph.layouts import Part
from initlab.graph.tracer import Tracer
from initlab.graph.tracing import TracedLayer, list_traced_layers
from initlab.graph.weights import find_weights

MIN_ACTIVE_SLOPE = 0.05


def compute_layer_statistics(
    pre_activations: Tensor, activation: Activation, gradient_norms: Tensor
) -> Tensor:
    """Return [networks, 3] from one layer's `pre_activations`, shaped [networks, units, rows].

    The columns follow `LAYER_STATISTICS`:
    spread:   the standard deviation of the activations over units and rows.
    gradient: `gradient_norms`, the Frobenius norm of the weight's gradient.
    dead:     the fraction of units whose mean absolute slope is below MIN_ACTIVE_SLOPE.
    """
    activations = activation.forward(pre_activations)
    slopes = activation.backward(torch.ones_like(pre_activations), pre_activations, activations)
    return stack_statistics(activations, slopes, gradient_norms)


@dataclass(frozen=True)
class TracedPass:
    """One forward and backward pass in training mode."""

    tracer: Tracer
    outputs: Any
    loss: Tensor
    gradients: dict[str, Tensor]  # By weight name, for the trainable weights that the loss reaches.

    @cached_property
    def layers(self) -> dict[tuple[str, Part], TracedLayer]:
        return {(x.node.weight_name, x.node.part): x for x in list_traced_layers(self.tracer)}

    def compute_gradient_norm(self, layer: LayerNode) -> Tensor | None:
        if (gradient := self.gradients.get(layer.weight_name)) is None:
            return None
        return promote_precision(layer.select_values(gradient.to_dense())).norm()


def trace_pass(model: nn.Module, batch: Batch, compute_loss: Callable[[Any], Tensor]) -> TracedPass:
    """The model, its gradients and the global generators are unchanged afterwards."""
    weights = find_weights(model)
    tracer = Tracer(weights, keeps_outputs=True)
    parameters = {name: w.parameters[-1] for name, w in weights.items() if w.is_trainable}
    gradients = {}
    with isolate_model(model, is_training=True), isolate_parameters(model), torch.enable_grad():
        outputs = tracer.run_model(model, batch)
        loss = compute_loss(outputs)
        if parameters and loss.requires_grad:
            values = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
            gradients = {n: v for n, v in zip(parameters, values, strict=True) if v is not None}
    return TracedPass(tracer, outputs, loss.detach(), gradients)


def measure_module_layers(
    model: nn.Module, layers: Sequence[LayerNode], inputs: Tensor, targets: Tensor, loss: Loss
) -> Tensor:
    """Return [layers, 3] from one forward and backward pass, with NaN where it is undefined."""

    def compute_surrogate_loss(outputs: Tensor) -> Tensor:
        """Its gradient equals that of `loss`."""
        outputs = outputs.reshape(1, len(inputs), -1).mT
        return (outputs * loss(outputs.detach(), targets)[1]).sum()

    statistics = targets.new_full((len(layers), 3), torch.nan)
    if not layers:
        return statistics
    traced_pass = trace_pass(model, inputs, compute_surrogate_loss)
    for index, layer in enumerate(layers):
        traced_layer = traced_pass.layers.get((layer.weight_name, layer.part))
        gradient_norm = traced_pass.compute_gradient_norm(layer)
        if traced_layer and gradient_norm is not None:
            values, slopes = compute_activations(traced_layer)
            statistics[index] = stack_statistics(values, slopes, gradient_norm[None])[0]
    return statistics


def promote_precision(values: Tensor) -> Tensor:
    """Sums of squares overflow in half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


@contextmanager
def isolate_parameters(model: nn.Module) -> Iterator[None]:
    """Suspend gradient hooks, and undo a data-dependent initialisation in the forward pass."""
    saved_values = [(p, p.detach().clone()) for p in model.parameters()]
    all_hooks = [p._backward_hooks for p in model.parameters() if p._backward_hooks]
    saved_hooks = [dict(hooks) for hooks in all_hooks]
    for hooks in all_hooks:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, saved in zip(all_hooks, saved_hooks, strict=True):
            hooks.update(saved)
        for parameter, values in saved_values:
            parameter.data.copy_(values)  # `.data` keeps a pending backward pass valid.


def compute_activations(layer: TracedLayer) -> tuple[Tensor, Tensor]:
    """Return the activations and their slopes as [1, units, rows]. Unknown slopes are NaN."""
    activation = layer.activation
    values = (activation.output_operation if activation else layer.operation).output
    assert values is not None
    slopes = values.new_full((), torch.nan, dtype=torch.float32).expand_as(values)
    if activation and activation.function and values.is_floating_point():
        assert activation.input_operation.output is not None
        with torch.enable_grad():
            pre_activations = activation.input_operation.output.detach().requires_grad_()
            values = activation.function(pre_activations)
            if values.requires_grad:
                (slopes,) = torch.autograd.grad(values.sum(), pre_activations)
    values, slopes = (promote_precision(x.detach().real) for x in (values, slopes))
    return _arrange_by_unit(layer, values), _arrange_by_unit(layer, slopes)


def _arrange_by_unit(layer: TracedLayer, values: Tensor) -> Tensor:
    """Return [1, units, rows]."""
    part = layer.node.part
    values = torch.atleast_2d(values).movedim(1 if layer.operation.name == "convolution" else -1, 0)
    if len(values) == layer.node.fan_out * part.count and not layer.node.is_recurrent:
        values = part.select(values, 0).flatten(0, 1)
    return values.reshape(1, len(values), values.numel() // max(1, len(values)))


def compute_activation_stds(activations: Tensor) -> Tensor:
    deviations = activations - activations.mean((1, 2), keepdim=True)
    return deviations.square().mean((1, 2)).sqrt()


def stack_statistics(activations: Tensor, slopes: Tensor, gradient_norms: Tensor) -> Tensor:
    activation_stds = compute_activation_stds(activations)
    mean_slopes = slopes.abs().mean(2)
    inactive_fractions = (mean_slopes < MIN_ACTIVE_SLOPE).to(activations.dtype).mean(1)
    is_defined = activation_stds.isfinite() & ~mean_slopes.isnan().any(1)
    inactive_fractions = torch.where(is_defined, inactive_fractions, torch.nan)
    return torch.stack([activation_stds, gradient_norms, inactive_fractions], 1)
