"""Run a LightningModule's `training_step` as its forward pass, without importing Lightning."""

import inspect
from contextlib import ExitStack
from typing import Any
from unittest import mock

from torch import nn

from initlab.graph.execution import Batch, ModelCall

# These need a Trainer, so they do nothing while `training_step` runs outside of one.
TRAINER_METHODS = (
    *("log", "log_dict", "manual_backward", "clip_gradients"),
    *("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer"),
)


def adapt_batch(model: nn.Module, batch: Batch | None) -> Batch | None:
    """For a LightningModule without `forward`, a batch is the argument of `training_step`."""
    is_step_only = hasattr(model, "training_step") and not is_overridden(model, "forward")
    if batch is None or isinstance(batch, ModelCall) or not is_step_only:
        return batch
    return wrap_training_batch(batch)


def is_overridden(instance: Any, method_name: str) -> bool:
    method = getattr(instance, method_name, None)
    module_name = getattr(method, "__module__", "") or ""
    return method is not None and not module_name.endswith((".core.hooks", ".core.module"))


def wrap_training_batch(batch: Any, optimizer_count: int = 1) -> ModelCall:
    return ModelCall(_run_training_step, batch, optimizer_count)


def _run_training_step(model: Any, batch: Any, optimizer_count: int) -> Any:
    """Run the forward computation of one step, without logging or updating anything."""
    placeholders = [mock.MagicMock() for _ in range(optimizer_count)]
    optimizers = placeholders if optimizer_count > 1 else placeholders[0]
    with ExitStack() as stack:
        for name in TRAINER_METHODS:
            stack.enter_context(mock.patch.object(model, name, create=True))
        for name in ("optimizers", "lr_schedulers"):
            stack.enter_context(mock.patch.object(model, name, return_value=optimizers))
        takes_index = len(inspect.signature(model.training_step).parameters) > 1
        return model.training_step(batch, *[0] * takes_index)
