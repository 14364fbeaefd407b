"""Figures of each initialiser's weight distribution."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from initlab.analysis.comparison import ComparisonTable
from initlab.core.errors import InputError
from initlab.core.results import LayerSummary
from initlab.initializers import Formula
from initlab.report.layout import LineStyles, create_panels, fit_axis

MAX_DENSITY_PANELS = 12

LayerShape = tuple[int, int]  # (fan-in, fan-out)


@dataclass(frozen=True)
class WeightDistribution:
    """One arm's initial weights in one layer: a formula, or else the layer's histogram."""

    label: str
    formula: Formula | None
    gain: float
    layer: LayerSummary
    layer_number: int
    depth: int

    @property
    def measured_std(self) -> float:
        return self.layer.histogram.std if self.layer.histogram else np.nan

    def compute_std(self, fan_in: float, fan_out: float) -> float:
        if self.formula is None:
            return self.measured_std
        try:
            return self.gain * self.formula.compute_std(
                fan_in, fan_out, self.layer_number, self.depth
            )
        except InputError:  # A formula may be undefined for fans that the study did not use.
            return np.nan

    def compute_density(self, weights: np.ndarray) -> np.ndarray:
        histogram = self.layer.histogram
        if self.formula is None and histogram:
            edges = np.linspace(-1, 1, len(histogram.densities) + 1) * histogram.max_magnitude
            return stats.rv_histogram((histogram.densities, edges), density=True).pdf(weights)
        std = self.compute_std(self.layer.fan_in, self.layer.fan_out)
        if self.formula and self.formula.distribution == "uniform":
            return stats.uniform.pdf(weights, -(3**0.5) * std, 12**0.5 * std)
        return stats.norm.pdf(weights, 0, std)


def plot_weight_densities(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    shapes = dict(list(_group_by_shape(tables).items())[:MAX_DENSITY_PANELS])
    legend: LineStyles = {}
    for distributions in shapes.values():
        legend |= {d.label: styles[d.label] | {"marker": ""} for d in distributions}
    titles = [f"fan-in {fan_in:,}, fan-out {fan_out:,}" for fan_in, fan_out in shapes]
    figure, all_axes = create_panels(titles, 3, 1.3, legend)
    for axes, (shape, distributions) in zip(all_axes, shapes.items(), strict=True):
        distributions = [d for d in distributions if d.compute_std(*shape) > 0]
        max_std = max((d.compute_std(*shape) for d in distributions), default=1)
        weights = np.linspace(-1, 1, 801) * 2.5 * max_std
        for distribution in distributions:
            density = distribution.compute_density(weights)
            axes.plot(weights, density, linewidth=1, **legend[distribution.label])
        fit_axis(axes.xaxis, weights, "weight")
        axes.set_ylabel("density")
    return figure


def plot_weight_scales(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    shapes = _group_by_shape(tables)
    distributions_by_label = defaultdict(list)
    for distributions in shapes.values():
        for distribution in distributions:
            distributions_by_label[distribution.label].append(distribution)
    legend = {label: styles[label] for label in distributions_by_label}
    figure, (axes,) = create_panels([""], 1, 2.2, legend)

    fan_ins = np.geomspace(2, max(2_000, *(2 * fan_in for fan_in, _ in shapes)), 100)
    _, fan_out = next(iter(shapes))
    for label, distributions in distributions_by_label.items():
        style = styles[label]
        layer_fan_ins = [d.layer.fan_in for d in distributions]
        layer_stds = [d.compute_std(d.layer.fan_in, d.layer.fan_out) for d in distributions]
        axes.plot(
            layer_fan_ins,
            layer_stds,
            markersize=4,
            linestyle="",
            color=style["color"],
            marker=style["marker"],
        )
        if distributions[-1].formula:
            stds = [distributions[-1].compute_std(fan_in, fan_out) for fan_in in fan_ins]
            axes.plot(
                fan_ins, stds, linewidth=1, color=style["color"], linestyle=style["linestyle"]
            )
    all_stds = np.hstack([line.get_ydata() for line in axes.lines]).astype(float)
    fit_axis(axes.yaxis, all_stds[all_stds > 0], "standard deviation")
    fit_axis(axes.xaxis, fan_ins, f"fan-in, at a fan-out of {fan_out:,}", force_log=True)
    return figure


def _group_by_shape(tables: list[ComparisonTable]) -> dict[LayerShape, list[WeightDistribution]]:
    shapes: dict[LayerShape, list[WeightDistribution]] = defaultdict(list)
    for arm in (arm for table in tables for arm in table.arms):
        assert arm.cell.training
        settings, layers = arm.cell.settings, arm.cell.training.layers
        gain = arm.cell.get_tuned_value("gain") or settings["init.gain"]
        for layer_number, layer in enumerate(layers, 1):
            distribution = WeightDistribution(
                arm.label, arm.cell.formula, gain, layer, layer_number, len(layers)
            )
            distributions = shapes[layer.fan_in, layer.fan_out]
            if not any(_is_duplicate(distribution, other) for other in distributions):
                distributions.append(distribution)
    return shapes


def _is_duplicate(first: WeightDistribution, second: WeightDistribution) -> bool:
    """An arm can have several distributions: `kumar` and `lsuv` depend on the activation."""
    have_equal_stds = np.isclose(second.measured_std, first.measured_std, 0.1, equal_nan=True)
    return first.label == second.label and bool(have_equal_stds)
