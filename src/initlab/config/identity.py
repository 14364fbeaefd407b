"""The settings that identify a cell in a stored study, and the seeds derived from them.

Every string that this module writes into settings is part of the storage format. Renaming a Python
field or moving a function changes only the Python side of these tables.
"""

from operator import attrgetter
from typing import Any

from initlab.config.user_training import revise_settings
from initlab.config.validation import MAX_NETWORKS
from initlab.core.config import CellConfig
from initlab.core.imports import is_library_target
from initlab.core.settings import IMPLICIT_VALUES, Settings, compute_digest
from initlab.init.formulas import get_formula

# Stored key -> attribute of `CellConfig`. Every field that can change a result must be here or in
# `compute_settings`.
IDENTITY_FIELDS = {
    "seed": "seed",
    "dataset": "dataset.name",
    "dataset.title": "dataset.title",
    "dataset.batch_size": "dataset.batch_size",
    "dataset.shuffle": "dataset.shuffle",
    "dataset.train_rows": "dataset.train_rows",
    "dataset.test_rows": "dataset.test_rows",
    "dataset.target": "dataset.target",
    "dataset.task": "dataset.task",
    "dataset.drop": "dataset.drop",
    "dataset.keep": "dataset.keep",
    "dataset.categorical": "dataset.categorical",
    "dataset.decimal": "dataset.decimal",
    "dataset.header": "dataset.header",
    "dataset.sheet": "dataset.sheet",
    "dataset.encoding": "dataset.encoding",
    "dataset.date_format": "dataset.date_format",
    "dataset.group_column": "dataset.group_column",
    "dataset.time_column": "dataset.time_column",
    "dataset.standardize": "dataset.standardize",
    "dataset.test_fraction": "dataset.test_fraction",
    "dataset.folds": "dataset.folds",
    "activation": "activation.name",
    "init": "init.name",
    "init.gain": "init.gain",
    "init.unit_variance": "init.unit_variance",
    "init.arguments": "init.arguments",
    "init.include": "init.include",
    "init.exclude": "init.exclude",
    "model": "model.name",
    "model.hidden": "model.hidden",
    "model.output": "model.output",
    "model.norm": "model.norm",
    "model.dropout": "model.dropout",
    "model.arguments": "model.arguments",
    "loss": "loss.name",
    "optimizer": "optimizer.name",
    "optimizer.lr": "optimizer.lr",
    "optimizer.momentum": "optimizer.momentum",
    "optimizer.weight_decay": "optimizer.weight_decay",
    "optimizer.schedule": "optimizer.schedule",
    "optimizer.arguments": "optimizer.arguments",
    "trainer.max_epochs": "trainer.max_epochs",
    "trainer.precision": "trainer.precision",
    "trainer.max_steps": "trainer.max_steps",
    "trainer.select": "trainer.select",
    "train_fn.arguments": "train_fn_arguments",
}
# Import path -> stored identifier. Any other library function is stored under its public path.
FUNCTION_IDENTIFIERS = {
    "initlab.init.fixup.fixup_": "initlab.engine.whole_model.fixup_",
    "initlab.init.default.default_": "initlab.engine.whole_model.default_",
    "initlab.init.gpt2.gpt2_": "initlab.gpt2_",
    "initlab.models.cnn.build_cnn": "initlab.engine.models.cnn.cnn",
    "initlab.models.residual.ResidualMLP": "initlab.engine.models.residual.Residual",
}
# Stored as `init.code`. Add or change an entry when a built-in starts to sample different weights,
# so that its stored cells are not reused.
FUNCTION_REVISIONS = {"initlab.kumar_": "5a9c29b5b1f2"}
# Stored as `init.revision` where finding the layers by tracing sets other
# weights than finding them by class did, so that cells from before release 0.4 are not reused.
TRACING_REVISION = 2
# `optimizer.function` is omitted for these combinations of name and class.
IMPLICIT_OPTIMIZER_CLASSES = {
    "sgd": "torch.optim.SGD",
    "momentum": "torch.optim.SGD",
    "adam": "torch.optim.Adam",
}
# `optimizer.usual_lr`, at which a search is centred, is omitted for these values.
IMPLICIT_USUAL_RATES = {"sgd": 0.045, "momentum": 0.01, "adam": 0.001, "adamw": 0.001}


