"""Statistics of independent samples of errors. Lower is better, and divergence is infinity."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats

BOOTSTRAP_RESAMPLES = 2_000
TARGET_POWER = 0.8
CANDIDATE_SIZES = np.unique(np.geomspace(2, 1e7, 3_000).astype(int))
SPENDING_FRACTION = 0.8  # Of the remaining alpha, divided among the expected looks.
PAIRED_SPENDING_FRACTION = 0.9
FINITE_INFINITY = 1e300  # Replaces infinity where arithmetic would produce NaN.


class Estimate(NamedTuple):
    """A point estimate with its confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class WinProbability:
    """The probability that a network of A beats a network of B, with ties counting one half.

    The test and the interval follow Schüürhuis, Konietschke and Brunner (2025). Unlike the U test,
    they do not assume equal variances. Unlike a bootstrap, they give an interval of non-zero width
    for samples that do not overlap.
    """

    value: float
    effective_size: float  # The size of a binomial sample with the same variance.
    min_sample_size: int

    @property
    def p_value(self) -> float:
        """The two-sided p-value for a true probability of 0.5.

        It is at least the sign test's minimum, because a sample with a large variance can fall
        entirely on one side of a sample with a small variance.
        """
        z = abs(2 * self.value - 1) * math.sqrt(self.effective_size)
        return max(float(2 * special.ndtr(-z)), 2.0 ** (1 - self.min_sample_size))

    def compute_interval(self, alpha: float) -> Estimate:
        """Return Wilson's score interval. SciPy's version needs an integer sample size."""
        value, size = self.value, self.effective_size
        z = -float(special.ndtri(alpha / 2))
        center = value + z**2 / (2 * size)
        half_width = z * math.sqrt(value * (1 - value) / size + z**2 / (4 * size**2))
        low = (center - half_width) / (1 + z**2 / size)
        high = (center + half_width) / (1 + z**2 / size)
        return Estimate(value, min(max(low, 0.0), value), max(min(high, 1.0), value))


def compute_mann_whitney_p(a: np.ndarray, b: np.ndarray) -> float:
    """Return the two-sided p-value of the U test as R's wilcox.test does, which the paper used.

    It is exact for two samples under 50 without ties. Otherwise it is the normal approximation with
    tie and continuity corrections. SciPy's default differs for 22 of the paper's 60 values.
    """
    distinct_count = len(np.unique(np.concatenate([a, b])))
    if distinct_count == 1:
        return 1.0
    if distinct_count < len(a) + len(b):
        return float(stats.mannwhitneyu(a, b, method="asymptotic").pvalue)
    u_statistic = int(np.sort(b).searchsorted(a).sum())
    return _compute_tie_free_p(u_statistic, len(a), len(b))


def apply_holm_correction(p_values: Sequence[float], family_size: int | None = None) -> np.ndarray:
    """Return p-values that control the family-wise error rate over `family_size` hypotheses."""
    order = np.argsort(p_values)
    multipliers = (family_size or len(p_values)) - np.arange(len(p_values))
    adjusted = np.maximum.accumulate(np.take(p_values, order) * multipliers)
    return np.minimum(adjusted, 1)[np.argsort(order)]


def estimate_win_probability(a: np.ndarray, b: np.ndarray) -> WinProbability:
    """The effective size matches DeLong's variance estimate.

    It is clamped between the worst case for any two distributions and the case of two equal
    distributions, both at the size of the smaller sample.
    """
    a_win_rates = 1 - _compute_fraction_below(b, a)
    b_loss_rates = _compute_fraction_below(a, b)
    value = float(a_win_rates.mean())
    min_size = min(len(a), len(b))
    effective_size = float(min_size)
    if min_size > 1:
        variance = a_win_rates.var(ddof=1) / len(a) + b_loss_rates.var(ddof=1) / len(b)
        if variance > 1e-18:
            max_size = 3 * min_size**2 / (2 * min_size + 1)
            effective_size = max(effective_size, min(value * (1 - value) / variance, max_size))
    return WinProbability(value, float(effective_size), min_size)


def compute_alpha_fraction(looks: Sequence[int | None], is_paired: bool = False) -> float:
    """Return the fraction of alpha for the last of `looks`. The sum over all looks is below 1.

    This is alpha spending (Lan and DeMets, 1983). Each look divides SPENDING_FRACTION of the
    remaining alpha by the expected number of looks: the rounds that `networks=auto` has left, or
    otherwise the number of looks so far. Paired trials start with very small rounds, which can
    detect only large effects, so their schedule saves more of alpha for the last rounds.
    """
    remaining_fraction = 1.0
    fraction = 0.0
    for look_number, rounds_left in enumerate(looks, 1):
        if is_paired and rounds_left:
            fraction = PAIRED_SPENDING_FRACTION * remaining_fraction / rounds_left**1.5
        else:
            fraction = SPENDING_FRACTION * remaining_fraction / (rounds_left or look_number)
        remaining_fraction -= fraction
    return fraction


