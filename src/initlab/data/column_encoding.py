"""Scale a table's numeric columns and one-hot encode the others, for one split."""

from dataclasses import replace

import numpy as np

from initlab.core.dataset import ColumnEncoding, Inputs, Scaling, Split
from initlab.core.errors import require
from initlab.core.text import format_truncated_list
from initlab.data.columns import Column
from initlab.data.numbers import MISSING_TEXTS
from initlab.data.scaling import fit_scaling, standardize_values

MAX_INPUTS = 10_000


def encode_columns(
    table_name: str,
    columns: list[Column],
    drop_reasons: dict[str, str],
    encoding: ColumnEncoding,
    split: Split,
) -> Inputs:
    # These rows determine which inputs exist. Their values depend on the training rows only.
    schema_indices = split.train
    if split.has_fixed_columns:
        schema_indices = np.concatenate([split.train, split.validation, split.test])
    drop_reasons = dict(drop_reasons)
    for column in columns:
        if reason := _get_drop_reason(column, schema_indices):
            drop_reasons[column.name] = reason
    input_columns = [column for column in columns if column.name not in drop_reasons]
    numeric_columns = [column for column in input_columns if column.is_numeric]
    categorical_columns = [column for column in input_columns if not column.is_numeric]
    require_inputs(table_name, input_columns, drop_reasons)

    row_count = len(columns[0].values)
    numbers = np.zeros((len(numeric_columns), row_count), np.float32)
    clip_notes, scalings = [], {}
    for column_index, column in enumerate(numeric_columns):
        scalings[column.name] = Scaling()
        if split.has_fixed_columns and _get_drop_reason(column, split.train):
            continue  # Constant in the training rows.
        scaling = scalings[column.name] = fit_scaling(column.values, split.train)
        numbers[column_index] = standardize_values(column.values, scaling)
        is_clipped = (column.values < scaling.low) | (column.values > scaling.high)
        if clip_count := np.count_nonzero(is_clipped):
            clip_notes.append(f"{column.name} ({clip_count:,})")

    codes = np.empty((len(categorical_columns), row_count), np.int16)
    category_notes, codes_by_column = [], {}
    category_count = 0
    for column_index, column in enumerate(categorical_columns):
        levels = np.nan_to_num(column.values, nan=-1).astype(int) + 1  # 0 is missing.
        has_input = np.bincount(levels[schema_indices], minlength=levels.max() + 1) > 0
        is_in_training = np.bincount(levels[split.train], minlength=levels.max() + 1) > 0
        level_codes = np.where(is_in_training, has_input.cumsum() + category_count, 0)
        codes[column_index] = level_codes[levels]
        missing_code, *text_codes = level_codes.tolist()
        missing_texts = [""] if column.keeps_case else MISSING_TEXTS
        codes_by_column[column.name] = dict.fromkeys(missing_texts, missing_code)
        codes_by_column[column.name] |= zip(column.levels or [], text_codes, strict=False)
        category_notes.append(f"{column.name} ({has_input.sum()})")
        category_count += int(has_input.sum())
        require(
            len(numeric_columns) + category_count <= MAX_INPUTS,
            f"encoding {column.name!r} would take {table_name} over the limit of {MAX_INPUTS:,} "
            "inputs. List it in dataset.drop.",
        )

    note_items = {
        "numeric": format_truncated_list((column.name for column in numeric_columns), 20),
        "categorical": format_truncated_list(category_notes),
        "dropped": _format_reasons(drop_reasons),
        "clipped outliers": format_truncated_list(clip_notes, 10),
    }
    notes = tuple(f"{title}: {items}" for title, items in note_items.items() if items != "none")
    return Inputs(
        np.ascontiguousarray(numbers.T),
        1.0,
        np.ascontiguousarray(codes.T),
        category_count,
        notes,
        replace(encoding, scalings=scalings, codes=codes_by_column),
    )


def require_inputs(table_name: str, columns: list[Column], drop_reasons: dict[str, str]) -> None:
    reasons = _format_reasons(drop_reasons)
    require(columns, f"{table_name} has no usable inputs: {reasons}. See dataset.keep.")


def _format_reasons(drop_reasons: dict[str, str]) -> str:
    return format_truncated_list(f"{name} ({reason})" for name, reason in drop_reasons.items())


def _get_drop_reason(column: Column, row_indices: np.ndarray) -> str | None:
    """Return the reason to drop `column`, or None."""
    values = column.values[row_indices]
    values = values[~np.isnan(values)]
    if not len(values):
        return "empty"
    if values.min() == values.max() and (column.is_numeric or len(values) == len(row_indices)):
        return "constant"
    return None
