"""Assign rows to the training, validation and test sets."""

import math

import numpy as np

from initlab.core.config import CellConfig, DatasetConfig
from initlab.core.dataset import LoadedDataset, Split
from initlab.core.errors import InputError, require

VALIDATION_FRACTION = 0.2  # Of the rows outside the test set.
MAX_VALIDATION_ROWS = 5_000
MIN_DISTINCT_ROWS = 20
MAX_CACHED_INDICES = 10_000_000

SplitRows = tuple[np.ndarray, np.ndarray, np.ndarray]  # Training, validation and test indices.


def is_split_random(dataset: LoadedDataset, config: CellConfig) -> bool:
    """Return whether the splits can depend on `config.seed`."""
    return config.is_paired or config.uses_validation or not dataset.validates_on_unused_rows


def sample_split(dataset: LoadedDataset, config: CellConfig, trial_index: int) -> Split:
    """Return the split of one trial. Without paired trials, all trials have the same split."""
    if config.dataset.is_external:
        no_rows = np.zeros(0, int)
        return Split(0, "external", no_rows, no_rows, no_rows)
    index = trial_index if config.is_paired else 0
    seed = config.seed if is_split_random(dataset, config) else None
    options = [config.dataset.folds, config.dataset.test_fraction, config.uses_validation]
    key = repr([*options, config.is_paired, seed, index])
    cache = dataset.split_cache
    if key not in cache:
        train, validation, test = _sample_rows(dataset, config, index)
        require(
            len(train) and len(test) and (len(validation) or not config.uses_validation),
            f"{config.dataset.path or 'the data'} has too few rows to train, validate and test",
        )
        if len(cache) * len(dataset.targets) > MAX_CACHED_INDICES:
            del cache[next(iter(cache))]
        cache[key] = Split(index, key, train, validation, test, has_fixed_columns=config.is_paired)
    return cache[key]


