"""Checks of a single value, with error messages that name its key and suggest a correction."""

import difflib
import math
from collections.abc import Iterable

from initlab.core.errors import InputError, require
from initlab.core.text import format_truncated_list, join_words

# Names from other libraries, for which spelling similarity gives no suggestion or a wrong one.
SYNONYMS = {
    "nox": "xavier_uniform glorot glorot_uniform normalized_xavier normalised_xavier",
    "glorot_normal": "xavier_normal",
    "he": "kaiming kaiming_normal he_normal",
    "he_uniform": "kaiming_uniform",
    "swish": "silu",
    "linear": "identity none",
    "standard": "mlp dense",
    "cnn": "conv convnet",
    "residual": "resnet",
    "cross_entropy": "ce crossentropy",
    "table": "csv parquet excel",
    "optimizer.lr": "learning_rate rate",
    "trainer.max_epochs": "epochs epoch n_epochs num_epochs",
    "trainer.max_steps": "steps updates",
    "trainer.accelerator": "device gpu",
    "model.hidden": "width hidden_size",
    "init": "initializer initialiser",
    "networks": "n runs seeds trials repeats",
}


def format_suggestion(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with a leading space, or an empty string."""
    known_names = list(known_names)
    normalized_name = unknown_name.casefold().replace("-", "_").strip("_")
    last_part = normalized_name.rpartition(".")[2]

    matches = [name for name in known_names if last_part in SYNONYMS.get(name, "").split()]
    if not matches:
        matches = [name for name in known_names if name.casefold().rpartition(".")[2] == last_part]
    if not matches:
        matches = difflib.get_close_matches(normalized_name, known_names, n=1)

    if matches == ["xavier"]:
        return " Did you mean nox, which is torch's xavier_uniform_, or xavier, which is ±1/√n?"
    return f" Did you mean {join_words(matches, 'or')}?" if matches else ""


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(
            f"{key} cannot be {value!r}.{format_suggestion(str(value), choices)} "
            f"The choices are {format_truncated_list(choices)}."
        )


def require_range(key: str, value: float, minimum: float, maximum: float) -> None:
    require(
        minimum <= value <= maximum,
        f"{key} must be between {minimum:,} and {maximum:,}; got {value:,}",
    )


def require_positive(key: str, value: float) -> None:
    require(
        math.isfinite(value) and 0 < value <= 1e30,
        f"{key} must be a number above 0, and at most 1e30; got {value!r}",
    )