def sum_win_probabilities(samples: Sequence[np.ndarray]) -> list[float]:
    """Return, for each sample, the sum of its win probabilities against all `samples`."""
    pooled_values = np.concatenate(samples)
    weights = np.concatenate([np.full(len(sample), 1 / len(sample)) for sample in samples])
    order = pooled_values.argsort()
    sorted_values = pooled_values[order]
    weight_above = np.append(weights[order][::-1].cumsum()[::-1], 0)
    sums = []
    for sample in samples:
        with_ties = weight_above[sorted_values.searchsorted(sample, "left")]
        without_ties = weight_above[sorted_values.searchsorted(sample, "right")]
        sums.append(float(np.mean([with_ties, without_ties])))
    return sums


def estimate_sample_size(
    win_probability: float, difference_alpha: float, equivalence_alpha: float, margin: float
) -> int:
    """Return the cell size that shows a difference or an equivalence with TARGET_POWER.

    This is Noether's formula, with `win_probability` taken as the true value.
    """
    effect = abs(win_probability - 0.5)
    precisions = np.sqrt(6 * CANDIDATE_SIZES)
    difference_power = special.ndtr(effect * precisions + special.ndtri(difference_alpha / 2))
    bound_quantile = special.ndtri(equivalence_alpha / 2)
    near_bound_power = special.ndtr((margin - effect) * precisions + bound_quantile)
    far_bound_power = special.ndtr((margin + effect) * precisions + bound_quantile)
    equivalence_power = near_bound_power + far_bound_power - 1
    is_sufficient = np.maximum(difference_power, equivalence_power) >= TARGET_POWER
    return int(CANDIDATE_SIZES[is_sufficient.argmax() if is_sufficient.any() else -1])


def compute_iqm(sample: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the interquartile mean."""
    return stats.trim_mean(sample, 0.25, axis=axis)


def compute_bootstrap_interval(
    sample: np.ndarray, statistic: Callable[..., np.ndarray], alpha: float
) -> Estimate:
    """Return `statistic` with Hesterberg's expanded percentile interval.

    The bounds are NaN if even the sample's full range has less than 1 - `alpha` coverage.
    """
    size = len(sample)
    finite_sample = np.sort(np.minimum(sample, FINITE_INFINITY))  # Independent of the row order.
    value, low, high = float(statistic(finite_sample, axis=-1)), math.nan, math.nan
    if 2.0 ** (1 - size) <= alpha:
        tail = special.ndtr(math.sqrt(size / (size - 1)) * special.stdtrit(size - 1, alpha / 2))
        with np.errstate(over="ignore", invalid="ignore"):  # In SciPy's unused standard error.
            distribution = stats.bootstrap(
                (finite_sample,),
                statistic,
                n_resamples=BOOTSTRAP_RESAMPLES,
                batch=max(1, 10**6 // size),
                method="percentile",
                rng=np.random.default_rng(0),
            ).bootstrap_distribution
        low = float(np.quantile(distribution, tail, method="lower"))
        high = float(np.quantile(distribution, 1 - tail, method="higher"))
    return Estimate(*(math.inf if x >= FINITE_INFINITY / size else x for x in (value, low, high)))


def assign_group_letters(count: int, different_pairs: Collection[tuple[int, int]]) -> list[str]:
    """Return letters such that two ranks share one unless they are in `different_pairs`."""
    groups = [frozenset(range(count))]
    for first, second in different_pairs:
        split_groups = set()
        for group in groups:
            has_both = first in group and second in group
            split_groups |= {group - {first}, group - {second}} if has_both else {group}
        groups = [group for group in split_groups if not any(group < g for g in split_groups)]
    groups.sort(key=sorted)

    letters = [""] * count
    for group_index, group in enumerate(groups):
        cycle, letter_index = divmod(group_index, 26)
        for rank in group:
            letters[rank] += chr(ord("a") + letter_index) + (str(cycle + 1) if cycle else "")
    return letters


@lru_cache(maxsize=100_000)
def _compute_tie_free_p(u_statistic: int, a_size: int, b_size: int) -> float:
    """Without ties, the p-value depends only on these arguments. SciPy's exact method is slow."""
    # Two samples with this U: element i of `a` exceeds exceeded_counts[i] elements of `b`.
    exceeded_counts = np.clip(u_statistic - b_size * np.arange(a_size), 0, b_size)
    a, b = exceeded_counts - np.linspace(0.25, 0.75, a_size), np.arange(b_size)
    method = "exact" if max(a_size, b_size) < 50 else "asymptotic"
    return float(stats.mannwhitneyu(a, b, method=method).pvalue)


def _compute_fraction_below(sample: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the fraction of `sample` below each of `values`, with ties counting one half."""
    sorted_sample = np.sort(sample)
    left_counts = sorted_sample.searchsorted(values, "left")
    right_counts = sorted_sample.searchsorted(values, "right")
    return (left_counts + right_counts) / (2 * len(sample))
