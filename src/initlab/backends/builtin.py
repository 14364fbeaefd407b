"""The common implementation of the backends that use the built-in training loop."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from torch import nn

from initlab.backends.batches import (
    MAX_CACHED_BYTES,
    SplitDataModule,
    estimate_batch_bytes,
    has_sparse_inputs,
)
from initlab.backends.context import DeviceContext
from initlab.backends.device import compute_gpu_population_size, release_gpu_memory
from initlab.backends.model_factory import ModelFactory
from initlab.backends.population import Population
from initlab.backends.replay import ReplayError
from initlab.backends.reproducibility import NONDETERMINISM_MESSAGE, configure_gpu
from initlab.backends.stack import NetworkStack
from initlab.backends.training import train_populations
from initlab.core.errors import InputError, format_error
from initlab.core.results import Failure, FailureKind, FitResult
from initlab.core.specs import CellSpec, FitSpec
from initlab.core.tasks import Task
from initlab.data.encoding import encode_split
from initlab.graph.execution import preserve_rng_state

# With this many sparse inputs, the sparse first layer gains more than mixing splits would.
MIN_SINGLE_SPLIT_INPUTS = 256
# The number of tensor elements that a population may hold on a CPU.
MAX_CPU_MLP_ELEMENTS = 3_000_000  # About one core's share of the L3 cache.
MAX_CPU_MODULE_ELEMENTS = 8_000_000  # Large enough to amortise the Python overhead of a step.

StackedFits = tuple[NetworkStack, Sequence[FitSpec]]
FitOutcomes = dict[FitSpec, FitResult | Failure]


class BuiltinBackend(ABC):
    """Subclasses define how the initialised models are combined into `NetworkStack`s."""

    uses_single_thread = False

    def __init__(self, context: DeviceContext) -> None:
        self.context = context
        self.on_stack_trained: Callable[[NetworkStack], None] = lambda _: None

    def get_max_population_size(self, cell: CellSpec) -> int:
        if self.context.device.type == "cuda":
            return compute_gpu_population_size(cell, self.context.device)
        is_plain_mlp = cell.config.model.is_plain_mlp
        max_elements = MAX_CPU_MLP_ELEMENTS if is_plain_mlp else MAX_CPU_MODULE_ELEMENTS
        return max(1, max_elements // cell.element_count)

    def get_max_split_count(self, cell: CellSpec) -> int:
        encoding = encode_split(cell.dataset, cell.splits[0], cell.traits.uses_raw_inputs)
        if self.context.is_gpu:  # It holds the row indices of every step, and no batches.
            batch_bytes = 8.0 * cell.step_count * cell.batch_row_count
        elif has_sparse_inputs(cell) and encoding.input_count >= MIN_SINGLE_SPLIT_INPUTS:
            return 1
        else:
            batch_bytes = estimate_batch_bytes(cell, is_sparse=False)
        return max(1, int(MAX_CACHED_BYTES // max(encoding.byte_count, batch_bytes)))

    def prefetch_population(self, fit_specs: Sequence[FitSpec]) -> None:  # noqa: B027
        pass

    def fit_population(self, task: Task, fit_specs: Sequence[FitSpec]) -> list[FitResult | Failure]:
        """The splits of `fit_specs` must have equally many training rows."""
        outcomes = None
        while outcomes is None:
            try:
                outcomes = self._attempt_fit(task, fit_specs)
            finally:
                gc.collect(1)  # A Trainer and its module form a reference cycle.
                release_gpu_memory(self.context.device)
        return [outcomes[fit_spec] for fit_spec in fit_specs]

    @preserve_rng_state()
    def initialize_network(self, fit_spec: FitSpec) -> nn.Module:
        trial = fit_spec.trial
        model = ModelFactory(trial.cell, trial.split).create_initialized_model(
            trial.model_seed, trial.initializer_seed, fit_spec.gain
        )
        return model.double() if trial.cell.config.trainer.precision == "64" else model

    def train_network(self, fit_spec: FitSpec, other_spec: FitSpec) -> tuple[nn.Module, FitResult]:
        cell, stacks = fit_spec.trial.cell, list[NetworkStack]()
        self.on_stack_trained = stacks.append
        fit_specs = [fit_spec, other_spec][: self.get_max_population_size(cell)]
        outcome = self.fit_population(cell.dataset.task, fit_specs)[0]
        if isinstance(outcome, Failure):
            raise InputError(outcome.message)
        return stacks[0].export_network(self.initialize_network(fit_spec)), outcome

    @abstractmethod
    def build_stacks(
        self, fit_specs: Sequence[FitSpec], data: SplitDataModule, failures: dict[FitSpec, Failure]
    ) -> list[StackedFits]:
        """Return stacks on the device. A fit whose initialiser raises is added to `failures`."""

    def initialize_models(
        self, fit_specs: Sequence[FitSpec], failures: dict[FitSpec, Failure]
    ) -> Iterator[tuple[FitSpec, nn.Module]]:
        factories: dict[tuple[CellSpec, str], ModelFactory] = {}
        for fit_spec in fit_specs:
            trial = fit_spec.trial
            try:
                key = (trial.cell, trial.split.key)
                if key not in factories:
                    factories[key] = ModelFactory(trial.cell, trial.split)
                model = factories[key].create_initialized_model(
                    trial.model_seed, trial.initializer_seed, fit_spec.gain
                )
            except Exception as error:
                failures[fit_spec] = Failure(FailureKind.CODE, format_error(error))
            else:
                yield fit_spec, model

    def _attempt_fit(self, task: Task, fit_specs: Sequence[FitSpec]) -> FitOutcomes | None:
        """Return None if the attempt has disabled a GPU option, and must be repeated."""
        context, config = self.context, fit_specs[0].trial.cell.config
        cells = {fit_spec.trial.cell for fit_spec in fit_specs}
        keys = {cell.key for cell in cells}
        uses_graphs = all(map(context.uses_graphs, cells))
        is_strict = context.is_gpu and keys.isdisjoint(context.nondeterministic_keys)
        try:
            with (
                preserve_rng_state(),
                configure_gpu(context.device, config.trainer.reproducible, is_strict),
            ):
                return self._fit_networks(task, fit_specs, uses_graphs)
        except ReplayError as error:
            context.eager_keys |= keys
            context.log_once(f"model={config.model.name} trains without CUDA graphs: {error}")
        except RuntimeError as error:
            if not is_strict or NONDETERMINISM_MESSAGE not in str(error):
                raise
            context.nondeterministic_keys |= keys
            reason = f"{str(error).split()[0]} {NONDETERMINISM_MESSAGE}"
            context.log_once(f"model={config.model.name} varies from run to run: {reason}")
        return None

    def _fit_networks(
        self, task: Task, fit_specs: Sequence[FitSpec], uses_graphs: bool
    ) -> FitOutcomes:
        context, cell = self.context, fit_specs[0].trial.cell
        splits = {fit_spec.trial.split.key: fit_spec.trial.split for fit_spec in fit_specs}
        data = context.data_modules.get_data_module(
            cell, list(splits.values()), context.device, context.is_gpu
        )
        failures: dict[FitSpec, Failure] = {}
        populations = [
            Population(stack, data, task, stack_specs, context.create_stream(), uses_graphs)
            for stack, stack_specs in self.build_stacks(fit_specs, data, failures)
        ]
        # Eager steps may use the host's generators, so their populations cannot be interleaved.
        groups = [populations] if uses_graphs else [[population] for population in populations]
        outcomes: FitOutcomes = dict(failures)
        for group in filter(None, groups):
            outcomes |= train_populations(group)
            self.on_stack_trained(group[0].stack)
        return outcomes
