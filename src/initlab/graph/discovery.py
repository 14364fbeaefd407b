"""Find a model's layers from a batch or, without one, from its module classes."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from initlab.core.errors import InputError
from initlab.graph.execution import Batch
from initlab.graph.layers import LayerGraph
from initlab.graph.standard import build_class_graph
from initlab.graph.tracing import trace_layers
from initlab.graph.weights import find_weights

MAX_GUESSED_LAYERS = 8
GUESSED_SPATIAL_SIZES = (32, 28, 64)


def discover_layers(
    model: nn.Module, batch: Batch | None, default_activation: str, needs_residuals: bool
) -> LayerGraph:
    """Without a batch, residual branches are found from an input that fits one of the layers."""
    if batch is not None:
        return trace_layers(model, batch)
    if not needs_residuals or _is_plain_sequential(model):
        return build_class_graph(model, find_weights(model), default_activation)
    for guessed_batch in _guess_batches(model):
        with suppress(InputError):
            return trace_layers(model, guessed_batch)
    raise InputError("finding this model's residual branches needs batch=, a batch of inputs")


def _is_plain_sequential(model: nn.Module) -> bool:
    return all(
        type(module) is nn.Sequential
        or (type(module).__module__.startswith("torch.nn.") and not list(module.children()))
        for module in model.modules()
    )


def _guess_batches(model: nn.Module) -> Iterator[Tensor]:
    layer_classes = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)
    modules = [module for module in model.modules() if isinstance(module, layer_classes)]
    for module in modules[:MAX_GUESSED_LAYERS]:
        parameter = next(module.parameters())
        if isinstance(module, nn.Embedding):
            yield parameter.new_zeros(2, 2, dtype=torch.long)
        elif isinstance(module, nn.Linear):
            yield parameter.new_zeros(2, module.in_features)
            yield parameter.new_zeros(2, 2, module.in_features)
        else:
            for size in GUESSED_SPATIAL_SIZES:
                yield parameter.new_zeros(2, module.in_channels, *[size] * len(module.kernel_size))
