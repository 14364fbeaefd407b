"""Convert rows of encoded data to input and target tensors."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from initlab.core.config import CellConfig
from initlab.core.dataset import Split
from initlab.core.specs import CellSpec
from initlab.data.encoding import encode_split

SAMPLE_ROWS = 100  # The batch size for data-dependent initialisers and layer statistics.


class SplitEncoder:
    """Keeps each split's encoding on `device` in compact form, and expands the requested rows."""

    def __init__(
        self, cell: CellSpec, splits: Sequence[Split], dtype: torch.dtype, device: torch.device
    ) -> None:
        uses_raw_inputs = cell.traits.uses_raw_inputs
        encodings = [encode_split(cell.dataset, split, uses_raw_inputs) for split in splits]
        inputs = [encoding.inputs for encoding in encodings]
        is_token_data = uses_raw_inputs and inputs[0].numbers.dtype.kind != "f"
        self.input_dtype = torch.long if is_token_data else dtype
        self.target_dtype = dtype
        self.class_count = encodings[0].class_count
        self.category_count = inputs[0].category_count
        self.numbers = StackedArrays([split_inputs.numbers for split_inputs in inputs], device)
        self.codes = StackedArrays([split_inputs.codes for split_inputs in inputs], device)
        self.targets = StackedArrays([encoding.targets for encoding in encodings], device)
        self.divisors = None  # [splits, 1, *shape], where any axis of the shape may have size 1.
        if any(np.any(split_inputs.divisor != 1) for split_inputs in inputs):
            row_axis_count = inputs[0].numbers.ndim
            divisors = [
                np.array(split_inputs.divisor, ndmin=row_axis_count) for split_inputs in inputs
            ]
            self.divisors = torch.as_tensor(np.stack(divisors), dtype=dtype, device=device)

    def select_splits(self, split_indices: Tensor) -> Self:
        """Return a view whose leading axis has the splits `split_indices`."""
        encoder = copy.copy(self)
        for name in ("numbers", "codes", "targets"):
            arrays = copy.copy(getattr(self, name))
            if arrays.offsets is not None:
                arrays.offsets = arrays.offsets[split_indices]
            setattr(encoder, name, arrays)
        if self.divisors is not None:
            encoder.divisors = self.divisors[split_indices]
        return encoder

    def encode_rows(self, row_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return inputs as [splits, rows, *shape] and targets as [splits, outputs, rows]."""
        inputs = self.numbers.select_rows(row_indices).to(self.input_dtype)
        if self.divisors is not None:
            inputs /= self.divisors
        if self.category_count:
            one_hot = inputs.new_zeros(*row_indices.shape, self.category_count + 1)
            one_hot.scatter_(2, self.codes.select_rows(row_indices).long(), 1)
            # Column 0 collects the categories that do not occur in the training rows.
            inputs = torch.cat([inputs, one_hot[..., 1:]], 2)
        targets = self.targets.select_rows(row_indices)
        targets = targets[:, None] if targets.ndim == 2 else targets.mT.contiguous()
        if self.class_count:
            targets = targets == torch.arange(self.class_count, device=targets.device)[:, None]
        return inputs, targets.to(self.target_dtype)


class StackedArrays:
    """One array for each split, concatenated on the device. A shared array is stored once."""

    def __init__(self, arrays: list[np.ndarray], device: torch.device) -> None:
        self.offsets = None
        values = arrays[0]
        if any(array is not values for array in arrays):
            self.offsets = torch.arange(len(arrays), device=device)[:, None] * len(values)
            values = np.concatenate(arrays)
        self.values = torch.as_tensor(values, device=device)

    def select_rows(self, row_indices: Tensor) -> Tensor:
        """`row_indices` is [splits, rows]."""
        if self.offsets is not None:
            row_indices = row_indices + self.offsets
        return self.values.index_select(0, row_indices.flatten()).unflatten(0, row_indices.shape)


def get_epoch_order(config: CellConfig, split: Split, epoch: int) -> np.ndarray:
    """Return the training row indices in the order of `epoch`, which counts from 0."""
    if not config.dataset.shuffle:
        return split.train
    return np.random.default_rng([config.seed, epoch + 1, split.index]).permutation(split.train)


def get_sample_batch(cell: CellSpec, split: Split) -> Tensor:
    """Return the first SAMPLE_ROWS training inputs, on the CPU in float32."""
    row_indices = torch.as_tensor(get_epoch_order(cell.config, split, 0)[:SAMPLE_ROWS])
    encoder = SplitEncoder(cell, [split], torch.float32, torch.device("cpu"))
    return encoder.encode_rows(row_indices[None])[0][0]
