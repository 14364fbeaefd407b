"""What training returns: `FitResult` -> `TrialResult`, or a `Failure`."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

# Measured for each layer, before and after training. `initlab.diagnostics` defines them.
LAYER_STATISTICS = ("spread", "gradient", "dead")


class FailureKind(Enum):
    DATA = auto()  # The dataset cannot be loaded.
    CODE = auto()  # The model, the initialiser or training raised an exception.
    WORKER = auto()  # A worker process or a launcher's task ended without a result.
    STORAGE = auto()  # The result cannot be written.


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str


@dataclass(frozen=True, eq=False)
class FitResult:
    """The measurements of one training run."""

    test_scores: dict[str, float] = field(default_factory=dict)  # By metric name.
    validation_scores: dict[str, float] = field(default_factory=dict)  # At `selected_step`.
    selected_step: int | None = None  # The step whose weights were scored.
    train_losses: np.ndarray | None = None  # [curve points]
    validation_losses: np.ndarray | None = None  # [validation steps]
    validation_steps: tuple[int, ...] = ()  # Only the user's LightningModule chooses its own.
    # By name in LAYER_STATISTICS: [before and after training, layers]
    layer_statistics: dict[str, np.ndarray] = field(default_factory=dict)
    opened_files: dict[str, str] = field(default_factory=dict)  # Hashes, by path.


@dataclass(frozen=True)
class SearchPoint:
    values: dict[str, float]  # The tuned hyperparameters: "lr", "gain" or both.
    score: float | None  # The validation loss (in format 2, the squared error). None if diverged.


@dataclass(frozen=True)
class SearchResult:
    selected_values: dict[str, float]
    history: tuple[SearchPoint, ...]


@dataclass(frozen=True, eq=False)
class TrialResult:
    index: int
    fit: FitResult  # The fit with the lowest validation loss.
    search: SearchResult | None


@dataclass(frozen=True)
class BaselineScores:
    """The scores of the best constant predictor on the test rows."""

    scores: dict[str, float]
    row_count: int


@dataclass(frozen=True)
class WeightHistogram:
    std: float
    max_magnitude: float
    densities: list[float]  # In equal bins from -max_magnitude to max_magnitude.


@dataclass(frozen=True)
class LayerSummary:
    fan_in: int
    fan_out: int
    name: str | None = None
    histogram: WeightHistogram | None = None  # Of the initial weights.
