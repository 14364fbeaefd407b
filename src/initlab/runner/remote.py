"""A job in the form that a launcher sends to another process or machine."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import Any, Self

from initlab.core.config import CellConfig
from initlab.core.errors import InputError, require
from initlab.core.results import Failure, FailureKind, TrialResult
from initlab.core.settings import Settings
from initlab.core.specs import CellSpec
from initlab.data.loading import load_dataset
from initlab.runner.jobs import Job, JobOutcome
from initlab.runner.planning import (
    build_cell,
    get_fingerprints_by_hash,
    hash_sources,
    identify_code,
)
from initlab.runner.reporter import ProgressReporter
from initlab.runner.user_code import prepare_workers
from initlab.storage.record import Record
from initlab.storage.study import Study, read_record

SAVE_INTERVAL_SECONDS = 5

_is_requeued = Event()


@dataclass(frozen=True)
class RemoteJob:
    """A `Job` without its dataset, which the remote process loads itself."""

    config: CellConfig
    settings: Settings
    fingerprints: dict[str, list[float]]
    trial_indices: Sequence[int]
    command: str
    rounds_left: int | None
    round_size: int | None
    study: Study
    import_paths: list[str]
    environment: dict[str, str]

    @classmethod
    def from_job(cls, job: Job, study: Study, environment: dict[str, str]) -> Self:
        return cls(
            config=job.cell.config,
            settings=job.cell.settings,
            fingerprints=get_fingerprints_by_hash([job.cell]),
            trial_indices=job.trial_indices,
            command=job.command,
            rounds_left=job.rounds_left,
            round_size=job.round_size,
            study=Study(study.directory.parent.absolute(), study.name),
            import_paths=sys.path,
            environment=environment,
        )

    def __call__(self) -> JobOutcome:
        os.environ |= self.environment
        sys.path += [path for path in self.import_paths if path not in sys.path]
        try:
            outcome = self._run_job()
        except InputError as error:
            return Failure(FailureKind.DATA, str(error))
        if _is_requeued.is_set():  # The user's code may have caught submitit's SystemExit.
            sys.exit(1)
        # On a shared file system, saving here keeps the record even if the launching process ends.
        self._save_record(outcome)
        return outcome

    def checkpoint(self) -> Any:
        """submitit calls this before it requeues a task that timed out or was preempted."""
        from submitit.helpers import DelayedSubmission

        _is_requeued.set()
        return DelayedSubmission(self)

    def _save_record(self, outcome: JobOutcome) -> bool:
        if isinstance(outcome, Record) and self.study.directory.is_dir():
            with suppress(OSError):
                self.study.save_record(outcome)
                return True
        return False

    def _run_job(self) -> JobOutcome:
        if len(self.trial_indices) > 1:
            prepare_workers([self.config])
        source_hashes = hash_sources(self.config)
        cell = build_cell(self.config, load_dataset(self.config.dataset))
        identified_cell = identify_code(cell, self.fingerprints, source_hashes)
        if isinstance(identified_cell, Failure):
            return identified_cell
        require(
            identified_cell.settings == self.settings,
            "the data or your code has changed since the sweep began",
        )
        return self._train_missing_trials(identified_cell)

    def _train_missing_trials(self, cell: CellSpec) -> JobOutcome:
        """Skip the trials that an earlier attempt stored, and store others as they finish."""
        from initlab.runner.records import build_record  # Imports torch.
        from initlab.runner.trials import TrialId
        from initlab.runner.workers import start_worker_pool

        records = [read_record(p) for p in self.study.list_record_paths().get(cell.key, [])]
        stored_indices = {index for r in records for index in r.network_indices.tolist()}
        trial_ids = [TrialId(cell.key, i) for i in self.trial_indices if i not in stored_indices]
        if not trial_ids:
            return records[-1]

        round_size = self.round_size or max(self.trial_indices) + 1
        job = Job(cell, self.trial_indices, self.command, self.rounds_left, round_size)
        results: list[TrialResult] = []  # Those that are not stored.
        next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        with start_worker_pool([cell], len(trial_ids), ProgressReporter().log_warning) as pool:
            for count, (_, outcome) in enumerate(pool.run_trials(trial_ids, lambda _: None), 1):
                if isinstance(outcome, Failure):
                    return outcome
                results.append(outcome)
                if time.monotonic() > next_save_time and count < len(trial_ids):
                    if self._save_record(build_record(job, results, pool.device_description)):
                        results = []
                    next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
            return build_record(job, results, pool.device_description)
