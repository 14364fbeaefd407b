"""The JSON schema of stored records, which docs/reference/studies.md specifies.

The string keys in this module are the storage format. They are independent of Python field names.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from initlab.config.identity import get_function_identifier
from initlab.config.user_training import describe_value
from initlab.core.config import CellConfig
from initlab.core.results import (
    LAYER_STATISTICS,
    BaselineScores,
    LayerSummary,
    SearchPoint,
    SearchResult,
    WeightHistogram,
)
from initlab.core.settings import compute_digest
from initlab.init.formulas import get_target_name
from initlab.storage.record import Record

FORMAT_VERSION = 3
FOLD_SUFFIX = "_by_fold"
CURVE_DIGITS = 5  # Significant digits of arrays with several values for each network.
NON_METRIC_COLUMNS = ("network", "loss", "validation", "stop", *LAYER_STATISTICS)

JsonObject = dict[str, Any]


class NewerFormatError(Exception):
    """The file was written by a later release."""


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"is in format {version}; this initlab reads up to format {FORMAT_VERSION}. Upgrade it."
        )


def serialize_record(record: Record) -> str:
    columns = {
        "network": record.network_indices,
        "loss": record.train_losses,
        "validation": record.validation_losses,
        "stop": record.selected_steps,
        **record.layer_statistics,
        **join_score_columns(record.scores, record.fold_scores),
    }
    content = {
        "settings": record.settings,
        "config": record.config,
        "command": record.command,
        "versions": record.versions,
        "layers": [serialize_layer(layer) for layer in record.layers],
        "updates": record.curve_steps,
        "networks": {
            name: serialize_array(column) for name, column in columns.items() if column is not None
        },
        "created": record.created,
        "checks": record.validation_steps,
        "search": [serialize_search(search, record.is_paired) for search in record.searches],
        "test": serialize_baseline(record.baseline),
        "notes": record.notes,
        "rounds_left": record.rounds_left,
    }
    optional_content = {
        "round_size": record.round_size,
        "diagnosis": record.diagnosis,
        "parameters": record.parameter_count,
        "files": record.opened_files,
    }
    content |= {key: value for key, value in optional_content.items() if value}
    header = {"format": FORMAT_VERSION, "checksum": compute_digest(content)}
    return json.dumps(header | content, allow_nan=False, separators=(",", ":"))


def deserialize_record(text: str) -> Record:
    content = json.loads(text)
    version = content.pop("format")
    check_format_version(version)
    if content.pop("checksum") != compute_digest(content):
        raise ValueError("its checksum does not match")

    columns = {name: np.array(values, float) for name, values in content["networks"].items()}
    score_columns = {name: columns[name] for name in columns if name not in NON_METRIC_COLUMNS}
    if version == 1:
        score_columns = migrate_format_1_scores(score_columns)
    scores, fold_scores = split_score_columns(score_columns)
    return Record(
        settings=content["settings"],
        config=remove_directories(content["config"]),  # Format 1 stored absolute paths.
        command=content["command"],
        versions=content["versions"],
        layers=[deserialize_layer(layer) for layer in content["layers"]],
        network_indices=columns["network"].astype(int),
        scores=scores,
        fold_scores=fold_scores,
        curve_steps=content["updates"],
        train_losses=columns["loss"],
        layer_statistics={name: columns[name] for name in LAYER_STATISTICS},
        created=content["created"],
        # Format 1 does not have the remaining fields.
        validation_steps=content.get("checks", []),
        validation_losses=columns.get("validation"),
        selected_steps=columns.get("stop"),
        searches=[deserialize_search(search) for search in content.get("search", [])],
        baseline=deserialize_baseline(content.get("test", {})),
        notes=content.get("notes", []),
        rounds_left=content.get("rounds_left"),
        round_size=content.get("round_size"),
        parameter_count=content.get("parameters"),
        opened_files=content.get("files", {}),
        diagnosis=content.get("diagnosis", ""),
    )


def migrate_format_1_scores(columns: JsonObject) -> JsonObject:
    """Format 1 trained on squared error only, so its test loss equals its AMSE."""
    return columns | {"test_loss": columns["amse"]}


def join_score_columns(
    scores: dict[str, np.ndarray], fold_scores: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return scores | {name + FOLD_SUFFIX: values for name, values in fold_scores.items()}


def split_score_columns(
    columns: dict[str, np.ndarray],
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The inverse of `join_score_columns`."""
    scores, fold_scores = {}, {}
    for name, values in columns.items():
        if name.endswith(FOLD_SUFFIX):
            fold_scores[name.removesuffix(FOLD_SUFFIX)] = values
        else:
            scores[name] = values
    return scores, fold_scores


