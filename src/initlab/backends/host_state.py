"""The state of a model that is neither a parameter nor a buffer."""

import random

import numpy as np
import torch
from torch import nn

from initlab.config.source_hash import compute_source_hash

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def list_host_state(model: nn.Module) -> list[object]:
    """Return the state of Python's and NumPy's generators, and each module's own attributes."""
    state: list[object] = [hash(random.getstate()[1]), np.random.get_state()]
    for module in model.modules():
        attributes = {k: v for k, v in vars(module).items() if k not in MODULE_ATTRIBUTES}
        state += [type(module), attributes]
    return state


def hash_host_state(
    model: nn.Module, device: torch.device, seen_tensors: list[torch.Tensor]
) -> str:
    """A replay repeats a change to a tensor's values, but not its replacement by another."""
    state = list_host_state(model)
    for module in model.modules():
        state += [module._buffers, module._forward_hooks, module._forward_pre_hooks]
    state += [parameter._backward_hooks for parameter in model.parameters()]
    if device.type != "cpu":
        state.append(torch.get_rng_state().numpy())
    return compute_source_hash(state, seen_tensors=seen_tensors)
