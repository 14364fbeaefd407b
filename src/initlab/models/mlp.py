"""Fully connected networks.

Initialisers receive these modules. Without normalisation or dropout, their parameters are then
copied to the dense backend for training.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from initlab.models.layers import build_dropout_layers, build_norm_layers


def build_mlp(
    widths: Sequence[int], activations: Sequence[type[nn.Module]], norm: str, dropout: float
) -> nn.Sequential:
    """`widths` includes the input and the output. `activations` has one entry for each layer."""
    *hidden_activations, output_activation = activations
    hidden_shapes = pairwise(widths[:-1])
    layers: list[nn.Module] = [nn.Flatten()]
    for (fan_in, fan_out), activation in zip(hidden_shapes, hidden_activations, strict=True):
        layers.append(nn.Linear(fan_in, fan_out))
        layers += build_norm_layers(norm, fan_out)
        layers.append(activation())
        layers += build_dropout_layers(dropout)
    layers.append(nn.Linear(widths[-2], widths[-1]))
    if output_activation is not nn.Identity:
        layers.append(output_activation())
    return nn.Sequential(*layers)


class PaperLinear(nn.Linear):
    """A linear layer with one scalar bias, which `PaperMLP` adds after the activation."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__(fan_in, fan_out, bias=False)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight)


class PaperMLP(nn.Module):
    """The network of Karem (2023)."""

    def __init__(self, widths: Sequence[int], activations: Sequence[type[nn.Module]]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for (fan_in, fan_out), activation in zip(pairwise(widths), activations, strict=True):
            self.layers.append(nn.Sequential(PaperLinear(fan_in, fan_out), activation()))

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for layer in self.layers:
            linear, activation = layer.children()
            x = activation(linear(x)) + linear.bias
        return x
