"""Recognise the columns of a table that identify rows, or groups of rows."""

import re

import numpy as np

from initlab.core.errors import require
from initlab.data.columns import Column

ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[\W_])?(id|idx)|id[\W_].*|unnamed[_: ]+\d+|__index.*"
    r"|(row[\W_]?)?(index|no\.?|nr)|row|#)"
    r"|.*[a-z]I[dD]"
)
# Such a column may be an ID, as `sample_index`, or a measurement, as `price_index`.
AMBIGUOUS_NAME_PATTERN = re.compile(r"(?i:.*[\W_](index|no|nr|number))")
MIN_ROWS = 8
MIN_DISTINCT_FRACTION = 0.9
MIN_EQUAL_GAP_FRACTION = 0.75  # Row numbers have gaps where rows were deleted.
MIN_GROUPS = 20


def is_row_identifier(column: Column, is_labelled: np.ndarray, has_classes: bool) -> bool:
    """Return whether `column` must not be an input. Raise `InputError` if that is ambiguous.

    A row number leaks the target if the file was ever sorted by it. Only its name distinguishes it
    from a measurement.
    """
    values = column.values[is_labelled & ~np.isnan(column.values)]
    distinct_values = np.unique(values)
    if column.is_date or len(distinct_values) <= max(MIN_ROWS, MIN_DISTINCT_FRACTION * len(values)):
        return False
    if not column.is_numeric:
        return True  # One-hot inputs that occur in a single row cannot generalise.
    is_integer = not (distinct_values % 1).any()
    if is_integer and ID_NAME_PATTERN.fullmatch(column.name):
        return True

    gaps = np.diff(distinct_values)
    is_evenly_spaced = np.isclose(gaps, gaps.min()).mean() > MIN_EQUAL_GAP_FRACTION
    has_ambiguous_name = is_integer and AMBIGUOUS_NAME_PATTERN.fullmatch(column.name)
    require(
        not has_ambiguous_name and not (is_evenly_spaced and (is_integer or has_classes)),
        f"column {column.name!r} may number the rows, which can leak the target, or it may be an "
        "input. List it in dataset.drop or in dataset.keep.",
    )
    return False


def reject_undeclared_groups(column: Column, targets: np.ndarray) -> None:
    """Raise `InputError` if an identifier repeats, and rows with equal values share a target."""
    if column.is_numeric and not ID_NAME_PATTERN.fullmatch(column.name):
        return
    rows = np.flatnonzero(~np.isnan(targets) & ~np.isnan(column.values))
    rows = rows[np.argsort(column.values[rows], kind="stable")]
    is_same_group = np.diff(column.values[rows]) == 0
    if len(rows) - is_same_group.sum() < MIN_GROUPS:
        return
    frequencies = np.unique(targets[rows], return_counts=True)[1] / len(rows)
    expected_changes = is_same_group.sum() * (1 - frequencies @ frequencies)
    observed_changes = (np.diff(targets[rows])[is_same_group] != 0).sum()
    require(
        expected_changes < 10 or observed_changes > 0.1 * expected_changes,
        f"rows with the same {column.name!r} share their target, so a split that separates them "
        f"would leak it. If it identifies a group, such as a patient, add "
        f"dataset.group_column={column.name}. Otherwise add dataset.group_column=false.",
    )
