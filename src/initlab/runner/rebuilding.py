"""Build one network of a study again from its seeds. A study stores no weights."""

import math
import warnings
from contextlib import nullcontext
from typing import Any

from torch import nn

from initlab.backends.context import DeviceContext
from initlab.backends.device import select_device, use_single_thread
from initlab.backends.preprocessing import add_preprocessing
from initlab.backends.selection import select_backend
from initlab.core.metrics import TEST_LOSS, VALIDATION_LOSS
from initlab.core.results import FitResult
from initlab.core.specs import CellSpec, FitSpec
from initlab.runner.trials import create_refit, create_trial
from initlab.storage.cell_results import CellResults

MAX_SILENT_DIFFERENCE = 0.02  # Relative, between the stored loss and the new one.


def rebuild_network(
    cell: CellSpec, results: CellResults, index: int, is_trained: bool
) -> nn.Module:
    """Return the network on the CPU, in evaluation mode if it is trained."""
    config, row = cell.config, results.network_indices.tolist().index(index)
    values: dict[str, Any] = {"lr": config.optimizer.lr, "gain": config.init.gain}
    for name in (name for name, value in values.items() if value == "auto"):
        values[name] = float(results.hyperparameters[name][row])
    fit_spec = FitSpec(create_trial(cell, index), **values)
    if config.backend != "builtin" and config.is_tuned and TEST_LOSS.name not in results.scores:
        fit_spec = create_refit(fit_spec)

    backend = select_backend(cell, DeviceContext(select_device(config.trainer.accelerator).device))
    if is_trained:
        # The same kernels as in the study round alike: those for several networks, on one thread.
        other_index = index + (backend.get_max_split_count(cell) > 1)
        other_trial = create_trial(cell, other_index)
        if len(other_trial.split.train) != len(fit_spec.trial.split.train):
            other_trial = fit_spec.trial
        other_spec = FitSpec(other_trial, fit_spec.lr / (2 if config.is_tuned else 1), None)
        with use_single_thread() if backend.uses_single_thread else nullcontext():
            network, fit = backend.train_network(fit_spec, other_spec)
        _compare_losses(fit, results, row)
    else:
        network = backend.initialize_network(fit_spec)

    model: Any = add_preprocessing(network.cpu(), cell, fit_spec.trial.split)
    if not config.dataset.is_external:
        model.test_indices = fit_spec.trial.split.test
        model.class_names = cell.dataset.class_names
    return model.train(not is_trained)


def _compare_losses(fit: FitResult, results: CellResults, row: int) -> None:
    for name in (TEST_LOSS.name, VALIDATION_LOSS.name):
        if name in fit.test_scores and name in results.scores and not results.diverged[row]:
            loss, stored_loss = fit.test_scores[name], results.scores[name][row]
            if not math.isclose(loss, stored_loss, rel_tol=MAX_SILENT_DIFFERENCE):
                warnings.warn(
                    f"this network's {name} is {loss:.4g}, but the study stored {stored_loss:.4g}. "
                    "Its training is unstable and magnifies rounding, or it is not seeded.",
                    stacklevel=5,
                )
            return
