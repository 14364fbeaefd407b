"""Run trials in the current process: sample their splits, tune and train."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch

from initlab.backends.base import Backend
from initlab.backends.context import DeviceContext
from initlab.backends.selection import select_backend
from initlab.config.identity import compute_base_seed, compute_trial_seed, compute_user_seed
from initlab.core.errors import InputError, format_error
from initlab.core.metrics import TEST_LOSS
from initlab.core.results import Failure, FailureKind, FitResult, TrialResult
from initlab.core.specs import CellSpec, FitSpec, TrialSpec
from initlab.data.encoding import compute_baseline_scores
from initlab.data.splits import sample_split
from initlab.runner.search import TrialSearch, count_usual_fits

REFIT_SEED_OFFSET = 2**31

_base_seeds: WeakKeyDictionary[CellSpec, list[int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class TrialId:
    """A picklable reference to a trial of a cell that the worker already has."""

    cell_key: str
    index: int


def create_trial(cell: CellSpec, index: int) -> TrialSpec:
    """The result depends only on the cell's settings and `index`."""
    if cell not in _base_seeds:
        trial_seeds = (compute_trial_seed(cell.settings, name) for name in ("model", "search"))
        _base_seeds[cell] = [compute_base_seed(cell.settings), *trial_seeds]
    initializer_seed, model_seed, search_seed = (seed + index for seed in _base_seeds[cell])
    if cell.config.backend != "builtin":
        model_seed = compute_user_seed(cell.config.seed, index)
    elif not cell.config.is_paired:
        model_seed = initializer_seed
    split = cell.splits[0]
    if cell.config.is_paired:
        split = sample_split(cell.dataset, cell.config, index)
    return TrialSpec(cell, index, split, model_seed, initializer_seed, search_seed)


