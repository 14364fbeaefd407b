"""The colours, panel layout and axes that all figures share."""

import math
import textwrap
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from initlab.analysis.arms import get_sort_key
from initlab.analysis.comparison import ComparisonTable

LineStyles = dict[str, dict[str, Any]]  # Label -> keyword arguments of `Axes.plot`

# All lengths are in inches. A figure is as wide as a two-column page, or as one of its columns.
PAGE_WIDTH = 7.0
COLUMN_WIDTH = 3.4
CHARACTER_WIDTH = 0.066
BOTTOM_MARGIN = 0.42
# The paper's five initialisers have Okabe and Ito's colour-blind-safe colours.
INITIALIZER_COLORS = {
    "he": "#0072B2",
    "nox": "#E69F00",
    "xavier": "#009E73",
    "plutonian": "#CC79A7",
    "self_root": "#000000",
    "default": "#8F8F8F",
    "lsuv": "#D7191C",
    "orthogonal": "#6A1FB0",
    "fixup": "#7A4A12",
    "lecun": "#9BC400",
    "glorot_normal": "#22CFE0",
    "kumar": "#800F3F",
    "he_uniform": "#FF1FC8",
    "trunc_normal": "#1F5A14",
}
OTHER_COLORS = (
    "#FF6A13",
    "#3B3BFF",
    "#14C814",
    "#B79CFF",
    "#14204F",
    "#FF9E8C",
    "#004F4F",
    "#C2B280",
)
PALETTE = [*INITIALIZER_COLORS.values(), *OTHER_COLORS]
MARKERS = "osD^vPX*<>h"
DASH_PATTERNS = ("-", "--", "-.", ":")
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in the user's text is a dollar sign.
    "text.usetex": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.labelpad": 2,
    "axes.titlesize": 8,
    "axes.titley": 1.0,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
    "pdf.fonttype": 42,
    "font.enable_last_resort": False,  # Embedding this font takes a sixth of the rendering time.
    "legend.frameon": False,
}


def assign_line_styles(tables: list[ComparisonTable]) -> LineStyles:
    """The colour depends on an arm's family. Its qualifiers change the dashes and the marker."""
    arms = [arm for table in tables for arm in table.arms]
    arms.sort(key=lambda arm: get_sort_key(arm.name))
    palette_indices = _assign_palette_indices({arm.family for arm in arms})

    styles: LineStyles = {}
    labels_by_family: dict[str, list[str]] = defaultdict(list)
    for arm in arms:
        labels = labels_by_family[arm.family]
        if arm.label not in labels:
            labels.append(arm.label)
        index = palette_indices[arm.family]
        style = {"color": PALETTE[index], "marker": MARKERS[index % len(MARKERS)], "linestyle": "-"}
        styles.setdefault(arm.family_label, style)
        variant_index = labels.index(arm.label)
        styles[arm.label] = style | {
            "linestyle": DASH_PATTERNS[variant_index % len(DASH_PATTERNS)],
            "marker": MARKERS[(index + variant_index) % len(MARKERS)],
        }
    return styles


def create_panels(
    titles: Sequence[str],
    column_count: int,
    axes_height: float,
    legend: LineStyles,
    label_width: float = 0.0,
    bottom_margin: float = BOTTOM_MARGIN,
) -> tuple[Figure, list[Axes]]:
    """Return a grid of axes below a legend. `label_width` is reserved left of the first column.

    The margins are computed here, because Matplotlib's layout engines take longer than rendering.
    """
    column_count = min(column_count, len(titles))
    figure_width = COLUMN_WIDTH if column_count == 1 and label_width < 1.6 else PAGE_WIDTH
    left_margin = 0.15 if label_width else 0.56
    right_margin = 0.12
    panel_width = (figure_width - label_width) / column_count
    title_length = int((panel_width - left_margin) / CHARACTER_WIDTH)
    wrapped_titles = [textwrap.fill(title, title_length) for title in titles]
    title_height = 0.12 + 0.135 * max(title.count("\n") + 1 for title in wrapped_titles)
    panel_height = title_height + axes_height + bottom_margin

    legend_entry_width = 0.45 + 0.9 * CHARACTER_WIDTH * max(map(len, legend), default=0)
    legend_columns = max(1, int(figure_width / legend_entry_width))
    legend_height = 0.18 * math.ceil(len(legend) / legend_columns) + (0.1 if legend else 0)
    figure_height = legend_height + panel_height * math.ceil(len(titles) / column_count)
    figure = Figure((figure_width, figure_height))
    if legend:
        handles = [Line2D([], [], markersize=3.5, **style) for style in legend.values()]
        figure.legend(
            handles, list(legend), loc="upper center", ncols=legend_columns, columnspacing=1
        )

    all_axes = []
    axes_width = panel_width - left_margin - right_margin
    for panel_index, title in enumerate(wrapped_titles):
        row, column = divmod(panel_index, column_count)
        x = label_width + panel_width * column + left_margin
        y = figure_height - legend_height - panel_height * (row + 1) + bottom_margin
        axes = figure.add_axes(
            (
                x / figure_width,
                y / figure_height,
                axes_width / figure_width,
                axes_height / figure_height,
            )
        )
        axes.set_title(title, loc="left")
        all_axes.append(axes)
    return figure, all_axes


