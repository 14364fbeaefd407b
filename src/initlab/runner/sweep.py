"""Run a sweep: plan its cells, train what the study lacks, and store and log the results."""

from collections.abc import Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from initlab.config.request import LauncherConfig
from initlab.core.config import CellConfig
from initlab.core.errors import InputError, require
from initlab.core.file_hashes import hash_file
from initlab.core.garbage_collection import pause_garbage_collection
from initlab.core.labels import get_cell_labels
from initlab.core.results import Failure, FailureKind
from initlab.core.specs import CellSpec
from initlab.core.text import format_count
from initlab.runner.jobs import Executor, Job, JobOutcome
from initlab.runner.launchers import LauncherExecutor
from initlab.runner.messages import format_cell_summary, format_introduction
from initlab.runner.planning import get_fingerprints_by_hash, get_network_limit, plan_cells
from initlab.runner.reporter import ProgressReporter
from initlab.runner.user_code import prepare_workers
from initlab.storage.cell_results import CellResults, merge_records
from initlab.storage.record import Record
from initlab.storage.study import CorruptFileError, PlannedCell, Study, SweepPlan, read_record
from initlab.tracking.tracker import Tracker, UploadStatus


@dataclass(eq=False)
class CellProgress:
    """The state of one cell during a sweep."""

    spec: CellSpec
    label: str
    record_paths: list[Path] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    results: CellResults | None = None
    has_failed: bool = False
    needs_logging: bool = False
    pending_job_count: int = 0

    @property
    def is_sequential(self) -> bool:
        return self.spec.config.networks == "auto"

    def list_missing_indices(self, network_count: int) -> list[int]:
        stored_indices = set(self.results.network_indices.tolist()) if self.results else set()
        return [index for index in range(network_count) if index not in stored_indices]


@dataclass(frozen=True)
class SweepResult:
    cells: list[CellResults]
    stop_reasons: list[str]  # Under `networks=auto`, one line for each table.
    upload_status: UploadStatus
    failure_report: str | None


