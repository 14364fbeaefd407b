"""A record holds the results of the networks of one cell that one job trained."""

import platform
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version

import numpy as np

from initlab.core.results import BaselineScores, LayerSummary, SearchResult
from initlab.core.settings import Settings

RECORDED_PACKAGES = ("initlab", "torch", "pytorch-lightning", "torchmetrics", "hydra-core", "numpy")


@dataclass(frozen=True, eq=False)
class Record:
    """Each array has one row for each network. NaN represents any value that is not finite."""

    settings: Settings
    config: dict[str, object]
    command: str
    versions: dict[str, str]
    layers: list[LayerSummary]
    network_indices: np.ndarray
    scores: dict[str, np.ndarray]  # By metric name.
    fold_scores: dict[str, np.ndarray]  # [networks, folds]. Only format 2 averaged over folds.
    curve_steps: list[int]
    train_losses: np.ndarray  # [networks, curve_steps]
    validation_steps: list[int]
    validation_losses: np.ndarray | None  # [networks, validation_steps]
    selected_steps: np.ndarray | None
    layer_statistics: dict[str, np.ndarray]  # By name: [networks, before and after, layers]
    searches: list[SearchResult]  # One for each trial, or for each fold in format 2.
    baseline: BaselineScores | None
    notes: list[str]
    rounds_left: int | None  # Under `networks=auto`, including the round that trained this record.
    round_size: int | None = None  # The cell's size after the round, if that has several records.
    diagnosis: str = ""  # Of the initial weights, if the networks did not learn.
    parameter_count: int | None = None
    # The hash of each file that the user's training code opened, by its path.
    opened_files: dict[str, str] = field(default_factory=dict)
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat())

    @property
    def is_paired(self) -> bool:
        return "trials" in self.settings


@cache
def get_package_versions() -> dict[str, str]:
    versions = {name: version(name) for name in RECORDED_PACKAGES}
    return {"python": platform.python_version(), **versions}
