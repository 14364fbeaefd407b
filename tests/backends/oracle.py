"""The reference for every backend: a plain torch loop that trains one network."""

import copy
import itertools
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from initlab.backends.context import DeviceContext
from initlab.backends.device import use_single_thread
from initlab.backends.model_factory import ModelFactory
from initlab.backends.seeding import RandomStream, seed_generators
from initlab.backends.selection import select_backend
from initlab.core.results import Failure
from initlab.core.specs import FitSpec
from initlab.data.encoding import encode_split
from initlab.runner.trials import TrialRunner, create_trial

CPU = torch.device("cpu")


class PaperLayer(nn.Module):
    """The bias has a gradient but no value inside the activation, and the reverse outside it."""

    def __init__(self, linear, activation):
        super().__init__()
        self.weight, self.bias, self.activation = linear.weight, linear.bias, activation

    def forward(self, x):
        value = self.bias.detach()
        return self.activation(x @ self.weight.T + self.bias - value) + value


def make_fit_specs(cell, learning_rates):
    """With paired trials, each fit has a different split."""
    return [FitSpec(create_trial(cell, index), lr, None) for index, lr in enumerate(learning_rates)]


def get_backend(cell, device=CPU):
    return select_backend(cell, DeviceContext(device))


def fit_networks(cell, learning_rates, context=None):
    """Return the selected backend's results, from the largest populations that it supports."""
    fit_specs = make_fit_specs(cell, learning_rates)
    runner = TrialRunner([cell], context or DeviceContext(CPU))
    runner.size_limit = runner.get_backend(cell).get_max_population_size(cell)
    with use_single_thread():
        outcomes = runner.fit_all(fit_specs)
    assert not any(isinstance(outcome, Failure) for outcome in outcomes.values()), outcomes
    return [outcomes[fit_spec] for fit_spec in fit_specs]


def build_reference_optimizer(config, parameters, lr):
    decay = config.weight_decay
    return {
        "sgd": lambda: torch.optim.SGD(parameters, lr, weight_decay=decay),
        "momentum": lambda: torch.optim.SGD(parameters, lr, 0.9, weight_decay=decay),
        "adam": lambda: torch.optim.Adam(parameters, lr, weight_decay=decay),
        "adamw": lambda: torch.optim.AdamW(parameters, lr, weight_decay=decay),
    }[config.name]()


def iterate_batches(config, split):
    batch_size = config.dataset.batch_size
    for epoch in itertools.count():
        if config.dataset.shuffle:
            rng = np.random.default_rng([config.seed, epoch + 1, split.index])
            order = rng.permutation(split.train)
            yield from np.array_split(order, math.ceil(len(order) / batch_size))
        else:
            yield from np.split(split.train, range(batch_size, len(split.train), batch_size))


def run_plain_loop(cell, index, lr, rebuild_model=lambda model: model, device=CPU):
    trial = create_trial(cell, index)
    config, split = cell.config, trial.split
    data = encode_split(cell.dataset, split, cell.traits.uses_raw_inputs)
    model = ModelFactory(cell, split).create_initialized_model(
        trial.model_seed, trial.initializer_seed, None
    )
    model = rebuild_model(model).to(device, torch.float64)

    def compute_metrics(rows):
        x = torch.tensor(data.inputs.numbers[rows], device=device)
        outputs = model(
            x.long()
            if cell.traits.uses_raw_inputs
            else x.double() / torch.as_tensor(np.array(data.inputs.divisor, float), device=device)
        )
        labels = torch.tensor(data.targets[rows], device=device).long()
        one_hot = functional.one_hot(labels, data.class_count)
        if config.loss.name == "cross_entropy":
            loss, outputs = functional.cross_entropy(outputs, labels), outputs.softmax(1)
        else:
            loss = (outputs - one_hot).square().sum(1).mean()
        return {
            "test_loss": loss,
            "amse": (outputs - one_hot).square().sum(1).mean(),
            "accuracy": (outputs.argmax(1) == labels).double().mean(),
        }

    optimizer = build_reference_optimizer(config.optimizer, model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, cell.step_count)
    validation_steps = {math.ceil(point * cell.step_count / 10) for point in range(1, 11)}
    early_steps = {math.ceil(cell.step_count * n / 80) for n in (1, 2, 4, 12) if config.is_paired}
    train_losses, validation_losses, best_state, best_loss = [], [], None, np.inf
    seed_generators(trial.model_seed, RandomStream.TRAINING)
    for step, rows in enumerate(
        itertools.islice(iterate_batches(config, split), cell.step_count), 1
    ):
        model.train()
        optimizer.zero_grad()
        loss = compute_metrics(rows)["test_loss"]
        loss.backward()
        optimizer.step()
        if config.optimizer.schedule == "cosine":
            scheduler.step()
        train_losses.append(loss.item())
        if config.uses_validation and step in validation_steps | early_steps:
            model.eval()
            validation_loss = compute_metrics(split.validation)["test_loss"].item()
            is_best = validation_loss < best_loss and step in validation_steps
            validation_losses.append(validation_loss)
            if config.trainer.select == "best" and is_best:
                best_state, best_loss = copy.deepcopy(model.state_dict()), validation_loss
    if best_state:
        model.load_state_dict(best_state)
    model.eval()
    expected = {name: value.item() for name, value in compute_metrics(split.test).items()}
    if len(train_losses) <= 50:  # A longer curve is averaged over windows.
        expected["train_losses"] = train_losses
    if validation_losses:
        expected["validation_losses"] = validation_losses
    return expected


def assert_matches(result, expected, tolerance=1e-9):
    actual = result.test_scores | vars(result)
    for name, value in expected.items():
        rtol = 1e-6 if name == "train_losses" else tolerance  # That curve is summed in float32.
        np.testing.assert_allclose(actual[name], value, rtol=rtol, err_msg=name)
