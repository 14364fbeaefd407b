"""Load arrays with any row shape: from an .npz file, from Python, or the embedded MNIST-1D."""

import io
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from initlab.core.config import DatasetConfig
from initlab.core.dataset import ColumnEncoding, Inputs, LoadedDataset, Scaling, Split
from initlab.core.errors import InputError, require
from initlab.core.tasks import CLASSIFICATION, REGRESSION
from initlab.core.text import format_count
from initlab.data.contents import ENCODING_VERSION, check_byte_count, compute_content_settings
from initlab.data.scaling import fit_scaling, standardize_values
from initlab.data.splits import find_duplicate_groups
from initlab.data.targets import Targets, list_numbered_classes, parse_targets

ARRAY_NAMES = ("x", "y", "x_test", "y_test")
MNIST1D_PATH = Path(__file__).parent / "mnist1d" / "mnist1d.npz"


def load_dataset(config: DatasetConfig) -> LoadedDataset:
    if config.name == "mnist1d":
        x, y, test_indices = _concatenate_arrays(_read_npz(MNIST1D_PATH))
        inputs, class_names = Inputs(x[:, None]), list_numbered_classes(10)
        return LoadedDataset(
            CLASSIFICATION, lambda _: inputs, y.astype(float), class_names, test_indices
        )

    require(not config.group_column, "arrays have no columns; dataset.group_column can be false")
    require(config.in_memory or config.path, "dataset=arrays needs dataset.path=FILE.npz")
    x, y, test_indices = _concatenate_arrays(config.in_memory or _read_npz(Path(str(config.path))))
    levels = None
    if y.dtype.kind not in "biuf":
        names, y = np.unique(np.char.strip(y.astype(str)), return_inverse=True)
        levels = names.tolist()
    require(np.isfinite(y).all(), "y must be finite")
    require(
        config.standardize or not np.isnan(x).any(),
        "x has missing values. Replace them, or add dataset.standardize=true to use the mean.",
    )
    if y.ndim == 1:
        targets = parse_targets(y.astype(float), levels, config.task, "y")
    else:
        require(
            levels is None and config.task in (None, REGRESSION.name),
            f"classification needs one class for each row; y is {y.shape}",
        )
        targets = Targets(REGRESSION, y.astype(float), [])

    layout = repr([x.shape, x.dtype, None if test_indices is None else len(test_indices)]).encode()
    row_hashes = np.array([hash(row.tobytes()) for row in x])
    file_name = Path(config.path or "arrays").name
    return LoadedDataset(
        targets.task,
        partial(_encode_inputs, x, bool(config.standardize)),
        targets.values,
        targets.class_names,
        test_indices,
        keeps_target_scale=not config.standardize,
        settings=compute_content_settings(file_name, layout, x, targets.values)
        | {"dataset.preparation": ENCODING_VERSION},
        row_hashes=row_hashes,
        groups=None if config.group_column is False else find_duplicate_groups(row_hashes),
        raw_inputs=x,
    )


def _read_npz(path: Path) -> list[np.ndarray]:
    require(path.is_file(), f"there is no file {path}")
    check_byte_count(path, path.stat().st_size)
    content = io.BytesIO(path.read_bytes())
    require(zipfile.is_zipfile(content), f"{path} is not an .npz file, as numpy.savez writes")
    try:
        entries = zipfile.ZipFile(content).infolist()
        check_byte_count(path, sum(entry.file_size for entry in entries))
        content.seek(0)
        with np.load(content, allow_pickle=False) as file:
            arrays = {name.lower(): file[name] for name in file.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}, which must contain no pickles: {error}") from error
    has_test_set = "x_test" in arrays or "y_test" in arrays
    expected_names = ARRAY_NAMES if has_test_set else ARRAY_NAMES[:2]
    require(
        arrays.keys() >= set(expected_names),
        f"{path} needs x and y, and both x_test and y_test or neither; it has {', '.join(arrays)}",
    )
    return [arrays[name] for name in expected_names]


def _concatenate_arrays(
    arrays: list[np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return all inputs, all targets, and the indices of the rows from `x_test`."""
    input_parts = arrays[::2]
    target_parts = [_flatten_targets(y) for y in arrays[1::2]]
    train_shape = input_parts[0].shape
    for x, y in zip(input_parts, target_parts, strict=True):
        require(x.dtype.kind in "biuf", f"x must hold numbers, not {x.dtype}; text needs a table")
        require(x.shape[:1] == y.shape[:1], f"x has the shape {x.shape}, but y has {len(y):,} rows")
        require(x.shape[1:] == train_shape[1:], f"x is {train_shape}, but x_test is {x.shape}")
    require(len({y.shape[1:] for y in target_parts}) == 1, "y and y_test have different shapes")
    x = np.concatenate(input_parts)
    x = np.ascontiguousarray(x[:, None] if x.ndim == 1 else x)
    require(x.size, f"x is empty: its shape is {x.shape}")
    is_invalid = np.isinf(x) if x.ndim == 2 else ~np.isfinite(x)  # In a matrix, NaN means missing.
    invalid_count = int(is_invalid.sum())
    require(not invalid_count, f"x is not finite in {format_count(invalid_count, 'element')}")
    test_indices = np.arange(train_shape[0], len(x)) if len(input_parts) == 2 else None
    return x, np.concatenate(target_parts), test_indices


def _flatten_targets(y: np.ndarray) -> np.ndarray:
    """Return [rows] for a single column or a one-hot matrix, and otherwise [rows, outputs]."""
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    require(y.ndim and y.size, f"y must have values for each row; it is {y.shape}")
    return y.reshape(-1) if y.size == len(y) else y.reshape(len(y), -1)


def _encode_inputs(x: np.ndarray, standardize: bool, split: Split) -> Inputs:
    return standardize_inputs(x, split.train) if standardize else Inputs(x)


def standardize_inputs(x: np.ndarray, train_indices: np.ndarray) -> Inputs:
    """Standardise a matrix by column, and images or signals with one global mean and std."""
    numbers = x.astype(np.float32)
    if x.ndim > 2:
        train_values = numbers[train_indices]
        mean, std = float(train_values.mean(dtype=float)), float(train_values.std(dtype=float))
        numbers -= np.float64(mean)
        return Inputs(numbers, std or 1.0, offset=mean)
    scalings = {}
    for column_index, column in enumerate(x.T):
        values, scaling = column.astype(float), Scaling()
        if not np.isnan(values[train_indices]).all():
            scaling = fit_scaling(values, train_indices)
        numbers[:, column_index] = standardize_values(values, scaling)
        scalings[str(column_index)] = scaling
    return Inputs(numbers, columns=ColumnEncoding(list(scalings), scalings))