def compute_settings(config: CellConfig) -> Settings:
    """Return exactly the values of `config` that can change a result.

    Planning adds the keys that depend on contents: `dataset.file`, `init.code` and `model.code`.
    """
    settings: Settings = {}
    for key, attribute in IDENTITY_FIELDS.items():
        value = attrgetter(attribute)(config)
        is_empty = value is None or (value in ([], {}) and key != "model.hidden")
        if not is_empty and value != IMPLICIT_VALUES.get(key):
            settings[key] = _normalize_numbers(value) if isinstance(value, dict) else value

    if config.is_paired:
        settings["trials"] = "paired"
    activations = config.activation.names
    settings["activation"] = "+".join(activations) if len(set(activations)) > 1 else activations[0]
    settings["init.gain"] = config.init.gain or 1.0
    if config.dataset.target:
        settings["dataset.target"] = config.dataset.target.casefold()
    if formula := get_formula(config.init):
        settings.pop("init.arguments", None)
        settings["init.distribution"] = formula.distribution
        settings["init.scale"] = formula.scale
    elif is_library_target(config.init.target):
        settings["init.function"] = get_function_identifier(config.init.target)
        if config.init.target in FUNCTION_REVISIONS:
            settings["init.code"] = FUNCTION_REVISIONS[config.init.target]
    if _is_changed_by_tracing(config):
        settings["init.revision"] = TRACING_REVISION
    if config.optimizer.target != IMPLICIT_OPTIMIZER_CLASSES.get(config.optimizer.name):
        settings["optimizer.function"] = config.optimizer.target
    optimizer = config.optimizer
    has_usual_search = optimizer.usual_lr == IMPLICIT_USUAL_RATES.get(optimizer.name)
    if optimizer.lr == "auto" and not has_usual_search:
        settings["optimizer.usual_lr"] = optimizer.usual_lr
    return settings if config.backend == "builtin" else revise_settings(settings, config)


def get_function_identifier(import_path: str) -> str:
    return FUNCTION_IDENTIFIERS.get(import_path, import_path)


def compute_base_seed(settings: Settings) -> int:
    """Return the seed of network 0. Network i uses this seed plus i.

    The seed depends on the initialiser, the activation and the dataset. With a shared seed, He and
    Self-Root would sample the same values up to scale, and the U test would be invalid.
    """
    seed_settings = {}
    for key, value in settings.items():
        if key in ("seed", "dataset", "activation", "init") or key.startswith("init."):
            seed_settings[key] = value
    code_hash = seed_settings.pop("init.code", None)
    if code_hash and "init.function" not in settings:
        seed_settings["init.code"] = code_hash[:6]  # This prefix is insensitive to rounding.
    return int(compute_digest(seed_settings), 16)


def compute_user_seed(seed: int, trial_index: int) -> int:
    """Return the seed that the user's training code receives."""
    return (seed * MAX_NETWORKS + trial_index) % 2**31


def compute_trial_seed(settings: Settings, purpose: str) -> int:
    """Return the seed of trial 0 for `purpose`. It is the same for all arms."""
    return int(compute_digest([purpose, settings["seed"]]), 16)


def _is_changed_by_tracing(config: CellConfig) -> bool:
    init, model = config.init, config.model
    if init.unit_variance:
        return model.is_user_defined or model.norm == "batch" or bool(model.dropout)
    if init.target == "initlab.init.fixup.fixup_":
        return model.is_user_defined or model.name == "paper"
    return init.target == "initlab.kumar_" and model.is_user_defined


def _normalize_numbers(value: Any) -> Any:
    """Convert integral floats to int, so that 2.0 and 2 identify the same cell."""
    if isinstance(value, dict):
        return {str(key): _normalize_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
