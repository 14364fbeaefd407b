"""What the function backend and the LightningModule backend share."""

import gc
import random
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import nn

from initlab.backends.model_factory import call_model_function
from initlab.backends.reproducibility import configure_gpu
from initlab.backends.seeding import RandomStream, seed_generators
from initlab.backends.user.opened_files import record_opened_files
from initlab.backends.user.scores import parse_scores
from initlab.core.errors import InputError
from initlab.core.metrics import TEST_LOSS, VALIDATION_LOSS
from initlab.core.results import Failure, FailureKind, FitResult
from initlab.core.specs import CellSpec, FitSpec
from initlab.core.tasks import Task
from initlab.data.encoding import encode_split
from initlab.graph.execution import Batch, materialize_model, preserve_rng_state
from initlab.graph.layers import LayerGraph
from initlab.graph.tracing import trace_layers
from initlab.init.initializer import Initializer


@dataclass(frozen=True)
class Probe:
    """What is known about the user's code before it trains."""

    batch: Batch
    default_lr: float | None  # None if it has no learning rate that initlab can set.


_probe_cache: WeakKeyDictionary[CellSpec, Probe] = WeakKeyDictionary()
_graph_cache: WeakKeyDictionary[CellSpec, LayerGraph] = WeakKeyDictionary()


class UserCodeBackend(ABC):
    """A fit equals a script that seeds the generators, builds the model and trains it.

    The initialiser runs in between, with its own seed, and does not advance the generators.
    """

    uses_single_thread = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.validation_losses: dict[int, float] = {}  # Of the last fit, by step.

    def get_max_population_size(self, cell: CellSpec) -> int:
        return 1

    def get_max_split_count(self, cell: CellSpec) -> int:
        return 1

    def prefetch_population(self, fit_specs: Sequence[FitSpec]) -> None:  # noqa: B027
        pass

    @abstractmethod
    def probe_code(self, cell: CellSpec) -> Probe:
        """Raise an exception if the user's code cannot start."""

    @abstractmethod
    def train_model(self, model: nn.Module, fit_spec: FitSpec) -> Any:
        """Return a number, or a mapping from metric names to numbers."""

    def fit_population(self, task: Task, fit_specs: Sequence[FitSpec]) -> list[FitResult | Failure]:
        outcomes: list[FitResult | Failure] = []
        for fit_spec in fit_specs:
            try:
                outcomes.append(self._train_and_release(fit_spec))
            except (Exception, SystemExit) as error:
                outcomes.append(Failure(FailureKind.CODE, format_user_error(error)))
            if isinstance(outcomes[-1], Failure):
                gc.collect()  # The traceback may have formed a reference cycle with the model.
        return outcomes

    def get_probe(self, cell: CellSpec) -> Probe:
        if cell not in _probe_cache:
            with preserve_rng_state():
                _probe_cache[cell] = self.probe_code(cell)
        return _probe_cache[cell]

    def initialize_model(
        self, model: nn.Module, cell: CellSpec, seed: int, gain: float | None
    ) -> set[str]:
        batch = self.get_probe(cell).batch

        def find_graph(_: nn.Module) -> LayerGraph:
            if cell not in _graph_cache:
                with preserve_rng_state():
                    traced_model = build_seeded_model(cell, 0)
                    materialize_model(traced_model, batch)
                    _graph_cache[cell] = trace_layers(traced_model, batch)
            return _graph_cache[cell]

        materialize_model(model, batch)
        with preserve_rng_state():
            seed_generators(seed, RandomStream.INITIALIZATION)
            return Initializer(cell.config.init).initialize_model(model, batch, gain, find_graph)

    @preserve_rng_state()
    def initialize_network(self, fit_spec: FitSpec) -> nn.Module:
        return self._build_initialized_model(fit_spec)

    def train_network(self, fit_spec: FitSpec, other_spec: FitSpec) -> tuple[nn.Module, FitResult]:
        config = fit_spec.trial.cell.config
        with (
            preserve_rng_state(),
            configure_gpu(self.device, config.trainer.reproducible, is_strict=False),
            record_opened_files() as opened_files,
        ):
            self.validation_losses = {}
            model = self._build_initialized_model(fit_spec)
            scores = parse_scores(self.train_model(model, fit_spec), config)
        validation_scores = {TEST_LOSS.name: scores.get(VALIDATION_LOSS.name, np.nan)}
        return model, FitResult(
            scores,
            validation_scores,
            validation_losses=np.array(list(self.validation_losses.values())),
            validation_steps=tuple(self.validation_losses),
            opened_files=opened_files,
        )

    def _train_and_release(self, fit_spec: FitSpec) -> FitResult:
        """Collect garbage only if a reference cycle, as with a Trainer, holds the weights.

        A full collection can take ten times as long as a short fit.
        """
        model, result = self.train_network(fit_spec, fit_spec)
        references = [ref(parameter) for parameter in model.parameters()]
        del model
        if any(reference() is not None for reference in references):
            gc.collect()
        return result

    def _build_initialized_model(self, fit_spec: FitSpec) -> nn.Module:
        trial = fit_spec.trial
        model = build_seeded_model(trial.cell, trial.model_seed)
        self.initialize_model(model, trial.cell, trial.initializer_seed, fit_spec.gain)
        return model


def build_seeded_model(cell: CellSpec, seed: int) -> nn.Module:
    """Seed the generators as Lightning's `seed_everything` does, and build the model."""
    data = None if cell.config.dataset.is_external else encode_split(cell.dataset, cell.splits[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return call_model_function(cell.config, data)


def format_user_error(error: BaseException) -> str:
    """Return the traceback of `error` without initlab's own frames."""
    if isinstance(error, InputError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    package_directory = Path(__file__).parents[2]
    frames = [f for f in report.stack if not Path(f.filename).is_relative_to(package_directory)]
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format()).rstrip()
