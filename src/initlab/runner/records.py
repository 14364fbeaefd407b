"""Build the stored record of a finished job."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from initlab.backends.batches import get_curve_steps, get_validation_steps
from initlab.backends.diagnosis import diagnose_cell
from initlab.backends.layer_summaries import summarize_layers
from initlab.core.errors import format_error
from initlab.core.metrics import DEFAULT_METRIC, METRICS, RMSE
from initlab.core.results import (
    LAYER_STATISTICS,
    BaselineScores,
    Failure,
    FailureKind,
    FitResult,
    LayerSummary,
    SearchResult,
    TrialResult,
)
from initlab.core.specs import CellSpec
from initlab.data.encoding import compute_baseline_scores, compute_target_scaling, encode_split
from initlab.data.splits import sample_split
from initlab.runner.jobs import Job, JobOutcome
from initlab.runner.messages import describe_cell_data
from initlab.storage.cell_results import merge_records
from initlab.storage.record import Record, get_package_versions
from initlab.storage.schema import round_to_stored_precision, serialize_config


def build_record(job: Job, trial_results: Sequence[TrialResult], device: str) -> JobOutcome:
    cell = job.cell
    is_builtin = cell.config.backend == "builtin"
    trial_results = sorted(trial_results, key=lambda result: result.index)
    fits = [trial.fit for trial in trial_results]
    searches = [trial.search for trial in trial_results if trial.search]
    names = METRICS if is_builtin else dict.fromkeys(n for fit in fits for n in fit.test_scores)
    record = Record(
        settings=cell.settings,
        config=serialize_config(cell.config),
        command=job.command,
        versions=get_package_versions() | {"device": device},
        layers=[],
        network_indices=np.array([trial.index for trial in trial_results]),
        scores={name: _stack_values(fit.test_scores.get(name) for fit in fits) for name in names},
        fold_scores={},
        curve_steps=[],
        train_losses=np.zeros((len(fits), 0)),
        validation_steps=[],
        validation_losses=None,
        selected_steps=None,
        layer_statistics={name: np.zeros((len(fits), 2, 0)) for name in LAYER_STATISTICS},
        searches=searches,
        baseline=None,
        notes=[*describe_cell_data(cell), *cell.notes],
        rounds_left=job.rounds_left,
        round_size=job.round_size,
        parameter_count=cell.traits.size.parameter_count,
        opened_files={path: x for fit in fits for path, x in fit.opened_files.items()},
    )
    if is_builtin:
        return _add_loop_measurements(record, cell, fits)
    if len(fits) == 1 and len(fits[0].validation_steps) > 1:
        losses = _stack_values([fits[0].validation_losses])
        return replace(
            record, validation_steps=[*fits[0].validation_steps], validation_losses=losses
        )
    return record


def _add_loop_measurements(record: Record, cell: CellSpec, fits: list[FitResult]) -> JobOutcome:
    """Add the curves and statistics that only the built-in training loop measures."""
    try:
        layers = _get_layer_summaries(cell, record.searches)
    except Exception as error:  # The user's initialiser runs again here.
        return Failure(FailureKind.CODE, format_error(error))
    if not cell.dataset.task.has_classes:
        record = replace(record, scores=record.scores | _compute_rmse(cell, record))
    if cell.config.uses_validation:
        record = replace(
            record,
            validation_losses=_stack_values(fit.validation_losses for fit in fits),
            selected_steps=_stack_values(fit.selected_step for fit in fits),
        )
    record = replace(
        record,
        layers=layers,
        parameter_count=_count_parameters(cell),
        curve_steps=get_curve_steps(cell),
        train_losses=_stack_values(fit.train_losses for fit in fits),
        validation_steps=get_validation_steps(cell),
        layer_statistics={
            name: _stack_values(fit.layer_statistics[name] for fit in fits)
            for name in LAYER_STATISTICS
        },
        baseline=_compute_baseline(cell),
    )
    if record.network_indices[0] == 0 and not merge_records([record]).has_learned:
        record = replace(record, diagnosis=_describe_diagnosis(cell))
    return record


def _compute_rmse(cell: CellSpec, record: Record) -> dict[str, np.ndarray]:
    """Return the error in the target's units, unless several targets have different scales."""
    output_count = encode_split(cell.dataset, cell.splits[0]).output_count
    scales = []
    for index in record.network_indices.tolist():
        split = sample_split(cell.dataset, cell.config, index)
        scaling = compute_target_scaling(cell.dataset, split)
        if scaling and output_count > 1:
            return {}
        scales.append(scaling[1].item() if scaling else 1.0)
    return {RMSE.name: np.sqrt(record.scores[DEFAULT_METRIC.name] / output_count) * scales}


def _count_parameters(cell: CellSpec) -> int:
    """The size of a plain MLP counts only its weights."""
    size, model = cell.traits.size, cell.config.model
    if not model.is_plain_mlp:
        return size.parameter_count
    return size.parameter_count + (
        size.module_count if model.name == "paper" else size.activation_count
    )


def _describe_diagnosis(cell: CellSpec) -> str:
    try:
        findings = diagnose_cell(cell).findings
    except Exception:  # The results are stored without it.
        return ""
    healthy_text = "The initial weights show no fault, so look at the data and the learning rate."
    return " ".join(finding.message for finding in findings) or healthy_text


def _stack_values(values: Iterable[Any]) -> np.ndarray:
    """Stack one value for each trial. None becomes NaN."""
    return round_to_stored_precision(np.array(list(values), float))


def _get_layer_summaries(cell: CellSpec, searches: list[SearchResult]) -> list[LayerSummary]:
    if "init.scale" in cell.settings and cell.config.model.is_plain_mlp:
        # The report derives the weight distribution from the formula.
        data = encode_split(cell.dataset, cell.splits[0])
        widths = [data.input_count, *cell.config.model.hidden, data.output_count]
        return [LayerSummary(fan_in, fan_out) for fan_in, fan_out in pairwise(widths)]
    tuned_values: dict[str, Any] = searches[0].selected_values if searches else {}
    return summarize_layers(cell, tuned_values.get("gain", cell.config.init.gain))


def _compute_baseline(cell: CellSpec) -> BaselineScores:
    fold_scores = [compute_baseline_scores(cell, split, split.test) for split in cell.splits]
    scores = {name: float(np.mean([s[name] for s in fold_scores])) for name in fold_scores[0]}
    return BaselineScores(scores, row_count=sum(len(split.test) for split in cell.splits))
