"""Loss functions with their gradients.

`outputs` has the shape [networks, outputs, rows], and `targets` has that shape or [outputs, rows].
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Loss(Protocol):
    label: str

    def __call__(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each network's loss summed over rows, and the gradient of the mean loss."""

    def predict_targets(self, outputs: Tensor) -> Tensor:
        """Convert `outputs` to the scale of the targets, such as logits to probabilities."""


class SquaredError:
    """Squared error summed over the outputs, as in the paper."""

    label = "squared error"

    def __call__(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        row_count = targets.shape[-1]
        errors = outputs - targets
        loss_sums = errors.square().sum((1, 2))
        return loss_sums, errors.mul_(2 / row_count)

    def predict_targets(self, outputs: Tensor) -> Tensor:
        return outputs


class CrossEntropy:
    label = "cross-entropy"

    def __call__(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        row_count = targets.shape[-1]
        log_probabilities = outputs.log_softmax(1)
        loss_sums = (log_probabilities * targets).sum((1, 2)).neg_()
        return loss_sums, log_probabilities.exp_().sub_(targets).div_(row_count)

    def predict_targets(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)


LOSSES: dict[str, Loss] = {"mse": SquaredError(), "cross_entropy": CrossEntropy()}
