"""The interface between the runner and training."""

from collections.abc import Sequence
from typing import Protocol

from torch import nn

from initlab.core.results import Failure, FitResult
from initlab.core.specs import CellSpec, FitSpec
from initlab.core.tasks import Task


class Backend(Protocol):
    """Trains a population: networks that differ only in initialiser, trial and learning rate."""

    uses_single_thread: bool  # Whether its CPU kernels run fastest on one thread.

    def get_max_population_size(self, cell: CellSpec) -> int:
        """Return how many of the cell's networks one `fit_population` call should receive."""

    def get_max_split_count(self, cell: CellSpec) -> int:
        """Return how many different splits the networks of one population should have."""

    def prefetch_population(self, fit_specs: Sequence[FitSpec]) -> None:
        """Optionally start the host's work for a later `fit_population` call."""

    def fit_population(self, task: Task, fit_specs: Sequence[FitSpec]) -> list[FitResult | Failure]:
        """Return one result for each of `fit_specs`, equal to that of training it alone."""

    def initialize_network(self, fit_spec: FitSpec) -> nn.Module:
        """Return a new model with the fit's initial weights."""

    def train_network(self, fit_spec: FitSpec, other_spec: FitSpec) -> tuple[nn.Module, FitResult]:
        """Return the fit's model with the weights that are scored.

        `other_spec` may train beside it, so that the kernels are those of a population.
        """
