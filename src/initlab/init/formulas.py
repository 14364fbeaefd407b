"""Identify an initialiser from its config, without importing torch or the user's code."""

from functools import partial
from typing import Any

from initlab.core.config import InitConfig
from initlab.core.errors import require
from initlab.core.imports import is_builtin_target, resolve_target
from initlab.initializers import Formula

MAX_NAME_LENGTH = 60


def get_formula(config: InitConfig) -> Formula | None:
    """Return the `Formula` that `config` specifies, or None for any other initialiser."""
    target = config.target
    if is_builtin_target(target) and not target.startswith("initlab.init."):
        target = resolve_target(target, "init")
    if target is not Formula and not isinstance(target, Formula):
        return None

    accepted_keys = {"distribution", "scale"} if target is Formula else set()
    extra_keys = [f"init.{key}" for key in config.arguments if key not in accepted_keys]
    require(not extra_keys, f"init={config.name} does not accept {', '.join(extra_keys)}")
    if isinstance(target, Formula):
        return target
    require(config.arguments.get("scale") is not None, "init=formula needs formula.scale=...")
    return Formula(config.arguments.get("distribution", ""), str(config.arguments["scale"]))


def get_target_name(target: Any) -> str:
    """Return the default display name of a formula, a function or a dotted path."""
    if isinstance(target, Formula):
        return f"{target.distribution} {target.scale}"[:MAX_NAME_LENGTH].strip()
    if isinstance(target, partial):
        return get_target_name(target.func)
    path = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return path.rpartition(".")[2].strip("<>")
