"""Infer the task from a target column, and encode its classes."""

from dataclasses import dataclass

import numpy as np

from initlab.core.errors import InputError, require
from initlab.core.settings import format_value
from initlab.core.tasks import CLASSIFICATION, REGRESSION, TASKS, Task

MAX_INFERRED_CLASSES = 20
MAX_CLASSES = 1_000


@dataclass(frozen=True, eq=False)
class Targets:
    task: Task
    values: np.ndarray  # Class indices or numbers. NaN marks a missing target.
    class_names: list[str]


def parse_targets(
    values: np.ndarray, levels: list[str] | None, task_name: str | None, column_name: str
) -> Targets:
    """For a text column, `values` are indices into `levels`. `task_name` is `dataset.task`."""
    is_labelled = ~np.isnan(values)
    row_count = int(is_labelled.sum())
    require(row_count >= 5, f"at least 5 rows need a value for the target {column_name!r}")
    distinct_values, class_indices = np.unique(values[is_labelled], return_inverse=True)

    if task_name:
        task = TASKS[task_name]
    elif levels is None:
        task = _infer_numeric_task(distinct_values, np.bincount(class_indices), column_name)
    else:
        require(
            not _is_mostly_distinct(len(distinct_values), row_count),
            f"the target {column_name!r} is text with {len(distinct_values):,} different values in "
            f"{row_count:,} rows. If those are classes, add dataset.task=classification.",
        )
        task = CLASSIFICATION
    if not task.has_classes:
        require(levels is None, f"dataset.task={task.name} needs numbers; {column_name!r} is text")
        return Targets(task, values, [])

    class_count = len(distinct_values)
    require(class_count > 1, f"the target {column_name!r} has only one class")
    require(
        class_count <= MAX_CLASSES,
        f"the target {column_name!r} has {class_count:,} classes; the limit is {MAX_CLASSES:,}",
    )
    targets = np.full(len(values), np.nan)
    targets[is_labelled] = class_indices
    class_names = [levels[int(v)] if levels else format_value(v) for v in distinct_values.tolist()]
    return Targets(task, targets, class_names)


def _is_mostly_distinct(distinct_count: int, row_count: int) -> bool:
    return distinct_count > max(row_count / 2, 7)


def list_numbered_classes(class_count: int) -> list[str]:
    return [str(index) for index in range(class_count)]


def _is_balanced(counts: np.ndarray) -> bool:
    """Class labels may be equally frequent, but the values of a count or a rating hardly are."""
    from scipy.special import chdtrc

    chi_square = float(((counts - counts.mean()) ** 2).sum() / counts.mean())
    return bool(counts.max() <= 2 * counts.min() or chdtrc(len(counts) - 1, chi_square) > 0.001)


def _infer_numeric_task(distinct_values: np.ndarray, counts: np.ndarray, column_name: str) -> Task:
    distinct_count, row_count = len(distinct_values), int(counts.sum())
    is_integer = not (distinct_values % 1).any()
    has_few_values = distinct_count <= MAX_INFERRED_CLASSES
    if _is_mostly_distinct(distinct_count, row_count):
        return REGRESSION
    if distinct_count <= 2 or (is_integer and has_few_values and _is_balanced(counts)):
        return CLASSIFICATION
    is_consecutive = distinct_values[0] in (0, 1) and np.ptp(distinct_values) + 1 == distinct_count
    rarely_repeats = row_count < 10 * distinct_count or distinct_count > MAX_CLASSES
    if not has_few_values and (not is_integer or (rarely_repeats and not is_consecutive)):
        return REGRESSION
    raise InputError(
        f"the target {column_name!r} has {distinct_count:,} different numbers in {row_count:,} "
        "rows, which fits regression or classification. Add dataset.task=regression or "
        "dataset.task=classification."
    )
