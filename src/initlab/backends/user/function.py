"""Train with the user's function, `train_fn(model, lr=..., seed=...)`."""

import inspect
from numbers import Real
from typing import Any

from torch import nn

from initlab.backends.user.base import Probe, UserCodeBackend
from initlab.core.errors import require
from initlab.core.specs import CellSpec, FitSpec


class FunctionBackend(UserCodeBackend):
    def probe_code(self, cell: CellSpec) -> Probe:
        config = cell.config
        lr_parameter = inspect.signature(config.train_fn).parameters.get("lr")
        if lr_parameter is None:
            return Probe(config.batch, default_lr=None)
        default_lr: Any = lr_parameter.default
        has_default = isinstance(default_lr, Real) and float(default_lr) > 0
        require(
            has_default or config.optimizer.lr != "auto",
            "train_fn's parameter lr needs a positive default, at which the search starts",
        )
        return Probe(config.batch, float(default_lr if has_default else config.optimizer.lr))

    def train_model(self, model: nn.Module, fit_spec: FitSpec) -> Any:
        config = fit_spec.trial.cell.config
        arguments: dict[str, Any] = {"seed": fit_spec.trial.model_seed}
        if not config.optimizer.keeps_user_lr:
            arguments["lr"] = fit_spec.lr
        names = inspect.signature(config.train_fn).parameters
        arguments = {name: value for name, value in arguments.items() if name in names}
        return config.train_fn(model, **arguments, **config.train_fn_arguments)
