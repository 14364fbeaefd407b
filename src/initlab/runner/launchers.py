"""Run each job as a separate task under joblib, submitit or Ray.

Hydra's launcher configs supply the parameters. Its launcher plugins are not used, because they send
the whole sweep to every task, and abandon all tasks when one is killed.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from queue import SimpleQueue
from typing import Any

from initlab.config.request import LauncherConfig
from initlab.core.config import CellConfig
from initlab.core.errors import format_error, require
from initlab.core.results import Failure, FailureKind
from initlab.runner.jobs import Job, JobOutcome
from initlab.runner.remote import RemoteJob
from initlab.runner.reporter import ProgressReporter
from initlab.storage.study import Study

MAX_ERROR_LENGTH = 300

IndexedOutcomes = Iterator[tuple[int, JobOutcome]]  # (index of the task, its outcome)


class LauncherExecutor:
    def __init__(self, config: LauncherConfig, study: Study, reporter: ProgressReporter) -> None:
        require(
            config.class_name in LAUNCH_FUNCTIONS,
            f"initlab does not support {config.class_name}; "
            "use launcher=joblib, slurm, submitit_local or ray",
        )
        self.config = config
        self.study = study
        self.reporter = reporter

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobOutcome]]:
        self.reporter.add_total(len(jobs))
        batch_size = self.config.max_concurrent_jobs or len(jobs)
        for start in range(0, len(jobs), batch_size):
            for job, outcome in self._run_batch(jobs[start : start + batch_size]):
                self.reporter.add_completed(1)
                yield job, outcome

    def _run_batch(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobOutcome]]:
        pending_jobs = dict(enumerate(jobs))
        tasks = [RemoteJob.from_job(job, self.study, self.config.environment) for job in jobs]
        launch_tasks = LAUNCH_FUNCTIONS[self.config.class_name]
        try:
            for task_index, outcome in launch_tasks(self.config, tasks):
                yield pending_jobs.pop(task_index), outcome
        except Exception as error:
            failure = Failure(FailureKind.WORKER, f"the launcher failed: {_summarize_error(error)}")
            for job in pending_jobs.values():
                yield job, failure


def launch_with_joblib(config: LauncherConfig, tasks: list[RemoteJob]) -> IndexedOutcomes:
    """Each worker is a separate one-process pool, so it can have its own GPU and die alone."""
    from joblib import cpu_count
    from joblib.externals.loky import ProcessPoolExecutor

    gpu_ids = _list_gpu_ids(tasks[0].config)
    worker_count = config.parameters["n_jobs"]
    if worker_count <= 0:  # As in joblib, -1 means all, and -2 means all but one.
        worker_count = max(1, (len(gpu_ids) or cpu_count()) + 1 + worker_count)
    idle_workers: SimpleQueue[tuple[int, Any]] = SimpleQueue()
    for worker_index in range(worker_count):
        idle_workers.put((worker_index, None))

    def run_task(task: RemoteJob) -> JobOutcome:
        worker_index, worker = idle_workers.get()
        try:
            if worker is None:
                gpu_id = gpu_ids[worker_index % len(gpu_ids)] if gpu_ids else ""
                environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": gpu_id}
                worker = ProcessPoolExecutor(1, env=environment)
                exit_stack.callback(worker.shutdown, kill_workers=True)
            return worker.submit(task).result()
        except Exception:
            worker = None
            raise
        finally:
            idle_workers.put((worker_index, worker))

    with ThreadPoolExecutor(worker_count) as threads, ExitStack() as exit_stack:
        futures = {threads.submit(run_task, task): index for index, task in enumerate(tasks)}
        try:
            for future in as_completed(futures):
                yield futures[future], _fetch_outcome(future.result)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def launch_with_submitit(config: LauncherConfig, tasks: list[RemoteJob]) -> IndexedOutcomes:
    from initlab.runner import slurm

    if config.class_name == "LocalLauncher" and not config.parameters["gpus_per_node"]:
        # submitit hides all GPUs by default. Instead, the tasks take them in turn.
        gpu_ids = _list_gpu_ids(tasks[0].config) or [""]
        tasks = [
            replace(task, environment={"CUDA_VISIBLE_DEVICES": gpu_id} | task.environment)
            for task, gpu_id in zip(tasks, cycle(gpu_ids))
        ]
    return slurm.launch_with_submitit(config, tasks)


def launch_with_ray(config: LauncherConfig, tasks: list[RemoteJob]) -> IndexedOutcomes:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    parameters = config.parameters["ray"]
    if not ray.is_initialized():
        ray.init(**parameters["init"])
    remote_function = ray.remote(**{"max_retries": 0} | parameters["remote"])(lambda task: task())
    pending_indices = {remote_function.remote(task): index for index, task in enumerate(tasks)}
    while pending_indices:
        (reference,), _ = ray.wait(list(pending_indices))
        yield pending_indices.pop(reference), _fetch_outcome(partial(ray.get, reference))


LAUNCH_FUNCTIONS = {
    "JoblibLauncher": launch_with_joblib,
    "SlurmLauncher": launch_with_submitit,
    "LocalLauncher": launch_with_submitit,
    "RayLauncher": launch_with_ray,
}


def _list_gpu_ids(config: CellConfig) -> list[str]:
    if config.trainer.accelerator == "cpu":
        return []
    import torch

    gpu_count = torch.cuda.device_count()
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_devices.split(",")[:gpu_count]
    return [str(index) for index in range(gpu_count)]


def _fetch_outcome(get_result: Callable[[], JobOutcome]) -> JobOutcome:
    try:
        return get_result()
    except Exception as error:
        message = "its task ended without a result, possibly at its memory or time limit"
        return Failure(FailureKind.WORKER, f"{message} ({_summarize_error(error)})")


def _summarize_error(error: BaseException) -> str:
    """Keep both ends of a long message. A launcher puts the cause last."""
    text = " ".join(format_error(error).split())
    if len(text) <= 2 * MAX_ERROR_LENGTH:
        return text
    return f"{text[:MAX_ERROR_LENGTH]} ... {text[-MAX_ERROR_LENGTH:]}"
