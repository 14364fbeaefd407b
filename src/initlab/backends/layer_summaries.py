"""Summarise the shape and the initial weights of each layer, for the report."""

import numpy as np
import torch
from torch import Tensor

from initlab.backends.model_factory import ModelFactory
from initlab.config.identity import compute_base_seed
from initlab.core.results import LayerSummary, WeightHistogram
from initlab.core.specs import CellSpec
from initlab.graph.execution import preserve_rng_state
from initlab.graph.layers import LayerNode
from initlab.graph.weights import find_weights

HISTOGRAM_BINS = 31
MAX_SAMPLED_NETWORKS = 10
MIN_SAMPLED_WEIGHTS = 1_000_000  # Sampling stops after the network that exceeds this count.


@preserve_rng_state()
def summarize_layers(cell: CellSpec, gain: float | None) -> list[LayerSummary]:
    factory = ModelFactory(cell, cell.splits[0])
    base_seed = compute_base_seed(cell.settings)
    network_count = 1 + MIN_SAMPLED_WEIGHTS // cell.traits.size.parameter_count
    samples: dict[LayerNode, list[Tensor]] = {}
    for network_index in range(min(MAX_SAMPLED_NETWORKS, network_count)):
        seed = base_seed + network_index
        model = factory.create_initialized_model(seed, seed, gain)
        weights = find_weights(model)
        for layer in factory.list_trainable_layers(model):
            values = layer.select_values(weights[layer.weight_name].read())
            samples.setdefault(layer, []).append(values.real.flatten().clone())

    summaries = []
    for layer, layer_samples in samples.items():
        name = None if cell.config.model.is_plain_mlp else layer.name
        histogram = _compute_histogram(torch.cat(layer_samples).double().numpy())
        summaries.append(LayerSummary(layer.fan_in, layer.fan_out, name, histogram))
    return summaries


def _compute_histogram(weights: np.ndarray) -> WeightHistogram | None:
    weights = weights[np.isfinite(weights)]
    if not weights.size:
        return None
    limit = float(np.abs(weights).max()) or 1.0
    densities, _ = np.histogram(weights, HISTOGRAM_BINS, (-limit, limit), density=True)
    return WeightHistogram(float(weights.std()), limit, densities.tolist())
