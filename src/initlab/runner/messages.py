"""The lines that a sweep prints at its start and for each finished cell."""

import math
import textwrap
from collections.abc import Iterator, Sequence

from initlab.core.metrics import ACCURACY, DEFAULT_METRIC, RMSE, TEST_LOSS, VALIDATION_LOSS
from initlab.core.settings import get_dataset_name
from initlab.core.specs import CellSpec
from initlab.data.description import describe_dataset
from initlab.data.encoding import encode_split
from initlab.storage.cell_results import CellResults

LINE_WIDTH = 100


def describe_cell_data(cell: CellSpec) -> list[str]:
    """Return how the user's data was interpreted. A built-in dataset needs no description."""
    if not cell.dataset.settings:
        return []
    data = encode_split(cell.dataset, cell.splits[0], cell.traits.uses_raw_inputs)
    return describe_dataset(cell.dataset, cell.splits, data)


def format_introduction(cells: Sequence[CellSpec]) -> Iterator[str]:
    for cell in {cell.dataset: cell for cell in cells}.values():
        if lines := describe_cell_data(cell):
            yield f"{get_dataset_name(cell.settings)}: {lines[0]}"
            for line in lines[1:]:
                yield textwrap.fill(line, LINE_WIDTH, initial_indent="  ", subsequent_indent="    ")
    for note in dict.fromkeys(note for cell in cells for note in cell.notes):
        names = dict.fromkeys(cell.config.init.name for cell in cells if note in cell.notes)
        yield textwrap.fill(f"{', '.join(names)}: {note}", LINE_WIDTH, subsequent_indent="    ")
    if any(cell.settings["init"] in ("xavier", "nox") for cell in cells):
        yield "Names: xavier is uniform ±1/√n, as in nn.Linear; nox is torch's xavier_uniform_."
    if not all(cell.config.is_paired for cell in cells):
        yield f"{DEFAULT_METRIC.label} is the {DEFAULT_METRIC.definition}."
    if cells[0].config.networks == 1 and len({cell.config.seed for cell in cells}) > 1:
        yield "Each seed is analysed separately. For a sample of networks, set networks=N instead."


def format_cell_summary(results: CellResults, metric_name: str | None) -> str:
    metric = TEST_LOSS if results.is_paired else DEFAULT_METRIC
    name, label = metric.name, metric.label
    if "backend" in results.settings:
        names = [x for x in (metric_name, name) if x and x in results.scores]
        name = label = next(iter(names), VALIDATION_LOSS.name)
    elif RMSE.name in results.scores and results.is_paired:
        name, label = RMSE.name, RMSE.label
    median_error = results.compute_median(name)
    parts = [f"median {label} {median_error:<#9.4g}"]
    accuracy = results.compute_median(ACCURACY.name)
    if not math.isnan(accuracy):
        parts.append(f"accuracy {accuracy:6.1%} ")
    for key in ("lr", "gain"):
        if value := results.get_tuned_value(key):
            parts.append(f"{key} {value:<7g}")
    parts.append(f"diverged {results.diverged.sum()}/{len(results)}")
    if math.isinf(median_error) and not results.get_tuned_value("lr"):
        parts.append(" (try optimizer.lr=auto)")
    return " ".join(parts)
