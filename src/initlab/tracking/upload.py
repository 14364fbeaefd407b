"""Upload offline runs, and verify each upload by reading the run back."""

import re
import time
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

import wandb

from initlab.core.text import format_count
from initlab.tracking.download import get_first_line, is_logged_in, list_group_runs
from initlab.tracking.runs import OfflineRuns, RunSpec
from initlab.tracking.summary import HEADER_KEY
from initlab.tracking.sync import sync_runs
from initlab.tracking.tracker import UploadStatus

REQUEST_TIMEOUT_SECONDS = 5
LISTING_TIMEOUT_SECONDS = 60  # The server's listing can lag behind an upload.
RATE_LIMIT_TIMEOUT_SECONDS = 45
POLL_INTERVAL_SECONDS = 2
UPLOAD_BATCH_SIZE = 100
DELETED_RUN_PATTERN = re.compile(r"\b409\b|previously created and deleted")
TIMEOUT_PATTERN = re.compile(r"respond in time|timed out|\b429\b")


class Uploader:
    def __init__(self, runs: OfflineRuns, is_online: bool) -> None:
        self.runs = runs
        self.is_online = is_online
        self.pending_specs: list[RunSpec] = []  # Not yet listed as complete.
        self.accepted_specs: set[RunSpec] = set()  # Sent without an error.
        self.run_count = 0
        self.error_message = ""
        self.group_url = ""

    def add_run(self, spec: RunSpec) -> None:
        self.runs.write_run(spec)
        self.run_count += 1
        if self.is_online:
            self.pending_specs.append(spec)

    def upload_pending_runs(self) -> None:
        specs = list(self.pending_specs)
        self.error_message = ""
        try:
            for start in range(0, len(specs), UPLOAD_BATCH_SIZE):
                self._upload_batch(specs[start : start + UPLOAD_BATCH_SIZE])
        except Exception as error:  # The client has no common exception class.
            self.error_message = get_first_line(error)

    def finish_uploads(self) -> None:
        """Upload the remaining runs, and wait until the server lists them."""
        self.upload_pending_runs()
        deadline = time.monotonic() + LISTING_TIMEOUT_SECONDS
        while self.pending_specs and not self.error_message and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
            self.upload_pending_runs()
        for spec in self.pending_specs:
            # `wandb sync` marks a run as synced even if the server rejected its rows.
            for marker in self._get_directory(spec).glob("*.wandb.synced"):
                marker.unlink()

    def get_status(self) -> UploadStatus:
        if not self.run_count:
            return UploadStatus("nothing to log")
        if not self.is_online:
            return UploadStatus("offline", has_pending_runs=True)
        if not self.pending_specs:
            return UploadStatus(f"uploaded to {self.group_url}")
        counts = f"{len(self.pending_specs)} of {format_count(self.run_count, 'run')}"
        if self.accepted_specs.issuperset(self.pending_specs):
            message = f"{counts} sent, but not yet listed as complete by the server"
        else:
            message = f"{counts} not uploaded ({self.error_message[:300]})"
        return UploadStatus(message, has_pending_runs=True)

    def _upload_batch(self, specs: list[RunSpec]) -> None:
        """Sending a run again adds no duplicate, because it keeps its ID."""
        self._verify_uploads(specs)
        specs = [s for s in specs if s in self.pending_specs and s not in self.accepted_specs]
        if not specs:
            return
        error_message = self._sync_runs(specs)
        if DELETED_RUN_PATTERN.search(error_message):
            error_message = "; ".join(filter(None, map(self._sync_or_replace_run, specs)))
        self.error_message = error_message or self.error_message
        self._verify_uploads(specs)

    def _sync_or_replace_run(self, spec: RunSpec) -> str:
        """Only a run that the server itself reports as deleted gets a new ID."""
        self._verify_uploads([spec])
        error_message = self._sync_runs([spec]) if spec in self.pending_specs else ""
        if DELETED_RUN_PATTERN.search(error_message):
            spec.attempt += 1
            self.runs.write_run(spec)
            return self._sync_runs([spec])
        return error_message

    def _sync_runs(self, specs: list[RunSpec]) -> str:
        directories = list(map(self._get_directory, specs))
        check_server = partial(self._verify_uploads, specs)
        error_message = sync_runs(self.runs.study_directory, directories, check_server)
        if not error_message:
            self.accepted_specs.update(specs)
        return error_message

    def _get_directory(self, spec: RunSpec) -> Path:
        return self.runs.run_directories[spec.run_id]

    def _verify_uploads(self, specs: list[RunSpec]) -> None:
        """Remove the runs that the server lists as complete from `pending_specs`."""
        runs = self._list_runs([spec.run_id for spec in specs])
        complete_runs = {run.id: run for run in runs if _is_complete(run)}
        self.pending_specs = [s for s in self.pending_specs if s.run_id not in complete_runs]
        for run in complete_runs.values():
            project_url = run.url.rpartition("/runs/")[0]
            self.group_url = f"{project_url}/groups/{quote(self.runs.group, safe='')}"

    def _list_runs(self, run_ids: list[str]) -> list[Any]:
        deadline = time.monotonic() + RATE_LIMIT_TIMEOUT_SECONDS
        while True:
            try:
                config, group = self.runs.config, self.runs.group
                return list_group_runs(config, group, REQUEST_TIMEOUT_SECONDS, run_ids)
            except Exception as error:
                if "find project" in str(error):  # The first upload creates the project.
                    return []
                # The client retries after a 429 and a 500 alike, and reports only its timeout.
                is_rate_limited = TIMEOUT_PATTERN.search(str(error)) and _is_server_responding()
                if not is_rate_limited or time.monotonic() > deadline:
                    raise
            time.sleep(POLL_INTERVAL_SECONDS)


def resolve_mode(mode: str) -> str:
    """Resolve "auto" by W&B's own settings, which `wandb offline` and `wandb disabled` change."""
    if mode != "auto":
        return mode
    settings = wandb.setup(wandb.Settings(silent=True)).settings.model_copy()
    settings.update_from_system_settings()  # The first load does not yet know WANDB_DIR.
    if settings.mode == "disabled":
        return "disabled"
    return "online" if settings.mode not in ("offline", "dryrun") and is_logged_in() else "offline"


def _is_server_responding() -> bool:
    request = Request(f"{wandb.setup().settings.base_url}/graphql", data=b"{}")
    try:
        urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS).close()
    except OSError as error:
        return isinstance(error, HTTPError) and error.code < 500
    return True


def _is_complete(run: Any) -> bool:
    """The summary's header is sent last, in the same request stream as the history."""
    return HEADER_KEY in run.summary_metrics and getattr(run, "history_line_count", 1) != 0
