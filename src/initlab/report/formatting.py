"""The formats of numbers and tables that all parts of the report share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # (row index, column index)


def format_probability(probability: float) -> str:
    """Return a percentage that is 0% or 100% only if `probability` is."""
    if 1e-9 < probability < 1 - 1e-9:
        probability = min(max(probability, 0.01), 0.99)
    return f"{probability:.0%}"


def format_percentage(fraction: float) -> str:
    if math.isinf(fraction):
        return "unbounded"
    if abs(fraction) > 10:
        return "over 1,000%" if fraction > 0 else "below -1,000%"
    return f"{fraction:.1%}" if abs(fraction) < 0.1 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def format_range(values: Iterable[float]) -> str:
    values = list(values)
    low, high = min(values), max(values)
    return f"{low:,g}" if low == high else f"{low:,g} to {high:,g}"
