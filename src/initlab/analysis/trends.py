"""How the scores and the winner change with one or two settings that a study varies."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from initlab.analysis.arms import Arm, get_sort_key
from initlab.analysis.grid_points import GridPoint, Lines, group_lines, is_number, list_swept_keys
from initlab.core.settings import format_compact_value


@dataclass(frozen=True)
class Trend:
    """The arms that differ only in `key`. A line without that key has one point."""

    title: str
    key: str
    values: list[Any]  # In ascending order.
    lines: Lines

    @property
    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    def list_unbeaten_labels(self) -> dict[str, list[str]]:
        """Return the lines that no other beats, by each formatted value that several have."""
        labels_by_value = {}
        for value in self.values:
            labels_by_table = defaultdict(dict[Arm, str])  # type: ignore[var-annotated]
            for label, points in self.lines.items():
                for point in (p for p in points if p.values.get(self.key) == value):
                    labels_by_table[point.table][point.arm] = label
            for table, labels in labels_by_table.items():
                if len(labels) > 1:
                    arms = [
                        a for a in table.list_unbeaten_arms([*labels]) if not a.has_all_diverged
                    ]
                    labels_by_value[format_compact_value(value)] = [labels[arm] for arm in arms]
        return labels_by_value


@dataclass(frozen=True)
class Heatmap:
    """The scores of one initialiser over two numeric settings."""

    title: str
    keys: tuple[str, str]
    arms: dict[tuple[float, float], Arm]


def find_trends(points: list[GridPoint]) -> dict[str, list[Trend]]:
    """Return the trends of each setting that has several values."""
    trends_by_key = defaultdict(list)
    for key in list_swept_keys(points):
        for title, lines in group_lines(points, [key]).items():
            all_values = [p.values.get(key) for line in lines.values() for p in line]
            values = {repr(value): value for value in all_values if value is not None}
            if len(values) > 1:
                trend = Trend(title, key, sorted(values.values(), key=get_sort_key), lines)
                trends_by_key[key].append(trend)
    return dict(trends_by_key)


def find_heatmaps(points: list[GridPoint]) -> list[Heatmap]:
    """Use the first two numeric settings that vary. Any others get separate heatmaps."""
    keys = [
        key
        for key in list_swept_keys(points)
        if all(is_number(point.values[key]) for point in points if key in point.values)
    ][:2]
    heatmaps = []
    for title, lines in group_lines(points, keys).items() if len(keys) == 2 else []:
        for label, line in lines.items():
            arms = {(p.values.get(keys[0]), p.values.get(keys[1])): p.arm for p in line}
            if all(len({values[axis] for values in arms} - {None}) > 1 for axis in (0, 1)):
                heatmaps.append(Heatmap(f"{label}: {title}", (keys[0], keys[1]), arms))  # type: ignore[arg-type]
    return heatmaps
