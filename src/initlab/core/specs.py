"""What to train: `CellSpec` -> `TrialSpec` -> `FitSpec`."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from initlab.core.config import CellConfig
from initlab.core.dataset import LoadedDataset, Split
from initlab.core.settings import Settings, compute_digest

# Under `protocol=paper` with `trainer.max_epochs=null`, training takes at least this many steps.
MIN_PAPER_STEPS = 250
# With `trainer.max_steps=auto`, training takes AUTO_EPOCHS epochs, clamped to this step range.
AUTO_EPOCHS = 4
MIN_AUTO_STEPS = 500
MAX_AUTO_STEPS = 10_000


@dataclass(frozen=True)
class ModelSize:
    parameter_count: int
    activation_count: int  # The number of values that the layers output for one row.
    module_count: int  # The number of leaf modules that a forward pass calls.


@dataclass(frozen=True)
class ModelTraits:
    """The properties of a cell's initialised model that determine how it can be trained."""

    size: ModelSize
    uses_raw_inputs: bool = False  # The model has an embedding, so its inputs are not scaled.
    supports_vmap: bool = True
    supports_dense_backend: bool = False
    is_plain_sequential: bool = False  # As the model is built, whatever the initialiser changes.
    is_deterministic: bool = False  # Every seed gives the same initial weights.
    has_dropout: bool = False
    supports_channels_last: bool = False  # A faster CPU memory layout for 2-D convolutions.


@dataclass(frozen=True, eq=False)
class CellSpec:
    """One point of a sweep's grid, with validated settings and loaded data."""

    config: CellConfig
    settings: Settings
    dataset: LoadedDataset
    splits: tuple[Split, ...]  # Of the first `dataset.folds` trials, which describe the data.
    traits: ModelTraits
    # The numbers from which `init.code` and `model.code` were computed, by key.
    fingerprints: dict[str, list[float]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @cached_property
    def key(self) -> str:
        return compute_digest(self.settings)

    @property
    def batch_row_count(self) -> int:
        return min(self.config.dataset.batch_size, len(self.splits[0].train))

    @property
    def step_count(self) -> int:
        trainer = self.config.trainer
        if isinstance(trainer.max_steps, int):
            return trainer.max_steps
        steps_per_epoch = math.ceil(len(self.splits[0].train) / self.config.dataset.batch_size)
        if trainer.max_steps == "auto":
            return min(max(AUTO_EPOCHS * steps_per_epoch, MIN_AUTO_STEPS), MAX_AUTO_STEPS)
        epoch_count = trainer.max_epochs or math.ceil(MIN_PAPER_STEPS / steps_per_epoch)
        return epoch_count * steps_per_epoch

    @property
    def element_count(self) -> int:
        """The approximate number of tensor elements that one network needs during training."""
        size = self.traits.size
        return size.parameter_count + 3 * max(100, self.batch_row_count) * size.activation_count


@dataclass(frozen=True, eq=False)
class TrialSpec:
    """One repetition of a cell. Paired trials of two arms differ only in `initializer_seed`."""

    cell: CellSpec
    index: int
    split: Split
    model_seed: int  # For the model's default weights and its dropout.
    initializer_seed: int
    search_seed: int


@dataclass(frozen=True, eq=False)
class FitSpec:
    """One training run: a trial with a learning rate and a gain."""

    trial: TrialSpec
    lr: float
    gain: float | None
