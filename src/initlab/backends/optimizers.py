"""torch optimisers over parameters that stack many networks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from initlab.backends.stack import NetworkStack
from initlab.core.config import OptimizerConfig
from initlab.core.errors import InputError, require
from initlab.core.imports import get_parameter_names, resolve_target

# These update each element independently, so stacked networks do not interact. Their updates are
# proportional to the learning rate, so each network can have a different one.
ELEMENTWISE_OPTIMIZERS = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
)


class PopulationOptimizer:
    """Applies a different learning rate to each network of a stack, and their common schedule.

    Unless there is one constant learning rate, the torch optimiser steps with a learning rate of 1.
    Each network is then interpolated between its previous and its new values by its own learning
    rate, which is a tensor on the device.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        stack: NetworkStack,
        learning_rates: Sequence[float],
        step_count: int,
    ) -> None:
        self.parameters = stack.parameters
        self.step_count = step_count
        self.has_schedule = config.schedule != "constant"
        self.interpolates = self.has_schedule or len(set(learning_rates)) > 1
        self.optimizer = build_optimizer(
            config, self.parameters, 1.0 if self.interpolates else learning_rates[0]
        )
        if self.interpolates:
            self.initial_lrs = self.parameters[0].real.new_tensor(learning_rates)
            self.current_lrs = self.initial_lrs.clone()
            self.aligned_lrs = [stack.align_to(self.current_lrs, p) for p in self.parameters]
            self.previous_values = [parameter.detach().clone() for parameter in self.parameters]
        self.step_index = torch.zeros((), dtype=torch.float64, device=self.parameters[0].device)

    @torch.no_grad()
    def step(self) -> None:
        if not self.interpolates:
            self.optimizer.step()
            return
        if self.has_schedule:  # The cosine schedule.
            lr_factor = (1 + torch.cos(self.step_index * (math.pi / self.step_count))) / 2
            torch.mul(self.initial_lrs, lr_factor, out=self.current_lrs)
            self.step_index += 1
        torch._foreach_copy_(self.previous_values, self.parameters)
        self.optimizer.step()
        for parameter, previous_value, lrs in zip(
            self.parameters, self.previous_values, self.aligned_lrs, strict=True
        ):
            torch.lerp(previous_value, parameter, lrs.to(parameter.dtype), out=parameter)

    def list_state_tensors(self) -> list[Tensor]:
        values = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = [value for value in values if isinstance(value, Tensor)]
        return [*tensors, self.step_index] if self.has_schedule else tensors


def build_optimizer(
    config: OptimizerConfig, parameters: list[Tensor], lr: float
) -> optim.Optimizer:
    optimizer_class = resolve_target(config.target, "optimizer")
    supported_names = ", ".join(supported.__name__ for supported in ELEMENTWISE_OPTIMIZERS)
    require(
        optimizer_class in ELEMENTWISE_OPTIMIZERS,
        f"optimizer._target_ must be one of torch.optim's {supported_names}",
    )
    parameter_names = get_parameter_names(optimizer_class)
    for key in config.arguments:
        require(
            key in parameter_names,
            f"optimizer.{key} is not an argument of {optimizer_class.__name__}",
        )

    arguments: dict[str, Any] = {"lr": lr, "weight_decay": config.weight_decay}
    if config.momentum is not None and "betas" in parameter_names:
        arguments["betas"] = (config.momentum, 0.999)
    elif config.momentum:
        arguments["momentum"] = config.momentum
    is_fused = optimizer_class in (optim.Adam, optim.AdamW) and not parameters[0].is_meta
    arguments["fused" if is_fused else "foreach"] = True
    if parameters[0].is_cuda and "capturable" in parameter_names:
        arguments["capturable"] = True  # It keeps its step count on the GPU.
    try:
        return optimizer_class(parameters, **arguments | config.arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"invalid arguments for optimizer={config.name}: {error}") from error


def validate_optimizer_arguments(config: OptimizerConfig) -> None:
    build_optimizer(config, [torch.zeros(1)], config.usual_lr)
