"""Apply a formula or a function to a model.

The name of a function's first parameter selects its scope: `model` receives the whole model,
`module` receives each submodule, and any other name receives each weight.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from initlab.core.config import InitConfig
from initlab.core.errors import InputError, require
from initlab.core.imports import (
    get_parameter_names,
    is_builtin_target,
    is_library_target,
    resolve_target,
)
from initlab.graph.execution import Batch, ModelCall, copy_batch
from initlab.graph.layers import LayerGraph, LayerNode
from initlab.graph.standard import EMBEDDING_CLASSES
from initlab.graph.weights import Weight, find_weights
from initlab.init import selection
from initlab.init.default import default_
from initlab.init.formulas import get_formula
from initlab.init.gpt2 import gpt2_
from initlab.init.lsuv import scale_to_unit_variance_
from initlab.init.sampling import WeightSampler

# By scope, the keyword arguments that a function receives if its signature names them.
CONTEXT_PARAMETERS = {
    "model": ("batch",),
    "module": (),
    "weight": ("activation", "activation_function", "bias", "layer", "depth", "name", "node"),
}

GraphFinder = Callable[[nn.Module], LayerGraph]


class Initializer:
    def __init__(self, config: InitConfig) -> None:
        """Raise `InputError` if the arguments in `config` do not match the function's signature."""
        self.config = config
        formula = get_formula(config)
        self.function: Any = formula or resolve_target(config.target, "init")
        self.arguments = {} if formula else config.arguments

        first_name, *other_names = get_parameter_names(self.function) or [""]
        self.scope = first_name if first_name in CONTEXT_PARAMETERS else "weight"
        self.context_names = [n for n in CONTEXT_PARAMETERS[self.scope] if n in other_names]
        # A user's function defines the meaning of its `gain`, so its result is not scaled again.
        is_user_function = not formula and not is_library_target(config.target)
        self.accepts_gain = is_user_function and "gain" in other_names
        if first_name:
            self._check_signature()

    @property
    def needs_residuals(self) -> bool:
        return "node" in self.context_names

    @torch.no_grad()
    def initialize_model(
        self, model: nn.Module, batch: Batch | None, gain: float | None, find_graph: GraphFinder
    ) -> set[str]:
        """Set the parameters of `model` in place, and return the names of the weights set."""
        needs_batch = "batch" in self.context_names or self.config.unit_variance
        require(
            batch is not None or not needs_batch,
            f"{self.config.name} needs batch=, a batch of inputs",
        )
        arguments = dict(self.arguments)
        if self.accepts_gain and gain:
            arguments["gain"] = gain
        factor = 1.0 if self.accepts_gain else gain or 1.0

        frozen_copies = selection.find_frozen_copies(model)
        if self.scope == "weight" or (self.function is default_ and factor != 1):
            names = self._initialize_layers(model, batch, arguments, factor, find_graph(model))
        else:
            names = self._call_model_function(model, batch, arguments, factor, find_graph)
        for copy, original in frozen_copies:
            copy.copy_(original)
        return names

    def _check_signature(self) -> None:
        arguments = dict.fromkeys(self.context_names) | self.arguments
        if self.accepts_gain and self.config.gain:
            arguments["gain"] = 1
        try:
            inspect.signature(self.function).bind(None, **arguments)
        except TypeError as error:
            raise InputError(f"invalid arguments for init={self.config.name}: {error}") from error

    def _initialize_layers(
        self,
        model: nn.Module,
        batch: Batch | None,
        arguments: dict[str, Any],
        factor: float,
        graph: LayerGraph,
    ) -> set[str]:
        weights = find_weights(model)
        selected_names = self._select_weights(weights, graph)
        layers = [layer for layer in graph.layers if weights[layer.weight_name].is_trainable]
        layer_numbers = {layer: number for number, layer in enumerate(layers, 1)}
        if self.function is gpt2_:
            layers = [*graph.embeddings, *layers]
        weight_names = selected_names & {layer.weight_name for layer in layers}
        bias_names = selected_names & {layer.bias_name for layer in layers if layer.bias_name}
        require(
            weight_names or bias_names,
            f"{self.config.name} sets no parameter of this model: no selected, trainable weight "
            "multiplies an input",
        )

        if self.function is not default_:
            sampler = WeightSampler(
                self.function,
                arguments,
                self.context_names,
                weights,
                layer_numbers,
                is_builtin_target(self.config.target),
            )
            sampler.fill_layers(layers, selected_names)
            for name in weight_names:
                _zero_padding_rows(weights[name])
        if self.config.unit_variance:
            scale_to_unit_variance_(model, batch, weights, _filter_layers(graph, weight_names))
        if factor != 1:
            for name in weight_names:
                weights[name].write(weights[name].read() * factor)
        return weight_names | bias_names

    def _call_model_function(
        self,
        model: nn.Module,
        batch: Batch | None,
        arguments: dict[str, Any],
        factor: float,
        find_graph: GraphFinder,
    ) -> set[str]:
        """What the function sets is found by comparing the values before and after it."""
        weights = find_weights(model)
        allowed_names = selection.match_patterns(weights, self.config.include, self.config.exclude)
        if self.function is default_ and not self.config.unit_variance:
            return set()
        previous_values = {name: weight.read().clone() for name, weight in weights.items()}
        if self.scope == "module":
            model.apply(lambda module: self.function(module, **arguments))
        elif self.context_names:
            inputs = batch.inputs if isinstance(batch, ModelCall) else batch
            self.function(model, **{"batch": copy_batch(inputs)} | arguments)
        else:
            self.function(model, **arguments)

        weights = find_weights(model)
        for name in (previous_values.keys() - allowed_names) & weights.keys():
            weights[name].write(previous_values[name])
        if self.config.unit_variance:
            graph = find_graph(model)
            layers = _filter_layers(graph, self._select_weights(weights, graph))
            scale_to_unit_variance_(model, batch, weights, layers)

        changed_names = set()
        for name, weight in weights.items():
            values = weight.read()
            is_changed = _find_changes(values, previous_values.get(name))
            if is_changed.any():
                changed_names.add(name)
                if factor != 1 and values.ndim > 1:
                    weight.write(torch.where(is_changed, values * factor, values))
        return changed_names

    def _select_weights(self, weights: Mapping[str, Weight], graph: LayerGraph) -> set[str]:
        selected_names = selection.select_weights(weights, self.config.include, self.config.exclude)
        selection.require_resolved_weights(graph, selected_names)
        return selected_names


def _filter_layers(graph: LayerGraph, weight_names: set[str]) -> list[LayerNode]:
    return [layer for layer in graph.layers if layer.weight_name in weight_names]


def _find_changes(values: Tensor, previous_values: Tensor | None) -> Tensor:
    if previous_values is None or previous_values.shape != values.shape:
        return torch.ones_like(values, dtype=torch.bool)
    return values != previous_values.to(values)


def _zero_padding_rows(weight: Weight) -> None:
    for module in weight.owners:
        if isinstance(module, EMBEDDING_CLASSES) and module.padding_idx is not None:
            values = weight.read()
            values[module.padding_idx] = 0
            weight.write(values)
