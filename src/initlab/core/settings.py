"""A cell's settings: a flat mapping such as {"init": "he", "optimizer.lr": 0.045, ...}.

A cell is one point of a sweep's grid. Its settings identify it in a stored study.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

Settings = dict[str, Any]

AXES = ("dataset", "activation", "init")  # Every cell has these keys.
ARGUMENT_KEYS = ("init.arguments", "model.arguments", "optimizer.arguments", "train_fn.arguments")
HASH_KEYS = (
    "dataset.file",
    "init.code",
    "init.revision",
    "model.code",
    "model.source",
    "dataset.code",
    "train_fn.code",
)
# A setting is omitted while it has this value, which is the behaviour from before the setting was
# added. Adding a setting therefore does not change the identity of stored cells.
IMPLICIT_VALUES: Settings = {
    "dataset.folds": 1,
    "dataset.standardize": True,
    "init.unit_variance": False,
    "model.norm": "none",
    "model.dropout": 0.0,
    "loss": "mse",
    "optimizer.weight_decay": 0.0,
    "optimizer.schedule": "constant",
    "trainer.select": "last",
}
# The value of a setting that the user's code determines, as `activation` for most user models.
USER_DEFINED = "own"


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def expand_arguments(settings: Settings) -> Settings:
    """Give each argument of a function its own key, as `model.width`. A study nests them."""
    expanded = {key: value for key, value in settings.items() if key not in ARGUMENT_KEYS}
    for arguments_key in ARGUMENT_KEYS:
        for name, value in settings.get(arguments_key, {}).items():
            key = f"{arguments_key.partition('.')[0]}.{name}"
            expanded[f"{arguments_key}.{name}" if key in HASH_KEYS else key] = value
    return expanded


def get_setting(settings: Settings, key: str) -> Any:
    """Return the value of `key`, its implicit value if it is omitted, or None."""
    return settings.get(key, IMPLICIT_VALUES.get(key))


def get_all_keys(all_settings: Sequence[Settings]) -> list[str]:
    """Return the union of the keys: group names first, then dotted keys, then derived keys."""
    keys = {key for settings in all_settings for key in settings}
    return sorted(keys, key=lambda key: (key in HASH_KEYS, key == "trials", "." in key, key))


def select_groups(settings: Settings, *groups: str) -> Settings:
    return {key: value for key, value in settings.items() if key.partition(".")[0] in groups}


def exclude_groups(settings: Settings, *groups: str) -> Settings:
    return {key: value for key, value in settings.items() if key.partition(".")[0] not in groups}


def get_dataset_name(settings: Settings) -> str:
    """Return the name of a built-in dataset, or the file name of the user's data."""
    if "dataset.title" in settings:
        return settings["dataset.title"]
    if settings["dataset"] in ("table", "arrays") and "dataset.file" in settings:
        return settings["dataset.file"].rpartition(" ")[0]
    return settings["dataset"]


def format_value(value: object) -> str:
    """Return `value` in command-line syntax."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    return json.dumps(value, sort_keys=True).removesuffix(".0")


def format_compact_value(value: object) -> str:
    """Like `format_value`, but abbreviate [40,40,40,40] to [40]x4."""
    if isinstance(value, list) and len(value) > 2 and value.count(value[0]) == len(value):
        return f"{format_value(value[:1])}x{len(value)}"
    return format_value(value)


def format_settings(settings: Settings, keys: Iterable[str]) -> str:
    """Return "key=value" for each of `keys` that is in `settings`."""
    pairs = [f"{key}={format_compact_value(settings[key])}" for key in keys if key in settings]
    return " ".join(pairs)
