"""The figure of a diagnosis: the scale of the activations and of the gradients, by depth."""

import math
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from initlab.diagnostics.measurement import LayerMeasurement

MIN_AXIS_RATIO = 100  # A narrower axis would make a healthy model look uneven.


def plot_scales(layers: Sequence[LayerMeasurement], marked_names: Sequence[str]) -> Figure:
    """A dashed line marks each layer in `marked_names`."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((7, 2.6), layout="constrained")
        labels = {"activation_std": "activation std", "gradient_norm": "weight gradient norm"}
        for axes, (field, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
            values = [getattr(layer, field) for layer in layers]
            visible_values = [value for value in values if 0 < value < math.inf] or [1.0]
            low, high = math.log10(min(visible_values)), math.log10(max(visible_values))
            padding = max(0.05 * (high - low), (math.log10(MIN_AXIS_RATIO) - high + low) / 2)
            exponents = [math.log10(v) if 0 < v < math.inf else math.nan for v in values]
            axes.plot(range(1, len(layers) + 1), exponents, "o-", color="#0072B2", markersize=3)
            axes.set(xlabel="layer, from input to output", ylabel=label)
            axes.set(xlim=(0.5, len(layers) + 0.5), ylim=(low - padding, high + padding))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.yaxis.set_major_formatter(lambda exponent, _: f"{10.0**exponent:g}")
            axes.spines[["top", "right"]].set_visible(False)
            counts = {"zero": values.count(0), "not finite": values.count(math.inf)}
            notes = [f"{count} {reason}" for reason, count in counts.items() if count]
            if notes:
                axes.set_title(f"layers not drawn: {', '.join(notes)}", fontsize=8, loc="left")
            for number, layer in enumerate(layers, 1):
                if layer.node.name in marked_names:
                    axes.axvline(number, color="#D55E00", linestyle="--", linewidth=1)
    return figure