def split_stratified(
    indices: np.ndarray, strata: np.ndarray, fraction: float, seed: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a random `fraction` of each stratum, but never a stratum's last row.

    Return the remaining and the held-out `indices`, sorted.
    """
    order = np.random.default_rng(seed).permutation(len(indices))
    order = order[np.argsort(strata[order], kind="stable")]
    stratum_sizes = np.bincount(strata)
    stratum_starts = stratum_sizes.cumsum() - stratum_sizes
    rank_in_stratum = np.arange(len(indices)) - np.repeat(stratum_starts, stratum_sizes)
    held_out_counts = np.minimum(np.round(stratum_sizes * fraction), stratum_sizes - 1)
    is_held_out = rank_in_stratum < np.repeat(held_out_counts, stratum_sizes)
    return np.sort(indices[order[~is_held_out]]), np.sort(indices[order[is_held_out]])


def find_duplicate_groups(row_hashes: np.ndarray) -> np.ndarray | None:
    """Return the groups of identical rows, or None if all rows differ."""
    return row_hashes if len(np.unique(row_hashes)) < len(row_hashes) else None


def _sample_rows(dataset: LoadedDataset, config: CellConfig, index: int) -> SplitRows:
    rows, test = _get_predefined_rows(dataset, config.dataset)
    if config.dataset.folds != 1 and test is not None:
        rows, test = np.union1d(rows, test), None
    if dataset.times is not None:
        require(test is None, "dataset.time_column cannot be combined with dataset.test_rows")
        return _split_by_time(dataset.times, rows, config, index)
    if dataset.groups is not None and config.dataset.group_column:
        return _split_by_group(dataset.groups, rows, test, config, index)
    sample_rows = _sample_trial_rows if config.is_paired else _sample_shared_rows
    if dataset.groups is None:
        return sample_rows(dataset, config, index, rows, test)

    # Split the first of each set of identical rows, which keeps the stratification.
    groups = dataset.groups
    first_rows = np.sort(rows[np.unique(groups[rows], return_index=True)[1]])
    require(
        len(first_rows) >= min(MIN_DISTINCT_ROWS, len(rows) / 2),
        f"the data has only {len(first_rows)} distinct rows, and identical rows stay on one side "
        "of a split. To treat them as independent, add dataset.group_column=false.",
    )
    parts = sample_rows(dataset, config, index, first_rows, test)
    train, validation, held_out = (rows[np.isin(groups[rows], groups[part])] for part in parts)
    return train, validation, held_out if test is None else test


def _split_by_group(
    groups: np.ndarray, rows: np.ndarray, test: np.ndarray | None, config: CellConfig, index: int
) -> SplitRows:
    from sklearn.model_selection import GroupKFold, GroupShuffleSplit

    def hold_out_groups(
        splitter: GroupKFold | GroupShuffleSplit, indices: np.ndarray, split_index: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        try:
            kept, held_out = list(splitter.split(indices, groups=groups[indices]))[split_index]
        except ValueError as error:
            message = f"dataset.group_column has too few groups for this split: {error}"
            raise InputError(message) from error
        return indices[kept], indices[held_out]

    def derive_seed(*keys: int) -> int:
        return int(np.random.SeedSequence([config.seed, *keys]).generate_state(1)[0])

    fold_count = int(config.dataset.folds)
    repetition, fold_index = divmod(index, fold_count)
    if test is None:
        seed = derive_seed(0, repetition)
        if fold_count > 1:
            splitter = GroupKFold(fold_count, shuffle=True, random_state=seed)
        else:
            fraction = config.dataset.test_fraction
            splitter = GroupShuffleSplit(1, test_size=fraction, random_state=seed)
        rows, test = hold_out_groups(splitter, rows, fold_index)
    else:
        require(
            not np.isin(groups[test], groups[rows]).any(),
            "a group of dataset.group_column has rows in both the training and the test rows",
        )
    if not config.uses_validation:
        return rows, rows[:0], test
    fraction = _count_validation_rows(len(rows)) / len(rows)
    splitter = GroupShuffleSplit(1, test_size=fraction, random_state=derive_seed(1, index))
    return *hold_out_groups(splitter, rows), test


def _split_by_time(
    times: np.ndarray, rows: np.ndarray, config: CellConfig, index: int
) -> SplitRows:
    """With folds, successive trials test on successive periods. Equal times stay together."""
    from sklearn.model_selection import TimeSeriesSplit, train_test_split

    periods = np.unique(times[rows])
    fold_count = int(config.dataset.folds)
    require(len(periods) >= 3 * (fold_count + 1), "dataset.time_column has too few distinct values")
    if fold_count > 1:
        folds = list(TimeSeriesSplit(fold_count).split(periods))
        train, test = (periods[indices] for indices in folds[index % fold_count])
    else:
        train, test = train_test_split(
            periods, test_size=config.dataset.test_fraction, shuffle=False
        )
    validation = train[:0]
    if config.uses_validation:
        train, validation = train_test_split(train, test_size=VALIDATION_FRACTION, shuffle=False)
    train, validation, test = (rows[np.isin(times[rows], p)] for p in (train, validation, test))
    return train, validation, test


def _sample_trial_rows(
    dataset: LoadedDataset,
    config: CellConfig,
    index: int,
    train: np.ndarray,
    test: np.ndarray | None,
) -> SplitRows:
    """All trials get equally many training rows, so that they can train as one population."""
    rng = np.random.default_rng([config.seed, 0, index + 1, 1])
    fold_count = int(config.dataset.folds)
    min_row_count = len(train)  # Over all trials, of the rows outside the test set.
    if fold_count > 1:
        all_indices = train
        repetition, fold_index = divmod(index, fold_count)
        train, test = _split_fold(
            dataset, all_indices, fold_count, [config.seed, repetition], fold_index
        )
        min_row_count = len(all_indices) - math.ceil(len(all_indices) / fold_count)
    elif test is None:
        assert config.dataset.test_fraction
        test_count = max(1, round(config.dataset.test_fraction * len(train)))
        train, test = _hold_out_count(dataset, train, test_count, rng)
        min_row_count = len(train)
    if not config.uses_validation or not len(train):
        return train, train[:0], test

    validation_count = _count_validation_rows(min_row_count)
    unused_indices = _list_unused_rows(dataset, train, test)
    if len(unused_indices) >= validation_count:
        return train, np.sort(rng.choice(unused_indices, validation_count, replace=False)), test
    validation_count += len(train) - min_row_count
    return *_hold_out_count(dataset, train, validation_count, rng), test


def _sample_shared_rows(
    dataset: LoadedDataset,
    config: CellConfig,
    index: int,
    train: np.ndarray,
    test: np.ndarray | None,
) -> SplitRows:
    """Return the single split of `protocol=paper`."""
    if test is None:
        assert config.dataset.test_fraction
        strata = _get_strata(dataset, train)
        train, test = split_stratified(
            train, strata, config.dataset.test_fraction, [config.seed, 0]
        )
    if not config.uses_validation or not len(train):
        return train, train[:0], test

    validation_count = _count_validation_rows(len(train))
    unused_indices = _list_unused_rows(dataset, train, test)
    if len(unused_indices) >= validation_count:
        return train, unused_indices[:validation_count], test
    strata, fraction = _get_strata(dataset, train), validation_count / len(train)
    return *split_stratified(train, strata, fraction, [config.seed, 0, index + 1]), test


def _get_predefined_rows(
    dataset: LoadedDataset, config: DatasetConfig
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the labelled rows outside the test set, and the test set if it is predefined."""
    indices = np.flatnonzero(~np.isnan(dataset.targets.reshape(len(dataset.targets), -1)[:, 0]))
    if config.train_rows and config.test_rows:
        require(
            max(config.train_rows[1], config.test_rows[1]) <= len(dataset.targets),
            f"dataset.train_rows={config.train_rows} and dataset.test_rows={config.test_rows} "
            f"exceed the {len(dataset.targets):,} rows of {config.path or config.name}",
        )
        return _select_range(indices, *config.train_rows), _select_range(indices, *config.test_rows)
    if dataset.test_indices is None:
        return indices, None
    return np.setdiff1d(indices, dataset.test_indices), dataset.test_indices


def _split_fold(
    dataset: LoadedDataset, indices: np.ndarray, fold_count: int, seed: list[int], fold_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Assign each stratum's rows to the folds round-robin. Fold sizes differ by at most one."""
    require(fold_count <= len(indices), f"there are too few rows for dataset.folds={fold_count}")
    shuffled_indices = _shuffle_within_strata(
        dataset, indices, np.random.default_rng([*seed, 0, 2])
    )
    is_test = np.arange(len(indices)) % fold_count == fold_index
    return np.sort(shuffled_indices[~is_test]), np.sort(shuffled_indices[is_test])


def _hold_out_count(
    dataset: LoadedDataset, indices: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Hold out exactly `count` rows, in proportion to the strata, by systematic sampling.

    scikit-learn's stratified splitters reject a class with fewer rows than there are subsets.
    """
    shuffled_indices = _shuffle_within_strata(dataset, indices, rng)
    positions = ((np.arange(count) + rng.random()) * len(indices) / count).astype(int)
    return np.sort(np.delete(shuffled_indices, positions)), np.sort(shuffled_indices[positions])


def _shuffle_within_strata(
    dataset: LoadedDataset, indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `indices` sorted by stratum, and in random order within each stratum."""
    shuffled_indices = rng.permutation(indices)
    return shuffled_indices[np.argsort(_get_strata(dataset, shuffled_indices), kind="stable")]


def _count_validation_rows(row_count: int) -> int:
    return min(MAX_VALIDATION_ROWS, math.ceil(VALIDATION_FRACTION * row_count))


def _list_unused_rows(dataset: LoadedDataset, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    if not dataset.validates_on_unused_rows:
        return train[:0]
    return np.delete(np.arange(len(dataset.targets)), np.concatenate([train, test]))


def _select_range(indices: np.ndarray, start: int, stop: int) -> np.ndarray:
    return indices[(indices >= start) & (indices < stop)]


def _get_strata(dataset: LoadedDataset, indices: np.ndarray) -> np.ndarray:
    if dataset.task.has_classes:
        return dataset.targets[indices].astype(int)
    return np.zeros(len(indices), int)
