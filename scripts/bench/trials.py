"""The false-verdict rate and the power of paired trials, with real training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.datasets import load_digits

import initlab

POWER_SEED_COUNT = 20
SMALL_MODEL = {"model.hidden": [16], "trainer.max_steps": 150}
TUNED_GAIN = {"init.gain": "auto", "optimizer.lr": 0.05}


@dataclass(frozen=True)
class Group:
    task: str
    arm_count: int
    settings: dict[str, Any]
    table_count: int = 40


GROUPS = {
    "small, learning rate, 20 trials": [
        Group(task, 5, SMALL_MODEL | {"networks": 20}) for task in ("classification", "regression")
    ],
    "small, learning rate, auto": [
        Group(task, 3, SMALL_MODEL) for task in ("classification", "regression")
    ],
    "small, gain, 20 trials": [
        Group("classification", 3, SMALL_MODEL | TUNED_GAIN | {"networks": 20})
    ],
    "small, gain, auto": [Group("regression", 2, SMALL_MODEL | TUNED_GAIN)],
    "default, learning rate, 10 trials": [Group("regression", 3, {"networks": 10})],
    "default, learning rate, auto": [Group("classification", 2, {}, table_count=20)],
}


def benchmark_false_verdicts(_: int) -> None:
    """All arms sample He's distribution, so every `better` or `worse` is false."""
    print("A/A tests on 600 rows: tables with a false verdict, one table for each seed")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 8))
    targets = {
        "classification": (x[:, :4] ** 2).sum(1) > 3.4,
        "regression": np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(0, 0.3, len(x)),
    }
    for title, groups in GROUPS.items():
        for group in groups:
            initializers: dict[str, Callable[..., Any]] = {
                f"copy{index}": partial(sample_he, skipped_values=index)
                for index in range(1, group.arm_count + 1)
            }
            settings = group.settings | {"seed": range(group.table_count), "wandb.mode": "disabled"}
            settings["dataset.standardize"] = True
            comparisons = initlab.compare(
                initializers, (x, targets[group.task]), settings=settings
            ).comparisons
            label = f"{title}, {group.task}, {group.arm_count} arms"
            print(f"  {label:60}{format_false_verdict_rate(comparisons)}", flush=True)


def format_false_verdict_rate(comparisons: Any) -> str:
    has_verdict = comparisons.verdict.isin(["better", "worse"]).groupby(comparisons.seed).any()
    p_value = binomtest(int(has_verdict.sum()), len(has_verdict), 0.05, "greater").pvalue
    return f"{has_verdict.sum():3} of {len(has_verdict)}  (p = {p_value:.2f} for 5% or less)"


def benchmark_power(_: int) -> None:
    print(f"Default settings on digits, at {POWER_SEED_COUNT} seeds")
    frame = load_digits(as_frame=True).frame
    settings = {"seed": range(POWER_SEED_COUNT), "wandb.mode": "disabled"}
    opponents: dict[str, Any] = {"xavier": "xavier", "unit_normal": initlab.Formula("normal", "1")}
    for name, opponent in opponents.items():
        result = initlab.compare({"he": "he", name: opponent}, frame, "target", settings=settings)
        comparisons, summary = result.comparisons, result.summary
        trial_counts = summary.query("init == 'he'").networks
        print(
            f"  he against {name}: {comparisons.verdict.value_counts().to_dict()}; "
            f"median improvement {comparisons.improvement.median():.1%}; "
            f"trials: mean {trial_counts.mean():.0f}, maximum {trial_counts.max()}; "
            f"median accuracy {summary.groupby('init').accuracy.median().round(4).to_dict()}",
            flush=True,
        )


def sample_he(weight: torch.Tensor, skipped_values: int) -> None:
    torch.rand(skipped_values)  # Each arm reads a different part of its random stream.
    initlab.he_(weight)
