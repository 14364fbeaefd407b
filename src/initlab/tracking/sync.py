"""Run `wandb sync`, and abort it only if the server has stopped working."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

POLL_INTERVAL_SECONDS = 2
POLLS_PER_SERVER_CHECK = 8
SYNC_TIMEOUT_SECONDS = 600  # For a server that only limits the rate.
MAX_SERVER_ERRORS = 4  # The client retries a status of 409, or of 500 and above, for days.
# Matches the status and the body of an HTTP error in the log of `wandb sync`.
HTTP_ERROR_PATTERN = re.compile(
    r'\b([45]\d\d)(?: [A-Z][\w ]+ url=\S+ |,"url":"[^"]*","body":")(.*?)"(?:,"|}$)'
)


def sync_runs(
    study_directory: Path, run_directories: list[Path], check_server: Callable[[], None]
) -> str:
    """Return the error messages, or "" on success. `check_server` raises during an outage."""
    command = [sys.executable, "-P", "-m", "wandb", "sync", "--no-skip-synced", "-n", "16"]
    earlier_logs = _read_logs(study_directory)
    deadline = time.monotonic() + SYNC_TIMEOUT_SECONDS
    process = subprocess.Popen(
        [*command, *map(str, run_directories)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"WANDB_DIR": str(study_directory), "WANDB_SILENT": "false"},
    )
    try:
        poll_count = 0
        while (output := _wait_for_output(process)) is None:
            poll_count += 1
            server_errors = _list_server_errors(study_directory, earlier_logs)
            failure_count = sum(error.startswith("5") for error in server_errors)
            is_deleted = any(error.startswith("409") for error in server_errors)
            if is_deleted or failure_count >= MAX_SERVER_ERRORS or time.monotonic() > deadline:
                return "; ".join(dict.fromkeys([*server_errors, "the upload did not finish"]))
            if poll_count % POLLS_PER_SERVER_CHECK == 0:
                check_server()
    finally:
        process.kill()
    if client_errors := re.findall(r"ERROR:? +(.*)", output):
        server_errors = _list_server_errors(study_directory, earlier_logs)
        return "; ".join(dict.fromkeys(server_errors + client_errors))
    return ""


def _wait_for_output(process: subprocess.Popen[str]) -> str | None:
    try:
        return process.communicate(timeout=POLL_INTERVAL_SECONDS)[0]
    except subprocess.TimeoutExpired:
        return None


def _list_server_errors(study_directory: Path, earlier_logs: dict[Path, list[str]]) -> list[str]:
    """The server's responses appear only in the log."""
    errors = []
    for path, lines in _read_logs(study_directory).items():
        for line in lines[len(earlier_logs.get(path, [])) :]:
            if match := HTTP_ERROR_PATTERN.search(line):
                errors.append(" ".join(match.groups()).replace("\\", ""))
    return errors


def _read_logs(study_directory: Path) -> dict[Path, list[str]]:
    paths = sorted(study_directory.glob("wandb/logs/debug-sync.*.log"))[-2:]
    return {path: path.read_text("utf-8", "replace").splitlines() for path in paths}
