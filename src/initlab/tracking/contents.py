"""The history, table and summary of a cell's run, and the contents of a report's run."""

from pathlib import Path
from typing import Any

import numpy as np
import wandb

from initlab.core.labels import get_arm_names
from initlab.core.settings import get_dataset_name
from initlab.storage.cell_results import CellResults, TrainingSummary
from initlab.storage.schema import serialize_array
from initlab.tracking.summary import HEADER_KEY, serialize_summary

MAX_LOGGED_NETWORKS = 10_000  # For the history, the table and the summary's lists.
STEP_METRICS = {"test": "network", "train": "update", "validation": "update", "layers": "layer"}


def log_cell(run: wandb.Run, cell: CellResults) -> None:
    assert cell.training
    for prefix, step_metric in STEP_METRICS.items():
        run.define_metric(f"{prefix}/*", step_metric=step_metric)
    network_indices = cell.network_indices[:MAX_LOGGED_NETWORKS].tolist()
    scores = {name: values[:MAX_LOGGED_NETWORKS].tolist() for name, values in cell.scores.items()}
    history_keys = {  # By metric name, for the metrics that the task defines.
        name: f"test/{name.removeprefix('test_')}"
        for name, values in cell.scores.items()
        if not np.isnan(values).all()
    }
    for row, network_index in enumerate(network_indices):
        run.log(
            {"network": network_index}
            | {key: scores[name][row] for name, key in history_keys.items()}
        )
    _log_training(run, cell.training)
    run.log(
        {"results": _bind_table(run, "results", _build_results_table(cell, list(history_keys)))}
    )

    # By default the summary holds the last network's scores, which charts would show as the cell's.
    summary: dict[str, Any] = {}
    for name, key in history_keys.items():
        summary[key] = summary[f"median_{name}"] = cell.compute_median(name)
    for key in ("lr", "gain"):
        if value := cell.get_tuned_value(key):
            summary[f"chosen_{key}"] = value
    summary |= {"networks": network_indices, "diverged": int(cell.diverged.sum())}
    run.summary.update(summary | scores | serialize_summary(cell))


def log_report(run: wandb.Run, figure_paths: list[str], tables: dict[str, list[list[Any]]]) -> None:
    """The first row of each of `tables` is its header."""
    media: dict[str, Any] = {Path(path).stem: wandb.Image(path) for path in figure_paths}
    for name, (header, *rows) in tables.items():
        media[name] = _bind_table(run, name, wandb.Table(header, rows, allow_mixed_types=True))
    run.log(media)
    run.summary[HEADER_KEY] = "report"


def _bind_table(run: wandb.Run, key: str, table: wandb.Table) -> wandb.Table:
    """Make `table` a file of the run. Otherwise it becomes an artifact too.

    If the server rejects an artifact, or its absolute staging path has moved, the metrics are lost.
    """
    table.bind_to_run(run, key, run.step)
    return table


def _log_training(run: wandb.Run, training: TrainingSummary) -> None:
    for prefix, curve in (
        ("train", training.train_curve),
        ("validation", training.validation_curve),
    ):
        if curve is None:
            continue
        keys = [f"{prefix}/loss_q1", f"{prefix}/loss", f"{prefix}/loss_q3"]
        for step, quartiles in zip(curve.steps, serialize_array(curve.quartiles.T), strict=True):
            run.log({"update": step} | dict(zip(keys, quartiles, strict=True)))
    for layer_index in range(len(training.layers)):
        row = {"layer": layer_index + 1}
        for name, values in training.layer_statistics.items():
            before, after = serialize_array(values[:, layer_index])
            row |= {f"layers/{name}_before": before, f"layers/{name}_after": after}
        run.log(row)


def _build_results_table(cell: CellResults, metric_names: list[str]) -> wandb.Table:
    settings = cell.settings
    axis_values = [get_dataset_name(settings), settings["activation"], *get_arm_names([settings])]
    columns = [cell.network_indices[:MAX_LOGGED_NETWORKS].tolist()]
    columns += [serialize_array(cell.scores[name][:MAX_LOGGED_NETWORKS]) for name in metric_names]
    columns.append(cell.diverged[:MAX_LOGGED_NETWORKS].tolist())
    header: list[str | int] = [
        "dataset",
        "activation",
        "init",
        "network",
        *metric_names,
        "diverged",
    ]
    return wandb.Table(header, [[*axis_values, *row] for row in zip(*columns, strict=True)])
