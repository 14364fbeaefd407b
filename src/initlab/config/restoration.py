"""Convert a stored cell's settings back to overrides: the inverse of `compute_settings`.

A study never causes an import of the user's code. Functions and data are passed again, and the
caller checks that the resulting settings equal the stored ones.
"""

from typing import Any

from initlab.config.arguments import ParsedArgument
from initlab.config.composer import Override
from initlab.config.files import list_options
from initlab.config.identity import FUNCTION_IDENTIFIERS, IDENTITY_FIELDS
from initlab.core.errors import require
from initlab.core.settings import IMPLICIT_VALUES, USER_DEFINED, Settings
from initlab.initializers import Formula

SHARED_INITIALIZER_KEYS = ("init.gain", "init.include", "init.exclude")
IMPORT_PATHS = {identifier: path for path, identifier in FUNCTION_IDENTIFIERS.items()}
USER_MODEL_KEYS = ("model.hidden", "model.output", "model.norm", "model.dropout")


def has_user_model(settings: Settings) -> bool:
    return "model.code" in settings


def restore_setup(settings: Settings) -> ParsedArgument:
    """Return everything but the initialiser, the user's functions and the data."""
    is_builtin = "backend" not in settings
    values: dict[str, Any] = {"protocol": "fair" if "trials" in settings else "paper"}
    if is_builtin:
        values |= {key: value for key, value in IMPLICIT_VALUES.items() if "." in key}
        values |= {"loss.name": settings.get("loss", IMPLICIT_VALUES["loss"])}
        values |= dict.fromkeys(["dataset.train_rows", "dataset.test_rows", "optimizer.momentum"])
        del values["init.unit_variance"]
    values["dataset.folds"] = IMPLICIT_VALUES["dataset.folds"]
    if settings.get("backend") != "function":
        values |= dict.fromkeys(["trainer.max_epochs", "trainer.max_steps"])
    for key, value in settings.items():
        group, _, name = key.partition(".")
        if name == "arguments" and group != "init":
            values |= {f"{group}.{argument}": item for argument, item in value.items()}
        elif group == "trainer" or (name and group != "init" and key in IDENTITY_FIELDS):
            values.setdefault(key, value)
            if name not in settings.get(f"{group}.arguments", {}):
                values[key] = value
    values |= {key: settings[key] for key in ("seed", "optimizer.usual_lr") if key in settings}
    if values["optimizer.lr"] == USER_DEFINED:
        values["optimizer.lr"] = None

    overrides = []
    if has_user_model(settings):
        values["model.name"] = settings["model"]
        for key in USER_MODEL_KEYS:
            if key.removeprefix("model.") not in settings.get("model.arguments", {}):
                values.pop(key, None)
    else:
        overrides.append(Override("model", [settings["model"]]))
    if settings["dataset"] in list_options("dataset"):
        overrides.append(Override("dataset", [settings["dataset"]]))
    else:
        values["dataset.name"] = settings["dataset"]
    if "+" in settings["activation"]:
        values["activation.layers"] = settings["activation"].split("+")
    elif settings["activation"] != USER_DEFINED:
        overrides.append(Override("activation", [settings["activation"]]))
    if settings["optimizer"] in list_options("optimizer"):
        overrides.append(Override("optimizer", [settings["optimizer"]]))
    if class_path := settings.get("optimizer.function"):
        require(class_path.startswith("torch.optim."), f"{class_path} is not an optimiser of torch")
        values |= {"optimizer.name": settings["optimizer"], "optimizer._target_": class_path}
    return ParsedArgument(overrides, values)


def restore_initializer(settings: Settings, function: Any = None) -> ParsedArgument | None:
    """Return None for a function of the user, unless that is passed as `function`."""
    identifier = settings.get("init.function", "")
    if "init.scale" in settings:
        function = Formula(settings["init.distribution"], settings["init.scale"])
    elif identifier.startswith(("initlab.", "torch.nn.init.")):
        function = IMPORT_PATHS.get(identifier, identifier)
    if function is None:
        return None
    keys = [key for key in (*SHARED_INITIALIZER_KEYS, "init.unit_variance") if key in settings]
    values = {key: settings[key] for key in keys}
    if values["init.gain"] == 1:
        del values["init.gain"]  # A function with a parameter `gain` keeps its default.
    values |= {f"init.{name}": x for name, x in settings.get("init.arguments", {}).items()}
    return ParsedArgument([], values | {"init.name": settings["init"], "init._target_": function})
