"""Figures of training: loss curves, hyperparameter searches and layer statistics."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from initlab.analysis.comparison import ComparisonTable
from initlab.core.metrics import DEFAULT_METRIC
from initlab.report.layout import (
    BOTTOM_MARGIN,
    CHARACTER_WIDTH,
    LineStyles,
    arrange_tables,
    compute_outlier_limit,
    create_panels,
    fit_axis,
    select_legend,
    set_integer_ticks,
)
from initlab.storage.cell_results import LossCurve, TrainingSummary

AXES_HEIGHT = 1.45
MAX_LAYER_TICKS = 12
MAX_LAYER_NAME_LENGTH = 22
STATISTIC_LABELS = {
    "spread": "activation std",
    "gradient": "gradient norm",
    "dead": "fraction dead or saturated",
}
STAGE_LEGEND: LineStyles = {
    "before training": {"color": "grey", "linestyle": ":", "marker": "o", "fillstyle": "none"},
    "after": {"color": "grey", "linestyle": "-", "marker": "o"},
}


def plot_train_curves(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    figure, panels = _create_table_panels(tables, styles)
    for axes, table in panels:
        summaries = _get_summaries(table).items()
        curves = {label: s.train_curve for label, s in summaries if s.train_curve.steps}
        _draw_curves(axes, curves, styles, "training loss")
    return figure


def plot_validation_curves(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    figure, panels = _create_table_panels(tables, styles)
    for axes, table in panels:
        summaries = _get_summaries(table).items()
        curves = {label: s.validation_curve for label, s in summaries if s.validation_curve}
        _draw_curves(axes, curves, styles, "validation loss")
    return figure


def plot_lr_searches(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    return _plot_searches(tables, styles, "lr", "learning rate")


def plot_gain_searches(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    return _plot_searches(tables, styles, "gain", "gain")


def plot_layer_statistics(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    """Each table is one row, with one panel for each statistic."""
    names_by_table = {table: _get_layer_names(table) for table in tables}
    max_length = max((len(name) for names in names_by_table.values() for name in names), default=0)
    figure, all_axes = create_panels(
        [title for table in tables for title in (table.title, "", "")],
        len(STATISTIC_LABELS),
        AXES_HEIGHT,
        select_legend(tables, styles) | STAGE_LEGEND,
        bottom_margin=BOTTOM_MARGIN + 0.9 * CHARACTER_WIDTH * max_length,
    )
    remaining_axes = iter(all_axes)
    for table, names in names_by_table.items():
        for statistic in STATISTIC_LABELS:
            axes = next(remaining_axes)
            _draw_layer_statistic(axes, table, statistic, styles)
            if names:
                stride = math.ceil(len(names) / MAX_LAYER_TICKS)
                positions = range(1, len(names) + 1, stride)
                axes.set_xticks(positions, names[::stride], rotation=90, fontsize=7)
    return figure


def _get_summaries(table: ComparisonTable) -> dict[str, TrainingSummary]:
    return {arm.label: arm.cell.training for arm in table.arms if arm.cell.training}


def _create_table_panels(
    tables: list[ComparisonTable], styles: LineStyles
) -> tuple[Figure, list[tuple[Axes, ComparisonTable]]]:
    tables, column_count = arrange_tables(tables)
    titles = [table.title for table in tables]
    figure, all_axes = create_panels(
        titles, column_count, AXES_HEIGHT, select_legend(tables, styles)
    )
    return figure, list(zip(all_axes, tables, strict=True))


def _draw_curves(
    axes: Axes, curves: dict[str, LossCurve], styles: LineStyles, y_label: str
) -> None:
    for label, curve in curves.items():
        q1, median, q3 = curve.quartiles
        marker_stride = max(1, len(curve.steps) // 5)
        style = styles[label]
        axes.plot(
            curve.steps, median, markevery=marker_stride, markersize=2.5, linewidth=1, **style
        )
        if (q1 != q3).any():
            axes.fill_between(curve.steps, q1, q3, color=style["color"], alpha=0.15, linewidth=0)
    medians = [curve.quartiles[1] for curve in curves.values()]
    max_value = compute_outlier_limit([median[0] for median in medians], factor=10)
    fit_axis(axes.yaxis, np.hstack(medians), y_label, max_value)
    set_integer_ticks(axes.xaxis, "step")


def _plot_searches(
    tables: list[ComparisonTable], styles: LineStyles, key: str, x_label: str
) -> Figure:
    figure, panels = _create_table_panels(tables, styles)
    for axes, table in panels:
        curves = {
            arm: arm.cell.search_curves[key] for arm in table.arms if key in arm.cell.search_curves
        }
        for arm, curve in curves.items():
            style = styles[arm.label]
            axes.plot(curve.values, curve.losses, markersize=2.5, linewidth=1, **style)
            selected_value = arm.cell.get_tuned_value(key) or curve.best_value
            loss = np.interp(selected_value, curve.values, curve.losses)
            axes.plot(
                selected_value, loss, "o", color=style["color"], markersize=7, fillstyle="none"
            )
        fit_axis(
            axes.xaxis, np.hstack([c.values for c in curves.values()]), x_label, force_log=True
        )
        y_label = "validation loss" if table.is_paired else f"validation {DEFAULT_METRIC.label}"
        fit_axis(axes.yaxis, np.hstack([curve.losses for curve in curves.values()]), y_label)
    return figure


def _draw_layer_statistic(
    axes: Axes, table: ComparisonTable, statistic: str, styles: LineStyles
) -> None:
    all_values = []
    for label, summary in _get_summaries(table).items():
        values_before, values_after = summary.layer_statistics[statistic]
        layer_numbers = np.arange(1, len(values_before) + 1)
        before_style: dict[str, Any] = {"linestyle": ":", "fillstyle": "none", "alpha": 0.7}
        axes.plot(
            layer_numbers,
            values_before,
            markersize=3,
            linewidth=0.8,
            **styles[label] | before_style,
        )
        axes.plot(layer_numbers, values_after, markersize=3, linewidth=1, **styles[label])
        all_values += [*values_before, *values_after]
    values, y_label = np.array(all_values), STATISTIC_LABELS[statistic]
    if statistic == "dead":
        fit_axis(axes.yaxis, np.array([0.0, 1.0]), y_label)
    else:
        fit_axis(axes.yaxis, values[values > 0], y_label, compute_outlier_limit(all_values, 1e4))
    set_integer_ticks(axes.xaxis, "layer")


def _get_layer_names(table: ComparisonTable) -> list[str]:
    """Return the layer names if the arms have named layers and agree on them, or else []."""
    all_names = {
        tuple(
            layer.name[-MAX_LAYER_NAME_LENGTH:]
            for layer in summary.layers
            if layer.name is not None
        )
        for summary in _get_summaries(table).values()
    }
    return list(all_names.pop()) if len(all_names) == 1 else []
