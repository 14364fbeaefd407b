"""Learning-rate transfer: does the optimal learning rate stay the same as the model grows?

Each trial has an optimum at each size. Their mean on a log scale estimates that size's optimum.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import special

from initlab.analysis.arms import Arm
from initlab.analysis.grid_points import GridPoint, group_lines, list_swept_keys
from initlab.analysis.statistics import Estimate
from initlab.core.search_curves import SearchCurve

MAX_SHIFT = 1.0  # In doublings.
LR_KEY = "optimizer.lr"


@dataclass(frozen=True, eq=False)
class Optimum:
    arm: Arm
    curve: SearchCurve
    log_rates: dict[int, float]  # By trial: log2 of its best learning rate.
    # From rounding to a grid that all trials share. A search shifts its grid at random.
    grid_variance: float
    is_at_edge: bool

    def estimate_lr(self, alpha: float) -> Estimate:
        estimate = _estimate_mean(list(self.log_rates.values()), self.grid_variance, alpha)
        return Estimate(*(2**value for value in estimate))


@dataclass(frozen=True)
class Transfer:
    """One initialiser's optima, at each value of the size `key`."""

    title: str
    key: str
    label: str
    optima: dict[float, Optimum]  # In ascending order of size.
    is_stable: bool | None  # Whether it stays within a factor of 2. None if that is undecided.


def find_transfers(points: list[GridPoint]) -> list[Transfer]:
    """A size is the depth, the width or any whole-number argument of the model."""
    transfers = []
    for key in list_swept_keys(points):
        is_size = key in ("depth", "width") or key.startswith("model.")
        if not is_size or not all(type(point.values.get(key)) is int for point in points):
            continue
        for title, lines in group_lines(points, [key, LR_KEY]).items():
            for label, line in lines.items():
                arms_by_size = defaultdict(list)
                for point in sorted(line, key=lambda point: point.values[key]):
                    arms_by_size[point.values[key]].append(point.arm)
                optima = {s: x for s, arms in arms_by_size.items() if (x := _find_optimum(arms))}
                if len(optima) > 1:
                    is_stable = _test_stability(list(optima.values()), line[0].arm.alpha)
                    transfers.append(Transfer(title, key, label, optima, is_stable))
    return transfers


def _find_optimum(arms: list[Arm]) -> Optimum | None:
    """`arms` is one tuned arm, or one arm for each of several fixed learning rates."""
    for arm in arms:
        cell = arm.cell
        if "lr" in cell.search_curves and "lr" in cell.hyperparameters and cell.has_learned:
            rates = zip(cell.network_indices.tolist(), cell.hyperparameters["lr"], strict=True)
            log_rates = {index: math.log2(lr) for index, lr in rates}
            curve = cell.search_curves["lr"]
            is_at_edge = curve.losses.argmin() in (0, len(curve.losses) - 1)
            return Optimum(arm, curve, log_rates, 0.0, is_at_edge)

    arms = [arm for arm in arms if isinstance(arm.cell.settings.get(LR_KEY), int | float)]
    if len(arms) < 3 or not any(arm.has_learned and not arm.has_all_diverged for arm in arms):
        return None
    arms.sort(key=lambda arm: arm.cell.settings[LR_KEY])
    grid = np.log2([arm.cell.settings[LR_KEY] for arm in arms])
    errors = np.array([arm.errors[: min(len(x.cell) for x in arms)] for arm in arms])
    medians = np.median(errors, 1)
    log_rates = dict(enumerate(grid[errors.argmin(0)].tolist()))
    is_at_edge = medians.argmin() in (0, len(grid) - 1)
    curve = SearchCurve(2**grid, medians * arms[0].sign)
    return Optimum(arms[0], curve, log_rates, float(np.diff(grid).max() ** 2 / 12), is_at_edge)


def _test_stability(optima: list[Optimum], alpha: float) -> bool | None:
    """Stable needs every pair within the factor. Unstable needs one outside, after Bonferroni."""
    pairs = list(combinations(optima, 2))
    is_stable = not any(optimum.is_at_edge for optimum in optima)
    for first, second in pairs:
        trials = sorted(first.log_rates.keys() & second.log_rates.keys())
        shifts = [second.log_rates[trial] - first.log_rates[trial] for trial in trials]
        variance = first.grid_variance + second.grid_variance
        _, low, high = _estimate_mean(shifts, variance, alpha / len(pairs))
        if low > MAX_SHIFT or high < -MAX_SHIFT:
            return False
        _, low, high = _estimate_mean(shifts, variance, 2 * alpha)  # Two one-sided tests.
        is_stable &= low > -MAX_SHIFT and high < MAX_SHIFT
    return True if is_stable else None


def _estimate_mean(values: list[float], extra_variance: float, alpha: float) -> Estimate:
    mean = float(np.mean(values))
    if len(values) < 3:
        return Estimate(mean, -math.inf, math.inf)
    # A search resolves one doubling, so equal values do not mean zero variance.
    variance = max(float(np.var(values, ddof=1)), 1 / 12) / len(values) + extra_variance
    half_width = float(-special.stdtrit(len(values) - 1, alpha / 2)) * math.sqrt(variance)
    return Estimate(mean, mean - half_width, mean + half_width)
