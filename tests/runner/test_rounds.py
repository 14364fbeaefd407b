"""At most alpha of tables get a false verdict, for any rule that determines their size."""

import numpy as np
import pytest
from scipy import stats
from support import (
    RINGS,
    SHORT_TRAINING,
    make_analysis_config,
    make_results,
    read_csv,
    read_study,
)

from initlab.analysis.grouping import build_tables
from initlab.core.metrics import resolve_metric
from initlab.runner import rounds
from initlab.runner import sweep as sweep_module
from initlab.tracking.tracker import Tracker

CONFIG = make_analysis_config()
TABLE_COUNT = 1_500


def has_difference(cells):
    (comparison,) = build_tables(cells, CONFIG, resolve_metric("amse"))
    return bool(comparison.beaten_arms)


def assert_at_most_alpha(false_verdicts):
    """Of 1,500 tables, a true 8% would stay within this bound less than once in 10,000 runs."""
    assert stats.binom.cdf(0.05 * TABLE_COUNT, TABLE_COUNT, 0.08) < 1e-4
    assert len(false_verdicts) == TABLE_COUNT and np.mean(false_verdicts) <= 0.05


@pytest.mark.parametrize(
    ("sizes", "stds"),
    [
        ([20] * 5, [1] * 5),
        ([20, 20], [10, 1]),
        ([50, 50], [10, 1]),
        ([20, 200], [10, 1]),
        ([200, 20], [10, 1]),
        ([6, 100], [10, 1]),
    ],
)
def test_false_verdict_rate_at_fixed_size(sizes, stds):
    rng, arms = np.random.default_rng(0), list(zip("abcde", sizes, stds, strict=False))
    samples = (
        [make_results(name, rng.normal(0, s, n)) for name, n, s in arms] for _ in range(TABLE_COUNT)
    )
    assert_at_most_alpha([has_difference(cells) for cells in samples])


def test_false_verdict_rate_with_repeated_extension():
    rng, sizes = np.random.default_rng(0), (20, 50, 100, 200, 300, 400, 500)

    def has_false_verdict(pool):
        return any(
            has_difference(
                [
                    make_results(name, scores[:n], looks=[None] * look)
                    for name, scores in pool.items()
                ]
            )
            for look, n in enumerate(sizes, 1)
        )

    assert_at_most_alpha(
        [
            has_false_verdict(dict(zip("ab", rng.normal(size=(2, 500)), strict=True)))
            for _ in range(TABLE_COUNT)
        ]
    )


def run_rounds(pool, max_size=640, is_paired=False):
    """Run the rounds of networks=auto on pre-sampled scores."""

    def extend_cell(name, size, looks):
        looks = [*looks, rounds.count_rounds_left(size, max_size, is_paired)]
        return make_results(name, pool[name][:size], looks=looks, is_paired=is_paired)

    first_size = rounds.list_round_sizes(max_size, is_paired)[0]
    cells = {name: extend_cell(name, first_size, []) for name in pool}
    while True:
        plan = rounds.plan_next_round(dict.fromkeys(cells.values(), max_size), CONFIG)
        if not plan.sizes:
            return cells, plan.stop_reasons[0]
        for cell, size in plan.sizes.items():
            cells[cell.settings["init"]] = extend_cell(cell.settings["init"], size, cell.looks)


@pytest.mark.parametrize("stds", [[0.2, 0.2, 0.2], [0.5, 0.05]])
def test_false_verdict_rate_of_paired_trials_under_networks_auto(stds):
    rng = np.random.default_rng(0)
    false_verdicts = []
    for _ in range(TABLE_COUNT):
        difficulties = rng.normal(0, 0.5, 60)
        pool = {
            name: np.exp(difficulties + rng.normal(0, std, 60))
            for name, std in zip("abc", stds, strict=False)
        }
        cells, _ = run_rounds(pool, max_size=60, is_paired=True)
        false_verdicts.append(has_difference(list(cells.values())))
    assert_at_most_alpha(false_verdicts)


@pytest.mark.parametrize("log_advantage", [0.05, 0.3])
def test_interval_covers_true_improvement_under_networks_auto(log_advantage):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        a, b = np.exp(rng.normal([[0], [log_advantage]], 0.2, (2, 60)))
        cells, _ = run_rounds({"a": a, "b": b}, max_size=60, is_paired=True)
        (table,) = build_tables(list(cells.values()), CONFIG, resolve_metric("test_loss"))
        _, low, high = table.pairs[0].improvement
        is_covered.append(low <= 1 - np.exp(-log_advantage) <= high)
    assert np.mean(is_covered) >= 0.95


