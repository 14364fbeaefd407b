"""Figures along the axes of a sweep: line plots, heatmaps and learning-rate transfer."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from initlab.analysis.transfer import Transfer
from initlab.analysis.trends import Heatmap, Trend
from initlab.core.settings import format_compact_value
from initlab.report.layout import (
    BOTTOM_MARGIN,
    CHARACTER_WIDTH,
    DASH_PATTERNS,
    MARKERS,
    LineStyles,
    compute_outlier_limit,
    create_panels,
    fit_axis,
)

MAX_TICKS = 8
MIN_LOG_AXIS_RATIO = 4
MAX_ANNOTATED_COLUMNS = 6


def plot_trends(trends: list[Trend], styles: LineStyles) -> Figure:
    legend: LineStyles = {}
    for trend in trends:
        for label, points in trend.lines.items():
            legend.setdefault(label, styles.get(label) or styles[points[0].arm.label])
    texts = [[format_compact_value(x) for x in trend.values] for trend in trends]
    max_length = max(len(text) for trend_texts in texts for text in trend_texts)
    rotates_ticks = min(max(map(len, texts)), MAX_TICKS) * max_length > 18
    tick_height = 0.95 * CHARACTER_WIDTH * max_length if rotates_ticks else 0
    titles = [trend.title for trend in trends]
    figure, all_axes = create_panels(
        titles, 3, 1.7, legend, bottom_margin=BOTTOM_MARGIN + tick_height
    )
    for axes, trend in zip(all_axes, trends, strict=True):
        positions = _set_setting_axis(axes, trend.key, trend.values, trend.is_numeric)
        axes.tick_params("x", rotation=90 if rotates_ticks else 0)
        _draw_trend(axes, trend, positions, legend)
    return figure


def plot_heatmaps(heatmaps: list[Heatmap], styles: LineStyles) -> Figure:
    """All panels share one colour scale, on which darker is better."""
    arms = [arm for heatmap in heatmaps for arm in heatmap.arms.values()]
    metric = arms[0].metric
    medians = [x for arm in arms if math.isfinite(x := arm.median.value)] or [1.0]
    norm = (LogNorm if min(medians) > 0 else Normalize)(min(medians), max(medians) + 1e-12)
    colors = matplotlib.colormaps["cividis_r" if metric.greater_is_better else "cividis"]
    figure, all_axes = create_panels([heatmap.title for heatmap in heatmaps], 2, 1.7, {})
    for axes, heatmap in zip(all_axes, heatmaps, strict=True):
        rows, columns = (sorted({values[axis] for values in heatmap.arms}) for axis in (0, 1))
        image = np.full((len(rows), len(columns)), np.nan)
        for (row_value, column_value), arm in heatmap.arms.items():
            row, column, median = rows.index(row_value), columns.index(column_value), arm.median[0]
            image[row, column] = median
            is_dark = math.isfinite(median) and sum(colors(float(norm(median)))[:3]) < 1.5
            text = metric.format_score(median) if metric.is_fraction or math.isinf(median) else ""
            size = 7 * min(1, MAX_ANNOTATED_COLUMNS / len(columns))
            style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": size}
            axes.text(column, row, text or f"{median:.3g}", color="w" if is_dark else "k", **style)
        axes.imshow(np.ma.masked_invalid(image), colors, norm, aspect="auto", origin="lower")
        axes.set_xticks(range(len(columns)), map(format_compact_value, columns))
        axes.set_yticks(range(len(rows)), map(format_compact_value, rows))
        axes.set(ylabel=heatmap.keys[0], xlabel=heatmap.keys[1])
    return figure


def plot_transfer_curves(transfers: list[Transfer], styles: LineStyles) -> Figure:
    """One panel for each initialiser, with one line for each size."""
    sizes = list(dict.fromkeys((x.key, size) for x in transfers for size in x.optima))
    legend: LineStyles = {
        f"{key}={size}": {
            "color": matplotlib.colormaps["viridis"](0.85 * index / max(1, len(sizes) - 1)),
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": DASH_PATTERNS[index % len(DASH_PATTERNS)],
        }
        for index, (key, size) in enumerate(sizes)
    }
    titles = [f"{transfer.label}: {transfer.title}" for transfer in transfers]
    figure, all_axes = create_panels(titles, 2, 1.6, legend)
    for axes, transfer in zip(all_axes, transfers, strict=True):
        curves = [optimum.curve for optimum in transfer.optima.values()]
        for size, curve in zip(transfer.optima, curves, strict=True):
            style = legend[f"{transfer.key}={size}"]
            axes.plot(curve.values, curve.losses, markersize=2.5, linewidth=1, **style)
        arm = next(iter(transfer.optima.values())).arm
        y_label = "validation loss" if arm.cell.get_tuned_value("lr") else arm.metric.label
        fit_axis(axes.xaxis, np.hstack([c.values for c in curves]), "learning rate", force_log=True)
        max_loss = compute_outlier_limit([curve.losses.min() for curve in curves], factor=30)
        fit_axis(axes.yaxis, np.hstack([curve.losses for curve in curves]), y_label, max_loss)
    return figure


def plot_optimal_rates(transfers: list[Transfer], styles: LineStyles) -> Figure:
    panels = list(dict.fromkeys((transfer.title, transfer.key) for transfer in transfers))
    legend = {transfer.label: styles[transfer.label] for transfer in transfers}
    figure, all_axes = create_panels([title for title, _ in panels], 3, 1.7, legend)
    for axes, panel in zip(all_axes, panels, strict=True):
        lines = [transfer for transfer in transfers if (transfer.title, transfer.key) == panel]
        all_values = []
        for transfer in lines:
            estimates = np.array([x.estimate_lr(x.arm.alpha) for x in transfer.optima.values()])
            style, sizes = legend[transfer.label], list(transfer.optima)
            axes.plot(sizes, estimates[:, 0], markersize=3, linewidth=1, **style)
            axes.vlines(sizes, estimates[:, 1], estimates[:, 2], style["color"], linewidth=0.8)
            all_values += [value for value in estimates.ravel() if value > 0]
        _set_setting_axis(axes, panel[1], sorted({size for x in lines for size in x.optima}), True)
        fit_axis(axes.yaxis, np.array(all_values), "optimal learning rate", force_log=True)
    return figure


def _set_setting_axis(axes: Axes, key: str, values: Sequence[Any], is_numeric: bool) -> list[float]:
    """Return each value's position. Numbers that span a wide ratio get a log scale."""
    positions = list(values) if is_numeric else list(range(len(values)))
    if is_numeric and positions[0] > 0 and positions[-1] >= MIN_LOG_AXIS_RATIO * positions[0]:
        ratios, gaps = np.diff(np.log(positions)), np.diff(positions)
        if ratios.min() / ratios.sum() >= gaps.min() / gaps.sum():  # It spreads them better.
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(ticker.NullLocator())
            key += " (log scale)"
    stride = math.ceil(len(values) / MAX_TICKS)
    axes.set_xticks(positions[::stride], [format_compact_value(x) for x in values[::stride]])
    axes.set_xlabel(key)
    return positions


