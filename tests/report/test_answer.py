"""The printed answer: its length, its measures of convergence, and its behaviour in a pipe."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from bench.convergence import GRID_RATIO, measure_agreement
from sklearn.datasets import load_diabetes, load_digits
from support import ROOT, SMALL_MNIST, unwrap_text

import initlab

DIGITS = {"data": load_digits(as_frame=True).frame, "target": "target"}
SHORT_TRIALS = {"networks": 5, "optimizer.lr": 0.1, "trainer.max_steps": 60}


def test_answer_for_five_initializers_is_under_150_words():
    names = ["he", "nox", "xavier", "plutonian", "self_root"]
    settings = {"networks": 5, "trainer.max_steps": 40}
    text = unwrap_text(initlab.compare(names, settings=settings, **DIGITS))
    assert len(text.split()) < 150
    assert "usable learning rates" in text and "initlab.initialize(model, " in text
    assert "early training. To train longer, set trainer.max_steps=160" in text
    assert not re.search(r"\b(arms?|cells?|AMSE)\b", text)


def test_steps_and_learning_rate_range_agree_with_a_plain_loop():
    agreement = measure_agreement(DIGITS, {"networks": 4, "trainer.max_steps": 200})
    # A step count is interpolated between validations, which are 20 steps apart.
    np.testing.assert_allclose(agreement.steps, agreement.plain_steps, atol=20)
    usable, (plain_low, plain_high) = agreement.usable_range, agreement.plain_range
    assert plain_low / GRID_RATIO**2 < usable.low < plain_low * GRID_RATIO**2 or usable.is_low_open
    assert plain_high / GRID_RATIO**2 < usable.high < plain_high * GRID_RATIO**2


def test_run_that_never_reaches_the_threshold_ranks_last():
    settings = SHORT_TRIALS | {"metric": "steps_to_threshold", "loss_threshold": 1.0}
    result = initlab.compare(["trunc_normal", "he"], settings=settings, **DIGITS)
    steps = result.networks.groupby("init").steps_to_threshold
    assert steps.max()["he"] < 60 and steps.min()["trunc_normal"] == np.inf
    assert "he is best" in str(result)


def test_regression_error_is_in_the_units_of_the_target():
    frame = load_diabetes(as_frame=True).frame
    settings = SHORT_TRIALS | {"optimizer.lr": 0.02}
    result = initlab.compare("xavier", frame, "target", settings=settings)
    assert result.networks.rmse.median() == pytest.approx(54, abs=8)  # Least squares gives 54.
    assert "RMSE is in the target's units" in str(result)


def test_closed_pipe_exits_quietly():
    command = [sys.executable, ROOT / "train.py", *SMALL_MNIST, "networks=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait(120) == 141


def test_labels_without_glyphs_get_distinct_markers():
    runs = {"init": ["初期", "提案"] * 6, "seed": np.arange(12) // 2, "loss": np.arange(1, 13)}
    page = initlab.analyze(pd.DataFrame(runs)).report().read_text()
    assert "[1] is 初期" in page and "[2] is 提案" in page