class TrialRunner:
    def __init__(self, cells: Sequence[CellSpec], context: DeviceContext) -> None:
        self.cells_by_key = {cell.key: cell for cell in cells}
        self.context = context
        self.prefetched_searches: dict[TrialId, TrialSearch] = {}
        self.size_limit = 10**9  # Halved after each out-of-memory error.
        # Called with the completed fraction of a running trial of the user's training code.
        self.report_progress: Callable[[float], None] = lambda _: None

    def get_backend(self, cell: CellSpec) -> Backend:
        return select_backend(cell, self.context)

    def prefetch_trials(self, trial_ids: list[TrialId]) -> None:
        """Start the host's work for a later call of `run_trials`, which reports any error."""
        cell = self.cells_by_key[trial_ids[0].cell_key]
        if self.context.is_gpu and cell.config.backend == "builtin":
            with suppress(InputError):
                searches = {trial_id: self._start_search(trial_id) for trial_id in trial_ids}
                self.prefetched_searches |= searches
                fit_specs = [spec for x in searches.values() for spec in x.list_fit_specs()]
                self.get_backend(cell).prefetch_population(fit_specs)

    def run_trials(self, trial_ids: list[TrialId]) -> list[TrialResult | Failure]:
        """Run the searches of all trials in lockstep, with one population for each stage."""
        if self.cells_by_key[trial_ids[0].cell_key].config.backend != "builtin":
            return [self._run_user_trial(trial_id) for trial_id in trial_ids]
        outcomes: dict[TrialId, TrialResult | Failure] = {}
        searches = {}
        for trial_id in trial_ids:
            try:
                search = self.prefetched_searches.pop(trial_id, None)
                searches[trial_id] = search or self._start_search(trial_id)
            except Exception as error:
                outcomes[trial_id] = Failure(FailureKind.DATA, format_error(error))

        while searches:
            specs_by_trial = {key: search.list_fit_specs() for key, search in searches.items()}
            fit_outcomes = self.fit_all(
                [spec for specs in specs_by_trial.values() for spec in specs]
            )
            for trial_id, fit_specs in specs_by_trial.items():
                outcome = _advance_search(searches[trial_id], [fit_outcomes[s] for s in fit_specs])
                if outcome:
                    outcomes[trial_id] = outcome
                    del searches[trial_id]
        return [outcomes[trial_id] for trial_id in trial_ids]

    def fit_all(self, fit_specs: list[FitSpec]) -> dict[FitSpec, FitResult | Failure]:
        """Train `fit_specs` in as few populations as their backend and the memory allow."""
        specs_by_row_count = defaultdict(list)  # A population needs batches of one shape.
        for fit_spec in fit_specs:
            specs_by_row_count[len(fit_spec.trial.split.train)].append(fit_spec)

        outcomes: dict[FitSpec, FitResult | Failure] = {}
        cell = fit_specs[0].trial.cell
        backend = self.get_backend(cell)
        # The caller has sized a single-fit block already, and may have rounded it up.
        max_size = backend.get_max_population_size(cell) if cell.config.is_tuned else len(fit_specs)
        for pending_specs in specs_by_row_count.values():
            while pending_specs:
                population = pending_specs[: min(max_size, self.size_limit)]
                results = _try_fit_population(backend, population)
                if results is None:
                    self.size_limit = len(population) // 2
                    gc.collect()  # The exception has ended, so its traceback holds no tensors.
                    torch.cuda.empty_cache()
                    continue
                outcomes.update(zip(population, results, strict=True))
                pending_specs = pending_specs[len(population) :]
        return outcomes

    def _run_user_trial(self, trial_id: TrialId) -> TrialResult | Failure:
        """Train one fit at a time, report progress after each, and stop at the first failure."""
        cell = self.cells_by_key[trial_id.cell_key]
        search = TrialSearch(create_trial(cell, trial_id.index), baseline_loss=math.inf)
        backend = self.get_backend(cell)
        expected_fit_count = count_usual_fits(cell.config.tuned_count) + 1
        while fit_specs := search.list_fit_specs():
            results = []
            for fit_spec in fit_specs:
                (outcome,) = backend.fit_population(cell.dataset.task, [fit_spec])
                if isinstance(outcome, Failure):
                    return outcome
                results.append(outcome)
                fit_count = len(search.results) + len(results)
                self.report_progress(min(fit_count / expected_fit_count, 0.9))
            search.record_results(results)
        outcome = search.get_best_fit()
        if cell.config.is_tuned and TEST_LOSS.name not in outcome.test_scores:
            (outcome,) = backend.fit_population(
                cell.dataset.task, [create_refit(search.get_best_fit_spec())]
            )
        if isinstance(outcome, Failure):
            return outcome
        # The code may cache a file's contents, so that only the first fit opens it.
        files = {k: v for fit in search.results.values() for k, v in fit.opened_files.items()}
        outcome = replace(outcome, opened_files=files | outcome.opened_files)
        return TrialResult(trial_id.index, outcome, search.get_search_result())

    def _start_search(self, trial_id: TrialId) -> TrialSearch:
        cell = self.cells_by_key[trial_id.cell_key]
        trial = create_trial(cell, trial_id.index)
        baseline_loss = 0.0
        if cell.config.is_tuned:
            scores = compute_baseline_scores(cell, trial.split, trial.split.validation)
            baseline_loss = scores[TEST_LOSS.name]
        return TrialSearch(trial, baseline_loss)


def _try_fit_population(
    backend: Backend, fit_specs: list[FitSpec]
) -> Sequence[FitResult | Failure] | None:
    """Return None if a smaller population may fit in the memory."""
    try:
        return backend.fit_population(fit_specs[0].trial.cell.dataset.task, fit_specs)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) and len(fit_specs) > 1:
            return None
        return [Failure(FailureKind.CODE, format_error(error))] * len(fit_specs)


def create_refit(fit_spec: FitSpec) -> FitSpec:
    """The selected fit's validation loss is biased by the selection, so use new seeds."""
    trial = replace(
        fit_spec.trial,
        model_seed=fit_spec.trial.model_seed + REFIT_SEED_OFFSET,
        initializer_seed=fit_spec.trial.initializer_seed + REFIT_SEED_OFFSET,
    )
    return replace(fit_spec, trial=trial)


def _advance_search(
    search: TrialSearch, outcomes: list[FitResult | Failure]
) -> TrialResult | Failure | None:
    """Return the trial's outcome, or None if the search has another stage."""
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            return outcome
        results.append(outcome)
    search.record_results(results)
    if search.pending_positions:
        return None
    return TrialResult(search.trial.index, search.get_best_fit(), search.get_search_result())
