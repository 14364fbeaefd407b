"""Results from other tools: only independent, finished runs count, in a known direction."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import CASES, make_results, make_tables

import initlab
from initlab.analysis.across_datasets import rank_across_datasets
from initlab.core.metrics import resolve_metric


def analyze_case(name, **settings):
    return initlab.analyze(CASES / "results" / name, settings)


@pytest.mark.parametrize(
    "name", ["dice.csv", "score.csv", "negated_loss.csv", "time_to_target.csv"]
)
def test_unknown_direction_is_requested(name):
    with pytest.raises(initlab.InputError, match="higher_is_better"):
        analyze_case(name)
    assert "good is best" in str(analyze_case(name, higher_is_better=name != "time_to_target.csv"))


@pytest.mark.parametrize(
    ("name", "settings", "expected_text"),
    [
        ("valAccuracy.csv", {}, "higher valAccuracy is better"),
        ("paired_seeds.csv", {}, "same seed are paired"),
        ("across_datasets.csv", {}, "across 15 datasets: by Wilcoxon"),
        ("sparse_log_rows.csv", {"metric": "val_loss"}, "its last logged value"),
        ("unfinished_runs.csv", {}, "did not finish: "),
        ("pruned_runs.csv", {}, " pruned."),
    ],
)
def test_good_wins(name, settings, expected_text):
    text = str(analyze_case(name, **settings))
    assert text.count("good is best") == 1 and expected_text in text and "Too few" not in text


def test_pairing_can_be_turned_off():
    assert "No clear winner" in str(analyze_case("paired_seeds.csv", paired=False))


@pytest.mark.parametrize(
    ("name", "settings", "sizes"),
    [
        ("mean_rows.csv", {}, [6, 6]),
        ("one_run_per_epoch.csv", {"run_column": "init"}, [1, 1]),
        ("steps_per_run.csv", {}, [3, 3]),
        ("episodes_per_seed.csv", {}, [3, 3]),
        ("arm_parameter.csv", {}, [10, 10, 10]),
    ],
)
def test_each_run_counts_once_in_one_table(name, settings, sizes):
    result = analyze_case(name, **settings)
    assert result.summary.networks.tolist() == sizes and len(result.analysis.tables) == 1
    assert sizes[0] > 3 or (result.comparisons.verdict == "undecided").all()


def test_steps_without_a_run_column_are_ambiguous():
    with pytest.raises(initlab.InputError, match="run_column=COLUMN"):
        analyze_case("one_run_per_epoch.csv")


def test_by_makes_a_step_column_a_setting():
    assert (
        len(analyze_case("steps_per_run.csv", by=["step"], run_column="name").analysis.tables) == 30
    )


def test_run_is_reduced_to_its_mean_or_its_last_value():
    episodes = pd.read_csv(CASES / "results/episodes_per_seed.csv")
    expected = episodes.groupby(["init", "seed"]).reward.mean()
    assert initlab.analyze(episodes).networks.reward.tolist() == pytest.approx(expected.tolist())
    log = pd.read_csv(CASES / "results/sparse_log_rows.csv")
    log["lr"] = 1 / (1 + log.epoch)  # A schedule is not a setting.
    expected = log.groupby(["init", "seed"]).val_loss.last()
    assert (
        initlab.analyze(log, {"metric": "val_loss"}).networks.val_loss.tolist() == expected.tolist()
    )


@pytest.mark.parametrize(
    "name", ["paired_seeds.csv", "steps_per_run.csv", "arm_parameter.csv", None]
)
def test_row_order_changes_nothing(name):
    frame = pd.DataFrame({"A": np.arange(12) / 7, "b": [*np.arange(8) / 9 + 2, *[np.nan] * 4]})
    settings = {"higher_is_better": False}
    if name:
        frame = pd.read_csv(CASES / "results" / name)
    first, second = (
        initlab.analyze(frame.sample(frac=1, random_state=s), settings) for s in (0, 1)
    )
    assert first.summary.equals(second.summary) and first.comparisons.equals(second.comparisons)
    assert not first.networks.diverged.any()


def test_names_are_unified_and_escaped():
    Path("in.csv").write_text("init,loss\nGood\x1b[2J,1\n good\x1b[2j ,2\nother,3\n")
    result = initlab.analyze("in.csv")
    assert result.summary.networks.tolist() == [2, 1]
    assert "\x1b" not in str(result) and r"Good\x1b[2J" in str(result)


def test_ranks_and_p_values_across_datasets_match_scipy():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.5, 0.9, (14, 1)) + rng.normal([0.04, 0.01, 0, 0], 0.015, (14, 4))
    frame = pd.DataFrame(scores, columns=list("abcd")).assign(
        Dataset=[f"set {i}" for i in range(14)]
    )
    result = initlab.analyze(frame, {"metric": "accuracy"})
    expected_ranks = frame[list("abcd")].rank(axis=1, ascending=False).mean()
    rows = result.across_datasets
    assert len(rows) == 6 and "\na is best" in str(result)
    for row in rows.itertuples():
        assert (row.mean_rank_a, row.mean_rank_b) == (expected_ranks[row.a], expected_ranks[row.b])
        assert row.p == pytest.approx(stats.wilcoxon(frame[row.a], frame[row.b]).pvalue)
        assert row.p_friedman == pytest.approx(stats.friedmanchisquare(*scores.T).pvalue)
    assert (result.report().parent / "ranks.png").exists()


def test_false_verdict_rate_across_datasets():
    rng = np.random.default_rng(0)
    cells = [
        make_results(arm, [1.0], settings={"dataset": f"set{i}"})
        for i in range(15)
        for arm in "abc"
    ]
    tables = make_tables(cells)
    false_verdict_count = 0
    for _ in range(1_000):
        for table in tables:
            for arm, error in zip(table.arms, rng.normal(0, rng.uniform(0.1, 3), 3), strict=True):
                arm.errors[0] = error
        (ranking,) = rank_across_datasets(tables)
        false_verdict_count += any(pair.verdict != "undecided" for pair in ranking.pairs)
    assert 0 < false_verdict_count <= 50


@pytest.mark.parametrize("split_name", ["train", "training", "val", "valid", "validation", "test"])
def test_direction_is_known_after_any_split_name(split_name):
    assert not resolve_metric(f"{split_name}_loss").greater_is_better
    assert resolve_metric(f"{split_name}/accuracy").greater_is_better
