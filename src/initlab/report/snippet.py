"""Generate the Python code that reproduces an arm: its scaling, initialiser and optimiser."""

import json
from typing import Any

from initlab import initializers
from initlab.config.identity import IMPLICIT_OPTIMIZER_CLASSES
from initlab.core.settings import USER_DEFINED, Settings
from initlab.initializers import Formula
from initlab.storage.cell_results import CellResults

FORMULA_NAMES = {
    formula: name.removesuffix("_")
    for name, formula in vars(initializers).items()
    if isinstance(formula, Formula)
}
PATTERN_KEYS = ("include", "exclude")
SCALING_CODE = {
    "census": "x = x / x.amax(0).clamp(min=1)",
    "fashion_mnist": "x = x / 255",
    "mnist": "x = x / 255",
}


def format_snippet(cell: CellResults) -> str:
    if cell.training is None:
        return ""
    settings = cell.stored_settings
    lines = [*_format_scaling(cell), *_format_initialization(cell)]
    lr = cell.get_tuned_value("lr") or settings["optimizer.lr"]
    if "backend" in settings:
        return "\n".join(lines if lr == USER_DEFINED else [*lines, f"lr = {lr:g}"])
    lines.append(_format_optimizer(settings, lr))
    if settings.get("optimizer.schedule") == "cosine":
        scheduler = "torch.optim.lr_scheduler.CosineAnnealingLR"
        step_count = cell.training.train_curve.steps[-1]
        lines.append(f"scheduler = {scheduler}(optimizer, {step_count})  # step it every batch")
    return "\n".join(lines)


def has_standardized_data(settings: Settings) -> bool:
    is_standardized_array = (
        settings["dataset"] == "arrays" and "dataset.standardize" not in settings
    )
    return is_standardized_array or settings["dataset"] == "table"


def _format_scaling(cell: CellResults) -> list[str]:
    assert cell.training
    settings = cell.stored_settings
    if not has_standardized_data(settings):
        return list(filter(None, [SCALING_CODE.get(settings["dataset"])]))
    lines = ["x = initlab.standardize(x)"]
    if any(note.startswith("categorical: ") for note in cell.training.notes):
        lines[0] += "  # the numeric columns; one-hot encode the others"
    if settings.get("dataset.task") == "regression":
        lines.append("y = (y - y.mean(0)) / y.std(0)")
    return lines


def _format_initialization(cell: CellResults) -> list[str]:
    settings = cell.stored_settings
    arguments = dict(settings.get("init.arguments", {}))
    if (gain := cell.get_tuned_value("gain") or settings["init.gain"]) != 1:
        arguments["gain"] = gain
    arguments |= {key: settings[f"init.{key}"] for key in PATTERN_KEYS if f"init.{key}" in settings}
    lines, initializer = _format_initializer(cell)
    if settings.get("init.unit_variance") and initializer == "torch.nn.init.orthogonal_":
        initializer = '"lsuv"'
    elif settings.get("init.unit_variance"):
        arguments["unit_variance"] = True
    is_plain_sequential = settings["model"] != "residual" and "model.source" not in settings
    is_builtin = bool(cell.formula) or "init.function" in settings
    needs_batch = not is_plain_sequential or not is_builtin or "init.unit_variance" in settings
    keywords = ", batch=x" * needs_batch + _format_keywords(arguments)
    return [*lines, f"initlab.initialize(model, {initializer}{keywords})"]


def _format_initializer(cell: CellResults) -> tuple[list[str], str]:
    """Return any lines that define the initialiser, and the argument for `initialize`."""
    assert cell.training
    if formula := cell.formula:
        if name := FORMULA_NAMES.get(formula):
            return [], f'"{name}"'
        return [], f'initlab.Formula("{formula.distribution}", {json.dumps(formula.scale)})'
    identifier = cell.stored_settings.get("init.function", "")
    if identifier.startswith("initlab."):
        return [], f'"{identifier.rpartition(".")[2].removesuffix("_")}"'
    if identifier:
        return [], identifier
    module_name, _, function_name = cell.training.initializer_path.rpartition(".")
    if module_name:
        return [f"from {module_name} import {function_name}"], function_name
    if function_name.isidentifier() and function_name != "lambda":
        return [], function_name
    return [
        f"# initializer is the function that you passed as {cell.settings['init']!r}"
    ], "initializer"


def _format_optimizer(settings: Settings, lr: float) -> str:
    keywords = _format_keywords({"lr": lr} | get_optimizer_arguments(settings))
    return f"optimizer = {get_optimizer_class(settings)}(model.parameters(){keywords})"


def get_optimizer_class(settings: Settings) -> str:
    return settings.get("optimizer.function") or IMPLICIT_OPTIMIZER_CLASSES[settings["optimizer"]]


def get_optimizer_arguments(settings: Settings) -> dict[str, Any]:
    """Return the arguments that differ from torch's defaults."""
    class_path, momentum = get_optimizer_class(settings), settings.get("optimizer.momentum")
    arguments: dict[str, Any] = {}
    if "Adam" in class_path:
        if momentum not in (None, 0.9):
            arguments["betas"] = (momentum, 0.999)
    elif momentum:
        arguments["momentum"] = momentum
    # AdamW's default weight decay is not 0.
    if "optimizer.weight_decay" in settings or class_path.endswith("AdamW"):
        arguments["weight_decay"] = settings.get("optimizer.weight_decay", 0)
    return arguments | settings.get("optimizer.arguments", {})


def _format_keywords(arguments: dict[str, Any]) -> str:
    return "".join(f", {key}={value!r}" for key, value in arguments.items())
