"""All results of one cell, as the analysis receives them from a study, W&B or a results file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from initlab.core.metrics import ACCURACY, DEFAULT_METRIC, METRICS, TEST_LOSS, VALIDATION_LOSS
from initlab.core.results import LAYER_STATISTICS, BaselineScores, LayerSummary, SearchResult
from initlab.core.search_curves import SearchCurve, compute_search_curve
from initlab.core.settings import USER_DEFINED, Settings, compute_digest, expand_arguments
from initlab.initializers import Formula
from initlab.storage.record import Record

QUARTILES = [0.25, 0.5, 0.75]
LEARNING_Z_SCORE = 3  # Standard errors by which a cell must beat the constant predictor.


@dataclass(frozen=True, eq=False)
class LossCurve:
    steps: list[int]
    quartiles: np.ndarray  # [3, steps], over networks. NaN where too many have diverged.


@dataclass(frozen=True, eq=False)
class TrainingSummary:
    """How a cell was trained. A results file does not have this information."""

    layers: list[LayerSummary]
    train_curve: LossCurve
    validation_curve: LossCurve | None
    layer_statistics: dict[str, np.ndarray]  # Medians over networks: [before and after, layers]
    searches: list[SearchResult]
    versions: list[dict[str, str]]
    commands: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    diagnosis: str = ""  # Of the initial weights, if the first networks did not learn.
    config: dict[str, Any] = field(default_factory=dict)  # Of the newest record.
    parameter_count: int | None = None
    validation_losses: np.ndarray | None = None  # [networks, steps of `validation_curve`]
    initializer_path: str = ""  # The import path or the name of its function.


@dataclass(frozen=True, eq=False)
class CellResults:
    settings: Settings
    network_indices: np.ndarray
    scores: dict[str, np.ndarray]  # By metric name. NaN where a metric is undefined.
    diverged: np.ndarray
    fold_scores: dict[str, np.ndarray] = field(default_factory=dict)  # From format 2 only.
    # One entry for each interim analysis ("look"), that is, for each size that the cell has had:
    # the number of rounds that `networks=auto` had left, or None for a fixed size.
    looks: list[int | None] = field(default_factory=lambda: [None])
    baseline: BaselineScores | None = None
    is_paired: bool = False  # Whether `network_indices` are trials that all arms share.
    is_tuned: bool = False
    # The learning rate and gain of each paired trial, by "lr" and "gain".
    hyperparameters: dict[str, np.ndarray] = field(default_factory=dict)
    training: TrainingSummary | None = None
    # The cell's identity in a study. `settings` has a key for each argument of a function instead.
    stored_settings: Settings = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.network_indices)

    @property
    def formula(self) -> Formula | None:
        settings = self.stored_settings
        if "init.scale" not in settings or "init.distribution" not in settings:
            return None
        return Formula(settings["init.distribution"], settings["init.scale"])

    def compute_median(self, metric_name: str) -> float:
        if metric_name not in self.scores:
            return np.nan
        return float(np.median(self.scores[metric_name]))

    @property
    def has_learned(self) -> bool:
        """Whether it beats the constant predictor by more than the test set's sampling error.

        With uninformative inputs, z standard errors reduce the squared error by at most z²/n.
        """
        baseline = self.baseline
        if baseline is None:
            return True
        min_reduction = min(max(LEARNING_Z_SCORE**2 / baseline.row_count, 0.01), 0.75)
        max_error = baseline.scores[DEFAULT_METRIC.name] * (1 - min_reduction)
        if self.compute_median(DEFAULT_METRIC.name) < max_error:
            return True
        baseline_accuracy = baseline.scores.get(ACCURACY.name, 1)
        standard_error = (baseline_accuracy * (1 - baseline_accuracy) / baseline.row_count) ** 0.5
        min_accuracy = baseline_accuracy + LEARNING_Z_SCORE * standard_error
        return self.compute_median(ACCURACY.name) > min_accuracy

    @cached_property
    def search_curves(self) -> dict[str, SearchCurve]:
        """The validation loss against each tuned hyperparameter, by "lr" and "gain"."""
        searches = self.training.searches if self.training else []
        if not searches:
            return {}
        if self.baseline:
            max_loss = self.baseline.scores[(TEST_LOSS if self.is_paired else DEFAULT_METRIC).name]
        else:
            losses = [p.score for search in searches for p in search.history if p.score is not None]
            max_loss = max(losses, default=1.0)
        return {
            key: compute_search_curve(searches, key, max_loss)
            for key in searches[0].selected_values
        }

    def get_tuned_value(self, key: str) -> float | None:
        """Return the "lr" or "gain" that is best across trials, or None if it was not tuned."""
        if key not in self.search_curves:
            return None
        if self.is_paired:
            return self.search_curves[key].best_value
        assert self.training  # Format 2 tuned once for each fold. Return the lower median.
        values = sorted(search.selected_values[key] for search in self.training.searches)
        return values[(len(values) - 1) // 2]

    @classmethod
    def from_scores(
        cls,
        settings: Settings,
        network_indices: np.ndarray,
        scores: dict[str, np.ndarray],
        **fields: Any,
    ) -> Self:
        """Build from initlab's own metrics, where an error that is not finite means divergence."""
        scores = dict(scores)
        for name in scores.keys() & METRICS.keys():
            if not METRICS[name].greater_is_better:
                scores[name] = np.where(np.isfinite(scores[name]), scores[name], np.inf)
        names = [DEFAULT_METRIC.name]
        if "backend" in settings:  # The user's training code chooses what it reports.
            names = [name for name in scores if np.isfinite(scores[name]).any()] or [*scores]
            names = [m.name for m in (TEST_LOSS, VALIDATION_LOSS) if m.name in names] or names
        diverged = np.array(~np.isfinite([scores[name] for name in names]).all(0))
        return cls(
            expand_arguments(settings),
            network_indices,
            scores,
            diverged,
            stored_settings=settings,
            **fields,
        )


