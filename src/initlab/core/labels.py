"""Find the settings that distinguish a group of cells, and name the cells by them.

The `comparison_key` is the setting whose values are compared, by default "init". Each of its values
is an arm.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from initlab.core.settings import (
    AXES,
    HASH_KEYS,
    Settings,
    expand_arguments,
    format_compact_value,
    format_settings,
    get_all_keys,
    get_dataset_name,
    get_setting,
)


def is_arm_key(key: str, comparison_key: str) -> bool:
    """Return whether `key` describes an arm, as `optimizer.lr` does if optimisers are compared."""
    if key == comparison_key or key.startswith(f"{comparison_key}."):
        return True
    # The hash of a function's behaviour changes with each of its arguments.
    return key == f"{comparison_key.partition('.')[0]}.code"


def has_variation(all_settings: Sequence[Settings], key: str, fixed_keys: Sequence[str]) -> bool:
    """Return whether `key` differs between two cells with equal datasets and `fixed_keys`."""
    first_values: dict[str, object] = {}
    for settings in all_settings:
        context = repr([get_dataset_name(settings), *map(settings.get, fixed_keys)])
        if first_values.setdefault(context, settings.get(key)) != settings.get(key):
            return True
    return False


def get_variant_keys(all_settings: Sequence[Settings], comparison_key: str = "init") -> list[str]:
    """Return the settings that vary, other than the dataset, activation, initialiser and arm."""
    candidate_keys = []
    for key in get_all_keys(all_settings):
        if key not in AXES and not is_arm_key(key, "init") and not is_arm_key(key, comparison_key):
            candidate_keys.append(key)
    return _select_distinguishing_keys(all_settings, candidate_keys, fixed_keys=[])


def get_qualifier_keys(all_settings: Sequence[Settings], comparison_key: str = "init") -> list[str]:
    """Return the settings that differ between arms with the same value of `comparison_key`."""
    all_keys = get_all_keys(all_settings)
    arm_keys = [key for key in all_keys if is_arm_key(key, comparison_key)]
    plain_keys = [key for key in arm_keys if key not in (*HASH_KEYS, comparison_key, "init.gain")]
    qualifier_keys = _select_distinguishing_keys(all_settings, plain_keys, [comparison_key])
    for hash_key in set(arm_keys) & set(HASH_KEYS):
        other_keys = [key for key in all_keys if key != hash_key]
        if has_variation(all_settings, hash_key, other_keys):
            qualifier_keys.append(hash_key)
    return qualifier_keys


def get_family_name(settings: Settings, comparison_key: str) -> str:
    """Return an arm's name without qualifiers: "he" for "he (gain=2)"."""
    return format_compact_value(get_setting(settings, comparison_key))


def get_arm_names(all_settings: Sequence[Settings], comparison_key: str = "init") -> list[str]:
    """Return the name of each cell's arm, with the qualifiers that make it unique."""
    families = defaultdict(list)
    for settings in all_settings:
        families[get_family_name(settings, comparison_key)].append(settings)
    qualifier_keys = {
        family: get_qualifier_keys(members, comparison_key) for family, members in families.items()
    }

    arm_names = []
    for settings in all_settings:
        family = get_family_name(settings, comparison_key)
        keys = list(qualifier_keys[family])
        if comparison_key == "init" and settings.get("init.gain", 1) != 1:
            keys.append("init.gain")
        qualifiers = {key.partition(".")[2]: get_setting(settings, key) for key in keys}
        suffix = f" ({format_settings(qualifiers, qualifiers)})" if qualifiers else ""
        arm_names.append(family + suffix)
    return arm_names


def get_cell_labels(all_settings: Sequence[Settings]) -> list[str]:
    """Return a unique label for each cell, such as "mnist relu he optimizer.lr=0.01"."""
    all_settings = list(map(expand_arguments, all_settings))
    variant_keys = get_variant_keys(all_settings)
    labels = []
    for settings, arm_name in zip(all_settings, get_arm_names(all_settings), strict=True):
        variant = format_settings(settings, variant_keys)
        parts = [get_dataset_name(settings), settings["activation"], arm_name, variant]
        labels.append(" ".join(filter(None, parts)))
    return labels


def _select_distinguishing_keys(
    all_settings: Sequence[Settings], candidate_keys: Iterable[str], fixed_keys: list[str]
) -> list[str]:
    """Skip keys that earlier keys determine, as `optimizer` determines a default `optimizer.lr`."""
    selected_keys: list[str] = []
    for key in candidate_keys:
        # The hash of unchanged code varies with the activation that the code receives.
        context_keys = ["activation"] if key in HASH_KEYS else []
        if has_variation(all_settings, key, [*fixed_keys, *context_keys, *selected_keys]):
            selected_keys.append(key)
    return selected_keys
