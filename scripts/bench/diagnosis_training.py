"""Find out by training whether a model can learn the digits."""

import copy
import math
from functools import partial
from typing import Any

import torch
from bench.diagnosis_models import load_data
from torch import nn
from torch.nn import functional

STEP_COUNT, BATCH_SIZE, CHECK_INTERVAL = 300, 32, 25
OPTIMIZERS: dict[str, tuple[Any, tuple[float, ...]]] = {
    "sgd": (partial(torch.optim.SGD, momentum=0.9, fused=True), (0.01, 0.1, 0.001)),
    "adam": (partial(torch.optim.Adam, fused=True), (0.003, 0.0003)),
}
# Training losses, as fractions of the constant predictor's.
WELL_LEARNED_LOSS, LEARNED_LOSS, FAILED_LOSS = 0.1, 0.4, 0.7


def measure_best_losses(model: nn.Module, target_loss: float) -> dict[str, float]:
    """Return each optimiser's lowest relative loss. It stops once that is below `target_loss`."""
    best_losses = {}
    for name, (optimizer_class, learning_rates) in OPTIMIZERS.items():
        best_losses[name] = math.inf
        for lr in learning_rates:
            if best_losses[name] > target_loss:
                loss = _train_model(copy.deepcopy(model), optimizer_class, lr, target_loss)
                best_losses[name] = min(best_losses[name], round(loss, 3))
    return best_losses


def classify_losses(losses: list[float]) -> str:
    if max(losses) <= LEARNED_LOSS:
        return "learns well" if max(losses) <= WELL_LEARNED_LOSS else "learns slowly"
    return "cannot learn" if min(losses) >= FAILED_LOSS else "in between"


def _train_model(model: nn.Module, optimizer_class: Any, lr: float, target_loss: float) -> float:
    x, y = load_data()
    optimizer = optimizer_class(model.parameters(), lr)
    generator = torch.Generator().manual_seed(0)
    batches = torch.randint(len(x), (STEP_COUNT, BATCH_SIZE), generator=generator)
    best_loss = math.inf
    for window in batches.split(CHECK_INTERVAL):
        loss_sum = 0.0
        for rows in window:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            loss_sum += loss.item()
        best_loss = min(best_loss, loss_sum / len(window) / math.log(10))
        if best_loss <= target_loss or not math.isfinite(loss_sum):
            break
    return best_loss
