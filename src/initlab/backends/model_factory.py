"""Build and initialise the model of each network, on the CPU in float32."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from initlab.backends.inputs import get_sample_batch
from initlab.backends.nested_targets import instantiate_nested_targets
from initlab.backends.seeding import RandomStream, seed_generators
from initlab.core.config import CellConfig
from initlab.core.dataset import EncodedData, Split
from initlab.core.errors import require
from initlab.core.imports import get_parameter_names, is_builtin_target, resolve_target
from initlab.core.specs import CellSpec
from initlab.data.encoding import encode_split
from initlab.graph.activations import ACTIVATIONS
from initlab.graph.execution import materialize_model, preserve_rng_state
from initlab.graph.layers import LayerGraph, LayerNode
from initlab.graph.standard import build_class_graph
from initlab.graph.tracing import trace_layers
from initlab.graph.weights import find_weights
from initlab.init.initializer import Initializer
from initlab.models.mlp import PaperMLP, build_mlp

ParameterShapes = list[tuple[str, torch.Size]]
_graph_cache: WeakKeyDictionary[CellSpec, tuple[ParameterShapes, LayerGraph]] = WeakKeyDictionary()


class ModelFactory:
    """Creates the models of one cell for one split."""

    def __init__(self, cell: CellSpec, split: Split) -> None:
        uses_raw_inputs = cell.traits.uses_raw_inputs
        self.cell = cell
        self.config = cell.config
        self.data = encode_split(cell.dataset, split, uses_raw_inputs)
        self.sample_batch = get_sample_batch(cell, split)
        self.initializer = Initializer(cell.config.init)
        # A per-weight initialiser overwrites every parameter of a plain MLP, and the dense backend
        # copies them. One module can therefore serve all networks.
        self.reused_model = None
        if (
            cell.config.model.is_plain_mlp
            and self.initializer.scope == "weight"
            and not cell.config.init.has_patterns
        ):
            self.reused_model = build_model(self.config, self.data)

    def create_default_model(self, seed: int) -> nn.Module:
        """Return a new model with the weights that its constructor samples."""
        seed_generators(seed, RandomStream.MODEL_CONSTRUCTION)
        model = build_model(self.config, self.data)
        materialize_model(model, self.sample_batch)
        return model

    def create_initialized_model(
        self, model_seed: int, initializer_seed: int, gain: float | None
    ) -> nn.Module:
        """Return an initialised model. If it is `reused_model`, the next call overwrites it."""
        model = (
            self.create_default_model(model_seed)
            if self.reused_model is None
            else self.reused_model
        )
        seed_generators(initializer_seed, RandomStream.INITIALIZATION)
        self.initializer.initialize_model(model, self.sample_batch, gain, self.find_graph)
        return model

    def find_graph(self, model: nn.Module) -> LayerGraph:
        """Trace once for each cell, from a fixed seed, unless `model` has another structure."""
        if self.cell not in _graph_cache:
            with preserve_rng_state():
                default_model = self.create_default_model(0)
            _graph_cache[self.cell] = _list_shapes(default_model), self._build_graph(default_model)
        shapes, graph = _graph_cache[self.cell]
        if model is self.reused_model or _list_shapes(model) == shapes:
            return graph
        return self._build_graph(model)

    def list_trainable_layers(self, model: nn.Module) -> list[LayerNode]:
        weights = find_weights(model)
        return [x for x in self.find_graph(model).layers if weights[x.weight_name].is_trainable]

    def _build_graph(self, model: nn.Module) -> LayerGraph:
        if self.config.model.is_plain_mlp:  # Its modules run in definition order.
            return build_class_graph(model, find_weights(model), self.config.activation.name)
        return trace_layers(model, get_sample_batch(self.cell, self.cell.splits[0]))


def _list_shapes(model: nn.Module) -> ParameterShapes:
    return [(name, parameter.shape) for name, parameter in model.named_parameters()]


def build_model(config: CellConfig, data: EncodedData) -> nn.Module:
    model_config = config.model
    if model_config.target is not None:
        return call_model_function(config, data).to("cpu", torch.float32)
    widths = [data.input_count, *model_config.hidden, data.output_count]
    activations = [ACTIVATIONS[name].module_class for name in config.layer_activations]
    if model_config.name == "paper":
        return PaperMLP(widths, activations)
    return build_mlp(widths, activations, model_config.norm, model_config.dropout)


def call_model_function(config: CellConfig, data: EncodedData | None) -> nn.Module:
    model_config = config.model
    function = resolve_target(model_config.target, "model")
    context: dict[str, Any] = {"activation": ACTIVATIONS[config.activation.name].module_class}
    if data:
        context["input_shape"] = data.inputs.shape
        context["inputs"] = data.input_count
        context["outputs"] = data.output_count
    if is_builtin_target(model_config.target):
        context["hidden"] = model_config.hidden
        context["norm"] = model_config.norm
        context["dropout"] = model_config.dropout
    keywords = {name: context[name] for name in get_parameter_names(function) if name in context}

    keywords |= instantiate_nested_targets(model_config.arguments)
    positional_arguments = keywords.pop("_args_", [])
    model = function(*positional_arguments, **keywords)
    require(isinstance(model, nn.Module), f"it returns a {type(model).__name__}, not an nn.Module")
    return model