class Sweep:
    """The constructor validates everything and writes nothing."""

    def __init__(
        self,
        configs: Sequence[CellConfig],
        reporter: ProgressReporter,
        launcher: LauncherConfig | None = None,
    ) -> None:
        self.config = configs[0]
        self.reporter = reporter
        self.study = Study(self.config.results_dir, self.config.study)
        self.executor: Executor | None = None
        if launcher:
            self.executor = LauncherExecutor(launcher, self.study, reporter)
        else:
            prepare_workers(configs)

        self.earlier_plans = self.study.read_plans()
        self.known_fingerprints: dict[str, list[float]] = {}
        for earlier_plan in self.earlier_plans:
            self.known_fingerprints |= earlier_plan.fingerprints
        configs = [replace(config, study=config.study or self.study.name) for config in configs]
        planned = plan_cells(configs, self.known_fingerprints)
        if not planned.cells:
            messages = dict.fromkeys(cell.failure.message for cell in planned.failed_cells)
            raise InputError("\n".join(messages))

        self.all_settings = [cell.settings for cell in planned.cells]
        self.all_settings += [cell.settings for cell in planned.failed_cells]
        labels = get_cell_labels(self.all_settings)
        self.label_width = max(map(len, labels))
        self.cell_count = len(labels)
        self.cells = [CellProgress(*pair) for pair in zip(planned.cells, labels, strict=False)]
        self.unplanned_cells = dict(
            zip(labels[len(self.cells) :], planned.failed_cells, strict=True)
        )
        self.failed_labels: dict[str, list[str]] = {}  # By failure message.

    @property
    def resume_command(self) -> str:
        return self.reporter.format_command(None if self.config.study else self.study.name)

    @property
    def is_sequential(self) -> bool:
        return any(cell.is_sequential for cell in self.cells)

    def run(self, fixed_cells: Sequence[CellResults] = ()) -> SweepResult:
        """Train the missing networks. A cell that fails does not stop the others.

        Under `networks=auto`, `fixed_cells` take part in the decision, but cannot grow.
        """
        self._read_stored_records(self.cells)
        sizes = {cell: self._get_first_round_size(cell) for cell in self.cells}
        self._save_plan(sizes)
        self._log_introduction(sizes)
        with Tracker(self.study.directory, self.config.wandb) as self.tracker:
            with ExitStack() as self.exit_stack:
                self.exit_stack.callback(self.reporter.close)
                for label, failed_cell in self.unplanned_cells.items():
                    self._record_failure(label, failed_cell.failure)
                self._run_round(sizes)
                stop_reasons = self._run_until_decided(fixed_cells) if self.is_sequential else []
                self._send_to_tracker()
            upload_status = self.tracker.close()
        return SweepResult(
            self.list_results(), stop_reasons, upload_status, self._format_failure_report()
        )

    def list_results(self) -> list[CellResults]:
        """Return the results so far."""
        return [cell.results for cell in self.cells if cell.results]

    def _read_stored_records(self, cells: list[CellProgress]) -> None:
        paths_by_key = self.study.list_record_paths()
        for cell in cells:
            cell.records, cell.record_paths = [], []
            for path in paths_by_key.get(cell.spec.key, []):
                try:
                    cell.records.append(read_record(path))
                    cell.record_paths.append(path)
                except CorruptFileError:
                    new_path = path.replace(path.with_suffix(".damaged"))
                    self.reporter.log_info(
                        f"{path} is damaged. It is now {new_path.name}, and will be trained again."
                    )
            if cell.records:
                _require_unchanged_files(cell.records)
                cell.results = merge_records(cell.records)

    def _get_first_round_size(self, cell: CellProgress) -> int:
        network_limit = get_network_limit(cell.spec)
        if not cell.is_sequential:
            return network_limit
        from initlab.runner.rounds import list_round_sizes  # Imports SciPy.

        # Finish an interrupted round before the next interim analysis.
        size = list_round_sizes(network_limit, cell.spec.config.is_paired)[0]
        for plan in self.earlier_plans:
            for planned_cell in plan.cells:
                if planned_cell.settings == cell.spec.settings:
                    size = max(size, planned_cell.network_count)
        return min(size, network_limit)

    def _save_plan(self, sizes: dict[CellProgress, int]) -> None:
        planned_cells = [PlannedCell(cell.spec.settings, size) for cell, size in sizes.items()]
        requested_size = 1 if self.config.networks == "auto" else self.config.networks
        for failed_cell in self.unplanned_cells.values():
            planned_cells.append(PlannedCell(failed_cell.settings, requested_size))
        fingerprints = get_fingerprints_by_hash([cell.spec for cell in sizes])
        for code_hash in fingerprints.keys() & self.known_fingerprints.keys():
            fingerprints[code_hash] = self.known_fingerprints[code_hash]
        self.study.save_plan(SweepPlan(self.reporter.format_command(), planned_cells, fingerprints))

    def _log_introduction(self, sizes: dict[CellProgress, int]) -> None:
        missing_count = sum(len(cell.list_missing_indices(size)) for cell, size in sizes.items())
        stored_count = sum(sizes.values()) - missing_count
        line = (
            f"Study {self.study.name}: training {format_count(missing_count, 'network')} "
            f"in {format_count(self.cell_count, 'cell')}"
        )
        if stored_count:
            line += f", skipping {stored_count:,} already stored"
        if self.is_sequential:
            line += ", and then more until the verdict is decided"
        self.reporter.log_info(line)
        for line in format_introduction([cell.spec for cell in self.cells]):
            self.reporter.log_info(line)

    def _run_round(self, sizes: dict[CellProgress, int]) -> None:
        cells_by_job: dict[Job, CellProgress] = {}
        for cell, size in sizes.items():
            if missing_indices := cell.list_missing_indices(size):
                jobs = self._create_jobs(cell, missing_indices, size)
                cell.pending_job_count = len(jobs)
                cells_by_job |= dict.fromkeys(jobs, cell)
            else:
                self._report_cell(cell, "  (skipped: stored)")
        if cells_by_job:
            # Single trials run in the order of their index, so that an interrupted sweep has pairs.
            jobs = sorted(
                cells_by_job, key=lambda job: job.trial_indices[0] if job.round_size else 0
            )
            for job, outcome in self._get_executor().run_jobs(jobs):
                self._handle_outcome(cells_by_job[job], job, outcome)

    def _create_jobs(self, cell: CellProgress, trial_indices: list[int], size: int) -> list[Job]:
        """The user's training code may take minutes, so each of its trials is stored alone."""
        rounds_left = None
        if cell.is_sequential:
            from initlab.runner.rounds import count_rounds_left

            config = cell.spec.config
            rounds_left = count_rounds_left(size, config.max_networks, config.is_paired)
        command = self.reporter.format_command()
        if cell.spec.config.backend == "builtin":
            return [Job(cell.spec, trial_indices, command, rounds_left)]
        return [Job(cell.spec, [index], command, rounds_left, size) for index in trial_indices]

    def _run_until_decided(self, fixed_cells: Sequence[CellResults]) -> list[str]:
        """Run further rounds, and return why each table stopped."""
        from initlab.runner.rounds import RoundPlan, plan_next_round

        while True:
            if self.config.baseline and self.failed_labels:
                return []  # The baseline may be one of the failed cells.
            cells = {c.results: c for c in self.cells if c.results and not c.has_failed}
            max_sizes = {results: get_network_limit(cell.spec) for results, cell in cells.items()}
            max_sizes |= {results: len(results) for results in fixed_cells}
            plan = plan_next_round(max_sizes, self.config) if cells else RoundPlan({}, [])
            if not plan.sizes:
                break
            sizes = {cells[results]: size for results, size in plan.sizes.items()}
            self._save_plan(sizes)
            self._send_to_tracker(growing_cells=sizes)
            self._run_round(sizes)
        for line in plan.stop_reasons:
            self.reporter.log_info(line)
        self.reporter.log_info(f"{format_count(sum(map(len, cells)), 'network')} in total")
        return plan.stop_reasons

    def _get_executor(self) -> Executor:
        """Start the local workers on first use, so that a finished study does not import torch."""
        if self.executor is None:
            with pause_garbage_collection(self.reporter.freezes_imports):
                from initlab.runner.local import create_local_executor

            specs = [cell.spec for cell in self.cells]
            self.executor = self.exit_stack.enter_context(
                create_local_executor(specs, self.reporter)
            )
        return self.executor

    def _handle_outcome(self, cell: CellProgress, job: Job, outcome: JobOutcome) -> None:
        """Write a record to disk before it is reported or sent to W&B."""
        if isinstance(outcome, Record):
            try:
                cell.record_paths.append(self.study.save_record(outcome))
            except OSError as error:
                message = f"cannot write to {self.study.directory}: {error.strerror}"
                outcome = Failure(FailureKind.STORAGE, message)
        if isinstance(outcome, Failure):
            if not cell.has_failed:
                self._record_failure(cell.label, outcome)
            cell.has_failed = True
            return
        cell.records.append(outcome)
        cell.results = merge_records(cell.records)
        if outcome.network_indices.tolist() != list(job.trial_indices):
            self._read_stored_records([cell])  # A launcher's task has stored the other trials.
        cell.pending_job_count -= 1
        if cell.pending_job_count:
            self._log_summary(cell)
            return
        if not cell.is_sequential:
            cell.records.clear()  # The cell is complete. Free its per-network curves.
        self._report_cell(cell)

    def _record_failure(self, label: str, failure: Failure) -> None:
        message = "as above" if failure.message in self.failed_labels else failure.message
        self.reporter.log_info(f"  {label:{self.label_width}}  FAILED: {message}")
        self.failed_labels.setdefault(failure.message, []).append(label)

    def _log_summary(self, cell: CellProgress, suffix: str = "") -> None:
        assert cell.results
        summary = format_cell_summary(cell.results, self.config.metric)
        self.reporter.log_info(f"  {cell.label:{self.label_width}}  {summary}{suffix}")

    def _report_cell(self, cell: CellProgress, suffix: str = "") -> None:
        self._log_summary(cell, suffix)
        if cell.is_sequential:
            cell.needs_logging = True
        else:
            self.tracker.log_cell(cell.label, cell.record_paths)

    def _send_to_tracker(self, growing_cells: Container[CellProgress] = ()) -> None:
        """Skip `growing_cells`, because each logged size of a cell becomes a separate W&B run."""
        for cell in self.cells:
            if cell.needs_logging and cell not in growing_cells:
                self.tracker.log_cell(cell.label, cell.record_paths)
                cell.needs_logging = False

    def _format_failure_report(self) -> str | None:
        if not self.failed_labels:
            return None
        failed_count = sum(map(len, self.failed_labels.values()))
        lines = [f"{failed_count} of {format_count(self.cell_count, 'cell')} failed:"]
        for message, labels in self.failed_labels.items():
            lines.append(f"  {'; '.join(labels)}: {message}")
        lines.append(f"To train only those, fix the cause and run:\n  {self.resume_command}")
        return "\n".join(lines)


def _require_unchanged_files(records: list[Record]) -> None:
    for path, stored_hash in {item for record in records for item in record.opened_files.items()}:
        require(
            not Path(path).is_file() or hash_file(path) == stored_hash,
            f"{path} has changed since your training code read it for this study's stored trials. "
            "Restore the file, or choose another study name.",
        )
