"""`diagnose_model`: check a model's initialisation on one batch, without training."""

import base64
import html
import io
import textwrap
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from initlab.core.errors import require
from initlab.core.text import escape_control_characters, format_count
from initlab.diagnostics.findings import Finding, list_findings
from initlab.diagnostics.measurement import measure_model
from initlab.diagnostics.objective import LossFunction, Objective
from initlab.diagnostics.remedies import copy_model, find_remedies
from initlab.graph.execution import Batch, copy_batch, materialize_model, preserve_rng_state
from initlab.graph.training_step import adapt_batch

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

LINE_WIDTH = 100
STATISTIC_NAMES = (
    *("is_trainable", "weight_std", "input_std", "activation_std", "gradient_norm"),
    *("dead_fraction", "saturated_fraction"),
)


def diagnose_model(
    model: nn.Module, batch: Batch, target: Any = None, loss_fn: LossFunction | None = None
) -> "Diagnosis":
    """Check whether a model's initial weights let it learn, from one forward and backward pass.

    The model, its gradients and the global random number generators are unchanged afterwards.

    Args:
        model: The module to check. It runs in training mode, on its own device.
        batch: Real training inputs: a tensor, a tuple of positional arguments or a dict of keyword
            arguments. For a LightningModule without `forward`, the batch of its `training_step`.
        target: Class indices for cross-entropy, or floating-point values for the squared error.
            Without it, the model's own loss is used, or else a random projection of its output.
        loss_fn: A function of the model's output and `target` that replaces the default loss.

    Returns:
        A `Diagnosis`. Print it for the findings and a remedy.

    Example:
        >>> import initlab, torch
        >>> layers = [m for _ in range(30) for m in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
        >>> diagnosis = initlab.diagnose_model(torch.nn.Sequential(*layers), torch.randn(32, 64))
        >>> diagnosis.findings[0].kind
        'vanishing'
    """
    require(isinstance(model, nn.Module), f"diagnose_model takes an nn.Module, not {model!r:.60}")
    require(batch is not None, "diagnose_model needs batch, a batch of training inputs")
    require(loss_fn is None or callable(loss_fn), f"loss_fn must be a function, not {loss_fn!r}")
    with torch.inference_mode(False):
        batch, target = copy_batch(batch), copy_batch(target)
    for name, values in (("batch", batch), ("target", target)):
        for tensor in tree_leaves(dict(values) if isinstance(values, Mapping) else values):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                require(not tensor.isnan().any(), f"the {name} contains NaN")
                # An attention mask may contain minus infinity.
                require(not (tensor.real == torch.inf).any(), f"the {name} contains infinity")
    batch = adapt_batch(model, batch)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        model = copy_model(model)
    with preserve_rng_state():
        materialize_model(model, batch)
    return Diagnosis(model, batch, Objective(target, loss_fn))


class Diagnosis:
    """`findings` is empty for a healthy model. Otherwise it starts with the root cause."""

    def __init__(self, model: nn.Module, batch: Batch, objective: Objective) -> None:
        self._arguments = model, batch, objective
        self.measurement = measure_model(model, batch, objective)
        self.findings: list[Finding] = list_findings(self.measurement)

    @cached_property
    def recommended_initializers(self) -> list[str]:
        """The built-in initialisers that left no finding in a copy of the model, best first."""
        return find_remedies(*self._arguments)

    @property
    def layer_stats(self) -> "DataFrame":
        """One row for each layer, in execution order."""
        from pandas import DataFrame

        return DataFrame(
            {"layer_name": layer.node.name, "activation": layer.node.activation}
            | {name: getattr(layer, name) for name in STATISTIC_NAMES}
            for layer in self.measurement.layers
        )

    def plot_scales(self) -> "Figure":
        """Return a figure of the activation and gradient scales by depth."""
        from initlab.diagnostics.figure import plot_scales

        return plot_scales(self.measurement.layers, [x.layer_name for x in self.findings])

    def describe_findings(self) -> list[str]:
        """Return one paragraph for each finding, and one for the remedy."""
        if not self.findings:
            layers = format_count(len(self.measurement.layers), "layer")
            return [f"No fault found in the initialisation of {layers}."]
        remedy = "No built-in initialiser removes this, so look at the model and the input scale."
        if names := self.recommended_initializers:
            remedy = f"Recommended initialisers: {', '.join(names)}."
        return [*(f"{finding.kind}: {finding.message}" for finding in self.findings), remedy]

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(text, LINE_WIDTH) for text in self.describe_findings()]
        if code := self._format_code():
            paragraphs += ["", textwrap.indent(code, "    ")]
        return escape_control_characters("\n".join(paragraphs))

    def _repr_html_(self) -> str:
        png = io.BytesIO()
        self.plot_scales().savefig(png, dpi=130)
        parts = [f"<p>{html.escape(text)}</p>" for text in self.describe_findings()]
        if code := self._format_code():
            parts.append(f"<pre>{html.escape(code)}</pre>")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        parts.append(f'<img alt="Scales by depth" style="max-width: 100%" src="{source}">')
        return "\n".join(parts)

    def _format_code(self) -> str:
        if not self.findings or not self.recommended_initializers:
            return ""
        name = self.recommended_initializers[0]
        return (
            f'initlab.initialize(model, "{name}", batch=batch)\n'
            "# To confirm it by training, where build_model() returns a new model:\n"
            f'initlab.compare(["default", "{name}"], data=(x, y), model=build_model)'
        )
