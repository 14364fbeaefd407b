"""Find the built-in initialisers that leave a model without findings."""

import copy
import math
from dataclasses import replace
from functools import cache

import torch
import yaml
from torch import Tensor, nn

from initlab.config.files import CONFIG_DIRECTORY
from initlab.core.config import InitConfig
from initlab.core.errors import InputError
from initlab.diagnostics.findings import THRESHOLDS, compute_gradient_ratio, list_findings
from initlab.diagnostics.measurement import ModelMeasurement, measure_model
from initlab.diagnostics.objective import Objective
from initlab.graph.execution import Batch, preserve_rng_state
from initlab.graph.tracing import trace_layers
from initlab.init.initializer import Initializer

# If they are about equally well scaled, the earlier one is recommended.
CANDIDATE_NAMES = ("he", "lecun", "lsuv", "orthogonal", "kumar", "fixup", "gpt2")
IMBALANCE_RESOLUTION = 1.0  # In decades.
# A remedy must pass with a margin, because a model near the threshold learns only slowly.
STRICT_THRESHOLDS = replace(THRESHOLDS, min_gradient_ratio=20 * THRESHOLDS.min_gradient_ratio)


@preserve_rng_state()
def find_remedies(model: nn.Module, batch: Batch, objective: Objective) -> list[str]:
    """Return the names of the initialisers, with the best-scaled result first."""
    graph = trace_layers(model, batch)
    imbalances = {}
    for name in CANDIDATE_NAMES:
        candidate = copy_model(model)
        torch.default_generator.manual_seed(0)
        try:
            initializer = Initializer(_load_config(name))
            initializer.initialize_model(candidate, batch, None, lambda _: graph)
        except InputError:  # It does not apply to this model.
            continue
        measurement = measure_model(candidate, batch, objective)
        if not list_findings(measurement, STRICT_THRESHOLDS):
            imbalances[name] = _measure_imbalance(measurement) // IMBALANCE_RESOLUTION
    return sorted(imbalances, key=imbalances.__getitem__)


def copy_model(model: nn.Module) -> nn.Module:
    """`deepcopy` rejects a computed tensor, as `weight_norm` keeps in an attribute."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tensors = [x for x in attributes if isinstance(x, Tensor) and not x.is_leaf]
    with torch.inference_mode(False):
        return copy.deepcopy(model, {id(x): x.detach().clone() for x in tensors})


def _measure_imbalance(model: ModelMeasurement) -> float:
    """Return the decades by which the activations, the gradients and the output are off scale."""
    stds = [x.input_std for x in model.layers if x.input_std > 0 and not x.node.residual]
    imbalance = max((abs(math.log10(std)) for std in stds), default=0)
    imbalance += abs(math.log10(compute_gradient_ratio(model.gradient_layers)))
    return imbalance + (math.log10(model.output_rms) if model.output_rms > 1 else 0)


@cache
def _load_config(name: str) -> InitConfig:
    """Read the initialiser's file directly, because importing Hydra takes longer than all else."""
    values = yaml.safe_load((CONFIG_DIRECTORY / "init" / f"{name}.yaml").read_text("utf-8"))
    target, unit_variance = values.pop("_target_"), values.pop("unit_variance", False)
    return InitConfig(name, None, target, values, [], [], unit_variance)
