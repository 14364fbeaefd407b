"""Group cells into comparison tables along any setting."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from initlab.analysis.arms import Arm, get_family_label, get_sort_key
from initlab.analysis.comparison import ComparisonTable, TableContext
from initlab.analysis.convergence import compute_default_threshold, has_validation_losses
from initlab.core.checks import require_choice
from initlab.core.config import VerdictConfig
from initlab.core.errors import require
from initlab.core.labels import get_arm_names, get_family_name, get_variant_keys, is_arm_key
from initlab.core.metrics import (
    DEFAULT_METRIC,
    STEPS_TO_THRESHOLD,
    TEST_LOSS,
    VALIDATION_LOSS,
    Metric,
)
from initlab.core.settings import (
    IMPLICIT_VALUES,
    Settings,
    compute_digest,
    expand_arguments,
    get_all_keys,
    get_dataset_name,
)
from initlab.storage.cell_results import CellResults

# The other dataset settings change the test rows or their targets, so scores are not comparable.
COMPARABLE_DATASET_KEYS = (
    "dataset.batch_size",
    "dataset.shuffle",
    "dataset.standardize",
    "dataset.drop",
    "dataset.keep",
    "dataset.categorical",
)


def build_tables(
    cells: Sequence[CellResults],
    config: VerdictConfig,
    metric: Metric,
    comparison_key: str = "init",
    aliases: Mapping[str, str] | None = None,
) -> list[ComparisonTable]:
    """Return one table for each combination of the settings other than `comparison_key`."""
    aliases = aliases or {}
    all_settings = [cell.settings for cell in cells]
    validate_comparison(all_settings, config, metric.name, comparison_key, aliases)
    arm_names = get_arm_names(all_settings, comparison_key)

    contexts: dict[str, TableContext] = {}
    arms_by_context = defaultdict(list)
    for cell, name, context in zip(
        cells, arm_names, _list_contexts(all_settings, comparison_key), strict=True
    ):
        _require_unbiased_metric(cell, metric)
        family = get_family_name(cell.settings, comparison_key)
        label = aliases.get(family) or get_family_label(family, cell, comparison_key)
        context_key = compute_digest(asdict(context))
        contexts[context_key] = replace(context, aliases=dict(aliases))
        arms_by_context[context_key].append(Arm(name, family, label, cell, metric, config.alpha))

    tables = []
    for context_key, arms in arms_by_context.items():
        arms.sort(key=lambda arm: (get_sort_key(arm.family), get_sort_key(arm.name)))
        threshold = _get_loss_threshold([arm.cell for arm in arms], config, metric)
        arms = [replace(arm, loss_threshold=threshold) for arm in arms]
        tables.append(ComparisonTable(contexts[context_key], arms, config))
    return sorted(tables, key=_get_table_sort_key)


def get_default_metric(cells: Sequence[CellResults]) -> Metric:
    """Paired trials are compared by their training objective, and others as in the paper."""
    if not any(cell.is_paired for cell in cells):
        return DEFAULT_METRIC
    has_test_loss = any(TEST_LOSS.name in cell.scores for cell in cells)
    return TEST_LOSS if has_test_loss else VALIDATION_LOSS


def _get_loss_threshold(
    cells: list[CellResults], config: VerdictConfig, metric: Metric
) -> float | None:
    if all(map(has_validation_losses, cells)):
        is_set = config.loss_threshold is not None
        return config.loss_threshold if is_set else compute_default_threshold(cells)
    require(
        metric.name != STEPS_TO_THRESHOLD.name or all(metric.name in c.scores for c in cells),
        "metric=steps_to_threshold needs each network's validation losses. Train with "
        "protocol=fair, or log val_loss in a LightningModule.",
    )
    return None


def _require_unbiased_metric(cell: CellResults, metric: Metric) -> None:
    """With a test loss, the selected fit is stored. Without one, it is trained again."""
    is_selected_fit = "backend" in cell.settings and cell.is_tuned and TEST_LOSS.name in cell.scores
    require(
        not is_selected_fit or not metric.name.startswith(("val", "eval")),
        f"metric={metric.name} is biased, because the validation data selected the learning rate "
        "or the gain. Use a test metric.",
    )


def validate_comparison(
    all_settings: Sequence[Settings],
    config: VerdictConfig,
    metric_name: str | None,
    comparison_key: str,
    aliases: Mapping[str, str],
) -> None:
    """Raise `InputError` if `compare`, `baseline` or `names` does not fit the cells."""
    all_settings = list(map(expand_arguments, all_settings))
    require(
        not is_arm_key(comparison_key, "dataset") or comparison_key in COMPARABLE_DATASET_KEYS,
        f"compare={comparison_key} is not supported, because scores on different test data are "
        "not comparable. Each dataset gets its own table.",
    )
    require(
        comparison_key != "loss" or metric_name != TEST_LOSS.name,
        f"compare=loss needs another metric than {TEST_LOSS.name}, whose definition depends on it",
    )
    require(
        comparison_key != "trials", "compare=trials is not supported: its arms cannot be paired"
    )
    require_choice("compare", comparison_key, {*get_all_keys(all_settings), *IMPLICIT_VALUES})
    families = dict.fromkeys(get_family_name(s, comparison_key) for s in all_settings)
    if config.baseline is not None:
        arm_names = dict.fromkeys(get_arm_names(all_settings, comparison_key))
        require_choice("baseline", config.baseline, families | arm_names)
    names = [*families, *map(get_dataset_name, all_settings)]
    for key in ("model", *get_variant_keys(all_settings, comparison_key)):
        names += [settings[key] for settings in all_settings if isinstance(settings.get(key), str)]
    for name in aliases:
        require_choice("a key of names", name, dict.fromkeys(names))


def _list_contexts(all_settings: Sequence[Settings], comparison_key: str) -> list[TableContext]:
    variant_keys = get_variant_keys(all_settings, comparison_key)
    names_by_axis = {}
    for axis in ("activation", "init"):
        if axis == comparison_key:
            continue
        axis_settings = all_settings
        if is_arm_key(comparison_key, axis):  # With compare=init.gain, a table is one initialiser.
            axis_settings = [
                {key: value for key, value in s.items() if not is_arm_key(key, comparison_key)}
                for s in all_settings
            ]
        names_by_axis[axis] = get_arm_names(axis_settings, axis)

    contexts = []
    for index, settings in enumerate(all_settings):
        axes = {axis: names[index] for axis, names in names_by_axis.items()}
        variant = {key: settings[key] for key in variant_keys if key in settings}
        contexts.append(TableContext(comparison_key, get_dataset_name(settings), axes, variant))
    return contexts


def _get_table_sort_key(table: ComparisonTable) -> list[object]:
    context = table.context
    values = [context.dataset, *context.variant.values(), *context.axes.values()]
    return [get_sort_key(value) for value in values]
