"""Run a model on a batch without side effects."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from initlab.core.errors import require

# A tensor, a tuple of positional arguments or a mapping of keyword arguments; or a `ModelCall`.
Batch = Any


class ModelCall(NamedTuple):
    """A batch that is run as `function(model, inputs, argument)`, not by the model's `forward`."""

    function: Callable[[Any, Any, Any], Any]
    inputs: Any
    argument: Any


def copy_batch(batch: Batch) -> Batch:
    """Return a copy, because a model may modify its input in place."""
    if isinstance(batch, ModelCall):
        return batch._replace(inputs=copy_batch(batch.inputs))
    if isinstance(batch, Mapping):
        batch = dict(batch)
    return tree_map_only(
        (Tensor, np.ndarray), lambda values: torch.as_tensor(values).detach().clone(), batch
    )


def call_model(model: nn.Module, batch: Batch) -> Any:
    if isinstance(batch, ModelCall):
        return batch.function(model, batch.inputs, batch.argument)
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if type(batch) in (tuple, list) else model(batch)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(list(gpu_indices)):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def isolate_model(model: nn.Module, is_training: bool) -> Iterator[None]:
    """Set the mode. Afterwards, restore the modes, attributes, buffers and global generators."""
    saved_modules = [(m, dict(vars(m)), dict(m._buffers)) for m in model.modules()]
    saved_buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with preserve_rng_state():
            model.train(is_training)
            yield
    finally:
        for module, attributes, buffers in saved_modules:
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                module._buffers[name] = buffer
        for buffer, values in saved_buffers:
            # An expanded buffer cannot be written. `.data` keeps a pending backward pass valid.
            if buffer.layout == torch.strided and 0 not in buffer.stride():
                buffer.data.copy_(values)


def materialize_model(model: nn.Module, batch: Batch | None) -> None:
    """Allocate the parameters of lazy layers by a forward pass, and reject the meta device."""
    tensors = [*model.parameters(), *model.buffers()]
    require(
        not any(tensor.is_meta for tensor in tensors),
        "the model is on the meta device, so it has no values to set. Call "
        "model.to_empty(device=...), and then reset_parameters() on each submodule that has it.",
    )
    if not any(map(nn.parameter.is_lazy, tensors)):
        return
    require(batch is not None, "a model with lazy layers needs batch=, a batch of inputs")
    previous_modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            call_model(model.eval(), copy_batch(batch))
    finally:
        for module, is_training in previous_modes.items():
            module.training = is_training
