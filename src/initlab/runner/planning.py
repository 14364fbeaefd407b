"""Convert configs to `CellSpec`s: load the data, inspect the user's code, and check the limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from initlab.config.fingerprints import compute_code_hash
from initlab.config.grid import reject_unused_keys
from initlab.config.identity import IMPLICIT_OPTIMIZER_CLASSES, compute_settings
from initlab.config.protocols import resolve_data_defaults
from initlab.core.config import VERDICT_KEYS, CellConfig
from initlab.core.dataset import LoadedDataset
from initlab.core.errors import InputError, format_error, require
from initlab.core.imports import get_parameter_names, resolve_target
from initlab.core.results import Failure, FailureKind
from initlab.core.settings import USER_DEFINED, Settings, compute_digest
from initlab.core.specs import CellSpec, ModelSize, ModelTraits
from initlab.data.encoding import encode_split
from initlab.data.loading import get_source_key, load_dataset
from initlab.data.splits import sample_split
from initlab.initializers import evaluate_scale

MAX_NETWORK_ELEMENTS = 200_000_000
SWEEP_WIDE_KEYS = ("study", "results_dir", "wandb", *VERDICT_KEYS)


@dataclass(frozen=True)
class FailedCell:
    settings: Settings
    failure: Failure


@dataclass(frozen=True)
class PlannedCells:
    cells: list[CellSpec]
    failed_cells: list[FailedCell]


def plan_cells(
    configs: Sequence[CellConfig], known_fingerprints: Mapping[str, list[float]]
) -> PlannedCells:
    """Return the distinct cells of `configs`.

    An invalid setting raises `InputError`. Unreadable data or failing code fails only its cells.
    """
    reject_unused_keys(configs)
    _require_uniform_settings(configs)
    known_fingerprints = dict(known_fingerprints)
    datasets: dict[str, LoadedDataset | Failure] = {}
    cells: dict[str, CellSpec] = {}
    failed_cells: dict[str, FailedCell] = {}
    resolved_configs = []
    all_source_hashes = [hash_sources(config) for config in configs]
    for config, source_hashes in zip(configs, all_source_hashes, strict=True):
        source_key = get_source_key(config.dataset)
        if source_key not in datasets:
            datasets[source_key] = _try_load_dataset(config)
        dataset = datasets[source_key]
        if isinstance(dataset, Failure):
            settings = compute_settings(config)
            failed_cells[compute_digest(settings)] = FailedCell(settings, dataset)
            resolved_configs.append(config)
            continue

        uninspected_cell = build_cell(config, dataset)
        resolved_configs.append(uninspected_cell.config)
        cell = identify_code(uninspected_cell, known_fingerprints, source_hashes)
        if isinstance(cell, Failure):
            failed_cells[uninspected_cell.key] = FailedCell(uninspected_cell.settings, cell)
            continue
        known_fingerprints = get_fingerprints_by_hash([cell]) | known_fingerprints
        # Configs can repeat a cell, as in `networks=5,9`. Keep the largest request.
        if cell.key not in cells or get_network_limit(cell) > get_network_limit(cells[cell.key]):
            cells[cell.key] = cell
    reject_unused_keys(resolved_configs)
    return PlannedCells(list(cells.values()), list(failed_cells.values()))


def build_cell(config: CellConfig, dataset: LoadedDataset) -> CellSpec:
    """Return a cell with the traits of a plain MLP. `identify_code` completes any other cell."""
    if config.backend != "builtin" or not config.model.is_user_defined:
        return _build_resolved_cell(resolve_data_defaults(config, dataset), dataset)
    from initlab.backends.user.inspection import detect_lightning_module

    # The model function needs the data's shape, and only its result tells which backend trains it.
    neutral_trainer = replace(config.trainer, precision="32")
    neutral_config = replace(config, metric=None, trainer=neutral_trainer)
    cell = _build_resolved_cell(resolve_data_defaults(neutral_config, dataset), dataset)
    config = detect_lightning_module(config, cell) or config
    if config.dataset.is_external:
        dataset = load_dataset(config.dataset)
    return _build_resolved_cell(resolve_data_defaults(config, dataset), dataset)


def _build_resolved_cell(config: CellConfig, dataset: LoadedDataset) -> CellSpec:
    settings = compute_settings(config) | dataset.settings
    model = config.model
    if model.is_user_defined and "activation" not in get_parameter_names(
        resolve_target(model.target, "model")
    ):
        settings["activation"] = USER_DEFINED
        reason = f"model={model.name} has no parameter called activation"
        config = config.mark_unused("activation", reason)

    splits = tuple(
        sample_split(dataset, config, index) for index in range(int(config.dataset.folds))
    )
    if config.backend != "builtin":  # Its inspection measures the model.
        return CellSpec(config, settings, dataset, splits, ModelTraits(ModelSize(0, 0, 1)))
    data = encode_split(dataset, splits[0])
    layer_shapes = list(pairwise([data.input_count, *model.hidden, data.output_count]))
    size = ModelSize(
        parameter_count=sum(fan_in * fan_out for fan_in, fan_out in layer_shapes),
        activation_count=sum(fan_out for _, fan_out in layer_shapes),
        module_count=len(layer_shapes),
    )
    cell = CellSpec(config, settings, dataset, splits, ModelTraits(size))
    if not model.is_user_defined:
        _check_builtin_model(cell, layer_shapes)

    optimizer = config.optimizer
    if optimizer.target not in IMPLICIT_OPTIMIZER_CLASSES.values() or optimizer.arguments:
        from initlab.backends.optimizers import validate_optimizer_arguments

        validate_optimizer_arguments(optimizer)
    return cell


def identify_code(
    cell: CellSpec, known_fingerprints: Mapping[str, list[float]], source_hashes: Settings
) -> CellSpec | Failure:
    """Return `cell` with its measured traits and the hashes of the user's code."""
    config = cell.config
    if "init.scale" in cell.settings and config.model.is_plain_mlp and not config.init.has_patterns:
        return cell  # There is nothing to inspect, so torch is not imported yet.
    from initlab.backends.inspection import inspect_cell
    from initlab.backends.user.base import format_user_error
    from initlab.backends.user.inspection import inspect_user_cell
    from initlab.init.initializer import Initializer

    Initializer(config.init)  # Invalid arguments stop the whole sweep.
    is_builtin = config.backend == "builtin"
    try:
        cell = inspect_cell(cell) if is_builtin else inspect_user_cell(cell)
    except Exception as error:
        return Failure(FailureKind.CODE, (format_error if is_builtin else format_user_error)(error))
    hashes = {
        key: compute_code_hash(fingerprint, known_fingerprints)
        for key, fingerprint in cell.fingerprints.items()
    }
    if not cell.traits.is_plain_sequential:  # Otherwise its fingerprint describes it completely.
        hashes |= source_hashes
    return replace(cell, settings=cell.settings | hashes)


