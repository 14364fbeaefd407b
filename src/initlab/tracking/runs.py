"""Write offline W&B runs into a study directory."""

import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import wandb

from initlab.core.config import WandbConfig
from initlab.core.settings import compute_digest
from initlab.storage.cell_results import merge_records
from initlab.storage.study import read_record
from initlab.tracking.contents import log_cell, log_report

COMPLETION_MARKER = "whole"  # The name of the file that is written last in a run's directory.
# A run contains settings and metrics, and nothing about the machine, the code or the console.
PRIVACY_SETTINGS: dict[str, Any] = {
    "host": "initlab",
    "program": "initlab",
    "console": "off",
    "symlink": False,
    "disable_git": True,
    "save_code": False,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


@dataclass(eq=False)
class RunSpec:
    key: str
    name: str
    job_type: str
    config: dict[str, Any]
    log_contents: Callable[[wandb.Run], None]
    attempt: int = 0  # The server rejects the ID of a deleted run, so each attempt has a new one.

    @property
    def run_id(self) -> str:
        return f"{self.key}r{self.attempt}" if self.attempt else self.key


class OfflineRuns:
    """The runs of one study. Their group is the study's name."""

    def __init__(self, study_directory: Path, config: WandbConfig) -> None:
        self.group = study_directory.name
        self.config = config
        self.study_directory = study_directory.absolute()
        self.run_directories: dict[str, Path] = {}  # By run ID.
        for path in sorted(self.study_directory.glob("wandb/offline-run-*-*")):
            if (path / COMPLETION_MARKER).exists():
                self.run_directories[path.name.rpartition("-")[2]] = path

    def create_cell_spec(self, name: str, record_paths: list[str]) -> RunSpec:
        """The same records always get the same run ID, so that logging them again adds no run."""
        records = [read_record(Path(path)) for path in record_paths]
        destination = [self.group, self.config.project, self.config.entity]
        timestamps = sorted(record.created for record in records)
        key = compute_digest([destination, timestamps, sorted(Path(p).name for p in record_paths)])
        log_contents = partial(log_cell, cell=merge_records(records))
        return RunSpec(key, name, "train", records[-1].config, log_contents)

    def create_report_spec(
        self, figure_paths: list[str], tables: dict[str, list[list[Any]]]
    ) -> RunSpec:
        log_contents = partial(log_report, figure_paths=figure_paths, tables=tables)
        return RunSpec(secrets.token_hex(8), "report", "analysis", {}, log_contents)

    def write_run(self, spec: RunSpec) -> None:
        """Write directly to the final path. Windows cannot rename a directory that W&B has open."""
        while f"{spec.key}r{spec.attempt + 1}" in self.run_directories:
            spec.attempt += 1
        if spec.run_id in self.run_directories:
            return
        for incomplete_directory in self.study_directory.glob(f"wandb/offline-run-*-{spec.run_id}"):
            shutil.rmtree(incomplete_directory)
        with wandb.init(
            mode="offline",
            dir=self.study_directory,
            id=spec.run_id,
            name=spec.name,
            group=self.group,
            job_type=spec.job_type,
            project=self.config.project,
            entity=self.config.entity,
            config=spec.config,
            settings=wandb.Settings(**PRIVACY_SETTINGS),
        ) as run:
            run_directory = Path(run.dir).parent
            spec.log_contents(run)
        try:  # On a full disk, W&B truncates a run silently. This write raises instead.
            (run_directory / COMPLETION_MARKER).write_bytes(bytes(2**16))
            (run_directory / COMPLETION_MARKER).write_bytes(b"")
        except OSError:
            shutil.rmtree(run_directory)
            raise
        self.run_directories[spec.run_id] = run_directory
