"""Select a trial's learning rate, gain or both, by the loss on that trial's validation rows.

Every initialiser gets the same search, from the same random starting point. Stage 1 trains a grid
of three values for each hyperparameter. Each later stage trains both neighbours of the best fit:
the midpoint to the next value that was tried, or one more grid step if there is none. The search
ends after stage 2 (five fits for one hyperparameter), unless the best value is still at an edge.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from initlab.core.metrics import TEST_LOSS
from initlab.core.results import FitResult, SearchPoint, SearchResult
from initlab.core.specs import FitSpec, TrialSpec

LR_GRID_RATIO = 4
GAIN_GRID_RATIO = 2
LR_CENTER_FACTOR = 8  # Times `optimizer.usual_lr`. The user's code is searched at its default.
MAX_STAGES = 6
MAX_RELATIVE_LOSS = 0.98  # A fit has learned if its loss is below this fraction of the baseline.

Position = tuple[float, ...]  # For each tuned hyperparameter, in grid steps from its centre.


@dataclass(frozen=True)
class SearchAxis:
    name: str  # A field of `FitSpec`.
    center: float
    ratio: float  # Between adjacent grid values.


class TrialSearch:
    """Train `list_fit_specs()` and call `record_results`, until no fits remain.

    A trial without tuned hyperparameters has a single fit.
    """

    def __init__(self, trial: TrialSpec, baseline_loss: float) -> None:
        """`baseline_loss` is the constant predictor's loss on the validation rows."""
        self.trial = trial
        self.baseline_loss = baseline_loss
        self.axes = _create_axes(trial)
        self.results: dict[Position, FitResult] = {}
        self.stage_count = 0
        self.pending_positions: list[Position] = list(product((-1, 0, 1), repeat=len(self.axes)))

    def list_fit_specs(self) -> list[FitSpec]:
        return [self._create_fit_spec(position) for position in self.pending_positions]

    def record_results(self, results: list[FitResult]) -> None:
        self.results.update(zip(self.pending_positions, results, strict=True))
        self.stage_count += 1
        self.pending_positions = []
        if self.axes and self.stage_count < MAX_STAGES:
            self.pending_positions = self._list_next_positions()

    def get_best_fit(self) -> FitResult:
        return self.results[self._find_best_position()]

    def get_best_fit_spec(self) -> FitSpec:
        return self._create_fit_spec(self._find_best_position())

    def get_search_result(self) -> SearchResult | None:
        if not self.axes:
            return None
        history = []
        for position in sorted(self.results):
            loss = self._get_loss(position)
            history.append(
                SearchPoint(self._get_values(position), None if math.isinf(loss) else loss)
            )
        return SearchResult(self._get_values(self._find_best_position()), tuple(history))

    def _create_fit_spec(self, position: Position) -> FitSpec:
        config, values = self.trial.cell.config, self._get_values(position)
        lr = values.get("lr", config.optimizer.lr)
        gain = values.get("gain", config.init.gain)
        assert lr != "auto" and gain != "auto"
        return FitSpec(self.trial, lr, gain)

    def _get_values(self, position: Position) -> dict[str, float]:
        return {
            axis.name: float(f"{axis.center * axis.ratio**coordinate:.3g}")
            for axis, coordinate in zip(self.axes, position, strict=True)
        }

    def _get_loss(self, position: Position) -> float:
        loss = float(self.results[position].validation_scores.get(TEST_LOSS.name, math.inf))
        return loss if math.isfinite(loss) else math.inf

    def _find_best_position(self) -> Position:
        """Ties, as when all fits diverge, go to the smallest values."""
        return min(self.results, key=lambda position: (self._get_loss(position), position))

    def _list_next_positions(self) -> list[Position]:
        best_position = self._find_best_position()
        has_learned = self._get_loss(best_position) < MAX_RELATIVE_LOSS * self.baseline_loss
        positions = []
        is_at_edge = False
        for axis_index, best_value in enumerate(best_position):
            values = {position[axis_index] for position in self.results}
            lower_values = [value for value in values if value < best_value]
            upper_values = [value for value in values if value > best_value]
            is_at_edge |= not lower_values or not upper_values
            # Until a fit has learned, the best position is noise, so both edges are extended.
            lower, upper = min(values) - 1, max(values) + 1
            if has_learned and lower_values:
                lower = (max(lower_values) + best_value) / 2
            if has_learned and upper_values:
                upper = (min(upper_values) + best_value) / 2
            for value in (lower, upper):
                positions.append(
                    (*best_position[:axis_index], value, *best_position[axis_index + 1 :])
                )
        is_finished = self.stage_count > 1 and has_learned and not is_at_edge
        return [] if is_finished else positions


def count_first_stage_fits(tuned_count: int) -> int:
    return int(3**tuned_count)


def count_usual_fits(tuned_count: int) -> int:
    return count_first_stage_fits(tuned_count) + 2 * tuned_count


def _create_axes(trial: TrialSpec) -> list[SearchAxis]:
    """Shift each grid by up to half a step, so that no initialiser benefits from its alignment."""
    config = trial.cell.config
    if not config.is_tuned:
        return []
    lr_shift, gain_shift = np.random.default_rng(trial.search_seed).uniform(-0.5, 0.5, 2).tolist()
    axes = []
    if config.optimizer.lr == "auto":
        center_factor = LR_CENTER_FACTOR if config.backend == "builtin" else 1
        center = center_factor * config.optimizer.usual_lr * LR_GRID_RATIO**lr_shift
        axes.append(SearchAxis("lr", center, LR_GRID_RATIO))
    if config.init.gain == "auto":
        axes.append(SearchAxis("gain", GAIN_GRID_RATIO**gain_shift, GAIN_GRID_RATIO))
    return axes
