"""Train with the settings of a stored study: `extend_study`, and rebuilding its networks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from initlab.api import composition, execution
from initlab.config import arguments, restoration
from initlab.config.arguments import InitializerLike, ParsedArgument
from initlab.config.data_argument import parse_data, parse_datasets
from initlab.config.grid import flatten_mapping
from initlab.config.request import SweepRequest
from initlab.core.config import VERDICT_KEYS, CellConfig
from initlab.core.errors import InputError, require
from initlab.core.settings import Settings, compute_digest, exclude_groups, get_dataset_name
from initlab.core.text import join_words

if TYPE_CHECKING:
    from torch import nn

    from initlab.core.specs import CellSpec
    from initlab.report.result import Result
    from initlab.storage.cell_results import CellResults
    from initlab.storage.study import Study

MISMATCH_SUBJECTS = {
    "dataset.file": "the data (its name or its contents)",
    "dataset.code": "the data",
    "model.code": "the model",
    "model.source": "the model",
    "train_fn.code": "train_fn or batch",
    "init.code": "the initialiser",
    "dataset.preparation": "this release's reading of the data",
    "trials": "this release's protocol",
}


@dataclass(frozen=True)
class UnstoredParts:
    """What a study cannot store. Each is as in `compare`."""

    data: Any = None
    model: Any = None
    train_fn: Any = None
    batch: Any = None

    def parse_parts(self, settings: Settings, study_directory: Path) -> list[ParsedArgument]:
        """Return the parts that the cell `settings` needs."""
        parts = []
        if settings.get("backend") == "function":
            require(self.train_fn, "this study was trained by a function: pass train_fn and batch")
            parts.append(arguments.parse_training_code(self.train_fn, self.batch, has_data=False))
        else:
            parts.append(arguments.parse_training_code(None, self.batch, has_data=True))
            parts.append(self._parse_data(settings, study_directory))
        if restoration.has_user_model(settings):
            name = settings["model"]
            require(self.model, f"a study cannot store the model {name}: pass it as model=")
            parts.append(_select_by_name(arguments.parse_models(self.model), name, "model"))
        return parts

    def _parse_data(self, settings: Settings, study_directory: Path) -> ParsedArgument:
        name = get_dataset_name(settings)
        is_users_data = "dataset.file" in settings or "dataset.code" in settings
        if self.data is not None and is_users_data:
            parsed = _select_by_name(parse_datasets(self.data, None), name, "data")
            if settings["dataset"] in ("table", "arrays") or "dataset.code" in settings:
                return parsed
            return ParsedArgument(objects=parsed.objects)  # A built-in dataset from a local file.
        if "dataset.file" not in settings:
            return ParsedArgument()
        file_name = Path(settings["dataset.file"].rpartition(" ")[0]).name
        for directory in (Path(), study_directory, *study_directory.absolute().parents[:2]):
            if (directory / file_name).exists():
                return ParsedArgument(objects=parse_data(directory / file_name, None).objects)
        raise InputError(f"a study cannot store the data {name}: pass it as data=")


def extend_study(
    study: str | PathLike[str],
    initializers: Iterable[InitializerLike] | Mapping[str, InitializerLike],
    data: Any = None,
    model: Any = None,
    train_fn: Callable[..., Any] | None = None,
    batch: Any = None,
    settings: Mapping[str, Any] | None = None,
) -> "Result":
    """Add initialisers to a stored study, with its stored settings, and compare all of them.

    Args:
        study: The study's directory, or its name under `results/`.
        initializers: As in `compare`.
        data: The study's data, unless that is built in or is a file in the working directory.
        model: The study's model function, unless the model is built in.
        train_fn: The study's training function, if it has one.
        batch: The study's batch, if it has one.
        settings: Keys that do not change the experiment, such as `networks`, `metric` or `names`,
            and the arguments of the new initialisers.

    Returns:
        A `Result` with every initialiser of the study. No stored trial is repeated.

    Example:
        >>> import initlab
        >>> settings = {"study": "example", "networks": 2, "trainer.max_steps": 20}
        >>> _ = initlab.compare("he", "mnist1d", settings=settings)
        >>> sorted(initlab.extend_study("results/example", "lecun").summary["init"])
        ['he', 'lecun']
    """
    from initlab.runner.reporter import ProgressReporter
    from initlab.runner.sweep import Sweep
    from initlab.storage.study import Study

    path = Path(study).expanduser()
    stored = Study.find_existing(
        str(path.absolute().parent if path.is_dir() else "results"), path.name
    )
    cells = stored.read_cells()
    require(cells, f"{stored.directory} has no finished cell; run its sweep again")
    flat_settings = _get_run_settings(stored, cells) | dict(flatten_mapping(settings or {}))
    config = composition.compose_analysis(composition.select_analysis_settings(flat_settings))
    request = composition.build_request(flat_settings, config)

    parts = UnstoredParts(data, model, train_fn, batch)
    cells_by_setup = defaultdict(list)
    for cell in cells:
        cells_by_setup[compute_digest(exclude_groups(cell.stored_settings, "init"))].append(cell)
    new_initializers, configs = arguments.parse_initializers(initializers), []
    for setup_cells in cells_by_setup.values():
        size = {} if "networks" in flat_settings else {"networks": max(map(len, setup_cells))}
        for initializer in _list_initializers(setup_cells, new_initializers, request):
            cell_settings = setup_cells[0].stored_settings
            configs += _restore_configs(cell_settings, initializer, parts, stored, request, size)
    sweep = Sweep(configs, ProgressReporter(), request.launcher)
    for failed_cell in sweep.unplanned_cells.values():
        raise InputError(failed_cell.failure.message)
    setups = [exclude_groups(cell.stored_settings, "init") for cell in cells]
    for planned_settings in sweep.all_settings:
        _require_stored_settings(exclude_groups(planned_settings, "init"), setups)

    fixed_cells = [cell for cell in cells if cell.stored_settings not in sweep.all_settings]
    source = execution.run_sweep(sweep, config, fixed_cells)
    loader = NetworkLoader(stored, [cell.spec for cell in sweep.cells], parts)
    return execution.create_result(
        source, config, flat_settings, "initlab.extend_study(...)", loader
    )


class NetworkLoader:
    """Rebuilds a network from a cell of the current call, or else from its stored settings."""

    def __init__(
        self, study: "Study", cells: Sequence["CellSpec"], parts: UnstoredParts | None = None
    ) -> None:
        self.study = study
        self.cells_by_key = {cell.key: cell for cell in cells}
        self.parts = parts or UnstoredParts()

    def __call__(
        self, results: "CellResults", trial: int, trained: bool, function: Any, **parts: Any
    ) -> "nn.Module":
        from initlab.runner.planning import plan_cells
        from initlab.runner.rebuilding import rebuild_network

        settings = results.stored_settings
        if (key := compute_digest(settings)) not in self.cells_by_key:
            require(results.training, "a file of results does not say how to build its networks")
            initializer = restoration.restore_initializer(settings, function)
            if initializer is None:
                name = settings["init"]
                raise InputError(
                    f"a study cannot store {name}: pass it as initializer={{{name!r}: f}}"
                )
            all_parts = replace(self.parts, **{k: v for k, v in parts.items() if v is not None})
            request = SweepRequest([])
            configs = _restore_configs(settings, initializer, all_parts, self.study, request, {})
            plans = self.study.read_plans()
            planned = plan_cells(configs, {k: v for p in plans for k, v in p.fingerprints.items()})
            for failed_cell in planned.failed_cells:
                raise InputError(failed_cell.failure.message)
            _require_stored_settings(planned.cells[0].settings, [settings])
            self.cells_by_key[key] = planned.cells[0]
        return rebuild_network(self.cells_by_key[key], results, trial, trained)


def _get_run_settings(study: "Study", cells: list["CellResults"]) -> dict[str, Any]:
    """Return the stored keys that are not part of a cell's identity."""
    assert cells[0].training
    config = cells[0].training.config
    settings = {key: config[key] for key in VERDICT_KEYS if config.get(key) is not None}
    if config.get("networks") == "auto":
        settings |= {"networks": "auto", "max_networks": config["max_networks"]}
    return settings | {"study": study.name, "results_dir": str(study.directory.parent)}


