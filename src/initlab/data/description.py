"""Describe how a dataset was interpreted and split, for the terminal and the report."""

from collections.abc import Sequence

import numpy as np

from initlab.core.dataset import EncodedData, LoadedDataset, Split
from initlab.core.text import format_truncated_list

MIN_TEST_ROWS_PER_CLASS = 5
MIN_REPORTED_DUPLICATE_FRACTION = 0.01


def describe_dataset(
    dataset: LoadedDataset, splits: Sequence[Split], data: EncodedData
) -> list[str]:
    """Return a summary line, followed by notes. `data` is the encoding for `splits[0]`."""
    split = splits[0]
    row_counts = {
        "train": len(split.train),
        "validate": len(split.validation),
        "test": len(split.test),
    }
    sizes = ", ".join(f"{count:,} {role}" for role, count in row_counts.items() if count)
    if len(splits) > 1:
        sizes = f"in each of {len(splits)} folds, about {sizes}"
    shape = "×".join(map(str, data.inputs.shape))
    target = f"{data.class_count} classes" if dataset.task.has_classes else dataset.task.name
    if dataset.task.standardizes_targets and not dataset.keeps_target_scale:
        target += ", standardised"
    return [
        f"{sum(row_counts.values()):,} rows ({sizes}), inputs: {shape}, target: {target}",
        *dataset.notes,
        *data.inputs.notes,
        *_describe_rare_classes(dataset, splits),
        *_describe_duplicate_rows(dataset, splits),
    ]


def _describe_rare_classes(dataset: LoadedDataset, splits: Sequence[Split]) -> list[str]:
    if not dataset.task.has_classes:
        return []
    test_indices = np.concatenate([split.test for split in splits])
    class_names = np.array(dataset.class_names)
    counts = np.bincount(dataset.targets[test_indices].astype(int), minlength=len(class_names))
    if (counts == 0).any():
        names = format_truncated_list(class_names[counts == 0], 10)
        return [f"weakness: classes never tested: {names}"]
    if (counts < MIN_TEST_ROWS_PER_CLASS).any():
        names = format_truncated_list(class_names[counts < MIN_TEST_ROWS_PER_CLASS], 10)
        return [f"weakness: classes tested on under {MIN_TEST_ROWS_PER_CLASS} rows: {names}"]
    return []


def _describe_duplicate_rows(dataset: LoadedDataset, splits: Sequence[Split]) -> list[str]:
    hashes = dataset.row_hashes
    if hashes is None:
        return []
    test_row_count = sum(len(split.test) for split in splits)
    duplicate_count = sum(np.isin(hashes[s.test], hashes[s.train]).sum() for s in splits)
    if duplicate_count < MIN_REPORTED_DUPLICATE_FRACTION * test_row_count:
        return []
    return [
        f"weakness: {duplicate_count:,} of the {test_row_count:,} test rows are copies of "
        "training rows, which makes every score optimistic"
    ]
