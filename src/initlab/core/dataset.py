"""A loaded dataset, a split of its rows, and its inputs as encoded for one split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from initlab.core.settings import Settings
from initlab.core.tasks import Task


@dataclass(frozen=True)
class Scaling:
    """A value is clipped to [low, high], and then standardised. The default gives zeros."""

    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True)
class ColumnEncoding:
    """How raw columns became the numbers and codes of `Inputs`, for encoding new rows."""

    names: list[str]  # Of all columns but the target, including those that are not inputs.
    scalings: dict[str, Scaling]
    codes: dict[str, dict[str, int]] = field(default_factory=dict)  # By column, and by text.
    exact_names: frozenset[str] = frozenset()  # The columns whose texts keep their letter case.
    decimal: str | None = None
    date_format: str | None = None


@dataclass(frozen=True, eq=False)
class Inputs:
    """A row's input is `numbers / divisor`, followed by a one-hot encoding of its `codes`."""

    numbers: np.ndarray  # [rows, *shape]
    divisor: np.ndarray | float = 1.0
    # [rows, columns]: 1-based indices of the active one-hot inputs. 0 activates none.
    codes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.int16))
    category_count: int = 0
    notes: tuple[str, ...] = ()
    columns: ColumnEncoding | None = None
    offset: float = 0.0  # Without `columns`, it was subtracted from the raw values.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's input."""
        first_size, *other_sizes = self.numbers.shape[1:]
        return (first_size + self.category_count, *other_sizes)


@dataclass(frozen=True, eq=False)
class Split:
    """The row indices that train, validate and test."""

    index: int  # The trial's index, or 0 if all trials share the split.
    key: str  # Equal for equal splits of one dataset.
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    # Whether the inputs have the same columns for every split. A column that is constant in the
    # training rows is then encoded as zeros, instead of being dropped.
    has_fixed_columns: bool = False


@dataclass(frozen=True, eq=False)
class EncodedData:
    """All rows of a dataset, encoded with statistics of one split's training rows only."""

    inputs: Inputs
    targets: np.ndarray
    class_count: int  # 0 if the task has no classes.

    @property
    def input_count(self) -> int:
        return math.prod(self.inputs.shape)

    @property
    def byte_count(self) -> int:
        return self.inputs.numbers.nbytes + self.inputs.codes.nbytes + self.targets.nbytes

    @property
    def output_count(self) -> int:
        return self.class_count or math.prod(self.targets.shape[1:])


@dataclass(frozen=True, eq=False)
class LoadedDataset:
    task: Task
    encode_inputs: Callable[[Split], Inputs]
    targets: np.ndarray  # Class indices or numbers, as [rows] or [rows, outputs]. NaN is missing.
    class_names: list[str]
    test_indices: np.ndarray | None = None  # The dataset's predefined test set.
    validates_on_unused_rows: bool = False  # Rows outside `train_rows` and `test_rows`.
    keeps_target_scale: bool = False  # Regression targets are used as given.
    settings: Settings = field(default_factory=dict)  # Identifies the contents of a user's data.
    notes: tuple[str, ...] = ()
    row_hashes: np.ndarray | None = None  # Equal for duplicate rows.
    groups: np.ndarray | None = None  # Rows with equal values stay on one side of every split.
    times: np.ndarray | None = None  # The earliest rows train, and the latest test.
    raw_inputs: np.ndarray | None = None  # Unscaled arrays, for a model with an embedding.
    # Bounded caches, maintained by `initlab.data`.
    split_cache: dict[str, Split] = field(default_factory=dict)
    encoding_cache: dict[str, EncodedData] = field(default_factory=dict)