def hash_sources(config: CellConfig) -> Settings:
    """Call this before the user's code runs, which may change the values that it can reach."""
    if not config.model.is_user_defined:
        return {}
    from initlab.backends.user.inspection import hash_user_code

    return hash_user_code(config)


def get_fingerprints_by_hash(cells: Sequence[CellSpec]) -> dict[str, list[float]]:
    fingerprints = {}
    for cell in cells:
        for key, fingerprint in cell.fingerprints.items():
            fingerprints[cell.settings[key]] = fingerprint
    return fingerprints


def get_network_limit(cell: CellSpec) -> int:
    """Return the largest number of networks that the sweep may train for `cell`."""
    if cell.traits.is_deterministic and not cell.config.is_paired:
        return 1
    return cell.config.max_networks if cell.config.networks == "auto" else cell.config.networks


def _require_uniform_settings(configs: Sequence[CellConfig]) -> None:
    for key in SWEEP_WIDE_KEYS:
        values = {repr(getattr(config, key)) for config in configs}
        require(len(values) == 1, f"{key} must be the same for all cells of a sweep")
    accelerators = {config.trainer.accelerator for config in configs}
    require(len(accelerators) == 1, "trainer.accelerator must be the same for all cells of a sweep")


def _try_load_dataset(config: CellConfig) -> LoadedDataset | Failure:
    try:
        return load_dataset(config.dataset)
    except InputError as error:
        return Failure(FailureKind.DATA, str(error))


def _check_builtin_model(cell: CellSpec, layer_shapes: list[tuple[int, int]]) -> None:
    config = cell.config
    input_count = layer_shapes[0][0]
    element_count = cell.element_count + cell.batch_row_count * input_count
    require(
        element_count <= MAX_NETWORK_ELEMENTS,
        f"model.hidden={config.model.hidden} with dataset.batch_size={config.dataset.batch_size} "
        f"needs {element_count:,} weights and activations for one network; "
        f"the limit is {MAX_NETWORK_ELEMENTS:,}",
    )
    if "init.scale" in cell.settings and config.model.target is None:
        depth = len(layer_shapes)
        for layer_number, (fan_in, fan_out) in enumerate(layer_shapes, 1):
            evaluate_scale(cell.settings["init.scale"], fan_in, fan_out, layer_number, depth)
