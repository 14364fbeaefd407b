"""Infer whether each column is numeric or categorical, and parse it."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from initlab.core.errors import InputError, require
from initlab.data.dates import is_date_sample, parse_dates
from initlab.data.numbers import (
    CURRENCY_PATTERN,
    MISSING_NUMBER_TEXTS,
    MISSING_TEXTS,
    fold_category,
    fold_text,
    normalize_text,
    parse_number,
)
from initlab.data.raw_table import RawTable

SAMPLE_ROWS = 5_000
SAMPLE_VALUES = 300
MAX_CATEGORY_VALUES = 12  # Up to this count, a mix such as 0, 1, 2 and 3+ is categorical.
DECIMAL_MARKS = ("point", "comma")
INFINITY_PATTERN = re.compile(r"[-+]?inf(inity)?")


@dataclass
class Column:
    name: str
    values: np.ndarray  # Numbers, or indices into `levels`. NaN where missing.
    levels: list[str] | None = None  # The sorted categories.
    is_date: bool = False
    keeps_case: bool = False

    @property
    def is_numeric(self) -> bool:
        return self.levels is None


def parse_columns(
    table: RawTable,
    names: list[str],
    categorical: Collection[str] = (),
    decimal: str | None = None,
    is_score: bool = False,
    date_format: str | None = None,
) -> list[Column]:
    """Parse the columns `names`. Categories are case-insensitive, except in `categorical` columns.

    With `is_score`, the columns come from a results file and must be numeric.
    """
    decimal_key = "decimal" if is_score else "dataset.decimal"
    hint = "" if is_score else ", or list the column in dataset.drop or dataset.categorical"
    if not is_score:
        declared_names = [n for n in names if pa.types.is_dictionary(table.columns[n].type)]
        categorical = {*categorical, *declared_names}
    typed_names = {name for name in names if _is_numeric_type(table.columns[name].type)} - {
        *categorical
    }
    samples = {
        name: _sample_distinct_values(table, name)
        for name in names
        if name not in {*typed_names, *categorical}
    }
    marks = {
        name: _find_decimal_marks(sample)
        for name, sample in samples.items()
        if is_score or _is_numeric_sample(sample)
    }
    unambiguous_marks = {
        column_marks[0] for column_marks in marks.values() if len(column_marks) == 1
    }
    columns = []
    for name in names:
        if name in typed_names:
            values = table.columns[name].cast(pa.float64(), safe=False)
            columns.append(Column(name, values.to_numpy(zero_copy_only=False)))
        elif name in marks:
            mark = decimal or _resolve_decimal_mark(
                table, name, samples[name], marks[name], unambiguous_marks, decimal_key
            )
            columns.append(Column(name, _parse_numbers(table, name, mark, hint)))
        elif name in samples and is_date_sample(samples[name]):
            columns.append(_parse_date_column(table, name, date_format))
        else:
            columns.append(_parse_categories(table, name, ignores_case=name not in categorical))
    return columns


def _is_numeric_type(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
    )


def _get_strings(table: RawTable, name: str) -> pa.ChunkedArray:
    try:
        return pa.chunked_array(table.columns[name].cast(pa.string())).fill_null("")
    except pa.ArrowException as error:
        raise InputError(
            f"column {name!r} of {table.name} holds {table.columns[name].type}, not numbers or "
            "text. "
            "List it in dataset.drop."
        ) from error


def _sample_distinct_values(table: RawTable, name: str) -> list[str]:
    """Return distinct non-missing values, from the first rows if those have enough."""
    cells = _get_strings(table, name)
    for rows in (cells[:SAMPLE_ROWS], cells):
        values = dict.fromkeys(map(fold_text, rows.unique()[:SAMPLE_VALUES].to_pylist()))
        if (
            len(sample := [value for value in values if value not in MISSING_NUMBER_TEXTS])
            > MAX_CATEGORY_VALUES
        ):
            break
    return sample


def _is_numeric_sample(sample: list[str]) -> bool:
    """Tolerate a few non-numbers, so that parsing reports them instead of one-hot encoding."""
    finite_texts = [text for text in sample if not INFINITY_PATTERN.fullmatch(text)]
    numbers = [
        number
        for text in finite_texts
        if (number := parse_number(text, "point") or parse_number(text, "comma"))
    ]
    non_number_count = len(finite_texts) - len(numbers)
    if len(sample) <= MAX_CATEGORY_VALUES:
        return (
            bool(sample)
            and not non_number_count
            and _has_single_unit({number.unit for number in numbers})
        )
    return len(numbers) > non_number_count and non_number_count <= max(3, len(sample) / 10)


def _has_single_unit(units: set[str]) -> bool:
    """Allow an omitted currency sign, but no other omitted unit: 12% beside 0.12 is ambiguous."""
    explicit_units = units - {""}
    return len(units) <= 1 or (
        len(explicit_units) == 1 and bool(re.fullmatch(CURRENCY_PATTERN, min(explicit_units)))
    )


def _find_decimal_marks(sample: list[str]) -> list[str]:
    """Return the decimal marks with which the most values of `sample` parse."""
    parsed_counts = {
        mark: sum(bool(parse_number(text, mark)) for text in sample) for mark in DECIMAL_MARKS
    }
    return [mark for mark in DECIMAL_MARKS if parsed_counts[mark] == max(parsed_counts.values())]


def _resolve_decimal_mark(
    table: RawTable,
    name: str,
    sample: list[str],
    marks: list[str],
    unambiguous_marks: set[str],
    decimal_key: str,
) -> str:
    """Resolve an ambiguous value, such as 4.280, from the other columns and the delimiter."""
    ambiguous_texts = [
        text for text in sample if parse_number(text, "point") != parse_number(text, "comma")
    ]
    if len(marks) == 1 or not ambiguous_texts:
        return marks[0]
    if len(unambiguous_marks) == 1:
        return next(iter(unambiguous_marks))
    if "," in ambiguous_texts[0]:
        is_point_default = table.delimiter == ","
    else:  # Three-digit integers or a semicolon delimiter suggest a thousands separator.
        is_point_default = table.delimiter != ";" and not any(
            re.fullmatch(r"\d{3}", text) for text in sample
        )
    require(
        is_point_default and not unambiguous_marks,
        f"column {name!r} of {table.name} is ambiguous: in {ambiguous_texts[0]} the mark may be a "
        f"thousands separator or a decimal mark. Set {decimal_key}=point or {decimal_key}=comma.",
    )
    return "point"


def _parse_numbers(table: RawTable, name: str, mark: str, hint: str) -> np.ndarray:
    cells = _get_strings(table, name)
    with suppress(pa.ArrowInvalid):  # Fast path for unformatted numbers.
        point_cells = cells
        if mark == "comma":
            point_cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
        is_missing = pc.is_in(point_cells, pa.array(["", "?", "NA", "N/A", "null", "NULL"]))
        if pc.any(is_missing).as_py():
            point_cells = pc.if_else(is_missing, None, point_cells)
        return point_cells.cast(pa.float64()).to_numpy()

    texts, indices = _factorize_strings(cells)
    values = np.full(len(texts), np.nan)
    units: dict[str, str] = {}
    for index, text in enumerate(map(fold_text, texts)):
        if number := parse_number(text, mark):
            values[index] = number.value
            units.setdefault(number.unit, text)
        elif INFINITY_PATTERN.fullmatch(text):
            values[index] = float(text)
        elif text not in MISSING_NUMBER_TEXTS:
            raise InputError(
                f"column {name!r} of {table.name} holds numbers with a decimal {mark}, but data "
                f"row {int((indices == index).argmax()) + 1:,} has "
                f"{normalize_text(texts[index])[:60]!r}. "
                f"Correct it{hint}."
            )
    require(
        _has_single_unit(set(units)),
        f"column {name!r} of {table.name} mixes units, as in {' and '.join([*units.values()][:2])}."
        f" Give all in one unit{hint}.",
    )
    return values[indices]


def _parse_date_column(table: RawTable, name: str, date_format: str | None) -> Column:
    texts, indices = _factorize_strings(_get_strings(table, name))
    is_present = np.array([fold_text(text) not in (*MISSING_NUMBER_TEXTS, "nat") for text in texts])
    present_texts = [normalize_text(texts[index]) for index in np.flatnonzero(is_present)]
    days = np.full(len(texts), np.nan)
    days[is_present] = parse_dates(present_texts, date_format, f"column {name!r} of {table.name}")
    return Column(name, days[indices], is_date=True)


def _parse_categories(table: RawTable, name: str, ignores_case: bool) -> Column:
    texts, indices = _factorize_strings(_get_strings(table, name))
    texts = [fold_category(text) if ignores_case else normalize_text(text) for text in texts]
    levels = sorted(set(texts) - set(MISSING_TEXTS if ignores_case else [""]))
    level_indices = {level: index for index, level in enumerate(levels)}
    return Column(
        name,
        np.array([level_indices.get(text, np.nan) for text in texts], float)[indices],
        levels,
        keeps_case=not ignores_case,
    )


def _factorize_strings(cells: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    distinct = cells.unique()
    return distinct.to_pylist(), pc.index_in(cells, distinct).to_numpy()
