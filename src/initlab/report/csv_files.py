"""The rows of networks.csv, summary.csv and comparisons.csv."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.evidence import NETWORKS_HEADER, TRIAL_COLUMNS, format_evidence_columns
from initlab.analysis.grid_points import list_arm_values
from initlab.core.labels import get_qualifier_keys, get_variant_keys, has_variation
from initlab.core.metrics import ACCURACY, METRICS, STEPS_TO_THRESHOLD
from initlab.core.settings import (
    AXES,
    HASH_KEYS,
    Settings,
    format_value,
    get_all_keys,
    get_dataset_name,
)


@dataclass(frozen=True)
class CsvTable:
    header: list[str]
    rows: list[list[Any]]


def build_summary_table(tables: list[ComparisonTable]) -> CsvTable:
    context = tables[0].context
    variant_keys = _list_variant_keys(tables)
    header = ["dataset", *context.axes, context.comparison_key, "networks", "rank", "letters"]
    header += ["median", "median_low", "median_high", "iqm", "iqm_low", "iqm_high"]
    header += ["accuracy", "diverged_share", "chosen_lr", "chosen_gain", *variant_keys]
    values_by_arm = list_arm_values(tables)
    arm_keys = list(values_by_arm[tables[0].arms[0]])
    header += arm_keys
    rows = []
    for table in tables:
        for rank, arm in enumerate(table.ranking, 1):
            cell = arm.cell
            row: list[Any] = [table.context.dataset, *table.context.axes.values()]
            row += [arm.name, len(cell), rank, table.letters[arm], *arm.median, *arm.iqm]
            row += [cell.compute_median(ACCURACY.name), arm.diverged_count / len(cell)]
            row += [cell.get_tuned_value("lr"), cell.get_tuned_value("gain")]
            row += [table.context.variant.get(key) for key in variant_keys]
            rows.append(row + list(values_by_arm[arm].values()))
    return CsvTable(header, rows)


def build_comparisons_table(tables: list[ComparisonTable]) -> CsvTable:
    context = tables[0].context
    variant_keys = _list_variant_keys(tables)
    header = [
        "dataset",
        *context.axes,
        f"{context.comparison_key}_a",
        f"{context.comparison_key}_b",
    ]
    header += ["p", "p_holm", "prob_a_better", "prob_low", "prob_high"]
    header += ["verdict", "networks_needed", "p_verdict"]
    has_trials = any(arm.cell.is_paired for table in tables for arm in table.arms)
    if has_trials:
        header += ["improvement", "improvement_low", "improvement_high"]
    values_by_arm = list_arm_values(tables)
    arm_keys = list(values_by_arm[tables[0].arms[0]])
    header += [*variant_keys, *(f"{key}_{side}" for key in arm_keys for side in "ab")]
    rows = []
    for table in tables:
        for pair in table.pairs:
            row: list[Any] = [table.context.dataset, *table.context.axes.values()]
            row += [pair.a.name, pair.b.name, pair.p, pair.p_holm, *pair.win_probability]
            row += [pair.verdict.value, pair.networks_needed, pair.p_verdict]
            if has_trials:
                row += pair.improvement or [None] * 3
            row += [table.context.variant.get(key) for key in variant_keys]
            rows.append(row + [values_by_arm[x][key] for key in arm_keys for x in (pair.a, pair.b)])
    return CsvTable(header, rows)


def build_networks_table(tables: list[ComparisonTable]) -> CsvTable:
    arms = [arm for table in tables for arm in table.arms]
    setting_keys = _list_varying_keys([arm.cell.settings for arm in arms])
    score_names = dict.fromkeys([*METRICS, *(name for arm in arms for name in arm.cell.scores)])
    score_names[tables[0].metric.name] = None  # It may be derived, as `steps_to_threshold` is.
    metric_names = [name for name in score_names if name not in NETWORKS_HEADER]
    array_names = [*NETWORKS_HEADER[len(AXES) :], *metric_names]
    if any(arm.cell.is_paired for arm in arms):
        array_names += TRIAL_COLUMNS

    rows, values_by_arm = [], list_arm_values(tables)
    for arm in arms:
        cell, settings = arm.cell, arm.cell.settings | values_by_arm[arm]
        axis_values = [get_dataset_name(settings), settings["activation"], settings["init"]]
        setting_values = [settings.get(key) for key in setting_keys]
        arrays = cell.scores | {"network": cell.network_indices, "diverged": cell.diverged}
        if arm.metric.name == STEPS_TO_THRESHOLD.name:
            arrays[arm.metric.name] = arm.errors
        if cell.is_paired:
            arrays |= cell.hyperparameters | {"trial": cell.network_indices}
        columns = [arrays.get(name, np.full(len(cell), np.nan)).tolist() for name in array_names]
        rows += [[*axis_values, *values, *setting_values] for values in zip(*columns, strict=True)]

    evidence_columns = format_evidence_columns(arms)
    for texts in evidence_columns.values():
        for row, text in zip(rows, texts, strict=True):
            row.append(text)
    return CsvTable([*AXES, *array_names, *setting_keys, *evidence_columns], rows)


def write_csv(table: CsvTable, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(_format_field, row) for row in [table.header, *table.rows])


def _list_variant_keys(tables: list[ComparisonTable]) -> list[str]:
    return list(dict.fromkeys(key for table in tables for key in table.context.variant))


def _list_varying_keys(all_settings: list[Settings]) -> list[str]:
    """An initialiser's settings and the hashes are listed only where they distinguish cells."""
    distinguishing_keys = [*get_qualifier_keys(all_settings), *get_variant_keys(all_settings)]
    if any(settings.get("init.gain", 1) != 1 for settings in all_settings):
        distinguishing_keys.append("init.gain")
    keys = []
    for key in get_all_keys(all_settings):
        if key.startswith("init.") or key in HASH_KEYS:
            is_listed = key in distinguishing_keys
        else:
            is_listed = key not in AXES and has_variation(all_settings, key, [])
        if is_listed:
            keys.append(key)
    return keys


def _format_field(value: Any) -> Any:
    if isinstance(value, str):  # A leading apostrophe stops a spreadsheet from evaluating the text.
        return f"'{value}" if value.startswith(("=", "+", "-", "@")) else value
    if isinstance(value, float):
        return None if math.isnan(value) else value
    return format_value(value) if isinstance(value, list | dict) else value
