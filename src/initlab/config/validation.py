"""Convert composed values to typed configs, and check their limits."""

import math
import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from initlab.config.files import list_options
from initlab.core.checks import require_choice, require_positive, require_range
from initlab.core.config import (
    AnalysisConfig,
    CellConfig,
    DatasetConfig,
    InitConfig,
    ModelConfig,
    OptimizerConfig,
    SharedConfig,
    TrainerConfig,
)
from initlab.core.errors import InputError, require
from initlab.core.losses import LOSSES
from initlab.core.metrics import METRICS, RMSE, STEPS_TO_THRESHOLD, reject_reversed_metric
from initlab.core.tasks import TASKS
from initlab.init.formulas import MAX_NAME_LENGTH

MAX_NETWORKS = 100_000
MAX_EPOCHS = 100_000
MAX_STEPS = 100_000_000
MAX_WIDTH = 16_384
MAX_DEPTH = 256
WANDB_MODE_ALIASES = {"dryrun": "offline", "run": "online", "shared": "online"}
DECIMAL_MARKS = ("point", "comma")

Config = TypeVar("Config", bound=SharedConfig)


def build_cell_config(values: dict[str, Any]) -> CellConfig:
    config = _normalize_cell_config(_build_config(CellConfig, values))
    _validate_init(config.init)
    for name in config.activation.names:
        require_choice("an activation", name, list_options("activation"))
    _validate_dataset(config.dataset)
    _validate_model(config.model)
    if config.loss.name != "auto":
        require_choice("loss", config.loss.name, LOSSES)
    _validate_optimizer(config.optimizer)
    _validate_trainer(config.trainer)
    reject_reversed_metric(config.metric, config.higher_is_better)
    if not config.model.is_user_defined:
        validate_builtin_training(config)

    if config.networks != "auto":
        require_range("networks", config.networks, 1, MAX_NETWORKS)
    require_range("max_networks", config.max_networks, 2, MAX_NETWORKS)
    require_range("seed", config.seed, 0, 2**63)
    layers = config.activation.layers
    require(
        layers is None or len(layers) == len(config.model.hidden),
        f"activation.layers={layers} needs one entry for each of "
        f"model.hidden={config.model.hidden}",
    )
    return config


def validate_builtin_training(config: CellConfig) -> None:
    """The user's own training code accepts other values."""
    require_choice("trainer.precision", config.trainer.precision, ["32", "64"])
    if config.metric and config.backend == "builtin":
        require_choice("metric", config.metric, [*METRICS, STEPS_TO_THRESHOLD.name, RMSE.name])
        require(
            config.metric != STEPS_TO_THRESHOLD.name or config.uses_validation,
            "metric=steps_to_threshold needs validation losses; add protocol=fair",
        )


def build_analysis_config(values: dict[str, Any]) -> AnalysisConfig:
    config = _build_config(AnalysisConfig, values)
    if config.decimal is not None:
        require_choice("decimal", config.decimal, DECIMAL_MARKS)
    if config.publish:
        require(config.report, "publish=true needs report=true")
        require(config.wandb.mode != "disabled", "publish=true, but wandb.mode is disabled")
    return config


def _build_config(schema: type[Config], values: dict[str, Any]) -> Config:
    """Convert `values` to `schema`, and validate the settings that both commands share."""
    wandb = values["wandb"]
    wandb["mode"] = wandb["mode"] or os.environ.get("WANDB_MODE") or "auto"
    wandb["mode"] = WANDB_MODE_ALIASES.get(str(wandb["mode"]), wandb["mode"])
    wandb["project"] = wandb["project"] or os.environ.get("WANDB_PROJECT") or "initlab"
    wandb["entity"] = wandb["entity"] or os.environ.get("WANDB_ENTITY")
    try:
        config = _get_type_adapter(schema).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        raise InputError(_describe_validation_error(error, values)) from None

    require_range("alpha", config.alpha, 1e-9, 0.5)
    require(
        math.isfinite(config.loss_threshold or 0),
        f"loss_threshold must be a finite number; got {config.loss_threshold}",
    )
    require_range("margin", config.margin, 0.001, 0.49)
    require(
        config.study is None
        or re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]{0,63}", config.study),
        "study must be 1 to 64 characters, with no slash, colon or leading dot; "
        f"got {config.study!r}",
    )
    require_choice("wandb.mode", config.wandb.mode, ["auto", "online", "offline", "disabled"])
    require(
        re.fullmatch(r"[^/\\#?%:]{1,128}", config.wandb.project),
        "wandb.project must be 1 to 128 characters, none of /\\#?%: ; "
        f"got {config.wandb.project!r}",
    )
    return config


