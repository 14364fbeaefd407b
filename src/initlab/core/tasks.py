"""The kinds of prediction task. To add one, add an entry to `TASKS`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from initlab.core.metrics import ACCURACY, AMSE, METRICS, Metric


@dataclass(frozen=True)
class Task:
    name: str  # The value of `dataset.task`.
    has_classes: bool
    standardizes_targets: bool
    loss_names: tuple[str, ...]  # The supported losses. The first is the default.
    baseline_description: str  # What the best constant predictor outputs.
    # (train_targets, evaluation_targets, class_count) -> its scores by metric or loss name
    compute_baseline_scores: Callable[[np.ndarray, np.ndarray, int], dict[str, float]]

    @property
    def metrics(self) -> list[Metric]:
        return [
            metric for metric in METRICS.values() if self.has_classes or not metric.requires_classes
        ]


def score_class_frequencies(
    train_targets: np.ndarray, evaluation_targets: np.ndarray, class_count: int
) -> dict[str, float]:
    frequencies = np.bincount(train_targets, minlength=class_count) / len(train_targets)
    squared_error = np.mean(1 - 2 * frequencies[evaluation_targets]) + frequencies @ frequencies
    accuracy = np.mean(evaluation_targets == frequencies.argmax())
    min_frequency = 0.5 / len(train_targets)  # For a class that the training rows lack.
    cross_entropy = -np.log(np.maximum(frequencies, min_frequency)[evaluation_targets]).mean()
    return {
        AMSE.name: float(squared_error),
        ACCURACY.name: float(accuracy),
        "mse": float(squared_error),
        "cross_entropy": float(cross_entropy),
    }


def score_target_mean(
    train_targets: np.ndarray, evaluation_targets: np.ndarray, class_count: int
) -> dict[str, float]:
    squared_error = ((evaluation_targets - train_targets.mean(0)) ** 2).mean(0).sum()
    return {AMSE.name: float(squared_error), "mse": float(squared_error)}


CLASSIFICATION = Task(
    "classification",
    has_classes=True,
    standardizes_targets=False,
    loss_names=("cross_entropy", "mse"),
    baseline_description="the most frequent class",
    compute_baseline_scores=score_class_frequencies,
)
REGRESSION = Task(
    "regression",
    has_classes=False,
    standardizes_targets=True,
    loss_names=("mse",),
    baseline_description="the mean",
    compute_baseline_scores=score_target_mean,
)

TASKS = {task.name: task for task in (CLASSIFICATION, REGRESSION)}
