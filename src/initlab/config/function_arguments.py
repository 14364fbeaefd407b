"""Keyword arguments of the user's functions as settings, such as `model.width`."""

import inspect
from functools import partial
from typing import Any

from initlab.core.checks import format_suggestion
from initlab.core.imports import is_builtin_target, resolve_target
from initlab.init.formulas import get_target_name
from initlab.initializers import Formula

# By group, the names that are settings of initlab, or that it passes itself.
RESERVED_NAMES = {
    "init": ("name", "gain", "unit_variance", "include", "exclude"),
    "model": ("name",),
    "train_fn": ("lr", "seed"),
}


def split_partial(function: Any, group: str) -> tuple[Any, dict[str, Any]]:
    """Return `function` without its plain keywords, and those keywords as settings."""
    if not isinstance(function, partial) or function.args:
        return function, {}
    settings, bound_keywords = {}, {}
    for name, value in function.keywords.items():
        items = value if isinstance(value, list) else [value]
        is_plain = all(type(item) in (bool, int, float, str) for item in items)
        if is_plain and name not in RESERVED_NAMES[group]:
            settings[f"{group}.{name}"] = value
        else:
            bound_keywords[name] = value
    return partial(function.func, **bound_keywords) if bound_keywords else function.func, settings


def describe_invalid_argument(key: str, target: Any) -> str | None:
    """Return None if `target` accepts the argument `key`, and "" if it takes no arguments."""
    group, _, name = key.partition(".")
    if target is None or isinstance(target, Formula) or is_builtin_target(target):
        return ""
    if group == "train_fn" and name in RESERVED_NAMES[group]:
        return f"initlab passes it; set {'optimizer.lr' if name == 'lr' else 'seed'} instead"
    try:
        parameters = inspect.signature(resolve_target(target, group)).parameters
    except ValueError as error:
        if type(error) is not ValueError:  # The target cannot be imported.
            raise
        return ""  # A C function has no signature.
    if name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return None
    suggestion = format_suggestion(
        key, [f"{group}.{x}" for x in (*parameters, *RESERVED_NAMES[group])]
    )
    return f"it is not a setting, nor a parameter of {get_target_name(target)}.{suggestion}"
