"""The figure of a verdict: each trial's paired difference from the best arm, with its interval."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from initlab.analysis.arms import Arm
from initlab.analysis.comparison import ComparisonTable
from initlab.analysis.paired import list_trial_improvements
from initlab.report.layout import CHARACTER_WIDTH, LineStyles, create_panels, fit_axis

MAX_ARMS = 20
MAX_DOTS = 200
MAX_BAR_RATIO = 10  # A wider interval leaves the axes, and has no cap there.


def plot_paired_differences(tables: list[ComparisonTable], styles: LineStyles) -> Figure:
    """Each table has its own row of the figure, because their leaders differ."""
    arms_by_table = {t: [a for a in t.ranking if a is not t.leader][:MAX_ARMS] for t in tables}
    labels = {a: textwrap.fill(a.label, 14) for arms in arms_by_table.values() for a in arms}
    max_length = max(len(line) for label in labels.values() for line in label.splitlines())
    line_count = max(label.count("\n") + 1 for label in labels.values())
    height = max(map(len, arms_by_table.values())) * (0.2 + 0.12 * line_count) + 0.1
    label_width = 0.1 + CHARACTER_WIDTH * max_length
    titles = [table.title for table in tables]
    figure, all_axes = create_panels(titles, 1, height, {}, label_width, bottom_margin=0.56)
    for axes, (table, arms) in zip(all_axes, arms_by_table.items(), strict=True):
        _draw_differences(axes, table, arms, styles)
        axes.set_yticks(range(len(arms)), [labels[arm] for arm in arms])
        axes.set_ylim(len(arms) - 0.5, -0.5)
    return figure


def _draw_differences(
    axes: Axes, table: ComparisonTable, arms: list[Arm], styles: LineStyles
) -> None:
    ratios = {arm: 1 - list_trial_improvements(arm, table.leader)[:MAX_DOTS] for arm in arms}
    estimates = {}
    for arm in arms:
        pair = table.pair_by_arms.get((arm, table.leader))
        if pair and pair.improvement:
            estimates[arm] = 1 - np.array(pair.improvement)
    quantity = "error rate" if table.metric.is_fraction else table.metric.label
    leader_label = table.leader.label[:22] + "…" * (len(table.leader.label) > 22)
    intervals = [x.clip(x[0] / MAX_BAR_RATIO, x[0] * MAX_BAR_RATIO) for x in estimates.values()]
    values = np.hstack([1.0, *ratios.values(), *intervals])
    left, right = fit_axis(axes.xaxis, values, f"{quantity:.18} relative to\n{leader_label}")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--")
    for row, arm in enumerate(arms):
        jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(ratios[arm]))
        color = styles[arm.label]["color"]
        axes.plot(ratios[arm], row + jitter, ".", color=color, markersize=5, alpha=0.6, mew=0)
        if arm in estimates:
            center, high, low = estimates[arm].clip(left, right)
            axes.plot([low, high], [row, row], color="black", linewidth=1.4)
            axes.plot(estimates[arm][1:], [row, row], "|", color="black", markersize=6)
            axes.plot(center, row, "D", color="black", markersize=4)
