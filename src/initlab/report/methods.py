"""Describe how the networks were trained and compared, as a methods paragraph."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from initlab.analysis.comparison import ComparisonTable
from initlab.core.losses import LOSSES
from initlab.core.metrics import STEPS_TO_THRESHOLD
from initlab.core.settings import (
    USER_DEFINED,
    format_compact_value,
    get_dataset_name,
    get_setting,
)
from initlab.core.text import format_count, join_words
from initlab.report import citations, snippet
from initlab.report.conditions import describe_duration, list_fixed_rates
from initlab.report.formatting import format_range
from initlab.storage.cell_results import CellResults

MODEL_LABELS = {
    "paper": "networks with one scalar bias a layer (Karem, 2023) and hidden widths",
    "standard": "fully connected networks with hidden widths",
    "cnn": "strided convolutional networks with channels",
    "residual": "residual networks with block widths",
}
TUNABLE_SETTING_LABELS = {"optimizer.lr": "learning rate", "init.gain": "gain"}
DATASET_PREPROCESSING = {
    "census": "Each input was divided by its maximum over the training rows.",
    "fashion_mnist": "Pixels were divided by 255.",
    "mnist": "Pixels were divided by 255.",
}
ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


def build_methods_paragraph(
    tables: list[ComparisonTable], has_rankings: bool = False
) -> tuple[str, list[str]]:
    """Return the text and the references that it cites."""
    cells = [arm.cell for table in tables for arm in table.arms]
    sentences = _describe_training(cells, tables[0].context.aliases) if cells[0].training else []
    sentences += _describe_tests(tables[0], cells)
    if has_rankings:
        sentences.append(
            "Across datasets, we ranked the medians, and used Friedman's test (Demšar, 2006) and "
            "Holm-corrected signed-rank tests (Benavoli et al., 2016)."
        )
    if tables[0].metric.name == STEPS_TO_THRESHOLD.name and tables[0].arms[0].loss_threshold:
        thresholds = format_range(table.arms[0].loss_threshold or 0 for table in tables)
        sentences.append(f"The threshold was a validation loss of {thresholds}.")
    sentences += _describe_versions(cells)
    text = " ".join(sentences)
    return text, citations.list_references(text)


def _describe_training(cells: list[CellResults], aliases: Mapping[str, str]) -> list[str]:
    def list_values(key: str) -> str:
        return _describe_all(
            cells, lambda cell: format_compact_value(get_setting(cell.settings, key))
        )

    def has_value(key: str, value: object) -> bool:
        return any(cell.settings.get(key) == value for cell in cells)

    initializers = _describe_all(cells, partial(_describe_initializer, aliases=aliases), "and")
    if any(cell.formula for cell in cells):
        initializers += (
            ", where n is a layer's fan-in and m its fan-out, and formulas zero the biases"
        )
    datasets = _describe_all(cells, partial(_describe_dataset, aliases=aliases), "and")
    models = _describe_all(cells, partial(_describe_model, aliases=aliases))
    if not has_value("activation", USER_DEFINED):
        models += f", with {list_values('activation')} activations"
    sentences = [
        f"Using initlab, on {datasets}, we compared the initialisers {initializers}.",
        f"The models were {models}.",
        *dict.fromkeys(text for cell in cells for text in _describe_preprocessing(cell)),
    ]
    user_cells = [cell for cell in cells if "backend" in cell.settings]
    builtin_cells = [cell for cell in cells if "backend" not in cell.settings]
    if user_cells:
        sentences.append(f"Each was {_describe_all(user_cells, _describe_user_training)}.")
    if builtin_cells:
        sentences.append(
            f"Each was trained on {_describe_all(builtin_cells, _describe_loss)} for "
            f"{_describe_all(builtin_cells, describe_duration)} of "
            f"{_describe_all(builtin_cells, _describe_optimizer_settings)}, in batches of "
            f"{list_values('dataset.batch_size')}."
        )

    if fixed_rates := list_fixed_rates(cells):
        values = join_words(dict.fromkeys(map(format_compact_value, fixed_rates)), "or")
        sentences.append(f"The learning rate was fixed at {values}.")
    tuned_labels = [
        label for key, label in TUNABLE_SETTING_LABELS.items() if has_value(key, "auto")
    ]
    is_paired = any(cell.is_paired for cell in cells)
    if user_cells:
        sentences.append(_describe_user_split(user_cells[0]))
    elif is_paired:
        sentences.append(
            "Each trial sampled its own split and batch order, and every initialiser ran the same "
            "trials (Bouthillier et al., 2021)."
        )
    if tuned_labels:
        scope = "in each trial, by the validation loss" if is_paired else "once, on validation rows"
        sentences.append(f"We tuned each initialiser's {join_words(tuned_labels)} {scope}.")
        sentences.append(_describe_search(cells))
    if has_value("trainer.select", "best"):
        sentences.append("Each network was taken at its lowest validation loss.")
    if builtin_cells:
        test_rows = _describe_all(builtin_cells, _describe_test_rows)
        sentences.append(f"Networks were scored on {test_rows}.")
    return sentences


def _describe_tests(table: ComparisonTable, cells: list[CellResults]) -> list[str]:
    config, metric = table.config, table.metric
    noun = "initialiser" if table.context.comparison_key == "init" else "setting"
    definition = f" ({metric.definition})" if metric.definition else ""
    pairs = f"Each pair of {noun}s was compared"
    if config.baseline:
        pairs = f"Each {noun} was compared with {config.baseline}"
    look_count = max(len(cell.looks) for cell in cells)
    looks = ""
    if look_count > 1:
        looks = f" over up to {look_count} interim analyses"
        looks += " (Lan and DeMets, 1983; Jennison and Turnbull, 1989)"
    tests = []
    if any(cell.is_paired for cell in cells):
        tests.append(
            "a paired t test of the 20% trimmed mean of the differences (Tukey and McLaughlin, "
            "1963), untrimmed below ten trials and on a log scale for losses"
        )
    if not all(cell.is_paired for cell in cells):
        tests.append(
            "the U test (Mann and Whitney, 1947) together with a test that allows unequal "
            "variances (after Schüürhuis et al., 2025)"
        )
    return [
        f"We report the mean and standard deviation of the {metric.label}{definition} of "
        f"{format_range(map(len, cells))} networks for each {noun}; a network that diverged ranks "
        "worst.",
        f"{pairs} by {', or without paired trials by '.join(tests)}. The family-wise error was "
        f"held to {config.alpha:g} within each setting (Holm, 1979){looks}.",
    ]


def _describe_all(
    cells: list[CellResults], describe_cell: Callable[[CellResults], str], conjunction: str = "or"
) -> str:
    return join_words(dict.fromkeys(map(describe_cell, cells)), conjunction)


def _describe_dataset(cell: CellResults, aliases: Mapping[str, str]) -> str:
    name = get_dataset_name(cell.settings)
    return _add_details(aliases.get(name, name), [citations.get_dataset_source(cell)])


def _add_details(name: str, details: Iterable[str | None]) -> str:
    text = "; ".join(filter(None, details))
    return f"{name} ({text})" if text else name


def _format_arguments(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={format_compact_value(x)}" for name, x in arguments.items())


def _describe_preprocessing(cell: CellResults) -> list[str]:
    settings = cell.stored_settings
    if not snippet.has_standardized_data(settings):
        return list(filter(None, [DATASET_PREPROCESSING.get(settings["dataset"])]))
    sentences = ["Numeric inputs were standardised with the statistics of the training rows."]
    if settings["dataset"] == "table":
        sentences.append("Their outliers were clipped, and any categories were one-hot encoded.")
    if settings.get("dataset.task") == "regression":
        sentences.append("Regression targets were standardised too.")
    return sentences


def _describe_optimizer_settings(cell: CellResults) -> str:
    settings = cell.stored_settings
    class_name = snippet.get_optimizer_class(settings).rpartition(".")[2]
    arguments = {"weight_decay": 0} | (ADAM_DEFAULTS if "Adam" in class_name else {})
    arguments |= {"momentum": 0} if class_name == "SGD" else {}
    arguments |= snippet.get_optimizer_arguments(settings)
    is_cosine = settings.get("optimizer.schedule") == "cosine"
    schedule = "cosine decay to zero" if is_cosine else "constant learning rate"
    return _add_details(class_name, [_format_arguments(arguments), schedule])


def _describe_search(cells: list[CellResults]) -> str:
    searches = [search for cell in cells if cell.training for search in cell.training.searches]
    ranges = []
    for key, label in (("lr", "learning rates"), ("gain", "gains")):
        if values := [p.values[key] for x in searches for p in x.history if key in p.values]:
            ranges.append(f"{label} of {format_range(values)}")
    fit_counts = format_range(len(search.history) for search in searches)
    coverage = join_words(ranges)
    return f"Each search refined a logarithmic grid in {fit_counts} fits, covering {coverage}."


def _describe_versions(cells: list[CellResults]) -> list[str]:
    all_versions = [
        versions for cell in cells if cell.training for versions in cell.training.versions
    ]
    texts = []
    for package in ("initlab", "torch", "pytorch-lightning", "python"):
        if numbers := dict.fromkeys(x[package] for x in all_versions if package in x):
            texts.append(f"{package} {join_words(numbers, 'or')}")
    return [f"The software was {join_words(texts)}."] if texts else []


def _describe_initializer(cell: CellResults, aliases: Mapping[str, str]) -> str:
    settings, name = cell.stored_settings, cell.settings["init"]
    details = [_format_arguments(settings.get("init.arguments", {}))]
    if formula := cell.formula:
        is_uniform = formula.distribution == "uniform"
        distribution = "uniform with bound" if is_uniform else "normal with standard deviation"
        details.append(f"{distribution} {formula.scale.replace(' ', '').replace('**', '^')}")
    if settings["init.gain"] not in (1, "auto"):
        details.append(f"gain {settings['init.gain']:g}")
    for key, phrase in (("init.include", "only"), ("init.exclude", "except")):
        if key in settings:
            details.append(f"{phrase} {join_words(settings[key])}")
    return _add_details(
        aliases.get(name, name), [*details, *citations.list_initializer_sources(cell)]
    )


def _describe_model(cell: CellResults, aliases: Mapping[str, str]) -> str:
    assert cell.training
    settings, name = cell.stored_settings, cell.settings["model"]
    text = f"the module {aliases.get(name, name)}"
    if name in MODEL_LABELS and "model.code" not in settings:
        text = f"{MODEL_LABELS[name]} {format_compact_value(settings['model.hidden'])}"
    details = [_format_arguments(settings.get("model.arguments", {}))]
    if "model.norm" in settings:
        details.append(f"{settings['model.norm']} normalisation")
    if "model.dropout" in settings:
        details.append(f"dropout {settings['model.dropout']:g}")
    if settings.get("model.output", "linear") != "linear":
        details.append("an activation after the output layer")
    if cell.training.parameter_count:
        details.append(format_count(cell.training.parameter_count, "parameter"))
    return _add_details(text, details)


def _describe_loss(cell: CellResults) -> str:
    return LOSSES[get_setting(cell.settings, "loss")].label


def _describe_user_training(cell: CellResults) -> str:
    settings = cell.settings
    if settings["backend"] == "function":
        arguments = _format_arguments(cell.stored_settings.get("train_fn.arguments", {}))
        return _add_details("trained by a custom function", [arguments])
    if duration := describe_duration(cell):
        return f"trained as a LightningModule for {duration}"
    return "trained as a LightningModule"


def _describe_user_split(cell: CellResults) -> str:
    if "dataset.batch_size" in cell.settings:
        return "Each trial has its own split and seed, which all initialisers share."
    return (
        "The training code owns the split, so all trials share it unless it depends on their seed."
    )


def _describe_test_rows(cell: CellResults) -> str:
    start, stop = cell.settings.get("dataset.test_rows", (0, 0))
    row_count = cell.baseline.row_count if cell.baseline else stop - start
    text = format_count(row_count, "test row") if row_count else "held-out rows"
    fold_count = cell.settings.get("dataset.folds")
    return f"{text} over {fold_count} folds" if fold_count else text
