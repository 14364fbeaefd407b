"""The loss whose gradient a diagnosis measures, and how it compares with a constant prediction."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from initlab.core.errors import InputError, format_error, require
from initlab.diagnostics.layer_statistics import promote_precision

LossFunction = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Objective:
    target: Any = None
    loss_fn: LossFunction | None = None

    def compute_loss(self, outputs: Any) -> Tensor:
        """Without a target, use the own loss of the model, or a random projection."""
        if self.target is not None or self.loss_fn:
            try:
                return self._apply_loss_function(outputs).mean()
            except Exception as error:
                message = f"the loss fails on the model's output and target: {format_error(error)}"
                raise InputError(message) from error
        if (loss := _find_own_loss(outputs)) is not None:
            return loss
        generator = torch.Generator().manual_seed(0)
        terms = []
        for output in self.list_used_outputs(outputs):
            direction = torch.randn(output.shape, generator=generator, device="cpu")
            projection = promote_precision(output).real * direction.to(output.device)
            terms.append(projection.sum() / math.sqrt(max(1, output.numel())))
        return torch.stack(terms).sum()

    def list_used_outputs(self, outputs: Any) -> list[Tensor]:
        """Return the tensors that the loss reads, with the prediction first."""
        if isinstance(outputs, Mapping):
            outputs = outputs["logits"] if "logits" in outputs else dict(outputs)
        tensors = [x for x in tree_leaves(outputs) if isinstance(x, Tensor)]
        tensors = [x for x in tensors if x.is_floating_point() or x.is_complex()]
        require(tensors, f"the model returns no floating-point tensor, but {outputs!r:.60}")
        return tensors if self.target is None else tensors[:1]

    @torch.no_grad()
    def compute_baseline_loss(self, outputs: Any) -> float:
        """Return the loss of predicting zeros, which are uniform logits. NaN if unknown."""
        prediction = self.list_used_outputs(outputs)[0]
        if self.target is None:
            has_logits = isinstance(outputs, Mapping) and "logits" in outputs
            is_known = has_logits and _find_own_loss(outputs) is not None
            return math.log(prediction.shape[-1]) if is_known else math.nan
        constant = torch.zeros_like(prediction)
        if prediction.ndim and (prediction.logsumexp(-1).abs() < 1e-3).all():
            constant = constant.log_softmax(-1)  # The model returns log-probabilities.
        try:
            return float(self._apply_loss_function(constant).mean())
        except Exception:  # `loss_fn` needs the whole structure of the output.
            return math.nan

    def _apply_loss_function(self, outputs: Any) -> Tensor:
        if self.loss_fn:
            return self.loss_fn(outputs, self.target)
        prediction = promote_precision(self.list_used_outputs(outputs)[0])
        target = torch.as_tensor(self.target, device=prediction.device)
        has_one_value_per_output = target.numel() == prediction.numel()
        if target.is_floating_point():
            require(
                has_one_value_per_output,
                f"a floating-point target of shape {list(target.shape)} needs outputs of that "
                f"shape, not {list(prediction.shape)}. Class indices must be integers",
            )
            return functional.mse_loss(prediction, target.reshape_as(prediction).to(prediction))
        if has_one_value_per_output:
            labels = target.reshape_as(prediction).to(prediction)
            return functional.binary_cross_entropy_with_logits(prediction, labels)
        if target.shape == prediction.shape[:-1]:  # As for a sequence of tokens.
            prediction, target = prediction.flatten(0, -2), target.flatten()
        return functional.cross_entropy(prediction, target.long())


def _find_own_loss(outputs: Any) -> Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if isinstance(loss, Tensor) and not loss.ndim else None
