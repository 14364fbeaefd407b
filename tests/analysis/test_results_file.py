from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import (
    CASES,
)

import initlab


def analyze_case(name, **settings):
    return initlab.analyze(CASES / "results" / name, settings)


def analyze_text(text, **settings):
    Path("in.csv").write_text(text)
    return initlab.analyze("in.csv", settings)


def make_runs(**columns):
    """Two arms of twelve networks."""
    return pd.DataFrame(
        {"method": ["a"] * 12 + ["b"] * 12, "val_loss": np.arange(24) / 8} | columns
    )


def test_wandb_export_is_one_table():
    result = analyze_case("wandb_runs_table.csv")
    assert result.summary.networks.tolist() == [10, 10]
    assert result.comparisons.p.tolist() == pytest.approx([0.0022], abs=5e-5)


def test_runtime_column_does_not_split_tables():
    assert len(analyze_case("seconds.csv").analysis.tables) == 1


def test_failed_run_stays_in_its_arm():
    summary = analyze_case("failed_state.csv").summary.set_index("init")
    assert len(summary) == 2 and summary.loc["he", ["networks", "diverged_share"]].tolist() == [
        10,
        0.1,
    ]


def test_diverged_flag_ranks_networks_last():
    flagged = pd.read_csv(CASES / "results/divflag.csv").groupby("init").diverged.mean()
    summary = analyze_case("divflag.csv").summary.set_index("init")
    assert summary.diverged_share.to_dict() == flagged.to_dict()
    assert summary.loc[flagged.idxmax(), "rank"] == 2


def test_blank_score_counts_as_diverged_with_note():
    result = analyze_case("nan_pandas.csv")
    assert result.networks.diverged[0] and "counted as diverged" in str(result)


@pytest.mark.parametrize("gap", ["", "NA", "nan", "inf", "-inf", "#N/A", "None", "-"])
@pytest.mark.parametrize("metric", ["loss", "reward"])
def test_non_finite_score_ranks_last(gap, metric):
    result = analyze_text(f"arm,{metric}\na,{gap}\nb,1\n")
    assert result.summary.init.tolist() == ["b", "a"] and result.networks.diverged.sum() == 1


def test_higher_is_better_reverses_ranking_of_negative_scores():
    low, high = (
        analyze_case("negative_scores.csv", higher_is_better=is_higher).summary
        for is_higher in (False, True)
    )
    assert (
        low.init.tolist() == high.init.tolist()[::-1] and low["median"][0] < high["median"][0] < 0
    )


def test_wide_format_has_one_column_for_each_arm():
    result = analyze_case("wide_with_index.csv", higher_is_better=False)
    assert result.comparisons[["init_a", "init_b"]].values.tolist() == [["first", "second"]]
    assert result.networks.score[:2].tolist() == [0.061, 0.394]


def test_two_columns_with_any_names_are_sufficient():
    result = initlab.analyze(
        make_runs().set_axis(["Verfahren", "Güte"], axis=1), {"higher_is_better": False}
    )
    assert "a is best in these results" in str(result) and "lower Güte is better" in str(result)
    page = result.report().read_text()
    assert "median Güte" in page and "squared error" not in page and "AMSE" not in page


def test_accuracy_direction_is_inferred():
    assert (
        initlab.analyze(make_runs().rename(columns={"val_loss": "val/acc"})).summary.init[0] == "b"
    )


@pytest.mark.parametrize(
    "columns",
    [
        {"seed": [*range(12)] * 2, "run_id": range(100, 124)},
        {"label": ["A"] * 12 + ["B"] * 12, "init": ["a"] * 12 + ["b"] * 12},
        {"host": ["n1", "n2"] * 12, "Runtime": [4, 5, 5] * 8},
        {"lr": ["0.01", "1e-2", "0.010"] * 8},
        {"lr": [0.1] * 12 + [0.4] * 12},
    ],
)
def test_metadata_and_number_formats_do_not_split_tables(columns):
    assert initlab.analyze(make_runs(**columns)).summary.networks.tolist() == [12, 12]


@pytest.mark.parametrize("name", ["lr", "noise"])
def test_setting_column_splits_tables(name):
    result = initlab.analyze(make_runs(**{name: [0.1, 0.2] * 12}))
    assert [table.title for table in result.analysis.tables] == [f"{name}=0.1", f"{name}=0.2"]


def test_ambiguous_column_requires_by():
    frame = make_runs(phase=[1, 1, 2] * 8)
    with pytest.raises(initlab.InputError, match=r"by=\[phase\]"):
        initlab.analyze(frame)
    assert [len(initlab.analyze(frame, {"by": by}).analysis.tables) for by in (["phase"], [])] == [
        2,
        1,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("init,amse\nhe,1\nhe,low", "row 2 has 'low'"),
        ("init,network,amse\nhe,0,1\nhe,0,2", "rows 1 and 2"),
        ("init,train_loss,test_loss\nhe,1,2\nhe,2,3", "metric=COLUMN"),
        ("colour,shape,x\na,b,1\na,c,2\nd,c,3", "compare=COLUMN"),
        ("he,0.1\nhe,0.2\nnox,0.3", "no header"),
        ("loss,accuracy\n0.1,0.9\n0.2,0.8", "a column of arms"),
    ],
)
def test_invalid_file_raises_input_error(text, message):
    with pytest.raises(initlab.InputError, match=message):
        analyze_text(text)