def test_large_paired_effect_stops_at_five_trials_and_small_one_continues():
    a, b, c = np.exp(np.random.default_rng(0).normal([[0], [0.15], [2]], 0.2, (3, 60)))
    cells, _ = run_rounds({"a": a, "b": b, "c": c}, max_size=60, is_paired=True)
    assert len(cells["c"]) == 5 and len(cells["a"]) == len(cells["b"]) > 10


@pytest.mark.parametrize("stds", [[1, 1, 1], [10, 1]])
def test_false_verdict_rate_under_networks_auto(stds):
    rng = np.random.default_rng(0)
    pools = (
        {name: rng.normal(0, s, 640) for name, s in zip("abc", stds, strict=False)}
        for _ in range(TABLE_COUNT)
    )
    assert_at_most_alpha([has_difference(list(run_rounds(pool)[0].values())) for pool in pools])


def test_round_sizes_end_at_maximum():
    assert rounds.list_round_sizes(200, is_paired=False) == [20, 30, 40, 60, 80, 120, 160, 200]
    assert rounds.list_round_sizes(60, is_paired=True) == [5, 10, 20, 40, 60]
    assert rounds.list_round_sizes(7, is_paired=False) == [7]
    assert rounds.count_rounds_left(120, 200, is_paired=False) == 3


def test_beaten_arms_stop_and_stop_reason_is_reported():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 640))
    cells, stop_reason = run_rounds({"a": a, "b": b + 0.6, "c": c + 5})
    assert stop_reason.endswith("a leads") and len(cells["c"]) == 20 < len(cells["b"]) < 640
    assert "the leaders are equivalent" in run_rounds({"a": a, "b": a})[1]
    assert "max_networks=50 was reached" in run_rounds({"a": a, "b": a}, max_size=50)[1]


SEQUENTIAL_SWEEP = (
    "-m",
    "init=he,he_uniform,trunc_normal",
    *RINGS,
    *SHORT_TRAINING,
    "margin=0.001",
)


def test_sequential_study_resumes_and_keeps_looks(train, analyze, monkeypatch):
    assert "max_networks=60 was reached" in train(*SEQUENTIAL_SWEEP, "study=complete").out
    expected = {c.settings["init"]: (len(c), c.looks) for c in read_study("complete").values()}
    full_size = 60, [5, 4, 3, 2, 1]
    assert expected == {"he": full_size, "he_uniform": full_size, "trunc_normal": (5, [5])}

    handle_outcome, calls = sweep_module.Sweep._handle_outcome, iter(range(99))

    def interrupt_fifth_call(*arguments):
        if next(calls) == 4:  # during the second round
            raise KeyboardInterrupt
        handle_outcome(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sweep_module.Sweep, "_handle_outcome", interrupt_fifth_call)
        train(*SEQUENTIAL_SWEEP, "study=interrupted", fails=True)
    train(*SEQUENTIAL_SWEEP, "study=interrupted")
    assert {
        c.settings["init"]: (len(c), c.looks) for c in read_study("interrupted").values()
    } == expected
    assert "training 0 networks" in train(*SEQUENTIAL_SWEEP, "study=interrupted").out

    analyze("study=interrupted", "out=a", "report=false")
    analyze("source=a/networks.csv", "out=b", "report=false")
    assert read_csv("a/comparisons.csv") == read_csv("b/comparisons.csv")


def test_cell_is_logged_once_after_its_last_round(train, monkeypatch):
    logged = []
    monkeypatch.setattr(
        Tracker,
        "log_cell",
        lambda _, name, paths: logged.append((name.split()[-1], len(paths))),
    )
    train(*SEQUENTIAL_SWEEP)
    assert logged[0] == ("trunc_normal", 1) and sorted(logged[1:]) == [("he", 5), ("he_uniform", 5)]


def test_sequential_study_runs_under_launcher(train):
    train(
        *SEQUENTIAL_SWEEP,
        "max_networks=10",
        "launcher=joblib",
        "hydra.launcher.n_jobs=1",
        "study=s",
    )
    assert sorted(map(len, read_study("s").values())) == [5, 10, 10]
