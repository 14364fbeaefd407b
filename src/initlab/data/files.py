"""Convert delimited text, a workbook, a Parquet file or a DataFrame to a `RawTable`."""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from initlab.core.checks import require_choice
from initlab.core.errors import InputError, require
from initlab.data.contents import MAX_BYTES, check_byte_count
from initlab.data.numbers import fold_text, is_number
from initlab.data.raw_table import (
    RawTable,
    check_table_size,
    find_header,
    normalize_column_names,
    trim_row,
)

HEADER_SEARCH_ROWS = 100
DELIMITERS = "\t;|, "  # In order of preference.
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNSUPPORTED_SUFFIXES = (
    ".arff .arrow .avro .bz2 .db .docx .dta .feather .h5 .hdf5 .htm .html .json .jsonl .mat "
    ".ndjson .npy .npz .numbers .orc .pdf .pickle .pkl .pt .rda .rdata .rds .sas7bdat .sav .sqlite "
    ".tar .xml .xz .yaml .zip .zst"
)
SUPPORTED_FORMATS_HINT = (
    "initlab reads CSV and other delimited text, gzipped or not, workbooks and Parquet"
)


def read_file_bytes(path: Path) -> bytes:
    require(path.is_file(), f"there is no file {path}")
    check_byte_count(path, path.stat().st_size)
    return path.read_bytes()


