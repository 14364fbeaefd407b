"""Detect model state that a population would share between its networks."""

import torch
from torch import Tensor, nn

from initlab.backends.dropout import list_dropout_modules, replace_dropout
from initlab.backends.host_state import MODULE_ATTRIBUTES, list_host_state
from initlab.backends.loop import SingleNetwork, record_behavior
from initlab.config.source_hash import compute_source_hash


def is_stateless(model: nn.Module, inputs: Tensor) -> bool:
    """Return whether `model` has no hooks, and changes nothing but its buffers when it runs.

    `nn.Dropout` is exempt, because each stacked network has its own generator for it.
    """
    for parameter in model.parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return False
    for module in model.modules():
        if any(vars(module).get(name) for name in MODULE_ATTRIBUTES if name.endswith("_hooks")):
            return False
    previous_hash = _hash_state(model)
    with replace_dropout(list_dropout_modules(model), lambda _, values: values):
        record_behavior(SingleNetwork(model), inputs)
    return _hash_state(model) == previous_hash


def _hash_state(model: nn.Module) -> str:
    return compute_source_hash([list_host_state(model), torch.get_rng_state(), *model.parameters()])