def fit_axis(
    axis: Axis, values: np.ndarray, label: str, max_value: float = math.inf, force_log: bool = False
) -> tuple[float, float]:
    """Set and return limits for `values` up to `max_value`. A wide range gets a log scale."""
    visible_values = values[np.isfinite(values) & (np.abs(values) <= min(max_value, 1e100))]
    low, high = 0.0, 1.0
    if visible_values.size:
        low, high = float(visible_values.min()), float(visible_values.max())
    axis_name = axis.axis_name  # type: ignore[attr-defined]
    if low > 0 and (force_log or high > 5 * low):
        padding_ratio = max(high / low, 2) ** 0.05
        low, high = low / padding_ratio, high * padding_ratio
        label = f"{label} (log scale)"
        axis.axes.set(**{f"{axis_name}scale": "log"})
        subdivisions = (1, 2, 5) if high < 60 * low else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subdivisions, numticks=5))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        padding = 0.05 * (high - low) or 0.05 * abs(high) or 0.05
        low, high = low - padding, high + padding
        axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:.5g}"))
    axis.set_label_text(label)
    axis.axes.set(**{f"{axis_name}lim": (low, high)})
    return low, high


def set_integer_ticks(axis: Axis, label: str) -> None:
    axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axis.set_label_text(label)


def compute_outlier_limit(values: Sequence[float], factor: float) -> float:
    """Return `factor` times the lower median of the positive, finite `values`."""
    finite_values = sorted(value for value in values if 0 < value < math.inf)
    if not finite_values:
        return math.inf
    return factor * finite_values[(len(finite_values) - 1) // 2]


def arrange_tables(tables: list[ComparisonTable]) -> tuple[list[ComparisonTable], int]:
    """Return the tables in panel order, and the column count.

    If the tables form a full grid of up to three columns, each activation gets one row.
    """
    row_names = {table: ", ".join(table.context.axes.values()) for table in tables}
    rows = sorted(set(row_names.values()), key=get_sort_key)
    column_count = len({repr([table.context.dataset, table.context.variant]) for table in tables})
    if 1 < column_count <= 3 and column_count * len(rows) == len(tables):
        return sorted(tables, key=lambda table: rows.index(row_names[table])), column_count
    return tables, 3


def select_legend(tables: list[ComparisonTable], styles: LineStyles) -> LineStyles:
    return {arm.label: styles[arm.label] for table in tables for arm in table.arms}


def _assign_palette_indices(families: set[str]) -> dict[str, int]:
    """Other names start from a hash of the name, so that their colours rarely change."""
    indices = {
        name: PALETTE.index(INITIALIZER_COLORS[name]) for name in families & {*INITIALIZER_COLORS}
    }
    for family in sorted(families - indices.keys()):
        preferred_index = len(INITIALIZER_COLORS) + zlib.crc32(family.encode()) % len(OTHER_COLORS)
        candidates = [*range(preferred_index, len(PALETTE)), *reversed(range(preferred_index))]
        unused_indices = [index for index in candidates if index not in indices.values()]
        indices[family] = unused_indices[0] if unused_indices else preferred_index
    return indices
