"""Compare two arms by their differences in the trials that both ran.

The test is the t test of a trimmed mean (Tukey and McLaughlin, 1963). From MIN_TRIMMED_SIZE trials
it trims 20% at each end, so a few diverged runs count against their arm but do not decide the mean.
For fewer trials it trims nothing, which is Student's paired t test.

With h values left after trimming g at each end, the degrees of freedom are h - g, not the usual
h - 1. For normal differences, h - 1 rejects up to 1.9 times too often at Holm's small levels.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from initlab.analysis.arms import Arm
from initlab.analysis.statistics import CANDIDATE_SIZES, TARGET_POWER, Estimate
from initlab.core.metrics import STEPS_TO_THRESHOLD

TRIM_FRACTION = 0.2
MIN_TRIMMED_SIZE = 10


@dataclass(frozen=True)
class PairedDifference:
    """The location of (B's error - A's error), so a positive `value` favours A."""

    value: float  # The trimmed mean.
    standard_error: float
    degrees_of_freedom: int
    trial_count: int
    untrimmed_mean: float
    # The typical errors of A and B. None if the differences are logarithms of ratios.
    scales: tuple[float, float] | None

    @property
    def p_value(self) -> float:
        if not self.value or not self.degrees_of_freedom:
            return 1.0
        t_statistic = abs(self.value) / self.standard_error
        return float(2 * special.stdtr(self.degrees_of_freedom, -t_statistic))

    @property
    def is_sign_robust(self) -> bool:
        """Whether the trimmed trials, such as diverged runs, leave the direction unchanged."""
        return self.value * self.untrimmed_mean > 0

    def compute_improvement(self, alpha: float) -> Estimate:
        """Return A's reduction of B's error as a fraction, with its 1 - `alpha` interval."""
        half_width = math.inf
        if self.degrees_of_freedom:
            half_width = -special.stdtrit(self.degrees_of_freedom, alpha / 2) * self.standard_error
        differences = (self.value, self.value - half_width, self.value + half_width)
        return Estimate(*map(self._convert_to_fraction, differences))

    def is_within_margin(self, margin: float, alpha: float) -> bool:
        """Return whether the intervals of both directions lie within ±`margin`."""
        fractions: list[float] = []
        for difference in (self, self.swap_arms()):
            fractions += difference.compute_improvement(alpha)
            fractions.append(difference._convert_to_fraction(difference.untrimmed_mean))
        return all(abs(fraction) < margin for fraction in fractions)

    def swap_arms(self) -> "PairedDifference":
        scales = (self.scales[1], self.scales[0]) if self.scales else None
        return PairedDifference(
            -self.value,
            self.standard_error,
            self.degrees_of_freedom,
            self.trial_count,
            -self.untrimmed_mean,
            scales,
        )

    def estimate_trial_count(
        self, difference_alpha: float, equivalence_alpha: float, margin: float
    ) -> int:
        """Return the trial count that decides with TARGET_POWER, if the estimates are the truth."""
        if not self.degrees_of_freedom or not self.standard_error:
            return self.trial_count + 1
        max_difference = margin * min(self.scales) if self.scales else math.log1p(margin)
        precisions = np.sqrt(CANDIDATE_SIZES / self.trial_count) / self.standard_error
        effect = abs(self.value)
        difference_power = special.ndtr(effect * precisions + special.ndtri(difference_alpha / 2))
        bound_quantile = special.ndtri(equivalence_alpha / 2)
        equivalence_power = special.ndtr((max_difference - effect) * precisions + bound_quantile)
        is_sufficient = np.maximum(difference_power, 2 * equivalence_power - 1) >= TARGET_POWER
        return int(CANDIDATE_SIZES[is_sufficient.argmax() if is_sufficient.any() else -1])

    def _convert_to_fraction(self, difference: float) -> float:
        if self.scales is None:
            return -math.expm1(-difference) if difference > -700 else -math.inf
        if not self.scales[1]:
            return math.copysign(math.inf, difference) if difference else 0.0
        return difference / self.scales[1]


def estimate_paired_difference(a: Arm, b: Arm) -> PairedDifference:
    errors, scales = _pair_errors(a, b)
    if not errors.size:
        return PairedDifference(0.0, math.inf, 0, 0, 0.0, None)
    return _estimate_location(errors, scales)


def list_trial_improvements(a: Arm, b: Arm) -> np.ndarray:
    """Return A's reduction of B's error in each shared trial, as a fraction."""
    errors, scales = _pair_errors(a, b)
    if not errors.size:
        return np.zeros(0)
    convert_to_fraction = _estimate_location(errors, scales)._convert_to_fraction
    return np.array([convert_to_fraction(value) for value in errors[1] - errors[0]])


def _pair_errors(a: Arm, b: Arm) -> tuple[np.ndarray, tuple[float, float] | None]:
    """Return [2, shared trials] and the typical errors, or logarithms and None."""
    _, a_rows, b_rows = np.intersect1d(
        a.cell.network_indices, b.cell.network_indices, return_indices=True
    )
    if not len(a_rows):
        return np.zeros((2, 0)), None
    errors = _replace_diverged_errors(np.stack([a.errors[a_rows], b.errors[b_rows]]), a, b)
    if a.metric.is_fraction and errors.min() >= -1:
        errors += 1  # Compare error rates, not accuracies.
    elif (errors > 0).all():
        return np.log(errors), None
    a_scale, b_scale = (abs(_trim_sample(values).mean()) for values in errors)
    return errors, (a_scale, b_scale)


def _replace_diverged_errors(errors: np.ndarray, a: Arm, b: Arm) -> np.ndarray:
    """A diverged run gets the worst finite error of either arm, or the constant predictor's."""
    candidates = errors[np.isfinite(errors)].tolist()
    if a.metric.name == STEPS_TO_THRESHOLD.name:  # A run above the threshold ranks last.
        candidates = [2 * value for value in candidates]
    for baseline in (a.cell.baseline, b.cell.baseline):
        if baseline and a.metric.name in baseline.scores:
            candidates.append(a.sign * baseline.scores[a.metric.name])
    return np.minimum(errors, max(candidates, default=1.0))


def _estimate_location(errors: np.ndarray, scales: tuple[float, float] | None) -> PairedDifference:
    differences = errors[1] - errors[0]
    size = len(differences)
    trimmed = _trim_sample(differences)
    trim_count = (size - len(trimmed)) // 2
    standard_error = math.inf
    if size > 1:
        winsorized_std = differences.clip(trimmed[0], trimmed[-1]).std(ddof=1)
        # Equal differences of a discrete score, such as accuracy, do not mean zero variance.
        gaps = np.diff(np.unique(errors))
        min_std = gaps.min() / 2 if len(gaps) else 0.0
        sum_of_squares = (size - 1) * max(winsorized_std, min_std) ** 2
        standard_error = math.sqrt(sum_of_squares / (len(trimmed) * (len(trimmed) - 1)))
    return PairedDifference(
        value=float(trimmed.mean()),
        standard_error=float(standard_error),
        degrees_of_freedom=len(trimmed) - max(1, trim_count),
        trial_count=size,
        untrimmed_mean=float(differences.mean()),
        scales=scales,
    )


def _trim_sample(values: np.ndarray) -> np.ndarray:
    """Return the sorted values without the trimmed ones."""
    trim_count = int(TRIM_FRACTION * len(values)) if len(values) >= MIN_TRIMMED_SIZE else 0
    return np.sort(values)[trim_count : len(values) - trim_count]
