"""Run jobs on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from initlab.core.results import Failure, TrialResult
from initlab.core.specs import CellSpec
from initlab.runner.jobs import Job, JobOutcome
from initlab.runner.planning import get_network_limit
from initlab.runner.records import build_record
from initlab.runner.reporter import ProgressReporter
from initlab.runner.trials import TrialId
from initlab.runner.workers import WorkerPool, start_worker_pool


class LocalExecutor:
    def __init__(self, pool: WorkerPool, reporter: ProgressReporter) -> None:
        self.pool = pool
        self.reporter = reporter

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobOutcome]]:
        """A job fails with its first failed trial."""
        jobs_by_trial = {TrialId(job.cell.key, i): job for job in jobs for i in job.trial_indices}
        self.reporter.add_total(len(jobs_by_trial))
        results_by_job: dict[Job, list[TrialResult]] = {job: [] for job in jobs}  # Unfinished jobs.
        outcomes = self.pool.run_trials(list(jobs_by_trial), self.reporter.show_running_progress)
        for trial_id, outcome in outcomes:
            self.reporter.add_completed(1)
            job = jobs_by_trial[trial_id]
            if job not in results_by_job:
                continue
            if isinstance(outcome, Failure):
                del results_by_job[job]
                yield job, outcome
                continue
            results_by_job[job].append(outcome)
            if len(results_by_job[job]) == len(job.trial_indices):
                yield job, build_record(job, results_by_job.pop(job), self.pool.device_description)


@contextmanager
def create_local_executor(
    cells: Sequence[CellSpec], reporter: ProgressReporter
) -> Iterator[LocalExecutor]:
    """Start a worker pool, and yield an executor for any job of `cells`."""
    max_workers = sum(map(get_network_limit, cells))
    with start_worker_pool(cells, max_workers, reporter.log_warning) as pool:
        cores = f", {pool.worker_count} cores" if pool.worker_count > 1 else ""
        reporter.log_info(f"Device: {pool.device_description}{cores}")
        yield LocalExecutor(pool, reporter)
