"""Train the user's LightningModule with Lightning's `Trainer`."""

import copy
import inspect
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from initlab.backends.lightning import isolate_lightning, keep_signal_handlers
from initlab.backends.nested_targets import instantiate_nested_targets
from initlab.backends.user.base import Probe, UserCodeBackend, build_seeded_model
from initlab.backends.user.loaders import TrainerData, create_trainer_data
from initlab.backends.user.lr_scaling import LearningRateScaler, get_base_lr
from initlab.backends.user.scores import LOSS_ALIASES
from initlab.core.checks import format_suggestion
from initlab.core.errors import InputError, require
from initlab.core.metrics import VALIDATION_LOSS
from initlab.core.specs import CellSpec, FitSpec
from initlab.graph.training_step import is_overridden, wrap_training_batch


class ProbeFinishedError(Exception):
    """Stops the Trainer before its first step."""


class LightningBackend(UserCodeBackend):
    def probe_code(self, cell: CellSpec) -> Probe:
        """Start a Trainer, to see the first batch and the optimisers."""
        model: Any = build_seeded_model(cell, 0)
        package = find_lightning_package(model)
        if package is None:
            raise InputError(
                "DataLoaders and a LightningDataModule need a model that is a LightningModule "
                "with a training_step. For other training code, pass train_fn=."
            )
        parameter_names = [name for name, _ in model.named_parameters()]
        batches = []

        def stop_training(trainer: Any, module: Any, batch: Any, index: int) -> None:
            batches.append(batch)
            raise ProbeFinishedError

        callback = package.callbacks.LambdaCallback(on_train_batch_start=stop_training)
        arguments = _get_trainer_arguments(cell, package, torch.device("cpu"))
        arguments |= {"callbacks": [callback], "num_sanity_val_steps": 0, "precision": 32}
        arguments |= {"logger": False, "enable_checkpointing": False, "profiler": None}
        with isolate_lightning(), suppress(ProbeFinishedError):
            trainer = package.Trainer(**arguments)
            _fit_model(trainer, model, create_trainer_data(cell, cell.splits[0]))
        require(batches, "the training data has no batch")
        require(
            parameter_names == [name for name, _ in model.named_parameters()],
            "the LightningModule creates parameters during fit, after the initialiser has run. "
            "Create them in __init__.",
        )

        batch = cell.config.batch
        if batch is None:
            batch = wrap_training_batch(batches[0], len(trainer.optimizers))
        return Probe(batch, get_base_lr(trainer.optimizers[0]))

    def train_model(self, model: nn.Module, fit_spec: FitSpec) -> dict[str, Any]:
        cell = fit_spec.trial.cell
        package = find_lightning_package(model)
        assert package
        lr_factor = 1.0
        if not cell.config.optimizer.keeps_user_lr:
            lr_factor = fit_spec.lr / cell.config.optimizer.usual_lr
        validated_steps = []

        def scale_learning_rates(trainer: Any, _: Any) -> None:
            for optimizer in trainer.optimizers if lr_factor != 1 else []:
                LearningRateScaler(optimizer, lr_factor)

        def record_validation(trainer: Any, _: Any) -> None:
            validated_steps.append(trainer.global_step)
            names = list(
                filter(LOSS_ALIASES[VALIDATION_LOSS.name].fullmatch, trainer.callback_metrics)
            )
            if names and not trainer.sanity_checking:
                loss = float(trainer.callback_metrics[names[-1]])
                self.validation_losses[max(1, trainer.global_step)] = loss

        arguments = _get_trainer_arguments(cell, package, self.device)
        arguments["callbacks"].append(
            package.callbacks.LambdaCallback(
                on_train_start=scale_learning_rates,
                on_validation_end=record_validation,
            )
        )
        data = create_trainer_data(cell, fit_spec.trial.split)
        with isolate_lightning():
            trainer = package.Trainer(**arguments)
            _fit_model(trainer, model, data)
            values = dict(trainer.callback_metrics)
            is_validated = trainer.global_step in validated_steps
            if not is_validated and _has_stage(model, data, "validation", "val_dataloader"):
                trainer.validate(model, data.validation, verbose=False, datamodule=data.datamodule)
                values |= trainer.callback_metrics
            if _has_stage(model, data, "test", "test_dataloader"):
                trainer.test(model, data.test, verbose=False, datamodule=data.datamodule)
                values |= trainer.callback_metrics
        return values


def find_lightning_package(model: nn.Module) -> ModuleType | None:
    """Return `pytorch_lightning` or `lightning.pytorch` if `model` defines its own training."""
    for base in type(model).__mro__:
        if base.__module__.endswith(".core.module") and base.__name__ == "LightningModule":
            package = import_module(base.__module__.removesuffix(".core.module"))
            return package if is_overridden(model, "training_step") else None
    return None


def _get_trainer_arguments(
    cell: CellSpec, package: ModuleType, device: torch.device
) -> dict[str, Any]:
    """Return Lightning's defaults, without any output that the settings do not request."""
    config = cell.config.trainer
    user_arguments = dict(config.arguments)
    accepted_keys = inspect.signature(package.Trainer).parameters
    for key in user_arguments:
        require(
            key in accepted_keys,
            f"trainer.{key} is not an argument of Lightning's Trainer."
            f"{format_suggestion(key, accepted_keys)}",
        )
    user_arguments = instantiate_nested_targets(user_arguments)
    callbacks = copy.deepcopy(user_arguments.pop("callbacks", None) or [])  # They have state.
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    return {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "precision": config.precision,
        "max_epochs": config.max_epochs or -1,
        "max_steps": -1 if config.max_epochs else cell.step_count,
        "callbacks": callbacks,
        # Not the working directory: under SLURM, Lightning resumes from a checkpoint in this one.
        "default_root_dir": Path(cell.config.results_dir, cell.config.study or "", "lightning"),
        "logger": False,
        "enable_checkpointing": any(isinstance(c, package.callbacks.Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        # Disables SLURM detection: this process trains alone.
        "plugins": [package.plugins.environments.LightningEnvironment()],
        **user_arguments,
    }


def _fit_model(trainer: Any, model: nn.Module, data: TrainerData) -> None:
    keep_signal_handlers(trainer)
    trainer.fit(model, data.train, data.validation, datamodule=data.datamodule)


def _has_stage(model: nn.Module, data: TrainerData, stage: str, loader_method: str) -> bool:
    has_method = any(is_overridden(source, loader_method) for source in (data.datamodule, model))
    has_loader = has_method or getattr(data, stage) is not None
    return has_loader and is_overridden(model, f"{stage}_step")
