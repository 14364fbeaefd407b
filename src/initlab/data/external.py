"""The placeholder for data that the user's training code reads. It has no rows."""

import numpy as np

from initlab.core.config import DatasetConfig
from initlab.core.dataset import Inputs, LoadedDataset
from initlab.core.tasks import REGRESSION


def load_dataset(config: DatasetConfig) -> LoadedDataset:
    return LoadedDataset(REGRESSION, lambda _: Inputs(np.zeros((0, 0))), np.zeros(0), [])
