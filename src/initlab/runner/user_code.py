"""Decide how worker processes start, and check that they receive the user's code unchanged."""

import sys
from collections.abc import Sequence
from typing import Any

from initlab.config.source_hash import compute_source_hash
from initlab.core import processes, resources
from initlab.core.config import CellConfig
from initlab.core.imports import is_library_target, resolve_target
from initlab.init.formulas import get_formula

PRELOAD_MODULE = "initlab.runner.preload"


def has_user_code(config: CellConfig) -> bool:
    is_known_initializer = is_library_target(config.init.target) or get_formula(config.init)
    return config.model.is_user_defined or not is_known_initializer


def can_fork_workers(configs: Sequence[CellConfig]) -> bool:
    """The user's code may use any library, whose threads a forked worker would wait for."""
    return processes.can_fork() and not any(map(has_user_code, configs))


def prepare_workers(configs: Sequence[CellConfig]) -> None:
    """Let the workers import torch while this process plans the sweep."""
    if not can_fork_workers(configs) and resources.get_worker_count() > 1:
        processes.start_fork_server(PRELOAD_MODULE)


def hash_reachable_state(configs: Sequence[CellConfig]) -> str:
    """Hash the user's functions with every value that they can reach."""
    values: list[Any] = []
    for config in filter(has_user_code, configs):
        targets = [config.init.target, config.model.target, config.dataset.factory.get("_target_")]
        values += [resolve_target(target, "model") for target in targets]
        values += [config.train_fn, config.dataset.is_external and config.dataset.in_memory]
    return compute_source_hash(values)


def has_active_wandb_run() -> bool:
    """`wandb.log` works only in the process that called `wandb.init`."""
    return getattr(sys.modules.get("wandb"), "run", None) is not None
