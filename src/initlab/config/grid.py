"""Expand overrides into the config of each cell, or into the analysis config."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from initlab.config.arguments import parse_training_code
from initlab.config.composer import MAX_CELLS, Composer, Override, resolve_interpolations
from initlab.config.function_arguments import RESERVED_NAMES, describe_invalid_argument
from initlab.config.protocols import apply_protocol
from initlab.config.validation import build_analysis_config, build_cell_config
from initlab.core.checks import format_suggestion
from initlab.core.config import AnalysisConfig, CellConfig
from initlab.core.errors import InputError, require
from initlab.core.imports import import_object
from initlab.init.formulas import get_target_name

MAPPING_KEYS = ("select", "names")  # These accept arbitrary nested keys.


def expand_grid(
    composer: Composer, overrides: Sequence[Override], objects: dict[str, Any] | None = None
) -> list[CellConfig]:
    """Return a config for each combination of values.

    `objects` holds values that YAML cannot represent, such as functions, by dotted key.
    """
    overrides, objects = _resolve_training_code(_deduplicate_overrides(overrides), objects or {})
    cell_count = math.prod(len(override.values) for override in overrides)
    require(0 < cell_count <= MAX_CELLS, f"a sweep must have between 1 and {MAX_CELLS:,} cells")
    configs = []
    for values in product(*(override.values for override in overrides)):
        cell_overrides = [
            replace(override, values=[value])
            for override, value in zip(overrides, values, strict=True)
        ]
        configs.append(_compose_cell_config(composer, cell_overrides, objects))
    return configs


def compose_analysis_config(composer: Composer, overrides: Sequence[Override]) -> AnalysisConfig:
    values = composer.compose_config({}).values
    for override in overrides:
        is_list = len(override.values) != 1
        require(
            not is_list or override.key.startswith(("select.", "by")),
            f"the analysis takes one value for {override.key}",
        )
        override_value = override.values if is_list else override.values[0]
        for key, value in flatten_mapping({override.key: override_value}):
            if not _set_value(values, key, value, adds_key=False):
                raise InputError(f"{key}: {_describe_unknown_key(key, values, [])}")
    return build_analysis_config(resolve_interpolations(values))


def reject_unused_keys(configs: Sequence[CellConfig]) -> None:
    """Raise `InputError` if the user set a key that no cell uses."""
    for key, reason in configs[0].unused_keys.items():
        require(any(key not in config.unused_keys for config in configs), f"{key}: {reason}")


def flatten_mapping(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of nested dictionaries."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_mapping({f"{key}.{name}": item for name, item in value.items()})
        else:
            yield key, value


def _resolve_training_code(
    overrides: list[Override], objects: dict[str, Any]
) -> tuple[list[Override], dict[str, Any]]:
    """On the command line, `train_fn` and `batch` are import paths. `batch` may name a function."""
    paths = {x.key: x.values for x in overrides if x.key in ("train_fn", "batch")}
    if not paths:
        return overrides, objects
    code = {}
    for key, (path, *other_paths) in paths.items():
        require(isinstance(path, str) and not other_paths, f"{key} takes one module.name")
        code[key] = import_object(path, key)
    batch = code["batch"]() if callable(code.get("batch")) else code.get("batch")
    parsed = parse_training_code(code.get("train_fn"), batch, has_data=False)
    return [
        *parsed.overrides,
        *(x for x in overrides if x.key not in paths),
    ], objects | parsed.objects


def _deduplicate_overrides(overrides: Sequence[Override]) -> list[Override]:
    """Keep the last override of each key, as Hydra does, unless that would discard a sweep."""
    last_overrides: dict[str, Override] = {}
    for override in overrides:
        if earlier := last_overrides.get(override.key):
            require(
                len(earlier.values) == 1 and not isinstance(earlier.values[0], dict),
                f"{override.key} is given twice; list all its values in one {override.key}=a,b",
            )
        last_overrides[override.key] = override

    # `init=glob(*)` includes `formula` only if there is a formula to sample.
    init_override = last_overrides.get("init")
    if init_override and init_override.is_glob and "formula.scale" not in last_overrides:
        names = [name for name in init_override.values if name != "formula"]
        last_overrides["init"] = replace(init_override, values=names)
    return list(last_overrides.values())


def _compose_cell_config(
    composer: Composer, overrides: list[Override], objects: dict[str, Any]
) -> CellConfig:
    """Each of `overrides` has exactly one value."""
    group_options = {}
    for override in overrides:
        if override.key in composer.groups and not isinstance(override.values[0], dict):
            group_options[override.key] = override.values[0]
    composition = composer.compose_config(group_options)
    values = composition.values
    train_fn = objects.get("train_fn")
    values["train_fn"] = {}  # Its arguments.

    overridden_keys = [*group_options, *objects]
    unused_keys = {}
    unknown_values = {}
    for override in overrides:
        if override.key in group_options:
            continue
        for key, value in flatten_mapping({override.key: override.values[0]}):
            overridden_keys.append(key)
            if not _set_value(values, key, value, override.adds_key):
                unknown_values[key] = value
    for key, value in unknown_values.items():
        group = key.partition(".")[0]
        reason: str | None = ""
        if group in RESERVED_NAMES and key.count(".") == 1:
            target = objects.get(f"{group}._target_", values[group].get("_target_"))
            reason = describe_invalid_argument(key, train_fn if group == "train_fn" else target)
        if reason is not None:
            unused_keys[key] = reason or _describe_unknown_key(key, values, composer.groups)
        if reason is None or group == "trainer":
            _set_value(values, key, value, adds_key=True)
    if "${formula." not in repr(values):
        formula_keys = [key for key in overridden_keys if key.startswith("formula.")]
        unused_keys |= dict.fromkeys(formula_keys, "it needs init=formula")

    values = resolve_interpolations(values)
    require(len(values.pop("formula")) == 3, "formula takes only name, distribution and scale")
    for key, value in objects.items():
        if key not in (
            "train_fn",
            *(override.key for override in overrides),
        ):  # These have priority.
            _set_value(values, key, value, adds_key=True)
    values |= {"train_fn": train_fn, "train_fn_arguments": values["train_fn"]}
    for group in ("init", "model"):
        if f"{group}._target_" in overridden_keys and f"{group}.name" not in overridden_keys:
            values[group]["name"] = get_target_name(values[group]["_target_"])
        elif values[group]["name"] is None:
            values[group]["name"] = composition.selected_options[group]
    values["dataset"].setdefault("name", composition.selected_options["dataset"])
    if "optimizer.lr" in overridden_keys and values["optimizer"]["lr"] is None:
        values["optimizer"]["keeps_user_lr"] = True

    for key, reason in apply_protocol(values).items():
        if key in overridden_keys:
            unused_keys[key] = reason
    config = build_cell_config(
        values | {"overridden_keys": overridden_keys, "unused_keys": unused_keys}
    )
    if config.model.is_user_defined:  # Planning checks these keys, when it has built the model.
        unused_keys = {
            k: reason for k, reason in unused_keys.items() if not k.startswith("trainer.")
        }
    return replace(config, unused_keys=unused_keys)


def _set_value(values: dict[str, Any], key: str, value: Any, adds_key: bool) -> bool:
    """Assign `value` at the dotted `key`, and return whether that key exists or could be added."""
    *parent_names, name = key.split(".")
    if parent_names and parent_names[0] in MAPPING_KEYS and parent_names[0] in values:
        parent_names = parent_names[:1]
        name = key.partition(".")[2]
        adds_key = True
    parent: Any = values
    for parent_name in parent_names:
        parent = parent.get(parent_name) if isinstance(parent, dict) else None
    if not isinstance(parent, dict) or not (adds_key or name in parent):
        return False
    require(
        not isinstance(parent.get(name), dict), f"{key} holds several settings: {key}.KEY=VALUE"
    )
    parent[name] = value
    return True


def _describe_unknown_key(key: str, values: dict[str, Any], groups: list[str]) -> str:
    known_keys = dict.fromkeys([*groups, *dict(flatten_mapping(values))])
    return "it is not a setting." + (format_suggestion(key, known_keys) or " See --help.")
