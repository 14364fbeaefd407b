"""Encode a dataset for one split."""

import numpy as np

from initlab.core.dataset import EncodedData, Inputs, LoadedDataset, Split
from initlab.core.errors import require
from initlab.core.metrics import METRICS, TEST_LOSS
from initlab.core.specs import CellSpec

MAX_CACHED_BYTES = 256 * 2**20


def encode_split(
    dataset: LoadedDataset, split: Split, uses_raw_inputs: bool = False
) -> EncodedData:
    """Return all rows, scaled with statistics of `split.train` only."""
    cache, key = dataset.encoding_cache, f"{split.key} {uses_raw_inputs}"
    if key not in cache:
        cache[key] = _encode_uncached(dataset, split, uses_raw_inputs)
        # The first entry is the cell's first split, which describes the data and is always needed.
        if len(cache) > 2 and len(cache) * cache[key].byte_count > MAX_CACHED_BYTES:
            del cache[list(cache)[1]]
    return cache[key]


def compute_baseline_scores(
    cell: CellSpec, split: Split, evaluation_indices: np.ndarray
) -> dict[str, float]:
    """Return the scores, by metric name, of the constant predictor fitted on `split.train`."""
    dataset = cell.dataset
    targets = _encode_targets(dataset, split)
    scores = dataset.task.compute_baseline_scores(
        targets[split.train], targets[evaluation_indices], len(dataset.class_names)
    )
    if cell.config.is_paired:
        scores[TEST_LOSS.name] = scores[cell.config.loss.name]
    return {name: score for name, score in scores.items() if name in METRICS}


def _encode_uncached(dataset: LoadedDataset, split: Split, uses_raw_inputs: bool) -> EncodedData:
    if uses_raw_inputs and dataset.raw_inputs is not None:
        inputs = Inputs(dataset.raw_inputs)
    else:
        inputs = dataset.encode_inputs(split)
    return EncodedData(inputs, _encode_targets(dataset, split), len(dataset.class_names))


def compute_target_scaling(
    dataset: LoadedDataset, split: Split
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the mean and the std that standardise the targets, or None if they are unchanged."""
    if not dataset.task.standardizes_targets or dataset.keeps_target_scale:
        return None
    stds = dataset.targets[split.train].std(0)
    return dataset.targets[split.train].mean(0), np.where(stds > 0, stds, 1)


def _encode_targets(dataset: LoadedDataset, split: Split) -> np.ndarray:
    """Regression targets are shifted and scaled at most. They are never clipped."""
    targets = np.nan_to_num(dataset.targets)
    if dataset.task.has_classes:
        return targets.astype(np.int16)
    require(np.ptp(targets[split.train], axis=0).any(), "the target is constant")
    mean, std = compute_target_scaling(dataset, split) or (0, 1)
    return (targets - mean) / std
