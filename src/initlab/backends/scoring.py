"""Accumulate metrics over batches, for all networks of a population."""

from collections.abc import Sequence

import torch
import torchmetrics
from torch import Tensor

from initlab.core.losses import Loss
from initlab.core.metrics import Metric


class ScoreAccumulator(torchmetrics.Metric):
    """Computes the mean over rows of each of `metrics`, in float64."""

    sums: Tensor  # [metrics, networks]
    row_counts: Tensor  # [networks]
    full_state_update = False

    def __init__(self, metrics: Sequence[Metric], network_count: int, loss: Loss) -> None:
        super().__init__()
        self.metrics = metrics
        self.loss = loss
        self.add_state("sums", torch.zeros(len(metrics), network_count, dtype=torch.float64), "sum")
        self.add_state("row_counts", torch.zeros(network_count, dtype=torch.long), "sum")

    def update(self, outputs: Tensor, targets: Tensor, mask: Tensor | None = None) -> None:
        """`outputs` is [networks, outputs, rows]. Networks whose `mask` is False are skipped."""
        for metric_index, metric in enumerate(self.metrics):
            assert metric.sum_rows
            sums = metric.sum_rows(outputs, targets, self.loss)
            self.sums[metric_index] += sums if mask is None else torch.where(mask, sums, 0)
        self.row_counts += targets.shape[-1] * (1 if mask is None else mask)

    def compute(self) -> Tensor:
        return self.sums / self.row_counts

    def compute_by_name(self) -> dict[str, Tensor]:
        """Return each network's score by metric name."""
        means = self.compute().view_as(self.sums)  # torchmetrics squeezes a single value.
        return {metric.name: mean for metric, mean in zip(self.metrics, means, strict=True)}
