"""A study's networks.csv gives the same verdicts as the study."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import (
    make_results,
    make_tables,
)

import initlab
from initlab.core.results import BaselineScores
from initlab.report import csv_files

SCORES = 0.2 + np.linspace(0, 0.001, 20)
BASELINE = BaselineScores({"amse": 0.9, "accuracy": 0.1}, row_count=6_400)


def make_paired_trials():
    """The difference is small against the variation between trials, so only pairing detects it."""
    difficulties = np.linspace(0.1, 0.4, 20)
    fields = {"baseline": BASELINE, "is_paired": True}
    improved = difficulties * np.linspace(0.97, 0.99, 20)
    return [make_results("he", improved, **fields), make_results("nox", difficulties, **fields)]


def make_shared_search():
    fields = {"baseline": BASELINE, "is_tuned": True}
    return [make_results("he", SCORES, **fields), make_results("nox", SCORES + 0.001, **fields)]


def make_unlearned_cells():
    return [
        make_results(name, SCORES + index, baseline=BASELINE) for index, name in enumerate("ab", 1)
    ]


def write_networks_csv(cells):
    csv_files.write_csv(csv_files.build_networks_table(make_tables(cells)), Path("networks.csv"))
    return pd.read_csv("networks.csv", dtype=str)


@pytest.mark.parametrize(
    ("make_cells", "message"),
    [
        (make_paired_trials, "20 paired runs each"),
        (make_shared_search, "best at these learning rates"),
        (make_unlearned_cells, "Nothing learned"),
    ],
)
def test_networks_csv_preserves_evidence(make_cells, message):
    frame = write_networks_csv(make_cells())
    renamed_frame = frame.rename(columns=lambda name: name.replace("_", " ").title())
    renamed_frame.iloc[::-1, ::-1].to_csv("reversed.csv", sep=";", index=False)
    for source in ("networks.csv", "reversed.csv", pd.read_csv("networks.csv")):
        assert message in " ".join(str(initlab.analyze(source)).split())
    assert message not in " ".join(str(initlab.analyze(frame.iloc[:, :8])).split())


@pytest.mark.parametrize("make_cells", [make_paired_trials, make_shared_search])
def test_arm_can_be_added_without_evidence_columns(make_cells):
    frame = write_networks_csv(make_cells())
    added = frame.iloc[:20, :8].assign(init="mine", amse=SCORES + 1, test_loss=SCORES + 1)
    verdicts = initlab.analyze(pd.concat([frame, added])).comparisons.verdict
    assert verdicts.tolist() == ["better", "better", "better"]


@pytest.mark.parametrize(
    ("make_cells", "text"),
    [(make_paired_trials, "rows=many"), (make_shared_search, "rows=0 tuned")],
)
def test_damaged_evidence_column_is_rejected(make_cells, text):
    frame = write_networks_csv(make_cells())
    frame.iloc[0, -1] = text
    with pytest.raises(initlab.InputError, match=f"{frame.columns[-1]} is damaged in a row of he"):
        initlab.analyze(frame)
