"""Build a `LayerGraph` from one forward pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from initlab.core.errors import InputError, format_error
from initlab.graph.activation_search import ActivationSearch, FoundActivation
from initlab.graph.execution import Batch, isolate_model
from initlab.graph.layers import LayerGraph, LayerNode, ResidualRole
from initlab.graph.layouts import Layout
from initlab.graph.operations import Operation
from initlab.graph.residuals import find_residual_branches
from initlab.graph.standard import ATTENTION_PARTS, create_layers, is_embedding, is_unknown_matrix
from initlab.graph.tracer import Tracer
from initlab.graph.weights import Weight, find_weights

# A product whose output is read in this many equal slices is that many layers.
PART_NAMES = {3: ATTENTION_PARTS, 4: ("gate 1", "gate 2", "gate 3", "gate 4")}


@dataclass(frozen=True)
class TracedLayer:
    """A layer with its first use in the forward pass."""

    node: LayerNode
    operation: Operation
    activation: FoundActivation | None


def trace_layers(model: nn.Module, batch: Batch) -> LayerGraph:
    """Run `model` on `batch` in evaluation mode, without side effects, and return its layers."""
    tracer = Tracer(find_weights(model))
    try:
        with torch.inference_mode(False), torch.no_grad(), isolate_model(model, is_training=False):
            tracer.run_model(model, batch)
    except Exception as error:
        raise InputError(
            f"the model fails on the batch: {format_error(error)}. A batch is a tensor, a tuple of "
            "positional arguments or a dict of keyword arguments."
        ) from error
    return build_graph(tracer)


def build_graph(tracer: Tracer) -> LayerGraph:
    traced_layers = [layer.node for layer in list_traced_layers(tracer)]
    layers = _insert_unreached_layers(_assign_roles(traced_layers, tracer.operations), tracer)
    used_names = {name for layer in layers for name in (layer.weight_name, layer.bias_name)}
    explained_names = (tracer.elementwise_names | tracer.lookup_names) - tracer.ambiguous_names
    embeddings, unresolved_names = [], []
    for name, weight in tracer.weights.items():
        if name in used_names:
            continue
        if is_embedding(weight):
            embeddings += create_layers(weight, Layout())
        elif name in tracer.ambiguous_names or (
            is_unknown_matrix(weight) and name not in explained_names
        ):
            unresolved_names.append(name)
    return LayerGraph(tuple(layers), tuple(embeddings), tuple(unresolved_names), is_traced=True)


def list_traced_layers(tracer: Tracer) -> list[TracedLayer]:
    """Return the layers that ran, in the order of their first use."""
    search = ActivationSearch(tracer.operations)
    layers_by_weight: dict[str, list[TracedLayer]] = {}
    for operation in tracer.operations:
        for name in operation.layouts:
            if name not in layers_by_weight:
                layers_by_weight[name] = _trace_weight(tracer, search, operation, name)
    return [layer for layers in layers_by_weight.values() for layer in layers]


def _trace_weight(
    tracer: Tracer, search: ActivationSearch, operation: Operation, name: str
) -> list[TracedLayer]:
    weight, layout = tracer.weights[name], operation.layouts[name]
    nodes = tracer.standard_layers.get(name, [])
    if nodes and (nodes[0].is_recurrent or isinstance(weight.module, nn.MultiheadAttention)):
        return [TracedLayer(node, operation, None) for node in nodes]

    layout = layout or nodes[0].layout
    bias_name = nodes[0].bias_name if nodes else _find_bias(tracer.weights, weight, operation)
    output_count = layout.get_standard_shape(weight.read().shape)[1]
    output_operation = _skip_bias(operation)
    offsets = _find_part_offsets(output_operation, output_count)
    nodes = create_layers(weight, layout)
    if offsets:
        repeat_count = output_count // (len(offsets) * offsets[1])
        nodes = create_layers(weight, layout, PART_NAMES[len(offsets)], repeat_count)

    layers = []
    for node in nodes:
        is_lookup_table = node.is_embedding or name in tracer.lookup_names
        node = replace(node, bias_name=bias_name, is_embedding=is_lookup_table)
        activation = search.find_activation(operation)
        if offsets:
            activation = search.find_activation(output_operation, offsets[node.part.index])
        if activation:
            node = replace(
                node, activation=activation.name, activation_function=activation.function
            )
        layers.append(TracedLayer(node, operation, activation))
    return layers


def _skip_bias(operation: Operation) -> Operation:
    """Return the last of the additions that alone consume the output of `operation`."""
    while [consumer.name for consumer in operation.consumers] == ["add"]:
        if operation.consumers[0].shape[-1:] != operation.shape[-1:]:
            break
        operation = operation.consumers[0]
    return operation


def _find_bias(weights: Mapping[str, Weight], weight: Weight, operation: Operation) -> str | None:
    """Return the parameter of the same module that the product or the next operation adds."""
    additions = [consumer for consumer in operation.consumers if consumer.name == "add"]
    max_ndim = max(1, sum(size > 1 for size in weight.parameters[-1].shape) - 1)
    for name in (name for o in (operation, *additions) for name in o.parameter_names):
        candidate = weights[name]
        is_small = candidate.parameters[-1].squeeze().ndim <= max_ndim
        if candidate.module is weight.module and name not in operation.layouts and is_small:
            return name
    return None


def _find_part_offsets(operation: Operation, output_count: int) -> list[int]:
    """Return the start of each slice if the output is read in equal slices of its last axis."""
    operands = [o for c in operation.consumers for o in c.operands if o.operation is operation]
    offsets = sorted({operand.offset for operand in operands})
    part_count = len(offsets)
    if part_count not in PART_NAMES or operation.shape[-1:] != (output_count,):
        return []
    width = offsets[1]
    is_regular = offsets == list(range(0, part_count * width, width))
    is_complete = all(o.element_count * part_count == math.prod(operation.shape) for o in operands)
    is_divisible = output_count % (part_count * width) == 0
    return offsets if width > 1 and is_regular and is_complete and is_divisible else []


def _assign_roles(layers: list[LayerNode], operations: list[Operation]) -> list[LayerNode]:
    branches = find_residual_branches(operations)
    roles: dict[str, ResidualRole] = {}
    for branch in branches:  # An inner branch ends first, so its role has priority.
        for name in branch.weight_names:
            is_last = name in branch.last_weight_names
            roles.setdefault(name, ResidualRole(is_last, branch.depth, len(branches)))

    precedes_layer: dict[Operation, bool] = {}
    hidden_names: set[str] = set()
    for operation in reversed(operations):
        consumers = [c for c in operation.consumers if operation in c.parents]
        precedes_layer[operation] = any(c.layouts or precedes_layer[c] for c in consumers)
        if precedes_layer[operation] or operation.name == "recurrent":
            hidden_names.update(operation.layouts)
    inner_names = hidden_names | set(roles)
    return [
        replace(x, residual=roles.get(x.weight_name), is_output=x.weight_name not in inner_names)
        for x in layers
    ]


def _insert_unreached_layers(traced_layers: list[LayerNode], tracer: Tracer) -> list[LayerNode]:
    """Add the layers that the batch did not reach, after their predecessors in definition order.

    Such a layer, as in an unused expert, copies a traced layer of the same role if there is one.
    It never becomes the last layer.
    """
    layers = list(traced_layers)
    layers_by_name: dict[str, list[LayerNode]] = {}
    for layer in traced_layers:
        layers_by_name.setdefault(layer.weight_name, []).append(layer)
    layers_by_role = {
        _get_role_key(tracer.weights[name]): nodes for name, nodes in layers_by_name.items()
    }

    previous_layer = None
    for name, weight in tracer.weights.items():
        nodes = layers_by_name.get(name)
        if nodes is None:
            nodes = tracer.standard_layers.get(name, [])
            if templates := layers_by_role.get(_get_role_key(weight)):
                nodes = [_copy_layer(template, weight, tracer.weights) for template in templates]
            if nodes:
                index = layers.index(previous_layer) + 1 if previous_layer else 0
                if traced_layers:
                    last_nodes = layers_by_name[traced_layers[-1].weight_name]
                    index = min(index, len(layers) - len(last_nodes))
                layers[index:index] = nodes
        previous_layer = nodes[-1] if nodes else previous_layer
    return layers


def _get_role_key(weight: Weight) -> tuple[object, ...]:
    """Equal for weights whose names differ only in their last index, as `experts.0.up.weight`."""
    words = weight.name.split(".")
    indices = [index for index, word in enumerate(words) if word.isdigit()]
    parent_name = ".".join(words[: indices[-1]] + words[indices[-1] + 1 :]) if indices else None
    return parent_name or weight.name, type(weight.module), weight.parameters[-1].shape


def _copy_layer(template: LayerNode, weight: Weight, weights: Mapping[str, Weight]) -> LayerNode:
    bias_name = None
    if template.bias_name:
        bias_name = (
            weight.name.removesuffix(weight.attribute) + weights[template.bias_name].attribute
        )
    bias_name = bias_name if bias_name in weights else None
    return replace(template, weight_name=weight.name, bias_name=bias_name)
