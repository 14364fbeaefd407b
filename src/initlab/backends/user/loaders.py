"""The data of one fit of a LightningModule, as arguments of the Trainer's methods."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from initlab.backends.inputs import SplitEncoder
from initlab.backends.nested_targets import instantiate_nested_targets
from initlab.core.config import DatasetConfig
from initlab.core.dataset import Split
from initlab.core.imports import resolve_target
from initlab.core.specs import CellSpec


@dataclass(frozen=True)
class TrainerData:
    datamodule: Any = None
    train: Any = None
    validation: Any = None
    test: Any = None


def create_trainer_data(cell: CellSpec, split: Split) -> TrainerData:
    """Return new objects, so that one fit does not affect the next."""
    if not cell.config.dataset.is_external:
        return _create_row_loaders(cell, split)
    data = _get_external_data(cell.config.dataset)
    if not isinstance(data, tuple | list):
        return TrainerData(datamodule=copy.copy(data))
    # A loader may have its own generator. Its dataset is shared, because it may be large.
    shared_objects = {id(loader.dataset): loader.dataset for loader in data}
    return TrainerData(None, *copy.deepcopy(data, shared_objects))


def _get_external_data(config: DatasetConfig) -> Any:
    """Return a data module, a tuple of loaders, or None if the module has its own loaders."""
    if not config.factory:
        return config.in_memory
    arguments = dict(config.factory)
    function = resolve_target(arguments.pop("_target_"), "dataset")
    return function(**instantiate_nested_targets(arguments))


def _create_row_loaders(cell: CellSpec, split: Split) -> TrainerData:
    """A batch is (x, y), where y holds class indices, or has the shape [rows, outputs]."""
    encoder = SplitEncoder(cell, [split], torch.float32, torch.device("cpu"))
    config = cell.config.dataset

    def create_loader(indices: np.ndarray, shuffle: bool = False) -> DataLoader[Any]:
        (inputs,), (targets,) = encoder.encode_rows(torch.as_tensor(indices)[None])
        targets = targets.argmax(0) if encoder.class_count else targets.T
        return DataLoader(TensorDataset(inputs, targets), config.batch_size, shuffle)

    train_loader = create_loader(split.train, config.shuffle)
    return TrainerData(
        None, train_loader, create_loader(split.validation), create_loader(split.test)
    )
