"""The sweep's client for W&B logging. `initlab.tracking.worker` does the work in a subprocess."""

import json
import netrc
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from initlab.core.config import WandbConfig

# A W&B agent sets these variables. With them, all cells would be logged to the same run.
REMOVED_VARIABLES = (
    "WANDB_RUN_ID",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_RUN_GROUP",
    "WANDB_JOB_TYPE",
    "WANDB_NAME",
    "WANDB_RESUME",
    "WANDB_CONFIG_PATHS",
    "WANDB_LAUNCH",
    "WANDB_SERVICE",
    "WANDB_MODE",
)
SILENT_ENVIRONMENT = {"WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}


@dataclass(frozen=True)
class UploadStatus:
    message: str = ""
    has_pending_runs: bool = False  # Whether `wandb sync` has runs to upload.


class Tracker:
    """A failure of the worker process never interrupts training."""

    def __init__(self, study_directory: Path, config: WandbConfig) -> None:
        self.worker = None
        if config.mode == "disabled":
            return
        environment = {
            key: value for key, value in os.environ.items() if key not in REMOVED_VARIABLES
        }
        self.worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "initlab.tracking.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment | SILENT_ENVIRONMENT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._send_message(study_directory=str(study_directory), config=asdict(config))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.worker and self.worker.returncode is None:
            self.worker.terminate()
            self.worker.wait()

    def log_cell(self, name: str, record_paths: list[Path]) -> None:
        self._send_message(name=name, record_paths=list(map(str, record_paths)))

    def log_report(self, figure_paths: list[Path], tables: dict[str, list[list[Any]]]) -> None:
        self._send_message(figure_paths=list(map(str, figure_paths)), tables=tables)

    def close(self) -> UploadStatus:
        """Wait until all runs are written and uploaded."""
        if not self.worker:
            return UploadStatus()
        output, _ = self.worker.communicate()
        try:
            return UploadStatus(**json.loads(output.splitlines()[-1]))
        except (IndexError, ValueError):
            return UploadStatus("logging failed. Run the command again to log this study.")

    def _send_message(self, **message: object) -> None:
        if self.worker:
            with suppress(OSError):
                print(json.dumps(message), file=self.worker.stdin, flush=True)


def has_api_key() -> bool:
    """Check for credentials without importing wandb, which takes a second."""
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        if host in netrc.netrc(os.environ.get("NETRC")).hosts:
            return True
    return bool(os.environ.get("WANDB_API_KEY"))
