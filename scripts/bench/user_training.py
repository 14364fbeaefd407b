"""The overhead and the false-verdict rate with the user's own training code."""

import logging
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from bench.timing import print_measurement, time_functions
from bench.trials import format_false_verdict_rate, sample_he
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import initlab
from initlab.core.processes import ProcessPool
from initlab.core.resources import get_worker_count

X = torch.randn(600, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, :4].square().sum(1) > 3.4).long()
PARTS = [TensorDataset(X[rows], Y[rows]) for rows in torch.arange(600).split([400, 100, 100])]
LOADERS = tuple(DataLoader(part, 100, shuffle=part is PARTS[0]) for part in PARTS)
WANDB_DISABLED = {"wandb.mode": "disabled"}
TIMED_TRIALS = 4
TIMED_STEPS = {"train_fn": 3_000, "LightningModule": 800}
TABLE_COUNTS = {"train_fn": 40, "LightningModule": 20}


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = build_mlp()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self.mlp(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.03)


def build_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def train_mlp(model: nn.Module, step_count: int, lr: float = 0.03) -> dict[str, Tensor]:
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for rows in torch.randint(400, (step_count, 100)):
        optimizer.zero_grad()
        cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    losses = cross_entropy(model(X), Y, reduction="none")
    return {"val_loss": losses[400:500].mean(), "test_loss": losses[500:].mean()}


def benchmark_user_overhead(repeats: int) -> None:
    print(f"{TIMED_TRIALS} runs of the user's code")
    warnings.simplefilter("ignore")
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # More threads are slower at this size.
    for name, step_count in TIMED_STEPS.items():
        settings = {"networks": TIMED_TRIALS, "optimizer.lr": None}
        _run_comparison(name, "he", 1, settings)  # Imports.
        run_once = partial(_run_plain, name, step_count)
        functions = {
            "initlab": partial(_run_comparison, name, "he", step_count, settings),
            "plain loop": partial(_run_sequentially, run_once),
            "plain loop on every core": partial(run_on_every_core, run_once, TIMED_TRIALS),
        }
        for label, values in time_functions(functions, repeats).items():
            print_measurement(f"{name}: {label}", values, "s")


def benchmark_user_false_verdicts(_: int) -> None:
    print("A/A tests of two arms, with five tuned trials: tables with a false verdict")
    initializers = {f"copy{index}": partial(sample_he, skipped_values=index) for index in (1, 2)}
    for name, table_count in TABLE_COUNTS.items():
        result = _run_comparison(
            name, initializers, 12, {"networks": 5, "seed": range(table_count)}
        )
        print(f"  {name}: {format_false_verdict_rate(result.comparisons)}", flush=True)


def _run_comparison(name: str, initializers: Any, step_count: int, settings: dict[str, Any]) -> Any:
    settings = settings | WANDB_DISABLED
    if name == "train_fn":
        train_fn = partial(train_mlp, step_count=step_count)
        return initlab.compare(initializers, None, None, build_mlp, settings, train_fn, batch=X)
    settings["trainer.max_steps"] = step_count
    return initlab.compare(initializers, LOADERS, model=Classifier, settings=settings)


def _run_sequentially(run_once: Callable[[int], None]) -> None:
    for seed in range(TIMED_TRIALS):
        run_once(seed)


def run_on_every_core(run_once: Callable[[int], None], seed_count: int) -> None:
    def run_task(seed: int, _: object) -> None:
        torch.set_num_threads(1)
        run_once(seed)

    with closing(ProcessPool(run_task, get_worker_count(), uses_fork=True)) as pool:
        pool.map_tasks(list(range(seed_count)))


def _run_plain(name: str, step_count: int, seed: int) -> None:
    torch.manual_seed(seed)
    if name == "train_fn":
        train_mlp(build_mlp(), step_count)
        return
    trainer = pl.Trainer(
        max_steps=step_count,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Classifier()
    trainer.fit(model, LOADERS[0], LOADERS[1])
    trainer.test(model, LOADERS[2], verbose=False)
