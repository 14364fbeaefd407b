"""Load a user's table: select its target and its input columns."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from initlab.core.config import DatasetConfig
from initlab.core.dataset import ColumnEncoding, LoadedDataset
from initlab.core.errors import InputError, require
from initlab.core.text import format_count
from initlab.data.column_encoding import encode_columns, require_inputs
from initlab.data.columns import Column, parse_columns
from initlab.data.contents import ENCODING_VERSION, GROUP_SPLIT_VERSION, compute_content_settings
from initlab.data.files import convert_frame, parse_table_file, read_file_bytes
from initlab.data.identifiers import is_row_identifier, reject_undeclared_groups
from initlab.data.raw_table import RawTable
from initlab.data.splits import find_duplicate_groups
from initlab.data.targets import parse_targets


def load_dataset(config: DatasetConfig) -> LoadedDataset:
    require(config.path or config.in_memory is not None, "dataset=table needs dataset.path=FILE")
    require(config.target, "dataset=table needs dataset.target=COLUMN")
    if config.path:
        content = read_file_bytes(path := Path(config.path))
        settings = compute_content_settings(path.name, content)
        table = parse_table_file(
            path, content, config.target, config.header, config.sheet, config.encoding
        )
        del content
    else:
        table = convert_frame(config.in_memory, "the DataFrame")
    target_name = table.get_column(str(config.target), "dataset.target")
    dropped_names = {table.get_column(column, "dataset.drop") for column in config.drop or []}
    categorical_names = {
        table.get_column(column, "dataset.categorical") for column in config.categorical or []
    }
    kept_names = categorical_names | {
        table.get_column(column, "dataset.keep") for column in config.keep or []
    }
    require(target_name not in dropped_names, f"dataset.drop lists the target, {target_name!r}")
    group_name = time_name = None
    if isinstance(config.group_column, str):
        group_name = table.get_column(config.group_column, "dataset.group_column")
        categorical_names.add(group_name)
    if config.time_column:
        time_name = table.get_column(config.time_column, "dataset.time_column")
        kept_names.add(time_name)
    require(target_name not in (group_name, time_name), "the target cannot also split the rows")
    input_names = [name for name in table.columns if name not in {target_name, *dropped_names}]
    all_columns = parse_columns(
        table,
        list(dict.fromkeys([target_name, *input_names, *filter(None, [group_name, time_name])])),
        categorical_names,
        config.decimal,
        date_format=config.date_format,
    )
    target, *columns = all_columns
    columns_by_name = {column.name: column for column in all_columns}
    if not config.path:
        layout = repr([(column.name, column.levels) for column in all_columns]).encode()
        settings = compute_content_settings(
            "DataFrame", layout, *(column.values.tobytes() for column in all_columns)
        )
    for column in all_columns:
        row_index = int(np.isinf(column.values).argmax()) if len(table) else 0
        require(
            not np.isinf(column.values[row_index : row_index + 1]).any(),
            f"column {column.name!r} of {table.name} is infinite in data row {row_index + 1:,}",
        )

    notes, labels = [f"target: {target_name}", *table.notes], target.values.copy()
    if _has_sum_row(all_columns):
        notes.append(f"left out: data row {len(labels):,}, which holds the sums of the others")
        labels[-1] = np.nan
    if unlabelled_count := int(np.isnan(target.values).sum()):
        notes.append(f"left out: {format_count(unlabelled_count, 'row')} with no target")
    targets = parse_targets(labels, target.levels, config.task, target_name)
    drop_reasons = dict.fromkeys(sorted(dropped_names), "as asked")
    is_labelled = ~np.isnan(targets.values)
    if group_name:
        drop_reasons[group_name] = "the group"
    for column in columns:
        is_decided = column.name in kept_names or column.name in drop_reasons
        if not is_decided and is_row_identifier(column, is_labelled, targets.task.has_classes):
            drop_reasons[column.name] = "an ID" if column.is_numeric else "an ID or free text"
    input_columns = [column for column in columns if column.name not in drop_reasons]
    require_inputs(table.name, input_columns, drop_reasons)
    hashes = _hash_rows([target, *input_columns])

    groups = times = None
    if group_name:
        groups = _get_complete_values(columns_by_name[group_name], is_labelled)
    elif time_name:
        require(columns_by_name[time_name].is_numeric, f"{time_name!r} must hold dates or numbers")
        times = _get_complete_values(columns_by_name[time_name], is_labelled)
        notes.append(f"the latest rows by {time_name} test, so trials do not resample the split")
    elif config.group_column is None:
        groups = find_duplicate_groups(hashes)
        first_rows = np.unique(hashes, return_index=True)[1]
        candidate_columns = [column for column in columns if column.name not in kept_names]
        candidate_columns += _parse_dropped_columns(table, dropped_names)
        for column in candidate_columns:
            distinct_column = replace(column, values=column.values[first_rows])
            reject_undeclared_groups(distinct_column, targets.values[first_rows])
    settings["dataset.preparation"] = GROUP_SPLIT_VERSION if group_name else ENCODING_VERSION
    encoding = ColumnEncoding(
        names=[name for name in table.columns if name != target_name],
        scalings={},
        exact_names=frozenset(column.name for column in columns if column.keeps_case),
        decimal=config.decimal,
        date_format=config.date_format,
    )
    return LoadedDataset(
        targets.task,
        partial(encode_columns, table.name, input_columns, drop_reasons, encoding),
        targets.values,
        targets.class_names,
        settings=settings,
        notes=tuple(notes),
        row_hashes=hashes,
        groups=groups,
        times=times,
    )


def _has_sum_row(columns: list[Column]) -> bool:
    numeric_values = [
        column.values
        for column in columns
        if column.is_numeric and not np.isnan(column.values[-1:]).all()
    ]
    is_sum = [
        len(values) > 5 and values[-1] != 0 and np.isclose(values[-1], np.nansum(values[:-1]))
        for values in numeric_values
    ]
    return 2 * sum(is_sum) > len(is_sum)


def _get_complete_values(column: Column, is_labelled: np.ndarray) -> np.ndarray:
    is_missing = is_labelled & np.isnan(column.values)
    require(
        not is_missing.any(),
        f"column {column.name!r} splits the rows, but is empty in data row "
        f"{is_missing.argmax() + 1:,}",
    )
    return column.values


def _parse_dropped_columns(table: RawTable, names: set[str]) -> list[Column]:
    """A column that the user dropped may still identify groups."""
    columns = []
    for name in sorted(names):
        with suppress(InputError):  # The user may have dropped it because it cannot be parsed.
            columns += parse_columns(table, [name])
    return columns


def _hash_rows(columns: list[Column]) -> np.ndarray:
    hashes = np.zeros(len(columns[0].values), np.uint64)
    for column in columns:
        hashes = (hashes ^ column.values.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(31)
    return hashes
