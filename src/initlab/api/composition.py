"""Compose the configs of a call from its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

from initlab.config.arguments import ParsedArgument, convert_to_builtin_types, parse_setting
from initlab.config.composer import Composer, Override
from initlab.config.grid import compose_analysis_config, expand_grid
from initlab.config.request import SweepRequest, parse_request
from initlab.core.config import VERDICT_KEYS, AnalysisConfig, CellConfig, SharedConfig
from initlab.core.errors import require

ANALYSIS_KEYS = {field.name for field in fields(AnalysisConfig)}
ANALYSIS_ONLY_KEYS = ANALYSIS_KEYS - {field.name for field in fields(SharedConfig)}

get_composer = cache(Composer)  # The API composes only the built-in configs, which never change.


def compose_analysis(settings: Mapping[str, Any]) -> AnalysisConfig:
    overrides = [Override(key, [convert_to_builtin_types(x)]) for key, x in settings.items()]
    return compose_analysis_config(get_composer("analyze"), overrides)


def select_analysis_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if _get_group(key) in ANALYSIS_KEYS}


def build_request(settings: Mapping[str, Any], analysis_config: AnalysisConfig) -> SweepRequest:
    from initlab.tracking.tracker import has_api_key

    settings = {k: v for k, v in settings.items() if _get_group(k) not in ANALYSIS_ONLY_KEYS}
    if analysis_config.wandb.mode == "auto" and not has_api_key():
        settings["wandb.mode"] = "disabled"  # Offline runs would add seconds to every call.

    overrides, hydra_arguments = [], []
    for key, value in settings.items():
        if key.startswith("hydra"):
            hydra_arguments.append(f"{'++' if 'env_set' in key else ''}{key}={value}")
        else:
            overrides.append(parse_setting(key, value))
    request = parse_request(get_composer("train"), hydra_arguments, True, overrides)
    require(request.launcher or not request.environment, "hydra.job.env_set needs a launcher")
    return request


def compose_cell_configs(
    arguments: Sequence[ParsedArgument], request: SweepRequest
) -> list[CellConfig]:
    """A setting has priority over an argument, and an argument over a preset's sweep."""
    overrides = {x.key: x for argument in arguments for x in argument.overrides}
    objects = {key: value for argument in arguments for key, value in argument.objects.items()}
    replaced_keys = {"init", *(overrides.keys() - request.explicit_keys)}
    overrides |= {x.key: x for x in request.overrides if x.key not in replaced_keys}
    configs = []
    for config in expand_grid(get_composer("train"), list(overrides.values()), objects):
        # The analysis uses these keys even if training does not.
        unused_keys = {k: v for k, v in config.unused_keys.items() if k not in VERDICT_KEYS}
        configs.append(replace(config, unused_keys=unused_keys))
    return configs


def _get_group(key: str) -> str:
    return key.partition(".")[0]
