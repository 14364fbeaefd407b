"""Combine the hyperparameter searches of many trials into one curve of the validation loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from initlab.core.results import SearchResult

POINTS_PER_DOUBLING = 2


@dataclass(frozen=True, eq=False)
class SearchCurve:
    values: np.ndarray  # Of one hyperparameter, ascending.
    losses: np.ndarray  # The mean over trials, which is geometric if all are positive.

    @property
    def best_value(self) -> float:
        return float(self.values[self.losses.argmin()])


def compute_search_curve(
    searches: Sequence[SearchResult], key: str, max_loss: float
) -> SearchCurve:
    """Interpolate each trial's loss against `key` ("lr" or "gain") on log scales, and average.

    A fit that diverged counts as `max_loss`, so a value at which some trials diverge is not the
    minimum. The curve spans the values between the trials' median lowest and highest value.
    """
    trial_curves = [_compute_trial_curve(search, key, max_loss) for search in searches]
    uses_logarithm = all((losses > 0).all() for _, losses in trial_curves)
    if uses_logarithm:
        trial_curves = [(log_values, np.log(losses)) for log_values, losses in trial_curves]
    start = np.median([log_values[0] for log_values, _ in trial_curves])
    stop = np.median([log_values[-1] for log_values, _ in trial_curves])
    indices = np.arange(round(start * POINTS_PER_DOUBLING), round(stop * POINTS_PER_DOUBLING) + 1)
    grid = indices / POINTS_PER_DOUBLING
    means = np.mean([np.interp(grid, *curve) for curve in trial_curves], axis=0)
    values = np.array([float(f"{value:.2g}") for value in 2**grid])
    return SearchCurve(values, np.exp(means) if uses_logarithm else means)


def _compute_trial_curve(
    search: SearchResult, key: str, max_loss: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return log2 of the values, and their losses, minimised over the other hyperparameter."""
    best_losses: dict[float, float] = {}
    for point in search.history:
        loss = max_loss if point.score is None else min(point.score, max_loss)
        value = point.values[key]
        best_losses[value] = min(best_losses.get(value, math.inf), loss)
    values, losses = np.array(sorted(best_losses.items())).T
    return np.log2(values), losses
