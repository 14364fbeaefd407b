"""Fit a photograph with SIREN (Sitzmann and others, 2020), through a training function."""

import math

import torch
from matplotlib import cbook, image
from torch import nn
from torch.nn import functional

import initlab

FREQUENCY = 30
IMAGE_SIZE = 64
WIDTH = 64
STEP_COUNT = 200


def load_photograph():
    """Return the pixel coordinates and their colours, both in [-1, 1]."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = torch.tensor(image.imread(file), dtype=torch.float32).permute(2, 0, 1)
    colors = functional.adaptive_avg_pool2d(pixels / 127.5 - 1, IMAGE_SIZE).flatten(1).T
    axis = torch.linspace(-1, 1, IMAGE_SIZE)
    return torch.cartesian_prod(axis, axis), colors


COORDINATES, COLORS = load_photograph()


class Siren(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_layers = nn.ModuleList(nn.Linear(n, WIDTH) for n in (2, WIDTH, WIDTH))
        self.output_layer = nn.Linear(WIDTH, 3)

    def forward(self, x):
        for layer in self.hidden_layers:
            x = torch.sin(FREQUENCY * layer(x))
        return self.output_layer(x)


def siren_(weight, layer):
    fan_in = weight.shape[1]
    bound = 1 / fan_in if layer == 1 else math.sqrt(6 / fan_in) / FREQUENCY
    return weight.uniform_(-bound, bound)


def fit_photograph(model, lr=1e-3):
    """The task is to represent one image, so the same pixels train and score."""
    optimizer = torch.optim.Adam(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    for _ in range(STEP_COUNT):
        rows = torch.randint(len(COORDINATES), [1024])
        optimizer.zero_grad()
        functional.mse_loss(model(COORDINATES[rows]), COLORS[rows]).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        error = functional.mse_loss(model(COORDINATES), COLORS)
    return {"val_loss": error, "psnr": 10 * torch.log10(4 / error)}


if __name__ == "__main__":
    result = initlab.compare(
        {"siren": siren_, "default": "default", "he": "he"},
        model=Siren,
        train_fn=fit_photograph,
        batch=COORDINATES[:100],
        settings={"metric": "psnr"},
    )
    print(result)