def round_to_stored_precision(values: np.ndarray) -> np.ndarray:
    """Return `values` as they are after a round trip through storage."""
    if values.ndim > 1:
        with np.errstate(all="ignore"):
            magnitudes = np.nan_to_num(np.floor(np.log10(np.abs(values))), posinf=0, neginf=0)
            exponents = np.clip(CURVE_DIGITS - 1 - magnitudes, -300, 300)
            scales = 10.0 ** np.abs(exponents)  # Exact up to 1e22, so the digits are exact too.
            values = np.where(
                exponents > 0,
                np.round(values * scales) / scales,
                np.round(values / scales) * scales,
            )
    return np.where(np.isfinite(values), values, np.nan)


def serialize_array(values: np.ndarray) -> list[Any]:
    """Return nested lists with None for NaN and infinity, which JSON cannot represent."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def serialize_layer(layer: LayerSummary) -> JsonObject:
    content: JsonObject = {"fan_in": layer.fan_in, "fan_out": layer.fan_out}
    if layer.name is not None:
        content["name"] = layer.name
    if layer.histogram:
        content["std"] = layer.histogram.std
        content["reach"] = layer.histogram.max_magnitude
        content["density"] = layer.histogram.densities
    return content


def deserialize_layer(content: JsonObject) -> LayerSummary:
    histogram = None
    if "density" in content:
        histogram = WeightHistogram(content["std"], content["reach"], content["density"])
    return LayerSummary(content["fan_in"], content["fan_out"], content.get("name"), histogram)


def serialize_search(search: SearchResult, is_paired: bool) -> JsonObject:
    score_key = "loss" if is_paired else "amse"  # Format 2 minimised the AMSE.
    history = [point.values | {score_key: point.score} for point in search.history]
    return search.selected_values | {"tried": history}


def deserialize_search(content: JsonObject) -> SearchResult:
    keys = [key for key in ("lr", "gain") if key in content]
    history = tuple(
        SearchPoint({key: point[key] for key in keys}, point.get("loss", point.get("amse")))
        for point in content["tried"]
    )
    return SearchResult({key: content[key] for key in keys}, history)


def serialize_baseline(baseline: BaselineScores | None) -> JsonObject:
    return baseline.scores | {"rows": baseline.row_count} if baseline else {}


def deserialize_baseline(content: JsonObject) -> BaselineScores | None:
    if not content:
        return None
    scores = {name: score for name, score in content.items() if name != "rows"}
    return BaselineScores(scores, content["rows"])


def serialize_config(config: CellConfig) -> JsonObject:
    """Return the user-facing keys of `config`, without data, functions or directory paths."""
    trainer_arguments = {k: describe_value(v) for k, v in config.trainer.arguments.items()}
    content = asdict(
        replace(
            config,
            dataset=replace(config.dataset, in_memory=None, factory={}),
            trainer=replace(config.trainer, arguments=trainer_arguments),
            train_fn=_serialize_target(config.train_fn),
            batch=None,
            init=replace(config.init, target=_serialize_target(config.init.target)),
            model=replace(config.model, target=_serialize_target(config.model.target)),
        )
    )
    del (
        content["overridden_keys"],
        content["unused_keys"],
        content["batch"],
        content["dataset"]["factory"],
    )
    del content["dataset"]["in_memory"], content["dataset"]["optional_keys"]
    return remove_directories(content)


def remove_directories(config: JsonObject) -> JsonObject:
    config = {key: value for key, value in config.items() if key != "results_dir"}
    path = config["dataset"].get("path")
    return config | {"dataset": config["dataset"] | {"path": path and Path(path).name}}


def _serialize_target(target: Any) -> str | None:
    if callable(target):
        return get_target_name(target)
    return target and get_function_identifier(target)
