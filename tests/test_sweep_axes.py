"""Swept arguments of the user's functions, several datasets, and learning-rate transfer."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import CASES, make_results, make_tables, read_csv, unwrap_text
from torch import nn

import initlab
from initlab.analysis.grid_points import list_grid_points
from initlab.analysis.transfer import find_transfers
from initlab.report.tables import build_results_tables

RINGS = pd.read_csv(CASES / "tables/rings.csv")
SHORT = {"networks": 2, "trainer.max_steps": 5, "optimizer.lr": 0.1}


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    monkeypatch.setattr("initlab.core.resources.get_worker_count", lambda: 1)


def build_mlp(inputs, outputs, width=4, layers=1):
    hidden = [m for _ in range(layers - 1) for m in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), *hidden, nn.Linear(width, outputs))


def fill_normal(weight, scale=0.1):
    return weight.normal_(0, scale)


def test_swept_arguments_are_typed_columns_and_numeric_axes():
    sweep = {"model.width": [4, 16], "model.layers": [1, 2], "init.scale": [0.1, 0.4]}
    result = initlab.compare(["he", fill_normal], RINGS, "ring", build_mlp, SHORT | sweep)
    for frame in (result.networks, result.summary):
        assert sorted(set(frame["model.width"])) == [4, 16] and frame["model.layers"].dtype == int
        assert set(frame["init.scale"].dropna()) == {0.1, 0.4} and "model.code" not in frame
    assert len(result.summary) == 4 * 3 and "init.scale_b" in result.comparisons
    directory = result.report().parent
    assert "fill\\_normal (scale=0.4)" in (directory / "results.md").read_text()
    figures = {path.stem for path in directory.glob("*.png")}
    assert figures >= {"heatmaps", "trend_model_width", "trend_model_layers", "trend_init_scale"}
    methods = (directory / "methods.md").read_text()
    assert "layers=2, width=16; 354 parameters" in methods or "width=16, layers=2; 354" in methods
    model = result.load_model("he", select={"model.width": 16, "model.layers": 2}, trained=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == 354


def test_partial_equals_a_setting_and_a_misspelt_argument_is_named():
    models = [partial(build_mlp, width=width) for width in (4, 6)]
    expected = initlab.compare("he", RINGS, "ring", build_mlp, SHORT | {"model.width": [4, 6]})
    assert initlab.compare("he", RINGS, "ring", models, SHORT).networks.equals(expected.networks)
    with pytest.raises(initlab.InputError, match=r"Did you mean model\.width"):
        initlab.compare("he", RINGS, "ring", build_mlp, SHORT | {"model.widht": 4})


def test_arguments_are_swept_from_the_command_line(train, analyze):
    Path("own_sweep.py").write_text(
        "import torch\nBATCH = torch.ones(1, 3)\n"
        "def build(width=1):\n    return torch.nn.Linear(3, width)\n"
        "def fit(model, steps=1):\n    return steps * model.out_features\n"
    )
    code = "model._target_=own_sweep.build", "train_fn=own_sweep.fit", "batch=own_sweep.BATCH"
    train("-m", *code, "model.width=2,3", "train_fn.steps=10,100", "networks=1", "study=s")
    analyze("report=false")
    rows = read_csv("results/s/report/networks.csv")
    assert sorted(float(row["val_loss"]) for row in rows) == [20, 30, 200, 300]
    assert all(
        int(r["model.width"]) * int(r["train_fn.steps"]) == float(r["val_loss"]) for r in rows
    )


def test_named_datasets_and_models_can_be_renamed():
    x = torch.randn(60, 2)
    data = {"rings": RINGS, "halves": (x, x[:, 0] > 0)}
    settings = SHORT | {"study": "s"}
    result = initlab.compare(["he", "lecun"], data, "ring", {"small": build_mlp}, settings)
    assert set(result.networks.dataset) == {"rings", "halves"} and len(result.across_datasets) == 1
    text = str(initlab.analyze("results/s", {"names": {"rings": "Rings!", "small": "MLP-S"}}))
    assert "Rings!, MLP-S" in text


@pytest.mark.parametrize(("exponent", "is_stable"), [(0, True), (-1, False), (-0.25, None)])
def test_transfer_verdict_follows_a_known_optimum(exponent, is_stable):
    def train_model(model, lr=0.01):
        loss = 1 + math.log(lr / (0.01 * (model.out_features / 4) ** exponent)) ** 2
        return {"val_loss": loss, "test_loss": loss}

    result = initlab.compare(
        "he",
        model=lambda width: nn.Linear(1, width),
        train_fn=train_model,
        batch=torch.ones(1, 1),
        settings={"model.width": [4, 64], "networks": 4},
    )
    (transfer,) = result.analysis.transfers
    assert transfer.is_stable is is_stable and "factor of 2" in unwrap_text(result)
    lr = transfer.optima[64].estimate_lr(0.05)
    assert lr.low < 0.01 * 16**exponent < lr.high


def test_transfer_is_found_from_a_sweep_of_fixed_learning_rates():
    cells = [
        make_results("he", [1 + math.log(lr * width) ** 2] * 5, settings=settings)
        for width in (4, 64)
        for lr in 2.0 ** np.arange(-8, 1)
        for settings in [{"model.hidden": [width] * 2, "optimizer.lr": float(lr)}]
    ]
    (transfer,) = find_transfers(list_grid_points(make_tables(cells)))
    assert (transfer.key, transfer.is_stable) == ("width", False)
    assert [x.estimate_lr(0.05).value for x in transfer.optima.values()] == [1 / 4, 1 / 64]


def test_results_table_marks_the_best_mean():
    cells = [make_results("a", [1, 1, 1, 1, 11]), make_results("b", [2.0, 2.1, 1.9, 2.0, 2.0])]
    (table,) = build_results_tables(make_tables([*cells, make_results("c", [0.1, math.inf])]))
    assert [row[1] for row in table.rows] == [
        "3.000 ± 4.472 (5) †",
        "2.000 ± 0.071 (5)",
        "0.1000 (1 of 2) †",
    ]
    assert table.bold_cells == {(1, 1)} and all(mark in table.title for mark in ("†", "Bold"))


def test_citation_follows_the_implementation_and_not_the_label():
    result = initlab.compare({"he": "lecun", "mine": "xavier"}, "mnist1d", settings=SHORT)
    methods = (result.report().parent / "methods.md").read_text()
    assert "Efficient BackProp" in methods and "baseline in Glorot" in methods
    assert "He et al" not in methods and f"torch {torch.__version__}" in methods
