"""Any setting can be the comparison axis."""

from pathlib import Path

import numpy as np
import pytest
from support import SMALL_MNIST, make_results, make_tables, read_csv

import initlab

SCORES = np.linspace(0.1, 0.2, 20)


def test_optimizer_sweep_gives_one_verdict_and_its_csv_gives_the_same(train, analyze):
    train("-m", "optimizer=sgd,adam", *SMALL_MNIST, "activation=tanh", "study=s")
    out = analyze("compare=optimizer", "out=a").out
    sgd, adam = (
        np.median([float(r["amse"]) for r in read_csv("a/networks.csv") if r["optimizer"] == name])
        for name in ("sgd", "adam")
    )
    assert adam < sgd and "\nadam is best at these learning rates." in out
    assert "SGD or Adam, 10 steps, learning rate 0.045 or 0.001" in " ".join(out.split())
    (row,) = read_csv("a/comparisons.csv")
    assert list(row.values())[:5] == ["mnist", "tanh", "he", "sgd", "adam"]
    assert list(row)[3:6] == ["optimizer_a", "optimizer_b", "p"] and row["verdict"] == "worse"
    assert "Which optimizer is best?" in Path("a/report.html").read_text()
    analyze("source=a/networks.csv", "compare=optimizer", "out=b", "report=false")
    assert read_csv("b/comparisons.csv") == [row]


def test_models_of_different_depth_get_a_full_report(train, analyze):
    train("-m", "model.hidden=[4],[4,4,4]", "init=he,lsuv", *SMALL_MNIST, "networks=2")
    analyze("compare=model.hidden", "out=out")
    rows = read_csv("out/comparisons.csv")
    assert [(row["init"], row["model.hidden_a"], row["model.hidden_b"]) for row in rows] == [
        ("he", "[4]", "[4]x3"),
        ("lsuv", "[4]", "[4]x3"),
    ]
    assert Path("out/layers.png").exists()


def test_omitted_setting_is_an_arm_with_its_implicit_value():
    cells = [
        make_results("he", SCORES + 1),
        make_results("he", SCORES, settings={"model.norm": "layer"}),
    ]
    (table,) = make_tables(cells, "compare=model.norm", "baseline=none")
    assert [arm.label for arm in table.ranking] == ["model.norm=layer", "model.norm=none"]
    assert table.pairs[0].verdict == "better"


def test_cells_that_also_differ_in_another_setting_are_not_compared(train, analyze):
    train("-m", "model.norm=none,layer", *SMALL_MNIST, "networks=2")
    assert "also differ in model." in analyze("compare=model.norm", "out=out", "report=false").out
    assert read_csv("out/comparisons.csv") == []


def test_gains_are_compared_within_each_initializer():
    cells = [
        make_results(init, SCORES + gain, settings={"init.gain": gain})
        for init in ("he", "lecun")
        for gain in (1.0, 2.0)
    ]
    tables = make_tables(cells, "compare=init.gain")
    assert [(table.title, table.leader.name, len(table.arms)) for table in tables] == [
        ("mnist, relu, he", "1", 2),
        ("mnist, relu, lecun", "1", 2),
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["compare=dataset"], "different test data"),
        (["compare=dataset.test_rows"], "different test data"),
        (["compare=loss", "metric=test_loss"], "another metric"),
        (["compare=activaton"], "Did you mean activation"),
    ],
)
def test_invalid_comparison_key_is_rejected(overrides, message):
    with pytest.raises(initlab.InputError, match=message):
        make_tables([make_results("he", SCORES)], *overrides)
