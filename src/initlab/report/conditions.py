"""Say in two short sentences what was trained, and how often."""

from collections.abc import Iterable

from initlab.analysis.comparison import ComparisonTable
from initlab.core.settings import USER_DEFINED, format_compact_value
from initlab.core.text import format_count, join_words
from initlab.report.formatting import format_range
from initlab.storage.cell_results import CellResults

OPTIMIZER_LABELS = {"sgd": "SGD", "momentum": "SGD with momentum", "adam": "Adam", "adamw": "AdamW"}
LAYER_NOUNS = {
    "paper": "hidden layer",
    "standard": "hidden layer",
    "cnn": "convolution",
    "residual": "residual block",
}


def describe_conditions(table: ComparisonTable) -> str:
    cells, metric = [arm.cell for arm in table.arms], table.metric
    direction = f"{'higher' if metric.greater_is_better else 'lower'} {metric.label} is better"
    sizes = [len(cell) for cell in cells]
    if cells[0].training is None:
        noun = "paired run" if table.is_paired else "run"
        return f"{format_range(sizes)} {noun}{'s' * (max(sizes) > 1)} each; {direction}."

    parts = [_join_distinct(map(_describe_layers, cells))]
    parts.append(_join_distinct(map(_describe_trainer, cells)))
    parts.append(_join_distinct(map(describe_duration, cells)))
    if fixed_rates := list_fixed_rates(cells):
        parts.append(f"learning rate {_join_distinct(f'{lr:g}' for lr in fixed_rates)}")
    noun = "trial" if table.is_paired else "network"
    count = f"{format_range(sizes)} {noun}{'s' * (max(sizes) > 1)}"
    has_fixed_split = (
        "dataset.batch_size" not in cells[0].settings or "dataset.time_column" in cells[0].settings
    )
    resampled = ["seed" if has_fixed_split else "split"]
    resampled += [{"lr": "learning rate"}.get(key, key) for key in cells[0].search_curves]
    if table.is_paired:
        count += f", each with its own {join_words(resampled)}"
    text = f"{', '.join(filter(None, parts))}. {count}"
    return f"{text}; {direction}." if "backend" in cells[0].settings else f"{text}."


def list_fixed_rates(cells: list[CellResults]) -> list[float]:
    rates = [cell.settings["optimizer.lr"] for cell in cells]
    return [lr for lr in rates if lr not in ("auto", USER_DEFINED)]


def _join_distinct(texts: Iterable[str]) -> str:
    return join_words(dict.fromkeys(texts), "or")


def _describe_layers(cell: CellResults) -> str:
    noun = LAYER_NOUNS.get(cell.settings["model"])
    if not noun or "model.code" in cell.settings:
        return ""
    widths = cell.settings["model.hidden"]
    if not widths:
        return "no hidden layer"
    width = widths[0] if len(set(widths)) == 1 else format_compact_value(widths)
    return f"{format_count(len(widths), noun)} of {width}"


def _describe_trainer(cell: CellResults) -> str:
    if backend := cell.settings.get("backend"):
        return "your LightningModule" if backend == "lightning" else "your training function"
    return OPTIMIZER_LABELS.get(cell.settings["optimizer"]) or str(cell.settings["optimizer"])


def describe_duration(cell: CellResults) -> str:
    assert cell.training
    if "backend" not in cell.settings:
        return format_count(cell.training.train_curve.steps[-1], "step")
    for key, unit in (("trainer.max_steps", "step"), ("trainer.max_epochs", "epoch")):
        if isinstance(cell.settings.get(key), int):
            return format_count(cell.settings[key], unit)
    return ""
