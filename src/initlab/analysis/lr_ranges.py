"""The learning rates at which an initialiser is close to its own best validation loss.

As in the sensitivity of Wortsman and others (2023), a loss is capped at that of a constant
prediction, and is measured from the best loss.
"""

from dataclasses import dataclass

import numpy as np

from initlab.core.metrics import TEST_LOSS
from initlab.storage.cell_results import CellResults

TOLERANCE = 0.02  # Of the distance from the best loss to the constant predictor's.


@dataclass(frozen=True)
class LearningRateRange:
    low: float
    high: float
    # Whether the range ends there only because the searches did.
    is_low_open: bool
    is_high_open: bool


def find_usable_range(cell: CellResults, margin: float) -> LearningRateRange | None:
    """Without a constant predictor, a loss within `margin` of the best one is usable."""
    curve = cell.search_curves.get("lr")
    if curve is None or not cell.is_paired or not cell.has_learned:
        return None
    best_index = int(curve.losses.argmin())
    best_loss = curve.losses[best_index]
    max_excess = margin * abs(best_loss)
    if cell.baseline:
        max_excess = TOLERANCE * (cell.baseline.scores[TEST_LOSS.name] - best_loss)
    excesses, log_rates = curve.losses - best_loss, np.log(curve.values)

    def find_end(direction: int) -> tuple[float, bool]:
        index = best_index
        while 0 <= index + direction < len(excesses):
            pair = [index, index + direction]
            if excesses[index + direction] > max_excess:
                return float(np.exp(np.interp(max_excess, excesses[pair], log_rates[pair]))), False
            index += direction
        return float(curve.values[index]), True

    (low, is_low_open), (high, is_high_open) = find_end(-1), find_end(1)
    return LearningRateRange(low, high, is_low_open, is_high_open)
