"""Read runs from the W&B server."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import wandb

from initlab.core.config import WandbConfig
from initlab.core.errors import InputError, require
from initlab.core.settings import compute_digest
from initlab.storage.cell_results import CellResults
from initlab.storage.schema import NewerFormatError
from initlab.tracking.summary import deserialize_run

PAGE_SIZE = 100
REQUEST_TIMEOUT_SECONDS = 20


def is_logged_in() -> bool:
    """Check the stored credentials. In silent mode, this makes no request."""
    wandb.setup(wandb.Settings(silent=True))
    try:
        return bool(wandb.login(prompt=False, verify=False))
    except wandb.Error:  # The key is malformed.
        return False


def list_group_runs(
    config: WandbConfig,
    group: str,
    timeout: int = REQUEST_TIMEOUT_SECONDS,
    run_ids: list[str] | None = None,
) -> list[Any]:
    project_path = "/".join(filter(None, [config.entity, config.project]))
    filters: dict[str, Any] = {"group": group}
    if run_ids:
        filters["name"] = {"$in": run_ids}
    # Oldest first, so that runs that are created during the listing do not shift the pages.
    runs = wandb.Api(timeout=timeout).runs(
        project_path, filters, order="+created_at", per_page=PAGE_SIZE, lazy=False
    )
    runs_by_id = {run.id: run for run in runs}
    require(
        run_ids or len(runs_by_id) >= len(runs), "runs were added during the listing; try again"
    )
    return [run for run in runs_by_id.values() if run.group == group]


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def download_cells(study_name: str, config: WandbConfig) -> tuple[list[CellResults], list[str]]:
    """Return the study's cells, and a note for each run that was skipped."""
    require(is_logged_in(), "source=wandb needs a login: run `wandb login`, or set WANDB_API_KEY")
    try:
        cells, notes = _parse_runs(list_group_runs(config, study_name))
    except Exception as error:  # The client has no common exception class.
        message = f"cannot read the W&B project {config.project}: {get_first_line(error)}"
        raise InputError(message) from error
    require(
        cells,
        f"the W&B project {config.project} has no finished initlab runs in the group "
        f"{study_name!r}",
    )
    return cells, notes


def _parse_runs(runs: list[Any]) -> tuple[list[CellResults], list[str]]:
    versions_by_cell = defaultdict(list)
    notes = []
    for run in runs:
        try:
            cell = deserialize_run(run)
        except NewerFormatError as error:
            raise InputError(f"the run {run.name!r} {error}") from error
        except (KeyError, ValueError, TypeError):
            if run.job_type != "analysis":
                notes.append(
                    f"The W&B run {run.name!r} ({run.state}) is incomplete and is skipped."
                )
            continue
        versions_by_cell[compute_digest(cell.settings)].append(cell)

    cells = []
    for versions in versions_by_cell.values():
        # An extended cell is logged again in full, so its largest run contains the others.
        cell = max(versions, key=len)
        # Format 1 did not record looks. Each logged size was one.
        missing_look_count = len(set(map(len, versions))) - len(cell.looks)
        cells.append(replace(cell, looks=cell.looks + [None] * missing_look_count))
    return cells, notes