@cache
def _get_type_adapter(schema: type) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _describe_validation_error(error: ValidationError, values: dict[str, Any]) -> str:
    first_error = error.errors()[0]
    key_parts = []
    value: Any = values
    for part in first_error["loc"]:  # The location ends with the union member that pydantic tried.
        if isinstance(value, dict) and part in value:
            key_parts.append(str(part))
            value = value[part]
    key = ".".join(key_parts)
    if first_error["type"] == "unexpected_keyword_argument":
        return f"{key} is not a setting; see --help"
    requirement = first_error["msg"].removeprefix("Input ").partition(",")[0]
    return f"{key} {requirement}; got {value!r}"


def _normalize_cell_config(config: CellConfig) -> CellConfig:
    dataset, trainer = config.dataset, config.trainer
    if dataset.path:
        dataset = replace(dataset, path=str(Path(dataset.path).expanduser().absolute()))
    if dataset.target:
        dataset = replace(dataset, target=dataset.target.strip())
    trainer = replace(trainer, precision=trainer.precision.removesuffix("-true"))
    return replace(config, dataset=dataset, trainer=trainer)


def _validate_init(config: InitConfig) -> None:
    name = config.name
    require(
        0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip(),
        f"an initialiser's name must be 1 to {MAX_NAME_LENGTH} printable characters; got {name!r}",
    )
    if isinstance(config.gain, float):
        require_positive("init.gain", config.gain)


def _validate_dataset(config: DatasetConfig) -> None:
    if config.task is not None:
        require_choice("dataset.task", config.task, TASKS)
    if config.decimal is not None:
        require_choice("dataset.decimal", config.decimal, DECIMAL_MARKS)
    if config.test_fraction is not None:
        require_range("dataset.test_fraction", config.test_fraction, 0.001, 0.999)
    if config.folds != "auto":
        require_range("dataset.folds", config.folds, 1, 100)
    require(
        not (config.group_column and config.time_column),
        "dataset.group_column and dataset.time_column cannot be combined",
    )
    require_positive("dataset.batch_size", config.batch_size)

    train_rows, test_rows = config.train_rows, config.test_rows
    if train_rows is None and test_rows is None:
        return
    for key, row_range in (("train_rows", train_rows), ("test_rows", test_rows)):
        require(
            row_range and len(row_range) == 2 and 0 <= row_range[0] < row_range[1] <= 10**9,
            f"dataset.{key} must be [start,stop] with 0 <= start < stop; got {row_range}",
        )
    assert train_rows and test_rows
    require(
        train_rows[1] <= test_rows[0] or test_rows[1] <= train_rows[0],
        f"dataset.train_rows={train_rows} overlaps dataset.test_rows={test_rows}",
    )


def _validate_model(config: ModelConfig) -> None:
    if config.target is None:
        require_choice("a model without a _target_", config.name, ["paper", "standard"])
        for key in config.arguments:
            raise InputError(f"model.{key} is not a setting")
    require_choice("model.output", config.output, ["same", *list_options("activation")])
    require_choice("model.norm", config.norm, ["none", "batch", "layer"])
    require_range("model.dropout", config.dropout, 0, 0.99)
    require_range("the number of layers in model.hidden", len(config.hidden), 0, MAX_DEPTH)
    for width in config.hidden:
        require_range("each width in model.hidden", width, 1, MAX_WIDTH)


def _validate_optimizer(config: OptimizerConfig) -> None:
    require(
        config.target,
        f"optimizer={config.name} needs a _target_ in its file, such as torch.optim.RMSprop",
    )
    if config.lr != "auto":
        require_positive("optimizer.lr", config.lr)
    require_range("optimizer.momentum", config.momentum or 0, 0, 0.9999)
    require_range("optimizer.weight_decay", config.weight_decay, 0, 1_000)
    require_choice("optimizer.schedule", config.schedule, ["constant", "cosine"])


def _validate_trainer(config: TrainerConfig) -> None:
    require_choice("trainer.accelerator", config.accelerator, ["auto", "cpu", "gpu", "cuda"])
    require_choice("trainer.select", config.select, ["last", "best"])
    require(
        config.max_epochs is None or config.max_steps is None,
        "trainer.max_epochs and trainer.max_steps are both set; make one of them null",
    )
    if config.max_epochs is not None:
        require_range("trainer.max_epochs", config.max_epochs, 1, MAX_EPOCHS)
    if isinstance(config.max_steps, int):
        require_range("trainer.max_steps", config.max_steps, 1, MAX_STEPS)
