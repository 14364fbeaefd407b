from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from initlab.analysis import statistics

samples = st.lists(st.sampled_from([0, 1, 2, 3.5, 1e30, np.inf]), min_size=1, max_size=12).map(
    np.array
)


def estimate_win_interval(a, b):
    return tuple(statistics.estimate_win_probability(a, b).compute_interval(0.05))


def test_u_test_matches_r():
    a = np.arange(20.0)
    assert statistics.compute_mann_whitney_p(a, a + 100) == pytest.approx(1.4509e-11, rel=1e-4)
    # From 50 values, or with a tie, it is the normal approximation.
    big = np.arange(50.0)
    z = (50 * 20 / 2 - 0.5) / np.sqrt(50 * 20 * 71 / 12)
    assert statistics.compute_mann_whitney_p(big, a + 100) == pytest.approx(
        2 * stats.norm.sf(z), rel=1e-9, abs=0
    )
    z = (200 - 0.5) / np.sqrt(400 / 12 * (41 - (20**3 - 20) / (40 * 39)))
    assert statistics.compute_mann_whitney_p(a, a + np.inf) == pytest.approx(
        2 * stats.norm.sf(z), rel=1e-9, abs=0
    )
    assert statistics.compute_mann_whitney_p(a + np.inf, a + np.inf) == 1


@given(st.permutations(range(9)), st.integers(1, 8))
def test_exact_p_equals_permutation_fraction(order, n):
    sums = [abs(sum(c) - 4 * n) for c in combinations(range(9), n)]
    expected = np.mean(np.array(sums) >= abs(sum(order[:n]) - 4 * n))
    assert statistics.compute_mann_whitney_p(
        np.array(order[:n]), np.array(order[n:])
    ) == pytest.approx(expected)


def test_holm_correction_matches_manual_values():
    assert statistics.apply_holm_correction([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx(
        [0.04, 0.09, 0.09, 0.025, 0.9]
    )


@given(samples, samples)
def test_win_probability_counts_pairs_and_is_symmetric(a, b):
    estimate, low, high = estimate_win_interval(a, b)
    assert estimate == pytest.approx(np.mean((a[:, None] < b) + 0.5 * (a[:, None] == b)))
    assert 0 <= low <= estimate <= high <= 1 and high - low > 0.1
    assert estimate_win_interval(b, a) == pytest.approx((1 - estimate, 1 - high, 1 - low))


def test_disjoint_samples_get_wilson_interval():
    wilson = stats.binomtest(20, 20).proportion_ci(method="wilson")
    a = np.arange(20.0)
    assert estimate_win_interval(a, a + 100) == pytest.approx((1, wilson.low, 1))


def assert_covers(hits):
    """Fails if the hits are too few to have come from 95% coverage."""
    assert stats.binomtest(sum(hits), len(hits), 0.95, "less").pvalue > 0.001


@pytest.mark.parametrize(("n", "m"), [(5, 5), (20, 20), (10, 50), (100, 100)])
@pytest.mark.parametrize(("shift", "std"), [(0, 1), (1, 1), (4, 1), (0, 10), (8, 10), (1, 0.1)])
def test_win_probability_interval_has_nominal_coverage(n, m, shift, std):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(shift / np.hypot(1, std))
    sample_pairs = ((rng.normal(0, 1, n), rng.normal(shift, std, m)) for _ in range(1000))
    intervals = [estimate_win_interval(a, b)[1:] for a, b in sample_pairs]
    assert_covers([bool(low <= truth <= high) for low, high in intervals])


@pytest.mark.parametrize("n", [8, 20])
@pytest.mark.parametrize("statistic", [np.median, statistics.compute_iqm])
def test_bootstrap_interval_has_nominal_coverage(n, statistic):
    rng, distribution = np.random.default_rng(0), stats.lognorm(1)
    truth = statistic(distribution.ppf(np.linspace(0, 1, 100_001)[1:-1]))
    intervals = [
        statistics.compute_bootstrap_interval(distribution.rvs(n, rng), statistic, 0.05)[1:]
        for _ in range(600)
    ]
    assert_covers([bool(low <= truth <= high) for low, high in intervals])


def test_bootstrap_of_small_samples_matches_manual_values():
    sample = np.array([1, 2, 3, 4, 5, 9, 1e30, np.inf])
    assert statistics.compute_bootstrap_interval(sample, statistics.compute_iqm, 0.05)[::2] == (
        5.25,
        np.inf,
    )
    assert statistics.compute_bootstrap_interval(sample[:5], np.median, 0.05) == pytest.approx(
        (3, np.nan, np.nan), nan_ok=True
    )


def test_estimated_sample_size_gives_target_power_for_difference():
    rng, n = np.random.default_rng(0), statistics.estimate_sample_size(0.7, 0.005, 0.05, margin=0.1)
    shift = np.sqrt(2) * stats.norm.ppf(0.7)
    p = [
        statistics.compute_mann_whitney_p(rng.normal(0, 1, n), rng.normal(shift, 1, n))
        for _ in range(500)
    ]
    assert 0.72 < np.mean(np.array(p) < 0.005) < 0.9


@given(st.sets(st.sampled_from(list(combinations(range(6), 2)))))
def test_arms_share_letter_unless_different(different):
    letters = statistics.assign_group_letters(6, different)
    assert "a" in letters[0]
    for i, j in combinations(range(6), 2):
        assert bool(set(letters[i]) & set(letters[j])) == ((i, j) not in different)


def test_estimated_sample_size_gives_target_power_for_equivalence():
    rng, n = np.random.default_rng(0), statistics.estimate_sample_size(0.5, 0.005, 0.05, margin=0.1)
    bounds = np.array([estimate_win_interval(*rng.normal(size=(2, n)))[1:] for _ in range(2000)])
    assert 0.76 < np.mean((bounds[:, 0] > 0.4) & (bounds[:, 1] < 0.6)) < 0.86


@given(st.lists(st.none() | st.integers(1, 8), min_size=1, max_size=40), st.booleans())
def test_alpha_spending_sums_to_at_most_one(looks, is_paired):
    fractions = [
        statistics.compute_alpha_fraction(looks[: index + 1], is_paired)
        for index in range(len(looks))
    ]
    assert min(fractions) >= 0 and sum(fractions) <= 1 + 1e-12


@given(st.lists(samples, min_size=1, max_size=5))
def test_summed_win_probabilities_match_pairwise_values(arms):
    expected = [sum(statistics.estimate_win_probability(a, b).value for b in arms) for a in arms]
    assert statistics.sum_win_probabilities(arms) == pytest.approx(expected)
