"""The layers of torch's own module classes, which are known without running the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from initlab.graph.activations import get_activation_name
from initlab.graph.layers import LayerGraph, LayerNode
from initlab.graph.layouts import Layout, Part
from initlab.graph.weights import Weight

RECURRENT_CLASSES = (nn.RNNBase, nn.RNNCellBase)
EMBEDDING_CLASSES = (nn.Embedding, nn.EmbeddingBag)
NORM_CLASSES = (nn.LayerNorm, nn.RMSNorm)  # Their parameters can have several axes.
ATTENTION_PARTS = ("query", "key", "value")
LSTM_GATES = {"input": "sigmoid", "forget": "sigmoid", "cell": "tanh", "output": "sigmoid"}
GRU_GATES = {"reset": "sigmoid", "update": "sigmoid", "new": "tanh"}
NON_ELEMENTWISE_CLASSES = (
    nn.MultiheadAttention,
    nn.Softmax,
    nn.LogSoftmax,
    nn.Softmin,
    nn.Softmax2d,
)
UNKNOWN_FUNCTION_CLASSES = (nn.GLU, nn.PReLU, nn.RReLU)


def create_layers(
    weight: Weight, layout: Layout, part_names: Sequence[str] = ("",), repeat_count: int = 1
) -> list[LayerNode]:
    """Return one layer for each part of `weight`."""
    _, output_count, input_count, *kernel = layout.get_standard_shape(weight.read().shape)
    fan_in = input_count * math.prod(kernel)
    fan_out = output_count // len(part_names) // layout.groups * math.prod(kernel)
    layers = []
    for index, part_name in enumerate(part_names):
        part = Part(index, len(part_names), repeat_count)
        layer = LayerNode(weight.name, layout, fan_in, fan_out, part, part_name, bias_part=part)
        layers.append(replace(layer, is_embedding=is_embedding(weight)))
    return layers


def is_embedding(weight: Weight) -> bool:
    is_in_table = any(isinstance(module, EMBEDDING_CLASSES) for module in weight.owners)
    return is_in_table and weight.attribute == "weight"


def find_standard_layers(weights: Mapping[str, Weight]) -> dict[str, list[LayerNode]]:
    """Return the layers of each weight that belongs to a known module class."""
    names = {(module, w.attribute): w.name for w in weights.values() for module in w.owners}
    layers_by_name = {}
    for weight in weights.values():
        for module in weight.owners:
            bias_attribute = weight.attribute.replace("weight", "bias")
            layers = _create_standard_layers(weight, module)
            if isinstance(module, nn.MultiheadAttention):
                bias_attribute = "in_proj_bias"
            if layers:
                bias_name = names.get((module, bias_attribute))
                layers_by_name[weight.name] = [replace(x, bias_name=bias_name) for x in layers]
                break
    return layers_by_name


def build_class_graph(
    model: nn.Module, weights: Mapping[str, Weight], default_activation: str
) -> LayerGraph:
    """Assume that the modules run in definition order, without residual connections.

    A layer's activation is the next activation module. If the model has none,
    `default_activation` is assumed for every layer but the last.
    """
    standard_layers = find_standard_layers(weights)
    following_modules = _find_following_activations(model)
    fallback_activation = "linear" if following_modules else default_activation
    layers = [layer for weight_layers in standard_layers.values() for layer in weight_layers]
    for index, layer in enumerate(layers):
        module = weights[layer.weight_name].module
        is_last = index == len(layers) - 1
        if layer.is_recurrent or isinstance(module, nn.MultiheadAttention):
            continue
        layer = replace(layer, is_output=is_last)
        if activation_module := following_modules.get(module):
            layer = _set_activation(layer, activation_module)
        elif not is_last:
            layer = replace(layer, activation=fallback_activation)
        layers[index] = layer

    other_weights = [weight for name, weight in weights.items() if name not in standard_layers]
    return LayerGraph(
        layers=tuple(layers),
        embeddings=tuple(create_layers(w, Layout())[0] for w in other_weights if is_embedding(w)),
        unresolved_names=tuple(w.name for w in other_weights if is_unknown_matrix(w)),
        is_traced=False,
    )


def is_unknown_matrix(weight: Weight) -> bool:
    is_known = is_embedding(weight) or isinstance(weight.module, NORM_CLASSES)
    return weight.is_matrix and not is_known


def _create_standard_layers(weight: Weight, module: Any) -> list[LayerNode]:
    attribute = weight.attribute
    if isinstance(module, RECURRENT_CLASSES) and attribute.startswith("weight_"):
        return _create_recurrent_layers(weight, module)
    if isinstance(module, nn.MultiheadAttention) and attribute == "in_proj_weight":
        return create_layers(weight, Layout(), ATTENTION_PARTS)
    if isinstance(module, nn.MultiheadAttention) and attribute.endswith("_proj_weight"):
        (layer,) = create_layers(weight, Layout())
        return [replace(layer, bias_part=Part("qkv".index(attribute[0]), 3))]
    if attribute != "weight":
        return []
    if isinstance(module, nn.Linear):
        return create_layers(weight, Layout())
    if isinstance(module, nn.Bilinear):
        return create_layers(weight, Layout(input_axes=(1, 2)))
    if isinstance(module, nn.modules.conv._ConvNd):
        ndim = 2 + len(module.kernel_size)
        return create_layers(
            weight, Layout.from_convolution(ndim, module.groups, module.transposed)
        )
    return []


def _create_recurrent_layers(weight: Weight, module: Any) -> list[LayerNode]:
    if weight.attribute.startswith("weight_hr"):  # An LSTM's output projection.
        gates = {"": "linear"}
    elif isinstance(module, nn.LSTM | nn.LSTMCell):
        gates = LSTM_GATES
    elif isinstance(module, nn.GRU | nn.GRUCell):
        gates = GRU_GATES
    else:
        gates = {"": module.nonlinearity}
    layers = create_layers(weight, Layout(), list(gates))
    return [replace(x, activation=gates[x.part_name], is_recurrent=True) for x in layers]


def _find_following_activations(model: nn.Module) -> dict[nn.Module, nn.Module]:
    following_modules: dict[nn.Module, nn.Module] = {}
    last_layer = None
    for _, module in model.named_modules(remove_duplicate=False):
        is_activation = any(c.__module__ == nn.ReLU.__module__ for c in type(module).__mro__)
        if isinstance(module, nn.Linear | nn.Bilinear | nn.modules.conv._ConvNd):
            last_layer = module
        elif last_layer and is_activation and not isinstance(module, NON_ELEMENTWISE_CLASSES):
            following_modules.setdefault(last_layer, module)
    return following_modules


def _set_activation(layer: LayerNode, module: nn.Module) -> LayerNode:
    name = get_activation_name(module) or type(module).__name__.lower()
    function = None if isinstance(module, UNKNOWN_FUNCTION_CLASSES) else module.forward
    return replace(layer, activation=name, activation_function=function)