def merge_records(records: Sequence[Record]) -> CellResults:
    """Combine the records of one cell. For a repeated network index, the oldest record is used."""
    records = _select_consistent_records(records)
    oldest, newest = records[0], records[-1]
    all_indices = np.concatenate([record.network_indices for record in records])
    network_indices, rows = np.unique(all_indices, return_index=True)

    statistics = _merge_columns([record.layer_statistics for record in records], rows)
    scores = _merge_columns([record.scores for record in records], rows)
    # Format 1 stored each copy of a deterministic network.
    if not oldest.is_paired and _are_identical_networks(statistics, scores):
        network_indices, rows = network_indices[:1], rows[:1]
        scores = {name: values[:1] for name, values in scores.items()}

    searches = oldest.searches
    if oldest.is_paired and searches:
        all_searches = [search for record in records for search in record.searches]
        searches = [all_searches[row] for row in rows]
    validation_curve = validation_losses = None
    if steps := sorted({step for record in records for step in record.validation_steps}):
        all_losses = [_align_validation_losses(record, steps) for record in records]
        validation_curve = _merge_curves(steps, all_losses, rows)
        validation_losses = np.concatenate(all_losses)[rows]
    training = TrainingSummary(
        layers=oldest.layers,
        train_curve=_merge_curves(oldest.curve_steps, [r.train_losses for r in records], rows),
        validation_curve=validation_curve,
        validation_losses=validation_losses,
        layer_statistics=_compute_median_statistics(statistics),
        searches=searches,
        versions=list({compute_digest(r.versions): r.versions for r in records}.values()),
        commands=list(dict.fromkeys(record.command for record in records)),
        notes=newest.notes,
        config=newest.config,
        parameter_count=newest.parameter_count,
        initializer_path=_get_initializer_path(newest.config),
        diagnosis=next((record.diagnosis for record in records if record.diagnosis), ""),
    )
    return CellResults.from_scores(
        oldest.settings,
        network_indices,
        scores,
        fold_scores=_merge_columns([record.fold_scores for record in records], rows),
        looks=_list_looks(records),
        baseline=newest.baseline,
        is_paired=oldest.is_paired,
        is_tuned=bool(searches),
        hyperparameters=_list_hyperparameters(oldest.settings, searches, len(rows))
        if oldest.is_paired
        else {},
        training=training,
    )