def _draw_trend(axes: Axes, trend: Trend, positions: list[float], legend: LineStyles) -> None:
    arms = [point.arm for points in trend.lines.values() for point in points]
    metric, medians = arms[0].metric, [arm.median.value for arm in arms]
    max_value = np.inf
    if not metric.greater_is_better and min(medians) > 0:
        max_value = compute_outlier_limit(medians, factor=10)
    all_estimates = np.array([arm.median for arm in arms]).ravel()
    bottom, top = fit_axis(axes.yaxis, all_estimates, f"median {metric.label}", max_value)

    for label, points in trend.lines.items():
        estimates = np.full((len(positions), 3), np.nan)  # The median, and its interval.
        for point in points:
            if point.values.get(trend.key) is None:  # The arm does not depend on this setting.
                estimates[:] = point.arm.median
            else:
                estimates[trend.values.index(point.values[trend.key])] = point.arm.median
        is_present = ~np.isnan(estimates[:, 0])
        x, (median, low, high) = np.array(positions)[is_present], estimates[is_present].T
        is_outside = (median > top) | (median < bottom)
        style = legend[label]
        axes.plot(x, np.where(is_outside, np.nan, median), markersize=3, linewidth=1, **style)
        low, high = np.clip([low[~is_outside], high[~is_outside]], bottom, top)
        axes.vlines(x[~is_outside], low, high, style["color"], linewidth=2.5, alpha=0.3)
        if is_outside.any():
            edge_values = median[is_outside].clip(bottom, top)
            axes.plot(x[is_outside], edge_values, "x", color=style["color"], clip_on=False)
