"""The critical-difference diagram of a ranking across datasets."""

import re

from matplotlib.figure import Figure

from initlab.analysis.across_datasets import DatasetRanking
from initlab.report.layout import CHARACTER_WIDTH, LineStyles, create_panels

MAX_ARMS = 30
MAX_LABEL_LENGTH = 30


def plot_critical_differences(rankings: list[DatasetRanking], styles: LineStyles) -> Figure:
    """A bar joins the arms that do not differ significantly."""
    (ranking,) = rankings
    labels = [label[:MAX_LABEL_LENGTH] for label in ranking.labels[:MAX_ARMS]]
    ranks_by_letter: dict[str, list[float]] = {}
    for letters, rank in zip(ranking.letters[:MAX_ARMS], ranking.mean_ranks, strict=False):
        for letter in re.findall(r"[a-z]\d*", letters):
            ranks_by_letter.setdefault(letter, []).append(rank)
    groups = [ranks for ranks in ranks_by_letter.values() if len(ranks) > 1]

    height = 0.2 * (len(labels) + 1) + 0.1 * len(groups)
    label_width = 0.15 + CHARACTER_WIDTH * max(map(len, labels))
    figure, (axes,) = create_panels([ranking.title], 1, height, {}, label_width)
    bottom = len(labels) + len(groups) / 2
    for row, rank in enumerate(ranking.mean_ranks[:MAX_ARMS]):
        color = styles[ranking.labels[row]]["color"]
        axes.plot([0, rank, rank], [row, row, bottom], color=color, linewidth=1)
        axes.plot(rank, row, "o", color=color, markersize=4)
    for index, ranks in enumerate(groups):
        limits = [min(ranks) - 0.03, max(ranks) + 0.03]
        axes.plot(limits, [len(labels) - 0.2 + index / 2] * 2, color="black", linewidth=3)
    axes.set(xlim=(0.8, len(ranking.labels) + 0.2), ylim=(bottom, -0.6), xlabel="mean rank")
    axes.set_yticks(range(len(labels)), labels)
    return figure