def _get_initializer_path(config: dict[str, Any]) -> str:
    return str(config.get("init", {}).get("target") or "")


def _select_consistent_records(records: Sequence[Record]) -> list[Record]:
    """Sort by age. In format 2, two sweeps could tune one cell differently; keep the first."""
    records = sorted(records, key=lambda record: record.created)
    if records[0].is_paired:
        return records
    expected_values = [search.selected_values for search in records[0].searches]
    return [
        r for r in records if [search.selected_values for search in r.searches] == expected_values
    ]


def _list_hyperparameters(
    settings: Settings, searches: list[SearchResult], trial_count: int
) -> dict[str, np.ndarray]:
    hyperparameters = {}
    for key, setting_key in (("lr", "optimizer.lr"), ("gain", "init.gain")):
        if settings[setting_key] == "auto":
            hyperparameters[key] = np.array([search.selected_values[key] for search in searches])
        elif settings[setting_key] != USER_DEFINED:
            hyperparameters[key] = np.full(trial_count, settings[setting_key], float)
    return hyperparameters


def _merge_columns(tables: list[dict[str, np.ndarray]], rows: np.ndarray) -> dict[str, np.ndarray]:
    """Concatenate each column, with NaN where a table lacks it, and select `rows`."""
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        parts = [t.get(name, np.full(len(next(iter(t.values()))), np.nan)) for t in tables]
        columns[name] = np.concatenate(parts)[rows]
    return columns


def _align_validation_losses(record: Record, steps: list[int]) -> np.ndarray:
    """Return NaN at the steps that `record` lacks, as after early stopping."""
    losses = np.full((len(record.network_indices), len(steps)), np.nan)
    if record.validation_losses is not None:
        losses[:, np.searchsorted(steps, record.validation_steps)] = record.validation_losses
    return losses


def _merge_curves(steps: list[int], losses: list[Any], rows: np.ndarray) -> LossCurve:
    return LossCurve(steps, _compute_quantiles(np.concatenate(losses)[rows], QUARTILES))


def _compute_median_statistics(statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Skip the networks that were not measured, whose values are all NaN."""
    is_measured = ~np.isnan(np.stack(list(statistics.values()), 1)).all((1, 2, 3))
    rows = is_measured if is_measured.any() else slice(None)
    return {name: _compute_quantiles(values[rows], 0.5) for name, values in statistics.items()}


def _list_looks(records: Sequence[Record]) -> list[int | None]:
    rounds_left_by_size: dict[int, int | None] = {}
    for record in records:
        size = record.round_size or int(record.network_indices.max()) + 1
        rounds_left_by_size.setdefault(size, record.rounds_left)
    return [rounds_left_by_size[size] for size in sorted(rounds_left_by_size)]


def _are_identical_networks(
    statistics: dict[str, np.ndarray], scores: dict[str, np.ndarray]
) -> bool:
    initial_statistics = np.hstack([statistics[name][:, 0] for name in LAYER_STATISTICS[:2]])
    return bool(
        (initial_statistics > 0).any()
        and (initial_statistics == initial_statistics[0]).all()
        and np.ptp(scores[DEFAULT_METRIC.name]) == 0
    )


def _compute_quantiles(values: np.ndarray, levels: float | list[float]) -> np.ndarray:
    """Return quantiles over networks. NaN ranks highest, so divergence cannot lower a quantile."""
    sentinel = np.finfo(float).max / 2
    quantiles = np.quantile(np.nan_to_num(values, nan=sentinel), levels, axis=0)
    return np.where(quantiles < sentinel / 8, quantiles, np.nan)
