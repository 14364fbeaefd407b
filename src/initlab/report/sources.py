"""Load cells from a study directory, from W&B, or from a results file."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from initlab.analysis.grouping import get_default_metric
from initlab.core.checks import require_choice
from initlab.core.config import AnalysisConfig
from initlab.core.errors import require
from initlab.core.labels import get_cell_labels
from initlab.core.metrics import DEFAULT_METRIC, reject_reversed_metric
from initlab.core.settings import (
    HASH_KEYS,
    Settings,
    compute_digest,
    format_value,
    get_all_keys,
    get_dataset_name,
)
from initlab.core.text import format_truncated_list
from initlab.storage.cell_results import CellResults
from initlab.storage.study import PlannedCell, Study


@dataclass(frozen=True)
class Source:
    study: Study
    cells: list[CellResults]
    notes: list[str]
    metric_name: str
    comparison_key: str
    file: Path | None = None


def load_source(config: AnalysisConfig, frame: Any = None) -> Source:
    """`frame` is a DataFrame of results, which replaces `config.source`."""
    path = Path(config.source or "").expanduser()
    if frame is not None:
        return _load_results(config, None, frame)
    if config.source == "wandb":
        return _load_wandb_group(config)
    if not config.source:
        return _load_study(config, Study.find_existing(config.results_dir, config.study))
    if path.is_dir():
        return _load_study(config, Study(path.absolute().parent, path.absolute().name))
    return _load_results(config, path, None)


def build_study_source(
    study: Study, cells: list[CellResults], notes: list[str], config: AnalysisConfig
) -> Source:
    validate_study_config(config)
    cells = select_cells(cells, config.select)
    metric_name = config.metric or get_default_metric(cells).name
    return Source(study, cells, notes, metric_name, config.compare or "init")


def validate_study_config(config: AnalysisConfig) -> None:
    """Reject the settings that apply only to a results file."""
    reject_reversed_metric(config.metric, config.higher_is_better)
    for key in ("by", "sheet", "decimal", "encoding", "run_column", "paired"):
        require(getattr(config, key) is None, f"{key} applies only to a results file")


def _load_study(config: AnalysisConfig, study: Study) -> Source:
    cells = study.read_cells()
    require(cells, f"{study.directory} has no finished cell; run its sweep again")
    return build_study_source(study, cells, _describe_missing_networks(study, cells), config)


def _load_wandb_group(config: AnalysisConfig) -> Source:
    from initlab.tracking.download import download_cells

    if config.study:
        study = Study(config.results_dir, config.study)
    else:
        study = Study.find_existing(config.results_dir, None)
    cells, notes = download_cells(study.name, config.wandb)
    return build_study_source(study, cells, notes, config)


def _load_results(config: AnalysisConfig, path: Path | None, frame: Any) -> Source:
    from initlab.analysis.results_file import parse_results  # Imports pyarrow.
    from initlab.data.files import convert_frame, parse_table_file, read_file_bytes

    study_name = config.study
    if path:
        known_column = config.metric or DEFAULT_METRIC.name
        table = parse_table_file(
            path,
            read_file_bytes(path),
            known_column,
            None,
            config.sheet,
            config.encoding,
            "encoding",
        )
        study_name = study_name or path.name.replace(".", "_")
    else:
        table = convert_frame(frame, "the DataFrame")
    results = parse_results(table, config)
    return Source(
        Study(config.results_dir, study_name),
        select_cells(results.cells, config.select),
        results.notes,
        results.metric_name,
        results.comparison_key,
        path and path.resolve(),
    )


def select_cells(cells: list[CellResults], selection: dict[str, Any]) -> list[CellResults]:
    for key, requested in selection.items():
        require_choice("a key of select", key, get_all_keys([cell.settings for cell in cells]))
        names_by_cell = {cell: {format_value(cell.settings.get(key))} for cell in cells}
        if key == "dataset":
            for cell, names in names_by_cell.items():
                names.add(get_dataset_name(cell.settings))
        available_names = sorted(set().union(*names_by_cell.values()) - {""})

        # A list is one value if a cell has it, as with model.hidden. Otherwise it lists values.
        requested_names = [format_value(requested)]
        if isinstance(requested, list) and requested_names[0] not in available_names:
            requested_names = [format_value(value) for value in requested]
        for name in requested_names:
            require_choice(f"select.{key}", name, available_names)
        cells = [cell for cell in cells if names_by_cell[cell].intersection(requested_names)]
    return cells


def _describe_missing_networks(study: Study, cells: list[CellResults]) -> list[str]:
    stored_counts: dict[str, int] = defaultdict(int)
    for cell in cells:
        key = _compute_unhashed_key(cell.stored_settings)
        stored_counts[key] = max(stored_counts[key], len(cell))
    planned_cells = [cell for plan in study.read_plans() for cell in plan.cells]
    largest_plans: dict[str, PlannedCell] = {}
    for planned_cell in sorted(planned_cells, key=lambda cell: cell.network_count):
        largest_plans[_compute_unhashed_key(planned_cell.settings)] = planned_cell

    labels = get_cell_labels([cell.settings for cell in largest_plans.values()])
    incomplete_cells = [
        f"{label} ({stored_counts[key]} of {planned_cell.network_count})"
        for label, (key, planned_cell) in zip(labels, largest_plans.items(), strict=True)
        if stored_counts[key] < planned_cell.network_count
    ]
    if not incomplete_cells:
        return []
    return [f"Planned networks are missing from {format_truncated_list(incomplete_cells)}."]


def _compute_unhashed_key(settings: Settings) -> str:
    """Ignore content hashes, so that a rerun with a corrected file completes the earlier plan."""
    return compute_digest({key: value for key, value in settings.items() if key not in HASH_KEYS})
