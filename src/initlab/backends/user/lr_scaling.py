"""Multiply an optimiser's learning rates by one factor, whatever schedule sets them."""

from typing import Any

from torch.optim import Optimizer


class LearningRateScaler:
    """The factor applies only during the update, so schedulers and hooks see their own values."""

    def __init__(self, optimizer: Optimizer, factor: float) -> None:
        self.optimizer = optimizer
        self.factor = factor
        self.unscaled_rates: list[Any] = []
        optimizer.register_step_pre_hook(self._prepare_step)
        optimizer.register_step_post_hook(lambda *_: self._restore_rates())

    def _prepare_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Lightning runs `training_step` inside `step`, as its closure."""
        closure = kwargs.get("closure")

        def run_closure() -> Any:
            assert closure
            self._restore_rates()
            loss = closure()
            self._scale_rates()
            return loss

        self._restore_rates()  # A subclass's `step` may call its parent's, which is hooked too.
        self._scale_rates()
        return args, kwargs | {"closure": run_closure} if closure else kwargs

    def _scale_rates(self) -> None:
        self.unscaled_rates = [group["lr"] for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"] * self.factor

    def _restore_rates(self) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.unscaled_rates, strict=False):
            group["lr"] = lr
        self.unscaled_rates = []


def get_base_lr(optimizer: Optimizer) -> float | None:
    """Return the first parameter group's learning rate, before any schedule."""
    group = optimizer.param_groups[0]
    lr = group.get("max_lr", group.get("initial_lr", group.get("lr")))
    return float(lr) if lr else None
