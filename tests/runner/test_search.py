import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_cell

from initlab.core.results import FitResult, SearchPoint, SearchResult
from initlab.core.search_curves import compute_search_curve
from initlab.runner.search import TrialSearch
from initlab.runner.trials import create_trial

LR_CELL = make_cell("optimizer.lr=auto")
JOINT_CELL = make_cell("optimizer.lr=auto", "init.gain=auto")
trial_indices = st.integers(0, 9)


def run_search(compute_loss, index=0, cell=LR_CELL):
    """`compute_loss(fit_spec)` replaces training."""
    search = TrialSearch(create_trial(cell, index), baseline_loss=1)
    while fit_specs := search.list_fit_specs():
        losses = [compute_loss(fit_spec) for fit_spec in fit_specs]
        search.record_results([FitResult(validation_scores={"test_loss": x}) for x in losses])
    return search.get_search_result()


@given(st.floats(-3, 2), trial_indices)
def test_search_extends_to_distant_optimum(exponent, index):
    """Nothing learns more than a factor of 30 away from the optimum."""
    result = run_search(lambda fit: min(1, 0.1 + 0.4 * (math.log10(fit.lr) - exponent) ** 2), index)
    assert abs(math.log2(result.selected_values["lr"] / 10**exponent)) <= 1.01


@given(st.floats(0.13, 1), trial_indices)
def test_search_near_default_range_takes_five_fits(optimum, index):
    result = run_search(lambda fit: 0.1 + 0.01 * math.log(fit.lr / optimum) ** 2, index)
    assert len(result.history) == 5


@given(st.floats(0.002, 5), trial_indices)
def test_search_selects_largest_stable_learning_rate(threshold, index):
    result = run_search(
        lambda fit: math.nan if fit.lr > threshold else 0.1 + 0.02 / (0.03 + fit.lr**0.5), index
    )
    assert threshold / 4.05 <= result.selected_values["lr"] <= threshold


def test_learning_rate_and_gain_are_tuned_jointly():
    def compute_loss(fit):
        return 0.1 + 0.02 * math.log2(fit.lr / 1.5) ** 2 + 0.02 * math.log2(fit.gain / 0.2) ** 2

    values = run_search(compute_loss, cell=JOINT_CELL).selected_values
    assert abs(math.log2(values["lr"] / 1.5)) < 1 and abs(math.log2(values["gain"] / 0.2)) < 0.5


def test_search_terminates_if_all_fits_diverge():
    assert len(run_search(lambda fit: math.nan).history) == 13


def test_grid_differs_between_trials_but_not_between_initializers():
    def list_rates(cell, index):
        return [fit.lr for fit in TrialSearch(create_trial(cell, index), 1).list_fit_specs()]

    other_cell = make_cell("optimizer.lr=auto", "init=xavier")
    assert list_rates(LR_CELL, 3) == list_rates(other_cell, 3) != list_rates(LR_CELL, 4)


def test_recommended_learning_rate_avoids_values_at_which_some_trials_diverge():
    """Seven of ten trials select 1, at which the other three diverge."""
    searches = []
    for index in range(10):
        losses = {0.25: 0.12, 0.5: 0.11, 1.0: 0.10 if index < 7 else None, 2.0: None}
        history = tuple(SearchPoint({"lr": lr}, loss) for lr, loss in losses.items())
        searches.append(SearchResult({"lr": 1.0 if index < 7 else 0.5}, history))
    curve = compute_search_curve(searches, "lr", max_loss=2.3)
    assert curve.best_value == 0.5
    assert curve.losses[curve.values == 1] == pytest.approx(
        np.exp(0.7 * np.log(0.1) + 0.3 * np.log(2.3))
    )
