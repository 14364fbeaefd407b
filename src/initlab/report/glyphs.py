"""Replace the text that a figure's font cannot draw by numbered markers, with a key."""

import textwrap
from collections.abc import Iterable
from functools import cache
from itertools import groupby

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from initlab.report.layout import CHARACTER_WIDTH

KEY_LINE_HEIGHT = 0.12  # In inches.


def assign_markers(texts: Iterable[str]) -> dict[str, str]:
    """Return a marker such as "[1]" for each run of characters that the font lacks."""
    runs = dict.fromkeys(
        run for text in texts for run, is_missing in _split_runs(text) if is_missing
    )
    return {run: f"[{number}]" for number, run in enumerate(runs, 1)}


def replace_missing_glyphs(figure: Figure, markers: dict[str, str]) -> None:
    """Below the figure, the key gives each marker's code points."""
    used_markers: dict[str, str] = {}

    def replace_runs(text: str) -> str:
        parts = []
        for run, is_missing in _split_runs(text):
            if is_missing:  # A wrapped line may hold only part of a known run.
                known_run = next((x for x in (run, *markers) if run in x and x in markers), None)
                marker = (
                    markers[known_run] if known_run else f"[{len(markers) + len(used_markers) + 1}]"
                )
                run = used_markers.setdefault(known_run or run, marker)
            parts.append(run)
        return "".join(parts)

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if labels != (new_labels := list(map(replace_runs, labels))):
            axis.set_ticklabels(new_labels)
    for text in figure.findobj(Text):
        text.set_text(replace_runs(text.get_text()))
    if used_markers:
        _add_key(figure, used_markers)


def _add_key(figure: Figure, markers: dict[str, str]) -> None:
    entries = [f"{m} {' '.join(f'U+{ord(c):04X}' for c in run)}" for run, m in markers.items()]
    width, height = figure.get_size_inches()
    lines = textwrap.wrap("; ".join(entries), int(width / CHARACTER_WIDTH))
    new_height = height + KEY_LINE_HEIGHT * (len(lines) + 0.5)
    scale = height / new_height
    figure.set_size_inches(width, new_height)
    for axes in figure.axes:
        x, y, axes_width, axes_height = axes.get_position().bounds
        axes.set_position((x, 1 - (1 - y) * scale, axes_width, axes_height * scale))
    figure.text(0.01, 0.03 / new_height, "\n".join(lines), fontsize=6.5, va="bottom")


def _split_runs(text: str) -> list[tuple[str, bool]]:
    code_points = _load_code_points()
    runs = groupby(
        text, lambda character: not character.isascii() and ord(character) not in code_points
    )
    return [("".join(characters), is_missing) for is_missing, characters in runs]


@cache
def _load_code_points() -> frozenset[int]:
    path = font_manager.findfont(font_manager.FontProperties())
    return frozenset(font_manager.get_font(path).get_charmap())
