"""Select the reader for a dataset."""

from dataclasses import fields
from importlib import import_module

from initlab.core.config import DatasetConfig
from initlab.core.dataset import LoadedDataset

# `dataset.reader` -> the module that defines `load_dataset`. It is imported on first use.
READERS = {
    "arrays": "initlab.data.arrays",
    "census": "initlab.data.census",
    "external": "initlab.data.external",
    "images": "initlab.data.images",
    "table": "initlab.data.table",
}
# The readers ignore these fields. `in_memory` counts by its identity.
NON_READER_FIELDS = ("batch_size", "shuffle", "folds", "test_fraction", "hidden", "in_memory")


def load_dataset(config: DatasetConfig) -> LoadedDataset:
    """Read the dataset. Nothing is cached, so its content hash always matches its rows."""
    return import_module(READERS[config.reader]).load_dataset(config)


def get_source_key(config: DatasetConfig) -> str:
    """Return a key that is equal for configs of one sweep that load the same dataset."""
    names = [field.name for field in fields(config) if field.name not in NON_READER_FIELDS]
    return repr([id(config.in_memory), *(getattr(config, name) for name in names)])
