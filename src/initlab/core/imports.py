"""Import and inspect the functions that `_target_` keys name."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from initlab.core.errors import InputError, format_error, require


def resolve_target(target: Any, group: str) -> Callable[..., Any]:
    """Return the function for `<group>._target_`, which is a dotted path or the function itself."""
    if not isinstance(target, str):
        return target
    function = import_object(target, f"{group}._target_")
    require(callable(function), f"{group}._target_={target} is not callable")
    return function


def import_object(path: str, key: str) -> Any:
    # Cached bytecode is reused if the source is edited within a second and keeps its size.
    previous_flag = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        message = f"cannot import {key}={path}: {format_error(error)}"
        raise InputError(message) from error
    finally:
        sys.dont_write_bytecode = previous_flag


def is_builtin_target(target: Any) -> bool:
    return isinstance(target, str) and target.startswith("initlab.")


def is_library_target(target: Any) -> bool:
    """Return whether `target` is part of initlab or torch, so that its path identifies it."""
    return isinstance(target, str) and target.startswith(("initlab.", "torch."))


def get_parameter_names(function: Callable[..., Any]) -> list[str]:
    """Return the parameter names of `function`, without keywords bound by `functools.partial`."""
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:  # A C function, such as Tensor.normal_, has no signature.
        return []
    bound_keywords = getattr(function, "keywords", {})
    return [name for name in names if name not in bound_keywords]
