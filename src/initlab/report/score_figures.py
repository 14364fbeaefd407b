"""Figures of the final scores."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from initlab.analysis.arms import Arm
from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.statistics import FINITE_INFINITY
from initlab.report.layout import (
    CHARACTER_WIDTH,
    LineStyles,
    arrange_tables,
    compute_outlier_limit,
    create_panels,
    fit_axis,
    select_legend,
)

MAX_DOTS = 200


def plot_boxplots(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    tables, column_count = arrange_tables(tables)
    labels = list(select_legend(tables, styles))
    wrapped_labels = [textwrap.fill(label, 22) for label in labels]
    max_line_length = max(len(line) for label in wrapped_labels for line in label.splitlines())
    max_line_count = max(label.count("\n") + 1 for label in wrapped_labels)
    figure, all_axes = create_panels(
        [table.title for table in tables],
        column_count,
        axes_height=min(len(labels) * (0.11 + 0.13 * max_line_count), 100),
        legend={},
        label_width=0.05 + CHARACTER_WIDTH * max_line_length,
    )
    for panel_index, (axes, table) in enumerate(zip(all_axes, tables, strict=True)):
        scores = np.concatenate([arm.errors * arm.sign for arm in table.arms])
        medians = [float(np.median(arm.errors)) for arm in table.arms]
        max_value = compute_outlier_limit(medians, factor=10) if min(medians) > 0 else np.inf
        limits = fit_axis(axes.xaxis, scores, table.metric.label, max_value)
        for arm in table.arms:
            _draw_box(axes, arm, labels.index(arm.label), styles[arm.label]["color"], *limits)
        if panel_index % column_count == 0:
            axes.set_yticks(range(len(labels)), wrapped_labels)
        else:
            axes.set_yticks([])
        axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure


def _draw_box(axes: Axes, arm: Arm, y: int, color: str, left: float, right: float) -> None:
    """The quartiles include networks that diverged or lie outside the limits `left` and `right`."""
    scores = np.sort(arm.sign * np.minimum(arm.errors, FINITE_INFINITY))
    q1, median, q3 = np.quantile(scores, [0.25, 0.5, 0.75])
    inliers = scores[(scores >= q1 - 1.5 * (q3 - q1)) & (scores <= q3 + 1.5 * (q3 - q1))]
    is_log = axes.get_xscale() == "log"
    # Clip to just outside the axes, because Matplotlib overflows on huge coordinates.
    min_x, max_x = (left / 2 if is_log else 2 * left - right), 2 * right - left
    start, q1, median, q3, end = np.clip([inliers[0], q1, median, q3, inliers[-1]], min_x, max_x)
    top, bottom, gap = y - 0.32, y + 0.32, np.nan
    axes.plot(
        [start, q1, gap, q3, end, gap, q1, q3, q3, q1, q1],
        [y, y, gap, y, y, gap, top, top, bottom, bottom, top],
        color=color,
        linewidth=0.8,
    )
    axes.plot([median, median], [top, bottom], color=color, linewidth=2.2, solid_capstyle="butt")

    dots = scores[np.linspace(0, len(scores) - 1, min(len(scores), MAX_DOTS)).astype(int)]
    dots = dots[(dots >= left) & (dots <= right)]
    jitter = np.random.default_rng(0).uniform(-0.22, 0.22, len(dots))
    axes.plot(dots, y + jitter, ".", color=color, markersize=3.5, alpha=0.45, mew=0)

    hidden_count = int(((scores < left) | (scores > right)).sum())
    counts = {
        "off scale": hidden_count - arm.diverged_count,
        arm.metric.failure_label: arm.diverged_count,
    }
    if note := "\n".join(f"{count} {reason}" for reason, count in counts.items() if count):
        center = np.sqrt(left * right) if is_log else (left + right) / 2
        x, alignment = (0.02, "left") if median > center else (1, "right")
        background = {"facecolor": "white", "alpha": 0.75, "pad": 0.5, "linewidth": 0}
        transform = axes.get_yaxis_transform()
        axes.text(
            x,
            y,
            note,
            transform=transform,
            ha=alignment,
            va="center",
            fontsize=6.5,
            bbox=background,
        )
