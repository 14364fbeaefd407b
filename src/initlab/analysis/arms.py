"""An arm is one cell's results within a comparison, scored by one metric."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from initlab import initializers
from initlab.analysis import paper
from initlab.analysis.convergence import compute_steps_to_threshold
from initlab.analysis.statistics import Estimate, compute_bootstrap_interval, compute_iqm
from initlab.core.metrics import STEPS_TO_THRESHOLD, Metric
from initlab.core.settings import format_value
from initlab.storage.cell_results import CellResults

# Readers associate "xavier" with torch's xavier_uniform_, which the paper calls "nox".
AMBIGUOUS_NAME_HINTS = {"xavier": "±1/√n", "nox": "Glorot uniform"}
DISPLAY_ORDER = [
    *paper.DATASETS,
    *paper.ACTIVATIONS,
    *paper.INITIALIZERS,
    "paper",
    "sgd",
    "momentum",
]


@dataclass(frozen=True, eq=False)
class Arm:
    name: str  # As in the CSV files, such as "he (gain=2)".
    family: str  # The name without qualifiers, such as "he".
    family_label: str  # The family's display name.
    cell: CellResults
    metric: Metric
    alpha: float
    loss_threshold: float | None = None  # None if its table has no validation curves.

    @property
    def label(self) -> str:
        return self.family_label + self.name.removeprefix(self.family)

    @property
    def sign(self) -> int:
        return -1 if self.metric.greater_is_better else 1

    @cached_property
    def errors(self) -> np.ndarray:
        """The scores times `sign`, so that lower is better. A diverged network is infinity."""
        scores = self.cell.scores.get(self.metric.name, np.nan)  # A diverged run may lack it.
        if self.metric.name == STEPS_TO_THRESHOLD.name and self.loss_threshold is not None:
            scores = compute_steps_to_threshold(self.cell, self.loss_threshold)
        return np.where(self.cell.diverged | ~np.isfinite(scores), np.inf, self.sign * scores)

    @cached_property
    def median(self) -> Estimate:
        return self._estimate_statistic(np.median)

    @cached_property
    def iqm(self) -> Estimate:
        return self._estimate_statistic(compute_iqm)

    @property
    def diverged_count(self) -> int:
        return int(np.isinf(self.errors).sum())

    @property
    def has_all_diverged(self) -> bool:
        return self.diverged_count == len(self.cell)

    @property
    def has_learned(self) -> bool:
        return self.cell.has_learned

    def _estimate_statistic(self, statistic: Callable[..., np.ndarray]) -> Estimate:
        estimate = compute_bootstrap_interval(self.errors, statistic, self.alpha)
        if self.sign > 0:
            return estimate
        return Estimate(-estimate.value, -estimate.high, -estimate.low)


def get_family_label(family: str, cell: CellResults, comparison_key: str) -> str:
    if "." in comparison_key or comparison_key == "seed":  # The value alone is not descriptive.
        return f"{comparison_key}={family}"
    if family not in AMBIGUOUS_NAME_HINTS:
        return family
    # A results file may use these names for other formulas.
    is_builtin = cell.settings.get("init.scale") == getattr(initializers, f"{family}_").scale
    if is_builtin or paper.get_published_median(cell):
        return f"{family} ({AMBIGUOUS_NAME_HINTS[family]})"
    return family


def get_sort_key(value: object) -> tuple[int, list[tuple[float, str]]]:
    """Sort the paper's names in the paper's order, and then other values in natural order."""
    if isinstance(value, int | float):
        return 0, [(value, "")]
    rank = DISPLAY_ORDER.index(value) if value in DISPLAY_ORDER else len(DISPLAY_ORDER)
    tokens = re.findall(r"(\d+\.?\d*)|(\D+)", format_value(value).strip("[]"))
    return rank, [(float(number or -1), text) for number, text in tokens]
