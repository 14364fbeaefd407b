"""The settings of a cell that the user's own code trains: a LightningModule, or `train_fn`."""

from dataclasses import replace
from typing import Any

from initlab.config.source_hash import compute_source_hash
from initlab.core.config import CellConfig, DatasetConfig
from initlab.core.errors import require
from initlab.core.metrics import resolve_metric
from initlab.core.settings import USER_DEFINED, Settings

BUILTIN_LOOP_KEYS = (
    *("loss", "optimizer", "optimizer.momentum", "optimizer.weight_decay", "optimizer.schedule"),
    *("optimizer.usual_lr", "trainer.select"),
)
ROW_KEYS = (
    *("dataset.batch_size", "dataset.shuffle", "dataset.folds"),
    *("dataset.train_rows", "dataset.test_rows"),
)
TRAINER_KEYS = ("trainer.max_steps", "trainer.max_epochs", "trainer.precision")
DISTRIBUTED_KEYS = ("devices", "strategy", "num_nodes")
DATASET_METADATA_KEYS = ("name", "hidden", "optional_keys", "in_memory")


def extract_data_factory(dataset: dict[str, Any]) -> None:
    """If `dataset` has a `_target_`, move that and the keys that it sets to `factory`, in place."""
    if "_target_" not in dataset:
        return
    keys = [key for key in dataset if key not in DATASET_METADATA_KEYS]
    dataset["factory"] = {key: dataset[key] for key in keys if dataset[key] not in (None, [])}
    for key in dataset["factory"]:
        del dataset[key]
        if key in DatasetConfig.__dataclass_fields__:
            dataset[key] = None
    dataset["reader"] = "external"


def resolve_user_training(config: CellConfig) -> CellConfig:
    """Reject the settings that the user's code overrules."""
    owner = "train_fn" if config.backend == "function" else "a LightningModule"
    require(config.protocol == "fair", f"protocol=paper cannot train {owner}")
    require(config.model.is_user_defined, f"{owner} needs model=, a function that builds the model")
    if config.backend == "function":
        require(config.dataset.is_external, "train_fn reads its own data; remove data= and dataset")
        require(config.batch is not None, "train_fn needs batch=, one batch of the model's inputs")
    if config.metric:
        resolve_metric(config.metric, config.higher_is_better)

    unused_keys = [*BUILTIN_LOOP_KEYS, *(f"optimizer.{key}" for key in config.optimizer.arguments)]
    if config.dataset.is_external:
        factory_keys = {f"dataset.{key}" for key in config.dataset.factory}
        unused_keys += [key for key in ROW_KEYS if key not in factory_keys]
    if config.backend == "function":
        unused_keys += [*TRAINER_KEYS, *(f"trainer.{key}" for key in config.trainer.arguments)]
    for key in unused_keys:
        config = config.mark_unused(key, f"it has no effect, because {owner} does the training")

    trainer = replace(config.trainer, select="last")
    for key in DISTRIBUTED_KEYS:
        require(key not in trainer.arguments, f"trainer.{key}: each network trains on one device")
    if config.backend == "lightning" and config.dataset.is_external:
        require(
            trainer.max_steps != "auto",
            "a LightningModule with its own data needs trainer.max_steps or trainer.max_epochs",
        )
    optimizer = config.optimizer
    if optimizer.keeps_user_lr:
        optimizer = replace(optimizer, lr=optimizer.usual_lr)
    return replace(config, trainer=trainer, optimizer=optimizer)


def revise_settings(settings: Settings, config: CellConfig) -> Settings:
    """Replace the built-in loop's settings by those of the user's training code."""
    removed_keys = {*BUILTIN_LOOP_KEYS, "model.hidden", "model.output"}
    if config.dataset.is_external:
        removed_keys.update(ROW_KEYS)
    if config.backend == "function":
        removed_keys.update(TRAINER_KEYS)
    settings = {key: value for key, value in settings.items() if key not in removed_keys}
    settings |= {"backend": config.backend, "optimizer": USER_DEFINED}
    if config.optimizer.keeps_user_lr:
        settings["optimizer.lr"] = USER_DEFINED
    for key, value in config.trainer.arguments.items():
        settings[f"trainer.{key}"] = describe_value(value)
    for key, value in config.dataset.factory.items():
        if isinstance(value, int | float):  # A string may be a path. `dataset.code` covers it.
            settings[f"dataset.arguments.{key}"] = value
    return settings


def describe_value(value: Any) -> Any:
    """Return a number or a flag as it is, and a hash for anything else, such as a callback."""
    if value is None or isinstance(value, int | float):
        return value
    return value if isinstance(value, str) and value.isidentifier() else compute_source_hash(value)
