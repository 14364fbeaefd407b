"""The protocols `paper` and `fair`, which supply the values that the config files leave null."""

from dataclasses import fields, replace
from typing import Any

from initlab.config.user_training import extract_data_factory, resolve_user_training
from initlab.config.validation import validate_builtin_training
from initlab.core.checks import require_choice
from initlab.core.config import (
    VERDICT_KEYS,
    CellConfig,
    InitConfig,
    ModelConfig,
    OptimizerConfig,
    TrainerConfig,
)
from initlab.core.dataset import LoadedDataset
from initlab.core.errors import require
from initlab.core.imports import is_builtin_target
from initlab.core.metrics import ACCURACY, RMSE
from initlab.core.tasks import Task

PROTOCOL_DEFAULTS: dict[str, dict[str, Any]] = {
    "paper": {
        "model.name": "paper",
        "model.output": "same",
        "loss.name": "mse",
        "dataset.shuffle": False,
        "dataset.folds": 1,
        "trainer.select": "last",
        "networks": 20,
        "max_networks": 640,
    },
    "fair": {
        "model.name": "standard",
        "model.output": "linear",
        "loss.name": "auto",
        "dataset.shuffle": True,
        "dataset.folds": "auto",
        "trainer.select": "best",
        "optimizer.lr": "auto",
        "networks": "auto",
        "max_networks": 60,
    },
}
PAPER_DATASETS = ("mnist", "census", "fashion_mnist")
# For other data or models, `paper` takes these keys from `fair`: the paper's values cannot learn
# from rows that are sorted by class, or with a single output.
DATA_DEPENDENT_KEYS = ("model.name", "model.output", "dataset.shuffle")

DEFAULT_BATCH_SIZE = 100
DEFAULT_FOLD_COUNT = 5
SMALL_DATASET_ROWS = 10_000  # `dataset.folds=auto` cross-validates below this row count.
DEFAULT_TEST_FRACTION = 0.2
NEUTRAL_MODEL_VALUES = {"hidden": [], "output": "linear", "norm": "none", "dropout": 0}
OPTIONAL_DATASET_KEYS = (
    "path",
    "target",
    "task",
    "drop",
    "keep",
    "categorical",
    "decimal",
    "header",
    "sheet",
    "encoding",
    "date_format",
    "group_column",
    "time_column",
    "standardize",
    "test_fraction",
)


def apply_protocol(values: dict[str, Any]) -> dict[str, str]:
    """Complete the composed `values` in place. Return the keys without effect, with the reason."""
    _collect_arguments(values["init"], InitConfig)
    _collect_arguments(values["model"], ModelConfig)
    _collect_arguments(values["optimizer"], OptimizerConfig)
    _collect_arguments(values["trainer"], TrainerConfig)
    del values["trainer"]["target"]
    extract_data_factory(values["dataset"])
    if values.get("train_fn"):
        values["backend"] = "function"
    elif values["dataset"].get("reader") == "external":
        values["backend"] = "lightning"
    for key in ("include", "exclude"):
        if isinstance(values["init"][key], str):
            values["init"][key] = [values["init"][key]]

    model = values["model"]
    if model["target"] is not None and not is_builtin_target(model["target"]):
        # For a user's model, `hidden` and the like are ordinary arguments of its function.
        for key, neutral_value in NEUTRAL_MODEL_VALUES.items():
            if model[key] is not None:
                model["arguments"][key] = model[key]
            model[key] = neutral_value
    _fill_defaults(values)
    return _clear_unused_values(values)


def resolve_data_defaults(config: CellConfig, dataset: LoadedDataset) -> CellConfig:
    """Return `config` with the values that depend on the loaded `dataset`."""
    if config.backend == "builtin":
        config = _check_builtin_training(config, dataset.task)
    else:
        config = resolve_user_training(config)
    if config.dataset.is_external:
        return replace(config, dataset=replace(config.dataset, folds=1))
    task = dataset.task
    loss_name = task.loss_names[0] if config.loss.name == "auto" else config.loss.name
    require(
        loss_name in task.loss_names,
        f"loss={loss_name} is not defined for dataset.task={task.name}",
    )

    row_count = len(dataset.targets)
    has_test_set = dataset.test_indices is not None or config.dataset.test_rows is not None
    fold_count, test_fraction = config.dataset.folds, config.dataset.test_fraction
    if fold_count == "auto":
        uses_folds = row_count < SMALL_DATASET_ROWS and not has_test_set and test_fraction is None
        uses_folds = uses_folds and not config.dataset.time_column
        fold_count = min(DEFAULT_FOLD_COUNT, row_count) if uses_folds else 1
    if has_test_set or fold_count > 1:
        test_fraction = None
        reason = "dataset.folds or the dataset's predefined test set selects the test rows"
        config = config.mark_unused("dataset.test_fraction", reason)
    elif test_fraction is None:
        test_fraction = DEFAULT_TEST_FRACTION

    dataset_config = replace(config.dataset, folds=fold_count, test_fraction=test_fraction)
    if "task" in dataset_config.optional_keys:
        dataset_config = replace(dataset_config, task=task.name)
    return replace(config, dataset=dataset_config, loss=replace(config.loss, name=loss_name))


