"""Each arm's coordinates on the axes of a sweep, and the lines that those points form."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from initlab.analysis.arms import Arm
from initlab.analysis.comparison import ComparisonTable
from initlab.core.labels import get_arm_names, get_qualifier_keys
from initlab.core.settings import HASH_KEYS, Settings, get_setting


@dataclass(frozen=True, eq=False)
class GridPoint:
    table: ComparisonTable
    arm: Arm
    table_values: Settings  # The settings that differ between tables.
    arm_values: Settings  # The initialiser's gain and swept arguments.

    @property
    def values(self) -> Settings:
        return self.table_values | self.arm_values


Lines = dict[str, list[GridPoint]]  # By the arm's label, without the keys that vary along a line.


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def list_grid_points(tables: Sequence[ComparisonTable]) -> list[GridPoint]:
    """If all hidden layers of each model are equally wide, depth and width are separate axes."""
    widths = [table.context.variant.get("model.hidden") for table in tables]
    has_uniform_widths = all(isinstance(x, list) and len(set(x)) == 1 for x in widths)
    values_by_arm = list_arm_values(tables)

    points, table_keys = [], _list_keys(tables)
    for table in tables:
        values = {key: get_setting(table.arms[0].cell.settings, key) for key in table_keys}
        if has_uniform_widths:
            hidden = values.pop("model.hidden")
            values |= {"depth": len(hidden), "width": hidden[0]}
        for arm in table.arms:
            arm_values = {key: x for key, x in values_by_arm[arm].items() if x is not None}
            if table.context.comparison_key == "init":
                arm_values["init.gain"] = arm.cell.settings.get("init.gain", 1)
            points.append(GridPoint(table, arm, values, arm_values))
    return points


def list_arm_values(tables: Sequence[ComparisonTable]) -> dict[Arm, Settings]:
    """Return each arm's value, or None, of the initialisers' settings that distinguish arms."""
    arms = [arm for table in tables for arm in table.arms]
    keys = []
    if tables[0].context.comparison_key == "init":
        keys = [
            k for k in get_qualifier_keys([x.cell.settings for x in arms]) if k not in HASH_KEYS
        ]
    # A function's argument `scale` has the same key as the text of a formula.
    names = {name for arm in arms for name in arm.cell.stored_settings.get("init.arguments", {})}
    return {
        arm: {
            key: None
            if arm.cell.formula and key.removeprefix("init.") in names
            else arm.cell.settings.get(key)
            for key in keys
        }
        for arm in arms
    }


def list_swept_keys(points: Sequence[GridPoint]) -> list[str]:
    values_by_key = defaultdict(set)
    for values in [*(p.table_values for p in points), *(p.arm_values for p in points)]:
        for key, value in values.items():
            values_by_key[key].add(repr(value))
    return [key for key, values in values_by_key.items() if len(values) > 1]


def group_lines(points: Sequence[GridPoint], keys: Sequence[str]) -> dict[str, Lines]:
    """Return, by title, the points that differ only in `keys` and in their arm."""
    labels = [point.arm.label for point in points]
    if any(key.startswith("init.") for key in keys):
        removed_keys = {*keys, "init.code"}
        all_settings = [
            {
                key: value
                for key, value in point.arm.cell.settings.items()
                if key not in removed_keys
            }
            for point in points
        ]
        labels = [
            point.arm.family_label + name.removeprefix(point.arm.family)
            for point, name in zip(points, get_arm_names(all_settings), strict=True)
        ]
    groups: dict[str, Lines] = defaultdict(lambda: defaultdict(list))
    for point, label in zip(points, labels, strict=True):
        values = {k: v for k, v in point.table_values.items() if k not in keys and v is not None}
        groups[point.table.format_title(values)][label].append(point)
    return groups


def _list_keys(tables: Sequence[ComparisonTable]) -> list[str]:
    return list(dict.fromkeys(key for table in tables for key in table.context.variant))
