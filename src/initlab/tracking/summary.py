"""Store a cell as JSON strings in a run's summary, because the server may alter lists."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from initlab.core.results import LAYER_STATISTICS
from initlab.storage import schema
from initlab.storage.cell_results import CellResults, LossCurve, TrainingSummary

MAX_CHUNK_LENGTH = 500_000  # W&B recommends summary values under 1 MB.
# The server drops a summary of over 9.9 MiB.
MAX_SEARCHES = 1_000
MAX_LOSSES = 100_000
HEADER_KEY = "initlab"


def serialize_summary(cell: CellResults) -> dict[str, str]:
    """The commands and notes are omitted, because they can contain paths and column names."""
    score_columns = schema.join_score_columns(cell.scores, cell.fold_scores)
    columns = {name: schema.serialize_array(values) for name, values in score_columns.items()}
    content = {
        "columns": {"network": cell.network_indices.tolist(), **columns},
        "details": _serialize_details(cell),
        "hyperparameters": {key: values.tolist() for key, values in cell.hyperparameters.items()},
    }
    text = json.dumps(content, separators=(",", ":"))
    summary = {}
    for chunk_index, start in enumerate(range(0, len(text), MAX_CHUNK_LENGTH)):
        summary[f"{HEADER_KEY}_{chunk_index}"] = text[start : start + MAX_CHUNK_LENGTH]
    header = {
        "format": schema.FORMAT_VERSION,
        "settings": cell.stored_settings,
        "looks": cell.looks,
        "pieces": len(summary),
    }
    summary[HEADER_KEY] = json.dumps(header)  # The header is last, so it marks a complete run.
    return summary


def deserialize_run(run: Any) -> CellResults:
    summary = run.summary_metrics
    header = json.loads(summary[HEADER_KEY])
    schema.check_format_version(header["format"])
    if header["format"] == 1:
        columns = schema.migrate_format_1_scores(_read_format_1_columns(run))
        return _build_cell(header["settings"], columns, header["details"])
    chunks = [summary[f"{HEADER_KEY}_{index}"] for index in range(header["pieces"])]
    content = json.loads("".join(chunks))
    cell = _build_cell(header["settings"], content["columns"], content["details"])
    stored_values = content.get("hyperparameters", {})
    hyperparameters = {key: np.array(values, float) for key, values in stored_values.items()}
    return replace(cell, looks=header["looks"], hyperparameters=hyperparameters)


def _read_format_1_columns(run: Any) -> dict[str, Any]:
    """Read the summary's lists, or the history if the server has emptied them."""
    columns = {}
    for name, key in (("network", "networks"), ("amse", "amse"), ("accuracy", "accuracy")):
        values = run.summary_metrics.get(key)
        columns[name] = values.get("value") if isinstance(values, dict) else values
    if not all(columns.values()):
        history = run.history(samples=run.history_line_count, pandas=False)
        if len(history) < run.history_line_count:
            raise ValueError("the server returned only a sample of the history")
        rows = [row for row in history if row.get("network") is not None]
        for name in columns:
            columns[name] = [row.get(name if name == "network" else f"test/{name}") for row in rows]
    if not columns["network"]:
        raise ValueError("the run has no networks")
    return columns


def _serialize_details(cell: CellResults) -> dict[str, Any]:
    training = cell.training
    if training is None:
        return {}
    searches = training.searches[:MAX_SEARCHES]
    details = {
        "layers": [schema.serialize_layer(layer) for layer in training.layers],
        "updates": training.train_curve.steps,
        "loss": schema.serialize_array(training.train_curve.quartiles),
        "versions": training.versions,
        "parameters": training.parameter_count,
        "initializer": training.initializer_path,
        "diagnosis": training.diagnosis,
        "search": [schema.serialize_search(search, cell.is_paired) for search in searches],
        "test": schema.serialize_baseline(cell.baseline),
    }
    for name, values in training.layer_statistics.items():
        details[name] = schema.serialize_array(values)
    if training.validation_curve:
        details["checks"] = training.validation_curve.steps
        details["validation"] = schema.serialize_array(training.validation_curve.quartiles)
    if training.validation_losses is not None and training.validation_losses.size <= MAX_LOSSES:
        details["validation_losses"] = schema.serialize_array(training.validation_losses)
    return details


def _deserialize_training(details: dict[str, Any]) -> TrainingSummary:
    validation_curve, losses = None, details.get("validation_losses")
    if "checks" in details:
        validation_curve = LossCurve(details["checks"], np.array(details["validation"], float))
    return TrainingSummary(
        layers=[schema.deserialize_layer(layer) for layer in details["layers"]],
        train_curve=LossCurve(details["updates"], np.array(details["loss"], float)),
        validation_curve=validation_curve,
        layer_statistics={name: np.array(details[name], float) for name in LAYER_STATISTICS},
        searches=[schema.deserialize_search(search) for search in details.get("search", [])],
        versions=details.get("versions", []),
        parameter_count=details.get("parameters"),
        initializer_path=details.get("initializer", ""),
        validation_losses=np.array(losses, float) if losses else None,
        diagnosis=details.get("diagnosis", ""),
    )


def _build_cell(settings: Any, columns: dict[str, Any], details: dict[str, Any]) -> CellResults:
    # The server may return the strings "NaN" and "Infinity", which NumPy converts.
    arrays = {name: np.array(values, float) for name, values in columns.items()}
    network_indices = arrays.pop("network").astype(int)
    scores, fold_scores = schema.split_score_columns(arrays)
    return CellResults.from_scores(
        settings,
        network_indices,
        scores,
        fold_scores=fold_scores,
        baseline=schema.deserialize_baseline(details.get("test", {})),
        is_paired="trials" in settings,
        is_tuned=bool(details.get("search")),
        training=_deserialize_training(details) if details else None,
    )
