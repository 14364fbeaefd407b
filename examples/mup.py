"""Does the optimal learning rate transfer across widths? µP against the standard parametrisation.

With Adam, and m the width over a base width, µP (Yang and others, 2022) divides the learning rate
of the hidden matrices by m, and gives the output layer the base width's variance and logits / m.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import initlab

BASE_WIDTH = 32
STEP_COUNT = 100
X, Y = map(torch.as_tensor, load_digits(return_X_y=True))
X = ((X - X.mean()) / X.std()).float()


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.input_layer = nn.Linear(64, width)
        self.hidden_layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.output_layer = nn.Linear(width, 10)
        self.width_multiplier = 1.0

    def forward(self, x):
        for layer in (self.input_layer, *self.hidden_layers):
            x = layer(x).relu()
        return self.output_layer(x) / self.width_multiplier


def standard_(model):
    """Variance 1 / fan-in in every layer."""
    for layer in (model.input_layer, *model.hidden_layers, model.output_layer):
        initlab.lecun_(layer.weight)
        layer.bias.zero_()


def mup_(model):
    """At the base width, this equals the standard parametrisation."""
    standard_(model)
    model.width_multiplier = model.output_layer.in_features / BASE_WIDTH
    model.output_layer.weight.normal_(0, BASE_WIDTH**-0.5)


def train_model(model, lr=0.008):
    hidden_weights = [layer.weight for layer in model.hidden_layers]
    other_parameters = [p for p in model.parameters() if p not in set(hidden_weights)]
    groups = [
        {"params": hidden_weights, "lr": lr / model.width_multiplier},
        {"params": other_parameters, "lr": lr},
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEP_COUNT)
    # Each trial seeds the global generator, so it has its own split.
    train, validation, test = torch.randperm(len(X)).split([1_077, 360, 360])
    for rows in train[torch.randint(len(train), (STEP_COUNT, 32))]:
        optimizer.zero_grad()
        functional.cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        losses = functional.cross_entropy(model(X), Y, reduction="none")
    return {"val_loss": losses[validation].mean(), "test_loss": losses[test].mean()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    result = initlab.compare(
        {"µP": mup_, "standard": standard_},
        model=MLP,
        train_fn=train_model,
        batch=X[:100],
        settings={"model.width": arguments.widths, "networks": arguments.trials},
    )
    print(result)
    print(result.report())
