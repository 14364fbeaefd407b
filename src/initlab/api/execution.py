"""Run a sweep, and build the `Result` of a call."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from initlab.core.config import AnalysisConfig
from initlab.core.errors import InputError

if TYPE_CHECKING:
    from initlab.report.result import ModelLoader, Result
    from initlab.report.sources import Source
    from initlab.runner.sweep import Sweep
    from initlab.storage.cell_results import CellResults


def run_sweep(
    sweep: "Sweep", config: AnalysisConfig, fixed_cells: Sequence["CellResults"] = ()
) -> "Source":
    """`fixed_cells` are stored cells that take part in the verdict, but cannot be trained."""
    from initlab.analysis.grouping import validate_comparison
    from initlab.core.metrics import TEST_LOSS
    from initlab.report.partial import format_partial_answer
    from initlab.report.sources import build_study_source

    is_paired = any(cell.spec.config.is_paired for cell in sweep.cells)
    validate_comparison(  # Before training starts.
        [*sweep.all_settings, *(cell.settings for cell in fixed_cells)],
        config,
        config.metric or (TEST_LOSS.name if is_paired else None),
        config.compare or "init",
        config.names,
    )
    try:
        sweep_result = sweep.run(fixed_cells)
    except KeyboardInterrupt:
        sys.stdout.write(format_partial_answer(sweep.study, sweep.list_results(), config))
        raise
    if sweep_result.failure_report:
        raise InputError(sweep_result.failure_report)
    notes = [reason for reason in sweep_result.stop_reasons if "max_networks" in reason]
    if sweep_result.upload_status.message:
        notes.append(f"W&B: {sweep_result.upload_status.message}")
    return build_study_source(sweep.study, [*sweep_result.cells, *fixed_cells], notes, config)


def create_result(
    source: "Source",
    config: AnalysisConfig,
    settings: Mapping[str, Any],
    command: str,
    model_loader: "ModelLoader",
) -> "Result":
    """Write files only if a setting requests them."""
    from initlab.report.analysis import Analysis
    from initlab.report.result import Result

    result = Result(Analysis(source, config, command), model_loader)
    if settings.get("report") or config.out or config.publish:
        result.report()
    if config.publish:
        result.analysis.notes.append(f"W&B: {result.publish_report().message}")
    return result
