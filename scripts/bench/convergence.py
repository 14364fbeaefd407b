"""Check `steps_to_threshold` and the usable learning rates against a plain loop on a fine grid."""

import math
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

import initlab
from initlab.analysis.lr_ranges import TOLERANCE, LearningRateRange, find_usable_range
from initlab.backends.model_factory import ModelFactory
from initlab.core.specs import CellSpec
from initlab.data.encoding import encode_split
from initlab.runner.trials import create_trial

GRID_RATIO = 2**0.5
GRID_MARGIN = 2  # Grid points beyond each end of the reported range.


@dataclass(frozen=True)
class Agreement:
    steps: list[float]
    plain_steps: list[float]
    usable_range: LearningRateRange
    plain_range: tuple[float, float]  # The lowest and the highest usable grid point.


def benchmark_convergence(_: int) -> None:
    print("Convergence speed and usable learning rates of he, beside a plain loop")
    torch.set_num_threads(1)
    digits = {"data": load_digits(as_frame=True).frame, "target": "target"}
    for name, arguments, settings in (
        ("digits", digits, {"networks": 10}),
        ("deep_relu", {}, {"networks": 5, "experiment": "deep_relu", "optimizer.lr": "auto"}),
    ):
        print(f"  {name}: {measure_agreement(arguments, settings)}", flush=True)


def measure_agreement(arguments: dict[str, Any], settings: dict[str, Any]) -> Agreement:
    settings = settings | {"metric": "steps_to_threshold", "wandb.mode": "disabled"}
    result: Any = initlab.compare("he", settings=settings, **arguments)
    (cell,) = result.model_loader.cells_by_key.values()
    (arm,) = result.analysis.tables[0].arms

    plain_steps = []
    for index, lr in enumerate(result.networks.lr):
        is_reached = run_plain_loop(cell, index, lr, validation_period=1) <= arm.loss_threshold
        plain_steps.append(float(is_reached.argmax() + 1) if is_reached.any() else math.inf)

    usable = find_usable_range(arm.cell, margin=0.1)
    assert usable
    first, last = (round(math.log(lr, GRID_RATIO)) for lr in (usable.low, usable.high))
    grid = GRID_RATIO ** np.arange(first - GRID_MARGIN, last + GRID_MARGIN + 1.0)
    max_loss = math.log(10)  # Of a constant prediction.
    losses = np.empty((len(grid), len(plain_steps)))
    for row, index in np.ndindex(losses.shape):
        curve = run_plain_loop(
            cell, index, float(grid[row]), validation_period=cell.step_count // 10
        )
        losses[row, index] = min(max_loss, curve.min())
    means = np.exp(np.log(losses).mean(1))
    usable_rates = grid[means <= means.min() + TOLERANCE * (max_loss - means.min())]
    steps = result.networks.steps_to_threshold.tolist()
    return Agreement(steps, plain_steps, usable, (float(usable_rates[0]), float(usable_rates[-1])))


def run_plain_loop(cell: CellSpec, index: int, lr: float, validation_period: int) -> np.ndarray:
    """Return the validation losses of trial `index`, with its split, weights and batch order."""
    trial = create_trial(cell, index)
    split, data = trial.split, encode_split(cell.dataset, trial.split)
    x = torch.tensor(data.inputs.numbers / data.inputs.divisor).float()
    y = torch.tensor(data.targets).long()
    factory = ModelFactory(cell, split)
    model = factory.create_initialized_model(trial.model_seed, trial.initializer_seed, None)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    orders = (np.random.default_rng([0, e, split.index]).permutation(split.train) for e in count(1))
    batch_count = math.ceil(len(split.train) / 100)
    batches = (rows for order in orders for rows in np.array_split(order, batch_count))
    losses = []
    for step, rows in enumerate(islice(batches, cell.step_count), 1):
        optimizer.zero_grad()
        cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        if step % validation_period == 0:
            with torch.no_grad():
                losses.append(cross_entropy(model(x[split.validation]), y[split.validation]).item())
    return np.nan_to_num(losses, nan=np.inf)
