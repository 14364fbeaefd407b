"""Convert what the user's code returns or logs to scores by metric name."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from initlab.core.config import CellConfig
from initlab.core.errors import require
from initlab.core.metrics import STEPS_TO_THRESHOLD, TEST_LOSS, VALIDATION_LOSS

LOSS_ALIASES = {
    VALIDATION_LOSS.name: re.compile(r"(val|valid|validation|eval)[/_.]loss(_epoch)?"),
    TEST_LOSS.name: re.compile(r"test[/_.]loss(_epoch)?"),
}
# Columns of a record or of networks.csv. A value with such a name gets the prefix "logged_".
RESERVED_NAMES = re.compile(
    r"network|trial|loss|validation|stop|spread|gradient|dead|diverged|lr|gain|looks|test_facts"
    r"|dataset|activation|init|seed|model|optimizer|networks|initlab.*"
)
EXAMPLES = {
    "function": 'train_fn must return a number, or a dict like {"val_loss": 0.3, "psnr": 31}',
    "lightning": 'Log it in validation_step, as in self.log("val_loss", loss)',
}


def parse_scores(result: Any, config: CellConfig) -> dict[str, float]:
    """Values that are not single numbers, such as a loss history, are ignored."""
    values = result if isinstance(result, Mapping) else {VALIDATION_LOSS.name: result}
    scores = {}
    for name, value in values.items():
        if math.prod(getattr(value, "shape", [0])) == 1:
            value = value.item()
        if isinstance(value, Real):
            name = str(name).replace("_by_fold", "_per_fold")
            scores[f"logged_{name}" if RESERVED_NAMES.fullmatch(name) else name] = float(value)
    example = EXAMPLES[config.backend]
    require(scores, f"training gave no score, but {result!r:.80}. {example}")
    for standard_name, pattern in LOSS_ALIASES.items():
        aliases = list(filter(pattern.fullmatch, scores))
        if aliases and standard_name not in scores:
            scores[standard_name] = scores[aliases[-1]]

    if any(map(math.isfinite, scores.values())):  # A diverged run may return only NaN.
        names = ", ".join(scores)
        require(
            VALIDATION_LOSS.name in scores or not config.is_tuned,
            f"tuning needs val_loss, but training gave only {names}. {example}, or turn tuning off "
            "with optimizer.lr=null",
        )
        is_derived = config.metric == STEPS_TO_THRESHOLD.name and config.backend == "lightning"
        if config.metric and not is_derived:
            require(config.metric in scores, f"metric={config.metric} is not among {names}")
        else:
            require(
                scores.keys() & LOSS_ALIASES, f"there is no loss; set metric= to one of {names}"
            )
    return scores
