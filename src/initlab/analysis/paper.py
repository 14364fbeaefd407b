"""The protocol, results and claims of Karem (2023).

Ida K. Karem, "Effects of Weight Initialization methods on FFN's", The Cardinal Edge 1(3),
article 14, 2023. The medians are computed from the results that were published with it.
"""

from dataclasses import dataclass

from initlab import initializers
from initlab.core.metrics import AMSE
from initlab.core.settings import exclude_groups
from initlab.initializers import Formula
from initlab.storage.cell_results import CellResults

METRIC = AMSE
NETWORK_COUNT = 20
DATASETS = ("mnist", "census")
ACTIVATIONS = ("relu", "swish", "tanh")
INITIALIZERS = ("he", "nox", "xavier", "plutonian", "self_root")
MEDIANS = {  # In the order of INITIALIZERS.
    ("mnist", "relu"): (0.4251, 0.4292, 0.4894, 0.3542, 5.5883),
    ("mnist", "swish"): (0.3360, 0.3499, 0.5622, 0.3156, 0.3011),
    ("mnist", "tanh"): (0.4044, 0.3853, 0.4261, 0.4877, 1.1800),
    ("census", "relu"): (0.1087, 0.1129, 0.3522, 0.0848, 0.1046),
    ("census", "swish"): (0.0727, 0.0931, 0.4337, 0.0640, 0.0758),
    ("census", "tanh"): (0.0466, 0.0458, 0.0401, 0.0495, 0.0617),
}
HIDDEN_WIDTHS = {"mnist": [40, 40], "census": [23, 23]}
PROTOCOL_SETTINGS = {
    "model": "paper",
    "model.output": "same",
    "optimizer": "sgd",
    "optimizer.lr": 0.045,
    "optimizer.momentum": 0,
    "dataset.batch_size": 100,
    "dataset.shuffle": False,
    "dataset.train_rows": [0, 25_000],
    "dataset.test_rows": [50_000, 60_000],
    "trainer.max_epochs": 1,
}
UNCONSTRAINED_KEYS = ("seed", "dataset", "dataset.file", "trainer.precision")


@dataclass(frozen=True)
class Claim:
    """With `activation`, `subject` has `verdict` against each of `opponents`."""

    text: str
    activation: str
    subject: str
    verdict: str
    opponents: tuple[str, ...]


CLAIMS = (
    Claim(
        "With Swish, Plutonian beats He, Nox and Xavier.",
        "swish",
        "plutonian",
        "better",
        ("he", "nox", "xavier"),
    ),
    Claim(
        "With Swish, Xavier loses to all the others.",
        "swish",
        "xavier",
        "worse",
        ("he", "nox", "plutonian", "self_root"),
    ),
    Claim(
        "With Tanh, Self-Root loses to all the others.",
        "tanh",
        "self_root",
        "worse",
        ("he", "nox", "xavier", "plutonian"),
    ),
    Claim("With ReLU, Nox and He are alike.", "relu", "nox", "equivalent", ("he",)),
)


def get_published_median(cell: CellResults) -> float | None:
    """Return the paper's median for `cell`, or None if the paper has no such cell."""
    settings = cell.settings
    medians = MEDIANS.get((settings["dataset"], settings["activation"]))
    if medians is None or settings["init"] not in INITIALIZERS or settings.get("init.gain", 1) != 1:
        return None
    median = medians[INITIALIZERS.index(settings["init"])]
    # A results file has no protocol. Recognise the paper's by its values.
    if cell.training is None:
        is_close = abs(cell.compute_median(METRIC.name) - median) < 6e-5
        return median if len(cell) == NETWORK_COUNT and is_close else None
    formula = Formula(settings.get("init.distribution", "normal"), settings.get("init.scale", ""))
    has_paper_formula = formula == getattr(initializers, f"{settings['init']}_")
    return median if follows_protocol(cell) and has_paper_formula else None


def follows_protocol(cell: CellResults) -> bool:
    settings = exclude_groups(cell.settings, "init", "activation")
    actual = {key: value for key, value in settings.items() if key not in UNCONSTRAINED_KEYS}
    return actual == PROTOCOL_SETTINGS | {"model.hidden": HIDDEN_WIDTHS.get(settings["dataset"])}
