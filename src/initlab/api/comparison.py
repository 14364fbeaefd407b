"""`compare` and `analyze`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import product
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from initlab.api import composition, execution
from initlab.api.stored_studies import NetworkLoader
from initlab.config import arguments
from initlab.config.arguments import InitializerLike
from initlab.config.data_argument import parse_datasets
from initlab.config.grid import flatten_mapping
from initlab.core.errors import require
from initlab.core.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from initlab.report.result import Result


def compare(
    initializers: Iterable[InitializerLike] | Mapping[str, InitializerLike],
    data: Any = None,
    target: str | Mapping[str, str] | None = None,
    model: Any = None,
    settings: Mapping[str, Any] | None = None,
    train_fn: Callable[..., Any] | None = None,
    batch: Any = None,
) -> "Result":
    """Train networks from each initialiser, store them in a study, and compare them.

    Args:
        initializers: Names, `Formula`s or functions; or a dict of them by display name.
        data: A DataFrame or a file, with `target`; a dataset's name; `(x, y)` or
            `(x, y, x_test, y_test)`; a torch `Dataset`, or a training and a test `Dataset`. For a
            LightningModule, also a `LightningDataModule` or a tuple of `DataLoader`s. A list or a
            dict of several datasets also gives a verdict across them. The default is MNIST.
        target: The column to predict, or a dict of columns by dataset name.
        model: A model's name, or a function that returns a new `nn.Module`; or a list or a dict
            of several.
        settings: Any keys of the training and analysis commands. A list sweeps over its values.
            The most common keys are:
            `metric`: "test_loss", "accuracy", "steps_to_threshold" or a metric that you return.
            `networks`: the number of trials. "auto" adds trials until the verdict is decided.
            `seed`: the root of all randomness, by default 0.
            `study`: the name under which results are stored. The same name resumes.
            `optimizer.lr`: a number, or "auto" to tune it in each trial.
            `model.ARG`, `init.ARG`, `train_fn.ARG`: a keyword argument of your function.
        train_fn: A function that trains `model` and returns its metrics, such as `val_loss`.
        batch: The model's inputs, from which its layers are found. Required with `train_fn`.

    Returns:
        A `Result`. Print it for the verdict.

    Example:
        >>> import initlab, torch
        >>> x = torch.randn(300, 4)
        >>> data, settings = (x, x[:, 0] * x[:, 1] > 0), {"networks": 3, "trainer.max_steps": 50}
        >>> result = initlab.compare(["he", "trunc_normal"], data, settings=settings)
        >>> len(result.networks)
        6
    """
    with pause_garbage_collection(freeze=False):
        from initlab.report.sources import validate_study_config
        from initlab.runner.reporter import ProgressReporter
        from initlab.runner.sweep import Sweep

    flat_settings = dict(flatten_mapping(settings or {}))
    require("source" not in flat_settings, "source is a setting of initlab.analyze")
    require("init" not in flat_settings, "pass the initialisers as the first argument, not as init")
    config = composition.compose_analysis(composition.select_analysis_settings(flat_settings))
    validate_study_config(config)

    request = composition.build_request(flat_settings, config)
    combinations = product(
        arguments.parse_initializers(initializers),
        parse_datasets(data, target).values(),
        arguments.parse_models(model).values(),
        [arguments.parse_training_code(train_fn, batch, has_data=data is not None)],
    )
    configs = [
        c for parts in combinations for c in composition.compose_cell_configs(parts, request)
    ]
    sweep = Sweep(configs, ProgressReporter(), request.launcher)
    source = execution.run_sweep(sweep, config)
    loader = NetworkLoader(sweep.study, [cell.spec for cell in sweep.cells])
    return execution.create_result(source, config, flat_settings, "initlab.compare(...)", loader)


def analyze(source: Any = None, settings: Mapping[str, Any] | None = None) -> "Result":
    """Compare stored results, without training.

    Args:
        source: A study directory, a results file or a DataFrame with one row for each run. By
            default, the newest study.
        settings: Any keys of the analysis command, such as `metric`, `baseline` or `names`.

    Returns:
        A `Result`. Print it for the verdict.

    Example:
        >>> import initlab, pandas
        >>> losses = [0.31, 0.29, 0.33, 0.30, 0.42, 0.41, 0.45, 0.40]
        >>> runs = {"init": ["a"] * 4 + ["b"] * 4, "seed": [0, 1, 2, 3] * 2, "loss": losses}
        >>> initlab.analyze(pandas.DataFrame(runs)).comparisons.verdict.tolist()
        ['better']
    """
    from initlab.report.sources import load_source

    flat_settings = dict(flatten_mapping(settings or {}))
    config = composition.compose_analysis(flat_settings)
    frame = None
    if isinstance(source, str | PathLike):
        config = replace(config, source=fspath(source))
    elif source is not None:
        require(hasattr(source, "iloc"), "analyze takes a study directory, a file or a DataFrame")
        frame = source
    results = load_source(config, frame)
    loader = NetworkLoader(results.study, [])
    return execution.create_result(results, config, flat_settings, "initlab.analyze(...)", loader)
