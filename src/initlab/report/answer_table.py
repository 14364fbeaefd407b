"""The small table of an answer: one row for each arm, best first."""

import math

import numpy as np

from initlab.analysis.arms import Arm
from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.convergence import compute_steps_to_threshold
from initlab.analysis.lr_ranges import LearningRateRange, find_usable_range
from initlab.core.metrics import ACCURACY, METRICS, RMSE, STEPS_TO_THRESHOLD
from initlab.core.text import format_count
from initlab.report.formatting import TextTable, format_percentage, format_probability

MAX_ROWS = 8


def build_answer_table(table: ComparisonTable) -> TextTable:
    """The title holds the footnotes."""
    arms, metric = table.ranking[:MAX_ROWS], table.metric
    key = table.context.comparison_key
    columns = {"initialiser" if key == "init" else key: [arm.label for arm in arms]}
    footnotes = []
    if shows_rmse(table):
        columns[RMSE.label] = [_format_rmse(arm) for arm in arms]
        footnotes.append("RMSE is in the target's units.")
    elif metric.name != STEPS_TO_THRESHOLD.name:
        columns[metric.label] = [metric.format_score(arm.median.value) for arm in arms]
    if metric.name != ACCURACY.name:
        columns[ACCURACY.label] = [format_accuracy(arm) for arm in arms]
    if table.is_paired:
        columns["gap to best"] = [_format_gap(table, arm) for arm in arms]
    else:
        columns["chance to beat the best"] = [_format_win_chance(table, arm) for arm in arms]

    ranges = [find_usable_range(arm.cell, table.config.margin) for arm in arms]
    columns["usable learning rates"] = list(map(_format_range, ranges))
    if any(x and (x.is_low_open or x.is_high_open) for x in ranges):
        footnotes.append("* The search ended there.")
    threshold = arms[0].loss_threshold
    if threshold is not None and table.has_learned:
        steps = [np.median(compute_steps_to_threshold(arm.cell, threshold)) for arm in arms]
        columns[f"steps to loss {threshold:g}"] = list(map(STEPS_TO_THRESHOLD.format_score, steps))
    elif metric.name == STEPS_TO_THRESHOLD.name:
        columns[metric.label] = [metric.format_score(arm.median.value) for arm in arms]
    if len(table.arms) > MAX_ROWS:
        footnotes.append(f"The report has {format_count(len(table.arms) - MAX_ROWS, 'more row')}.")

    columns = {name: texts for name, texts in columns.items() if any(texts)}
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return TextTable(" ".join(footnotes), list(columns), rows)


def shows_rmse(table: ComparisonTable) -> bool:
    """A regression's squared error is on a standardised scale, which tells the reader little."""
    is_builtin = all("backend" not in arm.cell.settings and arm.cell.training for arm in table.arms)
    has_rmse = all(RMSE.name in arm.cell.scores for arm in table.arms)
    return is_builtin and has_rmse and table.metric.name in METRICS and table.is_paired


def format_accuracy(arm: Arm) -> str:
    accuracy = arm.cell.compute_median(ACCURACY.name)
    if math.isnan(accuracy) or arm.metric.name == ACCURACY.name:
        return ""
    return f"{accuracy:.1%}" if accuracy <= 1 else f"{accuracy:g}"


def _format_rmse(arm: Arm) -> str:
    return RMSE.format_score(np.median(np.nan_to_num(arm.cell.scores[RMSE.name], nan=np.inf)))


def _format_gap(table: ComparisonTable, arm: Arm) -> str:
    pair = table.pair_by_arms.get((arm, table.leader))
    if not pair or not pair.improvement or arm.has_all_diverged:
        return ""
    value, high, low = (format_percentage(0.0 - x) for x in pair.improvement)
    return value if math.isinf(pair.improvement.low) else f"{value} [{low}, {high}]"


def _format_win_chance(table: ComparisonTable, arm: Arm) -> str:
    pair = table.pair_by_arms.get((arm, table.leader))
    return "{} [{}, {}]".format(*map(format_probability, pair.win_probability)) if pair else ""


def _format_range(usable: LearningRateRange | None) -> str:
    if usable is None:
        return ""
    return (
        f"{usable.low:.2g}{'*' * usable.is_low_open}–{usable.high:.2g}{'*' * usable.is_high_open}"
    )
