"""The LightningDataModule of the built-in training loop. Its data is resident on the device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from initlab.backends.inputs import SAMPLE_ROWS, SplitEncoder, get_epoch_order, get_sample_batch
from initlab.backends.sparse import SparseInputs
from initlab.core.dataset import Split
from initlab.core.settings import compute_digest, select_groups
from initlab.core.specs import CellSpec
from initlab.data.encoding import encode_split
from initlab.data.splits import is_split_random

MAX_CURVE_POINTS = 50
MAX_CHECKPOINTS = 10
EARLY_VALIDATION_EIGHTIETHS = (1, 2, 4, 12)  # Of the step count.
EVALUATION_BATCH_ROWS = 500
SEQUENTIAL_EVALUATION_BATCH_ROWS = 128  # Keeps a convolution's patches in the CPU cache.
MAX_GROUP_ROWS = 25_000
MAX_GPU_GROUP_STEPS = 250
MAX_CACHED_BYTES = 512 * 2**20  # Batches that fit are built once and shared by all populations.
# The sparse first layer is faster below this fraction of non-zeros and above this input count.
MAX_SPARSE_DENSITY = 0.3
MIN_SPARSE_INPUTS = 64


@dataclass(frozen=True)
class Batch:
    """If the networks have different rows, `inputs` and `targets` have an extra leading axis.

    That axis indexes splits in the data module, and networks after `select_splits`.
    """

    inputs: Tensor | SparseInputs  # [rows, *shape]
    targets: Tensor  # [outputs, rows]
    mask: Tensor | None = None  # Along the leading axis. False where the rows are only padding.

    @property
    def is_shared(self) -> bool:
        return self.targets.ndim == 2

    def select_splits(self, split_indices: Tensor) -> "Batch":
        """Return the batch of each network, given the index of its split."""
        if self.is_shared:
            return self
        assert isinstance(self.inputs, Tensor)
        return create_batch(
            self.inputs.index_select(0, split_indices),
            self.targets.index_select(0, split_indices),
            None if self.mask is None else self.mask.index_select(0, split_indices),
        )


def create_batch(inputs: Tensor, targets: Tensor, mask: Tensor | None = None) -> Batch:
    """Remove a leading axis of size 1."""
    return Batch(inputs[0], targets[0], mask) if len(inputs) == 1 else Batch(inputs, targets, mask)


@dataclass(frozen=True)
class DeviceBatch:
    """The next training rows, which a `BatchGatherer` selects on the GPU."""

    row_count: int


@dataclass(frozen=True)
class BatchGroup:
    """The batches of one Lightning step, whose overhead exceeds that of one small update."""

    batches: Sequence[Batch | DeviceBatch]
    ends_with_validation: bool = False


class SplitDataModule(LightningDataModule):
    """Serves the batches of `splits`, which have equally many training rows.

    All epochs form a single Lightning epoch, which avoids the per-epoch overhead.
    """

    def __init__(
        self, cell: CellSpec, splits: Sequence[Split], device: torch.device, is_gpu: bool = False
    ) -> None:
        super().__init__()
        config = cell.config
        self.config, self.splits, self.device = config, splits, device
        self.is_gpu = is_gpu
        self.dtype = torch.float64 if config.trainer.precision == "64" else torch.float32
        self.step_count = cell.step_count
        self.batch_row_count = min(config.dataset.batch_size, len(splits[0].train))
        self.steps_per_epoch = math.ceil(len(splits[0].train) / config.dataset.batch_size)
        self.curve_steps = get_curve_steps(cell)
        self.checkpoint_steps = get_checkpoint_steps(cell)
        self.validation_steps = get_validation_steps(cell)
        self.encoder = SplitEncoder(cell, splits, self.dtype, device)

        self.validation_segments = self._build_segments([split.validation for split in splits])
        self.test_segments = self._build_segments([split.test for split in splits])
        # Copy every epoch's order to a GPU in advance, so that training never waits for the host.
        if is_gpu:
            epoch_orders = islice(
                self._iterate_epoch_orders(), None if config.dataset.shuffle else 1
            )
            self.row_order = torch.cat(list(epoch_orders), 1).to(device)

        self.is_sparse = not is_gpu and len(splits) == 1 and has_sparse_inputs(cell)
        self.is_rows_last = not is_gpu and cell.traits.supports_dense_backend
        sample_indices = next(self._iterate_epoch_orders())[:, :SAMPLE_ROWS]
        self.sample_batch = self._build_batch(sample_indices.to(device))
        total_bytes = len(splits) * estimate_batch_bytes(cell, self.is_sparse, not is_gpu)
        self.uses_cache = total_bytes < MAX_CACHED_BYTES
        self.group_cache: dict[str, list[BatchGroup]] = {}

    def train_dataloader(self) -> Iterator[BatchGroup]:
        return self._cache_groups("train", self._iterate_training_groups())

    def test_dataloader(self) -> Iterator[BatchGroup]:
        return self._cache_groups("test", self._iterate_evaluation_groups(self.test_segments))

    def iterate_validation_groups(self) -> Iterator[BatchGroup]:
        groups = self._iterate_evaluation_groups(self.validation_segments)
        return self._cache_groups("validation", groups)

    def _cache_groups(self, stage: str, groups: Iterator[BatchGroup]) -> Iterator[BatchGroup]:
        if self.uses_cache and stage not in self.group_cache:
            self.group_cache[stage] = list(groups)
        return iter(self.group_cache.get(stage, groups))

    def _iterate_epoch_orders(self) -> Iterator[Tensor]:
        """Yield row indices as [splits, rows], on the host."""
        for epoch in range(math.ceil(self.step_count / self.steps_per_epoch)):
            orders = np.stack([get_epoch_order(self.config, split, epoch) for split in self.splits])
            yield torch.from_numpy(orders)

    def _iterate_batches(self) -> Iterator[Batch | DeviceBatch]:
        if self.is_gpu:
            positions = torch.empty(1, len(self.splits[0].train), device="meta")
            return cycle(DeviceBatch(rows.shape[1]) for rows in self._split_epoch(positions))
        epochs = map(self._split_epoch, self._iterate_epoch_orders())
        return (self._build_batch(rows) for epoch in epochs for rows in epoch)

    def _split_epoch(self, row_indices: Tensor) -> Sequence[Tensor]:
        if self.config.dataset.shuffle:
            # Equal sizes avoid a tiny last batch, whose gradient would be very noisy.
            return row_indices.tensor_split(self.steps_per_epoch, dim=1)
        return row_indices.split(self.config.dataset.batch_size, dim=1)

    def _iterate_training_groups(self) -> Iterator[BatchGroup]:
        rows_per_step = max(self.config.dataset.batch_size, 100) * len(self.splits)
        max_group_size = (
            MAX_GPU_GROUP_STEPS if self.is_gpu else max(1, MAX_GROUP_ROWS // rows_per_step)
        )
        batches = []
        for step_index, batch in enumerate(islice(self._iterate_batches(), self.step_count)):
            batches.append(batch)
            validates = step_index + 1 in self.validation_steps
            if validates or len(batches) == max_group_size or step_index + 1 == self.step_count:
                yield BatchGroup(batches, ends_with_validation=validates)
                batches = []

    def _build_segments(
        self, indices_by_split: list[np.ndarray]
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Divide ragged index arrays into segments of ([splits, rows] indices, split mask)."""
        lengths = np.array([len(indices) for indices in indices_by_split])
        padded = np.stack([np.resize(indices, lengths.max()) for indices in indices_by_split])
        segments = []
        for start, stop in pairwise(sorted({0, *lengths.tolist()})):
            mask = (
                None
                if stop <= lengths.min()
                else torch.as_tensor(lengths >= stop, device=self.device)
            )
            segments.append((torch.as_tensor(padded[:, start:stop], device=self.device), mask))
        return segments

    def _iterate_evaluation_groups(
        self, segments: list[tuple[Tensor, Tensor | None]]
    ) -> Iterator[BatchGroup]:
        batch_size = (
            SEQUENTIAL_EVALUATION_BATCH_ROWS if self.is_rows_last else EVALUATION_BATCH_ROWS
        )
        group_size = max(batch_size, MAX_GROUP_ROWS // len(self.splits))
        for row_indices, mask in segments:
            for group_indices in row_indices.split(group_size, dim=1):
                batch_indices = group_indices.split(batch_size, dim=1)
                yield BatchGroup([self._build_batch(rows, mask=mask) for rows in batch_indices])

    def _build_batch(self, row_indices: Tensor, mask: Tensor | None = None) -> Batch:
        inputs, targets = self.encoder.encode_rows(row_indices)
        if self.is_rows_last:  # The memory layout of the dense backend's convolutions.
            inputs = inputs.flatten(2).mT.contiguous().mT
        if self.is_sparse:
            return Batch(SparseInputs(inputs[0].flatten(1).T), targets[0])
        return create_batch(inputs, targets, mask)


class BatchGatherer:
    """Selects the training rows of a population by a position that is itself on the GPU."""

    def __init__(self, data: SplitDataModule, split_indices: Tensor) -> None:
        if len(data.splits) == 1:
            split_indices = split_indices[:1]
        self.encoder = data.encoder.select_splits(split_indices)
        self.row_order = data.row_order
        self.split_indices = split_indices[:, None]
        self.batch_positions = torch.arange(data.batch_row_count, device=data.device)
        self.row_offset = torch.zeros(1, dtype=torch.long, device=data.device)

    def gather_next_batch(self, row_count: int) -> Batch:
        positions = (self.batch_positions[:row_count] + self.row_offset) % self.row_order.shape[1]
        self.row_offset += row_count
        row_indices = self.row_order[self.split_indices, positions]
        return create_batch(*self.encoder.encode_rows(row_indices))


class DataModuleCache:
    """Keeps the most recent data module, which the next population often uses."""

    def __init__(self) -> None:
        self.key = ""
        self.data_module: SplitDataModule | None = None

    def get_data_module(
        self, cell: CellSpec, splits: Sequence[Split], device: torch.device, is_gpu: bool
    ) -> SplitDataModule:
        """Return a data module whose `splits` include the requested ones."""
        layout = [cell.config.model.is_plain_mlp, cell.traits.supports_dense_backend]
        key = compute_digest([compute_batch_key(cell), layout])
        if self.data_module and key == self.key:
            cached_keys = {split.key for split in self.data_module.splits}
            # A single split has a faster representation, so it is not served from a larger module.
            has_equal_layout = (len(splits) == 1) == (len(cached_keys) == 1)
            if has_equal_layout and cached_keys.issuperset(split.key for split in splits):
                return self.data_module
        self.data_module = None  # Free the old batches first.
        self.key, self.data_module = key, SplitDataModule(cell, splits, device, is_gpu)
        return self.data_module


def compute_batch_key(cell: CellSpec) -> str:
    """Return a key that is equal for cells whose trials have the same sequences of batches."""
    config = cell.config
    is_random = config.dataset.shuffle or is_split_random(cell.dataset, config)
    data_settings = select_groups(cell.settings, "dataset", "trainer", "trials")
    seed = config.seed if is_random else None
    return compute_digest(
        [data_settings, config.uses_validation, cell.traits.uses_raw_inputs, seed]
    )


def has_sparse_inputs(cell: CellSpec) -> bool:
    data = encode_split(cell.dataset, cell.splits[0], cell.traits.uses_raw_inputs)
    is_wide_mlp = cell.config.model.is_plain_mlp and data.input_count >= MIN_SPARSE_INPUTS
    return is_wide_mlp and _measure_density(cell) < MAX_SPARSE_DENSITY


def estimate_batch_bytes(cell: CellSpec, is_sparse: bool, includes_training: bool = True) -> float:
    """Return the size of all training, validation and test batches of one split."""
    split = cell.splits[0]
    data = encode_split(cell.dataset, split, cell.traits.uses_raw_inputs)
    step_count = cell.step_count if includes_training else 0
    row_count = step_count * cell.batch_row_count + len(split.validation) + len(split.test)
    row_elements = data.input_count * (4 * _measure_density(cell) if is_sparse else 1)
    row_bytes = (row_elements + data.output_count) * int(cell.config.trainer.precision) / 8
    return row_count * row_bytes + step_count * (4 * data.input_count + 2_000)


def get_curve_steps(cell: CellSpec) -> list[int]:
    return _get_evenly_spaced_steps(cell.step_count, MAX_CURVE_POINTS)


def get_checkpoint_steps(cell: CellSpec) -> list[int]:
    """Return the validations whose weights can be selected."""
    if not cell.config.uses_validation:
        return []
    return _get_evenly_spaced_steps(cell.step_count, MAX_CHECKPOINTS)


def get_validation_steps(cell: CellSpec) -> list[int]:
    """Trials are also validated early, where the loss falls fast, for `steps_to_threshold`."""
    steps = get_checkpoint_steps(cell)
    if steps and cell.config.is_paired:
        steps += [math.ceil(cell.step_count * n / 80) for n in EARLY_VALIDATION_EIGHTIETHS]
    return sorted(set(steps))


def _measure_density(cell: CellSpec) -> float:
    sample = get_sample_batch(cell, cell.splits[0])
    return float(sample.count_nonzero() / sample.numel())


def _get_evenly_spaced_steps(step_count: int, max_points: int) -> list[int]:
    """Return up to `max_points` step numbers. The last one is `step_count`."""
    point_count = min(max_points, step_count)
    return [math.ceil(point * step_count / point_count) for point in range(1, point_count + 1)]
