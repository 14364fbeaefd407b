"""The paired test, on simulated losses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import make_analysis_config, make_results

from initlab.analysis.grouping import build_tables
from initlab.analysis.paired import MIN_TRIMMED_SIZE, _estimate_location
from initlab.core.metrics import ACCURACY, TEST_LOSS
from initlab.core.results import BaselineScores
from initlab.report.answers import build_answer

CONFIG = make_analysis_config()
BASELINE_LOSS = 2.3
BASELINE = BaselineScores({"amse": BASELINE_LOSS, "test_loss": BASELINE_LOSS}, row_count=1_000)


def make_table(a_losses, b_losses):
    cells = [
        make_results(name, losses, is_paired=True, baseline=BASELINE)
        for name, losses in (("a", a_losses), ("b", b_losses))
    ]
    return build_tables(cells, CONFIG, TEST_LOSS)[0]


def sample_losses(rng, size, log_advantage, divergence_rate=0.0):
    """Both arms share each trial's difficulty. Arm A diverges at `divergence_rate`."""
    difficulty = rng.normal(np.log(0.1), 0.3, size)
    a_losses, b_losses = np.exp(difficulty + rng.normal([[-log_advantage], [0]], 0.2, (2, size)))
    return np.where(rng.random(size) < divergence_rate, np.inf, a_losses), b_losses


@given(st.integers(2, 9), st.integers(0, 99))
def test_small_samples_get_students_paired_t_test(size, seed):
    a_losses, b_losses = sample_losses(np.random.default_rng(seed), size, 0.1)
    gaps = np.diff(np.sort(np.log([*a_losses, *b_losses])))
    expected = stats.ttest_rel(np.log(b_losses), np.log(a_losses))
    (pair,) = make_table(a_losses, b_losses).pairs
    if np.log(b_losses / a_losses).std(ddof=1) < gaps.min() / 2:  # The variance has a lower bound.
        assert pair.difference.p_value > expected.pvalue
    else:
        assert pair.difference.p_value == pytest.approx(expected.pvalue)
        assert pair.improvement[1:] == pytest.approx(
            1 - np.exp(-np.array(expected.confidence_interval()))
        )


@pytest.mark.parametrize(("size", "degrees_of_freedom"), [(10, 4), (20, 8), (60, 24)])
def test_larger_samples_get_scipys_trimmed_t_statistic(size, degrees_of_freedom):
    a_losses, b_losses = sample_losses(np.random.default_rng(0), size, 0.1)
    differences = np.log(b_losses / a_losses)
    # Against a sample without variance, Yuen's two-sample test is the one-sample test.
    statistic = stats.ttest_ind(differences, np.zeros(size), equal_var=False, trim=0.2).statistic
    mean = stats.trim_mean(differences, 0.2)
    bounds = np.array(stats.t.interval(0.95, degrees_of_freedom, mean, mean / statistic))
    (pair,) = make_table(a_losses, b_losses).pairs
    assert pair.improvement[1:] == pytest.approx(1 - np.exp(-bounds))
    assert pair.swap_arms().improvement.value == pytest.approx(1 - 1 / (1 - pair.improvement.value))


def test_trimmed_test_keeps_its_level_at_the_smallest_size():
    samples = np.random.default_rng(0).normal(size=(20_000, 2, MIN_TRIMMED_SIZE))
    p_values = np.array([_estimate_location(errors, None).p_value for errors in samples])
    assert (p_values < 0.04).mean() <= 0.04 and (p_values < 0.004).mean() <= 0.004


@pytest.mark.parametrize("size", [5, 20, 60])
@pytest.mark.parametrize("divergence_rate", [0, 0.05, 0.1])
def test_interval_covers_true_improvement(size, divergence_rate):
    rng = np.random.default_rng(0)
    a_losses, b_losses = sample_losses(rng, 1_000_000, 0.05, divergence_rate)
    differences = np.log(b_losses / np.minimum(a_losses, BASELINE_LOSS))
    true_improvement = 1 - np.exp(-stats.trim_mean(differences, 0.2))
    is_covered = []
    for _ in range(600):
        _, low, high = (
            make_table(*sample_losses(rng, size, 0.05, divergence_rate)).pairs[0].improvement
        )
        is_covered.append(low <= true_improvement <= high)
    assert stats.binomtest(sum(is_covered), len(is_covered), 0.95, "less").pvalue > 0.001


@pytest.mark.parametrize("size", [3, 4, 5])
def test_large_gap_is_decided_from_few_trials(size):
    a_losses = np.array([0.100, 0.104, 0.097, 0.102, 0.099])[:size]
    b_losses = np.array([0.151, 0.149, 0.148, 0.155, 0.146])[:size]
    assert make_table(a_losses, b_losses).pairs[0].verdict == "better"


def test_one_diverged_run_counts_against_its_arm_but_does_not_decide():
    a_losses, b_losses = sample_losses(np.random.default_rng(0), 40, 0.3)
    (original,) = make_table(a_losses, b_losses).pairs
    a_losses[np.argmax(b_losses / a_losses)] = np.inf
    (pair,) = make_table(a_losses, b_losses).pairs
    assert pair.verdict == "better"
    assert original.improvement.low < pair.improvement.value < original.improvement.value


def test_arm_that_often_diverges_is_neither_better_nor_equivalent():
    b_losses = np.linspace(0.1, 0.2, 40)
    a_losses = b_losses * np.linspace(0.94, 0.96, 40)
    a_losses[::7] = np.inf
    table = make_table(a_losses, b_losses)
    assert table.pairs[0].p_verdict < 0.001 and table.pairs[0].verdict == "undecided"
    assert "worse on average" in build_answer(table).details
    assert make_table(np.full(40, np.inf), b_losses).pairs[0].verdict == "worse"


def test_equivalence_requires_interval_within_margin():
    rng = np.random.default_rng(0)
    (pair,) = make_table(*sample_losses(rng, 200, 0)).pairs
    assert (
        pair.verdict == "equivalent" and -0.1 < pair.improvement.low < pair.improvement.high < 0.1
    )
    assert make_table(*sample_losses(rng, 10, 0)).pairs[0].verdict == "undecided"


def test_only_common_trials_are_compared():
    a_losses, b_losses = sample_losses(np.random.default_rng(0), 30, 0.1)
    expected = make_table(a_losses[:10], b_losses[:10]).pairs[0].improvement
    assert make_table(a_losses, b_losses[:10]).pairs[0].improvement == expected


@pytest.mark.parametrize("size", [3, 5, 10])
def test_false_verdict_rate_for_discrete_accuracies(size):
    rng = np.random.default_rng(0)
    false_verdict_count = 0
    for _ in range(600):
        cells = [make_results(name, np.full(size, 0.1), is_paired=True) for name in "ab"]
        cells = [replace(c, scores={"accuracy": rng.binomial(20, 0.96, size) / 20}) for c in cells]
        false_verdict_count += build_tables(cells, CONFIG, ACCURACY)[0].pairs[0].is_different
    assert false_verdict_count / 600 <= 0.05