def _check_builtin_training(config: CellConfig, task: Task) -> CellConfig:
    validate_builtin_training(config)
    if config.metric:
        undefined_name = RMSE.name if task.has_classes else ACCURACY.name
        require(
            config.metric != undefined_name,
            f"metric={config.metric} is not defined for dataset.task={task.name}",
        )
    for key in config.trainer.arguments:
        config = config.mark_unused(f"trainer.{key}", "it is a setting only for a LightningModule")
    return config.mark_unused("batch", "it needs train_fn or a LightningModule")


def _collect_arguments(group: dict[str, Any], schema: type) -> None:
    """Move the keys that are not fields of `schema` to `arguments`, for the `_target_` function."""
    target = group.pop("_target_", None)
    group.pop("_partial_", None)
    field_names = {field.name for field in fields(schema)} - {"target", "arguments"}
    arguments = {key: group.pop(key) for key in list(group) if key not in field_names}
    group["target"] = target
    group["arguments"] = arguments


def _fill_defaults(values: dict[str, Any]) -> None:
    dataset, model, trainer = values["dataset"], values["model"], values["trainer"]
    is_paper_setup = dataset["name"] in PAPER_DATASETS and model["target"] is None
    protocol = values["protocol"] or ("paper" if is_paper_setup else "fair")
    require_choice("protocol", protocol, PROTOCOL_DEFAULTS)
    values["protocol"] = protocol

    defaults = {
        "optimizer.lr": values["optimizer"]["usual_lr"],
        "dataset.batch_size": DEFAULT_BATCH_SIZE,
        "model.hidden": dataset["hidden"],
        "model.norm": "none",
        "model.dropout": 0,
        **PROTOCOL_DEFAULTS[protocol],
    }
    if not is_paper_setup:
        defaults |= {key: PROTOCOL_DEFAULTS["fair"][key] for key in DATA_DEPENDENT_KEYS}
    if model["norm"] not in (None, "none") or model["dropout"]:
        defaults["model.name"] = "standard"
    if values["loss"]["name"] == "cross_entropy":
        defaults["model.output"] = "linear"
    for key, default in defaults.items():
        group, _, name = key.rpartition(".")
        parent = values[group] if group else values
        if parent[name] is None:
            parent[name] = default

    if trainer["max_epochs"] == "auto":
        trainer["max_epochs"] = None
        if trainer["max_steps"] is None and protocol == "fair":
            trainer["max_steps"] = "auto"
        elif trainer["max_steps"] is None and is_paper_setup:
            trainer["max_epochs"] = 1


def _clear_unused_values(values: dict[str, Any]) -> dict[str, str]:
    """Reset the values without effect on this cell, and return their keys with the reason."""
    dataset, model = values["dataset"], values["model"]
    paths = values.pop("paths")
    dataset["path"] = paths.pop(dataset["name"], None) or dataset["path"]
    reasons = {f"paths.{name}": f"it applies to dataset={name}" for name in paths}
    for key in OPTIONAL_DATASET_KEYS:
        if key not in dataset["optional_keys"] and key not in dataset.get("factory", {}):
            dataset[key] = None
            reasons[f"dataset.{key}"] = (
                f"dataset={dataset['name']} does not accept it. "
                "For your own data, add dataset=table or dataset=arrays"
            )
    if "standardize" in dataset["optional_keys"]:
        dataset["standardize"] = dataset["standardize"] or False
    if model["name"] == "paper":
        model |= {"norm": "none", "dropout": 0}
        reasons |= dict.fromkeys(["model.norm", "model.dropout"], "model=paper does not accept it")
    if is_builtin_target(model["target"]):
        model["output"] = "linear"
        reasons["model.output"] = f"the output of model={model['name']} is always linear"
    if values["activation"]["layers"]:
        require(model["target"] is None, "activation.layers needs model=paper or model=standard")
        reasons["activation"] = "activation.layers overrides it"
    if values["networks"] != "auto":
        sequential_keys = ["max_networks", *VERDICT_KEYS]
        reasons |= dict.fromkeys(sequential_keys, "in training it needs networks=auto")
    return reasons
