"""The fixed columns of networks.csv, and the evidence columns that verdicts also depend on.

Without the evidence, a study's networks.csv would give stronger verdicts than the study itself.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from initlab.analysis.arms import Arm
from initlab.core.errors import InputError
from initlab.core.metrics import DEFAULT_METRIC, METRICS
from initlab.storage.cell_results import CellResults
from initlab.storage.schema import FOLD_SUFFIX, deserialize_baseline, serialize_baseline

NETWORKS_HEADER = ("dataset", "activation", "init", "network", "amse", "accuracy", "diverged")
FOLD_COLUMNS = {name + FOLD_SUFFIX: name for name in METRICS}  # Column name -> metric name
EVIDENCE_COLUMNS = ("looks", "test_facts", *FOLD_COLUMNS)
TRIAL_COLUMNS = ("trial", "lr", "gain")  # Blank for a network that is not a paired trial.


def format_evidence_columns(arms: Sequence[Arm]) -> dict[str, list[str]]:
    """Return one text for each network, in those columns that a verdict depends on."""
    names = []
    if any(arm.cell.looks != [None] for arm in arms):
        names.append("looks")
    if any(arm.cell.is_paired or arm.cell.is_tuned or not arm.has_learned for arm in arms):
        names.append("test_facts")
    for column, metric_name in FOLD_COLUMNS.items():
        if any(metric_name in arm.cell.fold_scores for arm in arms):
            names.append(column)
    return {
        name: [text for arm in arms for text in _format_column(arm.cell, name)] for name in names
    }


def restore_evidence(cell: CellResults, columns: Mapping[str, list[str]]) -> CellResults:
    """Return `cell` with the values in its rows of `columns`. Blank values are ignored."""
    for name, texts in columns.items():
        try:
            cell = _parse_column(cell, name, texts)
        except (ValueError, KeyError) as error:
            arm_name = cell.settings["init"]
            raise InputError(f"the column {name} is damaged in a row of {arm_name}") from error
    return cell


def _format_column(cell: CellResults, name: str) -> list[str]:
    if name == "looks":
        return [" ".join(str(rounds_left or 0) for rounds_left in cell.looks)] * len(cell)
    if name == "test_facts":
        words = [f"{key}={value}" for key, value in serialize_baseline(cell.baseline).items()]
        if cell.is_tuned:
            words.append("tuned")
        if cell.is_paired:
            words.append("paired")
        return [" ".join(words)] * len(cell)
    fold_scores = cell.fold_scores.get(FOLD_COLUMNS[name], np.zeros((len(cell), 0)))
    return [" ".join(map(str, scores)) for scores in fold_scores.tolist()]


def _parse_column(cell: CellResults, name: str, texts: list[str]) -> CellResults:
    words = texts[0].casefold().split()
    if name == "looks" and re.fullmatch(r"\d+( \d+)*", texts[0]):
        return replace(cell, looks=[int(word) or None for word in words])
    if name == "test_facts" and words:
        facts = dict(word.split("=") for word in words if word not in ("tuned", "paired"))
        numbers = {key: int(text) if key == "rows" else float(text) for key, text in facts.items()}
        if numbers and not (numbers["rows"] >= 1 and numbers[DEFAULT_METRIC.name] >= 0):
            raise ValueError(texts[0])
        return replace(
            cell,
            baseline=deserialize_baseline(numbers),
            is_tuned="tuned" in words,
            is_paired="paired" in words,
        )
    if name in ("lr", "gain") and all(texts):
        return replace(cell, hyperparameters=cell.hyperparameters | {name: np.array(texts, float)})
    if name in FOLD_COLUMNS and any(" " in text for text in texts):
        scores = np.array([text.split() for text in texts], float)
        return replace(cell, fold_scores=cell.fold_scores | {FOLD_COLUMNS[name]: scores})
    return cell
