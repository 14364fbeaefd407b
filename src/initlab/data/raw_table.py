"""A table's unparsed columns, and detection of its header and footer."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from initlab.core.checks import format_suggestion
from initlab.core.errors import InputError, require
from initlab.core.text import format_truncated_list
from initlab.data.numbers import MISSING_NUMBER_TEXTS, fold_text, is_number, normalize_text

MAX_COLUMNS = 5_000
MAX_ROWS = 10_000_000
MAX_CELLS = 250_000_000
TOTAL_LABELS = {
    "total",
    "totals",
    "grand total",
    "subtotal",
    "sum",
    "summe",
    "gesamt",
    "average",
    "mean",
}
NO_HEADER_HINT = "Add one, or train with dataset.header=false, which names the columns 1, 2, 3."


@dataclass
class RawTable:
    name: str
    columns: dict[str, Any]  # Arrow arrays: of strings, unless the source declares types.
    delimiter: str = ""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_table_size(self.name, len(self), len(self.columns))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), []))

    def find_column(self, name: str) -> str | None:
        """Return the column that matches `name` case-insensitively, or None."""
        return next(
            (column for column in self.columns if fold_text(column) == fold_text(name)), None
        )

    def get_column(self, name: str, role: str) -> str:
        if column_name := self.find_column(name):
            return column_name
        raise InputError(
            f"{role} {name!r} is not a column of {self.name}, which has: "
            f"{format_truncated_list(self.columns, 200)[:4000]}."
            f"{format_suggestion(name, self.columns)}"
        )

    def get_texts(self, name: str) -> list[str]:
        return [
            normalize_text(cell or "") for cell in self.columns[name].cast(pa.string()).to_pylist()
        ]

    def drop_footer(self) -> None:
        """Remove up to five final rows that hold totals or a remark."""
        tail = self.slice_rows(max(0, len(self) - 1_000), len(self))
        rows = (
            list(zip(*map(tail.get_texts, self.columns), strict=True))
            if len(self.columns) < 500
            else []
        )
        text_counts = Counter(cell.casefold().rstrip(":") for row in rows for cell in set(row))
        stop = len(self)
        for row in rows[:-6:-1]:
            filled_cells = [cell for cell in row if cell]
            unique_cells = [
                cell for cell in filled_cells if text_counts[cell.casefold().rstrip(":")] == 1
            ]
            total_labels = [
                cell for cell in unique_cells if cell.casefold().rstrip(":") in TOTAL_LABELS
            ]
            is_remark = (
                len(filled_cells) == 1 < len(row) and row[0] in unique_cells and " " in row[0]
            )
            if not total_labels and not is_remark:
                break
            self.notes.append(
                f"left out: data row {stop:,}, which is {(total_labels or ['a remark'])[0]}"
            )
            stop -= 1
        self.columns = self.slice_rows(0, stop).columns

    def slice_rows(self, start: int, stop: int) -> "RawTable":
        return RawTable(
            self.name, {name: cells[start:stop] for name, cells in self.columns.items()}
        )


def check_table_size(name: str, row_count: int, column_count: int) -> None:
    require(
        column_count <= MAX_COLUMNS,
        f"{name} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}",
    )
    require(
        row_count <= MAX_ROWS and row_count * column_count <= MAX_CELLS,
        f"{name} is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells",
    )


def trim_row(row: list[str]) -> list[str]:
    """Remove trailing empty cells."""
    filled_indices = [index for index, cell in enumerate(row) if normalize_text(cell)]
    return row[: filled_indices[-1] + 1] if filled_indices else []


def find_header(
    name: str, first_rows: list[list[str]], known_column: str | None, header: bool | None
) -> tuple[int, list[str]]:
    """Return the index in `first_rows` of the first data row, and the column names.

    The header is the first row that contains `known_column`, or else the first row with the typical
    width. Rows above it are skipped.
    """
    rows = [[normalize_text(cell) for cell in trim_row(row)] for row in first_rows]
    require(any(rows), f"{name} is empty")
    typical_width = Counter(len(row) for row in reversed(rows) if row).most_common(1)[0][0]
    candidate_indices = [
        header_index
        for header_index, row in enumerate(rows)
        if sum(map(bool, row)) >= max(1, typical_width / 2)
    ]
    candidate_indices = (
        [header_index for header_index in candidate_indices if len(rows[header_index]) > 1]
        or candidate_indices
        or [rows.index(max(rows, key=len))]
    )
    first_full_index = next(
        (
            header_index
            for header_index in candidate_indices
            if len(rows[header_index]) >= typical_width - _has_row_names(rows, header_index)
        ),
        candidate_indices[0],
    )
    if header is False:
        return first_full_index, [
            str(number + 1) for number in range(max(map(len, rows[first_full_index:])))
        ]
    matching_indices = [
        header_index
        for header_index in candidate_indices
        if known_column and fold_text(known_column) in map(fold_text, rows[header_index])
    ]
    header_index = next(
        (
            header_index
            for header_index in matching_indices
            if len(rows[header_index]) >= typical_width - 1
        ),
        first_full_index,
    )
    require(
        header or not _is_data_row(rows[header_index], rows[header_index + 1 :], known_column),
        f"{name} seems to have no header: its first row resembles the other rows. {NO_HEADER_HINT}",
    )
    max_width = max(map(len, rows[header_index:]))
    if _has_row_names(rows, header_index) and len(first_rows[header_index]) < max_width:
        names = ["", *rows[header_index]]
    else:  # Keep trailing columns whose names are blank.
        names = rows[header_index] + [""] * (
            min(len(first_rows[header_index]), max_width) - len(rows[header_index])
        )
    return header_index + 1, normalize_column_names(name, names)


def normalize_column_names(name: str, names: list[str]) -> list[str]:
    names = [normalize_text(cell) or f"unnamed_{index + 1}" for index, cell in enumerate(names)]
    counts = Counter(map(fold_text, names))
    duplicate_names = [cell for cell in names if counts[fold_text(cell)] > 1]
    require(
        not duplicate_names,
        f"the header of {name} names the column {next(iter(duplicate_names), '')!r} twice",
    )
    return names


def _has_row_names(rows: list[list[str]], index: int) -> bool:
    """Detect R's format, in which the header has no cell for the column of row names."""
    later_rows = [row for row in rows[index + 1 :] if row]
    is_shorter = len(later_rows) > 2 and all(len(row) == len(rows[index]) + 1 for row in later_rows)
    has_numbers = is_shorter and [any(map(is_number, row)) for row in (rows[index], later_rows[0])]
    return has_numbers == [False, True] and len({row[0] for row in later_rows}) == len(later_rows)


def _is_data_row(row: list[str], later_rows: list[list[str]], known_column: str | None) -> bool:
    """Return whether most cells of `row` are numbers, or recur in their column in `later_rows`."""
    # pandas writes 0, 1, 2, ... as the header of a frame without column names.
    if row[:2] in (["0", "1"], ["", "0"]) and all(map(str.isdecimal, row[1:])):
        return row[1:] != [str(int(row[1]) + step) for step in range(len(row) - 1)]
    other_rows = [other for other in later_rows if other != row]
    is_repeated = [
        any(other[index : index + 1] == [cell] for other in other_rows)
        for index, cell in enumerate(row)
    ]
    for cell, cell_is_repeated in zip(row, is_repeated, strict=True):
        if known_column and fold_text(cell) == fold_text(known_column) and not is_number(cell):
            return cell_is_repeated
    resembles_data = [
        cell_is_repeated or is_number(cell)
        for cell, cell_is_repeated in zip(row, is_repeated, strict=True)
        if cell.casefold() not in MISSING_NUMBER_TEXTS
    ]
    return bool(other_rows) and 2 * sum(resembles_data) > len(resembles_data)
