"""The built-in training loop, as a LightningModule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule

from initlab.backends.batches import BatchGroup
from initlab.backends.lightning import create_trainer, isolate_lightning
from initlab.backends.population import Population
from initlab.backends.streams import run_concurrently
from initlab.core.results import FitResult
from initlab.core.specs import FitSpec

# Each stream gets this many steps in turn. Many more would fill the driver's launch queue.
STEPS_PER_TURN = 5


class PopulationModule(LightningModule):
    """Trains `populations` on the same data module. On a GPU, they run concurrently."""

    def __init__(self, populations: Sequence[Population]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.populations = list(populations)
        self.data = populations[0].data

    def configure_optimizers(self) -> None:
        """Each population has its own optimiser."""

    def on_train_start(self) -> None:
        self._call_populations(Population.start_training)

    def training_step(self, group: BatchGroup) -> None:
        turn_size = STEPS_PER_TURN if len(self.populations) > 1 else len(group.batches)
        turns = [
            partial(Population.run_steps, batches=group.batches[start : start + turn_size])
            for start in range(0, len(group.batches), turn_size)
        ]
        self._call_populations(*turns)
        if group.ends_with_validation:
            for validation_group in self.data.iterate_validation_groups():
                self._call_populations(partial(Population.validate_group, group=validation_group))
            self._call_populations(Population.finish_validation)

    def on_train_end(self) -> None:
        self._call_populations(Population.finish_training)

    def test_step(self, group: BatchGroup) -> None:
        self._call_populations(partial(Population.test_group, group=group))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        return batch  # The data is already on the device.

    def _call_populations(self, *methods: Callable[[Population], None]) -> None:
        with run_concurrently([population.stream for population in self.populations]):
            for method in methods:
                for population in self.populations:
                    with population.stream.activate():
                        method(population)


def train_populations(populations: Sequence[Population]) -> dict[FitSpec, FitResult]:
    module = PopulationModule(populations)
    try:
        with isolate_lightning():
            trainer = create_trainer(module.data.device)
            trainer.fit(module, datamodule=module.data)
            trainer.test(module, datamodule=module.data, verbose=False)
    finally:  # Free the weights now. A reference cycle with the Trainer keeps the module alive.
        module.populations.clear()
    results: dict[FitSpec, FitResult] = {}
    for population in populations:
        results |= zip(population.fit_specs, population.collect_results(), strict=True)
    return results
