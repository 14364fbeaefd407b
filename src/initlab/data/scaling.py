"""Standardisation that is robust to outliers."""

import numpy as np

from initlab.core.dataset import Scaling

TAIL_FRACTION = 0.02
RANGE_MARGIN = 0.5
MAX_Z_SCORE = 5.0


def fit_scaling(values: np.ndarray, train_indices: np.ndarray) -> Scaling:
    """Return the scaling that gives the training rows zero mean and unit variance.

    Values are first clipped to the range between the TAIL_FRACTION quantiles, extended on each side
    by RANGE_MARGIN times its width. For normal data that is about 4 standard deviations.
    """
    train_values = values[train_indices]
    train_values = train_values[~np.isnan(train_values)]
    tail_count = min(max(1, int(TAIL_FRACTION * len(train_values))), (len(train_values) - 1) // 4)
    bound_indices = [tail_count, -1 - tail_count]
    low, high = np.partition(train_values, bound_indices)[bound_indices]
    if low < high:
        margin = RANGE_MARGIN * (high - low)
        low, high = low - margin, high + margin
    else:  # Clipping to the quantiles would make a rare binary feature constant.
        low, high = train_values.min(), train_values.max()

    train_values = train_values.clip(low, high)
    return Scaling(float(low), float(high), train_values.mean(), train_values.std() or 1.0)


def standardize_values(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """A missing value becomes the mean."""
    z_scores = values.clip(scaling.low, scaling.high)
    z_scores -= scaling.mean
    z_scores /= scaling.std
    z_scores[np.isnan(z_scores)] = 0
    return z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE, out=z_scores)
