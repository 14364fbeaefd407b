"""Run tasks through submitit, on a SLURM cluster or on this machine."""

import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import submitit
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit.core.utils import pickle_load
from submitit.slurm.slurm import SlurmInfoWatcher

from initlab.config.request import LauncherConfig
from initlab.core.results import Failure, FailureKind
from initlab.runner.jobs import JobOutcome
from initlab.runner.remote import RemoteJob

MAX_ARRAY_SIZE = 1_000  # SLURM's default MaxArraySize is 1,001.
POLL_INTERVAL_SECONDS = 0.25
MAX_ACCOUNTING_INTERVAL_SECONDS = 60
RESULT_TIMEOUT_SECONDS = 15  # A network file system may show the result after the task has ended.
LOST_TIMEOUT_SECONDS = 120
QUEUE_INTERVAL_SECONDS = 20
LOG_TAIL_LINES = 3
FINAL_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "REVOKED"),
    "TIMEOUT",
)
# SLURM may requeue such a task or not. Without accounting, every task is UNKNOWN.
UNCERTAIN_STATES = ("NODE_FAIL", "PREEMPTED", "UNKNOWN")


class StateWatcher(SlurmInfoWatcher):
    """submitit takes any state that it does not know, such as SUSPENDED, for a final one."""

    def __init__(self) -> None:
        super().__init__(MAX_ACCOUNTING_INTERVAL_SECONDS)
        self.queue_checks: dict[str, tuple[float, bool]] = {}  # By array ID: (time, is listed)

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode).upper().startswith(FINAL_STATES)

    def get_result_timeout(self, job_id: str) -> float | None:
        """Return how long to wait for the task's result, or None while it is queued or running."""
        if self.is_done(job_id):
            return RESULT_TIMEOUT_SECONDS
        is_uncertain = self.get_state(job_id).upper().startswith(UNCERTAIN_STATES)
        is_lost = is_uncertain and not self._is_queued(job_id.partition("_")[0])
        return LOST_TIMEOUT_SECONDS if is_lost else None

    def _is_queued(self, array_id: str) -> bool:
        check_time, is_listed = self.queue_checks.get(array_id, (-float("inf"), False))
        if time.monotonic() - check_time > QUEUE_INTERVAL_SECONDS:
            is_listed = bool(_run_command(["squeue", "--noheader", "--jobs", array_id]))
            self.queue_checks[array_id] = time.monotonic(), is_listed
        return is_listed


def launch_with_submitit(
    config: LauncherConfig, tasks: list[RemoteJob]
) -> Iterator[tuple[int, JobOutcome]]:
    is_local = config.class_name == "LocalLauncher"
    executor = _create_executor(config, "local" if is_local else "slurm", tasks[0])
    watcher = StateWatcher()
    pending_jobs: dict[int, Any] = {}
    end_times: dict[int, float] = {}  # Since when each task has been without a process or result.
    try:
        for start in range(0, len(tasks), MAX_ARRAY_SIZE):
            array = executor.submit_array(tasks[start : start + MAX_ARRAY_SIZE])
            pending_jobs.update(enumerate(array, start))
        for job in [] if is_local else pending_jobs.values():
            job.watcher = watcher
            watcher.register_job(job.job_id)

        while pending_jobs:
            time.sleep(POLL_INTERVAL_SECONDS)
            for index, job in list(pending_jobs.items()):
                if is_local:
                    timeout = 0.0 if job.done() else None
                else:
                    timeout = watcher.get_result_timeout(job.job_id)
                if timeout is None:
                    end_times.pop(index, None)
                now = time.monotonic()
                has_ended = (
                    timeout is not None and now - end_times.setdefault(index, now) >= timeout
                )
                if has_ended or job.paths.result_pickle.exists():
                    yield index, _read_outcome(pending_jobs.pop(index))
    finally:  # After Ctrl-C, or a failed submission.
        _cancel_jobs(list(pending_jobs.values()), is_local)


def _create_executor(config: LauncherConfig, cluster: str, task: RemoteJob) -> Any:
    parameters = {}
    for key, value in config.parameters.items():
        is_generic = key in BaseQueueConf.__dataclass_fields__
        parameters[key if is_generic else f"{cluster}_{key}"] = value
    extra_keys = parameters.get("slurm_additional_parameters") or {}
    memory_keys = [key for key, value in (config.parameters | extra_keys).items() if value]
    if any(key.replace("-", "_") in ("mem", "mem_per_cpu", "mem_per_gpu") for key in memory_keys):
        parameters["mem_gb"] = None  # sbatch rejects --mem together with these.
    log_directory = parameters.pop("submitit_folder", None) or task.study.directory / "jobs" / "%j"
    constructor_arguments = {}
    if "slurm_max_num_timeout" in parameters:
        constructor_arguments["slurm_max_num_timeout"] = parameters.pop("slurm_max_num_timeout")
    executor = submitit.AutoExecutor(log_directory, cluster, **constructor_arguments)
    executor.update_parameters(**parameters)
    return executor


def _read_outcome(job: Any) -> JobOutcome:
    """The cause of a failure is at the end of its traceback or its log."""
    if job.paths.result_pickle.exists():
        try:
            status, value = pickle_load(job.paths.result_pickle)
        except Exception as error:
            status, value = "error", f"its result cannot be read: {error}"
        if status == "success":
            return value
        summary, details = "its task failed", str(value)
    else:
        summary, details = f"its task ended without a result, in the state {job.state}", ""
        with suppress(OSError):
            details = job.paths.stderr.read_text("utf-8", "replace")
    lines = [line.strip()[-300:] for line in details.splitlines() if line.strip(" ^~")]
    tail = "".join(f"\n    {line}" for line in lines[-LOG_TAIL_LINES:])
    return Failure(FailureKind.WORKER, f"{summary}. Its log is {job.paths.stderr}{tail}")


def _cancel_jobs(jobs: list[Any], is_local: bool) -> None:
    if is_local:
        for job in jobs:
            job.cancel()
    elif jobs:
        command = ["scancel", *sorted({job.job_id.partition("_")[0] for job in jobs})]
        if _run_command(command) is None:
            sys.stderr.write(f"To cancel the remaining SLURM tasks, run: {shlex.join(command)}\n")


def _run_command(command: list[str]) -> str | None:
    """Return the output, or None if the command fails."""
    with suppress(OSError, subprocess.SubprocessError):
        process = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
        return process.stdout.strip()
    return None
