"""Many networks that take each training step together, with their measurements."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from initlab.backends.batches import Batch, BatchGatherer, BatchGroup, DeviceBatch, SplitDataModule
from initlab.backends.optimizers import PopulationOptimizer
from initlab.backends.replay import StepReplayer
from initlab.backends.scoring import ScoreAccumulator
from initlab.backends.seeding import RandomStream, seed_generators
from initlab.backends.stack import NetworkStack
from initlab.backends.streams import CudaStream, Stream
from initlab.core.losses import LOSSES
from initlab.core.metrics import TEST_LOSS
from initlab.core.results import LAYER_STATISTICS, FitResult
from initlab.core.specs import FitSpec
from initlab.core.tasks import Task

# Tracing a module for its layer statistics is slow, so later trials do not have them.
MAX_TRACED_TRIALS = 5


class Population:
    """Network i of `stack` trains according to `fit_specs[i]`."""

    def __init__(
        self,
        stack: NetworkStack,
        data: SplitDataModule,
        task: Task,
        fit_specs: Sequence[FitSpec],
        stream: Stream,
        uses_graphs: bool = False,
    ) -> None:
        self.stack, self.data, self.fit_specs, self.stream = stack, data, fit_specs, stream
        self.config = fit_specs[0].trial.cell.config
        self.seed = fit_specs[0].trial.model_seed  # Stacked networks have their own generators.
        self.network_count = count = len(fit_specs)
        self.loss = LOSSES[self.config.loss.name]
        learning_rates = [fit_spec.lr for fit_spec in fit_specs]
        self.optimizer = PopulationOptimizer(
            self.config.optimizer, stack, learning_rates, data.step_count
        )
        self.replayer = StepReplayer(cast(CudaStream, stream)) if uses_graphs else None
        self.completed_steps = 0

        device = data.device
        indices_by_key = {split.key: index for index, split in enumerate(data.splits)}
        split_indices = [indices_by_key[fit_spec.trial.split.key] for fit_spec in fit_specs]
        self.split_indices = torch.tensor(split_indices, device=device)
        self.gatherer = BatchGatherer(data, self.split_indices) if data.is_gpu else None
        self.loss_sums = torch.zeros(count, device=device)  # Since the last point of the curve.
        self.train_loss_sums: list[Tensor] = []
        self.layer_statistics: list[Tensor] = []
        self.validation_history: list[dict[str, Tensor]] = []
        self.validation_scores = ScoreAccumulator([TEST_LOSS], count, self.loss).to(device)
        self.test_scores = ScoreAccumulator(task.metrics, count, self.loss).to(device)

        self.selects_best = self.config.trainer.select == "best"
        self.best_state: list[Tensor] = []
        if self.selects_best:
            self.best_state = [tensor.detach().clone() for tensor in self._get_state()]
        self.best_losses = torch.full([count], torch.inf, dtype=torch.float64, device=device)
        self.selected_validations = torch.zeros(count, dtype=torch.long, device=device)

    def start_training(self) -> None:
        seed_generators(self.seed, RandomStream.TRAINING)
        self._record_layer_statistics()
        seed_generators(self.seed, RandomStream.TRAINING)  # The measurement may have used dropout.

    def run_step(self, batch: Batch | DeviceBatch) -> None:
        """The training step. On a GPU it reads nothing from the host, so it can be replayed."""
        if isinstance(batch, DeviceBatch):
            assert self.gatherer
            batch = self.gatherer.gather_next_batch(batch.row_count)
        else:
            batch = batch.select_splits(self.split_indices)
        outputs = self.stack.forward(batch, is_training=True)
        loss_sums, output_gradient = self.loss(outputs, batch.targets)
        self.stack.backward(output_gradient)
        self.loss_sums.add_(loss_sums, alpha=1 / batch.targets.shape[-1])
        self.optimizer.step()

    def run_steps(self, batches: Sequence[Batch | DeviceBatch]) -> None:
        for batch in batches:
            if self.replayer and isinstance(batch, DeviceBatch):
                self.replayer.run_step(self, batch)
            else:
                self.run_step(batch)
            self.completed_steps += 1
            if self.completed_steps == self.data.curve_steps[len(self.train_loss_sums)]:
                self.train_loss_sums.append(self.loss_sums.clone())
                self.loss_sums.zero_()

    def list_step_tensors(self) -> list[Tensor]:
        assert self.gatherer
        counters = [self.loss_sums, self.gatherer.row_offset]
        return [*self._get_state(), *self.optimizer.list_state_tensors(), *counters]

    def hash_host_state(self) -> str:
        return self.stack.hash_host_state()

    def validate_group(self, group: BatchGroup) -> None:
        self._accumulate_scores(self.validation_scores, group)

    def finish_validation(self) -> None:
        """Checkpoint each network whose validation loss is its lowest so far."""
        self.validation_history.append(self.validation_scores.compute_by_name())
        self.validation_scores.reset()
        if self.completed_steps not in self.data.checkpoint_steps:
            return

        losses = self.validation_history[-1][TEST_LOSS.name]
        # A network without any finite loss keeps its latest weights, and is scored as diverged.
        is_selected = (
            (losses < self.best_losses) | self.best_losses.isinf() | (not self.selects_best)
        )
        comparable_losses = losses.nan_to_num(torch.inf, torch.inf)
        self.best_losses = torch.where(is_selected, comparable_losses, self.best_losses)
        self.selected_validations.masked_fill_(is_selected, len(self.validation_history) - 1)
        for tensor, best_value in zip(self._get_state(), self.best_state, strict=False):
            mask = self.stack.align_to(is_selected, best_value)
            torch.where(mask, tensor.detach(), best_value, out=best_value)

    def finish_training(self) -> None:
        self.replayer = None
        if self.selects_best:
            for tensor, best_value in zip(self._get_state(), self.best_state, strict=True):
                tensor.detach().copy_(best_value)
        self._record_layer_statistics()

    def test_group(self, group: BatchGroup) -> None:
        self._accumulate_scores(self.test_scores, group)

    def collect_results(self) -> list[FitResult]:
        """Copy the measurements to the host, and return one result for each network."""
        fields: list[dict[str, Any]] = [{} for _ in range(self.network_count)]
        if self.validation_history:
            self._add_validation_fields(fields)
        self._add_test_fields(fields)
        return [FitResult(**network_fields) for network_fields in fields]

    def _accumulate_scores(self, scores: ScoreAccumulator, group: BatchGroup) -> None:
        for split_batch in group.batches:
            assert isinstance(split_batch, Batch)
            batch = split_batch.select_splits(self.split_indices)
            scores.update(self.stack.forward(batch, is_training=False), batch.targets, batch.mask)

    def _get_state(self) -> list[Tensor]:
        return [*self.stack.parameters, *self.stack.buffers]

    def _record_layer_statistics(self) -> None:
        batch = self.data.sample_batch.select_splits(self.split_indices)
        is_traced = [fit_spec.trial.index < MAX_TRACED_TRIALS for fit_spec in self.fit_specs]
        self.layer_statistics.append(self.stack.measure_layers(batch, self.loss, is_traced))

    def _add_validation_fields(self, fields: list[dict[str, Any]]) -> None:
        curves = {}  # By metric name: [networks, validation steps]
        for name in self.validation_history[0]:
            curves[name] = torch.stack([s[name] for s in self.validation_history], 1).cpu().numpy()
        for index, selected_index in enumerate(self.selected_validations.tolist()):
            fields[index] |= {
                "validation_scores": {name: curves[name][index, selected_index] for name in curves},
                "selected_step": self.data.validation_steps[selected_index],
                "validation_losses": curves[TEST_LOSS.name][index],
            }

    def _add_test_fields(self, fields: list[dict[str, Any]]) -> None:
        scores = {
            name: values.tolist() for name, values in self.test_scores.compute_by_name().items()
        }
        steps_per_point = np.diff([0, *self.data.curve_steps]).astype(np.float32)
        train_losses = torch.stack(self.train_loss_sums, 1).cpu().numpy() / steps_per_point
        # [networks, statistic, before and after, layers]
        statistics = torch.stack(self.layer_statistics, 1).movedim(3, 1).cpu().numpy()
        for index in range(self.network_count):
            fields[index] |= {
                "test_scores": {name: scores[name][index] for name in scores},
                "train_losses": train_losses[index],
                "layer_statistics": dict(zip(LAYER_STATISTICS, statistics[index], strict=True)),
            }
