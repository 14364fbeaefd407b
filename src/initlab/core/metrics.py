"""The metrics that score a trained network. To add one, add an entry to `METRICS`.

Each `sum_*` function takes `outputs` as [networks, outputs, rows], and `targets` in that shape or
as [outputs, rows]. It returns each network's sum over the rows, which is divided by their count.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from initlab.core.errors import InputError, require
from initlab.core.losses import Loss

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Metric:
    name: str  # The value of `metric=`, and the column name in stored studies and CSV files.
    label: str
    greater_is_better: bool
    sum_rows: Callable[[Tensor, Tensor, Loss], Tensor] | None = None  # None for a results file.
    requires_classes: bool = False
    is_fraction: bool = False  # Whether it lies in [0, 1] and is displayed as a percentage.
    definition: str = ""
    failure_label: str = "diverged"  # What an infinite score means.
    number_format: str = "#.4g"

    def format_score(self, score: float) -> str:
        if math.isinf(score):
            return self.failure_label
        if self.is_fraction and 0 <= score <= 1:
            return f"{score:.2%}"
        return f"{score:{self.number_format}}"


def sum_squared_errors(outputs: Tensor, targets: Tensor, loss: Loss) -> Tensor:
    """Under cross-entropy the predictions are probabilities, which gives the Brier score."""
    errors = loss.predict_targets(outputs.double()) - targets.double()
    return errors.square().sum((1, 2))


def sum_correct_predictions(outputs: Tensor, targets: Tensor, loss: Loss) -> Tensor:
    """Equivalent to comparing argmax indices, but faster. Non-finite outputs count as wrong."""
    largest_outputs = outputs.amax(1, keepdim=True)
    # Class i has the weight class_count - i, so that the first of several tied outputs is chosen.
    class_weights = outputs.new_ones(outputs.shape[1]).long().cumsum(0).flip(0)[:, None].to(outputs)
    predicted_weights = ((outputs == largest_outputs) * class_weights).amax(1)
    expected_weights = (targets * class_weights).sum(-2)
    is_correct = (predicted_weights == expected_weights) & largest_outputs[:, 0].isfinite()
    return is_correct.sum(1)


def sum_losses(outputs: Tensor, targets: Tensor, loss: Loss) -> Tensor:
    return loss(outputs.double(), targets.double())[0]


AMSE = Metric(
    "amse",
    "AMSE",
    greater_is_better=False,
    sum_rows=sum_squared_errors,
    definition="squared error summed over outputs and averaged over test rows",
)
ACCURACY = Metric(
    "accuracy",
    "accuracy",
    greater_is_better=True,
    sum_rows=sum_correct_predictions,
    requires_classes=True,
    is_fraction=True,
)
TEST_LOSS = Metric("test_loss", "test loss", greater_is_better=False, sum_rows=sum_losses)

METRICS = {metric.name: metric for metric in (AMSE, ACCURACY, TEST_LOSS)}

# The default of `metric=` without paired trials. A network has diverged if its value is not finite.
DEFAULT_METRIC = AMSE
VALIDATION_LOSS = Metric("val_loss", "validation loss", greater_is_better=False)
RMSE = Metric("rmse", "RMSE", False, definition="root mean squared error, in the target's units")
STEPS_TO_THRESHOLD = Metric(
    "steps_to_threshold",
    "steps to threshold",
    greater_is_better=False,
    definition="number of steps until the validation loss reaches loss_threshold",
    failure_label="not reached",
    number_format=",.0f",
)
KNOWN_METRICS = METRICS | {metric.name: metric for metric in (VALIDATION_LOSS, STEPS_TO_THRESHOLD)}

# The direction of any other metric is known only for these exact names, after a split's name.
GREATER_IS_BETTER_NAMES = ("accuracy", "acc", "auc", "auroc", "f1", "r2", "reward", "psnr")
LOWER_IS_BETTER_NAMES = ("loss", "error", "amse", "mse", "rmse", "mae", "nll", "perplexity")
SPLIT_PREFIX = re.compile(r"^(training|train|validation|valid|val|eval|test)[ /_.-]?")


def reject_reversed_metric(name: str | None, greater_is_better: bool | None) -> None:
    """In a study, the built-in metrics have a fixed direction. Only a results file may differ."""
    if name is None or name in KNOWN_METRICS:
        metric = resolve_metric(name or TEST_LOSS.name)
        require(
            greater_is_better in (None, metric.greater_is_better),
            f"higher_is_better={greater_is_better} contradicts metric={name or 'null'}",
        )


def resolve_metric(name: str, greater_is_better: bool | None = None) -> Metric:
    """Return the metric `name`. `greater_is_better` is the setting `higher_is_better`."""
    if metric := KNOWN_METRICS.get(name):
        if greater_is_better is None:
            return metric
        return replace(metric, greater_is_better=greater_is_better)
    if greater_is_better is None:
        base_name = SPLIT_PREFIX.sub("", name.strip().casefold())
        if base_name not in (*GREATER_IS_BETTER_NAMES, *LOWER_IS_BETTER_NAMES):
            raise InputError(
                f"the direction of {name!r} is unknown. Add higher_is_better=true or "
                "higher_is_better=false."
            )
        greater_is_better = base_name in GREATER_IS_BETTER_NAMES
    return Metric(name, label=name, greater_is_better=greater_is_better)
