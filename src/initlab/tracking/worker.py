"""The W&B subprocess. It reads JSON lines from standard input, and writes one `UploadStatus`."""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from initlab.core.config import WandbConfig
from initlab.core.errors import format_error
from initlab.tracking.tracker import UploadStatus

UPLOAD_INTERVAL_SECONDS = 5  # Each upload briefly takes a core from training.
RETRY_INTERVAL_SECONDS = 30


def read_messages(messages: SimpleQueue[Any]) -> None:
    """Runs in a thread, so that a slow server cannot block the sweep on a full pipe."""
    for line in sys.stdin:
        messages.put(json.loads(line))
    messages.put(None)


def process_messages() -> UploadStatus:
    messages: SimpleQueue[Any] = SimpleQueue()
    Thread(target=read_messages, args=[messages], daemon=True).start()
    from initlab.tracking.runs import OfflineRuns  # Imports wandb.
    from initlab.tracking.upload import Uploader, resolve_mode

    setup = messages.get()
    runs = OfflineRuns(Path(setup["study_directory"]), WandbConfig(**setup["config"]))
    mode = resolve_mode(runs.config.mode)
    if mode == "disabled":
        return UploadStatus()
    uploader = Uploader(runs, is_online=mode == "online")
    next_upload_time = 0.0
    while True:
        with suppress(Empty):
            message = messages.get(timeout=0.5)
            if message is None:
                uploader.finish_uploads()
                return uploader.get_status()
            if "record_paths" in message:
                uploader.add_run(runs.create_cell_spec(**message))
            else:
                uploader.add_run(runs.create_report_spec(**message))
        if messages.empty() and uploader.pending_specs and time.monotonic() > next_upload_time:
            uploader.upload_pending_runs()
            interval = RETRY_INTERVAL_SECONDS if uploader.error_message else UPLOAD_INTERVAL_SECONDS
            next_upload_time = time.monotonic() + interval


def main() -> None:
    try:
        status = process_messages()
    except Exception as error:
        status = UploadStatus(
            f"logging failed ({format_error(error)}). Run the command again to log this study."
        )
    sys.stdout.write(json.dumps(asdict(status)) + "\n")
    sys.stdout.flush()
    # All runs are on disk. W&B's exit hook would wait for its service, which can hang in an outage.
    os._exit(0)


if __name__ == "__main__":
    main()
