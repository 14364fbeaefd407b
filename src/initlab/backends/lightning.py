"""Create a Lightning `Trainer` that has no side effects on the calling process."""

import logging
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

LIGHTNING_PACKAGES = (
    "pytorch_lightning",
    "lightning_fabric",
    "lightning.pytorch",
    "lightning.fabric",
)


def create_trainer(device: torch.device) -> Trainer:
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        max_epochs=1,
        barebones=True,
        default_root_dir=os.devnull,  # Under SLURM, Lightning resumes from a checkpoint in it.
        inference_mode=False,
        plugins=[LightningEnvironment()],  # Disables SLURM detection: this process trains alone.
    )
    keep_signal_handlers(trainer)
    return trainer


def keep_signal_handlers(trainer: Any) -> None:
    """Lightning exits on SIGTERM, which submitit ignores so that it can requeue the task."""
    trainer._signal_connector.register_signal_handlers = lambda: None


@contextmanager
def isolate_lightning() -> Iterator[None]:
    """Silence Lightning's logs and warnings, and let Ctrl-C raise `KeyboardInterrupt`.

    On Ctrl-C, Lightning sets the SIGINT handler to SIG_IGN and calls `sys.exit`.
    """
    loggers = [logging.getLogger(name) for name in LIGHTNING_PACKAGES]
    previous_levels = [logger.level for logger in loggers]
    previous_handler = signal.getsignal(signal.SIGINT)
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="|".join(LIGHTNING_PACKAGES))
            yield
    except SystemExit as error:
        with suppress(ValueError, TypeError):  # Only the main thread can set a handler.
            signal.signal(signal.SIGINT, previous_handler)
        raise KeyboardInterrupt from error
    finally:
        for logger, level in zip(loggers, previous_levels, strict=True):
            logger.setLevel(level)
