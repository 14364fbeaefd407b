"""Interpret a `ModelMeasurement`: name each fault once, with the layer where it begins.

A layer inside a residual branch may have tiny activations and gradients, because the shortcut
carries the signal. Most rules therefore read only the other layers, which form the trunk.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from initlab.core.text import format_count
from initlab.diagnostics.measurement import LayerMeasurement, ModelMeasurement

MIN_OVERCONFIDENT_OUTPUT = 3  # A smaller output has a high loss only because the target is tiny.
UNLABELLED_LOSS_FACTOR = 4  # Without a target, a confident prediction may also be correct.
ONSET_RATIO = 3  # A trend begins at the last layer whose scale is within this factor of the first.


@dataclass(frozen=True)
class Thresholds:
    """`scripts/benchmark.py --parts diagnosis` fits and evaluates these."""

    min_activation_std: float = 1e-4
    max_activation_std: float = 1e3
    min_gradient_ratio: float = 1e-3  # The first layers' sensitivity over the last layers'.
    max_gradient_ratio: float = 1e3
    max_dead_fraction: float = 0.95
    max_saturated_fraction: float = 0.85
    min_distinct_fraction: float = 0.25
    max_loss_ratio: float = 10.0


THRESHOLDS = Thresholds()


@dataclass(frozen=True)
class Finding:
    kind: str
    layer_name: str
    message: str


Layers = Sequence[LayerMeasurement]
IndexedFinding = tuple[int, Finding] | None  # With the index of the first layer over the threshold.


def list_findings(model: ModelMeasurement, thresholds: Thresholds = THRESHOLDS) -> list[Finding]:
    """The earliest fault of the forward pass explains the later ones, and any of the gradients."""
    if not model.has_trainable_weights:
        name = model.layers[0].node.name if model.layers else ""
        return [Finding("no_gradient", name, "Every parameter is frozen, so nothing can learn.")]
    if not model.layers:
        return []
    rules = (_find_symmetry, _find_dead_units, _find_saturation, _find_activation_trend)
    forward_findings = filter(None, (rule(model.layers, thresholds) for rule in rules))
    _, root_cause = min(forward_findings, key=lambda pair: pair[0], default=(0, None))
    root_cause = root_cause or _find_gradient_fault(model.gradient_layers, thresholds)
    findings = [root_cause] if root_cause else []
    if overconfidence := _find_overconfidence(model, thresholds):
        findings.append(overconfidence)
    return findings


def compute_gradient_ratio(layers: Layers) -> float:
    """Compare the first and the last eighth of the trunk. 1 if that has no two gradients."""
    trunk = _select_gradient_layers(layers)
    if len(trunk) < 2:
        return 1.0
    size = max(1, len(trunk) // 8)
    first_stage = [x for x in trunk if x.node.is_recurrent] if trunk[0].node.is_recurrent else []
    first = max(x.sensitivity for x in (*trunk[:size], *first_stage))
    last = max(x.sensitivity for x in trunk[-size:])
    return math.inf if math.isinf(first) else first / last


def _select_gradient_layers(layers: Layers) -> Layers:
    trunk = [x for x in layers if not x.node.residual and x.sensitivity > 0]
    embeddings = [x for x in trunk if x.node.is_embedding and not x.node.is_output]
    largest_embedding = max(embeddings, key=lambda x: x.sensitivity, default=None)
    return [x for x in trunk if x not in embeddings or x is largest_embedding]


def _find_symmetry(layers: Layers, thresholds: Thresholds) -> IndexedFinding:
    def is_symmetric(layer: LayerMeasurement) -> bool:
        node = layer.node
        if node.is_output or node.fan_out < 2:
            return False
        # A zero gradient behind a zero head says nothing about a layer that is zero by design.
        is_zero_by_design = node.activation == "linear" or (node.residual and node.residual.is_last)
        if not layer.weight_rms and not layer.gradient_norm and is_zero_by_design:
            return False
        return layer.distinct_fraction <= max(thresholds.min_distinct_fraction, 1 / node.fan_out)

    return _report_layers(
        "symmetric",
        layers,
        is_symmetric,
        lambda x: f"The units of {x.label} have identical weights and identical gradients",
        "so they can never learn different features",
    )


def _find_dead_units(layers: Layers, thresholds: Thresholds) -> IndexedFinding:
    return _report_layers(
        "dead",
        layers,
        lambda x: (
            x.dead_fraction > thresholds.max_dead_fraction and not _has_temporary_zero_input(x)
        ),
        lambda x: (
            f"{x.dead_fraction:.0%} of the {x.node.activation} units of {x.label} are "
            "inactive on every input"
        ),
        "so no gradient passes through them",
    )


def _find_saturation(layers: Layers, thresholds: Thresholds) -> IndexedFinding:
    return _report_layers(
        "saturated",
        layers,
        lambda x: x.saturated_fraction > thresholds.max_saturated_fraction,
        lambda x: (
            f"{x.saturated_fraction:.0%} of the {x.node.activation} activations of "
            f"{x.label} are saturated"
        ),
        "so their slope is near zero",
    )


def _has_temporary_zero_input(layer: LayerMeasurement) -> bool:
    """Whether its input is zero only until an earlier zero weight has taken its first step."""
    return layer.follows_zero_weight and layer.input_std == 0


def _report_layers(
    kind: str,
    layers: Layers,
    has_fault: Callable[[LayerMeasurement], bool],
    describe_layer: Callable[[LayerMeasurement], str],
    consequence: str,
) -> IndexedFinding:
    """A few faulty layers inside residual branches are harmless."""
    indices = [index for index, layer in enumerate(layers) if has_fault(layer)]
    activated_count = sum(layer.node.activation != "linear" for layer in layers)
    if not indices or (
        all(layers[index].node.residual for index in indices)
        and 2 * len(indices) <= activated_count
    ):
        return None
    first_layer = layers[indices[0]]
    others = f" (as in {format_count(len(indices) - 1, 'later layer')})" * (len(indices) > 1)
    message = f"{describe_layer(first_layer)}{others}, {consequence}."
    return indices[0], Finding(kind, first_layer.node.name, message)


def _find_activation_trend(layers: Layers, thresholds: Thresholds) -> IndexedFinding:
    """Read what each layer receives, because a normalisation may rescale the previous output."""
    for index, layer in enumerate(layers):
        is_exploding = layer.input_std > thresholds.max_activation_std
        is_vanishing = layer.input_std < thresholds.min_activation_std and not layer.node.residual
        if is_exploding or (
            is_vanishing and layer.reaches_loss and not _has_temporary_zero_input(layer)
        ):
            return index, _describe_activation_trend(layers, index, is_exploding)
    return None


def _describe_activation_trend(layers: Layers, index: int, is_exploding: bool) -> Finding:
    measured = [x for x in layers if 0 < x.input_std < math.inf] or [layers[index]]
    last = (max if is_exploding else min)(measured, key=lambda x: x.input_std)
    first_std = measured[0].input_std
    onset_index = max(0, index - 1)
    while onset_index and not 1 / ONSET_RATIO < layers[onset_index].input_std < ONSET_RATIO:
        onset_index -= 1
    layer_count = layers.index(last) - layers.index(measured[0])
    ratio = last.input_std / first_std if layer_count > 0 else 1
    if ratio > ONSET_RATIO if is_exploding else ratio < 1 / ONSET_RATIO:
        text = (
            f"Activation std {'grows' if is_exploding else 'shrinks'} by a factor of "
            f"{ratio ** (1 / layer_count):.2g} per layer over "
            f"{format_count(layer_count, 'layer')}, "
            f"to {last.input_std:.1g} at {last.label}"
        )
    else:
        layer = layers[index]
        text = f"Activation std is {layer.input_std:.1g} at {layer.label}"
    name = layers[onset_index].node.name
    if is_exploding:
        return Finding("exploding", name, f"{text}, so the first updates diverge.")
    return Finding("vanishing", name, f"{text}, so the layers receive almost no gradient.")


def _find_gradient_fault(layers: Layers, thresholds: Thresholds) -> Finding | None:
    blocked_layers = [layer for layer in layers if _is_blocked(layer)]
    if blocked_layers:
        layer = blocked_layers[-1]
        others = f" or {format_count(len(blocked_layers) - 1, 'earlier layer')}"
        return Finding(
            "no_gradient",
            layer.node.name,
            f"No gradient reaches {layer.label}{others * (len(blocked_layers) > 1)}, although the "
            "output depends on it. Look for a detach, a no_grad or a step function after it.",
        )
    ratio, trunk = compute_gradient_ratio(layers), _select_gradient_layers(layers)
    if thresholds.min_gradient_ratio <= ratio <= thresholds.max_gradient_ratio:
        return None
    first_name = trunk[0].node.name
    text = f"The gradient at {trunk[0].label} is {ratio:.1g} times that at {trunk[-1].label}"
    if len(trunk) > 3 and math.isfinite(ratio) and not trunk[0].node.is_recurrent:
        factor = ratio ** (1 / (len(trunk) - 1))
        text += f", a factor of {factor:.2g} per layer over {len(trunk) - 1} layers"
    if ratio < 1:
        return Finding("vanishing", first_name, f"{text}, so the early layers cannot learn.")
    return Finding("exploding", first_name, f"{text}, so no learning rate suits both.")


def _is_blocked(layer: LayerMeasurement) -> bool:
    if not layer.is_trainable or not layer.reaches_loss or math.isnan(layer.activation_std):
        return False
    if math.isnan(layer.gradient_norm):
        return True
    # One time step gives a recurrent weight no gradient, and one token gives a query none.
    is_expected = layer.precedes_zero_weight or _has_temporary_zero_input(layer)
    return not (
        layer.gradient_norm or is_expected or layer.node.residual or layer.node.is_recurrent
    )


def _find_overconfidence(model: ModelMeasurement, thresholds: Thresholds) -> Finding | None:
    if not model.output_rms > MIN_OVERCONFIDENT_OUTPUT:
        return None
    layer, size = model.layers[-1], f"{model.output_rms:.2g}"
    if (
        model.baseline_loss > 0
        and not model.loss <= thresholds.max_loss_ratio * model.baseline_loss
    ):
        return Finding(
            "overconfident",
            layer.node.name,
            f"The initial loss is {model.loss:.3g}, against {model.baseline_loss:.3g} for a "
            f"constant prediction, because the outputs of {layer.label} have magnitude {size}.",
        )
    max_ratio = UNLABELLED_LOSS_FACTOR * thresholds.max_loss_ratio
    if math.isnan(model.baseline_loss) and model.uniform_loss_ratio > max_ratio:
        message = f"The outputs of {layer.label} have magnitude {size}, "
        message += "so as logits they are overconfident."
        return Finding("overconfident", layer.node.name, message)
    return None
