"""Validate and identify a cell that the user's own code trains."""

from dataclasses import replace

import torch

from initlab.backends.inspection import compute_fingerprint, describe_coverage, require_new_layers
from initlab.backends.user.base import build_seeded_model
from initlab.backends.user.lightning_module import find_lightning_package
from initlab.backends.user.selection import USER_CODE_BACKENDS
from initlab.config.source_hash import compute_source_hash
from initlab.core.config import CellConfig
from initlab.core.errors import require
from initlab.core.imports import is_library_target, resolve_target
from initlab.core.settings import USER_DEFINED, Settings
from initlab.core.specs import CellSpec, ModelSize, ModelTraits
from initlab.graph.execution import preserve_rng_state
from initlab.graph.training_step import is_overridden

FINGERPRINT_ELEMENTS = 10_000  # Of each parameter.


@preserve_rng_state()
def detect_lightning_module(config: CellConfig, cell: CellSpec) -> CellConfig | None:
    """Return the config for the Lightning backend, if the cell's model needs that."""
    try:
        model = build_seeded_model(cell, 0)
    except Exception:
        return None  # The inspection reports it.
    if not find_lightning_package(model):
        return None
    config = replace(config, backend="lightning")
    if is_overridden(model, "train_dataloader") and "dataset" not in config.overridden_keys:
        return replace(config, dataset=replace(config.dataset, name="external", reader="external"))
    return config


@preserve_rng_state()
def hash_user_code(config: CellConfig) -> Settings:
    model = [resolve_target(config.model.target, "model"), config.model.arguments]
    hashes = {"model.source": compute_source_hash(model)}
    if config.batch is not None:
        hashes["train_fn.code"] = compute_source_hash([config.train_fn, config.batch])
    if config.dataset.is_external and config.backend == "lightning":
        factory = dict(config.dataset.factory)
        if factory:
            factory["_target_"] = resolve_target(factory["_target_"], "dataset")
        data = [config.dataset.in_memory, factory]
        hashes["dataset.code"] = compute_source_hash(data, reads_files=True)
    return hashes


@preserve_rng_state()
def inspect_user_cell(cell: CellSpec) -> CellSpec:
    """Return `cell` with its default learning rate, size, fingerprint and notes."""
    config, settings = cell.config, dict(cell.settings)
    if not is_library_target(config.init.target) and "init.scale" not in settings:
        settings["init.code"] = compute_source_hash(resolve_target(config.init.target, "init"))
    backend = USER_CODE_BACKENDS[config.backend](torch.device("cpu"))
    default_lr = backend.get_probe(cell).default_lr
    optimizer = replace(config.optimizer, usual_lr=default_lr or config.optimizer.usual_lr)
    if default_lr is None and not optimizer.keeps_user_lr:
        require(
            "optimizer.lr" not in config.overridden_keys,
            "optimizer.lr needs a train_fn with a parameter lr, or an optimiser with a non-zero lr",
        )
        optimizer = replace(optimizer, lr=optimizer.usual_lr, keeps_user_lr=True)
        settings["optimizer.lr"] = USER_DEFINED

    model = build_seeded_model(cell, 0)
    require_new_layers(config, model, build_seeded_model(cell, 1))
    # The source does not cover weights that are loaded from a file.
    parameters = [p for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
    samples = [p.flatten()[:: 1 + p.numel() // FINGERPRINT_ELEMENTS] for p in parameters]
    fingerprints = {"model.code": compute_fingerprint(samples)}
    gain = 1.0 if config.init.gain == "auto" else config.init.gain
    set_names = backend.initialize_model(model, cell, 0, gain)
    notes = () if config.init.name == "default" else (describe_coverage(config, model, set_names),)
    size = ModelSize(sum(p.numel() for p in model.parameters()), activation_count=0, module_count=1)
    return replace(
        cell,
        config=replace(config, optimizer=optimizer),
        settings=settings,
        traits=ModelTraits(size),
        fingerprints=fingerprints,
        notes=notes,
    )