def _list_initializers(
    cells: list["CellResults"], new_initializers: list[ParsedArgument], request: SweepRequest
) -> list[ParsedArgument]:
    """A new initialiser gets each gain and selection of weights that all stored ones have."""
    options_by_name = defaultdict(list)
    for cell in cells:
        settings = cell.stored_settings
        options = {k: settings[k] for k in restoration.SHARED_INITIALIZER_KEYS if k in settings}
        options_by_name[settings["init"]].append({k: v for k, v in options.items() if v != 1})
    first, *others = options_by_name.values()
    shared_options = [options for options in first if all(options in x for x in others)] or [{}]

    stored = [restoration.restore_initializer(cell.stored_settings) for cell in cells]
    overrides = [override for override in request.overrides if override.key.startswith("init.")]
    return list(filter(None, stored)) + [
        ParsedArgument([*new.overrides, *overrides], options | new.objects)
        for new in new_initializers
        for options in shared_options
    ]


def _restore_configs(
    settings: Settings,
    initializer: ParsedArgument,
    parts: UnstoredParts,
    study: "Study",
    request: SweepRequest,
    values: dict[str, Any],
) -> list[CellConfig]:
    setup = restoration.restore_setup(settings)
    unstored = parts.parse_parts(settings, study.directory)
    title = ParsedArgument(objects={"dataset.title": settings.get("dataset.title")} | values)
    # The group options of the data replace the stored ones, and the stored values replace its own.
    all_parts = [ParsedArgument(setup.overrides), *unstored, ParsedArgument([], setup.objects)]
    overrides = [override for override in request.overrides if not override.key.startswith("init.")]
    request = replace(request, overrides=overrides)
    configs = composition.compose_cell_configs([*all_parts, title, initializer], request)
    user_keys = request.explicit_keys | {override.key for override in initializer.overrides}
    user_keys -= set(VERDICT_KEYS)
    return [
        replace(
            config,
            overridden_keys=["dataset"] if settings["dataset"] != "external" else [],
            unused_keys={k: v for k, v in config.unused_keys.items() if k in user_keys},
        )
        for config in configs
    ]


def _select_by_name(options: dict[str, ParsedArgument], name: str, argument: str) -> ParsedArgument:
    require(
        name in options or len(options) == 1,
        f"{argument} has no entry {name!r}, which the study needs; it has {join_words(options)}",
    )
    return options.get(name) or next(iter(options.values()))


def _require_stored_settings(settings: Settings, candidates: list[Settings]) -> None:
    """Raise `InputError` unless `settings` is among `candidates`, and name the nearest mismatch."""
    differences = [
        sorted(key for key in settings | stored if settings.get(key) != stored.get(key))
        for stored in candidates
    ]
    if keys := min(differences, key=len):
        subjects = join_words(dict.fromkeys(MISMATCH_SUBJECTS.get(key, key) for key in keys))
        raise InputError(f"the results would not be comparable: the study differs in {subjects}")
