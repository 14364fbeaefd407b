"""How fast the validation loss falls: the metric `steps_to_threshold`."""

import math
from collections.abc import Sequence

import numpy as np

from initlab.core.metrics import TEST_LOSS
from initlab.storage.cell_results import CellResults

THRESHOLD_QUANTILE = 0.9
MIN_HEALTHY_PROGRESS = 0.5  # Of the best cell's improvement over a constant prediction.
FINAL_FRACTION = 0.3
MIN_FINAL_DECREASE = 0.05  # Over the last FINAL_FRACTION of the steps, relative to the loss.


def has_validation_losses(cell: CellResults) -> bool:
    return cell.training is not None and cell.training.validation_losses is not None


def compute_default_threshold(cells: Sequence[CellResults]) -> float | None:
    """Return the lowest loss that every healthy cell reaches in 90% of its finite trials."""
    best_losses = {}
    for cell in cells:
        if not cell.training or cell.training.validation_losses is None:
            return None
        losses = np.nan_to_num(cell.training.validation_losses, nan=np.inf).min(1)
        if np.isfinite(losses).any():
            best_losses[cell] = losses[np.isfinite(losses)]
    if not best_losses:
        return None
    medians = {cell: float(np.median(losses)) for cell, losses in best_losses.items()}
    best_median = min(medians.values())
    max_median = best_median + MIN_HEALTHY_PROGRESS * (_get_start_loss(cells) - best_median)
    threshold = max(
        float(np.quantile(losses, THRESHOLD_QUANTILE))
        for cell, losses in best_losses.items()
        if medians[cell] <= max(max_median, best_median)
    )
    unit = 10.0 ** (math.floor(math.log10(abs(threshold) or 1)) - 2)
    return float(f"{math.ceil(threshold / unit) * unit:.3g}")


def compute_steps_to_threshold(cell: CellResults, threshold: float) -> np.ndarray:
    """Interpolate between the two validations around the first crossing. Infinity if none."""
    assert cell.training and cell.training.validation_curve
    assert cell.training.validation_losses is not None
    all_steps = np.array(cell.training.validation_curve.steps)
    result = np.full(len(cell), np.inf)
    for row, all_losses in enumerate(cell.training.validation_losses):
        steps, losses = all_steps[~np.isnan(all_losses)], all_losses[~np.isnan(all_losses)]
        if not (losses <= threshold).any():
            continue
        index = int((losses <= threshold).argmax())
        result[row] = steps[index]
        if index:
            values = np.array([losses[index - 1], threshold, losses[index]])
            before, level, after = np.log(values) if values.min() > 0 else values
            fraction = (before - level) / (before - after)
            result[row] = math.ceil(steps[index - 1] + fraction * (steps[index] - steps[index - 1]))
    return result


def is_still_improving(cell: CellResults) -> bool:
    """Whether the median validation loss, or else the training loss, was falling at the end."""
    curve = cell.training and (cell.training.validation_curve or cell.training.train_curve)
    if not curve or len(curve.steps) < 3:
        return False
    steps, losses = np.array(curve.steps), curve.quartiles[1]
    earlier_loss = np.interp((1 - FINAL_FRACTION) * steps[-1], steps, losses)
    final_loss = np.median(losses[steps > 0.95 * steps[-1]])
    return bool(earlier_loss - final_loss > MIN_FINAL_DECREASE * abs(final_loss))


def _get_start_loss(cells: Sequence[CellResults]) -> float:
    """Return the constant predictor's loss, or else the highest median at the first validation."""
    losses = []
    for cell in cells:
        assert cell.training and cell.training.validation_curve
        if cell.baseline and TEST_LOSS.name in cell.baseline.scores:
            return cell.baseline.scores[TEST_LOSS.name]
        losses.append(cell.training.validation_curve.quartiles[1, 0])
    return float(np.nan_to_num(losses, nan=-np.inf).max())
