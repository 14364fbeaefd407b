"""Parse a training command: its overrides, a preset's sweep, and Hydra's launcher settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import OmegaConf

from initlab.config.composer import Composer, Override, use_hydra
from initlab.core.errors import require

# Hydra's other keys configure directories and logs that initlab does not create.
SUPPORTED_HYDRA_PREFIXES = (
    "hydra/launcher",
    "hydra.launcher.",
    "hydra/sweeper",
    "hydra.mode",
    "hydra.job.env_",
    "hydra.sweeper.params",
    "hydra.sweeper.max_batch_size",
)


@dataclass(frozen=True)
class LauncherConfig:
    class_name: str
    parameters: dict[str, Any]  # hydra.launcher.*
    max_concurrent_jobs: int | None  # hydra.sweeper.max_batch_size
    environment: dict[str, str]  # hydra.job.env_set


@dataclass(frozen=True)
class SweepRequest:
    overrides: list[Override]
    environment: dict[str, str] = field(default_factory=dict)
    launcher: LauncherConfig | None = None
    explicit_keys: frozenset[str] = frozenset()  # Those of `overrides` that no preset supplied.


def parse_request(
    composer: Composer,
    arguments: Sequence[str],
    is_multirun: bool,
    parsed_overrides: Sequence[Override] = (),
) -> SweepRequest:
    """`arguments` are command-line strings. `parsed_overrides` come from the Python API."""
    hydra_arguments, overrides = [], []
    for argument in arguments:
        key = argument.lstrip("+~").partition("=")[0]
        if key.startswith(("hydra.", "hydra/")):
            require(
                key.startswith(SUPPORTED_HYDRA_PREFIXES),
                f"{key} would have no effect; see results_dir and --help",
            )
            hydra_arguments.append(argument)
        else:
            overrides.append(composer.parse_override(argument))
    overrides += parsed_overrides

    presets = {}
    for override in overrides:
        if override.key in ("experiment", "launcher"):
            require(len(override.values) == 1, f"{override.key} takes one value")
            presets[override.key] = override.values[0]
    request = SweepRequest(overrides)
    if hydra_arguments or presets:
        hydra = composer.compose_hydra_config(presets, hydra_arguments)
        with use_hydra():
            request = _apply_hydra_config(composer, overrides, hydra, hydra_arguments)
        is_multirun |= getattr(hydra.mode, "name", None) == "MULTIRUN"

    for override in request.overrides:
        require(
            is_multirun or len(override.values) <= 1,
            f"{override.key} has several values: add -m to sweep over them",
        )
    return replace(request, explicit_keys=frozenset(override.key for override in overrides))


def _apply_hydra_config(
    composer: Composer, overrides: list[Override], hydra: Any, hydra_arguments: list[str]
) -> SweepRequest:
    require(
        hydra.sweeper._target_.endswith(".BasicSweeper"),
        f"initlab does not support the sweeper {hydra.sweeper._target_}. List values with -m, "
        "or tune with optimizer.lr=auto and init.gain=auto.",
    )
    overridden_keys = {override.key for override in overrides}
    preset_overrides = []
    for key, values in (hydra.sweeper.params or {}).items():
        override = composer.parse_override(f"{key}={values}")
        if override.key not in overridden_keys:
            preset_overrides.append(override)
    environment = {name: str(value) for name, value in hydra.job.env_set.items()}
    launcher = _build_launcher_config(hydra, hydra_arguments, environment)
    return SweepRequest([*preset_overrides, *overrides], environment, launcher)


def _build_launcher_config(
    hydra: Any, hydra_arguments: list[str], environment: dict[str, str]
) -> LauncherConfig | None:
    launcher, max_concurrent_jobs = hydra.launcher, hydra.sweeper.max_batch_size
    if launcher._target_.endswith(".BasicLauncher"):
        require(not max_concurrent_jobs, "hydra.sweeper.max_batch_size needs a launcher")
        return None

    # These two defaults interpolate values that exist only during a Hydra run.
    sets_log_directory = any("submitit_folder" in argument for argument in hydra_arguments)
    if "submitit_folder" in launcher and not sets_log_directory:
        launcher.submitit_folder = ""
    if "name" in launcher and OmegaConf.is_interpolation(launcher, "name"):
        launcher.name = "initlab"
    if "n_jobs" in launcher:
        for argument in hydra_arguments:
            require(
                "hydra.launcher." not in argument or "n_jobs" in argument,
                f"{argument} would have no effect: of joblib's keys, only n_jobs is read",
            )
    parameters: Any = OmegaConf.to_container(launcher, resolve=True)
    class_name = parameters.pop("_target_").rpartition(".")[2]
    return LauncherConfig(class_name, parameters, max_concurrent_jobs, environment)
