"""Convert the Python API's `data` and `target` arguments to overrides."""

import sys
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from initlab.config.arguments import ParsedArgument
from initlab.config.composer import Override
from initlab.config.files import list_options
from initlab.config.source_hash import compute_source_hash
from initlab.core.checks import format_suggestion
from initlab.core.errors import InputError, require


def parse_datasets(data: Any, target: Any) -> dict[str, ParsedArgument]:
    """`data` is one dataset, a list of them, or a mapping from display names."""
    if isinstance(data, Mapping):
        datasets = {str(name): dataset for name, dataset in data.items()}
    elif isinstance(data, list) and data and all(_is_whole_dataset(x, target) for x in data):
        names = [_get_default_name(dataset, number) for number, dataset in enumerate(data, 1)]
        require(len(set(names)) == len(names), "two datasets have the same name; pass a dict")
        datasets = dict(zip(names, data, strict=True))
    else:
        require(not isinstance(target, Mapping), "a dict of targets needs a dict of datasets")
        return {"": parse_data(data, target)}

    require(datasets, "data must not be empty")
    parsed = {}
    for name, dataset in datasets.items():
        argument = parse_data(dataset, target.get(name) if isinstance(target, Mapping) else target)
        has_own_name = isinstance(dataset, str | PathLike) and name == Path(dataset).name
        objects = argument.objects if has_own_name else argument.objects | {"dataset.title": name}
        parsed[name] = ParsedArgument(argument.overrides, objects)
    return parsed


def _is_whole_dataset(value: Any, target: Any) -> bool:
    """Unlike the parts of `[x, y]`."""
    is_table = hasattr(value, "columns") and target is not None
    is_pair = isinstance(value, tuple) and bool(value) and not np.isscalar(value[0])
    return (
        is_table
        or is_pair
        or isinstance(value, str | PathLike)
        or hasattr(value, "train_dataloader")
    )


def _get_default_name(dataset: Any, number: int) -> str:
    return Path(dataset).name if isinstance(dataset, str | PathLike) else f"dataset {number}"


def parse_data(data: Any, target: str | None) -> ParsedArgument:
    objects: dict[str, Any] = {} if target is None else {"dataset.target": str(target)}
    if data is None:
        return ParsedArgument(objects=objects)
    if isinstance(data, str) and data in list_options("dataset"):
        return _select_dataset(data, objects)
    if isinstance(data, str | PathLike):
        path = Path(data).expanduser()
        suggestion = format_suggestion(fspath(data), list_options("dataset"))
        require(
            path.exists(), f"data={fspath(data)!r} is neither a file nor a dataset.{suggestion}"
        )
        name = "arrays" if path.suffix.lower() == ".npz" else "table"
        return _select_dataset(name, objects | {"dataset.path": str(path)})
    if hasattr(data, "train_dataloader"):
        require(not isinstance(data, type), f"data must be an instance, as in {data!r}()")
        names = {"dataset.name": type(data).__name__, "dataset.in_memory": data}
        return _select_dataset("external", objects | names)
    loaders = tuple(data) if isinstance(data, tuple | list) else (data,)
    if loaders and all(hasattr(loader, "batch_sampler") for loader in loaders):
        require(len(loaders) <= 3, "data takes up to three DataLoaders: train, validation and test")
        return _select_dataset("external", objects | {"dataset.in_memory": loaders})
    if hasattr(data, "columns"):
        frame = data if hasattr(data, "iloc") else data.to_pandas()
        return _select_dataset("table", objects | {"dataset.in_memory": frame})
    return _parse_arrays(data, objects)


def _select_dataset(name: str, objects: dict[str, Any]) -> ParsedArgument:
    return ParsedArgument([Override("dataset", [name])], objects)


def _parse_arrays(data: Any, objects: dict[str, Any]) -> ParsedArgument:
    torch = sys.modules.get("torch")  # If torch is not imported, `data` contains no torch objects.
    parts = list(data) if isinstance(data, tuple | list) else [data]
    if torch and all(isinstance(part, torch.utils.data.Dataset) for part in parts):
        parts = [tensor for dataset in parts for tensor in _read_torch_dataset(torch, dataset)]
    require(len(parts) in (2, 4), "data must be (x, y) or (x, y, x_test, y_test)")
    if hasattr(parts[0], "columns"):
        return _parse_frames(parts[::2], parts[1::2])

    arrays = []
    for part in parts:
        is_tensor = torch and isinstance(part, torch.Tensor)
        arrays.append(np.asarray(part.detach().cpu() if is_tensor else part))
    return _select_dataset("arrays", objects | {"dataset.in_memory": arrays})


def _read_torch_dataset(torch: Any, dataset: Any) -> list[Any]:
    loader = torch.utils.data.DataLoader(dataset, batch_size=1_000, generator=torch.Generator())
    try:
        with torch.random.fork_rng([]):
            batches, repeated_batch = list(loader), next(iter(loader))
        inputs, targets = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    except (TypeError, ValueError, RuntimeError, StopIteration) as error:
        raise InputError(
            f"a Dataset's items must be (input, target) pairs of equal shapes: {error}"
        ) from error
    require(
        compute_source_hash(batches[0]) == compute_source_hash(repeated_batch),
        "the Dataset gives other items each time, as with a random transform, but the built-in "
        "loop reads it only once. Pass DataLoaders with a LightningModule, or use train_fn=.",
    )
    return [inputs, targets]


def _parse_frames(input_frames: list[Any], target_arrays: list[Any]) -> ParsedArgument:
    """Join the training frame, an optional test frame and their targets into one table."""
    import pandas as pd

    targets = [np.asarray(array).ravel() for array in target_arrays]
    require(
        list(map(len, input_frames)) == list(map(len, targets)),
        "x and y have different row counts",
    )
    frame = pd.concat(input_frames, ignore_index=True)
    target_column = "y"
    if target_column in frame:
        target_column += "_" * max(len(str(column)) for column in frame)
    frame[target_column] = np.concatenate(targets)

    objects = {"dataset.in_memory": frame, "dataset.target": target_column}
    if len(input_frames) == 2:
        train_row_count = len(input_frames[0])
        objects["dataset.train_rows"] = [0, train_row_count]
        objects["dataset.test_rows"] = [train_row_count, len(frame)]
    return _select_dataset("table", objects)