def parse_table_file(
    path: Path,
    content: bytes,
    known_column: str | None,
    header: bool | None = None,
    sheet_name: str | None = None,
    encoding: str | None = None,
    encoding_key: str = "dataset.encoding",
) -> RawTable:
    """`known_column` is a column name that helps to locate the header."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    require(
        suffix not in UNSUPPORTED_SUFFIXES.split(),
        f"{path} is in the {suffix[1:].upper()} format. {SUPPORTED_FORMATS_HINT}; arrays need "
        "dataset=arrays.",
    )
    require(
        sheet_name is None or suffix in WORKBOOK_SUFFIXES,
        f"{path} is not a workbook, so it has no sheets",
    )
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
            check_byte_count(path, len(content))
        if content.startswith(b"PAR1"):
            return _parse_parquet(content, str(path))
        if suffix in WORKBOOK_SUFFIXES:
            return _parse_workbook(content, str(path), known_column, header, sheet_name)
        content = _convert_to_utf8(content, str(path), encoding or "utf-8", encoding_key)
        return parse_delimited_text(content, str(path), known_column, header)
    except (OSError, EOFError, zlib.error, csv.Error, pa.ArrowException) as error:
        hint = " Is a quote left open?" if isinstance(error, csv.Error) else ""
        raise InputError(f"cannot read {path}: {error}.{hint}") from error


def convert_frame(frame: Any, name: str) -> RawTable:
    """Convert a pandas DataFrame, without its index."""
    columns = {}
    for column_index, column in enumerate(
        normalize_column_names(name, [str(column) for column in frame.columns])
    ):
        series = frame.iloc[:, column_index]
        values = series if series.dtype.kind in "iuf" else series.astype("string")
        columns[column] = pa.array(values, from_pandas=True)
        if series.dtype.name == "category":
            columns[column] = columns[column].dictionary_encode()
    return RawTable(name, columns)


def parse_delimited_text(
    content: bytes, name: str, known_column: str | None, header: bool | None = None
) -> RawTable:
    """`content` is UTF-8."""
    delimiter = _find_delimiter(content)
    reader = _create_csv_reader(content, delimiter)
    first_rows = [(row, reader.line_num) for row in islice(reader, HEADER_SEARCH_ROWS)]
    first_data_index, names = find_header(
        name, [row for row, _ in first_rows], known_column, header
    )
    check_table_size(name, content.count(b"\n") // 2, len(names))  # Half may be blank.

    table = None
    has_unbalanced_quotes = b'"' in content and content.count(b'"') % 2 == 1
    if delimiter != " " and not has_unbalanced_quotes:
        with suppress(pa.ArrowInvalid):  # Arrow rejects rows of unequal length.
            skipped_line_count = first_rows[first_data_index - 1][1] if first_data_index else 0
            table = RawTable(name, _parse_with_arrow(content, delimiter, names, skipped_line_count))
    if table is None:
        rows = islice(
            _create_csv_reader(content, delimiter, strict=has_unbalanced_quotes),
            first_data_index,
            None,
        )
        table = RawTable(name, _collect_columns(rows, names, name))
    table.delimiter = delimiter
    if b'"' in content:
        _reject_merged_rows(table, content)
    return _remove_non_data_rows(table)


def _convert_to_utf8(content: bytes, name: str, encoding: str, key: str) -> bytes:
    """A byte-order mark overrides `encoding`."""
    require(webencodings.lookup(encoding), f"{key}={encoding} is not a known text encoding")
    remedy = f"Add {key}=cp1252, which is usual on Windows, or another such as shift_jis or cp1251"
    try:
        text, _ = webencodings.decode(content, encoding, errors="strict")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        line = error.object.split(b"\n", line_number)[line_number - 1].rstrip()[:100]
        raise InputError(
            f"line {line_number:,} of {name} is not {encoding} text: {repr(line)[1:]}. {remedy}."
        ) from error
    require(
        "\0" not in text[:4096],
        f"{name} is not {encoding} text. For UTF-16, add {key}=utf-16le. {SUPPORTED_FORMATS_HINT}.",
    )
    if text.startswith("```"):  # Copied from a Markdown code block.
        text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
    return str(text).encode()


def _find_delimiter(content: bytes) -> str:
    scores = {candidate: _score_delimiter(content, candidate) for candidate in DELIMITERS}
    delimiter = max(DELIMITERS, key=scores.__getitem__)
    # Numbers that are aligned by runs of spaces are separate cells, also if a tab follows them.
    is_aligned = re.search(rb"\d  +[-.\d]", content[:4096]) and 2 * scores[" "] >= scores[delimiter]
    return " " if delimiter == "\t" and is_aligned else delimiter


def _reject_merged_rows(table: RawTable, content: bytes) -> None:
    """A stray quote makes one cell of all lines up to the next quote."""
    for cells in table.columns.values():
        is_multiline = pc.match_substring_regex(cells, "[\r\n]")
        has_row = pc.greater_equal(
            pc.count_substring(cells, table.delimiter), len(table.columns) - 1
        )
        for text in cells.filter(pc.and_(is_multiline, has_row)).to_pylist():
            lines = text.splitlines()
            counts = [line.count(table.delimiter) for line in lines]
            # A cell of free text would rarely complete the first and the last row exactly.
            width = len(table.columns) - 1
            if counts[0] + counts[-1] == width and all(c in (0, width) for c in counts[1:-1]):
                position = content.find(b'"' + lines[0].encode())
                line_number = content.count(b"\n", 0, max(0, position)) + 1
                raise InputError(
                    f"the quote in line {line_number:,} of {table.name} is not closed in that "
                    f"line, which would merge {len(lines):,} rows. Remove it, or quote its cell."
                )


def _create_csv_reader(content: bytes, delimiter: str, strict: bool = False) -> Any:
    lines: Iterable[str] = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _score_delimiter(content: bytes, delimiter: str) -> float:
    """Return how many of the first rows share the most common cell count above 1."""
    try:
        rows = [
            row
            for row in islice(_create_csv_reader(content, delimiter), HEADER_SEARCH_ROWS)
            if trim_row(row)
        ]
    except csv.Error:
        return -1
    widths = Counter(len(row) for row in rows if len(row) > 1)
    trimmed_widths = Counter(len(trim_row(row)) for row in rows if len(row) > 1)
    modal_row_count = max([0, *widths.values(), *trimmed_widths.values()])
    return modal_row_count / 2 if delimiter == " " else modal_row_count  # Prose has spaces too.


def _parse_with_arrow(
    content: bytes, delimiter: str, names: list[str], skipped_line_count: int
) -> dict[str, Any]:
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, skip_rows=skipped_line_count, block_size=2**24),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in content),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if any(
        cell.lstrip().startswith('"')
        for row in table[:HEADER_SEARCH_ROWS].to_pylist()
        for cell in row.values()
    ):
        raise pa.ArrowInvalid("quotes that follow a space")
    return dict(zip(names, table.columns, strict=True))


def _collect_columns(rows: Iterable[list[str]], names: list[str], name: str) -> dict[str, Any]:
    width, padded_rows = len(names), []
    for row in rows:
        cells = row if len(row) == width else trim_row(row)
        is_remark = len(cells) == 1 and " " in cells[0].strip() and not is_number(cells[0])
        if len(cells) > width or (cells and len(row) < width and not is_remark):
            raise InputError(
                f"a row of {name} does not have the header's {width} cells: {','.join(row)[:200]}"
            )
        padded_rows.append(cells + [""] * (width - len(cells)))
    columns = zip(*padded_rows, strict=True) if padded_rows else [[]] * width
    return {n: pa.array(cells, pa.string()) for n, cells in zip(names, columns, strict=True)}


def _remove_non_data_rows(table: RawTable) -> RawTable:
    """Remove blank rows, repeated headers and footer rows."""
    is_blank = is_repeated_header = pa.repeat(True, len(table))
    for name, cells in table.columns.items():
        if not pc.any(pc.or_(is_blank, is_repeated_header)).as_py():
            break
        text = pc.utf8_trim_whitespace(cells)
        is_blank = pc.and_(is_blank, pc.equal(text, ""))
        is_repeated_header = pc.and_(
            is_repeated_header, pc.equal(text, "" if name.startswith("unnamed_") else name)
        )
    if pc.any(is_excluded := pc.or_(is_blank, is_repeated_header)).as_py():
        table.columns = {
            name: cells.filter(pc.invert(is_excluded)) for name, cells in table.columns.items()
        }
    table.drop_footer()
    return table


def _parse_parquet(content: bytes, name: str) -> RawTable:
    from pyarrow import parquet

    file = parquet.ParquetFile(pa.BufferReader(content))
    check_table_size(name, file.metadata.num_rows, file.metadata.num_columns)
    table = file.read()
    index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
    index_columns = [column for column in index_columns if isinstance(column, str)]
    table = table.drop_columns(index_columns)
    columns = dict(
        zip(normalize_column_names(name, table.column_names), table.columns, strict=True)
    )
    return RawTable(
        name, columns, notes=[f"dropped: {column} (pandas' index)" for column in index_columns]
    )


def _parse_workbook(
    content: bytes, name: str, known_column: str | None, header: bool | None, sheet_name: str | None
) -> RawTable:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if sheet_name is not None:
            require_choice("the sheet", sheet_name, book.sheet_names)
        sheets = {
            title: [
                [_format_workbook_cell(cell) for cell in row]
                for row in book.get_sheet_by_name(title, load_merged_cells=False).to_python()
            ]
            for title in ([sheet_name] if sheet_name else book.sheet_names)
        }
    except CalamineError as error:
        raise InputError(f"cannot read the workbook {name}: {error}") from error
    non_empty_titles = [title for title, rows in sheets.items() if len(rows) > 1]
    require(non_empty_titles, f"{name} is empty")
    matching_titles = [
        title
        for title in non_empty_titles
        if known_column
        and any(
            fold_text(known_column) in map(fold_text, row)
            for row in sheets[title][:HEADER_SEARCH_ROWS]
        )
    ]
    titles = matching_titles or non_empty_titles
    require(
        len(titles) == 1,
        f"{name} has tables on the sheets {', '.join(titles)}. "
        "Choose one with dataset.sheet=NAME, or for results with sheet=NAME.",
    )
    rows = sheets[titles[0]]
    first_data_index, names = find_header(name, rows[:HEADER_SEARCH_ROWS], known_column, header)
    return _remove_non_data_rows(
        RawTable(name, _collect_columns(rows[first_data_index:], names, name))
    )


def _format_workbook_cell(cell: Any) -> str:
    """Write fractions in exponent notation, so that the point is never a thousands separator."""
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() else format(Decimal(repr(cell)), "e")
    return str(cell)
