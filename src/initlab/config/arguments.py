"""Convert the Python API's `initializers`, `model` and `settings` arguments to overrides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np

from initlab import initializers as builtin_initializers
from initlab.config.composer import Override
from initlab.config.files import list_options
from initlab.config.function_arguments import split_partial
from initlab.core.errors import require
from initlab.init.formulas import get_target_name

InitializerLike = str | Callable[..., Any]

# A list is a single value of these settings. For any other setting, a list is a sweep.
LIST_SETTINGS = (
    *("model.hidden", "activation.layers", "init.include", "init.exclude", "optimizer.betas"),
    *("dataset.hidden", "dataset.train_rows", "dataset.test_rows"),
    *("dataset.drop", "dataset.keep", "dataset.categorical"),
    *("trainer.callbacks", "trainer.plugins"),
)


@dataclass(frozen=True)
class ParsedArgument:
    overrides: list[Override] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # Values that YAML cannot represent.


def convert_to_builtin_types(value: Any) -> Any:
    """Convert sequences to lists, NumPy scalars to Python numbers, and paths to strings."""
    if isinstance(value, list | tuple | range | np.ndarray):
        return [convert_to_builtin_types(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return fspath(value) if isinstance(value, PathLike) else value


def parse_setting(key: str, value: Any) -> Override:
    value = convert_to_builtin_types(value)
    name = key.lstrip("+")
    is_sweep = isinstance(value, list)
    if is_sweep and name in LIST_SETTINGS:
        is_sweep = bool(value) and all(isinstance(item, list) for item in value)
    return Override(name, value if is_sweep else [value], adds_key=name != key)


def parse_initializers(initializers: Any) -> list[ParsedArgument]:
    """`initializers` is one initialiser, an iterable of them, or a mapping from display names."""
    if isinstance(initializers, Mapping):
        parsed = [parse_initializer(value, str(name)) for name, value in initializers.items()]
    else:
        is_single = isinstance(initializers, str) or callable(initializers)
        initializers = [initializers] if is_single else list(initializers)
        _require_unique_names(initializers, "initialisers")
        parsed = [parse_initializer(initializer) for initializer in initializers]
    require(parsed, "compare needs at least one initialiser")
    return parsed


def parse_initializer(initializer: InitializerLike, name: str | None = None) -> ParsedArgument:
    objects: dict[str, Any] = {"init.name": name} if name else {}
    for option in list_options("init"):
        if initializer == getattr(builtin_initializers, f"{option}_", None):
            initializer = option
    if isinstance(initializer, str):
        return ParsedArgument([Override("init", [initializer])], objects)

    require(
        callable(initializer),
        f"an initialiser is a name, a Formula or a function, not {initializer!r}",
    )
    initializer, arguments = split_partial(initializer, "init")
    objects |= arguments
    if getattr(initializer, "__module__", "") == "torch.nn.init":
        initializer = f"torch.nn.init.{initializer.__name__}"
    return ParsedArgument(objects=objects | {"init._target_": initializer})


def parse_models(models: Any) -> dict[str, ParsedArgument]:
    """`models` is one model, a list of them, or a mapping from display names."""
    parsed = {}
    if isinstance(models, Mapping):
        for name, model in models.items():
            require(not isinstance(model, str), f"rename a built-in model with names.{model}=NAME")
            argument = parse_model(model)
            parsed[str(name)] = replace(argument, objects=argument.objects | {"model.name": name})
    elif isinstance(models, list | tuple):
        _require_unique_names(list(models), "models")
        for model in models:
            name = get_target_name(model)
            parsed[f"{name} {len(parsed)}" if name in parsed else name] = parse_model(model)
    else:
        parsed[""] = parse_model(models)
    require(parsed, "model must not be empty")
    return parsed


def parse_model(model: Any) -> ParsedArgument:
    if model is None or isinstance(model, str):
        return ParsedArgument([Override("model", [model])] if model else [])
    require(
        callable(model) and not hasattr(model, "_parameters"),
        "model must be a function or class that returns a new nn.Module, not the module itself",
    )
    function, arguments = split_partial(model, "model")
    return ParsedArgument(objects={"model._target_": function} | arguments)


def parse_training_code(train_fn: Any, batch: Any, has_data: bool) -> ParsedArgument:
    objects = {} if batch is None else {"batch": batch}
    if train_fn is None:
        return ParsedArgument(objects=objects)
    require(callable(train_fn), f"train_fn must be a function, not {train_fn!r}")
    require(not has_data, "train_fn reads its own data; remove data=")
    function, arguments = split_partial(train_fn, "train_fn")
    objects |= arguments | {"train_fn": function, "dataset.name": get_target_name(function)}
    return ParsedArgument([Override("dataset", ["external"])], objects)


def _require_unique_names(functions: list[Any], plural: str) -> None:
    """Partials may share a name, because their arguments distinguish them."""
    first_functions: dict[str, Any] = {}
    for function in functions:
        name = function if isinstance(function, str) else get_target_name(function)
        first_function = first_functions.setdefault(name, function)
        require(
            isinstance(function, partial) or function == first_function,
            f"two {plural} are named {name!r}; pass a dict that gives each a name",
        )
